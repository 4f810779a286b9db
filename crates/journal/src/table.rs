//! What a node's processes know together about the files that they change: how much of each is
//! saved already, and how they left it.
//!
//! It is a cache. Losing an entry costs a second record, or a copy kept needlessly.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use belay_control::{Epoch, Rank};
use zerocopy::FromBytes;

use crate::facts::{Facts, Medium};
use crate::locality::Scope;
use crate::sighting::{INTERRUPTED, LEFT_OVER, LOCAL, MAPPED, REMOTE, Sighting, UNCOUNTED, UNSURE};
use crate::system;

const SETS: usize = 1024;
const WAYS: usize = 16;

/// A file's old bytes are saved in at most this many pieces.
const PIECES: usize = 1024;
const MIN_PIECE_BYTES: u64 = 256 << 10;

/// `activity` counts the changes under way in its low half, and all starts and ends in its high.
const TICK: u64 = 1 << 32;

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
    /// The rank that has changed the file plus one, zero for none, or [`SEVERAL`].
    writer: AtomicU32,
    appended: AtomicU64,

    /// The generation for which the rest holds.
    generation: AtomicU64,
    /// The size to return to, or [`NEW`].
    old_size: AtomicU64,
    saved: [AtomicU64; PIECES / 64],
}

/// The file did not exist at the cut.
const NEW: u64 = u64::MAX;
const SEVERAL: u32 = u32::MAX;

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

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    identity: u64,
    key: &'a AtomicU64,
    known: &'a Knowledge,
}

/// What has been saved.
impl Entry<'_> {
    /// The size that the file returns to, if it has a record in this generation. New files have 0.
    pub fn old_size(self, generation: u64) -> Option<u64> {
        let current = self.known.generation.load(SeqCst) == generation;
        current
            .then(|| self.known.old_size.load(SeqCst))
            .map(|size| if size == NEW { 0 } else { size })
    }

    pub fn is_new(self, generation: u64) -> bool {
        self.old_size(generation).is_some() && self.known.old_size.load(SeqCst) == NEW
    }

    pub fn set_new(self, generation: u64) {
        self.set_old_size(generation, NEW);
    }

    pub fn set_old_size(self, generation: u64, size: u64) {
        self.known.generation.store(0, SeqCst);
        self.known.saved.iter().for_each(|word| word.store(0, SeqCst));
        self.known.old_size.store(size, SeqCst);
        self.known.generation.store(generation, SeqCst);
    }

    pub fn is_saved(self, piece: &Piece) -> bool {
        self.known.saved[piece.word].load(SeqCst) & piece.bit != 0
    }

    pub fn set_saved(self, piece: &Piece) {
        self.known.saved[piece.word].fetch_or(piece.bit, SeqCst);
    }

    /// False if the entry has gone to another file, so that what was read from it is void.
    pub fn is_valid(self) -> bool {
        self.key.load(SeqCst) == self.identity
    }

    pub fn remove(self) {
        self.key.store(0, SeqCst);
    }
}

