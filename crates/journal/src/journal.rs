//! An agent's side of the journal.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belay_control::{Epoch, Rank, layout};

use crate::error::{At, Error, Result};
use crate::facts::{Facts, Medium};
use crate::format::PREAMBLE_BYTES;
use crate::locality::Scope;
use crate::luggage::Packed;
use crate::segment::Store;
use crate::shared::{Shared, Stage};
use crate::sync::Backlog;
use crate::system::{self, LeaseClock, SharedPages};
use crate::{record, states};

/// How long the agent waits for a process that is saving a file.
const LOCK_TIMEOUT_S: i64 = 60;

/// The directories of a job.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    pub job: &'a Path,
    pub working_directory: &'a Path,
    /// How the paths of Belay's own directories on a node begin. They are never rolled back.
    pub local_images: Option<&'a Path>,
}

pub struct Journal {
    pub(crate) core: Arc<Core>,
}

pub(crate) struct Core {
    pub common: Store,
    pub kept: PathBuf,
    pub working_directory: PathBuf,
    pub state: PathBuf,
    pub shared: SharedPages<Shared>,
    /// Whether the journal is on a network file system, of which each node caches parts.
    pub is_remote: bool,
    ranks: u32,
    clock: LeaseClock,
    books: Mutex<Books>,
}

/// What only the agent needs to remember.
#[derive(Default)]
pub(crate) struct Books {
    /// Where the records about this node's own files go, if it has any.
    pub local: Option<Store>,
    /// Whether this agent looks after the common segments.
    pub leads: bool,
    /// The epoch of each scope's newest segment.
    pub newest: [Epoch; 2],
    pub incarnation: Option<u32>,
    pub ranks: BTreeSet<Rank>,
    /// The node's own files at the last cut, and at the one that has begun.
    pub packed: Packed,
    pub packing: Packed,
    pub backlogs: [Backlog; 2],
    /// What another node is about to roll back.
    pub stale: BTreeSet<PathBuf>,
}

/// Keeps the agent from changing anything while its node has no lease.
#[derive(Clone, Copy)]
pub(crate) struct Fence<'a>(&'a Core);

impl Fence<'_> {
    pub fn wait(self) {
        self.0.shared.await_lease(self.0.clock);
    }

    /// Names a file that must not outlast this agent's rollback, before it is made.
    pub fn announce(self, draft: &Path) {
        self.wait();
        self.0.shared.draft.set(draft.as_os_str().as_bytes());
        if self.0.is_remote {
            let _ = self.0.publish_state();
        }
    }
}

impl Journal {
    /// Joins the job's journal. Processes may change files once this has been through a rollback.
    pub fn open(places: Places<'_>, ranks: u32) -> Result<Self> {
        let (directory, job) = (resolve(&layout::journal(places.job))?, resolve(places.job)?);
        make_directory(&directory)?;
        let kept = resolve(&layout::kept(&job))?;
        let (state, shared) = states::create(&directory)?;
        let medium = Medium::at(&directory);
        shared.agent.store(std::process::id(), SeqCst);
        shared.paused.store(1, SeqCst);
        shared.set_lease(u64::MAX);
        shared.volatile.store((medium == Medium::Memory).into(), SeqCst);
        shared.stream(Scope::Common).directory.set(directory.as_os_str().as_bytes());
        shared.job.set(job.as_os_str().as_bytes());
        let ours = [layout::checkpoints(&job), layout::scratch(&job), kept.clone()];
        for (slot, path) in shared.excluded.iter().zip(&ours) {
            slot.set(resolve(path)?.as_os_str().as_bytes());
        }
        if let Some(start) = places.local_images {
            shared.local_images.set(resolve(start)?.as_os_str().as_bytes());
        }
        let core = Core {
            common: Store { scope: Scope::Common, directory, job },
            kept,
            working_directory: places.working_directory.into(),
            state,
            shared,
            is_remote: medium == Medium::Remote,
            ranks,
            clock: LeaseClock::new(),
            books: Mutex::default(),
        };
        Ok(Self { core: Arc::new(core) })
    }

    /// What this agent's processes attach to.
    pub fn state(&self) -> &Path {
        &self.core.state
    }

    /// From now on, changes to files by the processes of `rank` wait.
    pub fn hold(&self, rank: Rank) {
        self.core.shared.hold(rank);
    }

