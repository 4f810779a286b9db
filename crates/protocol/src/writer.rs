//! The sender's end of a pair, and rule 3: it keeps each frame until it acts on the acknowledgement.
//!
//! Frames are posted in a borrowed ring, which is then the sender's only copy, or in a lane of its
//! own, from where they go to the peer's mailbox or connection. A snapshot copies what the ring
//! holds to the same places of the own lane, and after a restore it all goes from there. The
//! receiver skips what it already had, so the two need not talk to recover.

use crate::epoch::{Epochs, Sequence, Stamp};
use crate::frame::{Chunk, Frame, TINY_OFFSET};
use crate::layout::{LINE_BYTES, Lane, WORD_BYTES};
use crate::safeguard::Safeguard;
use crate::{Address, Layout, Machine, Peer, Region, mailbox, ring};

/// Slots that messages leave free, so that a full lane does not hold up replies and credits.
const CONTROL_RESERVE_SLOTS: usize = 2;

/// A line must be taken from the receiver's cache before it is written. Asking so many frames ahead
/// lets those waits overlap, which doubles the rate of a stream.
const SLOTS_AHEAD: usize = 4;
const CHUNKS_AHEAD: usize = 2;
/// For a longer chunk the asking takes more time than it saves.
const MOST_PREFETCHED_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    Ring(usize),
    /// With the peer's mailbox.
    Mailbox(Lane),
    Connection,
}

#[derive(Clone, Hash)]
pub(crate) struct Writer {
    route: Route,
    lane: Lane,
    /// In private memory, and followed by two words for each slot.
    own: Lane,
    sent: Sequence,
    /// The frames before this have been put in the mailbox.
    deposited: Sequence,
    acknowledged: Sequence,
    /// How many bytes of the area have been filled, and how many of those are free again.
    filled: usize,
    freed: usize,
}

impl Writer {
    /// The private memory that one needs. It is taken early, as a snapshot cannot allocate.
    pub fn memory_bytes(layout: &Layout) -> usize {
        layout.lane(0).end() + 2 * WORD_BYTES * layout.geometry.slots
    }

    /// Goes on after frame `sent`, which has been acknowledged.
    pub fn open(
        machine: &mut impl Machine,
        layout: &Layout,
        peer: Peer,
        memory: Address,
        sent: Sequence,
    ) -> Self {
        let own = layout.lane(memory);
        let mut writer = Self {
            route: Route::Connection,
            lane: own,
            own,
            sent,
            deposited: sent,
            acknowledged: sent,
            filled: 0,
            freed: 0,
        };
        writer.start_from_own_lane(machine, layout, peer);
        writer
    }

    /// Returns its private memory. Nothing may be unacknowledged.
    pub fn close(mut self, machine: &mut impl Machine, layout: &Layout, peer: Peer) -> Address {
        self.leave_ring(machine, layout, peer);
        self.own.start
    }

    pub fn route(&self) -> Route {
        self.route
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

    pub fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.sent
    }

    /// Holds `filled` as it was once the frame had been written.
    #[inline]
    fn filled_after(&self, frame: Sequence) -> Address {
        self.own.end() + WORD_BYTES * frame.index(self.own.slots)
    }

    /// Holds the frame's place in the mailbox.
    fn place_of(&self, frame: Sequence) -> Address {
        self.filled_after(frame) + WORD_BYTES * self.own.slots
    }

    /// Comes before a new frame: moves from the mailbox to a ring, if one is free and nothing is
    /// on its way that could be overtaken.
    #[inline(always)]
    pub fn choose_route(
        &mut self,
        machine: &mut impl Machine,
        epochs: &mut Epochs,
        layout: &Layout,
        peer: Peer,
    ) {
        if matches!(self.route, Route::Mailbox(_)) {
            self.look_for_ring(machine, epochs, layout, peer);
        }
    }

    #[inline(never)]
    fn look_for_ring(
        &mut self,
        machine: &mut impl Machine,
        epochs: &mut Epochs,
        layout: &Layout,
        peer: Peer,
    ) {
        self.take_acknowledgement(machine, epochs);
        if !self.is_acknowledged() {
            return;
        }
        // The start of the area is in the cache, and the rest need never be touched.
        (self.filled, self.freed) = (0, 0);
        let (segment, caller) = (machine.segment(peer), machine.number_at(peer));
        if let Some(ring) = ring::borrow(machine, layout, segment, caller) {
            (self.route, self.lane) = (Route::Ring(ring), layout.ring(segment, ring));
        }
    }

    /// Gives a borrowed ring back, unless it is in use.
    pub fn leave_ring(&mut self, machine: &mut impl Machine, layout: &Layout, peer: Peer) {
        if let Route::Ring(ring) = self.route
            && (self.is_acknowledged() || !Safeguard::RingsAreReturnedEmpty.holds())
        {
            ring::give_back(machine, machine.segment(peer), ring);
            self.acknowledged = self.sent;
            self.start_from_own_lane(machine, layout, peer);
        }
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
        let end = || self.lane.place(self.filled, bytes) + bytes;
        self.sent.since(self.acknowledged) + slots <= self.lane.slots
            && (bytes == 0 || end() - self.freed <= self.lane.area_bytes)
    }

