//! How a command ended.

use std::fmt;
use std::process::ExitStatus;

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// The job's own log, to explain a failure.
    pub(super) log: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> Self {
        self.code(0)
    }

    #[track_caller]
    pub fn code(self, code: i32) -> Self {
        assert!(self.status.code() == Some(code), "expected exit code {code}\n{self}");
        self
    }

    /// It must have chosen to fail: a panic or a crash will not do.
    #[track_caller]
    pub fn failure(self) -> Self {
        const PANIC: i32 = 101;
        let refused = self.status.code().is_some_and(|code| code != 0 && code != PANIC);
        assert!(refused, "expected an error\n{self}");
        self
    }

    /// Standard error must contain `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on standard error\n{self}");
        self
    }

    /// Standard output must be exactly `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout == text, "expected this output:\n{}\n{self}", tail(text));
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}\n{self}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}\n{}", self.status, transcript(&self.stdout, &self.stderr, &self.log))
    }
}

pub(super) fn transcript(stdout: &str, stderr: &str, log: &str) -> String {
    let [stdout, stderr, log] = [stdout, stderr, log].map(tail);
    format!("--- stdout\n{stdout}\n--- stderr\n{stderr}\n--- job log\n{log}")
}

fn tail(text: &str) -> String {
    const LINES: usize = 60;
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(LINES)..].join("\n")
}
