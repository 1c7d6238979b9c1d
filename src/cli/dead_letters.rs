//! `dead-letters list` and `redrive`.
//!
//! nsqd has no way to peek, so both take the letters in flight, sorted by order recovery, and
//! requeue what they leave. If the command is killed, nsqd requeues them itself.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use super::print;
use super::status::table;
use crate::cluster;
use crate::config::{Config, Layout, Nsqd};
use crate::dead_letter::{Fingerprint, Note};
use crate::nsq::{Body, Channel, Client, Message, MessageId, Publisher, Receipt, Subscription};
use crate::plan::Mark;
use crate::router::find_sources;
use crate::telemetry::Stage;

const CHANNEL: &str = "dead-letters";
/// Longer than order recovery waits for another client's messages.
const PATIENCE: Duration = Duration::from_secs(90);
const BODY_CHARS_SHOWN: usize = 60;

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

struct Letter {
    message: Message,
    key: Option<String>,
    why: Option<String>,
    note: Option<MessageId>,
}

pub async fn run(config: &Config, Options { action, key, channel }: Options) -> Result<()> {
    crate::config::check_name(&channel).map_err(anyhow::Error::msg).context("--channel")?;
    let stored = match &config.etcd {
        Some(etcd) => cluster::read(config, etcd).await?.layout,
        None => None,
    };
    let layout = stored.unwrap_or_else(|| config.layout().expect("a stream"));
    let office = Office { config, client: Client::for_command(config), layout, channel, key };
    let (mut rows, mut redriven, mut failures) = (Vec::new(), 0, Vec::new());
    for nsqd in office.nsqds(&mut failures).await {
        let done = match action {
            Action::List { .. } => office
                .list(&nsqd)
                .await
                .map(|letters| rows.extend(letters.into_iter().map(|it| (nsqd.clone(), it)))),
            Action::Redrive => office.redrive(&nsqd, &mut redriven).await,
        };
        failures.extend(done.err().map(|error| format!("nsqd {nsqd}: {error:#}")));
    }
    rows.sort_by_key(|(_, letter)| letter.message.timestamp);
    match action {
        Action::Redrive => {
            print(format_args!("dead letters sent to {}: {redriven}", config.redrive_topic()))?
        }
        Action::List { json: true } => {
            rows.iter().try_for_each(|(nsqd, letter)| print(letter.as_json(nsqd)))?
        }
        Action::List { .. } if rows.is_empty() => print("no dead letters")?,
        Action::List { .. } => {
            print(table(["TIME", "KEY", "WHY", "BODY"], rows.iter().map(|(_, it)| it.as_row())))?
        }
    }
    ensure!(failures.is_empty(), "that is not all: {}", failures.join("; "));
    Ok(())
}

struct Office<'a> {
    config: &'a Config,
    client: Client,
    layout: Layout,
    channel: String,
    key: Option<String>,
}

impl Office<'_> {
    /// Letters stay on the nsqd that they came from: any home or source, under whichever name.
    async fn nsqds(&self, failures: &mut Vec<String>) -> Vec<Nsqd> {
        let http = &self.client.http;
        let (sources, lookups) = find_sources(self.config, &self.layout.homes, http).await;
        failures.extend(lookups.iter().map(ToString::to_string));
        let named = self.layout.homes.iter().cloned().chain(sources.into_iter().map(|it| it.nsqd));
        let mut distinct = BTreeMap::new();
        for nsqd in std::collections::BTreeSet::from_iter(named) {
            match http.identity(&nsqd).await {
                Ok(identity) => _ = distinct.entry(identity).or_insert(nsqd),
                Err(error) => failures.push(error.to_string()),
            }
        }
        distinct.into_values().collect()
    }

    async fn list(&self, nsqd: &Nsqd) -> Result<Vec<Letter>> {
        let Some(mut tray) = self.open_tray(nsqd).await? else { return Ok(Vec::new()) };
        let letters = tray.next(&self.layout).await;
        let unseen = tray.close().await;
        if unseen > 0 {
            tracing::warn!(
                "{unseen} more on nsqd {nsqd} are not shown; raise recovery.messages and recovery.bytes"
            );
        }
        Ok(letters?.into_iter().filter(|letter| self.selects(letter)).collect())
    }

    async fn redrive(&self, nsqd: &Nsqd, redriven: &mut usize) -> Result<()> {
        let Some(mut tray) = self.open_tray(nsqd).await? else { return Ok(()) };
        let sent = self.send_on(&mut tray, redriven).await;
        tray.close().await;
        sent
    }

    /// Stops after as many as there were at the start, so letters that fail again are left.
    async fn send_on(&self, tray: &mut Tray, redriven: &mut usize) -> Result<()> {
        let (topic, home) = (self.config.redrive_topic(), &self.layout.homes[0]);
        let publisher = Publisher::start(
            &self.client,
            home,
            vec![(topic.clone(), self.config.source_channel())],
        );
        let (topic, mut too_large) = (topic.into(), 0);
        while tray.unseen > 0 {
            let mut letters = tray.next(&self.layout).await?;
            ensure!(
                self.key.is_none() || tray.unseen == 0,
                "too many dead letters to search for one key; raise recovery.messages and recovery.bytes"
            );
            letters.retain(|letter| self.selects(letter));
            let (receipts, mut inbox) = unbounded_channel();
            publisher.publish(&topic, letters, &receipts);
            drop(receipts);
            while let Some(receipt) = timeout(PATIENCE, inbox.recv())
                .await
                .with_context(|| format!("nsqd {home} confirms nothing"))?
            {
                match receipt {
                    Receipt::Confirmed(letters) => *redriven += tray.finish(&letters),
                    Receipt::TooLarge(letters) => too_large += letters.len(),
                }
            }
        }
        ensure!(
            too_large == 0,
            "{too_large} are above the --max-msg-size of nsqd {home}, and stay"
        );
        Ok(())
    }

    fn selects(&self, letter: &Letter) -> bool {
        self.key.is_none() || letter.key == self.key
    }

    async fn open_tray(&self, nsqd: &Nsqd) -> Result<Option<Tray>> {
        let Some((letters, unseen)) =
            self.subscribe(nsqd, &self.layout.dead_letter_topic, &self.channel).await?
        else {
            return Ok(None);
        };
        let mut tray = Tray { letters, unseen, notebook: None, notes: HashMap::new() };
        if let Some((mut notebook, _)) =
            self.subscribe(nsqd, &self.config.why_topic(), CHANNEL).await?
        {
            for message in
                timeout(PATIENCE, notebook.next()).await.ok().flatten().unwrap_or_default()
            {
                if let Ok(note) = serde_json::from_slice::<Note>(&message.body) {
                    tray.notes.entry(note.body).or_default().push_back((message.id, note));
                }
            }
            tray.notebook = Some(notebook);
        }
        Ok(Some(tray))
    }

    /// A subscription and the size of its backlog, if there is one.
    async fn subscribe(
        &self,
        nsqd: &Nsqd,
        topic: &str,
        name: &str,
    ) -> Result<Option<(Subscription, usize)>> {
        let stats = self.client.http.topic(nsqd, topic).await?;
        if let (None, Some(other)) = (stats.channel(name), stats.channels.first()) {
            let other = &other.channel_name;
            tracing::warn!(
                "on nsqd {nsqd}, {topic} passes its messages to the channel {other}; try --channel {other}"
            );
        }
        // Its own budget, so that letters and notes do not crowd each other out.
        let (client, backlog) = (Client::for_command(self.config), stats.backlog(name) as usize);
        let channel =
            Channel { nsqd: nsqd.clone(), topic: topic.to_owned(), name: name.to_owned() };
        Ok((backlog > 0).then(|| {
            (Subscription::start(&client, channel, Mark::Dirty, Stage::Worker, topic), backlog)
        }))
    }
}

