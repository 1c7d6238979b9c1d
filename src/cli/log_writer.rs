//! Writes a member's log from a thread of its own, so that nothing waits for whoever reads it.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use crate::telemetry::DROPPED_LOG_LINES;

/// More lines than this are dropped.
const QUEUE: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

enum Request {
    Write(Vec<u8>),
    Confirm(SyncSender<()>),
}

/// Takes each `write` as one line.
#[derive(Clone)]
pub struct LogWriter(SyncSender<Request>);

impl LogWriter {
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Self> {
        let (requests, queue) = sync_channel(QUEUE);
        std::thread::Builder::new().name("log".to_owned()).spawn(move || serve(queue, output))?;
        Ok(Self(requests))
    }

    /// For the end of the process. It gives up if the lines are not being read.
    pub fn wait_until_written(&self) {
        let (confirm, confirmed) = sync_channel(1);
        let _ = self.0.try_send(Request::Confirm(confirm));
        let _ = confirmed.recv_timeout(FLUSH_TIMEOUT);
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Request::Write(line.to_vec())).is_err() {
            DROPPED_LOG_LINES.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn serve(queue: Receiver<Request>, mut output: impl Write) {
    let mut reported = 0;
    let mut next = queue.recv().ok();
    while let Some(request) = next {
        let mut is_read = true;
        match request {
            Request::Confirm(confirm) => _ = confirm.send(()),
            Request::Write(line) => is_read = output.write_all(&line).is_ok(),
        }
        DROPPED_LOG_LINES.inc_by((!is_read).into());
        next = queue.try_recv().ok().or_else(|| {
            // Only now is there sure to be room for this line.
            let dropped = DROPPED_LOG_LINES.get();
            if is_read && dropped > reported {
                tracing::warn!(
                    "dropped {} lines of this log, since it was not read",
                    dropped - reported
                );
                reported = dropped;
            }
            queue.recv().ok()
        });
    }
}
