//! The environment variables that override the file.

use super::error::{ConfigError, Fault};
use super::limits;
use super::path::SettingPath;
use super::tree::Node;

const PREFIX: &str = "NSQSHARD_";

/// The settings outside any section. Every other variable without `__` belongs to someone else,
/// such as the `NSQSHARD_PORT` that Kubernetes injects.
const TOP_LEVEL: [&str; 3] = ["cluster", "leader_consumes", "drain_timeout"];

/// In the order in which they apply: a setting before any that is inside it.
#[derive(Default)]
pub struct Variables(Vec<Variable>);

struct Variable {
    name: String,
    path: SettingPath,
    value: String,
}

impl Variables {
    pub fn pick(
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let mut variables = Vec::new();
        for (name, value) in environment {
            let Some(setting) = name.strip_prefix(PREFIX) else { continue };
            let setting = setting.to_lowercase().replace("__", ".");
            if setting.contains('.') || TOP_LEVEL.contains(&setting.as_str()) {
                let problem = "names no setting; write it as in NSQSHARD_SHARDS__COUNT";
                let path = SettingPath::parse(&setting)
                    .ok_or_else(|| Fault::new("", problem).in_origin(&name))?;
                variables.push(Variable { name, path, value });
            }
        }
        limits::check_paths(variables.iter().map(|variable| &variable.path))
            .map_err(|fault| fault.in_origin(&format!("{PREFIX}*")))?;
        variables.sort_by_key(|variable| variable.path.segments().len());
        Ok(Self(variables))
    }

    pub fn apply(&self, root: &mut Node) {
        for variable in &self.0 {
            root.set(&variable.path, Node::Text(variable.value.clone()));
        }
    }

    /// The variable that gave `setting` its value.
    pub fn giving(&self, setting: &str) -> Option<&str> {
        self.last(|path| path == setting)
    }

    /// A variable that gave `setting`, or something inside it, and so made it exist.
    pub fn creating(&self, setting: &str) -> Option<&str> {
        self.last(|path| {
            path.strip_prefix(setting).is_some_and(|it| it.is_empty() || it.starts_with(['.', '[']))
        })
    }

    fn last(&self, matches: impl Fn(&str) -> bool) -> Option<&str> {
        self.0.iter().rfind(|it| matches(&it.path.to_string())).map(|it| it.name.as_str())
    }
}
