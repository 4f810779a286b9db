//! Makes the job's changes before a cut durable.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::ops::Bound;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_control::Epoch;

use crate::error::{At, Result};
use crate::facts::Facts;
use crate::format::{Kind, Member};
use crate::journal::Core;
use crate::segment::{Record, Store};

/// With more files than this, syncing their file systems is quicker.
const MAX_SINGLE_SYNCS: usize = 256;

/// What of one store's changes may not be durable yet.
#[derive(Clone, Default)]
pub(crate) struct Backlog {
    /// Everything before this cut is durable.
    pub synced: Epoch,
    /// These change without records, so every cut syncs them.
    mapped: BTreeSet<PathBuf>,
}

impl Backlog {
    /// Syncs the changes before `epoch`, while later ones go on. False if some are not known.
    pub fn work_off(&mut self, store: &Store, epoch: Epoch) -> Result<bool> {
        let mut dirty = Dirty { paths: self.mapped.clone(), ..Dirty::default() };
        let (earlier, knows_earlier) = store.readable(self.synced..epoch)?;
        for segment in earlier {
            for record in &segment.records {
                dirty.note(record);
                follow(&mut self.mapped, record);
                if record.header.kind == Kind::Map {
                    self.mapped.insert(record.path.clone());
                }
            }
            dirty.paths.insert(segment.path);
        }
        let paths = dirty.paths.clone();
        dirty.sync()?;

        // A file that has lost its name since the cut was missed. Its record came first.
        let (later, knows_later) = store.readable(epoch..)?;
        let displaced = later.iter().flat_map(|it| &it.records).flat_map(Record::displaced);
        let missed = displaced.filter(|path| under(&paths, path).next().is_some());
        dirty.file_systems.extend(missed.map(Path::to_path_buf));
        dirty.add(&store.path(Member::Segment(epoch)));
        dirty.add(&store.directory);
        dirty.sync()?;
        self.mapped.retain(|path| path.exists());
        self.synced = epoch;
        Ok(knows_earlier && knows_later)
    }
}

/// The changes before a cut, which must be durable before its epoch commits.
#[must_use]
pub struct Unsynced {
    pub(crate) core: Arc<Core>,
    pub(crate) epoch: Epoch,
}

impl Unsynced {
    /// The job may go on changing files meanwhile.
    pub fn sync(self) -> Result<()> {
        for store in self.core.stores() {
            let backlog = self.core.sync(&store, self.epoch)?;
            self.core.books().backlogs[store.scope as usize] = backlog;
        }
        self.core.seal_luggage(self.epoch)
    }
}

impl Core {
    pub fn sync(&self, store: &Store, epoch: Epoch) -> Result<Backlog> {
        let mut backlog = self.books().backlogs[store.scope as usize].clone();
        let since = backlog.synced;
        if !backlog.work_off(store, epoch)? || !self.shared.is_complete_since(since) {
            rustix::fs::sync();
        }
        Ok(backlog)
    }
}

/// Files and directories to sync.
#[derive(Default)]
pub(crate) struct Dirty {
    paths: BTreeSet<PathBuf>,
    /// Places where a file cannot be reached by name, so that all must be synced.
    file_systems: BTreeSet<PathBuf>,
}

impl Dirty {
    /// Adds a file and its directory.
    pub fn add(&mut self, path: &Path) {
        for path in path.ancestors().take(2) {
            if !self.paths.contains(path) {
                self.paths.insert(path.into());
            }
        }
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.paths.contains(path)
    }

    fn note(&mut self, record: &Record) {
        let (kind, path) = (record.header.kind, &record.path);
        if kind == Kind::Sighting {
            return;
        }
        // The file lives on under another name.
        let is_linked = record.header.facts.links > 1 && !record.header.facts.is_directory();
        if kind == Kind::Remove && is_linked && self.contains(path) {
            self.file_systems.insert(path.clone());
        }
        follow(&mut self.paths, record);
        self.add(path);
        record.displaced().for_each(|path| self.add(path));
    }

    pub fn sync(&mut self) -> Result<()> {
        let Self { mut paths, mut file_systems } = std::mem::take(self);
        if paths.len() > MAX_SINGLE_SYNCS {
            file_systems.append(&mut paths);
        }
        for path in paths {
            match Facts::of(&path) {
                Ok(Some(facts)) if facts.is_file() || facts.is_directory() => match open(&path) {
                    Ok(file) => tolerate_unsupported(file.sync_all()).at(&path)?,
                    Err(_) => drop(file_systems.insert(path)),
                },
                Ok(_) => {}
                Err(_) => drop(file_systems.insert(path)),
            }
        }
        let mut devices = HashSet::new();
        for path in &file_systems {
            let mut directories = path.ancestors().filter(|path| path.is_dir());
            if let Some(directory) = directories.find_map(|directory| open(directory).ok())
                && devices.insert(directory.metadata().at(path)?.dev())
            {
                rustix::fs::syncfs(directory).at(path)?;
            }
        }
        Ok(())
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)
}

/// Some file systems cannot sync a directory.
fn tolerate_unsupported(result: std::io::Result<()>) -> std::io::Result<()> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        result => result,
    }
}

fn under<'a>(paths: &'a BTreeSet<PathBuf>, top: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
    let from_top = paths.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
    from_top.take_while(move |path| path.starts_with(top))
}

/// Adds the names that a rename gives to `paths`.
fn follow(paths: &mut BTreeSet<PathBuf>, record: &Record) {
    let directions = [(&record.path, &record.second), (&record.second, &record.path)];
    let count = match record.header.kind {
        Kind::Rename => 1,
        Kind::Exchange => 2,
        _ => return,
    };
    let mut moved = Vec::new();
    for (from, to) in directions.into_iter().take(count) {
        let inside = under(paths, from).filter_map(|path| path.strip_prefix(from).ok());
        moved.extend(inside.map(|rest| to.iter().chain(rest).collect::<PathBuf>()));
    }
    paths.extend(moved);
}
