//! What the table knows about one file.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::{Epoch, Rank};

use super::{Knowledge, Moment, Piece};
use crate::facts::Facts;
use crate::sighting::{INTERRUPTED, LEFT_OVER, MAPPED, Sighting, UNCOUNTED, UNSURE};
use crate::system;

/// `activity` counts the changes under way in its low half, and all starts and ends in its high.
const TICK: u64 = 1 << 32;

/// The file did not exist at the cut.
const NEW: u64 = u64::MAX;
const SEVERAL: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub(super) identity: u64,
    pub(super) key: &'a AtomicU64,
    pub(super) known: &'a Knowledge,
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

    pub(super) fn fill(self, sighting: &Sighting, device: u64) -> Self {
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

    pub(super) fn is_active(self) -> bool {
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
