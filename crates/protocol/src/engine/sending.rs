//! Turns messages and replies into frames, and keeps those for which the lane has no room yet.

use super::Engine;
use super::long::Announced;
use crate::epoch::Epochs;
use crate::frame::{Frame, TINY_BYTES, TransferId};
use crate::matching::Target;
use crate::ring::Writer;
use crate::{Completion, Envelope, Geometry, Machine, Outcome, Peer, Region, Send};

/// The message was not sent. It will fit once the receiver has caught up.
#[derive(Debug, PartialEq, Eq)]
pub struct NoRoom;

#[derive(Clone)]
pub(super) enum Outgoing<C> {
    Pushed { envelope: Envelope, rest: Region, total: usize, context: C },
    Announcement(Frame),
    Pulled { id: TransferId, rest: Region },
}

#[derive(Clone)]
pub(super) struct Reply<C> {
    pub frame: Frame,
    /// Completes once the frame is out. Sooner, and the program might stop calling the provider
    /// while the sender still waits.
    pub finishes: Option<Target<C>>,
}

impl<C: Copy> Engine<C> {
    /// Sends a message of at most one fragment now, or not at all. There is no completion.
    #[inline(always)]
    pub fn inject(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        to: Peer,
        envelope: Envelope,
        payload: Region,
    ) -> Result<(), NoRoom> {
        assert!(payload.length <= self.layout.geometry.least_fragment_bytes);
        let pair = &mut self.pairs[to];
        if pair.has_exited {
            return Ok(());
        }
        let is_next = pair.backlog.is_empty();
        let writer = pair.writer(machine, &self.layout, self.me, to);
        let is_tiny = payload.length <= TINY_BYTES;
        let area_bytes = if is_tiny { 0 } else { payload.length };
        self.is_short_of_room =
            !(is_next && writer.has_room(machine, &mut self.epochs, area_bytes));
        if self.is_short_of_room {
            return Err(NoRoom);
        }
        if is_tiny {
            writer.stage_tiny(machine, payload);
            writer.post(machine, &self.epochs, &Frame::Tiny { envelope, length: payload.length });
        } else {
            let chunk = writer.stage(machine, payload);
            writer.post(
                machine,
                &self.epochs,
                &Frame::Push { envelope, total: chunk.length, chunk },
            );
        }
        self.ring(machine, to);
        Ok(())
    }

    /// The payload must stay as it is until the send completes.
    #[inline]
    pub fn send(&mut self, machine: &mut impl Machine<Context = C>, send: Send<C>) {
        let Send { to, envelope, payload, confirmed, context } = send;
        let is_one_frame =
            !confirmed && payload.length <= self.layout.geometry.least_fragment_bytes;
        if self.pairs[to].has_exited
            || is_one_frame && self.inject(machine, to, envelope, payload).is_ok()
        {
            machine.complete(Completion { context, outcome: Outcome::Sent });
        } else {
            self.send_in_steps(machine, send);
        }
    }

    fn send_in_steps(&mut self, machine: &mut impl Machine<Context = C>, send: Send<C>) {
        let Send { to, envelope, payload, confirmed, context } = send;
        let outgoing = if confirmed || payload.length > self.layout.geometry.push_limit_bytes {
            let id = self.next_serial();
            if !self.pairs[to].is_remote {
                machine.admit(to);
            }
            self.pairs[to].announced.push_back(Announced { id, payload, context });
            let Region { address, length: total } = payload;
            Outgoing::Announcement(Frame::Announce { envelope, total, id, address })
        } else {
            Outgoing::Pushed { envelope, rest: payload, total: payload.length, context }
        };
        self.enqueue(machine, to, outgoing);
    }

    pub(super) fn enqueue(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        outgoing: Outgoing<C>,
    ) {
        self.pairs[peer].backlog.push_back(outgoing);
        self.flush(machine, peer);
    }

    pub(super) fn reply(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        frame: Frame,
        finishes: Option<Target<C>>,
    ) {
        self.pairs[peer].replies.push_back(Reply { frame, finishes });
        self.flush(machine, peer);
    }

    /// Posts as much as fits, and says whether anything did.
    pub(super) fn flush(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> bool {
        let pair = &mut self.pairs[peer];
        if pair.has_exited {
            return self.write_off(machine, peer);
        }
        pair.writer(machine, &self.layout, self.me, peer);
        let writer = pair.writer.as_mut().expect("it was just opened");
        let mut moved = false;
        while !pair.replies.is_empty() && writer.has_room_for_control(machine, &mut self.epochs) {
            let reply = pair.replies.pop_front().expect("there is one");
            writer.post(machine, &self.epochs, &reply.frame);
            if let Some(target) = reply.finishes {
                machine.complete(self.matcher.finish(&target));
            }
            moved = true;
        }
        let geometry = &self.layout.geometry;
        while let Some(outgoing) = pair.backlog.front_mut() {
            let Ok(is_finished) = outgoing.step(machine, writer, &mut self.epochs, geometry) else {
                break;
            };
            moved = true;
            if is_finished {
                outgoing.complete(machine);
                pair.backlog.pop_front();
            }
        }
        if pair.has_unsent() {
            self.mark_busy(peer);
        }
        if moved {
            self.is_short_of_room = false;
            self.ring(machine, peer);
        }
        moved
    }

    /// Frames to a rank that has exited count as acknowledged.
    #[cold]
    fn write_off(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> bool {
        let pair = &mut self.pairs[peer];
        let moved = pair.has_unsent() || !pair.announced.is_empty();
        for target in pair.replies.drain(..).filter_map(|reply| reply.finishes) {
            machine.complete(self.matcher.finish(&target));
        }
        pair.backlog.drain(..).for_each(|outgoing| outgoing.complete(machine));
        for Announced { context, .. } in pair.announced.drain(..) {
            machine.complete(Completion { context, outcome: Outcome::Sent });
        }
        moved
    }
}

impl<C: Copy> Outgoing<C> {
    /// Posts one frame, and says whether it was the last.
    fn step(
        &mut self,
        machine: &mut impl Machine,
        writer: &mut Writer,
        epochs: &mut Epochs,
        geometry: &Geometry,
    ) -> Result<bool, NoRoom> {
        let mut cut = |rest: &mut Region, fragment_bytes| {
            let length = rest.length.min(fragment_bytes);
            if !writer.has_room(machine, epochs, length) {
                return Err(NoRoom);
            }
            let chunk = writer.stage(machine, Region { address: rest.address, length });
            *rest = Region { address: rest.address + length, length: rest.length - length };
            Ok(chunk)
        };
        let (frame, left) = match self {
            Self::Pushed { envelope, rest, total, .. } => {
                let (total, is_begun) = (*total, rest.length < *total);
                let chunk = cut(rest, geometry.fragment_bytes(total))?;
                if is_begun {
                    (Frame::More { chunk }, rest.length)
                } else {
                    (Frame::Push { envelope: *envelope, total, chunk }, rest.length)
                }
            }
            Self::Pulled { id, rest } => (
                Frame::Piece { id: *id, chunk: cut(rest, geometry.most_fragment_bytes)? },
                rest.length,
            ),
            Self::Announcement(frame) => {
                (writer.has_room(machine, epochs, 0).then_some(*frame).ok_or(NoRoom)?, 0)
            }
        };
        writer.post(machine, epochs, &frame);
        Ok(left == 0)
    }

    fn complete(&self, machine: &mut impl Machine<Context = C>) {
        if let Self::Pushed { context, .. } = *self {
            machine.complete(Completion { context, outcome: Outcome::Sent });
        }
    }
}
