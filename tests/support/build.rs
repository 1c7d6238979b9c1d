//! Which version of the product a test runs.

use std::path::Path;
use std::process::Command;

use super::process::{NSQSHARD, ROOT, example, without_cargos_variables};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    ThisTree,
    /// A commit that `tests/release/mod.rs` lists. It is built on first use.
    Release(&'static str),
}

impl Build {
    pub fn nsqshard(self) -> Command {
        match self {
            Self::ThisTree => Command::new(NSQSHARD),
            Self::Release(commit) => released_program(commit, "nsqshard"),
        }
    }

    pub fn recorder(self) -> Command {
        match self {
            Self::ThisTree => example("recorder"),
            Self::Release(commit) => released_program(commit, "recorder"),
        }
    }

    /// Whether `text` ends with this build's version, as `--version` and a user agent do.
    pub fn is_named_by(self, text: &str) -> bool {
        match self {
            Self::ThisTree => text.trim_end().ends_with(env!("CARGO_PKG_VERSION")),
            Self::Release(commit) => text.trim_end().ends_with(&format!("+{commit}")),
        }
    }
}

/// One of the programs that `scripts/build-past-release` makes.
pub fn released_program(commit: &str, name: &str) -> Command {
    let mut script = Command::new(Path::new(ROOT).join("scripts/build-past-release"));
    let built = without_cargos_variables(script.arg(commit)).status();
    assert!(built.unwrap().success(), "the release {commit} did not build");
    Command::new(Path::new(ROOT).join(".tools/releases").join(commit).join("bin").join(name))
}
