//! Routes dead letters again: copies those of one nsqd, publishes them in order, and only then
//! removes them. So a redrive that is killed loses nothing.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use super::copy::LetterCopy;
use super::listed::ListedLetter;
use super::reader::{DeadLetterReader, Gaps};
use crate::config::Nsqd;
use crate::nsq::scan::Scanner;
use crate::nsq::{Body, Channel, Message, MessageId, Packing, Publisher, Receipt};
use crate::records::pack::{Origin, Series};
use crate::stream::sources::{as_recorded, redrive_channel};

const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(90);
const REMOVAL_PASSES: usize = 3;

#[derive(Clone, Copy)]
pub struct Choice<'a> {
    /// Only the letters with this key.
    pub key: Option<&'a str>,
    /// The source topic of those that have no source.
    pub topic: Option<&'a str>,
}

struct Outgoing {
    message: Message,
    note: Option<MessageId>,
}

impl Body for Outgoing {}

impl Borrow<Message> for Outgoing {
    fn borrow(&self) -> &Message {
        &self.message
    }
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.message.body
    }
}

/// What the first home has confirmed of one nsqd's letters.
#[derive(Default)]
struct Sent {
    /// With their timestamps, since an nsqd whose clock went back can use an ID again.
    letters: BTreeSet<(MessageId, i64)>,
    notes: BTreeSet<MessageId>,
}

impl DeadLetterReader<'_> {
    /// Returns how many were sent. Letters that arrive meanwhile stay, so it ends even if they
    /// all fail again.
    pub async fn redrive(&self, choice: Choice<'_>) -> (usize, Gaps) {
        let ((nsqds, mut gaps), mut redriven) = (self.nsqds().await, 0);
        for nsqd in &nsqds {
            let mut letters = match self.open_letters(nsqd).await {
                Ok(Some(letters)) => letters,
                nothing => {
                    gaps.note(nsqd, nothing.map(drop));
                    continue;
                }
            };
            let mut sent = Sent::default();
            gaps.note(nsqd, self.send_on(nsqd, &mut letters, choice, &mut sent).await);
            redriven += sent.letters.len();
            gaps.note(nsqd, self.remove(nsqd, &mut letters, &sent).await);
            letters.close().await;
        }
        (redriven, gaps)
    }

    async fn send_on(
        &self,
        nsqd: &Nsqd,
        letters: &mut Scanner,
        choice: Choice<'_>,
        sent: &mut Sent,
    ) -> Result<()> {
        let mut copy = LetterCopy::default();
        copy.add(self, nsqd, letters).await?;
        letters.kept_during(self.publish(nsqd, copy, choice, sent)).await?
    }

    async fn publish(
        &self,
        nsqd: &Nsqd,
        copy: LetterCopy,
        choice: Choice<'_>,
        sent: &mut Sent,
    ) -> Result<()> {
        let Channel { nsqd: home, topic, name } =
            as_recorded(&self.state, redrive_channel(self.config, &self.layout));
        let publisher = Publisher::start(&self.client, &home, vec![(topic.clone(), name)]);
        let (topic, mut too_large, mut bad_packs) = (topic.into(), 0, 0);
        let origin =
            Origin { nsqd: nsqd.tcp.to_string(), topic: self.layout.dead_letter_topic.clone() };
        // Redrives may run side by side, so all have the same epoch.
        let packing = self.layout.is_packed().then(|| Packing::new(Series::new(0), origin, false));
        let named_origin =
            choice.topic.map(|it| Origin { nsqd: nsqd.tcp.to_string(), topic: it.into() }.into());
        let mut letters = copy.sorted(self.rules()).await?;
        while let Some(batch) = letters.next_batch().await? {
            let chosen = batch.into_iter().filter(|(letter, _)| letter.has_key(choice.key));
            let (left, chosen): (Vec<_>, Vec<_>) =
                chosen.partition(|(letter, _)| letter.is_bad_pack());
            bad_packs += left.len();
            let outgoing = chosen.into_iter().map(|(ListedLetter { mut message, .. }, note)| {
                let named = || Some(message.as_source(named_origin.as_ref()?).into());
                message.source = message.source.clone().or_else(named);
                Outgoing { message, note }
            });
            let (receipts, mut inbox) = unbounded_channel();
            publisher.publish_as(packing.as_ref(), &topic, outgoing.collect(), &receipts);
            drop(receipts);
            while let Some(receipt) = timeout(CONFIRMATION_PATIENCE, inbox.recv())
                .await
                .with_context(|| format!("nsqd {home} confirms nothing"))?
            {
                match receipt {
                    Receipt::Confirmed(letters) => {
                        for Outgoing { message, note } in letters {
                            sent.letters.insert((message.id, message.timestamp));
                            sent.notes.extend(note);
                        }
                    }
                    Receipt::TooLarge(letters) => too_large += letters.len(),
                }
            }
        }
        ensure!(
            too_large == 0,
            "{too_large} are above the --max-msg-size of nsqd {home}, and stay"
        );
        ensure!(bad_packs == 0, "{bad_packs} are packs that this version cannot read, and stay");
        Ok(())
    }

    /// The letters go before their notes, so that none is ever left without its reason.
    async fn remove(&self, nsqd: &Nsqd, letters: &mut Scanner, sent: &Sent) -> Result<()> {
        if sent.letters.is_empty() {
            return Ok(());
        }
        finish_all(letters, |it| sent.letters.contains(&(it.id, it.timestamp)))
            .await
            .context("letters that were sent may still be there, and would be sent again")?;
        let remove_notes = async {
            if !sent.notes.is_empty()
                && let Some(mut notes) = self.open_notes(nsqd).await?
            {
                finish_all(&mut notes, |it| sent.notes.contains(&it.id)).await?;
                notes.close().await;
            }
            anyhow::Ok(())
        };
        let removed = letters.kept_during(remove_notes).await.flatten();
        removed.context("the notes of letters that were sent may still be there")
    }
}

async fn finish_all(scanner: &mut Scanner, is_sent: impl Fn(&Message) -> bool) -> Result<()> {
    for _ in 0..REMOVAL_PASSES {
        let (mut pass, mut finished_any) = (scanner.pass(), false);
        while let Some(message) = pass.next().await? {
            if is_sent(&message) {
                pass.finish_last();
                finished_any = true;
            }
        }
        if !finished_any || pass.summary().timed_out == 0 {
            return Ok(());
        }
    }
    bail!("messages time out in nsqd before they can be finished")
}
