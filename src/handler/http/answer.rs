//! What a server's response says of a call.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use tokio::time::timeout;

use crate::handler::erased::timed_out;
use crate::handler::outcome::Outcome;
use crate::handler::{Delivery, Failure, Outcomes};

/// With the value `key`, it confines an answer that means unavailable to the delivery's key.
const SCOPE: &str = "nsqshard-scope";
/// Where the status alone decides, the body is read for a failure's reason, and so that its
/// connection can be used again, but only this far and this long.
const MAX_REASON: usize = 64 << 10;
const REASON_PATIENCE: Duration = Duration::from_millis(250);
const MAX_OUTCOMES: usize = 16 << 20;

pub async fn by_status(mut response: Response) -> Result<(), Failure> {
    let mut body = Vec::new();
    let _ = timeout(REASON_PATIENCE, read_up_to(MAX_REASON, &mut response, &mut body)).await;
    let (status, headers) = (response.status().as_u16(), response.headers());
    let reason = || format!("HTTP {status} {}", String::from_utf8_lossy(body.trim_ascii()));
    let delay = || retry_after(headers, SystemTime::now()).unwrap_or_default();
    match status {
        200..300 => Ok(()),
        422 => Err(Failure::reject(reason())),
        429 | 502..=504 if is_for_one_key(headers) => {
            Err(Failure::postpone(reason()).after(delay()))
        }
        429 | 502..=504 => Err(Failure::unavailable(reason()).after(delay())),
        _ => Err(Failure::retry(reason())),
    }
}

/// The body of a 2xx is read whole, within `limit`, since it may say that some have failed.
pub async fn of_batch(
    mut response: Response,
    batch: &[Delivery],
    limit: Duration,
) -> Result<Outcomes, Failure> {
    if !response.status().is_success() {
        return by_status(response).await.map(|()| Outcomes::AllDone);
    }
    let mut body = Vec::new();
    let read = timeout(limit, read_up_to(MAX_OUTCOMES, &mut response, &mut body)).await;
    read.map_err(|_| timed_out(limit))?.map_err(reqwest::Error::without_url)?;
    outcomes(response.status(), &body, batch)
}

/// Whatever speaks of an outcome must be a list of them, so that no failure is taken for done.
fn outcomes(status: StatusCode, body: &[u8], batch: &[Delivery]) -> Result<Outcomes, Failure> {
    let body = String::from_utf8_lossy(body);
    if status != StatusCode::MULTI_STATUS && !body.contains(r#""outcome""#) {
        return Ok(Outcomes::AllDone);
    }
    let outcomes: Vec<Outcome> = serde_json::from_str(&body).map_err(|error| {
        Failure::retry(format_args!("the answer is not an array of outcomes: {error}"))
    })?;
    let mut pairs = outcomes.iter().zip(batch);
    if pairs.any(|(outcome, it)| outcome.id.as_ref().is_some_and(|id| *id != it.id())) {
        return Err(Failure::retry("the outcomes are not in the order of the deliveries"));
    }
    Ok(Outcomes::Each(outcomes.iter().map(Outcome::result).collect()))
}

async fn read_up_to(
    limit: usize,
    response: &mut Response,
    body: &mut Vec<u8>,
) -> reqwest::Result<()> {
    while body.len() < limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(())
}

fn is_for_one_key(headers: &HeaderMap) -> bool {
    headers.get(SCOPE).is_some_and(|scope| scope.as_bytes().eq_ignore_ascii_case(b"key"))
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(now).ok();
    text.parse().map(Duration::from_secs).ok().or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_speaks_of_outcomes_is_never_taken_for_done() {
        let batch = [0, 1].map(|n| Delivery::new("k", "").with_id(n));
        let read = |status: u16, body: &str| match outcomes(
            status.try_into().unwrap(),
            body.as_bytes(),
            &batch,
        ) {
            Ok(Outcomes::AllDone) => "all done".to_owned(),
            Ok(Outcomes::Each(each)) => {
                format!("{:?}", Vec::from_iter(each.iter().map(Result::is_ok)))
            }
            Err(failure) => failure.reason,
        };
        for (status, body, expected) in [
            (200, r#"{"inserted":2}"#, "all done"),
            (200, r#"[{"outcome":"done"},{"outcome":"retry"}]"#, "[true, false]"),
            (200, r#"{"results":[{"outcome":"retry"}]}"#, "the answer is not an array"),
            (207, "", "the answer is not an array"),
            (207, r#"[{"id":"0000000000000001","outcome":"done"}]"#, "the outcomes are not in"),
        ] {
            assert!(read(status, body).starts_with(expected), "{}", read(status, body));
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let cases = [("7", Some(7)), ("Thu, 01 Jan 1970 00:01:00 GMT", Some(60)), ("soon", None)];
        for (text, seconds) in cases {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            assert_eq!(
                retry_after(&headers, SystemTime::UNIX_EPOCH),
                seconds.map(Duration::from_secs)
            );
        }
    }
}
