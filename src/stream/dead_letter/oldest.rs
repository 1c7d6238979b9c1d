//! Lists the oldest few letters, in memory that does not grow with the rest.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::listed::ListedLetter;
use super::notes::Notes;
use super::reader::{DeadLetterReader, Gaps, read_note};
use crate::config::Nsqd;
use crate::nsq::scan::Scanner;
use crate::nsq::{Body, Message, MessageId};
use crate::records::{Fingerprint, Note};

const MAX_LETTERS: usize = 100;
const MAX_BYTES: usize = 4 << 20;

pub struct OldestLetters {
    /// Oldest first.
    pub letters: Vec<ListedLetter>,
    pub total: u64,
    pub gaps: Gaps,
}

/// A letter's timestamp, its nsqd's place among those read, and its ID.
type Rank = (i64, usize, MessageId);

/// The oldest of what it is offered, in any order and however often, with none left out between.
#[derive(Default)]
struct Selection {
    messages: BTreeMap<Rank, Message>,
    bytes: usize,
    oldest_dropped: Option<Rank>,
}

impl Selection {
    fn offer(&mut self, place: usize, mut message: Message) {
        let rank = (message.timestamp, place, message.id);
        if self.oldest_dropped.is_some_and(|it| it <= rank) || self.messages.contains_key(&rank) {
            return;
        }
        message.detach();
        self.bytes += message.body.len();
        self.messages.insert(rank, message);
        while self.messages.len() > if self.bytes > MAX_BYTES { 1 } else { MAX_LETTERS }
            && let Some((rank, newest)) = self.messages.pop_last()
        {
            self.bytes -= newest.body.len();
            self.oldest_dropped = Some(rank);
        }
    }

    fn bodies_from(&self, place: usize) -> Vec<(Rank, Fingerprint)> {
        let from_there = self.messages.iter().filter(|((_, from, _), _)| *from == place);
        from_there.map(|(&rank, message)| (rank, Fingerprint::of(&message.body))).collect()
    }
}

#[derive(Default)]
struct Found {
    selection: Selection,
    notes: BTreeMap<Rank, Note>,
    total: u64,
}

impl DeadLetterReader<'_> {
    pub async fn oldest(&self) -> OldestLetters {
        let ((nsqds, mut gaps), mut found) = (self.nsqds().await, Found::default());
        for (place, nsqd) in nsqds.iter().enumerate() {
            let outcome = match self.open_letters(nsqd).await {
                Ok(Some(mut letters)) => {
                    let outcome = self.select_from(nsqd, place, &mut letters, &mut found).await;
                    letters.close().await;
                    outcome
                }
                nothing => nothing.map(drop),
            };
            gaps.note(nsqd, outcome);
        }
        let (Found { selection, mut notes, total }, rules) = (found, self.rules());
        let listed = |(rank, message): (Rank, _)| {
            ListedLetter::new(&nsqds[rank.1], message, notes.remove(&rank), &rules)
        };
        let letters = Vec::from_iter(selection.messages.into_iter().map(listed));
        OldestLetters { total: total.max(letters.len() as u64), letters, gaps }
    }

    async fn select_from(
        &self,
        nsqd: &Nsqd,
        place: usize,
        letters: &mut Scanner,
        Found { selection, notes, total }: &mut Found,
    ) -> Result<()> {
        let mut pass = letters.pass();
        while let Some(message) = pass.next().await? {
            selection.offer(place, message);
        }
        *total += pass.summary().at_start;
        notes.retain(|rank, _| selection.messages.contains_key(rank));
        let bodies = selection.bodies_from(place);
        if !bodies.is_empty() {
            let read = letters.kept_during(self.notes_for(nsqd, &bodies)).await?;
            let mut read = read.context("the reasons could not be read")?;
            for (rank, body) in bodies {
                notes.extend(read.take_oldest(body).map(|note| (rank, note)));
            }
        }
        Ok(())
    }

    async fn notes_for(&self, nsqd: &Nsqd, bodies: &[(Rank, Fingerprint)]) -> Result<Notes> {
        let (mut wanted, mut notes) = (BTreeMap::<_, usize>::new(), Notes::new());
        bodies.iter().for_each(|&(_, body)| *wanted.entry(body).or_default() += 1);
        let Some(mut scanner) = self.open_notes(nsqd).await? else { return Ok(notes) };
        let mut pass = scanner.pass();
        while let Some(message) = pass.next().await? {
            if let Some(note) = read_note(&message)
                && let Some((&body, &count)) = wanted.get_key_value(&note.body)
            {
                notes.insert(body, message.id, note);
                notes.keep_oldest(body, count);
            }
        }
        scanner.close().await;
        Ok(notes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    /// Offers letters of (timestamp, size), and returns the timestamps that are kept.
    fn kept(offers: impl IntoIterator<Item = (i64, usize)>) -> Vec<i64> {
        let mut selection = Selection::default();
        for (timestamp, size) in offers {
            let body = vec![0; size];
            selection.offer(0, Message::new(id(timestamp as u64), timestamp, body));
        }
        selection.messages.values().map(|it| it.timestamp).collect()
    }

    #[test]
    fn the_oldest_are_kept_once_each_whatever_the_order() {
        let offers = (0..900).map(|n| (n * 7 % 300, 1));
        assert_eq!(kept(offers), Vec::from_iter(0..100));
    }

    #[test]
    fn large_bodies_shorten_the_list_but_leave_no_gap() {
        assert_eq!(kept([(2, MAX_BYTES), (1, 10), (3, 10), (0, 10)]), [0, 1]);
        assert_eq!(kept([(2, 10), (1, 2 * MAX_BYTES)]), [1]);
    }
}