/// How the job left the file.
impl Entry<'_> {
    pub fn sighting(self) -> Sighting {
        let known = self.known;
        Sighting {
            identity: self.identity,
            size: known.size.load(SeqCst),
            modified_ns: known.modified_ns.load(SeqCst),
            begun_s: known.begun_s.load(SeqCst),
            flags: known.flags.load(SeqCst) | if self.is_active() { INTERRUPTED } else { 0 },
            foreign_until: known.foreign_until.load(SeqCst),
            seen_until: known.seen_until.load(SeqCst).into(),
            appended: known.appended.load(SeqCst),
        }
    }

    fn fill(self, sighting: &Sighting, device: u64) -> Self {
        let Self { key, known, .. } = self;
        key.store(0, SeqCst);
        known.device.store(device, SeqCst);
        known.generation.store(0, SeqCst);
        known.activity.store(0, SeqCst);
        known.writer.store(0, SeqCst);
        known.appended.store(0, SeqCst);
        known.size.store(sighting.size, SeqCst);
        known.modified_ns.store(sighting.modified_ns, SeqCst);
        known.begun_s.store(sighting.begun_s, SeqCst);
        known.flags.store(sighting.flags, SeqCst);
        known.foreign_until.store(sighting.foreign_until, SeqCst);
        known.seen_until.store(sighting.seen_until.try_into().unwrap_or(Epoch::MAX), SeqCst);
        key.store(sighting.identity, SeqCst);
        Self { identity: sighting.identity, key, known }
    }

    fn is_active(self) -> bool {
        !self.known.activity.load(SeqCst).is_multiple_of(TICK)
    }

    fn remember(self, facts: &Facts) {
        self.known.size.store(facts.size, SeqCst);
        self.known.modified_ns.store(facts.modified_ns, SeqCst);
        if self.known.flags.load(SeqCst) & UNSURE != 0 {
            self.known.flags.fetch_and(!(UNSURE | INTERRUPTED), SeqCst);
        }
    }

    /// Takes the file as it is, for a rollback that has dealt with its past since `epoch`.
    pub fn settle(self, facts: &Facts, epoch: Epoch, foreign_until: Epoch) {
        self.remember(facts);
        self.known.foreign_until.store(foreign_until.min(epoch), SeqCst);
        self.known.seen_until.store(epoch, SeqCst);
        self.known.writer.store(0, SeqCst);
        self.known.activity.store(0, SeqCst);
    }

    /// Counts bytes that are about to be appended. `None` ends the count.
    pub fn count(self, bytes: impl FnOnce() -> Option<u64>) {
        if self.known.flags.load(SeqCst) & UNCOUNTED == 0 {
            match bytes() {
                Some(bytes) => _ = self.known.appended.fetch_add(bytes, SeqCst),
                None => _ = self.known.flags.fetch_or(UNCOUNTED, SeqCst),
            }
        }
    }

    pub fn add_writer(self, rank: Rank) {
        let writer = &self.known.writer;
        if writer.compare_exchange(0, rank + 1, SeqCst, SeqCst).is_err_and(|it| it != rank + 1) {
            writer.store(SEVERAL, SeqCst);
        }
    }

    pub fn has_several_writers(self) -> bool {
        self.known.writer.load(SeqCst) == SEVERAL
    }

    pub fn set_mapped(self) {
        self.known.flags.fetch_or(MAPPED, SeqCst);
    }

    /// Marks a directory that a rollback would have removed, had it been empty.
    pub fn set_left_over(self) {
        self.known.flags.fetch_or(LEFT_OVER, SeqCst);
    }

    pub fn is_left_over(self) -> bool {
        self.known.flags.load(SeqCst) & LEFT_OVER != 0
    }

    /// Runs one of the job's changes, noting a foreign one before it and the file's state after.
    ///
    /// Changes may overlap, and nobody waits: the first to start compares, the last to end looks.
    pub fn watch<T>(
        self,
        moment: Moment,
        before: &Facts,
        look: impl Fn() -> Option<Facts>,
        change: impl FnOnce() -> T,
    ) -> T {
        let Knowledge { activity, seen_until, .. } = self.known;
        let look = || look().filter(|facts| facts.identity == self.identity && self.is_valid());
        let earlier = activity.fetch_add(TICK + 1, SeqCst);
        let is_foreign = |facts: &Facts| {
            let left = self.sighting();
            left.flags & UNSURE == 0
                && !Sighting { flags: left.flags & !INTERRUPTED, ..left }.explains(facts)
        };
        // `before` may predate a change that has ended since, so a difference needs a second look.
        if earlier.is_multiple_of(TICK)
            && is_foreign(before)
            && look().is_some_and(|facts| is_foreign(&facts))
            && activity.load(SeqCst) == earlier.wrapping_add(TICK + 1)
        {
            // Another node may have made the change, at any time since this one last looked.
            let until = if moment.is_alone { moment.until } else { seen_until.load(SeqCst) };
            self.known.foreign_until.store(until, SeqCst);
        }
        if seen_until.load(SeqCst) != moment.until {
            seen_until.store(moment.until, SeqCst);
        }
        self.known.begun_s.store(system::now_s(), SeqCst);

        let result = change();

        loop {
            let seen = activity.load(SeqCst);
            match seen % TICK {
                // The entry was reset under us.
                0 => return result,
                1 => look().iter().for_each(|facts| self.remember(facts)),
                _ => {}
            }
            if activity.compare_exchange(seen, seen.wrapping_add(TICK - 1), SeqCst, SeqCst).is_ok()
            {
                return result;
            }
        }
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
