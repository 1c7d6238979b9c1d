//! Reads dead letters, and routes them again.
//!
//! nsqd has no way to peek, so both take the letters in flight, sorted by order recovery, and
//! requeue what they leave. If the process is killed, nsqd requeues them itself.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use crate::config::{Config, Nsqd};
use crate::nsq::{
    Body, Channel, Client, Flow, Message, MessageId, Publisher, Receipt, Subscription,
};
use crate::records::{Fingerprint, Layout, Mark, Note};
use crate::stream::sources::find_sources;
use crate::telemetry::Hop;

pub const CHANNEL: &str = "dead-letters";
/// Longer than order recovery waits for another client's messages.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct ListedLetter {
    pub nsqd: Nsqd,
    pub message: Message,
    pub key: Option<String>,
    pub why: Option<String>,
    note: Option<MessageId>,
}

#[derive(Default)]
pub struct Listing {
    /// Oldest first.
    pub letters: Vec<ListedLetter>,
    /// How many more there are, beyond the recovery window.
    pub unseen: usize,
    pub failures: Vec<String>,
}

pub struct DeadLetterReader<'a> {
    config: &'a Config,
    client: Client,
    layout: Layout,
    channel: String,
    key: Option<String>,
}

impl<'a> DeadLetterReader<'a> {
    pub fn new(config: &'a Config, layout: Layout) -> Self {
        Self {
            config,
            client: Client::for_command(config),
            layout,
            channel: CHANNEL.to_owned(),
            key: None,
        }
    }

    pub fn select(self, channel: String, key: Option<String>) -> Self {
        Self { channel, key, ..self }
    }

    pub async fn list(&self) -> Listing {
        let mut listing = Listing::default();
        for nsqd in self.nsqds(&mut listing.failures).await {
            if let Err(error) = self.list_from(&nsqd, &mut listing).await {
                listing.failures.push(format!("nsqd {nsqd}: {error:#}"));
            }
        }
        listing.letters.sort_by_key(|letter| letter.message.timestamp);
        listing
    }

    /// Returns how many were sent, and what failed.
    pub async fn redrive(&self) -> (usize, Vec<String>) {
        let (mut redriven, mut failures) = (0, Vec::new());
        for nsqd in self.nsqds(&mut failures).await {
            if let Err(error) = self.redrive_from(&nsqd, &mut redriven).await {
                failures.push(format!("nsqd {nsqd}: {error:#}"));
            }
        }
        (redriven, failures)
    }

    /// Letters stay on the nsqd that they came from: any home or source, under whichever name.
    async fn nsqds(&self, failures: &mut Vec<String>) -> Vec<Nsqd> {
        let http = &self.client.http;
        let (sources, lookups) = find_sources(self.config, &self.layout.homes, http).await;
        failures.extend(lookups.iter().map(ToString::to_string));
        let homes = self.layout.homes.iter().chain(&self.layout.former_homes);
        let named = homes.cloned().chain(sources.into_iter().map(|it| it.nsqd));
        let mut distinct = BTreeMap::new();
        for nsqd in BTreeSet::from_iter(named) {
            match http.identity(&nsqd).await {
                Ok(identity) => _ = distinct.entry(identity).or_insert(nsqd),
                Err(_) if self.layout.former_homes.contains(&nsqd) => {}
                Err(error) => failures.push(error.to_string()),
            }
        }
        distinct.into_values().collect()
    }

    async fn list_from(&self, nsqd: &Nsqd, listing: &mut Listing) -> Result<()> {
        let Some(mut held) = self.hold_letters(nsqd).await? else { return Ok(()) };
        let letters = held.next(&self.layout).await;
        listing.unseen += held.close().await;
        listing.letters.extend(letters?.into_iter().filter(|letter| self.selects(letter)));
        Ok(())
    }

    async fn redrive_from(&self, nsqd: &Nsqd, redriven: &mut usize) -> Result<()> {
        let Some(mut held) = self.hold_letters(nsqd).await? else { return Ok(()) };
        let sent = self.send_on(&mut held, redriven).await;
        held.close().await;
        sent
    }

