//! Long messages, which go straight from the sender's buffer to the receiver's.
//!
//! The receiver invites the sender to write one half and reads the other. Then it tries to take the
//! invitation back, so a sender that is computing holds nobody up. One compare-and-swap on the
//! lane's claim word settles who copies that half. Fresh memory holds no ticket, so an invitation
//! that is sent again after a restore cannot be taken up.

use super::Engine;
use super::long::{Fetch, Stage, find};
use super::sending::Outgoing;
use crate::frame::{Frame, Share, TransferId};
use crate::layout::LINE_BYTES;
use crate::matching::{Body, Held, Target};
use crate::{Address, Completion, Machine, News, Outcome, Peer, Region};

/// The receiver copies this much more than half, in the time that the invitation and its answer
/// take to travel.
const RECEIVER_LEAD_BYTES: usize = 4 << 10;

impl<C: Copy> Engine<C> {
    #[inline(never)]
    pub(super) fn act_on_long(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        frame: Frame,
    ) {
        let pair = &mut self.pairs[peer];
        match frame {
            Frame::Announce { envelope, total, id, address } => {
                let body = Body::AtSender { id, address, total };
                self.offer(machine, Held { peer, envelope, body });
            }
            Frame::Share(share) => self.write_share(machine, peer, share),
            Frame::Wrote { ticket, succeeded } => {
                let shared = Stage::Shared { ticket };
                if let Some(index) = pair.fetches.iter().position(|fetch| fetch.stage == shared) {
                    let stage =
                        if succeeded { Stage::Whole } else { Stage::Pulled { position: 0 } };
                    self.enter(machine, peer, index, stage);
                }
            }
            Frame::Pull { id, length } => {
                let rest = pair.announced_part(id, 0, length);
                self.enqueue(machine, peer, Outgoing::Pulled { id, rest });
            }
            Frame::Done { id } => {
                pair.release_lead(id, self.layout.geometry.area_bytes);
                let index = find(&pair.announced, id);
                let context = pair.announced.remove(index).expect("it was found").context;
                machine.complete(Completion { context, outcome: Outcome::Sent });
            }
            _ => unreachable!("{frame:?} carries a payload"),
        }
    }

    fn write_share(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer, share: Share) {
        let pair = &mut self.pairs[peer];
        let Share { id, ticket, buffer, start, length } = share;
        let claim = pair.writer(machine, &self.layout, self.me, peer).lane().claim();
        if !machine.replace(claim, ticket, 0) {
            return;
        }
        let part = pair.announced_part(id, start, length);
        let written = machine.write_peer(peer, part.address, buffer + start, length);
        self.reply(machine, peer, Frame::Wrote { ticket, succeeded: written.is_ok() }, None);
    }

    pub(super) fn fetch(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        id: TransferId,
        source: Address,
        target: Target<C>,
    ) {
        let fetches = &mut self.pairs[peer].fetches;
        fetches.push_back(Fetch { id, source, target, stage: Stage::Due });
        let index = fetches.len() - 1;
        let stage = self.copy_directly(machine, peer, index);
        self.enter(machine, peer, index, stage);
    }

    /// Tries again the fetches that are due, and says whether any got further.
    pub(super) fn start_fetches(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
    ) -> bool {
        let mut moved = false;
        while let Some(index) = self.pairs[peer].fetches.iter().position(Fetch::is_due) {
            let stage = self.copy_directly(machine, peer, index);
            if stage == Stage::Due {
                break;
            }
            self.enter(machine, peer, index, stage);
            moved = true;
        }
        moved
    }

    fn copy_directly(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        index: usize,
    ) -> Stage {
        let Fetch { id, source, target, .. } = self.pairs[peer].fetches[index];
        let Region { address: buffer, length } = target.stored;
        if length == 0 {
            return Stage::Whole;
        }
        if peer == self.me {
            machine.copy(buffer, source, length);
            return Stage::Whole;
        }
        if self.pairs[peer].is_remote {
            return Stage::Streamed { position: 0, promised: 0 };
        }
        if !machine.is_present(peer) {
            return Stage::Due;
        }
        let read = |machine: &mut _, (start, length): (usize, usize)| {
            Machine::read_peer(machine, peer, buffer + start, source + start, length)
        };
        // The lower rank copies the first half whichever way the message goes, so a buffer that is
        // used again is still in the cache of the core that will copy it.
        let is_lower = machine.precedes(peer);
        let lead = RECEIVER_LEAD_BYTES.min(length / 4);
        let middle = if is_lower { length / 2 + lead } else { length / 2 - lead };
        let middle = ((buffer + middle).next_multiple_of(LINE_BYTES) - buffer).min(length);
        let halves = [(0, middle), (middle, length - middle)];
        let (mine, theirs) = (halves[usize::from(!is_lower)], halves[usize::from(is_lower)]);
        let ticket = self.next_serial();
        let share = Share { id, ticket, buffer, start: theirs.0, length: theirs.1 };
        let outcome = match self.invite(machine, peer, share) {
            None => read(machine, (0, length)).map(|()| Stage::Whole),
            Some(claim) => {
                let first = read(machine, mine);
                if machine.replace(claim, ticket, 0) {
                    first.and_then(|()| read(machine, theirs)).map(|()| Stage::Whole)
                } else {
                    first.map(|()| Stage::Shared { ticket })
                }
            }
        };
        // If the sender is writing its share, it finishes that before it sees the `Pull`.
        outcome.unwrap_or(Stage::Pulled { position: 0 })
    }

    /// Returns the claim word, unless there is no room to invite the sender at once.
    fn invite(&mut self, machine: &mut impl Machine, peer: Peer, share: Share) -> Option<Address> {
        let pair = &mut self.pairs[peer];
        let claim = self.readers[pair.reader?].claim_word();
        let writer = pair.writer(machine, &self.layout, self.me, peer);
        if !writer.has_room(machine, &mut self.epochs, 0) {
            return None;
        }
        machine.admit(peer);
        machine.store(claim, share.ticket);
        writer.post(machine, &self.epochs, &Frame::Share(share));
        machine.wake(peer, News::Frames);
        Some(claim)
    }

    pub(super) fn take_piece(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        id: TransferId,
        payload: Region,
    ) {
        let window = self.pairs[peer].bulk_window(id, payload.length);
        machine.copy(window.address, payload.address, window.length);
        self.advance_fetch(machine, peer, id, payload.length);
    }

    /// The next `count` bytes of a long message are in place.
    pub(super) fn advance_fetch(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        id: TransferId,
        count: usize,
    ) {
        let pair = &mut self.pairs[peer];
        let (index, position) = pair.asked_fetch(id);
        *position += count;
        if *position == pair.fetches[index].target.stored.length {
            self.enter(machine, peer, index, Stage::Whole);
        }
    }

    fn enter(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        index: usize,
        stage: Stage,
    ) {
        let fetches = &mut self.pairs[peer].fetches;
        fetches[index].stage = stage;
        let Fetch { id, target, .. } = fetches[index];
        match stage {
            Stage::Due => self.mark_busy(peer),
            Stage::Shared { .. } => {}
            Stage::Streamed { .. } => self.mark_wanting(peer),
            Stage::Pulled { .. } => {
                self.reply(machine, peer, Frame::Pull { id, length: target.stored.length }, None);
            }
            Stage::Whole => {
                fetches.remove(index);
                self.reply(machine, peer, Frame::Done { id }, Some(target));
            }
        }
    }
}