/// The dead letters of one nsqd, and the notes that say why they are there.
struct Tray {
    letters: Subscription,
    unseen: usize,
    notebook: Option<Subscription>,
    notes: HashMap<Fingerprint, VecDeque<(MessageId, Note)>>,
}

impl Tray {
    /// All of them at once, if they fit the recovery window.
    async fn next(&mut self, layout: &Layout) -> Result<Vec<Letter>> {
        let messages = timeout(PATIENCE, self.letters.next()).await.ok().flatten();
        let mut messages =
            messages.context("nsqd hands out no more; is another client reading them?")?;
        messages.truncate(self.unseen);
        self.unseen -= messages.len();
        let explain = |message: Message| match self
            .notes
            .get_mut(&Fingerprint::of(&message.body))
            .and_then(VecDeque::pop_front)
        {
            Some((id, Note { key: key @ Some(_), why, .. })) => {
                Letter { message, key, why: Some(why), note: Some(id) }
            }
            noted => {
                let key = layout.key.extract(&message.body).map(String::from);
                let (note, why) = noted.map(|(id, note)| (id, note.why)).unzip();
                Letter {
                    why: why.or(key.as_ref().err().map(ToString::to_string)),
                    key: key.ok(),
                    note,
                    message,
                }
            }
        };
        Ok(messages.into_iter().map(explain).collect())
    }

    fn finish(&self, letters: &[Letter]) -> usize {
        self.letters.finish(letters.iter().map(|letter| letter.message.id).collect());
        if let Some(notebook) = &self.notebook {
            notebook.finish(letters.iter().filter_map(|letter| letter.note).collect());
        }
        letters.len()
    }

    /// Puts back what was not finished. Returns how many were never seen.
    async fn close(self) -> usize {
        futures_util::future::join_all(
            [self.letters].into_iter().chain(self.notebook).map(Subscription::close),
        )
        .await;
        self.unseen
    }
}

impl Body for Letter {}

impl AsRef<[u8]> for Letter {
    fn as_ref(&self) -> &[u8] {
        &self.message.body
    }
}

impl Letter {
    fn as_json(&self, nsqd: &Nsqd) -> serde_json::Value {
        let Self { message: Message { id, timestamp, body }, key, why, .. } = self;
        let (field, body) = match str::from_utf8(body) {
            Ok(text) => ("body", text.to_owned()),
            Err(_) => ("body_base64", BASE64_STANDARD.encode(body)),
        };
        json!({"nsqd": nsqd.to_string(), "id": id.to_string(), "timestamp": timestamp, "key": key, "why": why, field: body})
    }

    fn as_row(&self) -> [String; 4] {
        let time = UNIX_EPOCH + Duration::from_nanos(self.message.timestamp.max(0).unsigned_abs());
        let printable = |text: &str, most| {
            text.chars().take(most).map(|c| if c.is_control() { '·' } else { c }).collect()
        };
        [
            humantime::format_rfc3339_seconds(time).to_string(),
            printable(self.key.as_deref().unwrap_or("-"), BODY_CHARS_SHOWN),
            printable(self.why.as_deref().unwrap_or("unknown"), usize::MAX),
            printable(&String::from_utf8_lossy(&self.message.body), BODY_CHARS_SHOWN),
        ]
    }
}
