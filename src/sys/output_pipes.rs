//! A command's stdout and stderr, which stay writable for whatever it leaves running.
//!
//! A write to a pipe that nobody reads ends the writer, with SIGPIPE. So a small shell holds the
//! reading ends too, and discards what comes once the member has let go of them or has died.

use std::io::{self, ErrorKind, PipeWriter};
use std::process::Stdio;

use futures_util::future::join;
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
    keeper: Child,
    _keeper_pipe: PipeWriter,
}

impl OutputPipes {
    /// Also returns the command's stdout and stderr.
    pub fn open() -> io::Result<(Self, [Stdio; 2])> {
        let ((stdout, out), (stderr, err)) = (io::pipe()?, io::pipe()?);
        let ((far_end, keeper_pipe), mut keeper) = (io::pipe()?, Command::new("/bin/sh"));
        keeper.args(["-c", KEEPER]).process_group(0);
        keeper.stdin(far_end).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let pipes = Self {
            stdout: Receiver::from_owned_fd_unchecked(stdout.into())?,
            stderr: Receiver::from_owned_fd_unchecked(stderr.into())?,
            keeper: keeper.spawn()?,
            _keeper_pipe: keeper_pipe,
        };
        Ok((pipes, [out.into(), err.into()]))
    }

    /// Reads until no writer is left. Dropping the future leaves the rest to the keeper.
    pub async fn read(mut self, on_output: impl Fn(Stream, &[u8])) {
        let stdout = read(&self.stdout, |bytes| on_output(Stream::Stdout, bytes));
        let stderr = read(&self.stderr, |bytes| on_output(Stream::Stderr, bytes));
        if let (Ok(()), Ok(())) = join(stdout, stderr).await {
            let _ = self.keeper.start_kill();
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
