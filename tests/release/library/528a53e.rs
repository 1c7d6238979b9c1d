// Uses every public item of the library of 528a53e, with the type that it has there.
//
// Frozen: if this stops compiling, users' programs do too, so mend the library and not this file.

use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use nsqshard::{Config, Delivery, Error, Failure, Handler, Keyed, Leadership, Member};

fn main() -> ExitCode {
    nsqshard::cli::main()
}

fn trait_implementations() {
    fn shareable<T: Send + Sync + Unpin + 'static>() {}
    fn unwind_safe<T: UnwindSafe + RefUnwindSafe>() {}
    fn clone<T: Clone>() {}
    fn debug<T: Debug>() {}
    fn eq<T: Eq>() {}
    fn error<T: std::error::Error + Display>() {}
    fn serialize<T: serde::Serialize>() {}

    shareable::<(Config, Delivery, Error, Failure, Keyed, Leadership, Member)>();
    unwind_safe::<(Config, Error, Failure, Keyed, Leadership)>();
    clone::<(Config, Delivery, Failure, Keyed, Leadership)>();
    debug::<(Delivery, Error, Failure, Keyed, Leadership)>();
    eq::<(Keyed, Leadership)>();
    error::<Error>();
    serialize::<Delivery>();
}

fn configs() -> Result<[Config; 4], Error> {
    Ok([
        Config::load("nsqshard.yaml")?,
        Config::load(Path::new("nsqshard.yaml"))?,
        Config::load(PathBuf::from("nsqshard.yaml"))?,
        Config::from_yaml("cluster: orders")?,
    ])
}

fn boxed_error() -> Result<Config, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Config::from_yaml("")?)
}

fn read(delivery: &Delivery) -> (u32, u64, &str, u32, String, i64, &[u8]) {
    (
        delivery.shard(),
        delivery.epoch(),
        delivery.key(),
        delivery.attempts(),
        delivery.id(),
        delivery.timestamp(),
        delivery.body(),
    )
}

fn failures(reason: impl Display) -> [Failure; 5] {
    [
        Failure::retry(&reason).after(Duration::from_secs(1)),
        Failure::reject(&reason),
        Failure::unavailable(&reason),
        Failure::from(std::io::Error::other("full")),
        std::fmt::Error.into(),
    ]
}

/// The error need not be `Send`, `Sync` or `'static`.
fn question_mark<E: std::error::Error>(result: Result<(), E>) -> Result<(), Failure> {
    result?;
    Config::from_yaml("")?;
    Ok(())
}

struct Minimal;

impl Handler for Minimal {
    fn handle(&self, _: Delivery) -> impl Future<Output = Result<(), Failure>> + Send {
        std::future::ready(Ok(()))
    }
}

struct Complete;

impl Handler for Complete {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        str::from_utf8(delivery.body())?.parse::<u32>()?;
        Ok(())
    }

    async fn ready(&self) -> Result<(), Failure> {
        Err(Failure::unavailable("starting"))
    }

    async fn granted(&self, _shard: u32, _epoch: u64) -> Result<(), Failure> {
        Ok(())
    }

    async fn released(&self, _shard: u32, _epoch: u64) {}

    async fn lost(&self, _shard: u32, _epoch: u64) {}
}

/// Calls each method, as a handler that wraps another does.
fn call(handler: impl Handler, delivery: Delivery) -> impl Future<Output = Result<(), Failure>> + Send {
    async move {
        handler.ready().await?;
        handler.granted(0_u32, 1_u64).await?;
        handler.handle(delivery).await?;
        let () = handler.released(0_u32, 1_u64).await;
        let () = handler.lost(0_u32, 1_u64).await;
        Ok(())
    }
}

async fn plain_function(_: Delivery) -> Result<(), Failure> {
    Ok(())
}

fn key_of(body: &[u8]) -> Keyed {
    match str::from_utf8(body) {
        Ok("") => Keyed::Skip,
        Ok(key) => Keyed::By(key.to_owned()),
        Err(_) => Keyed::Missing,
    }
}

fn key_in(keyed: Keyed) -> Option<String> {
    match keyed {
        Keyed::By(key) => Some(key),
        Keyed::Skip | Keyed::Missing => None,
        _ => None,
    }
}

fn describe(change: Leadership) -> Option<(u64, Option<String>, Option<String>)> {
    match change {
        Leadership::Promoted { epoch, .. } | Leadership::Demoted { epoch, .. } => Some((epoch, None, None)),
        Leadership::Following { leader, address, epoch, .. } => Some((epoch, Some(leader), address)),
        _ => None,
    }
}

fn member(config: Config) -> Member {
    Member::new(config)
        .id("a")
        .id(String::from("a"))
        .standalone()
        .handler(Minimal)
        .handler(Complete)
        .handler(plain_function)
        .handler(async |_: Delivery| Ok(()))
        .handler(|delivery: Delivery| async move { Err(Failure::reject(delivery.key())) })
        .key_function(key_of)
        .key_function(|body| Keyed::By(body.len().to_string()))
        .on_leadership(async |change| describe(change).map(drop).ok_or(Failure::retry("unknown")))
        .on_leadership::<std::future::Ready<Result<(), Failure>>>(|_| std::future::ready(Ok(())))
}

/// Both futures can be spawned.
fn run(member: Member) -> impl Future<Output = Result<(), Error>> + Send + 'static {
    member.run()
}

fn run_until(member: Member) -> impl Future<Output = Result<(), Error>> + Send + 'static {
    member.run_until(std::future::pending())
}

/// The signal to stop need not be `Send` or `'static`.
async fn run_until_local(member: Member, local: &Rc<()>) -> Result<(), Error> {
    member.run_until(async { drop(Rc::clone(local)) }).await
}
