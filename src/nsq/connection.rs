//! One socket to nsqd, with its buffers, handshake, heartbeats and read deadline.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_util::either::Either;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::codec::{self, Command, Frame};
use super::{Client, Error};
use crate::config::Nsqd;
use crate::sys::clock::millis;
use crate::sys::tls::TlsStream;
use crate::sys::{tasks, text_file};

/// nsqd's minimum. It drops a client after two silent intervals, which ends delivery to a frozen one.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// How late a heartbeat may be.
const SILENCE: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
const OUTPUT_BUFFER: usize = 64 << 10;
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_READ: usize = 2 << 10;
const MAX_READ: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// With this heartbeat interval.
    Publish(Duration),
    /// Subscribes, at `RDY 0`.
    Consume { topic: &'a str, channel: &'a str },
}

/// What nsqd allows this connection.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct ServerLimits {
    pub max_rdy_count: usize,
    /// In milliseconds. `TOUCH` cannot hold a message for longer.
    pub max_msg_timeout: u64,
}

/// nsqd's answer to `IDENTIFY`.
#[derive(Deserialize)]
struct Features {
    #[serde(flatten)]
    limits: ServerLimits,
    #[serde(default)]
    auth_required: bool,
    #[serde(default)]
    tls_v1: bool,
}

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub struct Connection {
    stream: Stream,
    input: BytesMut,
    pub output: BytesMut,
    /// Follows the traffic, so that a thousand idle connections stay small.
    read_size: usize,
    last_heard: Instant,
    last_sent: Instant,
    heartbeat: Duration,
}

impl Connection {
    fn new(stream: Stream, heartbeat: Duration) -> Self {
        let (input, output) = Default::default();
        Self {
            stream,
            input,
            output,
            read_size: MIN_READ,
            last_heard: Instant::now(),
            last_sent: Instant::now(),
            heartbeat,
        }
    }

    /// Connects, identifies and authenticates.
    pub async fn open(
        client: &Client,
        nsqd: &Nsqd,
        client_id: &str,
        purpose: Purpose<'_>,
    ) -> Result<(Self, ServerLimits), Error> {
        // nsqd refuses a client that asks for more than its flags allow. With 0, it chooses.
        let (heartbeat, output_buffer, msg_timeout) = match purpose {
            Purpose::Publish(heartbeat) => (heartbeat, 0, Duration::ZERO),
            Purpose::Consume { .. } => {
                let http = &client.http;
                // Not `try_join`, whose error would vary from one try to the next, and fill the log.
                let (buffer, timeout) =
                    tokio::join!(http.max_output_buffer_size(nsqd), http.max_msg_timeout(nsqd));
                (HEARTBEAT, buffer?.min(OUTPUT_BUFFER), timeout?.min(client.msg_timeout))
            }
        };
        let address = &nsqd.tcp;
        let handshake = async {
            let stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
            stream.set_nodelay(true)?;
            let mut connection = Self::new(Either::Left(stream), heartbeat);
            connection.output.extend_from_slice(codec::MAGIC);
            let identity = serde_json::json!({
                "client_id": client_id,
                "hostname": rustix::system::uname().nodename().to_string_lossy(),
                "user_agent": concat!("nsqshard/", env!("CARGO_PKG_VERSION")),
                "feature_negotiation": true,
                "tls_v1": client.tls.is_some(),
                "heartbeat_interval": millis(heartbeat),
                "output_buffer_size": output_buffer,
                "msg_timeout": millis(msg_timeout),
            });
            let answer = connection.ask(Command::Identify(&identity.to_string())).await?;
            let Features { limits, auth_required, tls_v1 } =
                serde_json::from_slice(&answer).map_err(|_| Error::refused(&answer))?;
            if let Some(tls) = &client.tls {
                let (true, Either::Left(plain)) = (tls_v1, connection.stream) else {
                    return Err(Error::NoTls);
                };
                // With new buffers, so that nothing read in the clear is taken as part of the TLS stream.
                let secured = tls.connect(&address.host, plain).await?;
                connection = Self::new(Either::Right(Box::new(secured)), heartbeat);
                connection.answer().await?;
            }
            // Only when asked: `AUTH` is fatal on an nsqd that has no auth server.
            if auth_required {
                let secret = client.auth_secret.as_ref().ok_or(Error::AuthRequired)?;
                let secret = text_file::reveal_off_runtime(secret).await.map_err(Error::Secret)?;
                connection.ask(Command::Auth(&secret)).await?;
            }
            if let Purpose::Consume { topic, channel } = purpose {
                connection.ask(Command::Sub { topic, channel }).await?;
            }
            Ok((connection, limits))
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| Error::Silent)?
    }

