//! Copies of the files that a step has changed, since the script's earlier lines will run again and
//! may overwrite, move or delete them.
//!
//! Ranks run on while their files are copied. The journal makes up for that: rolling back any state
//! between the cut and now gives the state at the cut. Once it has been rolled back, it no longer can.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use belay_control::Epoch;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::ledger::{make, names};
use crate::directory::records::{self, Durability, Text, private_file};

const LIST: &str = "files.json";
const FILES: &str = "files";
const LINK_SUFFIX: &str = ".link";

const MAX_FILES: usize = 1000;
/// For one step; its smallest files come first.
pub const MAX_BYTES: u64 = 128 << 20;
/// The copies take at most this part of the free space.
const SHARE_OF_FREE_SPACE: u64 = 20;
/// The supervisor does nothing else meanwhile.
const COPYING_LIMIT: Duration = Duration::from_secs(2);
/// A file can change without its time changing, for up to this long.
const TIME_STEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { bytes: file.len(), modified: file.modified().unwrap_or(SystemTime::UNIX_EPOCH) }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    path: Text,
    /// None for a file that the job has removed since the cut.
    pub stamp: Option<Stamp>,
    pub inode: u64,
    pub mode: u32,
    /// Whether the job had not changed it since the cut.
    is_exact: bool,
}

impl Entry {
    pub fn path(&self) -> PathBuf {
        self.path.to_os().into()
    }

