//! One consumer's connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::Server;
use super::consumer_pool::{ConsumerPool, MAX_HOLD};
use super::protocol::{self, Command, Identity, MAX_RDY, Refusal, refuse};
use super::wire_id::WireId;
use crate::config::check_name;
use crate::handler::Failure;
use crate::nsq::codec::MAGIC;
use crate::sys::clock::millis;

const TICK: Duration = Duration::from_millis(200);
const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(30);
/// Clients subscribe as soon as they have connected.
const SUB_TIMEOUT: Duration = Duration::from_secs(10);
/// nsqjs sends `AUTH` whenever it has a secret, asked or not, and expects JSON as from nsqd.
const AUTH_ANSWER: &str = r#"{"identity":"","identity_url":"","permission_count":1}"#;
/// Beyond this much unwritten output no message is added, and beyond twice it no command is read.
const WRITE_AHEAD: usize = 256 << 10;

struct Connection {
    server: Arc<Server>,
    who: SocketAddr,
    wake: Arc<Notify>,
    output: BytesMut,
    greeted: bool,
    /// Once it has subscribed.
    channel: Option<String>,
    heartbeat: Duration,
    msg_timeout: Duration,
}

pub(super) async fn serve(mut stream: TcpStream, who: SocketAddr, server: Arc<Server>) {
    let _ = stream.set_nodelay(true);
    let msg_timeout = server.config.borrow().handler.timeout;
    let mut connection = Connection {
        msg_timeout,
        server,
        who,
        wake: Arc::default(),
        output: BytesMut::new(),
        greeted: false,
        channel: None,
        heartbeat: DEFAULT_HEARTBEAT,
    };
    let ended = connection.run(&mut stream).await;
    let mut output = std::mem::take(&mut connection.output);
    drop(connection);
    if let Err(Refusal(why)) = ended {
        tracing::warn!("nsq handler: refused the consumer at {who}: {why}");
        protocol::error(&mut output, &why);
        // Closing with input unread would reset the socket, and could lose the error.
        let close = async {
            stream.write_all(&output).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(Duration::from_secs(1), close).await;
    }
}

/// Its task may be aborted just as it subscribes.
impl Drop for Connection {
    fn drop(&mut self) {
        self.server.pool.lock().remove(self.who);
    }
}

impl Connection {
    /// Returns `Ok` when the consumer has gone.
    async fn run(&mut self, stream: &mut TcpStream) -> Result<(), Refusal> {
        let (mut reader, mut writer) = stream.split();
        let (mut input, mut ticks) = (BytesMut::new(), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let opened = Instant::now();
        let (mut last_heard, mut last_beat) = (opened, opened);
        loop {
            input.reserve(16 << 10);
            let (has_output, can_read) =
                (!self.output.is_empty(), self.output.len() < 2 * WRITE_AHEAD);
            tokio::select! {
                read = reader.read_buf(&mut input), if can_read => {
                    let Ok(1..) = read else { return Ok(()) };
                    last_heard = Instant::now();
                    self.on_input(&mut input, last_heard)?;
                }
                written = writer.write_buf(&mut self.output), if has_output => {
                    let Ok(1..) = written else { return Ok(()) };
                }
                () = self.wake.notified() => {}
                _ = ticks.tick() => {
                    match &self.channel {
                        // A reload may have named another.
                        Some(channel) => self.require_allowed(channel)?,
                        None if opened.elapsed() < SUB_TIMEOUT => {}
                        None if self.greeted => return refuse("E_INVALID no SUB came in time"),
                        // Such as a port check, which is not worth a line in the log.
                        None => return Ok(()),
                    }
                    if last_heard.elapsed() > 2 * self.heartbeat {
                        return refuse("E_INVALID two heartbeats went unanswered");
                    }
                    if last_beat.elapsed() + TICK > self.heartbeat {
                        last_beat = Instant::now();
                        protocol::respond(&mut self.output, "_heartbeat_");
                    }
                    if let Some(consumer) = self.server.pool.lock().consumer(self.who) {
                        consumer.expire(Instant::now());
                    }
                }
            }
            self.server.pool.lock().take(self.who, &mut self.output, WRITE_AHEAD, Instant::now());
        }
    }

    fn on_input(&mut self, input: &mut BytesMut, now: Instant) -> Result<(), Refusal> {
        if !self.greeted {
            match input.get(..MAGIC.len()) {
                None => return Ok(()),
                Some(MAGIC) => input.advance(MAGIC.len()),
                Some(_) => return refuse("E_BAD_PROTOCOL"),
            }
            self.greeted = true;
        }
        let server = Arc::clone(&self.server);
        let mut pool = server.pool.lock();
        while let Some(command) = protocol::parse(input)? {
            self.obey(command, &mut pool, now)?;
        }
        pool.consumer(self.who).into_iter().for_each(|consumer| consumer.is_silent = false);
        Ok(())
    }

    fn obey(
        &mut self,
        command: Command,
        pool: &mut ConsumerPool,
        now: Instant,
    ) -> Result<(), Refusal> {
        match (command, pool.consumer(self.who)) {
            (Command::Nop, _) => {}
            (Command::Identify(identity), None) => self.identify(&identity)?,
            (Command::Sub { topic, channel }, None) => self.subscribe(&topic, &channel, pool)?,
            (Command::Auth, None) => protocol::respond(&mut self.output, AUTH_ANSWER),
            (Command::Identify(_) | Command::Auth | Command::Sub { .. }, Some(_)) => {
                return refuse("E_INVALID already subscribed");
            }
            (_, None) => return refuse("E_INVALID SUB must come first"),
            (Command::Rdy(count), Some(consumer)) => consumer.rdy = count,
            (Command::Fin(id), Some(consumer)) => match consumer.answer(&id) {
                Some(caller) => caller.answer(Ok(())),
                None => self.not_in_flight("FIN", &id),
            },
            (Command::Req(id, delay), Some(consumer)) => match consumer.answer(&id) {
                Some(caller) => {
                    caller.answer(Err(Failure::retry("the consumer sent REQ").after(delay)))
                }
                None => self.not_in_flight("REQ", &id),
            },
            (Command::Touch(id), Some(consumer)) => {
                if !consumer.touch(&id, now) {
                    self.not_in_flight("TOUCH", &id);
                }
            }
            (Command::Cls, Some(_)) => {
                pool.close(self.who);
                protocol::respond(&mut self.output, "CLOSE_WAIT");
            }
        }
        Ok(())
    }

    fn identify(&mut self, identity: &Identity) -> Result<(), Refusal> {
        self.heartbeat = match identity.heartbeat_interval.unwrap_or(0) {
            0 => DEFAULT_HEARTBEAT,
            asked @ 1000..=60_000 => Duration::from_millis(asked.unsigned_abs()),
            _ => {
                return refuse("E_BAD_BODY IDENTIFY heartbeat_interval must be from 1000 to 60000");
            }
        };
        self.msg_timeout = match identity.msg_timeout.unwrap_or(0) {
            0 => self.server.config.borrow().handler.timeout,
            asked if (1000..=millis(MAX_HOLD)).contains(&asked) => Duration::from_millis(asked),
            _ => return refuse("E_BAD_BODY IDENTIFY msg_timeout must be from 1000 to 900000"),
        };
        if identity.sample_rate.unwrap_or(0) != 0 {
            return refuse(
                "E_BAD_BODY IDENTIFY sample_rate would drop messages, so nsqshard refuses it",
            );
        }
        let terms = serde_json::json!({
            "version": "1.3.0",
            "max_rdy_count": MAX_RDY,
            "msg_timeout": millis(self.msg_timeout),
            "max_msg_timeout": millis(MAX_HOLD),
            "tls_v1": false, "snappy": false, "deflate": false, "deflate_level": 0, "max_deflate_level": 0,
            "auth_required": false, "sample_rate": 0, "output_buffer_size": 0, "output_buffer_timeout": 0,
        });
        let answer = if identity.feature_negotiation { terms.to_string() } else { "OK".to_owned() };
        protocol::respond(&mut self.output, &answer);
        Ok(())
    }

    fn subscribe(
        &mut self,
        topic: &str,
        channel: &str,
        pool: &mut ConsumerPool,
    ) -> Result<(), Refusal> {
        if topic != self.server.topic {
            return refuse(format!(
                "E_BAD_TOPIC this nsqshard serves {}, not {topic:?}",
                self.server.topic
            ));
        }
        let lasting = channel.strip_suffix("#ephemeral").unwrap_or(channel);
        check_name(lasting).map_err(|problem| Refusal(format!("E_BAD_CHANNEL {problem}")))?;
        self.require_allowed(channel)?;
        let most = self.server.max_consumers;
        if pool.len() >= most {
            return refuse(format!("E_SUB_FAILED this member has its limit of {most} consumers"));
        }
        pool.subscribe(self.who, channel, self.msg_timeout, Arc::clone(&self.wake))?;
        self.channel = Some(channel.to_owned());
        tracing::info!("nsq handler: the consumer at {} subscribed as {channel}", self.who);
        protocol::respond(&mut self.output, "OK");
        Ok(())
    }

    fn require_allowed(&self, channel: &str) -> Result<(), Refusal> {
        match &self.server.config.borrow().handler.channel {
            Some(allowed) if allowed != channel => refuse(format!(
                "E_BAD_CHANNEL this nsqshard serves the channel {allowed}, not {channel:?}; \
                 see handler.channel"
            )),
            _ => Ok(()),
        }
    }

    fn not_in_flight(&mut self, command: &str, id: &WireId) {
        let text =
            format!("E_{command}_FAILED {command} {} failed ID not in flight", id.escape_ascii());
        protocol::error(&mut self.output, &text);
    }
}
