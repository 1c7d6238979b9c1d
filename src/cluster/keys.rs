//! Carries a command about keys to the members that own them, in a record that ends with the
//! command. So it works wherever etcd can be reached.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Cluster, View};
use crate::key::{Shard, shard_of};
use crate::records::{
    Ask, Capability, Change, Claim, Edit, Epoch, Incarnation, KeyAction, KeysAnswer, Lease,
    MAX_TEXT, Question, Role, Skip, State, WaitingKey, WaitingMessage,
};

const PATIENCE: Duration = Duration::from_secs(15);

/// The owner may have the request, and may yet carry it out.
#[derive(Debug, thiserror::Error)]
#[error("the shard's owner did not answer; look at `status` before you try again")]
pub struct NoAnswer;

#[derive(Default, Serialize, Deserialize)]
pub struct KeyListing {
    /// The longest wait first.
    pub keys: Vec<WaitingKey>,
    /// Why some may be missing.
    pub failures: Vec<String>,
}

/// One key, as it is just after an action.
#[derive(Serialize, Deserialize)]
pub struct KeyReport {
    /// `None` if its owner has no message of it.
    pub waiting: Option<WaitingKey>,
    pub messages: Vec<WaitingMessage>,
    /// Of the owner that answered.
    pub epoch: Epoch,
}

impl Cluster {
    /// Returns whether the key was stuck, on `message` if that is given, and so had it dead-lettered.
    pub async fn skip(&self, key: &str, message: Option<&str>) -> Result<bool> {
        let request = |lease, state: &State| {
            let (shard, &Claim { epoch, ref holder, .. }) = owner_of(key, state)?;
            if message.is_some() {
                // Version 0.1.0 would skip whichever message the key is stuck on.
                require_answers(holder, state)?;
            }
            let (key, message) = (key.to_owned(), message.map(str::to_owned));
            Ok(Edit::Skip(lease, Some(Skip { key, shard, epoch, message, skipped: None })))
        };
        let answer = |lease, state: &State| state.skips.get(&lease)?.skipped;
        self.exchange(request, answer, |lease| Edit::Skip(lease, None)).await
    }

    pub async fn act_on_key(&self, key: &str, action: KeyAction) -> Result<KeyReport> {
        self.act_on_key_at(key, None, action).await
    }

    /// If the key's oldest message is no longer `message`, it only reports on the key.
    pub async fn act_on_key_at(
        &self,
        key: &str,
        message: Option<String>,
        action: KeyAction,
    ) -> Result<KeyReport> {
        ensure!(key.len() <= MAX_TEXT, "the key is longer than {MAX_TEXT} bytes");
        let state = self.state();
        let (shard, owner) = owner_of(key, &state)?;
        let ask = Ask::Key { shard, key: key.to_owned(), action, message };
        let KeysAnswer { mut keys, messages, has_moved, .. } = self.ask(&owner.holder, ask).await?;
        ensure!(!has_moved, "shard {shard} is just moving, or its handler is starting; try again");
        Ok(KeyReport { waiting: keys.pop(), messages, epoch: owner.epoch })
    }

    /// The stuck and parked keys of every shard.
    pub async fn list_keys(&self) -> KeyListing {
        let (state, mut listing) = (self.state(), KeyListing::default());
        let owners =
            Vec::from_iter(state.members.values().filter(|it| !it.report.shards.is_empty()));
        let answers = join_all(owners.iter().map(|it| self.keys_of(&it.incarnation))).await;
        for (owner, keys) in owners.into_iter().zip(answers) {
            match keys {
                Ok(mut keys) => listing.keys.append(&mut keys),
                Err(error) => listing.failures.push(format!("{}: {error:#}", owner.incarnation.id)),
            }
        }
        let shards = state.layout.iter().flat_map(|layout| layout.shards());
        let unowned = Vec::from_iter(shards.filter(|&it| state.owner(Role::Shard(it)).is_none()));
        let unowned = (!unowned.is_empty()).then(|| crate::plan::ranges(&unowned));
        listing.failures.extend(unowned.map(|it| format!("no member owns the shards {it}")));
        listing.keys.sort_by_key(|it| it.oldest_ms.unwrap_or(u64::MAX));
        listing
    }

    async fn keys_of(&self, owner: &Incarnation) -> Result<Vec<WaitingKey>> {
        let mut keys = Vec::<WaitingKey>::new();
        loop {
            let after = keys.last().map(|it| (it.shard, it.key.clone()));
            let mut answer = self.ask(owner, Ask::Keys { after }).await?;
            keys.append(&mut answer.keys);
            if !answer.has_more {
                return Ok(keys);
            }
        }
    }

    async fn ask(&self, to: &Incarnation, ask: Ask) -> Result<KeysAnswer> {
        let request = |lease, state: &State| {
            require_answers(to, state)?;
            let question = Question { to: to.clone(), ask: ask.clone(), answer: None };
            Ok(Edit::Question(lease, Some(question.into())))
        };
        let answer = |lease, state: &State| state.questions.get(&lease)?.answer.clone();
        self.exchange(request, answer, |lease| Edit::Question(lease, None)).await
    }

    /// Writes a request under a new lease, waits for its answer, and deletes it.
    async fn exchange<T>(
        &self,
        request: impl Fn(Lease, &State) -> Result<Edit>,
        answer: impl Fn(Lease, &State) -> Option<T>,
        deletion: impl Fn(Lease) -> Edit,
    ) -> Result<T> {
        let lease = match &self.etcd {
            Some(etcd) => etcd.grant(PATIENCE).await?.0,
            None => Lease(fastrand::i64(..)),
        };
        self.update(|state| Ok(Change::unguarded([request(lease, state)?]))).await?;
        let (mut views, answer) = (self.view(), |view: &View| answer(lease, &view.state));
        let answered = timeout(PATIENCE, views.wait_for(|view| answer(view).is_some())).await;
        let answered = answered.ok().and_then(|view| answer(&*view.ok()?));
        let _ = self.update(|_| Ok(Change::unguarded([deletion(lease)]))).await;
        answered.ok_or(NoAnswer.into())
    }
}

/// Questions have no capability of their own. Every version that has `shelves` answers them.
fn require_answers(owner: &Incarnation, state: &State) -> Result<()> {
    let report = &state.members.get(&owner.id).context("the owner has just left")?.report;
    ensure!(
        report.capabilities.contains(&Capability::shelves()),
        "{} runs version {}, which cannot be asked about keys",
        owner.id,
        report.version()
    );
    Ok(())
}

fn owner_of<'a>(key: &str, state: &'a State) -> Result<(Shard, &'a Claim)> {
    let layout = state.layout.as_ref().context("the cluster has no shards")?;
    let shard = shard_of(key, layout.shard_count);
    let owner = state.owner(Role::Shard(shard));
    Ok((shard, owner.with_context(|| format!("shard {shard} has no owner"))?))
}
