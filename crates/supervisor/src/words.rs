//! How sizes, paths and failed system calls read in messages.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;

use belay_control::{Problem, limits};

/// A size, shown in the largest binary unit that it fills.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
        match units.into_iter().find(|(_, shift)| self.0 >> shift > 0) {
            Some((unit, shift)) => {
                write!(out, "{:.1} {unit}", self.0 as f64 / (1_u64 << shift) as f64)
            }
            None => write!(out, "{} B", self.0),
        }
    }
}

/// A path as it can be pasted into a shell.
pub fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), Into::into)
}

/// For failures inside a job directory: `cannot("write", path)` turns the error into a problem.
pub fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Problem {
    move |error| {
        let hint = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "the disk or quota is full; free some space (`belay clean` removes old images), \
                 or choose another job directory with --dir"
            }
            _ => limits::remedy(&error).unwrap_or(
                "the job directory must be one that you can write to; choose it with --dir",
            ),
        };
        Problem::new(format!("cannot {verb} {}: {error}", path.display())).hint(hint)
    }
}
