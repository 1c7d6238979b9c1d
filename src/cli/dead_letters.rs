//! `dead-letters list` and `redrive`.

use anyhow::{Context, Result, ensure};

use super::output::{print, printable, shorten, table};
use crate::cluster::RecordReader;
use crate::config::Config;
use crate::records::{Layout, State};
use crate::stream::dead_letter::{CHANNEL, Choice, DeadLetterReader, Gaps, ListedLetter};
use crate::sys::clock::rfc3339;

const HEADER: [&str; 4] = ["TIME", "KEY", "WHY", "BODY"];
/// A table is laid out in memory, so a long listing is printed as several.
const ROWS_PER_TABLE: usize = 10_000;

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
    Redrive {
        /// The source topic of the letters whose own is not known, as from plain shards
        #[arg(long)]
        topic: Option<String>,
    },
}

pub async fn run(config: &Config, Options { action, key, channel }: Options) -> Result<()> {
    crate::config::check_name(&channel).map_err(anyhow::Error::msg).context("--channel")?;
    let state = match RecordReader::new(config) {
        Some(etcd) => etcd.read().await?,
        None => State::default(),
    };
    let layout =
        state.layout.clone().or_else(|| Layout::of_file(config)).context(super::NO_STREAM)?;
    let (reader, key) = (DeadLetterReader::new(config, layout, state, &channel), key.as_deref());
    let Gaps { failures, warnings } = match action {
        Action::List { json } => list(&reader, key, json).await?,
        Action::Redrive { topic } => {
            topic.iter().try_for_each(|it| super::require_source_topic(config, it))?;
            let (redriven, gaps) = reader.redrive(Choice { key, topic: topic.as_deref() }).await;
            print(format_args!("dead letters sent to {}: {redriven}", config.redrive_topic()))?;
            gaps
        }
    };
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    ensure!(failures.is_empty(), "that is not all: {}", failures.join("; "));
    Ok(())
}

async fn list(reader: &DeadLetterReader<'_>, key: Option<&str>, json: bool) -> Result<Gaps> {
    let (mut copy, gaps) = reader.copy_all().await?;
    let (mut rows, mut count) = (Vec::new(), 0);
    while let Some(letters) = copy.next_batch().await? {
        for (letter, _) in letters.iter().filter(|(letter, _)| letter.has_key(key)) {
            count += 1;
            if json {
                print(letter.as_json())?;
            } else {
                rows.push(row(letter));
            }
            if rows.len() == ROWS_PER_TABLE {
                print(table(HEADER, rows.drain(..)))?;
            }
        }
    }
    if !rows.is_empty() {
        print(table(HEADER, rows.into_iter()))?;
    }
    if count == 0 && !json {
        ensure!(gaps.failures.is_empty(), "cannot list dead letters: {}", gaps.failures.join("; "));
        let scope = if gaps.warnings.is_empty() { "" } else { " on the nsqds that answer" };
        print(format_args!("no dead letters{scope}"))?;
    }
    Ok(gaps)
}

fn row(ListedLetter { message, key, why, .. }: &ListedLetter) -> [String; 4] {
    [
        rfc3339(message.timestamp / 1_000_000_000),
        shorten(key.as_deref().unwrap_or("-")),
        printable(why.as_deref().unwrap_or("unknown")),
        shorten(&String::from_utf8_lossy(&message.body)),
    ]
}
