//! The agent's side of the journal.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use belay_control::{Epoch, Rank, layout};
use rustix::fs::{FallocateFlags, fallocate, statfs};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::{FromZeros, IntoBytes};

use crate::error::{At, Error, Result};
use crate::facts::Medium;
use crate::format::{Member, PREAMBLE_BYTES, VERSION};
use crate::lock::Guard;
use crate::path::PathBuffer;
use crate::segment::Store;
use crate::shared::{STATE_FILE, STATE_MAGIC, Shared};
use crate::sync::{Backlog, Unsynced};
use crate::system::{self, SharedPages};
use crate::undo::{self, Kept};

/// How long the agent waits for a process that is saving a file.
const LOCK_TIMEOUT_S: i64 = 60;

pub struct Journal {
    core: Arc<Core>,
    kept: PathBuf,
    ranks: u32,
}

pub(crate) struct Core {
    pub store: Store,
    pub shared: SharedPages<Shared>,
    pub backlog: Mutex<Backlog>,
}

impl Journal {
    /// Creates the journal, or opens one that no process is attached to any more.
    pub fn open(directory: &Path, kept: &Path, job_directory: &Path, ranks: u32) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory).at(directory)?;
        let store = Store { directory: resolve(directory)?, job: resolve(job_directory)? };
        let kept = resolve(kept)?;
        let shared = map_state(&store.directory.join(STATE_FILE))?;
        shared.lock.reset();
        shared.agent.store(std::process::id(), SeqCst);
        shared.volatile.store((Medium::of(statfs(directory)) == Medium::Memory).into(), SeqCst);
        shared.directory.set(store.directory.as_os_str().as_bytes());
        shared.job.set(store.job.as_os_str().as_bytes());
        let ours = [&layout::checkpoints(&store.job), &layout::scratch(&store.job), &kept];
        for (slot, path) in shared.excluded.iter().zip(ours) {
            slot.set(resolve(path)?.as_os_str().as_bytes());
        }
        let core = Arc::new(Core { store, shared, backlog: Mutex::default() });
        let journal = Self { core, kept, ranks };
        journal.continue_newest_segment()?;
        journal.release();
        Ok(journal)
    }

    /// From now on, changes to files by the processes of `rank` wait.
    pub fn hold(&self, rank: Rank) {
        self.core.shared.hold(rank);
    }

    /// Ends all holds.
    pub fn release(&self) {
        self.core.shared.release(self.ranks);
    }

    /// Makes the present state of the files that of `epoch`, and ends all holds even if it fails.
    pub fn cut(&self, epoch: Epoch) -> Result<Unsynced> {
        let Core { store, shared, .. } = &*self.core;
        let cut = self.lock().and_then(|_lock| {
            let previous = shared.epoch.load(SeqCst);
            if epoch <= previous {
                return Err(Error::Reused { path: store.directory.clone(), epoch });
            }
            if let Some(start) = shared.intent.abandoned(&mut PathBuffer::new_zeroed())
                && start < shared.length.load(SeqCst)
            {
                let path = store.path(Member::Segment(previous));
                File::options().write(true).open(&path).and_then(|f| f.set_len(start)).at(&path)?;
                shared.length.store(start, SeqCst);
                shared.durable.fetch_min(start, SeqCst);
            }
            store.start_segment(epoch, previous)?;
            self.write_to(epoch, PREAMBLE_BYTES)
        });
        self.release();
        cut.map(|()| Unsynced::new(Arc::clone(&self.core), epoch))
    }

    /// Returns every file to its state at the cut of `epoch`, and forgets later cuts.
    ///
    /// If it is interrupted or fails, it can be called again. A journal that is damaged or
    /// incomplete is refused before any file is touched.
    pub fn roll_back(&self, epoch: Epoch) -> Result<Vec<Kept>> {
        let Core { store, shared, backlog } = &*self.core;
        let _lock = self.lock()?;
        self.release();
        if !shared.is_complete_since(epoch) {
            let path = store.job.join(OsString::from_vec(shared.failed_path.bytes().collect()));
            let cause = io::Error::from_raw_os_error(shared.failure.load(SeqCst));
            return Err(Error::Incomplete { path, epoch, cause });
        }
        let plan = undo::Plan::read(store, epoch)?;
        Backlog::lock(backlog).rewind(epoch);
        let kept = plan.carry_out(store, &shared.table, &self.kept);
        let continued = self.continue_newest_segment();
        kept.and_then(|kept| continued.map(|()| kept))
    }

    /// Drops what is only needed to return to epochs before `before`.
    pub fn forget(&self, before: Epoch) -> Result<()> {
        let Core { store, shared, .. } = &*self.core;
        let before = before.min(shared.epoch.load(SeqCst));
        let mut old = store.members()?.into_iter().filter(|member| member.epoch() < before);
        old.try_for_each(|member| store.remove(member))
    }

    /// The disk space that the journal takes.
    pub fn bytes(&self) -> u64 {
        let entries = fs::read_dir(&self.core.store.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    fn lock(&self) -> Result<Guard<'_>> {
        let lock = self.core.shared.lock.acquire(system::now_s() + LOCK_TIMEOUT_S);
        lock.ok_or_else(|| Error::Busy { path: self.core.store.directory.clone() })
    }

    fn continue_newest_segment(&self) -> Result<()> {
        let store = &self.core.store;
        let epochs = store.epochs()?;
        let mut newest_first = epochs.iter().rev().copied();
        let newest = newest_first.next();
        let segment = newest.map(|epoch| store.read(epoch)).transpose()?;
        let epoch = newest.unwrap_or(0);
        match segment.filter(|segment| segment.previous.is_some()) {
            Some(segment) => self.write_to(epoch, segment.length()),
            None => {
                store.start_segment(epoch, newest_first.next().unwrap_or(0))?;
                self.write_to(epoch, PREAMBLE_BYTES)
            }
        }
    }

    /// Sends further records to a segment, and has every file saved anew.
    fn write_to(&self, epoch: Epoch, length: u64) -> Result<()> {
        let Core { store, shared, .. } = &*self.core;
        // A counter could repeat: a crash may lose its page and keep the table's.
        let mut generation = 0_u64;
        getrandom(generation.as_mut_bytes(), GetRandomFlags::empty())
            .at(&store.path(Member::Segment(epoch)))?;
        shared.intent.clear();
        shared.epoch.store(epoch, SeqCst);
        shared.length.store(length, SeqCst);
        shared.durable.store(0, SeqCst);
        shared.listed.store(0, SeqCst);
        shared.generation.store(generation.max(1), SeqCst);
        Ok(())
    }
}

