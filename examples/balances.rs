//! Keeps account balances in SQLite, exactly, however many members crash.
//!
//! Messages are `{"ID": "account", "seq": 0, "amount": 5}`, where `seq` counts from 0 in each account.
//! Run several on one machine, each with its own admin address:
//!
//! ```sh
//! NSQSHARD_ADMIN__LISTEN=127.0.0.1:0 cargo run --example balances conf/dev.yaml a balances.db
//! ```

use std::cmp::Ordering;
use std::sync::Arc;

use anyhow::bail;
use nsqshard::{Config, Delivery, Failure, Handler, Member};
use parking_lot::Mutex;
use rusqlite::{Connection, Transaction, TransactionBehavior};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS fences (shard INTEGER PRIMARY KEY, epoch INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS accounts (id TEXT PRIMARY KEY, seq INTEGER NOT NULL, balance INTEGER NOT NULL);";

/// Changes no row if a newer owner has been here.
const RAISE_FENCE: &str = "
    INSERT INTO fences VALUES (?1, ?2)
    ON CONFLICT (shard) DO UPDATE SET epoch = excluded.epoch WHERE epoch <= excluded.epoch";

const NEXT_SEQ: &str = "SELECT coalesce(max(seq) + 1, 0) FROM accounts WHERE id = ?1";

const POST: &str = "
    INSERT INTO accounts VALUES (?1, ?2, ?3)
    ON CONFLICT (id) DO UPDATE SET seq = excluded.seq, balance = balance + excluded.balance";

#[derive(serde::Deserialize)]
struct Posting {
    seq: i64,
    amount: i64,
}

struct Ledger(Arc<Mutex<Connection>>);

impl Ledger {
    /// Runs `write` in a transaction, unless the shard has a newer owner.
    async fn fenced(
        &self,
        shard: u32,
        epoch: u64,
        write: impl FnOnce(&Transaction) -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        let database = Arc::clone(&self.0);
        let transact = move || {
            let mut database = database.lock();
            let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if transaction.execute(RAISE_FENCE, (shard, epoch))? == 0 {
                return Err(Failure::unavailable("a newer owner has this shard"));
            }
            write(&transaction)?;
            Ok(transaction.commit()?)
        };
        tokio::task::spawn_blocking(transact).await?
    }
}

impl Handler for Ledger {
    async fn granted(&self, shard: u32, epoch: u64) -> Result<(), Failure> {
        self.fenced(shard, epoch, |_| Ok(())).await
    }

    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let Posting { seq, amount } =
            serde_json::from_slice(delivery.body()).map_err(Failure::reject)?;
        let account = delivery.key().to_owned();
        self.fenced(delivery.shard(), delivery.epoch(), move |it| {
            match seq.cmp(&it.query_row(NEXT_SEQ, [&account], |row| row.get(0))?) {
                Ordering::Less => Ok(()), // A duplicate.
                Ordering::Equal => Ok(it.execute(POST, (account, seq, amount)).map(drop)?),
                Ordering::Greater => Err(Failure::reject("an earlier posting is missing")),
            }
        })
        .await
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let Ok([_, config, id, database]) = <[String; 4]>::try_from(Vec::from_iter(std::env::args()))
    else {
        bail!("usage: balances CONFIG MEMBER_ID DATABASE");
    };
    let database = Connection::open(database)?;
    database.execute_batch(SCHEMA)?;
    // Survives a killed process. To survive a power cut too, leave `synchronous` at its default.
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
    let ledger = Ledger(Arc::new(Mutex::new(database)));
    Ok(Member::new(Config::load(config)?).id(id).handler(ledger).run().await?)
}
