//! Prints each delivery as a line of JSON. A message is done only once its line has been written.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::delivery::write_line;
use super::{Delivery, Failure, Handler, Outcomes, Reply};

type Line = (Delivery, Reply);

pub struct Stdout {
    lines: mpsc::Sender<Line>,
}

impl Stdout {
    pub fn start(fatal: tokio::sync::mpsc::UnboundedSender<anyhow::Error>) -> io::Result<Self> {
        // `io::Stdout` buffers, and reports success on a closed descriptor.
        let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let (lines, queue) = mpsc::channel();
        // A thread of its own, so that a blocked pipe holds up neither heartbeats nor the exit.
        std::thread::Builder::new().name("stdout".to_owned()).spawn(move || {
            if let Err(error) = print(&queue, out) {
                let _ = fatal.send(anyhow::Error::new(error).context("cannot write to stdout"));
            }
        })?;
        Ok(Self { lines })
    }
}

fn print(queue: &mpsc::Receiver<Line>, mut out: File) -> io::Result<()> {
    let mut text = Vec::new();
    while let Ok(first) = queue.recv() {
        let mut lines: Vec<_> = std::iter::once(first).chain(queue.try_iter()).collect();
        lines.retain(|(delivery, written)| delivery.is_wanted(written));
        text.clear();
        lines.iter().for_each(|(delivery, _)| write_line(&mut text, delivery));
        out.write_all(&text)?;
        lines.into_iter().for_each(|(_, written)| _ = written.send(Ok(())));
    }
    Ok(())
}

impl Handler for Stdout {
    /// The line is queued before the future is polled, which keeps a batch in order.
    fn handle(&self, delivery: Delivery) -> impl Future<Output = Result<(), Failure>> {
        let (written, confirmation) = oneshot::channel();
        let _ = self.lines.send((delivery, written));
        async {
            confirmation
                .await
                .unwrap_or_else(|_| Err(Failure::unavailable("the line was not written")))
        }
    }

    async fn handle_batch(&self, batch: Vec<Delivery>) -> Result<Outcomes, Failure> {
        Ok(Outcomes::Each(join_all(batch.into_iter().map(|it| self.handle(it))).await))
    }
}
