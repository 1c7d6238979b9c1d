//! Takes the W3C `traceparent` header from the bodies of a call.

use reqwest::header::HeaderValue;

use crate::config::Config;
use crate::handler::Delivery;

/// W3C asks that so much of a trace's headers be passed on.
const MAX_LENGTH: usize = 512;

/// A request has one parent, so a batch has the header only if all its messages have the same.
pub fn of(deliveries: &[Delivery], config: &Config) -> Option<HeaderValue> {
    let field = config.handler.traceparent.as_ref()?;
    let mut values = deliveries
        .iter()
        .map(|it| config.source.rule_for(field.clone(), it.topic()).extract(it.body()).ok());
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
    use crate::testing::MINIMAL_CONFIG;

    const IDS: &str = "0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331";

    fn header(values: &[&str]) -> Option<HeaderValue> {
        let delivery = |value| Delivery::new("k", json!({"meta": {"trace": value}}).to_string());
        let yaml = format!("{MINIMAL_CONFIG}handler.traceparent: meta.trace");
        of(&Vec::from_iter(values.iter().map(delivery)), &Config::parse("test", &yaml, []).unwrap())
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
    fn it_is_read_in_the_encoding_of_the_deliverys_topic() {
        let settings = "handler.traceparent: t\nshards.format: packed\nsource.topics[0]: {name: in, encoding: msgpack}";
        let config = Config::parse("test", &format!("{MINIMAL_CONFIG}{settings}"), []).unwrap();
        let body = rmp_serde::to_vec(&json!({"t": format!("00-{IDS}-01")})).unwrap();
        assert!(of(&[Delivery::new("k", body).with_source("in", 0, 0)], &config).is_some());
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
