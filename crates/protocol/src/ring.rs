//! Rings: lanes in a receiver's segment, each lent to one sender at a time.
//!
//! A sender takes a free ring by itself, so it never waits for a receiver that computes. It gives
//! the ring back only when it has acted on the acknowledgement of every frame, so no image can need
//! what is in there. Loans end with the incarnation.

use crate::epoch::{Epochs, Sequence, Stamp};
use crate::frame::Chunk;
use crate::layout::{LINE_BYTES, Lane};
use crate::{Address, Layout, Machine, Peer, Region};

const FREE: u64 = 0;
/// The receiver has yet to wipe it.
const RETURNED: u64 = 1;
const FIRST_CALLER: u64 = 2;
const MOST_WATCHED_BYTES: usize = 4 * LINE_BYTES;

/// Takes a free ring of `segment` for `caller`, and returns its number.
pub(crate) fn borrow(
    machine: &mut impl Machine,
    layout: &Layout,
    segment: Address,
    caller: usize,
) -> Option<usize> {
    let ring = (0..layout.geometry.rings).find(|ring| {
        let word = Layout::borrower(segment, *ring);
        machine.load(word) == FREE && machine.replace(word, FREE, FIRST_CALLER + caller as u64)
    })?;
    count_change(machine, segment);
    Some(ring)
}

pub(crate) fn give_back(machine: &mut impl Machine, segment: Address, ring: usize) {
    machine.store(Layout::borrower(segment, ring), RETURNED);
    count_change(machine, segment);
}

fn count_change(machine: &mut impl Machine, segment: Address) {
    let word = segment + Layout::LOAN_CHANGES;
    loop {
        let old = machine.load(word);
        if machine.replace(word, old, old + 1) {
            break;
        }
    }
}

/// Who has one of this rank's rings. One that has been given back is made ready for the next.
pub(crate) fn borrower(
    machine: &mut impl Machine,
    layout: &Layout,
    segment: Address,
    ring: usize,
) -> Option<usize> {
    let word = Layout::borrower(segment, ring);
    let state = machine.load(word);
    if state == RETURNED {
        // An old stamp could bear the number that the next pair has reached.
        let lane = layout.ring(segment, ring);
        (0..lane.slots).for_each(|index| machine.store(lane.slot(index), 0));
        machine.store(lane.acknowledgement(), 0);
        machine.store(word, FREE);
    }
    usize::try_from(state.checked_sub(FIRST_CALLER)?).ok()
}

/// The receiver's end of a ring that is lent.
#[derive(Clone, Hash)]
pub(crate) struct Reader {
    pub peer: Peer,
    pub ring: usize,
    lane: Lane,
    /// The lines at which the next chunk will probably start, once there has been one.
    watched: Chunk,
    /// The pair's count at the last review, and whether the ring has been recalled at that count.
    pub reviewed: Option<(Sequence, bool)>,
}

impl Reader {
    pub fn new(peer: Peer, ring: usize, lane: Lane) -> Self {
        Self { peer, ring, lane, watched: Chunk { offset: 0, length: 0 }, reviewed: None }
    }

    #[inline]
    pub fn locate(&mut self, chunk: Chunk) -> Region {
        // Watching slows the writing of a chunk, which only pays if that brings all of it.
        let length = if chunk.length <= MOST_WATCHED_BYTES { chunk.length } else { 0 };
        let offset = chunk.offset + chunk.padded_length();
        self.watched = Chunk { offset, length: length.max(2 * LINE_BYTES) };
        Region { address: self.lane.area() + chunk.offset, length: chunk.length }
    }

    /// The slot of frame `next`, if it has come and the rank may act on it.
    #[inline]
    pub fn peek(
        &self,
        machine: &impl Machine,
        epochs: &mut Epochs,
        next: Sequence,
    ) -> Option<Address> {
        let slot = self.lane.slot(next.index(self.lane.slots));
        // Otherwise a short message costs two cache misses, one after the other.
        for line in 0..self.watched.length.div_ceil(LINE_BYTES) {
            machine.prefetch(self.lane.area() + self.watched.offset + line * LINE_BYTES);
        }
        let stamp = Stamp::decode(machine.load(slot))?;
        (stamp.sequence == next && epochs.admit_frame(stamp.epoch)).then_some(slot)
    }

    /// Gives the slots and payloads before `next` back to the sender.
    #[inline]
    pub fn acknowledge(&self, machine: &mut impl Machine, epochs: &Epochs, next: Sequence) {
        let stamp = Stamp { sequence: next, epoch: epochs.current() };
        machine.store(self.lane.acknowledgement(), stamp.encode());
    }
}
