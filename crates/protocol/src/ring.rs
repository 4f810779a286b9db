//! The two ends of a lane, and rule 3: a sender keeps each frame until it acts on the
//! acknowledgement.
//!
//! The lane itself is the sender's copy. A snapshot saves what is unacknowledged, and a restore
//! puts it back in the same places of a fresh lane. The receiver goes on from its own count, so it
//! skips what it already had, and the two need not talk to recover.

use crate::epoch::{Epochs, Sequence, Stamp};
use crate::frame::{Chunk, Frame, TINY_OFFSET};
use crate::layout::{LINE_BYTES, Lane};
use crate::safeguard::Safeguard;
use crate::{Address, Layout, Machine, Peer, Region};

/// Slots that messages leave free, so that a full lane does not hold up the replies that long
/// messages in the other direction need.
const CONTROL_RESERVE_SLOTS: usize = 2;

#[derive(Clone)]
pub(crate) struct Writer {
    lane: Lane,
    sent: Sequence,
    acknowledged: Sequence,
    area_bytes: usize,
    /// How many bytes of the area have ever been filled, and how many of those are free again.
    filled: usize,
    freed: usize,
    /// For each slot, `filled` as it was once the slot's frame had been written.
    filled_after: Vec<usize>,
    /// The slots and the area as of the last snapshot. Made early, as a snapshot cannot allocate.
    saved: Vec<u8>,
}

impl Writer {
    pub fn open(machine: &mut impl Machine, layout: &Layout, me: Peer, peer: Peer) -> Self {
        let geometry = layout.geometry;
        Self {
            lane: call(machine, layout, me, peer),
            sent: Sequence::FIRST,
            acknowledged: Sequence::FIRST,
            area_bytes: geometry.area_bytes,
            filled: 0,
            freed: 0,
            filled_after: vec![0; geometry.slots],
            saved: vec![0; geometry.slots * LINE_BYTES + geometry.area_bytes],
        }
    }

    pub fn lane(&self) -> Lane {
        self.lane
    }

    pub fn sent(&self) -> Sequence {
        self.sent
    }

    pub fn acknowledged(&self) -> Sequence {
        self.acknowledged
    }

    /// Whether a frame of a message fits, with `bytes` in the area.
    #[inline]
    pub fn has_room(&mut self, machine: &impl Machine, epochs: &mut Epochs, bytes: usize) -> bool {
        self.make_room(machine, epochs, CONTROL_RESERVE_SLOTS + 1, bytes)
    }

    pub fn has_room_for_control(&mut self, machine: &impl Machine, epochs: &mut Epochs) -> bool {
        self.make_room(machine, epochs, 1, 0)
    }

    /// Looks at the acknowledgement only when it must: that costs a cache miss on each side.
    #[inline]
    fn make_room(
        &mut self,
        machine: &impl Machine,
        epochs: &mut Epochs,
        slots: usize,
        bytes: usize,
    ) -> bool {
        self.fits(slots, bytes) || {
            self.take_acknowledgement(machine, epochs);
            self.fits(slots, bytes)
        }
    }

    #[inline]
    fn fits(&self, slots: usize, bytes: usize) -> bool {
        self.sent.since(self.acknowledged) + slots <= self.lane.slots
            && (bytes == 0 || self.place(bytes) + bytes - self.freed <= self.area_bytes)
    }

    /// Where `bytes` would start, in the count of `filled`. A chunk never wraps round.
    #[inline]
    fn place(&self, bytes: usize) -> usize {
        let left = self.area_bytes - (self.filled & (self.area_bytes - 1));
        if bytes <= left { self.filled } else { self.filled + left }
    }

    pub fn take_acknowledgement(&mut self, machine: &impl Machine, epochs: &mut Epochs) {
        let Some(stamp) = Stamp::decode(machine.load(self.lane.acknowledgement())) else { return };
        if Safeguard::AcknowledgementsForceSnapshots.holds() && !epochs.admit(stamp.epoch) {
            return;
        }
        let newly = stamp.sequence.since(self.acknowledged);
        if (1..=self.sent.since(self.acknowledged)).contains(&newly) {
            let slots = self.lane.slots;
            self.freed = self.filled_after[(stamp.sequence.index(slots) + slots - 1) % slots];
            self.acknowledged = stamp.sequence;
        }
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.sent
    }

    /// Copies the payload of the next frame into its slot.
    #[inline]
    pub fn stage_tiny(&mut self, machine: &mut impl Machine, payload: Region) {
        let slot = self.lane.slot(self.sent.index(self.lane.slots));
        machine.copy(slot + TINY_OFFSET, payload.address, payload.length);
    }

    /// Copies the payload of the next frame into the area.
    #[inline]
    pub fn stage(&mut self, machine: &mut impl Machine, payload: Region) -> Chunk {
        let start = self.place(payload.length);
        self.filled = start + payload.length.next_multiple_of(LINE_BYTES);
        let offset = start & (self.area_bytes - 1);
        machine.copy(self.lane.area() + offset, payload.address, payload.length);
        Chunk { offset, length: payload.length }
    }

