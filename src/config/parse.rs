//! Turns YAML text and environment variables into a [`Config`], or into an error that helps.

use config::{ConfigError as Cause, File, FileFormat, Map, Value, ValueKind};

use super::Config;

const PREFIX: &str = "NSQSHARD_";

/// The settings outside any section. Every other variable without `__` belongs to someone else,
/// such as the `NSQSHARD_PORT` that Kubernetes injects.
const TOP_LEVEL: [&str; 3] = ["cluster", "leader_consumes", "drain_timeout"];

/// A file has all of these sections, or none.
const STREAM: [&str; 4] = ["nsq", "source", "shards", "handler"];

const NOT_A_SECTION: &str = "must hold `name: value` pairs, with a space after each colon";

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {fault}")]
pub struct ConfigError {
    /// The file, or the variable that overrides it.
    origin: String,
    fault: Fault,
}

#[derive(Debug)]
pub struct Fault {
    pub setting: String,
    pub problem: String,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.setting.as_str() {
            "" => f.write_str(&self.problem),
            setting => write!(f, "{}: {}", setting.escape_debug(), self.problem),
        }
    }
}

struct Override {
    variable: String,
    setting: String,
    value: String,
}

impl Config {
    /// Reads `yaml`, the text of the file called `file`, with `environment` overriding it.
    pub fn parse(
        file: &str,
        yaml: &str,
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let overrides: Vec<_> = environment.into_iter().filter_map(as_override).collect();
        let config = merge(yaml, &overrides).map_err(explain);
        config.and_then(|config| config.validate().map(|()| config)).map_err(|fault| {
            let setting = fault.setting.split('[').next().unwrap_or_default();
            let blamed = overrides.iter().find(|given| {
                let rest = given.setting.strip_prefix(setting);
                let is_below = rest.is_some_and(|rest| rest.starts_with('.'));
                rest == Some("") || (is_below && fault.problem.starts_with("unknown setting"))
            });
            ConfigError { origin: blamed.map_or(file, |given| &given.variable).to_owned(), fault }
        })
    }
}

fn as_override((variable, value): (String, String)) -> Option<Override> {
    let setting = variable.strip_prefix(PREFIX)?.to_lowercase().replace("__", ".");
    let is_setting = setting.contains('.') || TOP_LEVEL.contains(&setting.as_str());
    is_setting.then_some(Override { variable, setting, value })
}

fn merge(yaml: &str, overrides: &[Override]) -> Result<Config, Cause> {
    let mut layers = config::Config::builder().add_source(File::from_str(yaml, FileFormat::Yaml));
    for given in overrides {
        layers = layers.set_override(&given.setting, given.value.as_str())?;
    }
    let mut root = layers.build()?.cache.into_table()?;
    drop_empty(&mut root);
    let missing: Vec<_> = STREAM.into_iter().filter(|name| !root.contains_key(*name)).collect();
    let config = Value::from(root).try_deserialize()?;
    match missing.first() {
        Some(&section) if missing.len() < STREAM.len() => Err(Cause::NotFound(section.to_owned())),
        _ => Ok(config),
    }
}

/// A section whose lines are all commented out means the same as no section.
fn drop_empty(table: &mut Map<String, Value>) {
    table.retain(|_, value| {
        if let ValueKind::Table(section) = &mut value.kind {
            // `{token:abc}` or `{token abc}` is a name with no value. As text, the section is refused.
            if section.keys().any(|name| name.contains([':', ' '])) {
                value.kind = ValueKind::String(String::new());
                return true;
            }
            drop_empty(section);
        }
        value.kind != ValueKind::Nil
    });
}

fn explain(cause: Cause) -> Fault {
    let (setting, problem) = match cause {
        // The text is not quoted, since `token:abc`, with no space, makes its section one.
        Cause::Type { key, expected: "a map", .. } => {
            (key.unwrap_or_default(), NOT_A_SECTION.to_owned())
        }
        Cause::At { error, key, .. } if wanted_a_section(&error) => {
            (key.unwrap_or_default(), NOT_A_SECTION.to_owned())
        }
        Cause::At { error, key, .. } => (key.unwrap_or_default(), error.to_string()),
        Cause::Type { key, unexpected, expected, .. } => {
            (key.unwrap_or_default(), format!("must be {expected}, not {unexpected}"))
        }
        Cause::NotFound(setting) => {
            let example = required_example(&setting);
            (setting, format!("is required{example}"))
        }
        Cause::FileParse { cause, .. } => (String::new(), format!("not valid YAML: {cause}")),
        other => (String::new(), other.to_string()),
    };
    // The config crate leaves out the dot after an index.
    let setting = setting.replace("].", "]").replace(']', "].").trim_end_matches('.').to_owned();
    explain_unknown_name(&setting, &problem).unwrap_or(Fault { setting, problem })
}

fn wanted_a_section(error: &Cause) -> bool {
    let text = error.to_string();
    let expected = text.rsplit_once(", expected ").map(|(_, expected)| expected);
    text.starts_with("invalid type")
        && expected.is_some_and(|it| it == "a map" || it.starts_with("struct "))
}

fn required_example(setting: &str) -> &'static str {
    match setting.split('.').next() {
        Some("cluster") => ", as in `cluster: orders`",
        Some("etcd") => ", as in `etcd: {endpoints: [127.0.0.1:2379]}`",
        Some("nsq") => ", as in `nsq: {nsqd: [127.0.0.1:4150]}`",
        Some("source") => ", as in `source: {topics: [orders]}`",
        Some("shards") => ", as in `shards: {count: 6}`",
        Some("handler") => "; handler.type is stdout, discard, none, http, exec or nsq",
        Some(jobs) if jobs.starts_with("jobs") => {
            ", as in `jobs: [{name: report, run: [./report.sh]}]`"
        }
        _ => "",
    }
}

/// Rewords serde's "unknown field `x`, expected one of `a`, `b`" and adds the nearest name.
fn explain_unknown_name(setting: &str, problem: &str) -> Option<Fault> {
    let mut names = problem.strip_prefix("unknown ")?.split('`').skip(1).step_by(2);
    let given = names.next()?;
    let allowed: Vec<_> = names.collect();
    let likeness = |name: &str| strsim::jaro_winkler(&given.to_lowercase(), name);
    let nearest = allowed.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    let hint =
        if likeness(nearest) > 0.7 { format!("did you mean {nearest}? ") } else { String::new() };
    let (setting, what) = if problem.starts_with("unknown field") {
        (format!("{setting}.{given}").trim_start_matches('.').to_owned(), "setting".to_owned())
    } else {
        (setting.to_owned(), format!("value {given:?}"))
    };
    Some(Fault {
        setting,
        problem: format!("unknown {what}; {hint}Allowed: {}", allowed.join(", ")),
    })
}
