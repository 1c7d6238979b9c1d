//! One long-lived child that reads deliveries as JSON lines and answers each, in any order.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;

use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::ChildStdin;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Delivery, Failure, Handler, HandlerContext, Reply};
use crate::config::Live;
use crate::key::Shard;
use crate::sys::backoff::Backoff;
use crate::sys::child::ProcessGroup;
use crate::telemetry::{NoticeKind, NoticeSlot};

/// A child counts as ready once it has lived this long, and twice as long as an unstable
/// predecessor. So one that keeps dying is given no shards.
const MIN_LIFE: Duration = Duration::from_millis(500);
const STABLE_LIFE: Duration = Duration::from_secs(10);
/// How long a child has to exit once its stdin is closed.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const MAX_LINE: u64 = 64 << 10;
const MAX_BATCH: usize = 256;

/// The running child and when it counts as ready, or why there is none.
type ChildHandle = Result<(mpsc::Sender<(Delivery, Reply)>, Instant), String>;
/// What the child has been given, with when, and the call that waits for its answer.
type Unanswered = Mutex<HashMap<(Shard, String), (Instant, Reply)>>;

pub struct Exec {
    child_handle: Arc<Mutex<ChildHandle>>,
}

#[derive(Deserialize)]
struct Answer {
    shard: Shard,
    id: String,
    outcome: Outcome,
    error: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Done,
    Retry,
    Reject,
    Unavailable,
}

impl Exec {
    pub fn start(command: &[String], context: &HandlerContext) -> anyhow::Result<Self> {
        let first = spawn(command)
            .with_context(|| format!("handler.run: cannot start {:?}", command[0]))?;
        let child_handle = Arc::new(Mutex::new(Err("the child is starting".to_owned())));
        let supervisor = Supervisor {
            command: command.to_vec(),
            config: context.config.clone(),
            child_handle: Arc::clone(&child_handle),
            stop: context.stop.clone(),
            notice: context.notices.slot(NoticeKind::Handler, "exec handler"),
        };
        context.tasks.spawn(supervisor.run(first));
        Ok(Self { child_handle })
    }
}

impl Handler for Exec {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let (calls, _) = self.child_handle.lock().clone().map_err(Failure::unavailable)?;
        let (reply, answer) = oneshot::channel();
        let _ = calls.send((delivery, reply)).await;
        // Which message killed a child cannot be known, so none is charged an attempt.
        answer
            .await
            .unwrap_or_else(|_| Err(Failure::unavailable("the child ended before it answered")))
    }

    async fn ready(&self) -> Result<(), Failure> {
        let (calls, ready_at) = self.child_handle.lock().clone().map_err(Failure::unavailable)?;
        let _ =
            tokio::time::timeout_at(ready_at.min(Instant::now() + MIN_LIFE), calls.closed()).await;
        let is_ready = ready_at <= Instant::now() && !calls.is_closed();
        is_ready
            .then_some(())
            .ok_or_else(|| Failure::unavailable("the child has not yet stayed up"))
    }
}

struct Supervisor {
    command: Vec<String>,
    config: Live,
    child_handle: Arc<Mutex<ChildHandle>>,
    stop: CancellationToken,
    notice: NoticeSlot,
}

