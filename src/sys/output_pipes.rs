//! A command's stdout and stderr, which stay writable for whatever it leaves running.
//!
//! A write to a pipe that nobody reads ends the writer, with SIGPIPE. So a small shell, the keeper,
//! can be given the reading ends too. It discards what comes once the member has let go of them or
//! has died.

use std::io::{self, ErrorKind, PipeWriter};
use std::os::fd::AsFd;
use std::process::Stdio;

use futures_util::future::join;
use parking_lot::Mutex;
use rustix::io::ioctl_fionread;
use tokio::io::Interest;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::task::coop::consume_budget;

/// Is given the reading ends in place of its own stdout and stderr, and starts on them when its
/// stdin closes. It ends with the last writer.
const KEEPER: &str = r#"trap "" TERM INT HUP; exec 3<&1 4<&2 >/dev/null 2>&1; read _
PATH=$PATH:/bin:/usr/bin; cat <&3 & cat <&4; wait"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub struct OutputPipes {
    stdout: Receiver,
    stderr: Receiver,
    /// With its stdin, which closes only once this process can no longer read.
    keeper: Mutex<Option<(Child, PipeWriter)>>,
}

impl OutputPipes {
    /// Also returns the command's stdout and stderr.
    pub fn open() -> io::Result<(Self, [Stdio; 2])> {
        let ((stdout, out), (stderr, err)) = (io::pipe()?, io::pipe()?);
        let pipes = Self {
            stdout: Receiver::from_owned_fd_unchecked(stdout.into())?,
            stderr: Receiver::from_owned_fd_unchecked(stderr.into())?,
            keeper: Mutex::default(),
        };
        Ok((pipes, [out.into(), err.into()]))
    }

    /// Starts the keeper, unless there is one. That costs about as much as an empty command.
    pub fn keep_writable(&self) -> io::Result<()> {
        let mut keeper = self.keeper.lock();
        if keeper.is_none() {
            let ((far_end, stdin), mut command) = (io::pipe()?, Command::new("/bin/sh"));
            command.args(["-c", KEEPER]).process_group(0).stdin(far_end);
            command.stdout(self.stdout.as_fd().try_clone_to_owned()?);
            command.stderr(self.stderr.as_fd().try_clone_to_owned()?);
            *keeper = Some((command.spawn()?, stdin));
        }
        Ok(())
    }

    /// Reads until no writer is left.
    pub async fn read(&self, on_output: impl Fn(Stream, &[u8])) {
        let stdout = read(&self.stdout, |bytes| on_output(Stream::Stdout, bytes));
        let stderr = read(&self.stderr, |bytes| on_output(Stream::Stderr, bytes));
        if let (Ok(()), Ok(())) = join(stdout, stderr).await
            && let Some((keeper, _)) = &mut *self.keeper.lock()
        {
            let _ = keeper.start_kill();
        }
    }
}

/// The keeper shares the pipe's flags, and `cat` fails on one that does not block. So the pipe is
/// left blocking, and is read only when it is known to hold something.
async fn read(pipe: &Receiver, on_output: impl Fn(&[u8])) -> io::Result<()> {
    let (mut buffer, mut is_closed) = (vec![0; 8 << 10], false);
    loop {
        if ioctl_fionread(pipe)? > 0 {
            let length = rustix::io::read(pipe, &mut buffer[..])?;
            on_output(&buffer[..length]);
            consume_budget().await;
        } else if is_closed {
            return Ok(());
        } else {
            is_closed = pipe.ready(Interest::READABLE).await?.is_read_closed();
            // Clears the readiness, so that the next wait is for new output.
            let _ = pipe.try_io(|| Err::<(), _>(ErrorKind::WouldBlock.into()));
        }
    }
}
