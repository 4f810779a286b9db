//! The turn to write the common segment, which one node has at a time.
//!
//! It is a symbolic link to the holder's name. Making one is exclusive on every shared file system,
//! also on those without locks. Nobody ever takes the turn from a node that has fallen silent: the
//! rollback that follows gives the link another name.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{CWD, symlink, unlink};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use crate::locality::Scope;
use crate::path::{self, PathBuffer};
use crate::shared::Shared;

pub const TURN_EXTENSION: &str = "turn";
/// Waits grow to this, so that many nodes do not flood the file server.
const MAX_PATIENCE_MS: u32 = 32;

const IDLE: u32 = 0;
/// The link may be ours, and the segment is as another node left it.
const REACHING: u32 = 1;
const HELD: u32 = 2;

/// Changed only with the lock held.
#[derive(FromBytes)]
#[repr(C)]
pub struct Turn {
    /// The link's name; zero if the job has one node.
    name: AtomicU64,
    state: AtomicU32,
    misses: AtomicU32,
}

impl Turn {
    pub fn restart(&self, name: u64) {
        self.name.store(name, SeqCst);
        self.state.store(IDLE, SeqCst);
    }

    pub fn is_needed(&self) -> bool {
        self.name.load(SeqCst) != 0
    }

    pub fn is_idle(&self) -> bool {
        self.state.load(SeqCst) == IDLE
    }

    pub fn is_held(&self) -> bool {
        self.state.load(SeqCst) == HELD
    }

    /// If another node has it, returns how many milliseconds to wait.
    pub fn take(&self, shared: &Shared, link: &mut PathBuffer) -> Result<Option<u16>> {
        self.locate(shared, link)?;
        self.state.store(REACHING, SeqCst);
        match symlink(holder(shared).c_str(), link.c_str()) {
            // NFS may repeat a request whose answer was lost.
            Err(Errno::EXIST) if !is_ours(shared, link) => {
                self.state.store(IDLE, SeqCst);
                let misses = self.misses.fetch_add(1, SeqCst);
                Ok((1 + misses / 2).min(MAX_PATIENCE_MS).try_into().ok())
            }
            Ok(()) | Err(Errno::EXIST) => {
                self.misses.store(0, SeqCst);
                Ok(None)
            }
            Err(cause) => Err(cause),
        }
    }

    /// From here on, the length of the segment is what this node says.
    pub fn begin(&self) {
        self.state.store(HELD, SeqCst);
    }

    /// If that fails, the lock's next holder tries again.
    pub fn give_back(&self, shared: &Shared, link: &mut PathBuffer) {
        if self.is_idle() || self.locate(shared, link).is_err() {
            return;
        }
        let is_ours = self.state.swap(REACHING, SeqCst) == HELD || is_ours(shared, link);
        if !is_ours || matches!(unlink(link.c_str()), Ok(()) | Err(Errno::NOENT)) {
            self.state.store(IDLE, SeqCst);
        }
    }

    fn locate(&self, shared: &Shared, link: &mut PathBuffer) -> Result<()> {
        shared.stream(Scope::Common).directory.copy_to(link)?;
        link.extend_with(format_args!("/{:x}.{TURN_EXTENSION}", self.name.load(SeqCst)))
    }
}

fn holder(shared: &Shared) -> PathBuffer<48> {
    path::short(format_args!("{:08x}", shared.author.load(SeqCst)))
}

fn is_ours(shared: &Shared, link: &PathBuffer) -> bool {
    let mut found = path::short(format_args!(""));
    found.read_link(CWD, link.c_str()).is_ok() && found.bytes() == holder(shared).bytes()
}
