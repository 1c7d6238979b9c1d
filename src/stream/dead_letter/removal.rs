//! Takes chosen letters and their notes out of nsqd, to delete them or once they are redriven.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::choice::Choice;
use super::copy::{LetterCopy, SortedLetters};
use super::reader::{DeadLetterReader, Gaps};
use crate::config::Nsqd;
use crate::nsq::scan::Scanner;
use crate::nsq::{Message, MessageId};

const REMOVAL_PASSES: usize = 3;
const LETTERS_PER_REPORT: u64 = 100;

/// What becomes of the letters that are removed.
#[derive(Clone, Copy)]
pub enum Disposal<'a> {
    /// `topic` is the source topic of those that have no source.
    Redrive {
        topic: Option<&'a str>,
    },
    Delete,
}

impl Disposal<'_> {
    fn if_letters_stay(self) -> &'static str {
        match self {
            Self::Redrive { .. } => {
                "letters that were sent may still be there, and would be sent again"
            }
            Self::Delete => "some letters may have been deleted, and are not counted",
        }
    }
}

/// How far the work on one nsqd has come.
pub enum Progress {
    Reading,
    /// Counts the letters that are not chosen too.
    Sending {
        done: u64,
        of: u64,
    },
    Removing {
        done: u64,
        of: u64,
    },
}

pub(super) type Report<'a> = &'a (dyn Fn(Progress) + Sync);

/// The letters of one nsqd that may go, and their notes.
#[derive(Default)]
pub(super) struct Removable {
    /// With their timestamps, since an nsqd whose clock went back can use an ID again.
    letters: BTreeSet<(MessageId, i64)>,
    notes: BTreeSet<MessageId>,
}

impl Removable {
    pub fn insert(&mut self, letter: &Message, note: Option<MessageId>) {
        self.letters.insert((letter.id, letter.timestamp));
        self.notes.extend(note);
    }

    async fn insert_chosen(&mut self, mut letters: SortedLetters, choice: &Choice) -> Result<()> {
        while let Some(batch) = letters.next_batch().await? {
            for (letter, note) in batch.iter().filter(|(it, _)| choice.includes(it)) {
                self.insert(&letter.message, *note);
            }
        }
        Ok(())
    }
}

impl DeadLetterReader<'_> {
    /// Returns how many were sent or deleted. Letters that arrive meanwhile stay, so a redrive
    /// ends even if they all fail again.
    pub async fn dispose_of(
        &self,
        mut choice: Choice,
        disposal: Disposal<'_>,
        report: impl Fn(&Nsqd, Progress) + Sync,
    ) -> (usize, Gaps) {
        let ((nsqds, mut gaps), mut count) = (self.nsqds().await, 0);
        if let Some(ids) = &mut choice.ids {
            self.find_nsqds_of(ids, &nsqds, &mut gaps).await;
        }
        for nsqd in &nsqds {
            if choice.ids_on(nsqd).is_some_and(BTreeSet::is_empty) {
                continue;
            }
            let report = |progress| report(nsqd, progress);
            report(Progress::Reading);
            let mut letters = match self.open_letters(nsqd).await {
                Ok(Some(letters)) => letters,
                nothing => {
                    gaps.note(nsqd, nothing.map(drop));
                    continue;
                }
            };
            let mut removable = Removable::default();
            let prepare = async {
                let mut copy = LetterCopy::default();
                copy.add(self, nsqd, &mut letters, choice.ids_on(nsqd)).await?;
                let go_through = async {
                    let copy = copy.sorted(self.rules()).await?;
                    match disposal {
                        Disposal::Redrive { topic } => {
                            self.send(nsqd, copy, &choice, topic, &mut removable, &report).await
                        }
                        Disposal::Delete => removable.insert_chosen(copy, &choice).await,
                    }
                };
                letters.kept_during(go_through).await?
            };
            gaps.note(nsqd, prepare.await);
            // The letters go before their notes, so that none is ever left without its reason.
            let removed = remove_letters(&mut letters, &removable.letters, &report).await;
            if removed.is_ok() || matches!(disposal, Disposal::Redrive { .. }) {
                count += removable.letters.len();
            }
            let outcome = match removed {
                Ok(()) if removable.notes.is_empty() => Ok(()),
                Ok(()) => {
                    let removed = letters.kept_during(self.remove_notes(nsqd, &removable.notes));
                    let removed = removed.await.flatten();
                    removed.context("the letters were removed, but their notes may still be there")
                }
                Err(error) => Err(error.context(disposal.if_letters_stay())),
            };
            gaps.note(nsqd, outcome);
            letters.close().await;
        }
        (count, gaps)
    }

    async fn remove_notes(&self, nsqd: &Nsqd, ids: &BTreeSet<MessageId>) -> Result<()> {
        if let Some(mut notes) = self.open_notes(nsqd).await? {
            finish_all(&mut notes, |it| ids.contains(&it.id)).await?;
            notes.close().await;
        }
        Ok(())
    }
}

async fn remove_letters(
    scanner: &mut Scanner,
    letters: &BTreeSet<(MessageId, i64)>,
    report: Report<'_>,
) -> Result<()> {
    if letters.is_empty() {
        return Ok(());
    }
    let (mut done, of) = (0, letters.len() as u64);
    report(Progress::Removing { done, of });
    let goes = |letter: &Message| {
        let goes = letters.contains(&(letter.id, letter.timestamp));
        if goes {
            done += 1;
            if done % LETTERS_PER_REPORT == 0 || done == of {
                report(Progress::Removing { done, of });
            }
        }
        goes
    };
    finish_all(scanner, goes).await
}

async fn finish_all(scanner: &mut Scanner, mut goes: impl FnMut(&Message) -> bool) -> Result<()> {
    for _ in 0..REMOVAL_PASSES {
        let (mut pass, mut finished_any) = (scanner.pass(), false);
        while let Some(message) = pass.next().await? {
            if goes(&message) {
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
