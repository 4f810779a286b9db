//! What a node's processes know together about the files that they change: how much of each is
//! saved already, and how they left it.
//!
//! It is a cache. Losing an entry costs a second record, or a copy kept needlessly.

mod entry;

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use belay_control::Epoch;
pub use entry::Entry;
use zerocopy::FromBytes;

use crate::facts::{Facts, Medium};
use crate::locality::Scope;
use crate::sighting::{LOCAL, REMOTE, Sighting};
use crate::system;

const SETS: usize = 1024;
const WAYS: usize = 16;

/// A file's old bytes are saved in at most this many pieces.
const PIECES: usize = 1024;
const MIN_PIECE_BYTES: u64 = 256 << 10;

#[derive(FromBytes)]
#[repr(C)]
pub struct Table {
    /// Apart from the entries, so that a search reads two cache lines.
    keys: [[AtomicU64; WAYS]; SETS],
    entries: [[Knowledge; WAYS]; SETS],
}

#[derive(FromBytes)]
#[repr(C)]
struct Knowledge {
    /// Zero in an entry from another agent, until it is used here.
    device: AtomicU64,
    activity: AtomicU64,
    size: AtomicU64,
    modified_ns: AtomicI64,
    begun_s: AtomicI64,
    flags: AtomicU32,
    foreign_until: AtomicU32,
    seen_until: AtomicU32,
    /// The rank that has changed the file plus one, zero for none, or `SEVERAL`.
    writer: AtomicU32,
    appended: AtomicU64,

    /// The generation for which the rest holds.
    generation: AtomicU64,
    /// The size to return to, or `NEW`.
    old_size: AtomicU64,
    saved: [AtomicU64; PIECES / 64],
}

/// When a change is made, in the terms of a [`Sighting`].
#[derive(Clone, Copy)]
pub struct Moment {
    until: Epoch,
    is_alone: bool,
}

impl Moment {
    pub fn during(epoch: Epoch, is_alone: bool) -> Self {
        Self { until: epoch.saturating_add(1), is_alone }
    }

    /// A rollback leaves a file as it was just before the cut.
    pub fn before(epoch: Epoch) -> Self {
        Self { until: epoch, is_alone: false }
    }
}

impl Table {
    fn set(&self, identity: u64) -> impl Iterator<Item = Entry<'_>> + Clone {
        self.ways(usize::try_from(identity % SETS as u64).unwrap_or_default())
    }

    fn ways(&self, set: usize) -> impl Iterator<Item = Entry<'_>> + Clone {
        let pairs = self.keys[set].iter().zip(&self.entries[set]);
        pairs.map(|(key, known)| Entry { identity: key.load(SeqCst), key, known })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (0..SETS).flat_map(|set| self.ways(set)).filter(|entry| entry.identity != 0)
    }

    pub fn find(&self, facts: &Facts) -> Option<Entry<'_>> {
        let is_there = |entry: &Entry<'_>| {
            let device = &entry.known.device;
            device.load(SeqCst) == facts.device
                || device.compare_exchange(0, facts.device, SeqCst, SeqCst).is_ok()
        };
        self.set(facts.identity).find(|entry| entry.identity == facts.identity && is_there(entry))
    }

    /// Starts afresh on a file, taking it as it is. Needs the lock. `evict` is told of an entry
    /// that has to make room.
    pub fn adopt(
        &self,
        facts: &Facts,
        (medium, scope): (Medium, Scope),
        moment: Moment,
        evict: impl FnOnce(Sighting),
    ) -> Entry<'_> {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let sighting = Sighting {
            identity: facts.identity,
            size: facts.size,
            modified_ns: facts.modified_ns,
            begun_s: system::now_s(),
            flags: flag(medium == Medium::Remote, REMOTE) | flag(scope == Scope::Local, LOCAL),
            foreign_until: 0,
            seen_until: moment.until.into(),
            appended: 0,
        };
        let way = self.find(facts).unwrap_or_else(|| self.make_way(&sighting, evict));
        way.fill(&sighting, facts.device)
    }

    /// Takes in what other agents knew. No process may be changing files.
    pub fn inherit(&self, sighting: &Sighting) {
        let known = self.set(sighting.identity).find(|way| way.identity == sighting.identity);
        known.unwrap_or_else(|| self.make_way(sighting, drop)).fill(sighting, 0);
    }

    fn make_way(&self, new: &Sighting, evict: impl FnOnce(Sighting)) -> Entry<'_> {
        let set = self.set(new.identity);
        set.clone().find(|way| way.identity == 0).unwrap_or_else(|| {
            // The record of an eviction helps only among the records of the same scope.
            let worth = |way: &Entry<'_>| {
                let old = way.sighting();
                (way.is_active(), old.scope() != new.scope(), old.begun_s)
            };
            let oldest = set.min_by_key(worth).expect("a set has ways");
            evict(oldest.sighting());
            oldest
        })
    }
}

/// A part of a file that is saved at once.
pub struct Piece {
    pub bytes: Range<u64>,
    word: usize,
    bit: u64,
}

/// The pieces of a file of `old_size` that `range` touches.
pub fn pieces(old_size: u64, range: Range<u64>) -> impl Iterator<Item = Piece> + Clone {
    let piece_bytes = old_size.div_ceil(PIECES as u64).next_power_of_two().max(MIN_PIECE_BYTES);
    let end = range.end.min(old_size);
    let numbers =
        if range.start < end { range.start / piece_bytes..end.div_ceil(piece_bytes) } else { 0..0 };
    numbers.map(move |number| Piece {
        bytes: number * piece_bytes..old_size.min((number + 1) * piece_bytes),
        word: usize::try_from(number / 64).unwrap_or_default(),
        bit: 1 << (number % 64),
    })
}
