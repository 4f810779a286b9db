//! The file `state`, which the agent and every attached process map.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use belay_control::{Epoch, Rank};
use rustix::io::{Errno, Result};
use rustix::thread::futex;
use zerocopy::FromBytes;

use crate::facts::Target;
use crate::lock::{self, Lock};
use crate::path::{PATH_BYTES, PathBuffer};
use crate::system;
use crate::table::Table;

pub const STATE_FILE: &str = "state";
pub const STATE_MAGIC: u64 = u64::from_le_bytes(*b"BELAYSTA");
pub const MAX_RANKS: u32 = 1 << 20;
/// How long a held process sleeps before it looks whether its agent is alive.
const HOLD_PATIENCE_MS: u16 = 200;

#[derive(FromBytes)]
#[repr(C)]
pub struct Shared {
    pub magic: AtomicU64,
    pub version: AtomicU32,
    /// Files cannot return to an earlier epoch than this, because a change went unrecorded.
    pub first_complete: AtomicU32,
    pub failure: AtomicI32,

    /// Guards the segment, the fields up to `listed`, and every change to the table's keys.
    pub lock: Lock,
    /// Drawn anew at each cut and rollback: what was saved under another does not count.
    pub generation: AtomicU64,
    /// Where the current segment's next record goes.
    pub length: AtomicU64,
    pub durable: AtomicU64,
    pub epoch: AtomicU32,
    /// Nonzero once the directory has been synced with all its present members.
    pub listed: AtomicU32,

    /// Nonzero if the journal lies in memory.
    pub volatile: AtomicU32,
    pub agent: AtomicU32,
    releases: AtomicU32,
    pub intent: Intent,
    pub failed_path: SharedPath,
    pub directory: SharedPath,
    pub job: SharedPath,
    /// Belay's own directories, besides the journal's.
    pub excluded: [SharedPath; 3],
    holds: [AtomicU32; MAX_RANKS as usize / 32],
    pub table: Table,
}

impl Shared {
    fn hold_bit(&self, rank: Rank) -> Option<(&AtomicU32, u32)> {
        Some((self.holds.get(rank as usize / 32)?, 1 << (rank % 32)))
    }

    pub fn hold(&self, rank: Rank) {
        if let Some((word, bit)) = self.hold_bit(rank) {
            word.fetch_or(bit, SeqCst);
        }
    }

    pub fn release(&self, ranks: u32) {
        for word in self.holds.iter().take(ranks.div_ceil(32) as usize) {
            word.store(0, SeqCst);
        }
        self.releases.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.releases, futex::Flags::empty(), i32::MAX.cast_unsigned());
    }

    pub fn hold_on(&self, rank: Rank) -> Option<Hold> {
        let releases = self.releases.load(SeqCst);
        let (word, bit) = self.hold_bit(rank)?;
        let held = word.load(SeqCst) & bit != 0 && lock::is_alive(self.agent.load(SeqCst));
        held.then(|| Hold { address: self.releases.as_ptr().addr(), releases })
    }

    /// Whether every change since the cut of `epoch` has been recorded.
    pub fn is_complete_since(&self, epoch: Epoch) -> bool {
        epoch >= self.first_complete.load(SeqCst)
    }

    /// Notes, with the lock held and without using disk space, that a change goes unrecorded.
    pub fn mark_incomplete(&self, path: &[u8], cause: Errno) {
        self.failed_path.set(path);
        self.failure.store(cause.raw_os_error(), SeqCst);
        self.first_complete.store(self.epoch.load(SeqCst).saturating_add(1), SeqCst);
        system::sync_page(&self.first_complete);
    }
}

/// The change to a name that the lock's holder is making.
///
/// If the holder is killed, the next one can still tell whether the change was made. A rollback
/// could not, after other changes to the same names.
#[derive(FromBytes)]
#[repr(C)]
pub struct Intent {
    /// Where the change's records start, or zero.
    start: AtomicU64,
    identity: AtomicU64,
    path: SharedPath,
}

impl Intent {
    /// `path` is about to lose the file `identity`, or to gain one if that is zero.
    pub fn declare(&self, start: u64, path: &[u8], identity: u64) {
        self.path.set(path);
        self.identity.store(identity, SeqCst);
        self.start.store(start, SeqCst);
    }

    pub fn clear(&self) {
        self.start.store(0, SeqCst);
    }

    /// Where the records start of a change that was declared and never made.
    pub fn abandoned(&self, buffer: &mut PathBuffer) -> Option<u64> {
        let start = Some(self.start.load(SeqCst)).filter(|&start| start != 0)?;
        self.path.copy_to(buffer).ok()?;
        let now = Target::name(buffer.c_str()).facts().map_or(0, |facts| facts.identity);
        (now == self.identity.load(SeqCst)).then_some(start)
    }
}

/// A rank may change no file until all ranks have snapshotted.
#[must_use]
pub struct Hold {
    address: usize,
    releases: u32,
}

impl Hold {
    /// Sleeps until it is worth trying again. The process may be imaged and restored meanwhile:
    /// this does not touch the journal's memory.
    pub fn wait(self) {
        system::wait_on(self.address, self.releases, HOLD_PATIENCE_MS);
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct SharedPath([AtomicU8; PATH_BYTES]);

impl SharedPath {
    pub fn set(&self, path: &[u8]) {
        let terminated = path.iter().take(PATH_BYTES - 1).chain(&[0]);
        self.0.iter().zip(terminated).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
    }

    pub fn bytes(&self) -> impl Iterator<Item = u8> {
        self.0.iter().map(|cell| cell.load(Relaxed)).take_while(|&byte| byte != 0)
    }

    pub fn copy_to(&self, buffer: &mut PathBuffer) -> Result<()> {
        buffer.truncate(0);
        self.bytes().try_for_each(|byte| buffer.extend(&[byte]))
    }

    /// The rest of `path` if it is this directory or lies under it.
    pub fn strip_from<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let prefix = path.get(..self.bytes().count())?;
        self.bytes().eq(prefix.iter().copied()).then(|| crate::path::within(path, prefix))?
    }
}
