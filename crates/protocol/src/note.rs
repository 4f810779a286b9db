//! What a connection carries besides frames. A note is as long as a frame and has its kind in the
//! same place, but is not numbered or kept: whatever it said is said again on the next connection.

#![expect(clippy::cast_possible_truncation, reason = "lengths travel in 64-bit words")]

use crate::epoch::Stamp;
use crate::frame::TransferId;
use crate::{Address, Machine};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Note {
    /// The acknowledgement, and whether its writer has closed its last endpoint or wants one too.
    Status { stamp: Stamp, is_closed: bool, is_asking: bool },
    /// Asks for a part of a long message.
    Want { id: TransferId, start: usize, length: usize },
    /// The next `length` bytes that were asked for follow.
    Bulk { id: TransferId, length: usize },
    /// The start of a message that has just been announced follows unasked, so that the connection
    /// is busy while the `Want` for the rest travels. It is dropped if no receive is waiting.
    Lead { id: TransferId, length: usize },
}

const STATUS: u8 = 128;
const WANT: u8 = 129;
const BULK: u8 = 130;
const LEAD: u8 = 131;

impl Note {
    pub fn write(self, machine: &mut impl Machine, line: Address) {
        let words = match self {
            Self::Status { stamp, is_closed, is_asking } => {
                [stamp.encode(), STATUS.into(), is_closed.into(), is_asking.into()]
            }
            Self::Want { id, start, length } => [id, WANT.into(), start as u64, length as u64],
            Self::Bulk { id, length } => [id, BULK.into(), length as u64, 0],
            Self::Lead { id, length } => [id, LEAD.into(), length as u64, 0],
        };
        for (index, word) in words.into_iter().enumerate() {
            machine.store(line + 8 * index, word);
        }
    }

    /// `None` if the line is a frame.
    #[inline]
    pub fn read(machine: &impl Machine, line: Address) -> Option<Self> {
        let word = |index: usize| machine.load(line + 8 * index);
        Some(match word(1) as u8 {
            STATUS => Self::Status {
                stamp: Stamp::decode(word(0))?,
                is_closed: word(2) != 0,
                is_asking: word(3) != 0,
            },
            WANT => Self::Want { id: word(0), start: word(2) as usize, length: word(3) as usize },
            BULK => Self::Bulk { id: word(0), length: word(2) as usize },
            LEAD => Self::Lead { id: word(0), length: word(2) as usize },
            _ => return None,
        })
    }
}