/// An absolute path free of symbolic links, whose end need not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).at(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(_), Some(parent), Some(name)) => Ok(resolve(parent)?.join(name)),
        (resolved, ..) => resolved.at(&path),
    }
}

fn map_state(path: &Path) -> Result<SharedPages<Shared>> {
    let bytes = size_of::<Shared>() as u64;
    let mut options = File::options();
    let mut file = options.read(true).write(true).create(true).mode(0o600).open(path).at(path)?;
    let (mut magic, mut found) = (0_u64, 0_u32);
    let is_ours = file.read_exact(magic.as_mut_bytes()).is_ok()
        && file.read_exact(found.as_mut_bytes()).is_ok()
        && magic == STATE_MAGIC;
    if is_ours && found != VERSION {
        return Err(Error::Version { path: path.into(), found });
    }
    if !is_ours || file.metadata().at(path)?.len() != bytes {
        file.set_len(0).at(path)?;
    }
    // Touching a hole on a full disk would kill the job with `SIGBUS`.
    match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP) if file.metadata().at(path)?.len() == bytes => {}
        Err(Errno::OPNOTSUPP) => fs::write(path, vec![0; size_of::<Shared>()]).at(path)?,
        allocated => allocated.at(path)?,
    }
    let shared = SharedPages::<Shared>::map(file.as_fd()).at(path)?;
    shared.version.store(VERSION, SeqCst);
    shared.magic.store(STATE_MAGIC, SeqCst);
    Ok(shared)
}
