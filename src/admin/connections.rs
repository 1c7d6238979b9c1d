//! Serves a limited number of connections, and closes those that keep the member waiting.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::commands::Refusal;

const MAX_CONNECTIONS: usize = 64;
/// For a client to read the last answer and send a whole request.
const CLIENT_PATIENCE: Duration = Duration::from_secs(20);
/// A newer connection never displaces one that has had less time than this to send its request.
const GRACE: Duration = Duration::from_millis(50);
const AFTER_FAILED_ACCEPT: Duration = Duration::from_secs(1);

/// Since when a connection has waited for its client. `None` while a request is being served.
#[derive(Clone)]
struct Waiting(watch::Sender<Option<Instant>>);

impl Waiting {
    fn begin(&self) {
        self.0.send_replace(Some(Instant::now()));
    }

    fn end(&self) {
        self.0.send_replace(None);
    }

    fn since(&self) -> Option<Instant> {
        *self.0.borrow()
    }

    async fn too_long(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let expiry = async {
                match self.since() {
                    Some(since) => sleep_until(since + CLIENT_PATIENCE).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = expiry => return,
            }
        }
    }
}

struct Connection {
    waiting: Waiting,
    task: AbortOnDropHandle<()>,
}

pub async fn serve(listener: TcpListener, routes: Router) {
    let mut connections = Vec::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                make_room(&mut connections).await;
                let waiting = Waiting(watch::Sender::new(Some(Instant::now())));
                // Not supervised: a panic over one request must not end the member.
                let task = tokio::spawn(answer(stream, routes.clone(), waiting.clone()));
                connections.push(Connection { waiting, task: AbortOnDropHandle::new(task) });
            }
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("the admin port cannot accept a connection: {error}");
                sleep(AFTER_FAILED_ACCEPT).await;
            }
        }
    }
}

/// Closes the connection that has waited longest, so that silent ones cannot keep a probe out.
async fn make_room(connections: &mut Vec<Connection>) {
    loop {
        connections.retain(|it| !it.task.is_finished());
        if connections.len() < MAX_CONNECTIONS {
            return;
        }
        let waits = connections.iter().enumerate();
        match waits.filter_map(|(index, it)| Some((it.waiting.since()?, index))).min() {
            Some((since, index)) if since.elapsed() >= GRACE => {
                let Connection { task, .. } = connections.swap_remove(index);
                task.abort();
                // Its socket is closed once the task has ended.
                let _ = task.await;
            }
            Some((since, _)) => sleep_until(since + GRACE).await,
            None => sleep(GRACE).await,
        }
    }
}

async fn answer(stream: TcpStream, routes: Router, waiting: Waiting) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: Request<Incoming>| {
        if request.body().is_end_stream() {
            waiting.end();
        }
        request.extensions_mut().insert(waiting.clone());
        let (response, waiting) = (routes.call(request), waiting.clone());
        async move {
            let response: Result<_, Infallible> = response.await;
            waiting.begin();
            response
        }
    });
    tokio::select! {
        _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service) => {}
        () = waiting.too_long() => {}
    }
}

/// For routes that take a body: the connection waits for its client until all of that is here.
pub async fn await_body(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    match Bytes::from_request(Request::new(body), &()).await {
        Ok(body) => {
            parts.extensions.get::<Waiting>().inspect(|waiting| waiting.end());
            next.run(Request::from_parts(parts, Body::from(body))).await
        }
        Err(rejection) => Refusal::new(rejection.status(), &rejection.body_text()).into_response(),
    }
}
