//! The HTTP API and the web page that every member serves.

mod access;
mod commands;
mod lookup;
mod metrics;
mod page;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use serde::Serialize;
use serde_json::json;
use tokio::net::TcpListener;

use self::access::Gate;
use crate::member::{Parts, Standing};
use crate::status::Status;

pub async fn serve(listener: TcpListener, parts: Arc<Parts>) {
    let on_loopback = listener.local_addr().is_ok_and(|address| address.ip().is_loopback());
    let gate = Gate::new(parts.live.clone(), on_loopback);
    let routes = Router::new()
        .route("/v1/steer", post(commands::steer))
        .route("/v1/skip", post(commands::skip))
        .route("/v1/locate", post(commands::locate))
        .route("/v1/dead-letters", post(commands::dead_letters))
        .route_layer(middleware::from_fn_with_state(gate.clone(), access::require))
        // Losing etcd or nsqd is no reason to restart a pod, so this asks nothing of them.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/leader", get(leader))
        .route("/metrics", get(metrics::metrics))
        .route("/lookup", get(lookup::lookup))
        .route("/v1/status", get(status))
        .merge(page::routes())
        .layer(Extension(gate));
    if let Err(error) = axum::serve(listener, routes.with_state(parts)).await {
        tracing::error!("the admin API has stopped: {error}");
    }
}

async fn readiness(
    State(parts): State<Arc<Parts>>,
    Extension(gate): Extension<Gate>,
    headers: HeaderMap,
) -> (StatusCode, String) {
    let why = match *parts.standing.borrow() {
        Standing::Ready => return (StatusCode::OK, "ready\n".to_owned()),
        Standing::Joining => "not in the cluster",
        Standing::WaitingForHandler => "the handler is not ready",
        Standing::Leaving => "shutting down",
    };
    let mut lines = vec![why.to_owned()];
    if gate.check(&headers).is_ok() {
        lines.extend(parts.telemetry.board.notices());
    }
    (StatusCode::SERVICE_UNAVAILABLE, lines.join("\n") + "\n")
}

/// 200 on the promoted leader alone. Every member names the leader that it knows of.
async fn leader(State(parts): State<Arc<Parts>>) -> (StatusCode, Json<serde_json::Value>) {
    let primary = parts.cluster.view().borrow().state.primary.clone();
    let promoted = parts.steward.condition().borrow().promoted;
    let leads = promoted.is_some() && promoted == primary.as_ref().map(|it| it.epoch);
    // Cut off from etcd, a member may still hold the record of an office that it has given up.
    let known = primary
        .filter(|it| leads || (it.id != parts.id && *parts.standing.borrow() != Standing::Joining));
    let known = known.as_ref();
    let body = json!({
        "leader": known.map(|it| &it.id),
        "address": known.and_then(|it| it.address.as_ref()),
        "epoch": known.map(|it| it.epoch),
    });
    (if leads { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body))
}

#[derive(Serialize)]
struct ServedStatus {
    #[serde(flatten)]
    status: Status,
    served_by: ServedBy,
}

#[derive(Serialize)]
struct ServedBy {
    id: String,
    standalone: bool,
    /// If not, the status is the last that it knew.
    joined: bool,
    takes_token: bool,
    /// Why the status is redacted.
    refusal: Option<String>,
}

async fn status(
    State(parts): State<Arc<Parts>>,
    Extension(gate): Extension<Gate>,
    headers: HeaderMap,
) -> Json<ServedStatus> {
    let served_by = ServedBy {
        id: parts.id.clone(),
        standalone: parts.standalone,
        joined: *parts.standing.borrow() != Standing::Joining,
        takes_token: parts.config().admin.token.is_some(),
        refusal: gate.check(&headers).err().map(|refusal| refusal.why),
    };
    let status = status_of(&parts).await;
    let status = if served_by.refusal.is_some() { status.redact() } else { status };
    Json(ServedStatus { status, served_by })
}

async fn status_of(parts: &Parts) -> Status {
    let mut status = Status::gather(&parts.config(), &parts.cluster.state(), &parts.http).await;
    if *parts.standing.borrow() == Standing::Joining {
        status
            .notices
            .push(format!("{} is not in the cluster, so this may be out of date", parts.id));
        status.notices.extend(parts.telemetry.board.notices());
    }
    status
}
