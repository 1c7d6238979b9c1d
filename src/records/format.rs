//! How records are named and written in etcd. `docs/architecture.md` describes the format.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Edit, Layout, Lease, Role};

const FORMAT: u32 = 1;

pub const LEADER: &str = "leader";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub fn member(id: &str) -> String {
    format!("members/{id}")
}

/// The key below the cluster's prefix.
pub fn name(edit: &Edit) -> String {
    match edit {
        Edit::Layout(_) => "layout".to_owned(),
        Edit::Leader(_) => LEADER.to_owned(),
        Edit::Primary(_) => "primary".to_owned(),
        Edit::Member(id, _) => member(id),
        Edit::Assignment(id, _) => format!("assignments/{id}"),
        Edit::Claim(Role::Leadership, _) => "leadership".to_owned(),
        Edit::Claim(Role::Router, _) => "router".to_owned(),
        Edit::Claim(Role::Shard(shard), _) => format!("shards/{shard}"),
        Edit::Skip(lease, _) => format!("skips/{}", lease.0),
        Edit::Controls(_) => "controls".to_owned(),
        Edit::Reshard(_) => "reshard".to_owned(),
        Edit::Job(name, _) => format!("jobs/{name}"),
        Edit::History(name, slot, _) => format!("history/{name}/{slot}"),
        Edit::Event(slot, _) => format!("events/{slot}"),
    }
}

pub fn value(edit: &Edit) -> Option<String> {
    fn write(record: &Option<impl Serialize>) -> Option<String> {
        let versioned = Versioned { format: FORMAT, record: record.as_ref()? };
        Some(serde_json::to_string(&versioned).expect("records are plain data"))
    }
    match edit {
        Edit::Layout(record) => write(record),
        Edit::Leader(record) => write(record),
        Edit::Member(_, record) => write(record),
        Edit::Assignment(_, record) => write(record),
        Edit::Claim(_, record) => write(record),
        Edit::Skip(_, record) => write(record),
        Edit::Primary(record) => write(record),
        Edit::Controls(record) => write(record),
        Edit::Reshard(record) => write(record),
        Edit::Job(_, record) => write(record),
        Edit::History(_, _, record) => write(record),
        Edit::Event(_, record) => write(record),
    }
}

/// The lease that a record lives and dies with.
pub fn lease(edit: &Edit) -> Option<Lease> {
    match edit {
        Edit::Leader(Some(leader)) => Some(leader.lease),
        Edit::Primary(Some(primary)) => Some(primary.lease),
        Edit::Member(_, Some(member)) => Some(member.incarnation.lease),
        Edit::Skip(lease, Some(_)) => Some(*lease),
        _ => None,
    }
}

/// A key with no value is a deletion. Keys that this version does not know are passed over.
pub fn decode(name: &str, value: Option<&[u8]>) -> Result<Option<Edit>, String> {
    Ok(Some(match name.split_once('/').unwrap_or((name, "")) {
        ("layout", "") => match read::<Layout>(value)? {
            Some(layout) if layout.homes.is_empty() => return Err("it lists no home".to_owned()),
            layout => Edit::Layout(layout),
        },
        (LEADER, "") => Edit::Leader(read(value)?),
        ("members", id) => Edit::Member(id.to_owned(), read(value)?),
        ("assignments", id) => Edit::Assignment(id.to_owned(), read(value)?),
        ("router", "") => Edit::Claim(Role::Router, read(value)?),
        ("shards", index) if let Ok(shard) = index.parse() => {
            Edit::Claim(Role::Shard(shard), read(value)?)
        }
        ("skips", lease) if let Ok(lease) = lease.parse() => Edit::Skip(Lease(lease), read(value)?),
        ("primary", "") => Edit::Primary(read(value)?),
        ("leadership", "") => Edit::Claim(Role::Leadership, read(value)?),
        ("controls", "") => Edit::Controls(read(value)?),
        ("reshard", "") => Edit::Reshard(read(value)?),
        ("jobs", name) => Edit::Job(name.to_owned(), read(value)?),
        ("history", rest)
            if let Some((name, slot)) = rest.split_once('/')
                && let Ok(slot) = slot.parse() =>
        {
            Edit::History(name.to_owned(), slot, read(value)?)
        }
        ("events", slot) if let Ok(slot) = slot.parse() => Edit::Event(slot, read(value)?),
        _ => return Ok(None),
    }))
}

/// If a record is only there for people to look at, the edit that leaves it out of the state.
/// A member that cannot read such a record goes on without it.
pub fn omission(name: &str) -> Option<Edit> {
    decode(name, None).ok()?.filter(|edit| matches!(edit, Edit::History(..) | Edit::Event(..)))
}

fn read<T: DeserializeOwned>(value: Option<&[u8]>) -> Result<Option<T>, String> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let Some(value) = value else { return Ok(None) };
    match serde_json::from_slice(value).map_err(|error| error.to_string())? {
        Header { format: FORMAT } => {
            serde_json::from_slice(value).map(Some).map_err(|error| error.to_string())
        }
        Header { format } => Err(format!("it has format {format}, which needs a newer nsqshard")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("../../tests/data/records-format-1.txt");

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        for line in FORMAT_1.lines() {
            let (key, stored) = line.split_once(' ').unwrap();
            let edit = decode(key, Some(stored.as_bytes())).unwrap().unwrap();
            assert_eq!((name(&edit).as_str(), value(&edit).as_deref()), (key, Some(stored)));
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_an_unknown_key_passed_over() {
        assert!(decode("layout", Some(br#"{"format":2}"#)).unwrap_err().contains("newer nsqshard"));
        assert_eq!(decode("notes/1", Some(b"anything")), Ok(None));
    }

    #[test]
    fn only_history_and_events_may_be_left_out() {
        let keys = FORMAT_1.lines().map(|line| line.split_once(' ').unwrap().0);
        let optional = Vec::from_iter(keys.filter(|key| omission(key).is_some()));
        assert_eq!(optional, ["history/report/0", "events/7"]);
    }
}
