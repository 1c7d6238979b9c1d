//! Child processes that do not outlive the member, however it ends.

use std::io::{self, PipeWriter, Write};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::FutureExt;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::output_pipes::{OutputPipes, Stream};

/// Leads the group, and kills it once the pipe from the member closes, as on `kill -9`. It is sent
/// the child's id, since a child such as `timeout` moves to a group of its own.
const GUARD: &str = r#"trap "" TERM INT HUP; read child; read _; kill -KILL -$child; kill -KILL 0"#;
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// A process left in the background may keep the pipes open for ever.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_millis(50);
const TAIL_BYTES: usize = 1024;
const TAIL_LINES: usize = 10;

/// A child and whatever it starts. All are killed when this is dropped.
pub struct ProcessGroup {
    pub child: Child,
    guard: Child,
    _guard_pipe: PipeWriter,
}

impl ProcessGroup {
    /// Its own process group also keeps a terminal's Ctrl-C from ending it before the drain.
    pub fn spawn(
        words: &[String],
        variables: &Variables,
        [stdin, stdout, stderr]: [Stdio; 3],
    ) -> io::Result<Self> {
        let ((far_end, mut guard_pipe), mut guard) = (io::pipe()?, Command::new("/bin/sh"));
        guard.args(["-c", GUARD]).stdin(far_end).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = guard.process_group(0).spawn()?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(variables.iter().cloned());
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        let group = guard.id().expect("it has not been waited for");
        let child = command.process_group(group as i32).spawn()?;
        writeln!(guard_pipe, "{}", child.id().expect("nor has this"))?;
        Ok(Self { child, guard, _guard_pipe: guard_pipe })
    }

    /// Signals both groups. That is safe, because a PID is not reused until its process is reaped.
    fn signal(&self, signal: Signal) {
        let leaders = [self.child.id(), self.guard.id()].into_iter().flatten();
        for group in leaders.filter_map(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, signal);
        }
    }

    /// Ends the guard alone, so that a service which the command started keeps running.
    async fn detach(mut self) {
        let _ = self.guard.kill().await;
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

pub type Variables = [(&'static str, String)];

/// What every job and hook is told. With no leader, that variable is empty.
pub fn variables(member: &str, leader: &str, epoch: u64) -> Vec<(&'static str, String)> {
    vec![
        ("NSQSHARD_MEMBER", member.to_owned()),
        ("NSQSHARD_LEADER", leader.to_owned()),
        ("NSQSHARD_EPOCH", epoch.to_string()),
    ]
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Gets SIGTERM before SIGKILL, and leaves nothing behind.
    Job,
    /// Is killed at once, since others count on its time limit. It may start a service.
    Hook,
}

pub enum End {
    Exited(ExitStatus),
    Stopped,
    /// [`Finished::output`] holds the error.
    NotStarted,
}

pub struct Finished {
    pub end: End,
    /// The last lines of both streams.
    pub output: String,
    pub stdout: String,
}

/// Runs a command until it exits or `stop` completes. Dropping the future kills it.
pub async fn run(
    kind: Kind,
    words: &[String],
    variables: &Variables,
    stop: impl Future<Output = ()>,
) -> Finished {
    let spawned = OutputPipes::open().and_then(|(pipes, [stdout, stderr])| {
        // A hook's service must outlive a member that dies while the hook still runs.
        if kind == Kind::Hook {
            pipes.keep_writable()?;
        }
        let group = ProcessGroup::spawn(words, variables, [Stdio::null(), stdout, stderr])?;
        Ok((group, Arc::new(pipes)))
    });
    let (mut group, pipes) = match spawned {
        Ok(spawned) => spawned,
        Err(error) => {
            let output = format!("cannot start {:?}: {error}", words[0]);
            return Finished { end: End::NotStarted, output, stdout: String::new() };
        }
    };
    let (both, stdout) = (Tail::default(), Tail::default());
    let tails = (both.clone(), stdout.clone());
    let keep = move |stream, bytes: &[u8]| {
        tails.0.push(bytes);
        if stream == Stream::Stdout {
            tails.1.push(bytes);
        }
    };
    // Shared, so that the final output is read below even if this task is kept waiting for a core.
    let read_pipes = Arc::clone(&pipes);
    let readers = async move { read_pipes.read(keep).await }.shared();
    let _reading = super::tasks::spawn(readers.clone());
    let end = tokio::select! {
        biased;
        Ok(status) = group.child.wait() => End::Exited(status),
        () = stop => End::Stopped,
    };
    match (kind, &end) {
        (Kind::Hook, End::Exited(_)) => group.detach().await,
        (Kind::Job, End::Stopped) => {
            group.signal(Signal::TERM);
            // A wrapper dies at once, but what it started holds the pipes until it is done.
            let _ = timeout(GRACE, readers.clone().then(|_| group.child.wait())).await;
            drop(group);
        }
        _ => drop(group),
    }
    if timeout(LAST_OUTPUT_TIMEOUT, readers).await.is_err()
        && let Err(error) = pipes.keep_writable()
    {
        tracing::warn!("what {:?} left running can no longer write its output: {error}", words[0]);
    }
    Finished { end, output: both.text(), stdout: stdout.text() }
}

#[derive(Clone, Default)]
struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    fn push(&self, bytes: &[u8]) {
        let mut tail = self.0.lock();
        tail.extend(bytes);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }

    fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.0.lock()).into_owned();
        let lines: Vec<_> = text.trim_end().lines().collect();
        lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
    }
}
