//! Takes the W3C `traceparent` header from the bodies of a call.

use reqwest::header::HeaderValue;

use crate::handler::Delivery;
use crate::key::{Rule, Selector, TopicRules};

/// W3C asks that so much of a trace's headers be passed on.
const MAX_LENGTH: usize = 512;

/// A request has one parent, so a batch has the header only if all its messages have the same.
/// `rules` say how each topic's bodies are read.
pub fn of(deliveries: &[Delivery], field: &Selector, rules: &TopicRules) -> Option<HeaderValue> {
    let mut values = deliveries.iter().map(|delivery| {
        let rule = rules.of(delivery.topic().unwrap_or_default());
        Rule { key: field.clone(), ..*rule }.extract(delivery.body()).ok()
    });
    let first = values.next()?.filter(|it| is_valid(it))?;
    values.all(|it| it.as_ref() == Some(&first)).then(|| first.parse().ok())?
}

/// A version after `00` may have more fields.
fn is_valid(text: &str) -> bool {
    let [version, trace, parent, flags, ref more @ ..] = Vec::from_iter(text.splitn(5, '-'))[..]
    else {
        return false;
    };
    let is_hex = |field: &str, length| {
        field.len() == length && field.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |field: &str, length| is_hex(field, length) && field.bytes().any(|it| it != b'0');
    let fits_version = version != "ff" && (version != "00" || more.is_empty());
    let is_text = text.len() <= MAX_LENGTH && text.bytes().all(|it| it.is_ascii_graphic());
    is_hex(version, 2)
        && is_id(trace, 32)
        && is_id(parent, 16)
        && is_hex(flags, 2)
        && fits_version
        && is_text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::config;

    const IDS: &str = "0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331";

    fn header(values: &[&str]) -> Option<HeaderValue> {
        let delivery = |value| Delivery::new("k", json!({"meta": {"trace": value}}).to_string());
        let field = Selector::Path("meta.trace".parse().unwrap());
        of(&Vec::from_iter(values.iter().map(delivery)), &field, &config(1).source.rules())
    }

    #[test]
    fn only_a_valid_value_is_sent() {
        for valid in [format!("00-{IDS}-01"), format!("cc-{IDS}-09-later")] {
            assert_eq!(header(&[&valid]).unwrap(), valid);
        }
        for invalid in [
            format!("00-{IDS}-01-later"),
            format!("ff-{IDS}-01"),
            format!("00-{IDS}-01").to_uppercase(),
            format!("cc-{IDS}-01-\r\nX-Admin: 1"),
            format!("00-{:032}-{:016}-01", 0, 1),
            format!("00-{:032}-{:016}-01", 1, 0),
            format!("00-{IDS}"),
        ] {
            assert_eq!(header(&[&invalid]), None, "{invalid}");
        }
    }

    #[test]
    fn a_batch_has_the_parent_that_all_its_messages_have() {
        let (one, other) = (format!("00-{IDS}-01"), format!("00-{IDS}-00"));
        assert_eq!(
            [header(&[&one, &one]).is_some(), header(&[&one, &other]).is_some()],
            [true, false]
        );
    }
}
