//! Compares what a wrapper script does, when it is run again for a recovery, with what it did.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use belay_control::{Problem, Rank};
use belay_image::process::Process;
use belay_imager::proc::Proc;
use rustix::fs::{Mode, OFlags};

use crate::node::Node;

/// Every image holds the list, and a script may unpack a whole tree.
const MAX_MADE: usize = 4096;

/// The full name of the directory entry that `process` calls `path`, from its descriptor `directory`.
pub fn resolve(process: Proc, directory: i32, path: &[u8]) -> io::Result<OsString> {
    let link = if directory == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{directory}") };
    let path = process.path(&link).join(OsStr::from_bytes(path));
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    Ok(fs::canonicalize(path.parent().unwrap_or(Path::new("/")))?.join(name).into())
}

/// New ways into the pipes, if any, that are the standard output and error of `process`.
pub fn output_pipes(process: Proc) -> Vec<OwnedFd> {
    let paths = ["fd/1", "fd/2"].map(|link| process.path(link)).into_iter();
    let pipes =
        paths.filter(|path| fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo()));
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    pipes.filter_map(|path| rustix::fs::open(path, flags, Mode::empty()).ok()).collect()
}

impl Node<'_> {
    /// Notes that a script has made `path`. One that `existed` counts as made too, once, if this
    /// script made it the first time.
    pub fn script_made(&mut self, rank: Rank, path: OsString, existed: bool) -> bool {
        let slot = self.slots.get_mut(&rank).filter(|slot| slot.mpi_pid().is_none());
        let Some(made) = slot.map(|slot| &mut slot.made_by_script) else { return !existed };
        let imaged = self.recovery.as_ref().and_then(|recovery| recovery.imaged(rank));
        let made_before = || imaged.is_some_and(|imaged| imaged.made_by_script.contains(&path));
        let is_made = !existed || made_before() && !made.contains(&path);
        if is_made && made.len() < MAX_MADE {
            made.push(path);
        }
        is_made
    }
}

/// What a script has given to the process that is about to be taken over. If it has made up other
/// names than before, its later lines will miss the results of the rank, which keeps the old ones.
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
