//! The ways to get validated settings: from a file, from text and from code.

use std::path::Path;

use serde::Serialize;

use super::error::{Error, ErrorKind, WithKind};
use crate::config::{self, ConfigFile, InCode};

/// Validated settings. `docs/configuration.md` lists them.
#[derive(Clone)]
pub struct Config {
    pub(crate) settings: config::Config,
    pub(super) file: Option<ConfigFile>,
}

impl Config {
    /// Reads a YAML file, with `NSQSHARD_*` environment variables overriding it. A member reloads
    /// the file when it changes.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = ConfigFile::read(path.as_ref()).kind(ErrorKind::Config)?;
        Ok(Self { settings: file.parse().kind(ErrorKind::Config)?, file: Some(file) })
    }

    /// Reads YAML text alone, with no environment.
    ///
    /// ```
    /// let error = nsqshard::Config::from_yaml("clustr: orders").err().unwrap();
    /// assert!(error.to_string().contains("did you mean cluster?"));
    /// ```
    pub fn from_yaml(yaml: &str) -> Result<Self, Error> {
        let settings = config::Config::parse("config", yaml, []).kind(ErrorKind::Config)?;
        Ok(Self { settings, file: None })
    }

    /// Builds settings in code, with no file and no environment.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let config = nsqshard::Config::builder()
    ///     .set("cluster", "orders")
    ///     .set("nsq.nsqd", ["127.0.0.1:4150"])
    ///     .set("source.topics", ["orders"])
    ///     .set("shards.count", 6)
    ///     .set("handler.type", "none")
    ///     .set("handler.timeout", Duration::from_secs(5))
    ///     .build()?;
    /// # Ok::<(), nsqshard::Error>(())
    /// ```
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder(InCode::new())
    }
}

/// Settings that are not yet validated. [`Config::builder`] makes one.
#[derive(Clone)]
#[must_use]
pub struct ConfigBuilder(InCode);

impl ConfigBuilder {
    /// Gives a value to the setting with this name, such as `shards.count` or `jobs[0].run`.
    ///
    /// `value` is whatever a file could hold there, or a [`Duration`](std::time::Duration). A map
    /// or a struct is merged into the section, less its fields that are `None`. Any other value
    /// replaces an earlier one, and `None` restores the default.
    pub fn set(self, setting: &str, value: impl Serialize) -> Self {
        Self(self.0.set(setting, value))
    }

    /// Validates the settings, by the same rules as a file.
    ///
    /// ```
    /// let error = nsqshard::Config::builder().set("log.levle", "warn").build().err().unwrap();
    /// assert!(error.to_string().contains("log.levle: unknown setting; did you mean level?"));
    /// ```
    pub fn build(self) -> Result<Config, Error> {
        Ok(Config { settings: self.0.build().kind(ErrorKind::Config)?, file: None })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::SocketAddr;
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::testing::MINIMAL_CONFIG;

    fn minimal() -> ConfigBuilder {
        Config::builder()
            .set("cluster", "c")
            .set("nsq.nsqd", [SocketAddr::from(([127, 0, 0, 1], 4150))])
            .set("source.topics", ["in"])
            .set("shards.count", 6)
            .set("handler.type", "discard")
    }

    #[test]
    fn code_gives_the_same_settings_as_a_file() {
        let built = minimal()
            .set("drain_timeout", Duration::from_millis(1500))
            .set("log.level", "warn")
            .set("log", json!({"format": "json", "level": null}))
            .set("window.messages", 5)
            .set("window.messages", None::<u32>)
            .set("admin.token.file", Path::new("/token"))
            .set(
                "jobs",
                json!([{"name": "j", "schedule": null, "timeout": Duration::from_mins(2)}]),
            )
            .set("jobs[0].run", ["sleep", "0.50"]);
        let yaml = "drain_timeout: 1500ms\nlog: {level: warn, format: json}
admin: {token: {file: /token}}\njobs: [{name: j, timeout: 2m, run: [sleep, '0.50']}]";
        let read = Config::from_yaml(&format!("{MINIMAL_CONFIG}{yaml}"));
        assert_eq!(built.build().unwrap().settings, read.unwrap().settings);
    }

    #[test]
    fn code_is_held_to_the_same_rules() {
        for (builder, expected) in [
            (minimal().set("shards.count", 5000), "shards.count: 5000 must be from 1 to 1024"),
            (minimal().set("shards.count", 6.5), "shards.count: \"6.5\" must be a whole number"),
            (minimal().set("shards", ()), "shards: is required"),
            (minimal().set("drain_timeout", Duration::ZERO), "drain_timeout: must be from 1ms"),
            (minimal().set("log..level", 1).set("cluster", "d"), "log..level: is not the name"),
            (minimal().set("log", BTreeMap::from([((), 1)])), "log: key must be a string"),
        ] {
            let error = builder.build().err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().starts_with(&format!("config: {expected}")), "{error}");
        }
    }
}
