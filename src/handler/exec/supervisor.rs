//! Keeps a child running, and passes lines to and from it.

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use rustix::io::ioctl_fionread;
use tokio::io::AsyncWriteExt;
use tokio::process::ChildStdin;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::conversation::{Conversation, Request};
use super::lines::{each_line, each_piece};
use super::{Child, ChildHandle, MIN_LIFE};
use crate::config::Live;
use crate::handler::outcome::Outcome;
use crate::handler::{HandlerContext, Reply};
use crate::sys::backoff::Backoff;
use crate::sys::child::ProcessGroup;
use crate::sys::tasks;
use crate::telemetry::{NoticeKind, NoticeSlot};

const STABLE_LIFE: Duration = Duration::from_secs(10);
/// How long a child has to exit once its stdin is closed.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const LINES_PER_WRITE: usize = 256;
/// The longest that a timeout goes unnoticed.
const MAX_TICK: Duration = Duration::from_millis(100);

pub fn start(
    command: &[String],
    context: &HandlerContext,
) -> anyhow::Result<Arc<Mutex<ChildHandle>>> {
    let first =
        spawn(command).with_context(|| format!("handler.run: cannot start {:?}", command[0]))?;
    let child_handle = Arc::new(Mutex::new(Err("the child is starting".to_owned())));
    let supervisor = Supervisor {
        command: command.to_vec(),
        config: context.config.clone(),
        child_handle: Arc::clone(&child_handle),
        stop: context.stop.clone(),
        notice: context.notices.slot(NoticeKind::Handler, "exec handler"),
    };
    context.tasks.spawn(tasks::supervised(supervisor.run(first)));
    Ok(child_handle)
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
        let (requests, queue) = mpsc::channel(LINES_PER_WRITE);
        *self.child_handle.lock() = Ok(Child::new(requests, Instant::now() + probation));
        let conversation = Mutex::default();
        let mut answers =
            std::pin::pin!(each_line(stdout, |line| self.on_line(line, &conversation)));
        let read_to_the_end = tokio::select! {
            () = &mut answers => true,
            _ = self.feed(stdin, queue, &conversation) => false,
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

    /// Writes requests and times them, until the child closes its stdin or is overdue.
    async fn feed(
        &self,
        mut stdin: ChildStdin,
        mut queue: mpsc::Receiver<(Request, Reply)>,
        conversation: &Mutex<Conversation>,
    ) -> io::Result<()> {
        let limit = || self.config.borrow().handler.timeout;
        let (mut calls, mut text) = (Vec::new(), Vec::new());
        // How much has gone into the pipe: of `text`, and in all.
        let (mut sent, mut written) = (0, 0);
        let mut tick = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            tokio::select! {
                1.. = queue.recv_many(&mut calls, LINES_PER_WRITE), if text.is_empty() => {}
                length = stdin.write(&text[sent..]), if !text.is_empty() => {
                    let length = length?;
                    sent += length;
                    written += length as u64;
                }
                () = &mut tick, if !calls.is_empty() || conversation.lock().awaits_answer() => {
                    let read = written.saturating_sub(ioctl_fionread(&stdin).unwrap_or(0));
                    if conversation.lock().expire(read, limit(), Instant::now()).is_err() {
                        tracing::warn!(
                            "exec handler: a delivery has had no answer for twice handler.timeout"
                        );
                        return Ok(());
                    }
                    tick.as_mut().reset(Instant::now() + MAX_TICK.min(limit() / 16));
                }
                else => return Ok(()),
            }
            if sent == text.len() {
                text.clear();
                sent = 0;
                conversation.lock().write(&mut calls, &mut text, written, Instant::now());
            }
        }
    }

    fn on_line(&self, line: &str, conversation: &Mutex<Conversation>) {
        let complain = |problem: &dyn std::fmt::Display| {
            let start: String = line.chars().take(200).collect();
            self.notice.warn_with_detail(
                r#"a line on the child's stdout is no answer, and finishes nothing; expected {"shard": 0, "id": "...", "outcome": "done"}"#,
                &format!(", got {start:?}: {:.200}", problem.to_string().escape_debug().to_string()),
            );
        };
        let answer: Outcome = match serde_json::from_str(line) {
            Ok(answer) => answer,
            Err(error) => return complain(&error),
        };
        let result = answer.result();
        let Some(name) = answer.shard.zip(answer.id) else {
            return complain(&"it lacks the shard or the id");
        };
        if !conversation.lock().answer(&name, result) {
            return complain(&"no delivery with that shard and id is waiting");
        }
        self.notice.clear_after(STABLE_LIFE);
    }
}

fn spawn(command: &[String]) -> io::Result<ProcessGroup> {
    ProcessGroup::spawn(command, &[], [Stdio::piped(), Stdio::piped(), Stdio::piped()])
}
