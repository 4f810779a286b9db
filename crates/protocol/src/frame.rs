//! A frame is one cache line: a stamp, a word of kind and flags, and six words that depend on the
//! kind. docs/provider.md has the table.

#![expect(clippy::cast_possible_truncation, reason = "fields are cut out of 64-bit words")]

use crate::layout::LINE_BYTES;
use crate::{Address, Envelope, Machine};

/// Where a tiny message's payload starts in its frame.
pub(crate) const TINY_OFFSET: usize = 32;
pub(crate) const TINY_BYTES: usize = 32;

/// Names a long message among those of its sender.
pub(crate) type TransferId = u64;

/// Some bytes of a lane's payload area.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chunk {
    pub offset: usize,
    pub length: usize,
}

impl Chunk {
    /// What it takes up in the area, and on a connection.
    #[inline]
    pub fn padded_length(self) -> usize {
        self.length.next_multiple_of(LINE_BYTES)
    }
}

/// A receiver's invitation to the sender to write one part of a long message itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Share {
    pub id: TransferId,
    /// What the receiver's claim word holds while the invitation stands.
    pub ticket: u64,
    pub buffer: Address,
    pub start: usize,
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Frame {
    /// A whole message, in the frame's own line.
    Tiny {
        envelope: Envelope,
        length: usize,
    },
    /// The start of a message whose other bytes follow at once, in `More` frames.
    Push {
        envelope: Envelope,
        total: usize,
        chunk: Chunk,
    },
    More {
        chunk: Chunk,
    },
    /// A message that stays in the sender's memory until it is `Done`.
    Announce {
        envelope: Envelope,
        total: usize,
        id: TransferId,
        /// Zero if its bytes may yet move, so that they must be asked for.
        address: Address,
        /// It would have been pushed.
        lacks_credit: bool,
    },
    Share(Share),
    /// The sender took a share, and has or has not managed to write it.
    Wrote {
        ticket: u64,
        succeeded: bool,
    },
    /// Asks for the first `length` bytes of a long message in `Piece` frames.
    Pull {
        id: TransferId,
        length: usize,
    },
    Piece {
        id: TransferId,
        chunk: Chunk,
    },
    Done {
        id: TransferId,
    },
    Credit {
        bytes: u32,
    },
    /// Asks for up to so much credit back, in a `Return`.
    Recall {
        bytes: u32,
    },
    Return {
        bytes: u32,
    },
    /// Asks for a ring back, if its borrower is still idle.
    Evict,
}

mod kind {
    pub const TINY: u8 = 1;
    pub const PUSH: u8 = 2;
    pub const MORE: u8 = 3;
    pub const ANNOUNCE: u8 = 4;
    pub const SHARE: u8 = 5;
    pub const WROTE: u8 = 6;
    pub const PULL: u8 = 7;
    pub const PIECE: u8 = 8;
    pub const DONE: u8 = 9;
    pub const CREDIT: u8 = 10;
    pub const RECALL: u8 = 11;
    pub const RETURN: u8 = 12;
    pub const EVICT: u8 = 13;
    /// An announcement that lacks credit.
    pub const APPEAL: u8 = 14;
}

const TAGGED: u8 = 1;
const HAS_DATA: u8 = 2;

const TINY_LENGTH_SHIFT: u32 = 2;
const CREDIT_SHIFT: u32 = 32;
const CALLER_SHIFT: u32 = 40;

/// The second word, but for the credit and the caller.
#[inline]
fn head(kind: u8, envelope: &Envelope, tiny_length: usize) -> u64 {
    let flags = (u8::from(envelope.tagged) * TAGGED) | (u8::from(envelope.has_data) * HAS_DATA);
    let flags = flags | (tiny_length as u8) << TINY_LENGTH_SHIFT;
    u32::from_le_bytes([kind, flags, envelope.to_endpoint, envelope.from_endpoint]).into()
}

