//! Long messages, which go straight from the sender's buffer to the receiver's.
//!
//! The receiver invites the sender to write one half and reads the other. Then it tries to take the
//! invitation back, so a sender that is computing holds nobody up. One compare-and-swap on the
//! receiver's claim word settles who copies that half. Fresh memory holds no ticket, so an invitation
//! that is sent again after a restore cannot be taken up.
//!
//! Where the machine finds fragments faster, a receiver that is polling asks for those instead. If
//! they stop coming it reads the rest itself, so again a sender that is computing holds nobody up.

use super::Engine;
use super::long::{Fetch, Stage};
use super::sending::Outgoing;
use crate::frame::{Frame, Share, TransferId};
use crate::layout::LINE_BYTES;
use crate::matching::{Body, Held, Target};
use crate::{Address, Layout, Machine, Peer, Region};

/// The receiver copies this much more than half, in the time that the invitation and its answer
/// take to travel.
const RECEIVER_LEAD_BYTES: usize = 4 << 10;

/// Below this a second system call, and the frames round it, cost more than the copy.
const LEAST_SHARED_BYTES: usize = if cfg!(test) { 64 } else { 32 << 10 };

impl<C: Copy> Engine<C> {
    #[inline(never)]
    pub(super) fn act_on_long(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        frame: Frame,
    ) {
        match frame {
            Frame::Announce { envelope, total, id, address, lacks_credit } => {
                let body = Body::AtSender { id, address, total };
                self.offer(machine, Held { peer, envelope, body });
                if lacks_credit {
                    self.lend(machine, peer, total);
                }
            }
            Frame::Share(share) => self.write_share(machine, peer, share),
            Frame::Wrote { ticket, succeeded } => {
                let (fetches, shared) = (&self.pairs.work(peer).fetches, Stage::Shared { ticket });
                if let Some(index) = fetches.iter().position(|fetch| fetch.stage == shared) {
                    let stage =
                        if succeeded { Stage::Whole } else { Stage::Pulled { position: 0 } };
                    self.enter(machine, peer, index, stage);
                }
            }
            Frame::Pull { id, length } => {
                let work = self.pairs.work(peer);
                let rest = work.announced_part(&mut self.unpaid, id, (0, length));
                let total = work.announced[&id].payload.length;
                self.enqueue(machine, peer, Outgoing::Pulled { id, rest, total });
            }
            Frame::Done { id } => {
                let work = self.pairs.work(peer);
                work.release_lead(id);
                let message = work.announced.remove(&id).expect("it was announced");
                // The receiver of a long one may have taken over.
                if message.payload.length > self.layout.geometry.push_limit_bytes {
                    work.backlog.retain(
                        |it| !matches!(it, Outgoing::Pulled { id: other, .. } if *other == id),
                    );
                }
                self.unpaid.finish(machine, message);
            }
            _ => self.act_on_loan(machine, peer, frame),
        }
    }

    fn write_share(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer, share: Share) {
        let Share { id, ticket, buffer, start, length } = share;
        if self.pairs[peer].is_remote
            || !machine.replace(machine.segment(peer) + Layout::CLAIM, ticket, 0)
        {
            return;
        }
        let work = self.pairs.work(peer);
        let part = work.announced_part(&mut self.unpaid, id, (start, length));
        let total = work.announced[&id].payload.length;
        let succeeded = machine.write_peer(peer, part.address, buffer + start, length).is_ok();
        self.count_copy(total, if succeeded { length } else { 0 });
        self.reply(machine, peer, Frame::Wrote { ticket, succeeded }, None);
    }

    pub(super) fn fetch(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        (id, source): (TransferId, Address),
        target: Target<C>,
        is_polling: bool,
    ) {
        // A program that has only posted its receive may now compute, while the sender waits.
        let is_by_choice = is_polling
            && target.stored.length > self.layout.geometry.push_limit_bytes
            && source != 0
            && peer != self.me
            && !self.pairs[peer].is_remote
            && machine.prefers_frames(target.stored.length);
        let work = self.pairs.work(peer);
        work.fetches.push_back(Fetch { id, source, target, stage: Stage::Due, is_by_choice });
        let index = work.fetches.len() - 1;
        let stage = if is_by_choice {
            (work.may_take_over, work.silent_since) = (true, None);
            self.mark_busy(peer);
            Stage::Pulled { position: 0 }
        } else {
            self.copy_directly(machine, peer, index)
        };
        self.enter(machine, peer, index, stage);
    }