    /// Stops after as many as there were at the start, so letters that fail again are left.
    async fn send_on(&self, held: &mut HeldLetters, redriven: &mut usize) -> Result<()> {
        let (topic, home) = (self.config.redrive_topic(), &self.layout.homes[0]);
        let publisher = Publisher::start(
            &self.client,
            home,
            vec![(topic.clone(), self.config.source_channel())],
        );
        let (topic, mut too_large) = (topic.into(), 0);
        while held.unseen > 0 {
            let mut letters = held.next(&self.layout).await?;
            ensure!(
                self.key.is_none() || held.unseen == 0,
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
                    Receipt::Confirmed(letters) => *redriven += held.finish(&letters),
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

    fn selects(&self, letter: &ListedLetter) -> bool {
        self.key.is_none() || letter.key == self.key
    }

    async fn hold_letters(&self, nsqd: &Nsqd) -> Result<Option<HeldLetters>> {
        let Some((letters, unseen)) =
            self.subscribe(nsqd, &self.layout.dead_letter_topic, &self.channel).await?
        else {
            return Ok(None);
        };
        let mut held = HeldLetters {
            nsqd: nsqd.clone(),
            letters,
            unseen,
            note_subscription: None,
            notes: HashMap::new(),
        };
        if let Some((mut note_subscription, _)) =
            self.subscribe(nsqd, &self.config.why_topic(), CHANNEL).await?
        {
            for message in
                timeout(PATIENCE, note_subscription.next()).await.ok().flatten().unwrap_or_default()
            {
                if let Ok(note) = serde_json::from_slice::<Note>(&message.body) {
                    held.notes.entry(note.body).or_default().push_back((message.id, note));
                }
            }
            held.note_subscription = Some(note_subscription);
        }
        Ok(Some(held))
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
            let metrics = client.telemetry.subscription(Hop::Worker);
            (
                Subscription::start(
                    &client,
                    channel,
                    Mark::Dirty,
                    Flow::Handling,
                    None,
                    topic,
                    metrics,
                ),
                backlog,
            )
        }))
    }
}

/// The dead letters of one nsqd, and the notes that say why they are there.
struct HeldLetters {
    nsqd: Nsqd,
    letters: Subscription,
    unseen: usize,
    note_subscription: Option<Subscription>,
    notes: HashMap<Fingerprint, VecDeque<(MessageId, Note)>>,
}

impl HeldLetters {
    /// All of them at once, if they fit the recovery window.
    async fn next(&mut self, layout: &Layout) -> Result<Vec<ListedLetter>> {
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
            Some((id, Note { key: key @ Some(_), why, .. })) => ListedLetter {
                nsqd: self.nsqd.clone(),
                message,
                key,
                why: Some(why),
                note: Some(id),
            },
            noted => {
                let key = layout.key.extract(&message.body).map(String::from);
                let (note, why) = noted.map(|(id, note)| (id, note.why)).unzip();
                ListedLetter {
                    why: why.or(key.as_ref().err().map(ToString::to_string)),
                    nsqd: self.nsqd.clone(),
                    key: key.ok(),
                    note,
                    message,
                }
            }
        };
        Ok(messages.into_iter().map(explain).collect())
    }

    fn finish(&self, letters: &[ListedLetter]) -> usize {
        self.letters.finish(letters.iter().map(|letter| letter.message.id).collect());
        if let Some(note_subscription) = &self.note_subscription {
            note_subscription.finish(letters.iter().filter_map(|letter| letter.note).collect());
        }
        letters.len()
    }

    /// Puts back what was not finished. Returns how many were never seen.
    async fn close(self) -> usize {
        futures_util::future::join_all(
            [self.letters].into_iter().chain(self.note_subscription).map(Subscription::close),
        )
        .await;
        self.unseen
    }
}

impl Body for ListedLetter {}

impl AsRef<[u8]> for ListedLetter {
    fn as_ref(&self) -> &[u8] {
        &self.message.body
    }
}

impl ListedLetter {
    pub fn as_json(&self) -> serde_json::Value {
        let Self { nsqd, message: Message { id, timestamp, body }, key, why, .. } = self;
        let (field, body) = match str::from_utf8(body) {
            Ok(text) => ("body", text.to_owned()),
            Err(_) => ("body_base64", BASE64_STANDARD.encode(body)),
        };
        json!({"nsqd": nsqd.to_string(), "id": id.to_string(), "timestamp": timestamp, "key": key, "why": why, field: body})
    }
}
