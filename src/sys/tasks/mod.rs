//! The threads on which a member's tasks run, and the watch for a task that panics or stalls.
//!
//! A task inherits its [`Supervisor`] from the one that spawns it. Where there is none, as in a
//! command, these functions spawn plain tasks on the current runtime.

mod stalls;

use std::any::Any;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::stalls::{Progress, Stalls};

/// Long enough to drop every task. A name lookup or a read of a file may hang for longer.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(200);

/// Dropping it cancels the task.
pub type Task<T = ()> = AbortOnDropHandle<T>;

/// Work on one set of threads cannot hold up work on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Threads {
    /// One thread, for the lease and what must happen when it ends.
    Control,
    /// For the connections to nsqd, routing, the built-in handlers, jobs and the admin API.
    Stream,
    /// The runtime of the program that embeds the member, for calls of that program's code.
    Program,
}

/// A member's own runtimes. Dropping them cancels their tasks.
pub struct Runtimes(Vec<Runtime>);

#[derive(Clone)]
pub struct Supervisor(Arc<Shared>);

struct Shared {
    control: Handle,
    stream: Handle,
    program: Handle,
    stalls: Mutex<Stalls>,
    /// The message of the first panic.
    panic: watch::Sender<Option<String>>,
}

struct Current {
    supervisor: Supervisor,
    threads: Threads,
    progress: Arc<Progress>,
}

tokio::task_local! {
    static CURRENT: Current;
}

impl Supervisor {
    /// The caller's runtime becomes [`Threads::Program`].
    pub fn start() -> io::Result<(Self, Runtimes)> {
        let mut runtimes = Runtimes(Vec::new());
        let mut start = |builder: &mut Builder, name: &str| {
            let runtime = builder.enable_all().thread_name(name).build()?;
            io::Result::Ok(runtimes.0.push_mut(runtime).handle().clone())
        };
        let shared = Shared {
            control: start(Builder::new_multi_thread().worker_threads(1), "nsqshard-lease")?,
            stream: start(&mut Builder::new_multi_thread(), "nsqshard-stream")?,
            program: Handle::current(),
            stalls: Mutex::default(),
            panic: watch::Sender::new(None),
        };
        Ok((Self(Arc::new(shared)), runtimes))
    }

    pub fn handle(&self, threads: Threads) -> &Handle {
        match threads {
            Threads::Control => &self.0.control,
            Threads::Stream => &self.0.stream,
            Threads::Program => &self.0.program,
        }
    }

    pub fn spawn<F>(&self, threads: Threads, work: F) -> Task<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        Task::new(self.handle(threads).spawn(self.supervise(threads, work)))
    }

    pub fn panic(&self) -> Option<String> {
        self.0.panic.borrow().clone()
    }

    pub async fn panicked(&self) {
        let _ = self.0.panic.subscribe().wait_for(Option::is_some).await;
    }

    /// For how many calls of this in a row a task has kept its thread, or a set of threads has run
    /// no task. So each set that is in use needs a task that wakes between any two calls.
    pub fn sample_stalls(&self) -> u32 {
        self.0.stalls.lock().sample()
    }

    fn supervise<F: Future>(
        &self,
        threads: Threads,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        let (supervisor, progress) = (self.clone(), self.0.stalls.lock().add(threads));
        let current = Current { supervisor: self.clone(), threads, progress: progress.clone() };
        // Boxed, or each layer here would hold a copy of it.
        let work = Box::pin(work);
        CURRENT.scope(current, async move {
            let mut work = pin!(AssertUnwindSafe(work).catch_unwind());
            let ended = poll_fn(|cx| progress.during(|| work.as_mut().poll(cx))).await;
            ended.unwrap_or_else(|panic| {
                let text = panic_text(&*panic).to_owned();
                supervisor.0.panic.send_modify(|first| _ = first.get_or_insert(text));
                resume_unwind(panic)
            })
        })
    }
}

impl Runtimes {
    /// Returns once the tasks have let go of their ports and files.
    pub async fn shut_down(mut self) {
        let wait = move || self.0.drain(..).for_each(|it| it.shutdown_timeout(SHUTDOWN_TIMEOUT));
        let _ = tokio::task::spawn_blocking(wait).await;
    }
}

impl Drop for Runtimes {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}

/// On the caller's threads, unless those are the program's.
pub fn spawn<F>(work: F) -> Task<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    match CURRENT.try_with(|it| it.threads) {
        Ok(Threads::Control) => spawn_on(Threads::Control, work),
        _ => spawn_on(Threads::Stream, work),
    }
}

pub fn spawn_on<F>(threads: Threads, work: F) -> Task<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    match CURRENT.try_with(|it| it.supervisor.clone()) {
        Ok(supervisor) => supervisor.spawn(threads, work),
        Err(_) => Task::new(tokio::spawn(work)),
    }
}

/// For a task that something else spawns beside the caller, such as a `JoinSet`.
pub fn supervised<F: Future>(work: F) -> impl Future<Output = F::Output> {
    match CURRENT.try_with(|it| (it.supervisor.clone(), it.threads)) {
        Ok((supervisor, threads)) => supervisor.supervise(threads, work).left_future(),
        Err(_) => work.right_future(),
    }
}

/// Shows that the calling task is busy and not stalled, though it has yet to yield.
pub fn note_progress() {
    let _ = CURRENT.try_with(|it| it.progress.note());
}

pub fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
