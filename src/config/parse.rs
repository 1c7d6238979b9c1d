//! Turns YAML text and environment variables, or settings given in code, into a [`Config`].

use super::error::{ConfigError, Fault};
use super::mismatch::Mismatch;
use super::tree::Node;
use super::variables::Variables;
use super::{Config, yaml};

/// A file has all of these sections, or none.
pub(super) const STREAM: [&str; 4] = ["nsq", "source", "shards", "handler"];

impl Config {
    /// Reads `text`, that of the file called `file`, with `environment` overriding it.
    pub fn parse(
        file: &str,
        text: &str,
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let root = yaml::read(text).map_err(|fault| fault.in_origin(file))?;
        Self::from_tree(file, root, &Variables::pick(environment)?)
    }

    /// An error names the variable that caused it, or else `origin`.
    pub(super) fn from_tree(
        origin: &str,
        mut root: Node,
        variables: &Variables,
    ) -> Result<Self, ConfigError> {
        variables.apply(&mut root);
        root.drop_nulls();
        let missing = Vec::from_iter(STREAM.into_iter().filter(|name| !root.has(name)));
        let config = Self::typed(origin, root, variables)?;
        if (1..STREAM.len()).contains(&missing.len()) {
            return Err(Fault::required(missing[0]).in_origin(origin));
        }
        config.validate().map_err(|fault| blame(fault, origin, variables))?;
        Ok(config)
    }

    /// Not yet validated.
    pub(super) fn typed(
        origin: &str,
        root: Node,
        variables: &Variables,
    ) -> Result<Self, ConfigError> {
        serde_path_to_error::deserialize(root).map_err(|error| explain(&error, origin, variables))
    }
}

pub(super) fn blame(fault: Fault, origin: &str, variables: &Variables) -> ConfigError {
    let variable = variables.giving(&fault.setting);
    fault.in_origin(variable.unwrap_or(origin))
}

fn explain(
    error: &serde_path_to_error::Error<Mismatch>,
    origin: &str,
    variables: &Variables,
) -> ConfigError {
    let is_root = error.path().iter().len() == 0;
    let setting = if is_root { String::new() } else { error.path().to_string() };
    let variable = match error.inner() {
        Mismatch::Missing(name) if is_root => return Fault::required(name).in_origin(origin),
        Mismatch::Missing(name) => {
            return Fault::required(&format!("{setting}.{name}")).in_origin(origin);
        }
        Mismatch::UnknownSetting { .. } | Mismatch::WrongType { .. } => {
            variables.creating(&setting)
        }
        _ => variables.giving(&setting),
    };
    Fault::new(&setting, error.inner()).in_origin(variable.unwrap_or(origin))
}