    /// Reads the rest of a message whose pieces have stopped coming, and says whether there was one.
    pub(super) fn take_over(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
    ) -> bool {
        let is_remote = self.pairs[peer].is_remote;
        let work = self.pairs.work(peer);
        if !work.may_take_over {
            return false;
        }
        let chosen = work.fetches.iter_mut().enumerate().find(|(_, fetch)| fetch.is_by_choice);
        let Some((index, fetch)) = chosen.filter(|_| !is_remote) else {
            work.may_take_over = false;
            return false;
        };
        let Fetch { source, target, stage: Stage::Pulled { position }, .. } = *fetch else {
            unreachable!("a fetch by choice is pulled until it is whole")
        };
        let rest = target.window(position, target.stored.length);
        if !machine.has_stalled(&mut work.silent_since, rest.length) || !machine.is_present(peer) {
            return false;
        }
        fetch.is_by_choice = false;
        if machine.read_peer(peer, rest.address, source + position, rest.length).is_ok() {
            self.count_copy(target.total(), rest.length);
            self.enter(machine, peer, index, Stage::Whole);
        }
        true
    }

    /// Tries again the fetches that are due, and says whether any got further.
    pub(super) fn start_fetches(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
    ) -> bool {
        let (mut moved, mut index) = (false, 0);
        while self.pairs.work(peer).may_have_due_fetch {
            let work = self.pairs.work(peer);
            let Some(skipped) = work.fetches.range(index..).position(Fetch::is_due) else {
                work.may_have_due_fetch = false;
                break;
            };
            index += skipped;
            let stage = self.copy_directly(machine, peer, index);
            if stage == Stage::Due {
                break;
            }
            self.enter(machine, peer, index, stage);
            moved = true;
        }
        moved
    }

    pub(super) fn mark_fetch_due(&mut self, peer: Peer) {
        self.pairs.work(peer).may_have_due_fetch = true;
        self.mark_busy(peer);
    }

    fn copy_directly(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        index: usize,
    ) -> Stage {
        let Fetch { id, source, target, .. } = self.pairs.work(peer).fetches[index];
        let Region { address: buffer, length } = target.stored;
        if length == 0 {
            return Stage::Whole;
        }
        if self.pairs[peer].is_remote {
            return Stage::Streamed { position: 0, promised: 0 };
        }
        if source == 0 {
            return Stage::Pulled { position: 0 };
        }
        if peer == self.me {
            machine.copy(buffer, source, length);
            self.count_copy(target.total(), length);
            return Stage::Whole;
        }
        if !machine.is_present(peer) {
            return Stage::Due;
        }
        let mut read_bytes = 0;
        let mut read = |machine: &mut _, (start, length): (usize, usize)| {
            Machine::read_peer(machine, peer, buffer + start, source + start, length)
                .inspect(|()| read_bytes += length)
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
        let outcome = match self.invite(machine, peer, share, length) {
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
        self.count_copy(target.total(), read_bytes);
        // If the sender is writing its share, it finishes that before it sees the `Pull`.
        outcome.unwrap_or(Stage::Pulled { position: 0 })
    }

    /// Returns the claim word, unless the sender is not worth inviting or there is no room to.
    fn invite(
        &mut self,
        machine: &mut impl Machine,
        peer: Peer,
        share: Share,
        total: usize,
    ) -> Option<Address> {
        // A sender with a long message of ours to fetch has as much to do as we have.
        let is_exchange = !self.pairs.work(peer).announced.is_empty();
        (total >= LEAST_SHARED_BYTES && !is_exchange).then(|| self.writer(machine, peer))?;
        self.has_room(machine, peer, 0).then_some(())?;
        machine.admit(peer);
        machine.store(self.segment + Layout::CLAIM, share.ticket);
        self.post(machine, peer, &Frame::Share(share));
        self.pass_on(machine, peer);
        Some(self.segment + Layout::CLAIM)
    }

    /// Takes the next bytes of a long message, which this makes `copies` of on the receiver's side.
    pub(super) fn take_piece(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        id: TransferId,
        payload: Region,
        copies: usize,
    ) {
        let work = self.pairs.work(peer);
        work.silent_since = None;
        // It was taken over.
        if !work.fetches.iter().any(|fetch| fetch.id == id) {
            return;
        }
        let window = work.bulk_window(id, payload.length);
        machine.copy_piece(window.address, payload.address, window.length);
        self.advance_fetch(machine, peer, id, payload.length, copies);
    }

    /// The next `count` bytes of a long message are in place.
    pub(super) fn advance_fetch(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        id: TransferId,
        count: usize,
        copies: usize,
    ) {
        let work = self.pairs.work(peer);
        let (index, position) = work.asked_fetch(id);
        *position += count;
        let (position, target) = (*position, work.fetches[index].target);
        self.count_copy(target.total(), copies * count);
        if position == target.stored.length {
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
        let fetches = &mut self.pairs.work(peer).fetches;
        fetches[index].stage = stage;
        let Fetch { id, target, .. } = fetches[index];
        match stage {
            Stage::Due => self.mark_fetch_due(peer),
            Stage::Shared { .. } => {}
            Stage::Streamed { .. } => self.mark_wanting(peer, index),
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
