//! `/v1/dead-letters`. It is a POST, since listing takes the letters in flight for a moment.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::commands::{Answer, Refusal, layout};
use crate::member::MemberContext;
use crate::stream::dead_letter::{CHANNEL, DeadLetterReader, Gaps, OldestLetters};

const TURN_PATIENCE: Duration = Duration::from_secs(15);

/// A member runs one listing at a time, which bounds its memory and its connections.
#[derive(Clone, Default)]
pub struct Turn(Arc<Mutex<()>>);

pub async fn list(
    State(member): State<Arc<MemberContext>>,
    Extension(Turn(turn)): Extension<Turn>,
) -> Answer<Value> {
    let refusal = |why: &str| Refusal::new(StatusCode::CONFLICT, why);
    let _turn = timeout(TURN_PATIENCE, turn.lock())
        .await
        .map_err(|_| refusal("another listing is under way; try again when it has ended"))?;
    let (config, state) = (member.config(), member.cluster.state());
    let reader = DeadLetterReader::new(&config, layout(&state)?.clone(), state, CHANNEL);
    let OldestLetters { letters, total, gaps: Gaps { failures, warnings } } = reader.oldest().await;
    if total == 0 && !failures.is_empty() {
        return Err(refusal(&failures.join("; ")));
    }
    let letters = Vec::from_iter(letters.iter().map(|letter| letter.as_json()));
    Ok(Json(
        json!({"letters": letters, "total": total, "failures": failures, "warnings": warnings}),
    ))
}
