//! The lane that all senders without a ring share.
//!
//! A sender reserves a slot and its payload's room with one compare-and-swap, so nothing is ever
//! written that does not fit. The receiver's count is everybody's acknowledgement. A slot may pass
//! to another sender at once, so each keeps its own copy of what it has put here.

#![expect(clippy::cast_possible_truncation, reason = "counts wrap round at 32 bits")]

use crate::epoch::{Epochs, Sequence, Stamp};
use crate::frame::Frame;
use crate::layout::{LINE_BYTES, Lane, WORD_BYTES};
use crate::{Address, Layout, Machine};

/// One slot in this many is for control frames alone.
const CONTROL_RESERVE_SHARE: usize = 8;

/// A count of frames and of the bytes that they took in the area. Fresh memory holds the first.
#[derive(Clone, Copy, Default, Hash)]
struct Position {
    frames: Sequence,
    bytes: u32,
}

impl Position {
    fn decode(word: u64) -> Self {
        Self { frames: Sequence::decode(word), bytes: (word >> 32) as u32 }
    }

    fn encode(self) -> u64 {
        u64::from(self.bytes) << 32 | self.frames.encode()
    }

    /// Where the payload of the frame at this position lies, and the position after it.
    fn advance(self, lane: Lane, bytes: usize) -> (Address, Self) {
        let start = lane.place(self.bytes as usize, bytes);
        let next = Self { frames: self.frames.next(), bytes: (start + bytes) as u32 };
        (lane.area() + lane.offset(start), next)
    }
}

/// The receiver's [`Position`], which says how much room there is and obeys no rule.
fn head(lane: Lane) -> Address {
    lane.acknowledgement() + WORD_BYTES
}

/// Copies the frame in `slot` of `from` to the mailbox of `segment`, if there is room. Returns the
/// count of the mailbox's frames that came before it.
pub(crate) fn deposit(
    machine: &mut impl Machine,
    layout: &Layout,
    segment: Address,
    caller: usize,
    (from, slot): (Lane, Address),
) -> Option<Sequence> {
    let (lane, tail) = (layout.mailbox(segment), segment + Layout::MAILBOX_TAIL);
    let frame = Frame::read(machine, slot);
    let reserve = if frame.is_control() { 0 } else { lane.slots.div_ceil(CONTROL_RESERVE_SHARE) };
    let (payload, place) = loop {
        let head = Position::decode(machine.load(head(lane)));
        let place = Position::decode(machine.load(tail));
        let (payload, next) = place.advance(lane, frame.area_bytes());
        if next.frames.since(head.frames) + reserve > lane.slots
            || next.bytes.wrapping_sub(head.bytes) as usize > lane.area_bytes
        {
            return None;
        }
        if machine.replace(tail, place.encode(), next.encode()) {
            break (payload, place.frames);
        }
    };
    if let Some(chunk) = frame.chunk() {
        machine.copy(payload, from.area() + chunk.offset, chunk.length);
    }
    let target = lane.slot(place.index(lane.slots));
    machine.copy(target + WORD_BYTES, slot + WORD_BYTES, LINE_BYTES - WORD_BYTES);
    Frame::sign(machine, target, caller);
    machine.store(target, machine.load(slot));
    Some(place)
}

/// The receiver's end.
#[derive(Clone, Hash)]
pub(crate) struct Mailbox {
    lane: Lane,
    next: Position,
}

/// A frame in the mailbox.
pub(crate) struct Letter {
    pub slot: Address,
    pub sequence: Sequence,
    pub payload: Address,
    after: Position,
}

impl Mailbox {
    pub fn new(lane: Lane) -> Self {
        Self { lane, next: Position::default() }
    }

    #[inline]
    fn slot(&self) -> Address {
        self.lane.slot(self.next.frames.index(self.lane.slots))
    }

    #[inline]
    pub fn is_empty(&self, machine: &impl Machine) -> bool {
        machine.load(self.slot()) == 0
    }

    /// The next frame, if it has come and the rank may act on it.
    pub fn peek(&self, machine: &impl Machine, epochs: &mut Epochs) -> Option<Letter> {
        let slot = self.slot();
        let stamp = Stamp::decode(machine.load(slot)).filter(|it| epochs.admit_frame(it.epoch))?;
        let (payload, after) =
            self.next.advance(self.lane, Frame::read(machine, slot).area_bytes());
        Some(Letter { slot, sequence: stamp.sequence, payload, after })
    }

    pub fn consume(&mut self, machine: &mut impl Machine, epochs: &Epochs, letter: Letter) {
        self.next = letter.after;
        machine.store(letter.slot, 0);
        let stamp = Stamp { sequence: self.next.frames, epoch: epochs.current() };
        // First, so that no sender sees a count that its own frame is a whole lap ahead of.
        machine.store(self.lane.acknowledgement(), stamp.encode());
        machine.store(head(self.lane), self.next.encode());
    }
}
