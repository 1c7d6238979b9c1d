//! nsqlookupd's `/lookup`, for consumers of the `nsq` handler that know only lookupd.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde_json::json;

use crate::config::Address;
use crate::member::MemberContext;

#[derive(serde::Deserialize)]
pub struct Question {
    topic: String,
}

/// Lists every member with an address that others can dial, and this one in any case.
pub async fn lookup(
    State(member): State<Arc<MemberContext>>,
    Query(question): Query<Question>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let version = [("X-NSQ-Content-Type", "nsq; version=1.0")];
    let own = member
        .report
        .borrow()
        .nsq
        .clone()
        .filter(|_| member.config().source.topics.contains(&question.topic));
    let Some(mut own) = own else {
        return (StatusCode::NOT_FOUND, version, Json(json!({"message": "TOPIC_NOT_FOUND"})));
    };
    let asked_as =
        headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if let Some(asked_as) = asked_as.filter(|_| own.is_wildcard()) {
        own.host = asked_as.host().trim_matches(['[', ']']).to_owned();
    }
    let members = member.cluster.view().borrow().state.members.clone();
    let others =
        members.into_values().filter_map(|member| member.report.nsq).filter(|it| !it.is_wildcard());
    let producer = |Address { host, port, .. }| {
        json!({
            "broadcast_address": host, "hostname": host, "remote_address": "",
            "tcp_port": port, "http_port": 0, "version": "1.3.0",
        })
    };
    let producers: Vec<_> =
        BTreeSet::from_iter(others.chain([own])).into_iter().map(producer).collect();
    (StatusCode::OK, version, Json(json!({"channels": [], "producers": producers})))
}