    #[inline(always)]
    pub fn post(&mut self, machine: &mut impl Machine, epochs: &Epochs, frame: &Frame) {
        let index = self.sent.index(self.lane.slots);
        let slot = self.lane.slot(index);
        frame.write(machine, slot);
        machine.store(slot, Stamp { sequence: self.sent, epoch: epochs.current() }.encode());
        self.filled_after[index] = self.filled;
        self.sent = self.sent.next();
    }

    /// The one or two stretches of the area that are in use, as offsets from the first slot.
    fn stretches(&self) -> [std::ops::Range<usize>; 2] {
        let area = self.lane.slots * LINE_BYTES;
        let start = self.freed & (self.area_bytes - 1);
        let end = start + (self.filled - self.freed);
        let wrapped = end.saturating_sub(self.area_bytes);
        [area + start..area + end - wrapped, area..area + wrapped]
    }

    /// Does not allocate.
    pub fn save(&mut self, machine: &impl Machine) {
        let slots = 0..self.lane.slots * LINE_BYTES;
        for range in self.stretches().into_iter().chain([slots]) {
            machine.read(self.lane.slot(0) + range.start, &mut self.saved[range]);
        }
    }

    /// Sends the saved frames again, through fresh memory. Does not allocate.
    pub fn restore(&mut self, machine: &mut impl Machine, layout: &Layout, me: Peer, peer: Peer) {
        self.lane = call(machine, layout, me, peer);
        if !Safeguard::UnacknowledgedFramesAreSaved.holds() {
            return;
        }
        for range in self.stretches() {
            machine.write(self.lane.slot(0) + range.start, &self.saved[range]);
        }
        let mut sequence = self.acknowledged;
        while sequence != self.sent {
            let index = sequence.index(self.lane.slots);
            let line = &self.saved[index * LINE_BYTES..][..LINE_BYTES];
            let (stamp, rest) = line.split_first_chunk().expect("a line holds a word");
            // The receiver may be looking already, so the stamp goes last.
            machine.write(self.lane.slot(index) + stamp.len(), rest);
            machine.store(self.lane.slot(index), u64::from_ne_bytes(*stamp));
            sequence = sequence.next();
        }
    }
}

/// Finds the lane that leads to `peer`, and tells a peer on this node to watch it.
fn call(machine: &mut impl Machine, layout: &Layout, me: Peer, peer: Peer) -> Lane {
    if machine.is_remote(peer) {
        return layout.lane(machine.segment(me), peer);
    }
    let (segment, lane) = (machine.segment(peer), machine.lane_at(peer));
    let mut add = |at, amount| loop {
        let old = machine.load(at);
        if machine.replace(at, old, old + amount) {
            break;
        }
    };
    add(segment + Layout::CALLER_BITS + 8 * (lane / 64), 1 << (lane % 64));
    add(segment + Layout::CALLER_COUNT, 1);
    layout.lane(segment, lane)
}

#[derive(Clone)]
pub(crate) struct Reader {
    pub peer: Peer,
    pub lane_number: usize,
    lane: Lane,
    consumed: Sequence,
    /// Where the next chunk will probably start, once there has been one.
    next_offset: Option<usize>,
}

impl Reader {
    pub fn new(peer: Peer, lane_number: usize, lane: Lane) -> Self {
        Self { peer, lane_number, lane, consumed: Sequence::FIRST, next_offset: None }
    }

    pub fn claim_word(&self) -> Address {
        self.lane.claim()
    }

    #[inline]
    pub fn consumed(&self) -> Sequence {
        self.consumed
    }

    #[inline]
    pub fn advance(&mut self) {
        self.consumed = self.consumed.next();
    }

    #[inline]
    pub fn locate(&mut self, chunk: Chunk) -> Region {
        self.next_offset = Some((chunk.offset + chunk.length).next_multiple_of(LINE_BYTES));
        Region { address: self.lane.area() + chunk.offset, length: chunk.length }
    }

    /// The slot of the next frame, if it has come and the rank may act on it.
    #[inline]
    pub fn peek(&self, machine: &impl Machine, epochs: &mut Epochs) -> Option<Address> {
        let slot = self.lane.slot(self.consumed.index(self.lane.slots));
        // Otherwise a short message costs two cache misses, one after the other.
        if let Some(offset) = self.next_offset {
            machine.prefetch(self.lane.area() + offset);
            machine.prefetch(self.lane.area() + offset + LINE_BYTES);
        }
        let stamp = Stamp::decode(machine.load(slot))?;
        (stamp.sequence == self.consumed
            && (!Safeguard::FramesForceSnapshots.holds() || epochs.admit(stamp.epoch)))
        .then_some(slot)
    }

    /// Gives the frame's slot and payload back to the sender.
    #[inline]
    pub fn consume(&mut self, machine: &mut impl Machine, epochs: &Epochs) {
        self.advance();
        self.acknowledge(machine, epochs);
    }

    pub fn restore(&mut self, machine: &mut impl Machine, epochs: &Epochs, lane: Lane) {
        self.lane = lane;
        self.acknowledge(machine, epochs);
    }

    #[inline]
    fn acknowledge(&self, machine: &mut impl Machine, epochs: &Epochs) {
        let stamp = Stamp { sequence: self.consumed, epoch: epochs.current() };
        machine.store(self.lane.acknowledgement(), stamp.encode());
    }
}
