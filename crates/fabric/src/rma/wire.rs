//! How requests and replies are laid out in messages.
//!
//! | message | tag | data | payload |
//! |---|---|---|---|
//! | request | a [`Label`] | offset | [`Header`], operands, values to compare with |
//! | reply | a [`Label`] | [`Verdict`] | what was read |
//! | long data | [`long_tag`] | [`Verdict`] | the bytes |
//!
//! An atomic operation on one word is thus a tiny message both ways.

use super::arithmetic::{Atomic, Form};
use crate::sys::Error;

/// More than this travels as long data, straight into or out of the window.
pub const INLINE_BYTES: usize = 4096;
pub const MESSAGE_BYTES: usize = 3 * size_of::<u64>() + INLINE_BYTES;
/// The bit of a tag that keeps a message from the standing receives.
pub const LONG_DATA: u64 = 1 << 63;

/// Numbers the requests of one rank to another, and wraps.
pub type Sequence = u16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Write,
    Read,
    Atomic(Atomic),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Reply,
    Request(Action),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub kind: Kind,
    pub sequence: Sequence,
    /// A rank or a process id, of which Linux has no more than 2^22.
    pub sender: u32,
    pub endpoint: u8,
    pub has_data: bool,
}

impl Label {
    pub fn encode(self) -> u64 {
        let (kind, datatype, operator) = match self.kind {
            Kind::Reply => (0, 0, 0),
            Kind::Request(Action::Write) => (1, 0, 0),
            Kind::Request(Action::Read) => (2, 0, 0),
            Kind::Request(Action::Atomic(it)) => (3 + it.form as u64, it.datatype, it.operator),
        };
        u64::from(self.sequence)
            | u64::from(self.sender) << 16
            | u64::from(self.endpoint) << 40
            | kind << 48
            | u64::from(datatype) << 51
            | u64::from(operator) << 55
            | u64::from(self.has_data) << 60
    }

    #[expect(clippy::cast_possible_truncation, reason = "each field is cut to its width")]
    pub fn decode(tag: u64) -> Self {
        let field = |start: u32, bits: u32| (tag >> start & ((1 << bits) - 1)) as u32;
        let atomic = |form| {
            let (datatype, operator) = (field(51, 4), field(55, 5));
            Kind::Request(Action::Atomic(Atomic { form, datatype, operator }))
        };
        let kind = match field(48, 3) {
            0 => Kind::Reply,
            1 => Kind::Request(Action::Write),
            2 => Kind::Request(Action::Read),
            3 => atomic(Form::Plain),
            4 => atomic(Form::Fetch),
            _ => atomic(Form::Compare),
        };
        Self {
            kind,
            sequence: field(0, 16) as Sequence,
            sender: field(16, 24),
            endpoint: field(40, 8) as u8,
            has_data: field(60, 1) != 0,
        }
    }
}

/// Two ranks may each have a request of the same number, so the tag says whose it is.
pub fn long_tag(action: Action, sequence: Sequence) -> u64 {
    LONG_DATA | u64::from(action == Action::Read) << 16 | u64::from(sequence)
}

#[derive(Clone, Copy)]
pub struct Header {
    pub key: u64,
    pub length: usize,
    /// For the target's completion queue.
    pub data: Option<u64>,
}

impl Header {
    pub fn append(self, onto: &mut Vec<u8>) {
        onto.extend(self.key.to_le_bytes());
        onto.extend(self.length.to_le_bytes());
        onto.extend(self.data.iter().flat_map(|data| data.to_le_bytes()));
    }

    /// Also returns what follows it.
    pub fn split(label: Label, mut bytes: &[u8]) -> (Self, &[u8]) {
        let mut word = || {
            let (word, rest) = bytes.split_first_chunk().expect("a request has a header");
            bytes = rest;
            *word
        };
        let (key, length) = (u64::from_le_bytes(word()), usize::from_le_bytes(word()));
        let data = label.has_data.then(|| u64::from_le_bytes(word()));
        (Self { key, length, data }, bytes)
    }
}

/// How some consecutive requests ended.
#[derive(Clone, Copy)]
pub struct Verdict {
    pub requests: u16,
    pub error: Option<Error>,
}

impl Verdict {
    pub fn of_one(error: Option<Error>) -> u64 {
        Self { requests: 1, error }.encode()
    }

    pub fn encode(self) -> u64 {
        let number = self.error.map_or(0, |Error(number)| number.cast_unsigned());
        u64::from(self.requests) << 48 | u64::from(number)
    }

    #[expect(clippy::cast_possible_truncation, reason = "each field is cut to its width")]
    pub fn decode(data: u64) -> Self {
        let number = data as i32;
        Self { requests: (data >> 48) as u16, error: (number != 0).then_some(Error(number)) }
    }
}
