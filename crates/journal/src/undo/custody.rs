//! Tells the job's files from those that something else has changed, and keeps copies of those.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use belay_control::Epoch;
use rustix::fs::FileType;

use super::renew;
use crate::error::{At, Result};
use crate::facts::{Facts, Medium, NANOSECONDS};
use crate::journal::{Core, Fence};
use crate::locality::Scope;
use crate::sighting::Witnesses;
use crate::sync::Dirty;
use crate::table::{Entry, Moment, Table};

/// A file that something other than the job had changed, and the copy made before undoing it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub original: PathBuf,
    pub copy: PathBuf,
}

pub struct Custody<'a> {
    pub fence: Fence<'a>,
    table: &'a Table,
    directory: &'a Path,
    scope: Scope,
    epoch: Epoch,
    pub witnesses: Witnesses,
    /// Files that may be changed freely: they are the job's, or have been copied.
    cleared: HashSet<(u64, u64)>,
    /// Files that a living process has open, as far as that matters.
    pub open_files: BTreeSet<PathBuf>,
    /// The identities of the files that a lost node may still write to.
    pub exposed: HashSet<u64>,
    /// The identities of the files that must keep their inodes all the same.
    pub pinned: HashSet<u64>,
    /// The identities of the files that have their only name back, and a held link besides.
    pub relinked: HashSet<u64>,
    renewed: HashSet<u64>,
    kept: Vec<Kept>,
}

impl<'a> Custody<'a> {
    pub fn new(core: &'a Core, scope: Scope, epoch: Epoch, witnesses: Witnesses) -> Self {
        Self {
            fence: core.fence(),
            table: &core.shared.table,
            directory: &core.kept,
            scope,
            epoch,
            witnesses,
            cleared: HashSet::new(),
            open_files: BTreeSet::new(),
            exposed: HashSet::new(),
            pinned: HashSet::new(),
            relinked: HashSet::new(),
            renewed: HashSet::new(),
            kept: Vec::new(),
        }
    }

    /// Leaves in this agent's table what others knew about the files that were not touched.
    pub fn finish(self) -> Vec<Kept> {
        self.witnesses.merged(self.epoch).for_each(|sighting| self.table.inherit(&sighting));
        self.kept
    }

    /// Whether the file is as the job alone has made it.
    pub fn is_ours(&self, facts: &Facts) -> bool {
        let mut facts = *facts;
        if self.relinked.contains(&facts.identity) {
            facts.changed_s = facts.modified_ns / NANOSECONDS;
        }
        self.cleared.contains(&facts.key()) || self.witnesses.explain(&facts, self.epoch)
    }

    /// Makes sure that nothing foreign is lost when the file at `path` is changed or removed.
    pub fn clear(&mut self, path: &Path, facts: &Facts) -> Result<()> {
        if facts.is_directory() || self.cleared.contains(&facts.key()) {
            return Ok(());
        }
        // A process that is killed just after creating a file leaves it empty and unknown.
        let is_blank = facts.size == 0 && !self.witnesses.know(facts);
        if !is_blank && !self.is_ours(facts) {
            self.copy(path, facts)?;
            self.fence.wait();
        }
        let foreign_until = self.witnesses.dismiss(facts);
        self.settle(path, facts, foreign_until);
        Ok(())
    }

    /// Claims a file that the rollback itself has just made.
    pub fn claim(&mut self, path: &Path) -> Result<()> {
        if let Some(facts) = Facts::of(path).at(path)? {
            self.witnesses.dismiss(&facts);
            self.exposed.remove(&facts.identity);
            self.settle(path, &facts, 0);
        }
        Ok(())
    }

    fn settle(&mut self, path: &Path, facts: &Facts, foreign_until: Epoch) {
        self.cleared.insert(facts.key());
        self.entry(path, facts).settle(facts, self.epoch, foreign_until);
    }

    /// Gives the file a new inode if a lost node may write to it, and returns it as it is then.
    pub fn shield(&mut self, path: &Path, facts: Facts) -> Result<Facts> {
        let identity = facts.identity;
        // Other names would stay with the old inode.
        let names = facts.links.saturating_sub(self.relinked.contains(&identity).into());
        let may_move = facts.is_file() && names == 1 && !self.pinned.contains(&identity);
        if !self.exposed.remove(&identity) || !may_move {
            return Ok(facts);
        }
        let (old, fence) = (self.table.find(&facts).map(Entry::sighting), self.fence);
        let known = |copy: &Path| {
            let Ok(Some(new)) = Facts::of(copy) else { return };
            self.renewed.insert(new.identity);
            self.witnesses.transfer(&facts, &new);
            if self.cleared.contains(&facts.key()) {
                self.settle(copy, &new, old.map_or(0, |old| old.foreign_until));
            }
        };
        // Without room or the right for a copy, the lease is all that protects the file.
        let _ = renew(path, fence, known);
        Ok(Facts::of(path).at(path)?.unwrap_or(facts))
    }

    /// The same for a file that no record names.
    pub fn shield_unrecorded(&mut self, path: &Path) -> Result<()> {
        let Ok(Some(facts)) = Facts::of(path) else { return Ok(()) };
        if !self.renewed.contains(&facts.identity) {
            self.exposed.insert(facts.identity);
            self.shield(path, facts)?;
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
        let look = || Facts::of(path).ok().flatten();
        self.entry(path, facts).watch(Moment::before(self.epoch), facts, look, change)
    }

    pub fn entry(&mut self, path: &Path, facts: &Facts) -> Entry<'a> {
        self.table.find(facts).unwrap_or_else(|| {
            let place = (Medium::at(path.parent().unwrap_or(path)), self.scope);
            self.table.adopt(facts, place, Moment::before(self.epoch), drop)
        })
    }

    /// Drops all that is known about a file.
    pub fn forget(&mut self, facts: &Facts) {
        self.cleared.remove(&facts.key());
        self.witnesses.dismiss(facts);
        self.table.find(facts).into_iter().for_each(Entry::remove);
    }

    /// Removes the name of something other than a directory.
    pub fn remove(&mut self, path: &Path, facts: &Facts) -> Result<()> {
        self.clear(path, facts)?;
        fs::remove_file(path).at(path)?;
        if facts.links == 1 {
            self.forget(facts);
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