    #[expect(clippy::cast_possible_truncation, reason = "the word was a `usize`")]
    pub fn take_acknowledgement(&mut self, machine: &impl Machine, epochs: &mut Epochs) {
        if self.is_acknowledged() {
            return;
        }
        let lane = if let Route::Mailbox(mailbox) = self.route { mailbox } else { self.lane };
        let Some(stamp) = Stamp::decode(machine.load(lane.acknowledgement())) else { return };
        if Safeguard::AcknowledgementsForceSnapshots.holds() && !epochs.admit(stamp.epoch) {
            return;
        }
        let mut next = stamp.sequence;
        if matches!(self.route, Route::Mailbox(_)) {
            let place = |frame| Sequence::decode(machine.load(self.place_of(frame)));
            next = self.acknowledged;
            while next != self.deposited && place(next).since(stamp.sequence) >= lane.slots {
                next = next.next();
            }
        }
        if (1..=self.sent.since(self.acknowledged)).contains(&next.since(self.acknowledged)) {
            self.freed = machine.load(self.filled_after(next.previous())) as usize;
            self.acknowledged = next;
        }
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
        let start = self.lane.place(self.filled, payload.length);
        self.filled = start + payload.length.next_multiple_of(LINE_BYTES);
        let offset = self.lane.offset(start);
        machine.copy(self.lane.area() + offset, payload.address, payload.length);
        if payload.length <= MOST_PREFETCHED_BYTES {
            // The receiver watches the lines just after the last chunk.
            let ahead = self.filled + 2 * LINE_BYTES + CHUNKS_AHEAD * (self.filled - start);
            for place in (ahead..ahead + payload.length).step_by(LINE_BYTES) {
                machine.prefetch_to_write(self.lane.area() + self.lane.offset(place));
            }
        }
        Chunk { offset, length: payload.length }
    }

    /// The frame takes `credit` along, in the units of [`crate::credit`].
    #[inline(always)]
    pub fn post(&mut self, machine: &mut impl Machine, epochs: &Epochs, frame: &Frame, credit: u8) {
        let slot = self.lane.slot(self.sent.index(self.lane.slots));
        frame.write(machine, slot, credit);
        machine.store(slot, Stamp { sequence: self.sent, epoch: epochs.current() }.encode());
        machine.store(self.filled_after(self.sent), self.filled as u64);
        self.sent = self.sent.next();
        let ahead = (self.sent.index(self.lane.slots) + SLOTS_AHEAD) & (self.lane.slots - 1);
        machine.prefetch_to_write(self.lane.slot(ahead));
    }

    /// Whether frames wait for room in the mailbox.
    pub fn has_undeposited(&self) -> bool {
        matches!(self.route, Route::Mailbox(_)) && self.deposited != self.sent
    }

    /// Puts what fits in the mailbox, and says whether anything did.
    pub fn deposit(&mut self, machine: &mut impl Machine, layout: &Layout, peer: Peer) -> bool {
        let first = self.deposited;
        while self.has_undeposited() {
            let frame = (self.own, self.own.slot(self.deposited.index(self.own.slots)));
            let (segment, caller) = (machine.segment(peer), machine.number_at(peer));
            let Some(place) = mailbox::deposit(machine, layout, segment, caller, frame) else {
                break;
            };
            machine.store(self.place_of(self.deposited), place.encode());
            self.deposited = self.deposited.next();
        }
        self.deposited != first
    }

    /// Does not allocate.
    pub fn save(&self, machine: &mut impl Machine) {
        if self.lane == self.own {
            return;
        }
        let (lane, start) = (self.lane, self.lane.offset(self.freed));
        let before_wrap = (self.filled - self.freed).min(lane.area_bytes - start);
        machine.copy(self.own.area() + start, lane.area() + start, before_wrap);
        machine.copy(self.own.area(), lane.area(), self.filled - self.freed - before_wrap);
        let mut frame = self.acknowledged;
        while frame != self.sent {
            let index = frame.index(lane.slots);
            machine.copy(self.own.slot(index), lane.slot(index), LINE_BYTES);
            frame = frame.next();
        }
    }

    /// Makes ready to send the saved frames again. Does not allocate.
    pub fn restore(&mut self, machine: &mut impl Machine, layout: &Layout, peer: Peer) {
        self.start_from_own_lane(machine, layout, peer);
        if !Safeguard::UnacknowledgedFramesAreSaved.holds() {
            self.deposited = self.sent;
        }
    }

    fn start_from_own_lane(&mut self, machine: &mut impl Machine, layout: &Layout, peer: Peer) {
        self.route = match machine.is_remote(peer) {
            true => Route::Connection,
            false => Route::Mailbox(layout.mailbox(machine.segment(peer))),
        };
        (self.lane, self.deposited) = (self.own, self.acknowledged);
        machine.store(self.own.acknowledgement(), 0);
    }
}
