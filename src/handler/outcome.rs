//! An answer in JSON: a line from an `exec` child, or an item of an `http` server's list.

use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Failure;
use crate::key::Shard;

#[derive(Deserialize)]
pub struct Outcome {
    pub shard: Option<Shard>,
    pub id: Option<String>,
    outcome: Kind,
    /// These may be any value, since a poor one must not cost the answer.
    error: Option<Box<RawValue>>,
    retry_after: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Done,
    Retry,
    Reject,
    Postpone,
    Unavailable,
}

impl Outcome {
    pub fn result(&self) -> Result<(), Failure> {
        let failure: fn(String) -> Failure = match self.outcome {
            Kind::Done => return Ok(()),
            Kind::Retry => Failure::retry,
            Kind::Reject => Failure::reject,
            Kind::Postpone => Failure::postpone,
            Kind::Unavailable => Failure::unavailable,
        };
        let json = self.error.as_ref().map_or("no reason given", |error| error.get());
        let reason = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        Err(failure(reason).after(self.delay().unwrap_or_default()))
    }

    /// Also from text, as when it is copied from another server's `Retry-After`.
    fn delay(&self) -> Option<Duration> {
        let seconds = self.retry_after.as_ref()?.get().trim_matches('"').parse().ok()?;
        Duration::try_from_secs_f64(seconds).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_in_seconds_and_one_that_is_no_number_leaves_the_backoff() {
        for (json, millis) in
            [("1.5", Some(1500)), (r#""30""#, Some(30_000)), ("-1", None), ("[]", None)]
        {
            let line = format!(r#"{{"outcome":"postpone","retry_after":{json}}}"#);
            let failure = serde_json::from_str::<Outcome>(&line).unwrap().result().unwrap_err();
            assert!(failure.is_postponed());
            assert_eq!(failure.delay(), millis.map(Duration::from_millis));
        }
    }
}