    /// Ends all holds.
    pub fn release(&self) {
        self.core.shared.release(self.core.ranks);
    }

    /// After this time of [`belay_control::lease::now`], changes to files wait for another lease.
    pub fn extend_lease(&self, until: Duration) {
        self.core.shared.set_lease(until.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    /// Whether other nodes may be waiting for this one, so that [`Self::tidy`] is worth a call.
    pub fn has_turn(&self) -> bool {
        !self.core.shared.turn.is_idle()
    }

    /// Gives back the turn of a process that was killed.
    pub fn tidy(&self) {
        if let Some(lock) = self.core.shared.lock.acquire(0) {
            let _ = record::tidy(&self.core.shared, lock);
        }
    }

    /// Whether `path` names another file on other nodes.
    pub fn is_local(&self, path: &Path) -> bool {
        self.core.shared.locality.scope_of(path) == Scope::Local
    }

    /// Ends what this node has cached about `paths` and other nodes have changed.
    pub fn refresh<'a>(&self, paths: impl Iterator<Item = &'a Path>) {
        if self.core.is_remote && self.core.shared.turn.is_needed() {
            let paths: BTreeSet<_> = paths.flat_map(Path::ancestors).collect();
            paths.into_iter().for_each(Facts::refresh);
        }
    }

    /// Drops what is only needed to return to epochs before `before`.
    pub fn forget(&self, before: Epoch) -> Result<()> {
        let core = &self.core;
        let before = before.min(core.shared.epoch.load(SeqCst));
        for store in core.own_stores() {
            for member in store.members()?.into_iter().filter(|member| member.epoch() < before) {
                core.fence().wait();
                store.remove(member)?;
            }
        }
        let leads = core.books().leads;
        if leads { core.drop_luggage(..before) } else { Ok(()) }
    }

    /// The disk space that the common part of the journal takes.
    pub fn bytes(&self) -> u64 {
        let entries = fs::read_dir(&self.core.common.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }
}

impl Core {
    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn fence(&self) -> Fence<'_> {
        Fence(self)
    }

    /// The stores that this node's processes write to.
    pub fn stores(&self) -> Vec<Store> {
        [self.common.clone()].into_iter().chain(self.books().local.clone()).collect()
    }

    /// The stores in which this agent starts and removes segments.
    pub fn own_stores(&self) -> Vec<Store> {
        let leads = self.books().leads;
        self.stores().into_iter().filter(|store| leads || store.scope == Scope::Local).collect()
    }

    /// Holds every process, and waits for the one that may be writing a record.
    pub fn pause(&self) -> Result<()> {
        let Self { shared, common, .. } = self;
        shared.paused.store(1, SeqCst);
        let lock = loop {
            self.fence().wait();
            match shared.lock.acquire(system::now_s() + LOCK_TIMEOUT_S) {
                Some(lock) => break lock,
                None if !shared.has_lease(self.clock) => {}
                None => return Err(Error::Busy { path: common.directory.clone() }),
            }
        };
        record::tidy(shared, lock).at(&common.directory)
    }

    /// Lets other nodes read the state as it is now.
    pub fn publish_state(&self) -> Result<()> {
        File::open(&self.state).and_then(|state| state.sync_data()).at(&self.state)
    }

    /// Sends further records to the empty segments of `epoch`, and has every file saved anew.
    pub fn write_to(&self, epoch: Epoch) {
        let shared = &self.shared;
        shared.epoch.store(epoch, SeqCst);
        for stream in &shared.streams {
            stream.length.store(PREAMBLE_BYTES, SeqCst);
            stream.durable.store(0, SeqCst);
            stream.listed.store(0, SeqCst);
        }
        shared.generation.fetch_add(1, SeqCst);
    }
}

impl Drop for Core {
    /// The agent has killed its processes by now.
    fn drop(&mut self) {
        if self.shared.is_at(Stage::Running) && self.shared.has_lease(self.clock) {
            self.shared.enter(Stage::Closed);
            if self.is_remote {
                let _ = self.publish_state();
            }
        }
    }
}

pub(crate) fn make_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

/// An absolute path free of symbolic links, whose end need not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).at(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(_), Some(parent), Some(name)) => Ok(resolve(parent)?.join(name)),
        (resolved, ..) => resolved.at(&path),
    }
}
