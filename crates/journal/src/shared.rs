//! An agent's state file, which it and its processes map. Other nodes read it only in a rollback.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use belay_control::{Epoch, Rank};
use rustix::io::{Errno, Result};
use rustix::thread::futex;
use zerocopy::FromBytes;

use crate::facts::Target;
use crate::locality::{Locality, Scope};
use crate::lock::{self, Lock};
use crate::path::{PATH_BYTES, PathBuffer};
use crate::system::{self, LeaseClock};
use crate::table::{Moment, Table};
use crate::turn::Turn;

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
    /// A [`Stage`].
    stage: AtomicU32,
    /// A hash of the node's name.
    pub host: AtomicU64,
    /// A hash of that and its boot.
    pub machine: AtomicU64,
    pub author: AtomicU32,
    /// The epoch of the last rollback, at which the counts of appended bytes began anew.
    pub counts_since: AtomicU32,

    /// Guards `turn`, `streams`, the fields between, and every change to the table's keys.
    pub lock: Lock,
    pub turn: Turn,
    /// Counts cuts and rollbacks: what was saved under another does not count.
    pub generation: AtomicU64,
    pub epoch: AtomicU32,
    /// Nonzero if the journal lies in memory.
    pub volatile: AtomicU32,
    pub streams: [Stream; 2],

    lease_ns: AtomicU64,
    pub agent: AtomicU32,
    /// Nonzero while every process is held.
    pub paused: AtomicU32,
    releases: AtomicU32,
    pub intent: Intent,
    pub failed_path: SharedPath,
    /// The copy that a rollback is making, for its successor to remove.
    pub draft: SharedPath,
    pub job: SharedPath,
    /// Belay's own directories, besides the journal's.
    pub excluded: [SharedPath; 3],
    /// How the paths of its images on a local disk begin; empty if it has none.
    pub local_images: SharedPath,
    pub locality: Locality,
    holds: [AtomicU32; MAX_RANKS as usize / 32],
    pub table: Table,
}

/// Where the records of one [`Scope`] go.
#[derive(FromBytes)]
#[repr(C)]
pub struct Stream {
    /// Where the current segment's next record goes.
    pub length: AtomicU64,
    pub durable: AtomicU64,
    /// Nonzero once the directory has been synced with all its present members.
    pub listed: AtomicU32,
    pub directory: SharedPath,
}

/// What an agent was doing, for whoever finds its state.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Running,
    RollingBack,
    /// It has ended, and so have its processes.
    Closed,
}

impl Shared {
    pub fn stream(&self, scope: Scope) -> &Stream {
        &self.streams[scope as usize]
    }

    pub fn moment(&self) -> Moment {
        Moment::during(self.epoch.load(SeqCst), !self.turn.is_needed())
    }

    pub fn is_at(&self, stage: Stage) -> bool {
        self.stage.load(SeqCst) == stage as u32
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.store(stage as u32, SeqCst);
    }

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
        self.paused.store(0, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        self.releases.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.releases, futex::Flags::empty(), i32::MAX.cast_unsigned());
    }

    /// A wait that the next release or lease ends early.
    pub fn hold_for(&self, timeout_ms: u16) -> Hold {
        let (address, releases) = (self.releases.as_ptr().addr(), self.releases.load(SeqCst));
        Hold { address, releases, timeout_ms }
    }

    pub fn hold_on(&self, rank: Rank, clock: LeaseClock) -> Option<Hold> {
        let hold = self.hold_for(HOLD_PATIENCE_MS);
        let is_held = self.paused.load(SeqCst) != 0
            || self.hold_bit(rank).is_some_and(|(word, bit)| word.load(SeqCst) & bit != 0);
        let must_wait = is_held && lock::is_alive(self.agent.load(SeqCst));
        (must_wait || !self.has_lease(clock)).then_some(hold)
    }

    pub fn set_lease(&self, until_ns: u64) {
        self.lease_ns.store(until_ns, SeqCst);
        self.wake();
    }

    pub fn has_lease(&self, clock: LeaseClock) -> bool {
        clock.is_before(self.lease_ns.load(SeqCst))
    }

    /// For work that has begun and cannot be put off in another way.
    pub fn await_lease(&self, clock: LeaseClock) {
        loop {
            let hold = self.hold_for(HOLD_PATIENCE_MS);
            if self.has_lease(clock) {
                return;
            }
            hold.wait();
        }
    }

    /// Whether every change since the cut of `epoch` has been recorded.
    pub fn is_complete_since(&self, epoch: Epoch) -> bool {
        epoch >= self.first_complete.load(SeqCst)
    }

    /// Notes, with the lock held and without using disk space, that a change goes unrecorded.
    pub fn mark_incomplete(&self, path: &[u8], cause: Errno) {
        self.set_failure(self.epoch.load(SeqCst).saturating_add(1), path, cause.raw_os_error());
    }

    /// Takes over the gap in the journal that `other` knows of, if it is the later one.
    pub fn inherit_failure(&self, other: &Self) {
        let first_complete = other.first_complete.load(SeqCst);
        if first_complete > self.first_complete.load(SeqCst) {
            let path: Vec<u8> = other.failed_path.bytes().collect();
            self.set_failure(first_complete, &path, other.failure.load(SeqCst));
        }
    }

    fn set_failure(&self, first_complete: Epoch, path: &[u8], cause: i32) {
        self.failed_path.set(path);
        self.failure.store(cause, SeqCst);
        self.first_complete.store(first_complete, SeqCst);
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
    is_local: AtomicU32,
    path: SharedPath,
}

impl Intent {
    /// `path` is about to lose the file `identity`, or to gain one if that is zero.
    pub fn declare(&self, scope: Scope, start: u64, path: &[u8], identity: u64) {
        self.is_local.store((scope == Scope::Local).into(), SeqCst);
        self.path.set(path);
        self.identity.store(identity, SeqCst);
        self.start.store(start, SeqCst);
    }

    pub fn clear(&self) {
        self.start.store(0, SeqCst);
    }

    /// Where the records start of a change that was declared and never made.
    pub fn abandoned(&self, buffer: &mut PathBuffer) -> Option<(Scope, u64)> {
        let start = Some(self.start.load(SeqCst)).filter(|&start| start != 0)?;
        self.path.copy_to(buffer).ok()?;
        let now = Target::name(buffer.c_str()).facts().map_or(0, |facts| facts.identity);
        let scope = if self.is_local.load(SeqCst) == 0 { Scope::Common } else { Scope::Local };
        (now == self.identity.load(SeqCst)).then_some((scope, start))
    }
}

/// A process may change no file just now: it waits for the cut, its lease or its turn.
#[must_use]
pub struct Hold {
    address: usize,
    releases: u32,
    timeout_ms: u16,
}

impl Hold {
    /// Sleeps until it is worth trying again. The process may be imaged and restored meanwhile:
    /// this does not touch the journal's memory.
    pub fn wait(self) {
        system::wait_on(self.address, self.releases, self.timeout_ms);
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

    /// The rest of `path` if it is this directory or lies under it. An empty path holds nothing.
    pub fn strip_from<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        crate::path::within(path, self.start_of(path)?)
    }

    /// The start of `path`, if that is these bytes.
    pub fn start_of<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let start = path.get(..self.bytes().count()).filter(|start| !start.is_empty())?;
        self.bytes().eq(start.iter().copied()).then_some(start)
    }
}
