//! Where a key's messages go.

use serde::Serialize;

use crate::key::{Shard, shard_of};
use crate::records::Layout;

#[derive(Serialize)]
pub struct Place {
    pub shard: Shard,
    pub topic: String,
    pub home: String,
    pub owner: Option<String>,
}

impl Place {
    pub fn of(key: &str, layout: &Layout) -> Self {
        let shard = shard_of(key, layout.shard_count);
        Self {
            shard,
            topic: layout.topic(shard),
            home: layout.home(shard).to_string(),
            owner: None,
        }
    }
}
