//! A pair's connection over the offload link: two streams of bytes, cut into messages.
//!
//! As with a socket, a writer may be only so far ahead of its reader. So the agents can always take
//! what comes, and a rank that does not read holds up none but its own senders.

use std::collections::VecDeque;

use belay_control::line::Edition;

use super::dock::{Buffer, Class, ENVELOPE_BYTES, HEAD_BYTES};

/// How far, in the weights of messages.
const WINDOW: u32 = 32;

/// What the ranks write in a message's head.
#[derive(Clone, Copy)]
pub struct Label {
    pub edition: Edition,
    /// The weight of the messages before this one.
    position: u32,
    /// The weight of those that its writer has read.
    read: u32,
}

impl Label {
    pub fn of(message: &[u8]) -> Self {
        let word = |at| u32::from_le_bytes(*message[at..].first_chunk().expect("it has a head"));
        let [low, high, position, read] = [0, 4, 8, 12].map(|at| word(ENVELOPE_BYTES + at));
        Self { edition: u64::from(high) << 32 | u64::from(low), position, read }
    }

    pub fn write(self, message: &mut [u8]) {
        let bits = u128::from(self.read) << 96 | u128::from(self.position) << 64;
        message[ENVELOPE_BYTES..HEAD_BYTES]
            .copy_from_slice(&(bits | u128::from(self.edition)).to_le_bytes());
    }
}

/// A message that is only a label weighs nothing, so that it can always be sent.
fn weight(class: Class, length: usize) -> u32 {
    if length == HEAD_BYTES { 0 } else { [1, 4][class as usize] }
}

/// What is left of a message that has come.
pub struct Unread {
    pub buffer: Buffer,
    pub start: usize,
    pub end: usize,
}

#[derive(Default)]
pub struct Stream {
    pub edition: Edition,
    pub is_connected: bool,
    /// The peer has ended, which the engine hears once it has read everything.
    pub has_ended: bool,
    pub unread: VecDeque<Unread>,
    written: u32,
    /// How much of that the peer has read.
    taken: u32,
    arrived: u32,
    read: u32,
    /// How much of that the peer has been told of.
    reported: u32,
}

impl Stream {
    /// Forgets any unread buffers. Neither allocates nor frees.
    pub fn restart(&mut self, edition: Edition, is_connected: bool) {
        self.unread.clear();
        let unread = std::mem::take(&mut self.unread);
        *self = Self { edition, is_connected, unread, ..Self::default() };
    }

    pub fn has_room(&self) -> bool {
        self.is_connected && self.written.wrapping_sub(self.taken) < WINDOW
    }

    pub fn owes_report(&self) -> bool {
        self.is_connected && self.read.wrapping_sub(self.reported) >= WINDOW / 2
    }

    /// Counts a message as written.
    pub fn next_label(&mut self, class: Class, length: usize) -> Label {
        let label = Label { edition: self.edition, position: self.written, read: self.read };
        self.written = self.written.wrapping_add(weight(class, length));
        self.reported = self.read;
        label
    }

    /// Counts a message as arrived, unless an earlier one is missing.
    pub fn accept(&mut self, label: Label, class: Class, length: usize) -> bool {
        let is_next = label.position == self.arrived;
        if is_next {
            self.arrived = self.arrived.wrapping_add(weight(class, length));
            self.taken = label.read;
        }
        is_next
    }

    /// The oldest buffer, if nothing is left of it.
    pub fn pop_read(&mut self) -> Option<Buffer> {
        let Unread { buffer, end, .. } = self.unread.pop_front_if(|it| it.start == it.end)?;
        self.read = self.read.wrapping_add(weight(buffer.class, end));
        Some(buffer)
    }
}
