//! The agent's private directory under `--local-dir`.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use belay_control::Problem;
use belay_control::node::Job;
use belay_image::{Image, Unpacker};
use rustix::fs::{FlockOperation, flock, statfs};

use super::draft::Draft;
use super::name::Name;
use crate::mailbox::Mailbox;
use crate::{lock, memory, system};

/// Locked while the directory's agent lives.
pub const LOCK: &str = "lock";
/// A link to the job directory.
pub const JOB: &str = "job";

pub struct Shelf {
    pub job: Arc<Job>,
    pub host: String,
    pub root: PathBuf,
    /// The first epoch for which the disk is tried again, after it has failed.
    pub avoid_until: AtomicU32,
    mailbox: Mailbox,
    state: Mutex<State>,
    /// What the images that are being written will take.
    promised: Arc<AtomicU64>,
}

enum State {
    Unmade,
    Made { directory: PathBuf, _lock: File },
    Closed,
}

/// Space for one image.
pub struct Room {
    pub draft: Draft,
    bytes: u64,
    promised: Arc<AtomicU64>,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.promised.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Shelf {
    pub fn new(job: Arc<Job>, host: String, root: PathBuf, mailbox: Mailbox) -> Self {
        Self {
            job,
            host,
            root,
            avoid_until: 0.into(),
            mailbox,
            state: Mutex::new(State::Unmade),
            promised: Arc::default(),
        }
    }

    /// How the names of the job's directories begin, and then those of this host among them.
    pub fn prefixes(&self) -> [String; 2] {
        let of_job = belay_control::layout::local_prefix(self.job.token);
        let of_host = format!("{of_job}{}+", self.host.replace('/', "_"));
        [of_job, of_host]
    }

    pub fn directory(&self) -> Option<PathBuf> {
        match &*lock(&self.state) {
            State::Made { directory, .. } => Some(directory.clone()),
            State::Unmade | State::Closed => None,
        }
    }

    /// Makes the directory, for the first time or because it has been wiped.
    pub fn make(&self) -> io::Result<PathBuf> {
        let mut state = lock(&self.state);
        match &*state {
            State::Made { directory, .. } if directory.join(LOCK).exists() => {
                return Ok(directory.clone());
            }
            State::Made { directory, .. } => {
                let _ = fs::remove_dir_all(directory);
                let (root, host) = (self.root.display(), &self.host);
                self.warn(
                    Problem::new(format!("something has removed the images in {root} on {host}"))
                        .hint("keep cleaners away from `--local-dir` while the job runs"),
                );
            }
            State::Closed => return Err(io::Error::other("its agent is ending")),
            State::Unmade => {}
        }
        *state = State::Unmade;
        // Others can write to the root, so the name must not be one that they could take first.
        let directory = self.root.join(format!("{}{:016x}", self.prefixes()[1], system::random()));
        fs::create_dir_all(&self.root)?;
        DirBuilder::new().mode(0o700).create(&directory)?;
        let held =
            self.furnish(&directory).inspect_err(|_| drop(fs::remove_dir_all(&directory)))?;
        *state = State::Made { directory: directory.clone(), _lock: held };
        Ok(directory)
    }

    fn furnish(&self, directory: &Path) -> io::Result<File> {
        let held = File::create_new(directory.join(LOCK))?;
        // Where there are no locks, no other agent gets this one either.
        let _ = flock(&held, FlockOperation::LockExclusive);
        symlink(&self.job.directory, directory.join(JOB))?;
        Ok(held)
    }

    /// Takes no more images, and gives up the lock.
    pub fn close(&self) {
        *lock(&self.state) = State::Closed;
    }

    pub fn names(&self) -> Vec<Name> {
        self.directory().map_or(Vec::new(), |directory| Name::all_in(&directory))
    }

    pub fn open(&self, name: Name) -> Result<Image, belay_image::Error> {
        let directory = self.directory().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        Image::open(&name.path_in(&directory), name.label(self.job.token))
    }

    pub fn remove(&self, name: Name) {
        // What stays is tried again with the next epoch.
        let _ = self.directory().map(|directory| fs::remove_file(name.path_in(&directory)));
    }

    pub fn make_room(&self, name: Name, bytes: u64) -> io::Result<Room> {
        if name.epoch < self.avoid_until.load(Ordering::Relaxed) {
            return Err(io::Error::other("a write to it has failed"));
        }
        let directory = self.make()?;
        let disk = statfs(&directory)?;
        let wanted = self.promised.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let draft = Draft::new(name.path_in(&directory));
        let room = Room { draft, bytes, promised: self.promised.clone() };
        // A file system with no size of its own reports none.
        if disk.f_blocks > 0 && wanted > disk.f_bavail.saturating_mul(disk.f_bsize.unsigned_abs()) {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "it is full"));
        }
        // Like staging, images in memory must never be what makes the job run out of it.
        if disk.f_type == libc::TMPFS_MAGIC && wanted > memory::available_bytes() / 2 {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "memory is short"));
        }
        Ok(room)
    }

    /// Takes in a packed image.
    pub fn receive(&self, name: Name, source: &mut impl io::Read) -> io::Result<()> {
        let unpacker = Unpacker::new(source, name.label(self.job.token))?;
        let room = self.make_room(name, unpacker.bytes())?;
        unpacker.unpack(source, &mut room.draft.writer())?;
        room.draft.publish()
    }

    pub fn warn(&self, problem: Problem) {
        self.mailbox.post(|node| node.warn_once(problem));
    }

    pub fn warn_of_detour(&self, host: &str, error: &io::Error) {
        let cause = format!(
            "{} on {host} cannot take an image ({error}), so it goes straight to the job directory",
            self.root.display()
        );
        self.warn(Problem::new(cause).hint(
            "`--local-dir` must be writable on every node, with room for six times the node's images",
        ));
    }
}
