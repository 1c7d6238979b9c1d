//! `dead-letters list` and `redrive`.

use anyhow::{Context, Result, ensure};

use super::output::{print, printable, shorten, table};
use crate::cluster::RecordReader;
use crate::config::Config;
use crate::records::Layout;
use crate::stream::dead_letter::{CHANNEL, DeadLetterReader, ListedLetter};
use crate::sys::clock::rfc3339;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// Only the letters with this key
    #[arg(long, global = true, allow_hyphen_values = true)]
    key: Option<String>,
    /// The dead-letter topic's channel to read
    #[arg(long, global = true, default_value = CHANNEL)]
    channel: String,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show dead letters, oldest first, and leave them in place
    List {
        /// One JSON object per line, with the whole body
        #[arg(long)]
        json: bool,
    },
    /// Route dead letters again. They arrive after newer messages of their keys
    Redrive,
}

pub async fn run(config: &Config, Options { action, key, channel }: Options) -> Result<()> {
    crate::config::check_name(&channel).map_err(anyhow::Error::msg).context("--channel")?;
    let stored = match RecordReader::new(config) {
        Some(etcd) => etcd.read().await?.layout,
        None => None,
    };
    let layout = stored.or_else(|| Layout::of_file(config)).context(super::NO_STREAM)?;
    let reader = DeadLetterReader::new(config, layout).select(channel, key);
    let failures = match action {
        Action::List { json } => list(&reader, json).await?,
        Action::Redrive => {
            let (redriven, failures) = reader.redrive().await;
            print(format_args!("dead letters sent to {}: {redriven}", config.redrive_topic()))?;
            failures
        }
    };
    ensure!(failures.is_empty(), "that is not all: {}", failures.join("; "));
    Ok(())
}

async fn list(reader: &DeadLetterReader<'_>, json: bool) -> Result<Vec<String>> {
    let listing = reader.list().await;
    if json {
        listing.letters.iter().try_for_each(|letter| print(letter.as_json()))?;
    } else if listing.letters.is_empty() {
        print("no dead letters")?;
    } else {
        print(table(["TIME", "KEY", "WHY", "BODY"], listing.letters.iter().map(row)))?;
    }
    if listing.unseen > 0 {
        tracing::warn!(
            "{} more are not shown; raise recovery.messages and recovery.bytes",
            listing.unseen
        );
    }
    Ok(listing.failures)
}

fn row(ListedLetter { message, key, why, .. }: &ListedLetter) -> [String; 4] {
    [
        rfc3339(message.timestamp / 1_000_000_000),
        shorten(key.as_deref().unwrap_or("-")),
        printable(why.as_deref().unwrap_or("unknown")),
        shorten(&String::from_utf8_lossy(&message.body)),
    ]
}
