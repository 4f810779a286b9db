//! Tells the job's files from those that something else has changed, and keeps copies of those.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use belay_control::Epoch;
use rustix::fs::{FileType, statfs};

use crate::error::{At, Result};
use crate::facts::{Facts, Medium};
use crate::sync::Dirty;
use crate::table::{Entry, Sighting, Table};

/// A file that something other than the job had changed, and the copy made before undoing it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub original: PathBuf,
    pub copy: PathBuf,
}

/// What the records say about files that the table has had no room for.
#[derive(Default)]
pub struct Evicted {
    sightings: HashMap<u64, Sighting>,
    foreign: HashSet<u64>,
}

impl Evicted {
    pub fn add(&mut self, sighting: Sighting, epoch: Epoch) {
        if sighting.saw_foreign_change_since(epoch) {
            self.foreign.insert(sighting.identity);
        }
        self.sightings.insert(sighting.identity, sighting);
    }

    /// The job has come back to a file, and found it thus.
    pub fn compare(&mut self, facts: &Facts) {
        if self.sightings.remove(&facts.identity).is_some_and(|left| !left.explains(facts)) {
            self.foreign.insert(facts.identity);
        }
    }
}

pub struct Custody<'a> {
    table: &'a Table,
    directory: &'a Path,
    epoch: Epoch,
    evicted: Evicted,
    /// Files that may be changed freely: they are the job's, or have been copied.
    cleared: HashSet<u64>,
    pub kept: Vec<Kept>,
}

impl<'a> Custody<'a> {
    pub fn new(table: &'a Table, directory: &'a Path, epoch: Epoch, evicted: Evicted) -> Self {
        Self { table, directory, epoch, evicted, cleared: HashSet::new(), kept: Vec::new() }
    }

    /// Whether the file is as the job alone has made it.
    pub fn is_ours(&self, facts: &Facts) -> bool {
        let entry = self.table.find(facts.identity).map(Entry::sighting);
        let left = entry.or_else(|| self.evicted.sightings.get(&facts.identity).copied());
        let is_explained = left
            .is_some_and(|left| left.explains(facts) && !left.saw_foreign_change_since(self.epoch));
        is_explained && !self.evicted.foreign.contains(&facts.identity)
    }

    /// Makes sure that nothing foreign is lost when the file at `path` is changed or removed.
    pub fn clear(&mut self, path: &Path, facts: &Facts) -> Result<()> {
        if facts.is_directory() || !self.cleared.insert(facts.identity) {
            return Ok(());
        }
        // A process that is killed just after creating a file leaves it empty and unknown.
        let is_blank = facts.size == 0 && self.table.find(facts.identity).is_none();
        if !is_blank && !self.is_ours(facts) {
            self.copy(path, facts)?;
        }
        self.evicted.foreign.remove(&facts.identity);
        self.entry(path, facts).settle(facts, self.epoch);
        Ok(())
    }

    /// Claims a file that the rollback itself has just made.
    pub fn claim(&mut self, path: &Path) -> Result<()> {
        if let Some(facts) = Facts::of(path).at(path)? {
            self.cleared.insert(facts.identity);
            self.entry(path, &facts).settle(&facts, self.epoch);
        }
        Ok(())
    }

    /// Changes a file in such a way that a later rollback knows the change for ours.
    pub fn change(
        &mut self,
        path: &Path,
        facts: &Facts,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.clear(path, facts)?;
        self.entry(path, facts).watch(self.epoch, facts, || Facts::of(path).ok().flatten(), change)
    }

    pub fn entry(&mut self, path: &Path, facts: &Facts) -> Entry<'a> {
        self.table.find(facts.identity).unwrap_or_else(|| {
            let medium = Medium::of(statfs(path.parent().unwrap_or(path)));
            self.table.adopt(facts, medium, |evicted| self.evicted.add(evicted, self.epoch))
        })
    }

    /// Removes the name of something other than a directory.
    pub fn remove(&mut self, path: &Path, facts: &Facts) -> Result<()> {
        self.clear(path, facts)?;
        fs::remove_file(path).at(path)?;
        if facts.links == 1 {
            self.cleared.remove(&facts.identity);
            self.table.find(facts.identity).into_iter().for_each(Entry::remove);
        }
        Ok(())
    }

    /// Frees a name that one of the job's files must have back.
    pub fn vacate(&mut self, path: &Path, facts: &Facts) -> Result<()> {
        if !facts.is_directory() {
            return self.remove(path, facts);
        }
        if fs::remove_dir(path).is_ok() {
            return Ok(());
        }
        let mut copy = self.unused_name(path)?;
        match fs::rename(path, &copy) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                copy = unused(&path.with_added_extension("kept"));
                fs::rename(path, &copy).at(path)?;
            }
            moved => moved.at(path)?,
        }
        self.report(path, copy)
    }

    fn copy(&mut self, path: &Path, facts: &Facts) -> Result<()> {
        let copy = self.unused_name(path)?;
        let copied = match facts.kind() {
            FileType::RegularFile => fs::copy(path, &copy)
                .and_then(|_| File::open(&copy)?.set_modified(fs::metadata(path)?.modified()?)),
            FileType::Symlink => fs::read_link(path).and_then(|content| symlink(content, &copy)),
            _ => return Ok(()),
        };
        copied.inspect_err(|_| drop(fs::remove_file(&copy))).at(&copy)?;
        self.report(path, copy)
    }

    fn report(&mut self, original: &Path, copy: PathBuf) -> Result<()> {
        let mut dirty = Dirty::default();
        dirty.add(&copy);
        dirty.add(self.directory);
        self.kept.push(Kept { original: original.into(), copy });
        dirty.sync()
    }

    fn unused_name(&self, original: &Path) -> Result<PathBuf> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.directory).at(self.directory)?;
        Ok(unused(&self.directory.join(original.file_name().unwrap_or("file".as_ref()))))
    }
}

/// `path`, with a number added if that is taken.
fn unused(path: &Path) -> PathBuf {
    let numbered = (1_u64..).map(|number| path.with_added_extension(number.to_string()));
    let mut candidates = [path.to_path_buf()].into_iter().chain(numbered);
    candidates.find(|path| path.symlink_metadata().is_err()).expect("numbers do not run out")
}
