//! One long-lived child that reads deliveries as JSON lines and answers each, in any order.

mod answer;
mod unanswered;

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use rustix::io::ioctl_fionread;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::ChildStdin;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::answer::{AbridgedLine, Answer};
use self::unanswered::Unanswered;
use super::{Delivery, Failure, Handler, HandlerContext, Reply};
use crate::config::Live;
use crate::sys::backoff::Backoff;
use crate::sys::child::ProcessGroup;
use crate::sys::tasks;
use crate::telemetry::{NoticeKind, NoticeSlot};

/// A child counts as ready once it has lived this long, and twice as long as an unstable
/// predecessor. So one that keeps dying is given no shards.
const MIN_LIFE: Duration = Duration::from_millis(500);
const STABLE_LIFE: Duration = Duration::from_secs(10);
/// How long a child has to exit once its stdin is closed.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const MAX_PIECE: u64 = 64 << 10;
const MAX_BATCH: usize = 256;
/// The longest that a timeout goes unnoticed.
const MAX_TICK: Duration = Duration::from_millis(100);

/// The running child and when it counts as ready, or why there is none.
type ChildHandle = Result<(mpsc::Sender<(Delivery, Reply)>, Instant), String>;

pub struct Exec {
    child_handle: Arc<Mutex<ChildHandle>>,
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
        context.tasks.spawn(tasks::supervised(supervisor.run(first)));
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
        let log = tokio::spawn(tasks::supervised(each_piece(stderr, |piece| {
            if let line @ [_, ..] = piece.trim_ascii_end() {
                tracing::info!("exec handler: {:?}", String::from_utf8_lossy(line));
            }
        })));
        let (calls, queue) = mpsc::channel(MAX_BATCH);
        *self.child_handle.lock() = Ok((calls, Instant::now() + probation));
        let unanswered = Mutex::default();
        let mut answers = std::pin::pin!(each_line(stdout, |line| self.on_line(line, &unanswered)));
        let read_to_the_end = tokio::select! {
            () = &mut answers => true,
            _ = self.feed(stdin, queue, &unanswered) => false,
            _ = child.wait() => false,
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

    /// Writes deliveries and times them, until the child closes its stdin or is overdue.
    async fn feed(
        &self,
        mut stdin: ChildStdin,
        mut queue: mpsc::Receiver<(Delivery, Reply)>,
        unanswered: &Mutex<Unanswered>,
    ) -> io::Result<()> {
        let limit = || self.config.borrow().handler.timeout;
        let (mut calls, mut text) = (Vec::new(), Vec::new());
        // How much has gone into the pipe: of `text`, and in all.
        let (mut sent, mut written) = (0, 0);
        let mut tick = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            tokio::select! {
                1.. = queue.recv_many(&mut calls, MAX_BATCH), if sent == text.len() => {
                    text.clear();
                    sent = 0;
                    let (mut unanswered, now) = (unanswered.lock(), Instant::now());
                    for (delivery, reply) in calls.drain(..).filter(|(it, to)| it.is_wanted(to)) {
                        let offset = written + text.len() as u64;
                        if unanswered.add((delivery.shard, delivery.id()), offset, reply, now) {
                            delivery.write_line(&mut text);
                        }
                    }
                }
                length = stdin.write(&text[sent..]), if sent < text.len() => {
                    let length = length?;
                    sent += length;
                    written += length as u64;
                }
                () = &mut tick, if !unanswered.lock().is_empty() => {
                    let read = written.saturating_sub(ioctl_fionread(&stdin).unwrap_or(0));
                    if unanswered.lock().expire(read, limit(), Instant::now()).is_err() {
                        tracing::warn!(
                            "exec handler: a delivery has had no answer for twice handler.timeout"
                        );
                        return Ok(());
                    }
                    tick.as_mut().reset(Instant::now() + MAX_TICK.min(limit() / 16));
                }
                else => return Ok(()),
            }
        }
    }

    fn on_line(&self, line: &str, unanswered: &Mutex<Unanswered>) {
        let complain = |problem: &dyn std::fmt::Display| {
            let start: String = line.chars().take(200).collect();
            self.notice.warn_with_detail(
                r#"a line on the child's stdout is no answer, and finishes nothing; expected {"shard": 0, "id": "...", "outcome": "done"}"#,
                &format!(", got {start:?}: {:.200}", problem.to_string().escape_debug().to_string()),
            );
        };
        let answer: Answer = match serde_json::from_str(line) {
            Ok(answer) => answer,
            Err(error) => return complain(&error),
        };
        let result = answer.result();
        if !unanswered.lock().answer(&(answer.shard, answer.id), result) {
            return complain(&"no delivery with that shard and id is waiting");
        }
        self.notice.clear_after(STABLE_LIFE);
    }
}

/// Passes on each line that is not blank. A long one is abridged.
async fn each_line(pipe: impl AsyncRead + Unpin, mut on_line: impl FnMut(&str)) {
    let mut pass_on = |line: &[u8]| {
        if let line @ [_, ..] = line.trim_ascii_end() {
            on_line(&String::from_utf8_lossy(line));
        }
    };
    let mut long: Option<AbridgedLine> = None;
    each_piece(pipe, |piece| {
        let ends_line = piece.ends_with(b"\n");
        if ends_line && long.is_none() {
            return pass_on(piece);
        }
        long.get_or_insert_default().extend(piece);
        long.take_if(|_| ends_line).into_iter().for_each(|line| pass_on(&line.finish()));
    })
    .await;
    long.into_iter().for_each(|line| pass_on(&line.finish()));
}

/// Passes on each line with its ending, or a long one in pieces.
async fn each_piece(pipe: impl AsyncRead + Unpin, mut on_piece: impl FnMut(&[u8])) {
    let (mut pipe, mut piece) = (BufReader::new(pipe), Vec::new());
    while let Ok(1..) = (&mut pipe).take(MAX_PIECE).read_until(b'\n', &mut piece).await {
        on_piece(&piece);
        piece.clear();
    }
}

fn spawn(command: &[String]) -> io::Result<ProcessGroup> {
    ProcessGroup::spawn(command, &[], [Stdio::piped(), Stdio::piped(), Stdio::piped()])
}
