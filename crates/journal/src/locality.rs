//! Tells the files that all nodes see from those that are one node's own.
//!
//! A file system's type does not settle that: nodes that are containers on one machine share its
//! disks, and a file server may run ranks too. What the nodes see of the job directory does.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use crate::facts::Medium;
use crate::shared::SharedPath;

/// The most file systems that a container may have to itself.
const MAX_DEVICES: usize = 256;
const MAX_EXPORTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The path names the same file wherever the job runs.
    Common,
    Local,
}

/// What a node sees of the job directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum View {
    /// It comes over the network. These are the network mounts that hold it and the job's files.
    Client { mounts: Vec<Vec<u8>> },
    /// It is on a disk of this kernel, which has these devices mounted here.
    Host { devices: BTreeSet<u64> },
}

impl View {
    pub fn of(job: &Path, working_directory: &Path) -> Self {
        if Medium::at(job) != Medium::Remote {
            return Self::Host { devices: mounted_devices() };
        }
        let remote = [job, working_directory].into_iter();
        let mounts = remote.filter(|path| Medium::at(path) == Medium::Remote).filter_map(mount_of);
        Self::Client { mounts: mounts.map(|path| path.as_os_str().as_bytes().to_vec()).collect() }
    }
}

fn mount_of(path: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    let device = |path: &Path| fs::metadata(path).ok().map(|status| status.dev());
    let own = device(&path);
    path.ancestors().take_while(|parent| device(parent) == own).last().map(Into::into)
}

fn mounted_devices() -> BTreeSet<u64> {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let device = |line: &str| {
        let (major, minor) = line.split(' ').nth(2)?.split_once(':')?;
        Some(rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?))
    };
    String::from_utf8_lossy(&table).lines().filter_map(device).collect()
}

const NONE: u32 = 0;
const MEMORY: u32 = 1;
const LISTED: u32 = 2;
const UNEXPORTED: u32 = 3;

/// Which of a node's disks and memory file systems are its own.
#[derive(FromBytes)]
#[repr(C)]
pub struct Locality {
    rule: AtomicU32,
    devices: [AtomicU64; MAX_DEVICES],
    exports: [SharedPath; MAX_EXPORTS],
}

impl Locality {
    /// `all` includes `own`. A job that stays on one machine has no local files.
    pub fn decide(&self, own: &View, all: &[&View], job: &Path, may_move: bool) {
        let client = all.iter().find(|view| matches!(view, View::Client { .. }));
        self.exports.iter().for_each(|slot| slot.set(b""));
        let rule = match (own, client) {
            _ if all.len() == 1 && !may_move => NONE,
            (View::Client { .. }, _) => UNEXPORTED,
            (View::Host { .. }, Some(View::Client { mounts })) => {
                self.exports.iter().zip(mounts).for_each(|(slot, mount)| slot.set(mount));
                UNEXPORTED
            }
            (View::Host { .. }, _) if all.len() == 1 && Medium::at(job) == Medium::Memory => NONE,
            (View::Host { .. }, _) if all.len() == 1 => MEMORY,
            (View::Host { devices }, _) => {
                let lacks = |view: &View, device| matches!(view, View::Host { devices } if !devices.contains(device));
                let mut own = devices.iter().filter(|it| all.iter().any(|view| lacks(view, *it)));
                let mut next = || own.next().copied();
                self.devices.iter().for_each(|slot| slot.store(next().unwrap_or(0), SeqCst));
                if self.devices[0].load(SeqCst) == 0 { NONE } else { LISTED }
            }
        };
        self.rule.store(rule, SeqCst);
    }

    pub fn has_local_files(&self) -> bool {
        self.rule.load(SeqCst) != NONE
    }

    pub fn goes_by_device(&self) -> bool {
        self.rule.load(SeqCst) == LISTED
    }

    pub fn scope(&self, path: &[u8], device: u64, medium: Medium) -> Scope {
        let is_local = match self.rule.load(SeqCst) {
            _ if medium == Medium::Remote => false,
            MEMORY => medium == Medium::Memory,
            LISTED => {
                let devices = self.devices.iter().map(|slot| slot.load(SeqCst));
                devices.take_while(|&listed| listed != 0).any(|listed| listed == device)
            }
            UNEXPORTED => self.exports.iter().all(|export| export.strip_from(path).is_none()),
            _ => false,
        };
        if is_local { Scope::Local } else { Scope::Common }
    }

    /// The scope of a path that need not exist.
    pub fn scope_of(&self, path: &Path) -> Scope {
        let existing = |place| Some((place, Path::symlink_metadata(place).ok()?));
        let found = path.ancestors().filter_map(existing).find(|(_, it)| !it.is_symlink());
        found.map_or(Scope::Common, |(place, status)| {
            self.scope(path.as_os_str().as_bytes(), status.dev(), Medium::at(place))
        })
    }
}