impl Supervisor {
    async fn run(self, first: ProcessGroup) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        let (mut spawned, mut probation) = (Ok(first), MIN_LIFE);
        loop {
            let started = Instant::now();
            let why = match spawned {
                Ok(group) => self.serve(group, probation).await,
                Err(error) => format!("cannot start {:?}: {error}", self.command[0]),
            };
            *self.child_handle.lock() = Err(why.clone());
            probation = MIN_LIFE.max(2 * started.elapsed());
            if started.elapsed() > STABLE_LIFE {
                backoff.reset();
                probation = MIN_LIFE;
            }
            if self.stop.run_until_cancelled(backoff.pause()).await.is_none() {
                return;
            }
            tracing::warn!("exec handler: {why}; starting it again");
            spawned = spawn(&self.command);
        }
    }

    /// Serves one child until it ends or the member stops. Returns how it ended.
    async fn serve(&self, mut group: ProcessGroup, probation: Duration) -> String {
        let child = &mut group.child;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.expect("all three are piped");
        let log = tokio::spawn(each_line(stderr, |line| {
            tracing::info!("exec handler: {:?}", String::from_utf8_lossy(line));
        }));
        let (calls, queue) = mpsc::channel(MAX_BATCH);
        *self.child_handle.lock() = Ok((calls, Instant::now() + probation));
        let unanswered = Unanswered::default();
        let mut answers = std::pin::pin!(each_line(stdout, |line| self.on_line(line, &unanswered)));
        let read_to_the_end = tokio::select! {
            () = &mut answers => true,
            _ = feed(stdin, queue, &unanswered) => false,
            _ = child.wait() => false,
            () = self.overdue(&unanswered) => false,
            () = self.stop.cancelled() => false,
        };
        // Its stdin is closed now. Its last answers still count.
        let last_answers = async {
            if !read_to_the_end {
                answers.await;
            }
        };
        let _ = timeout(EXIT_GRACE, async { tokio::join!(last_answers, child.wait()) }).await;
        let status = child.try_wait();
        drop(group);
        tokio::select! {
            _ = log => {}
            () = sleep(MIN_LIFE) => {}
        }
        match status {
            Ok(Some(status)) => format!("the child ended ({status})"),
            Ok(None) | Err(_) => "the child stopped answering, and was killed".to_owned(),
        }
    }

    /// Ready when the child has left a delivery unanswered for so long that it is restarted.
    async fn overdue(&self, unanswered: &Unanswered) {
        let patience = || 2 * self.config.borrow().handler.timeout;
        while unanswered.lock().values().all(|(given, _)| given.elapsed() < patience()) {
            sleep(patience() / 8).await;
        }
        tracing::warn!("exec handler: a delivery has had no answer for twice handler.timeout");
    }

    fn on_line(&self, line: &[u8], unanswered: &Unanswered) {
        let complain = |problem: &dyn std::fmt::Display| {
            let start: String = String::from_utf8_lossy(line).chars().take(200).collect();
            self.notice.warn_with_detail(
                r#"a line on the child's stdout is no answer, and finishes nothing; expected {"shard": 0, "id": "...", "outcome": "done"}"#,
                &format!(", got {start:?}: {:.200}", problem.to_string().escape_debug().to_string()),
            );
        };
        let Answer { shard, id, outcome, error } = match serde_json::from_slice(line) {
            Ok(answer) => answer,
            Err(error) => return complain(&error),
        };
        let Some((_, reply)) = unanswered.lock().remove(&(shard, id)) else {
            return complain(&"no delivery with that shard and id is waiting");
        };
        let reason = error.as_deref().unwrap_or("no reason given");
        let _ = reply.send(match outcome {
            Outcome::Done => Ok(()),
            Outcome::Retry => Err(Failure::retry(reason)),
            Outcome::Reject => Err(Failure::reject(reason)),
            Outcome::Unavailable => Err(Failure::unavailable(reason)),
        });
        self.notice.clear_after(STABLE_LIFE);
    }
}

async fn feed(
    mut stdin: ChildStdin,
    mut queue: mpsc::Receiver<(Delivery, Reply)>,
    unanswered: &Unanswered,
) -> io::Result<()> {
    let (mut calls, mut text) = (Vec::new(), Vec::new());
    while queue.recv_many(&mut calls, MAX_BATCH).await > 0 {
        text.clear();
        for (delivery, reply) in calls.drain(..).filter(|(it, reply)| it.is_wanted(reply)) {
            match unanswered.lock().entry((delivery.shard, delivery.id())) {
                // The child is still on an earlier attempt. A second copy could outlast the answer
                // to the first, and so run beside the key's next message.
                Entry::Occupied(mut earlier) => earlier.get_mut().1 = reply,
                Entry::Vacant(entry) => {
                    delivery.write_line(&mut text);
                    entry.insert((Instant::now(), reply));
                }
            }
        }
        stdin.write_all(&text).await?;
    }
    Ok(())
}

/// Passes on each line that is not blank. One that is too long comes in pieces.
async fn each_line(pipe: impl AsyncRead + Unpin, mut on_line: impl FnMut(&[u8])) {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    while let Ok(1..) = (&mut pipe).take(MAX_LINE).read_until(b'\n', &mut line).await {
        if let text @ [_, ..] = line.trim_ascii_end() {
            on_line(text);
        }
        line.clear();
    }
}

fn spawn(command: &[String]) -> io::Result<ProcessGroup> {
    ProcessGroup::spawn(command, &[], Stdio::piped())
}
