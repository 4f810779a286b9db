//! What the two ends remember of a long message, on either link.

use super::pair::Work;
use super::unpaid::Unpaid;
use crate::frame::TransferId;
use crate::matching::Target;
use crate::note::Note;
use crate::{Address, Region};

/// A message that has been announced and is not yet `Done`.
#[derive(Clone, Hash)]
pub(super) struct Announced<C> {
    pub payload: Region,
    pub keeping: Keeping<C>,
}

#[derive(Clone, Copy, Hash)]
pub(super) enum Keeping<C> {
    /// In the program's buffer, until the send completes.
    Lent(C),
    /// Likewise, but nobody has been told where that is, so it can still be copied.
    Movable(C),
    /// In the engine's own memory. The send has completed.
    Copied,
}

/// A long receive that has its message but not yet all the bytes.
#[derive(Clone, Hash)]
pub(super) struct Fetch<C> {
    pub id: TransferId,
    pub source: Address,
    pub target: Target<C>,
    pub stage: Stage,
    /// It is pulled although it could be copied directly.
    pub is_by_choice: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// To be copied from the start, as soon as the sender can be reached.
    Due,
    /// The sender is writing its share.
    Shared {
        ticket: u64,
    },
    /// The bytes come in frames.
    Pulled {
        position: usize,
    },
    /// The bytes come over a connection, on which those up to `promised` are due.
    Streamed {
        position: usize,
        promised: usize,
    },
    Whole,
}

impl<C> Fetch<C> {
    pub fn is_due(&self) -> bool {
        self.stage == Stage::Due
    }

    /// A share written around the time of the snapshot may be missing from the image, and a
    /// peer that was behind a connection may now be on this node.
    pub fn restart(&mut self) {
        if matches!(self.stage, Stage::Shared { .. } | Stage::Streamed { .. }) {
            self.stage = Stage::Due;
        }
    }

    /// The note that asks for the missing bytes, unless this connection has carried it.
    pub fn ask(&mut self) -> Option<Note> {
        let Stage::Streamed { promised, .. } = &mut self.stage else { return None };
        let start = std::mem::replace(promised, self.target.stored.length);
        (start < *promised).then_some(Note::Want { id: self.id, start, length: *promised - start })
    }

    pub fn ask_again(&mut self) {
        if let Stage::Streamed { position, promised } = &mut self.stage {
            *promised = *position;
        }
    }
}

impl<C: Copy> Work<C> {
    pub(super) fn announced_part(
        &mut self,
        unpaid: &mut Unpaid,
        id: TransferId,
        (start, length): (usize, usize),
    ) -> Region {
        let message = self.announced.get_mut(&id).expect("a send lasts until it is `Done`");
        unpaid.pin(message);
        let payload = message.payload;
        assert!(start + length <= payload.length);
        Region { address: payload.address + start, length }
    }

    /// Says whether the first `length` bytes of a long message have a place, and are not due anyway.
    pub(super) fn accept_lead(&mut self, id: TransferId, length: usize) -> bool {
        let stage = Stage::Streamed { position: 0, promised: 0 };
        let fetch = self.fetches.back_mut().filter(|fetch| {
            fetch.id == id && fetch.stage == stage && length <= fetch.target.stored.length
        });
        fetch.map(|fetch| fetch.stage = Stage::Streamed { position: 0, promised: length }).is_some()
    }

    /// The index of a fetch whose bytes the sender was asked for, and how many have come.
    pub(super) fn asked_fetch(&mut self, id: TransferId) -> (usize, &mut usize) {
        let index = self.fetches.iter().position(|fetch| fetch.id == id);
        match index.map(|index| (index, &mut self.fetches[index].stage)) {
            Some((index, Stage::Pulled { position } | Stage::Streamed { position, .. })) => {
                (index, position)
            }
            _ => panic!("bytes of a long message came unasked"),
        }
    }

    /// Where the next `length` bytes of a long message belong.
    pub(super) fn bulk_window(&mut self, id: TransferId, length: usize) -> Region {
        let (index, &mut position) = self.asked_fetch(id);
        self.fetches[index].target.window(position, length)
    }
}
