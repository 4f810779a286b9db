//! Which files a job has changed, for those who only read its journal.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use belay_control::{Epoch, layout};

use crate::format::Kind;
use crate::locality::Scope;
use crate::segment::Store;

pub struct ChangedFile {
    pub path: PathBuf,
    /// The job's first change was to create it.
    pub is_new: bool,
    /// The job has removed or renamed what had this name.
    pub is_moved: bool,
}

/// The names that all nodes see and that the job has changed since the epoch's cut, as far as the
/// journal reaches back and can be read. The job may be running.
pub fn changed_files(job: &Path, since: Epoch) -> Vec<ChangedFile> {
    let store = Store { scope: Scope::Common, directory: layout::journal(job), job: job.into() };
    let (segments, _) = store.readable(since..).unwrap_or_default();
    let mut changed = BTreeMap::new();
    for record in segments.iter().flat_map(|segment| &segment.records) {
        let is_new = record.header.kind == Kind::Create;
        let named = [(record.path.as_path(), false)].into_iter();
        for (path, is_moved) in named.chain(record.displaced().map(|path| (path, true))) {
            let file = || ChangedFile { path: path.into(), is_new, is_moved };
            changed.entry(path).or_insert_with(file).is_moved |= is_moved;
        }
    }
    changed.into_values().filter(|file| !file.path.starts_with(&store.directory)).collect()
}
