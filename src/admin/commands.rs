//! The routes that change something, or show keys or bodies.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::member::MemberContext;
use crate::plan::Command;
use crate::records::{self, Layout, Role};
use crate::status::Place;
use crate::stream::dead_letter::DeadLetterReader;
use crate::sys::clock::{millis, unix_time};

/// Dead letters are held in memory while they are listed.
const LETTERS_SHOWN: usize = 100;

pub struct Refusal {
    status: StatusCode,
    pub why: String,
}

impl Refusal {
    pub fn new(status: StatusCode, why: &str) -> Self {
        Self { status, why: why.to_owned() }
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self::new(StatusCode::CONFLICT, &format!("{error:#}"))
    }
}

impl From<JsonRejection> for Refusal {
    fn from(rejection: JsonRejection) -> Self {
        Self::new(rejection.status(), &rejection.body_text())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"error": self.why}))).into_response()
    }
}

/// A bad body is refused in JSON, like everything else.
type Body<T> = Result<Json<T>, JsonRejection>;
type Answer<T> = Result<Json<T>, Refusal>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyRequest {
    pub key: String,
}

pub async fn steer(State(member): State<Arc<MemberContext>>, body: Body<Command>) -> Answer<Value> {
    let (command, config) = (body?, member.config());
    member.cluster.update(|state| command.plan(state, &config, millis(unix_time()))).await?;
    Ok(Json(json!({})))
}

pub async fn skip(
    State(member): State<Arc<MemberContext>>,
    body: Body<KeyRequest>,
) -> Answer<Value> {
    Ok(Json(json!({"skipped": member.cluster.skip(&body?.key).await?})))
}

pub async fn locate(
    State(member): State<Arc<MemberContext>>,
    body: Body<KeyRequest>,
) -> Answer<Place> {
    let state = member.cluster.state();
    let place = Place::of(&body?.key, layout(&state)?);
    let owner = state.owner(Role::Shard(place.shard)).map(|claim| claim.holder.id.clone());
    Ok(Json(Place { owner, ..place }))
}

/// Served as a POST, since listing takes the letters in flight for a moment.
pub async fn dead_letters(State(member): State<Arc<MemberContext>>) -> Answer<Value> {
    let config = member.config();
    let reader = DeadLetterReader::new(&config, layout(&member.cluster.state())?.clone());
    let mut listing = reader.list().await;
    let total = listing.letters.len() + listing.unseen;
    listing.letters.truncate(LETTERS_SHOWN);
    let letters = Vec::from_iter(listing.letters.iter().map(|letter| letter.as_json()));
    Ok(Json(json!({"letters": letters, "total": total, "failures": listing.failures})))
}

fn layout(state: &records::State) -> Result<&Layout, Refusal> {
    state.layout.as_ref().ok_or(Refusal::new(StatusCode::CONFLICT, "the cluster has no shards"))
}
