//! Builds the handler that `handler.type` names.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::AnyHandler;
use super::exec::Exec;
use super::http::Http;
use super::nsq::Nsq;
use super::stdout::Stdout;
use crate::config::{Address, HandlerKind, Live};
use crate::sys::listener;
use crate::telemetry::Notices;

/// What a built-in handler may use of its member.
#[derive(Clone)]
pub struct HandlerContext {
    pub config: Live,
    /// For a fault that no retry can mend. The member then stops.
    pub fatal: UnboundedSender<anyhow::Error>,
    /// Cancelled after the last call. The member then waits for `tasks`.
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
    pub notices: Notices,
}

/// The handler, unless the member only routes, and where NSQ consumers can dial it, if they can.
pub async fn built_in(context: &HandlerContext) -> Result<(Option<AnyHandler>, Option<Address>)> {
    let config = Arc::clone(&context.config.borrow());
    let (settings, mut address) = (&config.handler, None);
    // Each times its own calls, since only it can tell whether one has reached the user's code.
    let handler = match settings.kind {
        HandlerKind::None => return Ok((None, None)),
        HandlerKind::Discard => AnyHandler::new(async |_| Ok(()), None),
        // No timeout: a line that is blocked in a pipe cannot be taken back.
        HandlerKind::Stdout => AnyHandler::new(Stdout::start(context.fatal.clone())?, None),
        HandlerKind::Exec => AnyHandler::new(Exec::start(&settings.run, context)?, None),
        HandlerKind::Http => AnyHandler::new(Http::new(context.config.clone())?, None),
        HandlerKind::Nsq => {
            let listen = settings.listen.clone().expect("validation requires it");
            let listener = listener::listen(&listen.host, listen.port).await;
            let listener =
                listener.with_context(|| format!("handler.listen: cannot listen on {listen}"))?;
            let bound = Address { port: listener.local_addr()?.port(), ..listen };
            tracing::info!("NSQ consumers can connect to {bound}");
            address = settings.advertise.clone().or(Some(bound));
            Nsq::start(listener, &config.source.topics[0], context)
        }
    };
    Ok((Some(handler), address))
}