    /// Whether this file is as the step left its own.
    pub fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found| Some(Stamp::of(&found)) == self.stamp)
    }

    fn key(&self) -> String {
        format!("{:016x}", xxh3_64(self.path.to_os().as_bytes()))
    }

    fn link_name(&self) -> String {
        format!("{}-{}{LINK_SUFFIX}", self.key(), self.inode)
    }

    fn copy_name(&self) -> Option<String> {
        let Stamp { bytes, modified } = self.stamp?;
        let nanos = modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        Some(format!("{}-{}-{bytes}-{nanos}", self.key(), self.inode))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct List {
    pub epoch: Epoch,
    pub entries: Vec<Entry>,
}

pub struct Copies {
    list: PathBuf,
    files: PathBuf,
}

impl Copies {
    pub fn of(step: &Path) -> Self {
        Self { list: step.join(LIST), files: step.join(FILES) }
    }

    pub fn list(&self) -> List {
        records::read(&self.list).unwrap_or_default()
    }

    pub fn copy(&self, entry: &Entry) -> Option<PathBuf> {
        let path = self.files.join(entry.copy_name()?);
        (fs::metadata(&path).ok()?.len() == entry.stamp?.bytes).then_some(path)
    }

    /// A second name for the file itself, while this step or a later one is unfinished.
    pub fn link(&self, entry: &Entry) -> Option<PathBuf> {
        Some(self.files.join(entry.link_name())).filter(|path| path.exists())
    }

    /// The job's newest cut is that of `epoch`.
    pub fn update(&self, job: &Path, epoch: Epoch) -> io::Result<()> {
        let mut changed = belay_journal::changed_files(job, 0);
        changed.sort_by_key(|change| change.is_new);
        let known = self.list().entries.into_iter().map(|entry| entry.path());
        let mut seen = BTreeSet::new();
        let paths = known.chain(changed.into_iter().map(|change| change.path));
        let (mut entries, mut missing) = (Vec::new(), Vec::new());
        for path in paths.filter(|path| seen.insert(path.clone())) {
            let entry = |stamp, inode, mode| Entry {
                path: Text::new(&path),
                stamp,
                inode,
                mode,
                is_exact: false,
            };
            // Opening it makes NFS ask its server.
            match fs::symlink_metadata(&path)
                .map(|found| found.is_file().then(|| File::open(&path)))
            {
                Ok(Some(Ok(file))) => {
                    let found = file.metadata()?;
                    entries.push(entry(Some(Stamp::of(&found)), found.ino(), found.mode()));
                }
                Ok(_) => {}
                Err(_) => missing.push(entry(None, 0, 0)),
            }
            if entries.len() == MAX_FILES {
                break;
            }
        }
        if seen.is_empty() {
            return Ok(());
        }
        make(&self.files)?;
        self.save(&entries)?;

        let recent: BTreeSet<_> =
            belay_journal::changed_files(job, epoch).into_iter().map(|it| it.path).collect();
        entries.iter_mut().for_each(|entry| entry.is_exact = !recent.contains(&entry.path()));
        entries.extend(missing.into_iter().filter(|entry| recent.contains(&entry.path())));
        let list = List { epoch, entries };
        records::write(&self.list, &list, Durability::Synced)?;
        self.keep_only(list.entries.iter())
    }

    /// A file that gets no copy is still watched, and refused if it is overwritten.
    fn save(&self, entries: &[Entry]) -> io::Result<()> {
        let space = rustix::fs::statvfs(&self.files)?;
        let mut room = MAX_BYTES.min(space.f_bavail * space.f_frsize / SHARE_OF_FREE_SPACE);
        let deadline = Instant::now() + COPYING_LIMIT;
        let by_size: BTreeMap<_, _> = (entries.iter().enumerate())
            .filter_map(|(index, entry)| Some(((entry.stamp?.bytes, index), (entry, entry.stamp?))))
            .collect();
        for (entry, stamp) in by_size.into_values() {
            let _ = fs::hard_link(entry.path(), self.files.join(entry.link_name()));
            let Some(name) = entry.copy_name() else { continue };
            let (copy, fits) = (self.files.join(name), stamp.bytes <= room);
            room = room.saturating_sub(stamp.bytes);
            let made = fs::metadata(&copy).and_then(|found| found.modified());
            if made.is_ok_and(|made| made > stamp.modified + TIME_STEP) {
                continue;
            }
            if !fits || Instant::now() > deadline || self.duplicate(entry, stamp, &copy).is_err() {
                let _ = fs::remove_file(copy);
            }
        }
        Ok(())
    }

    fn duplicate(&self, entry: &Entry, stamp: Stamp, copy: &Path) -> io::Result<()> {
        let draft = self.files.join("draft");
        let mut file = private_file().truncate(true).open(&draft)?;
        io::copy(&mut File::open(entry.path())?.take(stamp.bytes), &mut file)?;
        file.set_len(stamp.bytes)?;
        fs::rename(draft, copy)
    }

    /// Before a rollback to `epoch`: drops what only the journal could have put right.
    pub fn keep_exact(&self, epoch: Epoch) -> io::Result<()> {
        let list = self.list();
        self.keep_only(list.entries.iter().filter(|entry| entry.is_exact && list.epoch == epoch))
    }

    /// The files that have no copy.
    pub fn uncopied(&self) -> impl Iterator<Item = Entry> {
        let entries = self.list().entries.into_iter();
        entries.filter(|entry| entry.stamp.is_some() && self.copy(entry).is_none())
    }

    /// For a finished step, of the files that are still as it left them.
    pub fn link_uncopied(&self) {
        for entry in self.uncopied().filter(|entry| entry.is_at(&entry.path())) {
            let _ = fs::hard_link(entry.path(), self.files.join(entry.link_name()));
        }
    }

    /// They would keep the space of files that the script deletes.
    pub fn drop_links(&self) {
        for name in names(&self.files).filter(|name| name.ends_with(LINK_SUFFIX)) {
            let _ = fs::remove_file(self.files.join(name));
        }
    }

    fn keep_only<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> io::Result<()> {
        let wanted: BTreeSet<_> =
            entries.flat_map(|it| [Some(it.link_name()), it.copy_name()]).flatten().collect();
        let mut unwanted = names(&self.files).filter(|name| !wanted.contains(name));
        unwanted.try_for_each(|name| fs::remove_file(self.files.join(name)))
    }
}
