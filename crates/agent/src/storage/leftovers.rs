//! What other agents of this user have left under `--local-dir`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};

use super::name::Name;
use super::shelf::{JOB, LOCK, Shelf};

/// The user's own directories in `root` whose names begin with `prefix`.
fn directories(root: &Path, prefix: &str) -> Vec<PathBuf> {
    let is_private = |found: fs::Metadata| {
        found.is_dir()
            && found.uid() == rustix::process::geteuid().as_raw()
            && found.mode() & 0o077 == 0
    };
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(|name| is_shelf(name, prefix)))
        .filter(|entry| entry.metadata().is_ok_and(is_private))
        .map(|entry| entry.path())
        .collect()
}

fn is_shelf(name: &str, prefix: &str) -> bool {
    let is_number = |text: &str| text.len() == 16 && u64::from_str_radix(text, 16).is_ok();
    name.starts_with(prefix)
        && name.split('-').nth(1).is_some_and(is_number)
        && name.rsplit('+').next().is_some_and(is_number)
}

/// The lock of a directory whose agent has gone.
fn take_over(directory: &Path) -> Option<File> {
    let held = File::options().write(true).open(directory.join(LOCK)).ok()?;
    flock(&held, FlockOperation::NonBlockingLockExclusive).ok().map(|()| held)
}

/// Takes on the copies that the job's earlier agents on this host had. One may still be ending.
pub fn adopt(shelf: &Shelf) {
    let own = shelf.directory();
    let mut others = directories(&shelf.root, &shelf.prefixes()[1]);
    others.retain(|directory| Some(directory) != own.as_ref());
    for directory in others {
        let Ok(own) = shelf.make() else { return };
        let held = take_over(&directory);
        let bring = if held.is_some() { fs::rename::<PathBuf, PathBuf> } else { fs::hard_link };
        for name in Name::all_in(&directory) {
            // A copy that cannot be had is looked for on the other nodes.
            let _ = bring(name.path_in(&directory), name.path_in(&own));
        }
    }
}

/// Removes what nobody needs from directories whose agents have gone: all, unless it is part of a
/// committed epoch that has yet to be drained and the job `may_resume`.
pub fn sweep(root: &Path, prefix: &str, may_resume: bool) {
    for directory in directories(root, prefix) {
        let Some(_held) = take_over(&directory) else { continue };
        let Ok(job) = fs::read_link(directory.join(JOB)) else { continue };
        let needed = Name::all_in(&directory).into_iter();
        let needed = needed.filter(|name| may_resume && name.awaits_drain(&job));
        let mut needed: Vec<_> = needed.map(|name| name.path_in(&directory)).collect();
        // Whatever stays is tried again by the next agent.
        if needed.is_empty() {
            let _ = fs::remove_dir_all(&directory);
            continue;
        }
        needed.extend([LOCK, JOB].map(|name| directory.join(name)));
        let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
        for path in entries.map(|entry| entry.path()).filter(|path| !needed.contains(path)) {
            let _ = fs::remove_file(path);
        }
    }
}
