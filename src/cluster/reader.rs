//! Reads the records on demand, for commands that neither watch nor write.

use super::etcd::{Error, Etcd};
use crate::config::Config;
use crate::records::State;

/// Keeps its connection from one read to the next.
pub struct RecordReader(Etcd);

impl RecordReader {
    /// `None` if the file has no etcd section.
    pub fn new(config: &Config) -> Option<Self> {
        config.etcd.as_ref().map(|settings| Self(Etcd::new(&config.cluster, settings)))
    }

    pub async fn read(&self) -> Result<State, Error> {
        let (_, records) = self.0.list().await?;
        let mut state = State::default();
        records.into_iter().for_each(|record| _ = state.apply(record.edit));
        Ok(state)
    }
}