    async fn ask(&mut self, command: Command<'_>) -> Result<Bytes, Error> {
        self.send(command);
        self.answer().await
    }

    async fn answer(&mut self) -> Result<Bytes, Error> {
        loop {
            match self.next_frame()? {
                Some(Frame::Response(answer)) => return Ok(answer),
                Some(other) => return Err(Error::Refused(format!("{other:?}"))),
                None => poll_fn(|cx| self.poll_exchange(cx)).await?,
            }
        }
    }

    /// Queues a command. It leaves with the next poll.
    pub fn send(&mut self, command: Command<'_>) {
        command.encode(&mut self.output);
    }

    /// Writes what the socket takes, and is ready once more input has been read.
    pub fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let _ = self.poll_flush(cx)?;
        self.poll_fill(cx)
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while !self.output.is_empty() {
            self.last_sent = Instant::now();
            ready!(poll_write_buf(Pin::new(&mut self.stream), cx, &mut self.output))?;
        }
        // TLS holds back what the socket did not take. For plain TCP this does nothing.
        Pin::new(&mut self.stream).poll_flush(cx).map_err(Error::Io)
    }

    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.make_room();
        match ready!(poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input)) {
            Ok(0) => Poll::Ready(Err(Error::Closed)),
            // nsqd closes the socket without ending TLS first.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Poll::Ready(Err(Error::Closed))
            }
            Err(error) => Poll::Ready(Err(error.into())),
            Ok(read) => {
                self.read_size = (2 * read).max(self.read_size / 2).clamp(MIN_READ, MAX_READ);
                self.last_heard = Instant::now();
                Poll::Ready(Ok(()))
            }
        }
    }

    /// A message keeps its whole buffer alive. So a large frame gets one of exactly its size, which
    /// the connection lets go of once it is full.
    fn make_room(&mut self) {
        let incomplete =
            codec::frame_length(&self.input).filter(|&it| it > self.input.len().max(MAX_READ));
        match incomplete {
            Some(length) if self.input.capacity() < length => {
                let start = std::mem::replace(&mut self.input, BytesMut::with_capacity(length));
                self.input.extend_from_slice(&start);
            }
            Some(_) => {}
            None if self.input.capacity() == 0 => {
                self.input = BytesMut::with_capacity(self.read_size)
            }
            None if self.input.capacity() - self.input.len() < self.read_size / 4 => {
                self.input.reserve(self.read_size)
            }
            None => {}
        }
    }

    /// The next frame already read. Heartbeats are answered here, and fatal errors raised.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        loop {
            match codec::decode(&mut self.input)? {
                Some(Frame::Heartbeat) => self.send(Command::Nop),
                Some(Frame::Fatal(error)) => return Err(Error::refused(&error)),
                None if self.owes_sign_of_life() => self.send(Command::Nop),
                frame => return Ok(frame),
            }
        }
    }

    /// On a slow link, a heartbeat can wait behind a large message until nsqd has hung up.
    fn owes_sign_of_life(&self) -> bool {
        let is_in_mid_frame = !self.input.is_empty() && self.output.is_empty();
        is_in_mid_frame
            && self.last_heard.saturating_duration_since(self.last_sent) > self.heartbeat
    }

    /// nsqd can stop writing without closing the socket, so silence until then means it is dead.
    pub fn read_deadline(&self) -> Instant {
        self.last_heard + self.heartbeat + SILENCE
    }

    pub fn close_in_background(self) {
        tasks::spawn(async { timeout(CLOSE_TIMEOUT, self.close()).await }).detach();
    }

    /// Half-closes and reads to the end, which shows that nsqd has acted on every command.
    /// Returns whether all was quiet: no late message, and no command that failed.
    pub async fn close(mut self) -> Result<bool, Error> {
        let mut quiet = true;
        let mut half_closed = false;
        loop {
            // Reading goes on while writing, or nsqd could block on its answers and stop reading.
            let progress = poll_fn(|cx| {
                if !half_closed && self.poll_flush(cx)?.is_ready() {
                    half_closed = Pin::new(&mut self.stream).poll_shutdown(cx)?.is_ready();
                }
                self.poll_fill(cx)
            });
            match progress.await {
                Err(Error::Closed) if half_closed => return Ok(quiet),
                other => other?,
            }
            while let Some(frame) = codec::decode(&mut self.input)? {
                quiet &= matches!(frame, Frame::Heartbeat | Frame::Response(_));
            }
        }
    }
}