impl Frame {
    #[inline]
    pub fn chunk(&self) -> Option<Chunk> {
        match *self {
            Self::Push { chunk, .. } | Self::More { chunk } | Self::Piece { chunk, .. } => {
                Some(chunk)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn area_bytes(&self) -> usize {
        self.chunk().map_or(0, Chunk::padded_length)
    }

    /// Whether it may take the slots that are kept from messages.
    pub fn is_control(&self) -> bool {
        self.chunk().is_none() && !matches!(self, Self::Tiny { .. } | Self::Announce { .. })
    }

    /// Says who wrote a frame in a mailbox.
    pub fn sign(machine: &mut impl Machine, slot: Address, caller: usize) {
        machine.store(slot + 8, machine.load(slot + 8) | (caller as u64) << CALLER_SHIFT);
    }

    pub fn caller(machine: &impl Machine, slot: Address) -> usize {
        (machine.load(slot + 8) >> CALLER_SHIFT) as usize
    }

    #[inline(always)]
    pub fn credit(machine: &impl Machine, slot: Address) -> u8 {
        (machine.load(slot + 8) >> CREDIT_SHIFT) as u8
    }

    /// Writes all but the stamp and a tiny payload.
    #[inline(always)]
    pub fn write(&self, machine: &mut impl Machine, slot: Address, credit: u8) {
        let mut put = |words: &[u64]| {
            machine.store(slot + 8, words[0] | u64::from(credit) << CREDIT_SHIFT);
            for (index, word) in words.iter().enumerate().skip(1) {
                machine.store(slot + 8 * (index + 1), *word);
            }
        };
        match *self {
            Self::Tiny { envelope, length } => {
                put(&[head(kind::TINY, &envelope, length), envelope.tag, envelope.data]);
            }
            Self::Push { envelope, total, chunk } => put(&[
                head(kind::PUSH, &envelope, 0),
                envelope.tag,
                envelope.data,
                total as u64,
                chunk.offset as u64,
                chunk.length as u64,
            ]),
            Self::More { chunk } => {
                put(&[kind::MORE.into(), chunk.offset as u64, chunk.length as u64]);
            }
            Self::Announce { envelope, total, id, address, lacks_credit } => put(&[
                head(if lacks_credit { kind::APPEAL } else { kind::ANNOUNCE }, &envelope, 0),
                envelope.tag,
                envelope.data,
                total as u64,
                id,
                address as u64,
            ]),
            Self::Share(Share { id, ticket, buffer, start, length }) => {
                put(&[kind::SHARE.into(), id, ticket, buffer as u64, start as u64, length as u64]);
            }
            Self::Wrote { ticket, succeeded } => {
                put(&[kind::WROTE.into(), ticket, succeeded.into()]);
            }
            Self::Pull { id, length } => put(&[kind::PULL.into(), id, length as u64]),
            Self::Piece { id, chunk } => {
                put(&[kind::PIECE.into(), id, chunk.offset as u64, chunk.length as u64]);
            }
            Self::Done { id } => put(&[kind::DONE.into(), id]),
            Self::Credit { bytes } => put(&[kind::CREDIT.into(), bytes.into()]),
            Self::Recall { bytes } => put(&[kind::RECALL.into(), bytes.into()]),
            Self::Return { bytes } => put(&[kind::RETURN.into(), bytes.into()]),
            Self::Evict => put(&[kind::EVICT.into()]),
        }
    }

    #[inline(always)]
    pub fn read(machine: &impl Machine, slot: Address) -> Self {
        let word = |index: usize| machine.load(slot + 8 * index);
        let size = |index| word(index) as usize;
        let chunk = |index| Chunk { offset: size(index), length: size(index + 1) };
        let [kind, flags, to_endpoint, from_endpoint, ..] = word(1).to_le_bytes();
        let envelope = || Envelope {
            from_endpoint,
            to_endpoint,
            tagged: flags & TAGGED != 0,
            has_data: flags & HAS_DATA != 0,
            tag: word(2),
            data: word(3),
        };
        match kind {
            kind::TINY => {
                Self::Tiny { envelope: envelope(), length: (flags >> TINY_LENGTH_SHIFT).into() }
            }
            kind::PUSH => Self::Push { envelope: envelope(), total: size(4), chunk: chunk(5) },
            kind::MORE => Self::More { chunk: chunk(2) },
            kind::ANNOUNCE | kind::APPEAL => Self::Announce {
                envelope: envelope(),
                total: size(4),
                id: word(5),
                address: size(6),
                lacks_credit: kind == kind::APPEAL,
            },
            kind::SHARE => Self::Share(Share {
                id: word(2),
                ticket: word(3),
                buffer: size(4),
                start: size(5),
                length: size(6),
            }),
            kind::WROTE => Self::Wrote { ticket: word(2), succeeded: word(3) != 0 },
            kind::PULL => Self::Pull { id: word(2), length: size(3) },
            kind::PIECE => Self::Piece { id: word(2), chunk: chunk(3) },
            kind::DONE => Self::Done { id: word(2) },
            kind::CREDIT => Self::Credit { bytes: word(2) as u32 },
            kind::RECALL => Self::Recall { bytes: word(2) as u32 },
            kind::RETURN => Self::Return { bytes: word(2) as u32 },
            kind::EVICT => Self::Evict,
            _ => panic!("a frame was overwritten: it is of kind {kind}"),
        }
    }
}
