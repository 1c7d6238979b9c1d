//! Runs a command that is known to succeed, or to fail.

use std::process::Command;

pub trait Outcome {
    /// Its stdout.
    fn succeeds(&mut self) -> String;
    /// Its stderr, which must name `cause`.
    fn fails(&mut self, cause: &str) -> String;
}

impl Outcome for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&mut self, cause: &str) -> String {
        let output = self.output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && said.contains(cause), "{cause:?} in {said:?}");
        said
    }
}
