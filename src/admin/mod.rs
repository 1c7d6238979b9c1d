//! The HTTP API that every member serves.

mod lookup;
mod status;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::net::TcpListener;

pub use self::status::Status;
use crate::clock::unix_time;
use crate::key::shard_of;
use crate::member::{Parts, Standing};
use crate::telemetry::{Stage, age};

pub async fn serve(listener: TcpListener, parts: Arc<Parts>) {
    let mut routes = Router::new()
        // Losing etcd or nsqd is no reason to restart a pod, so this asks nothing of them.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/lookup", get(lookup::lookup))
        .route(
            "/v1/status",
            get(async |State(parts): State<Arc<Parts>>| Json(status(&parts).await)),
        );
    // With no etcd to carry the command. Its JSON body keeps other sites' pages from sending it.
    if parts.standalone && listener.local_addr().is_ok_and(|address| address.ip().is_loopback()) {
        routes = routes.route("/v1/skip", post(skip));
    }
    if let Err(error) = axum::serve(listener, routes.with_state(parts)).await {
        tracing::error!("the admin API has stopped: {error}");
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct SkipRequest {
    pub key: String,
}

async fn skip(
    State(parts): State<Arc<Parts>>,
    Json(SkipRequest { key }): Json<SkipRequest>,
) -> Json<bool> {
    let shard = shard_of(&key, parts.config.layout().expect("a stream").shard_count);
    Json(parts.skips.skip(shard, key).await)
}

async fn readiness(State(parts): State<Arc<Parts>>) -> (StatusCode, String) {
    let why = match *parts.standing.borrow() {
        Standing::Ready => return (StatusCode::OK, "ready\n".to_owned()),
        Standing::Joining => "not in the cluster",
        Standing::WaitingForHandler => "the handler is not ready",
        Standing::Leaving => "shutting down",
    };
    let lines = [why.to_owned()].into_iter().chain(parts.telemetry.board.notices());
    (StatusCode::SERVICE_UNAVAILABLE, lines.map(|line| line + "\n").collect())
}

async fn status(parts: &Parts) -> Status {
    let state = parts.cluster.view().borrow().state.clone();
    let mut status = Status::gather(&parts.config, &state, &parts.http).await;
    if *parts.standing.borrow() == Standing::Joining {
        status
            .notices
            .push(format!("{} is not in the cluster, so this may be out of date", parts.id));
        status.notices.extend(parts.telemetry.board.notices());
    }
    status
}

async fn metrics(State(parts): State<Arc<Parts>>) -> impl IntoResponse {
    let metrics = &parts.telemetry.metrics;
    // From the leader alone, so that a sum over all members counts each message once.
    let status = if metrics.leader.get() == 1 { Some(status(&parts).await) } else { None };
    metrics.shard_backlog.reset();
    metrics.source_backlog.reset();
    if let Some(Status { shards, sources, .. }) = status {
        for (shard, backlog) in shards.iter().filter_map(|it| Some((it.shard, it.backlog?))) {
            metrics.shard_backlog.with_label_values(&[shard.to_string()]).set(backlog as i64);
        }
        let mut by_topic = BTreeMap::<_, u64>::new();
        for (topic, backlog) in sources.iter().filter_map(|it| Some((&it.topic, it.backlog?))) {
            *by_topic.entry(topic).or_default() += backlog;
        }
        for (topic, backlog) in by_topic {
            metrics.source_backlog.with_label_values(&[topic]).set(backlog as i64);
        }
    }

    let readings = parts.telemetry.board.readings();
    for stage in Stage::ALL {
        let (label, own) =
            (stage.label(), || readings.iter().filter(|it| it.0 == stage).map(|it| it.1));
        let oldest = own().filter_map(|it| it.oldest).min();
        metrics
            .oldest_held_age
            .with_label_values(&label)
            .set(oldest.map_or(0.0, |at| age(at, unix_time())));
        metrics.held.with_label_values(&label).set(own().map(|it| it.held as i64).sum());
        metrics
            .recovering
            .with_label_values(&label)
            .set(own().map(|it| i64::from(it.recovering)).sum());
        metrics
            .order_at_risk
            .with_label_values(&label)
            .set(own().map(|it| i64::from(it.order_at_risk)).sum());
    }
    let text =
        metrics.encode().map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}
