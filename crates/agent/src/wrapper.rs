//! Notices a wrapper script that, run again for a recovery, has made up other names than before.
//!
//! The restored rank keeps the old names, so the script's later lines would miss its results.

use std::fs;
use std::path::PathBuf;

use belay_control::{Problem, Rank};
use belay_image::process::Process;
use belay_imager::proc::Proc;

/// What a script has given to the process that is about to be taken over.
pub struct Given {
    /// Its working directory and open files.
    paths: Vec<PathBuf>,
    has_other_arguments: bool,
}

impl Given {
    /// To be called before the script's changes to files are undone.
    pub fn to(process: Proc, imaged: &Process) -> Self {
        let descriptors = process.descriptors().unwrap_or_default();
        let links = descriptors.iter().map(|number| format!("fd/{number}")).chain(["cwd".into()]);
        let paths = links.filter_map(|link| fs::read_link(process.path(&link)).ok());
        let arguments = fs::read(process.path("cmdline"));
        Self {
            paths: paths.filter(|path| path.is_absolute() && path.exists()).collect(),
            has_other_arguments: arguments.is_ok_and(|now| differ(&imaged.arguments, &now)),
        }
    }

    /// To be called afterwards.
    pub fn warning(&self, rank: Rank) -> Option<Problem> {
        let what = match self.paths.iter().find(|path| !path.exists()) {
            Some(path) => format!("{}, which is new", path.display()),
            None if self.has_other_arguments => "other arguments".to_owned(),
            None => return None,
        };
        let cause = format!(
            "this time the script of rank {rank} gave the program {what}; the rank goes on with \
             what it had before, so the rest of the script may not find its results"
        );
        Some(Problem::new(cause).hint(
            "recovery runs a script's first lines again: choose names from `mktemp`, `$$` or the \
             date outside `belay run`, and pass them in",
        ))
    }
}

/// A program may have cut its arguments up in place, as `strtok` does.
fn differ(imaged: &[u8], now: &[u8]) -> bool {
    imaged.len() != now.len() || imaged.iter().zip(now).any(|(&old, &new)| old != 0 && old != new)
}
