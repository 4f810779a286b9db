//! Turns messages and replies into frames, and keeps those for which the lane has no room yet.

use super::Engine;
use super::long::{Announced, Keeping};
use super::pair::Work;
use crate::credit::cost;
use crate::frame::{Chunk, Frame, TINY_BYTES, TransferId};
use crate::matching::Target;
use crate::safeguard::Safeguard;
use crate::writer::{Route, Writer};
use crate::{Class, Completion, Envelope, Machine, News, Outcome, Peer, Region, Send};

/// The message was not sent. It will fit once the receiver has caught up.
#[derive(Debug, PartialEq, Eq)]
pub struct NoRoom;

#[derive(Clone, Copy, Hash)]
pub(super) enum Outgoing<C> {
    Pushed { envelope: Envelope, rest: Region, total: usize, context: C },
    Announcement(Frame),
    Pulled { id: TransferId, rest: Region, total: usize },
}

#[derive(Clone, Hash)]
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
        if self.pairs[to].has_exited {
            return Ok(());
        }
        if !self.has_credit(machine, to, payload.length) {
            return self.inject_unpaid(machine, to, envelope, payload);
        }
        self.push_whole(machine, to, envelope, payload)
    }

    /// The payload must stay as it is until the send completes.
    #[inline(always)]
    pub fn send(&mut self, machine: &mut impl Machine<Context = C>, send: Send<C>) {
        let Send { to, envelope, payload, confirmed, context } = send;
        let geometry = &self.layout.geometry;
        let is_pushed = !confirmed && payload.length <= geometry.push_limit_bytes;
        let is_one_frame = payload.length <= geometry.least_fragment_bytes;
        if self.pairs[to].has_exited
            || is_pushed
                && self.has_credit(machine, to, payload.length)
                && is_one_frame
                && self.push_whole(machine, to, envelope, payload).is_ok()
        {
            machine.complete(Completion { context, outcome: Outcome::Sent });
        } else {
            self.send_in_steps(machine, send, is_pushed);
        }
    }

    /// Looks for credit that has come back before it says no: a program may send and never poll.
    #[inline(always)]
    fn has_credit(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        to: Peer,
        length: usize,
    ) -> bool {
        cost(length) <= self.pairs[to].account.credit || {
            self.look_for_credit(machine, to);
            cost(length) <= self.pairs[to].account.credit
        }
    }

    #[cold]
    fn look_for_credit(&mut self, machine: &mut impl Machine<Context = C>, to: Peer) {
        if self.pairs[to].is_connected {
            self.absorb(machine, to);
        } else {
            self.end_lull();
            self.progress(machine);
        }
    }

    /// Whether a message to `peer` can be posted at once, with `bytes` in the area.
    #[inline(always)]
    fn is_ready(&mut self, machine: &mut impl Machine, peer: Peer, bytes: usize) -> bool {
        if self.pairs[peer].writer().is_none() {
            self.make_way(machine);
            self.pairs.open_writer(machine, &self.layout, peer);
        }
        let Work { writer: Some(writer), backlog, .. } = self.pairs.work(peer) else {
            unreachable!("it was just opened")
        };
        writer.choose_route(machine, &mut self.epochs, &self.layout, peer);
        let is_ready = backlog.is_empty() && writer.has_room(machine, &mut self.epochs, bytes);
        self.is_short_of_room = !is_ready;
        is_ready
    }

    #[inline(always)]
    fn push_whole(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        to: Peer,
        envelope: Envelope,
        payload: Region,
    ) -> Result<(), NoRoom> {
        let (total, is_tiny) = (payload.length, payload.length <= TINY_BYTES);
        if !self.is_ready(machine, to, if is_tiny { 0 } else { total }) {
            return Err(NoRoom);
        }
        let (work, account) = self.pairs.parts(to);
        let writer = work.writer.as_mut().expect("it is ready");
        let credit = account.take_units();
        let class = if is_tiny {
            writer.stage_tiny(machine, payload);
            writer.post(machine, &self.epochs, &Frame::Tiny { envelope, length: total }, credit);
            Class::Tiny
        } else {
            let chunk = writer.stage(machine, payload);
            writer.post(machine, &self.epochs, &Frame::Push { envelope, total, chunk }, credit);
            account.credit -= cost(total);
            Class::Short
        };
        self.counters.count_sent(class, total);
        self.counters.count_copy(class, total);
        if matches!(writer.route(), Route::Ring(_)) {
            machine.wake(to, News::Frames);
        } else {
            self.pass_on(machine, to);
        }
        Ok(())
    }

    #[cold]
    fn inject_unpaid(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        to: Peer,
        envelope: Envelope,
        payload: Region,
    ) -> Result<(), NoRoom> {
        if !self.is_ready(machine, to, 0) {
            return Err(NoRoom);
        }
        self.counters.count_sent(Class::Short, payload.length);
        let announcement = self.keep_unpaid(machine, to, (envelope, payload), None);
        self.enqueue(machine, to, Outgoing::Announcement(announcement));
        Ok(())
    }

    #[inline(never)]
    fn send_in_steps(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        send: Send<C>,
        is_pushed: bool,
    ) {
        let Send { to, envelope, payload, context, .. } = send;
        let Region { address, length: total } = payload;
        if self.pairs[to].work.is_none() {
            self.make_way(machine);
        }
        self.counters.count_sent(Class::of(&self.layout.geometry, total), total);
        let outgoing = if is_pushed {
            Outgoing::Pushed { envelope, rest: payload, total, context }
        } else {
            let (id, keeping) = (self.next_serial(), Keeping::Lent(context));
            self.keep_announced(machine, to, id, Announced { payload, keeping });
            let lacks_credit = false;
            Outgoing::Announcement(Frame::Announce { envelope, total, id, address, lacks_credit })
        };
        self.enqueue(machine, to, outgoing);
    }

    pub(super) fn keep_announced(
        &mut self,
        machine: &mut impl Machine,
        peer: Peer,
        id: TransferId,
        message: Announced<C>,
    ) {
        if !self.pairs[peer].is_remote {
            machine.admit(peer);
        }
        self.pairs.work(peer).announced.insert(id, message);
    }

    pub(super) fn enqueue(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        outgoing: Outgoing<C>,
    ) {
        self.pairs.work(peer).backlog.push_back(outgoing);
        self.flush(machine, peer);
    }

    pub(super) fn reply(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        frame: Frame,
        finishes: Option<Target<C>>,
    ) {
        self.pairs.work(peer).replies.push_back(Reply { frame, finishes });
        self.flush(machine, peer);
    }

    /// The writer, on the best route that it can take now.
    pub(super) fn writer(&mut self, machine: &mut impl Machine, peer: Peer) -> &mut Writer {
        if self.pairs[peer].writer().is_none() {
            self.pairs.open_writer(machine, &self.layout, peer);
        }
        let writer = self.pairs.work(peer).writer.as_mut().expect("it was just opened");
        writer.choose_route(machine, &mut self.epochs, &self.layout, peer);
        writer
    }

    /// Whether the open writer has room for a frame of a message, with `bytes` in the area.
    pub(super) fn has_room(&mut self, machine: &impl Machine, peer: Peer, bytes: usize) -> bool {
        let writer = self.pairs.work(peer).writer.as_mut();
        writer.is_some_and(|writer| writer.has_room(machine, &mut self.epochs, bytes))
    }

    /// Posts a frame for which the open writer has room. One for a mailbox goes on at once, so that
    /// the receiver copies one fragment while the sender copies the next.
    pub(super) fn post(&mut self, machine: &mut impl Machine, peer: Peer, frame: &Frame) {
        let (work, account) = self.pairs.parts(peer);
        let writer = work.writer.as_mut().expect("it has room");
        writer.post(machine, &self.epochs, frame, account.take_units());
        writer.deposit(machine, &self.layout, peer);
    }

    /// Sends the frames that have been posted for `peer` on their way, or lets it know of them.
    #[inline(never)]
    pub(super) fn pass_on(&mut self, machine: &mut impl Machine, peer: Peer) {
        if self.pairs[peer].is_remote {
            return self.mark_pending(peer);
        }
        let writer = self.pairs.work(peer).writer.as_mut().expect("it has posted");
        writer.deposit(machine, &self.layout, peer);
        machine.wake(peer, News::Frames);
        if writer.has_undeposited() {
            self.has_undeposited = true;
            self.mark_busy(peer);
            machine.call_for_help();
        }
    }

    /// Posts as much as fits, and says whether anything did.
    pub(super) fn flush(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> bool {
        if self.pairs[peer].has_exited {
            return self.write_off(machine, peer);
        }
        let work = self.pairs.work(peer);
        let writer = work.writer.as_mut();
        let mut moved = writer.is_some_and(|writer| writer.deposit(machine, &self.layout, peer));
        if work.has_unsent() {
            self.writer(machine, peer);
            while self.post_reply(machine, peer) || self.post_outgoing(machine, peer).is_some() {
                moved = true;
            }
            if self.pairs.work(peer).has_unsent() {
                self.mark_busy(peer);
            }
        }
        if moved {
            self.is_short_of_room = false;
            self.pass_on(machine, peer);
        }
        moved
    }

    fn post_reply(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> bool {
        let Work { writer: Some(writer), replies, .. } = self.pairs.work(peer) else {
            return false;
        };
        let has_room = |_: &mut _| writer.has_room_for_control(machine, &mut self.epochs);
        let Some(Reply { frame, finishes }) = replies.pop_front_if(has_room) else { return false };
        self.post(machine, peer, &frame);
        if let Some(target) = finishes {
            machine.complete(self.matcher.finish(&target));
        }
        true
    }

    /// Posts one frame of the oldest message in the backlog, if there is room.
    fn post_outgoing(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> Option<()> {
        let (work, account) = self.pairs.parts(peer);
        let (mut outgoing, credit) = (*work.backlog.front()?, account.credit);
        let geometry = self.layout.geometry;
        let (frame, left) = match &mut outgoing {
            // Credit is looked at only now, as some may have come back while the message waited.
            Outgoing::Pushed { envelope, rest, total, context }
                if rest.length == *total && cost(*total) > credit =>
            {
                let may_announce = Safeguard::SendersWithoutCreditAnnounce.holds();
                (may_announce && self.has_room(machine, peer, 0)).then_some(())?;
                (self.keep_unpaid(machine, peer, (*envelope, *rest), Some(*context)), 0)
            }
            Outgoing::Pushed { envelope, rest, total, context } => {
                let (total, is_begun) = (*total, rest.length < *total);
                let chunk = self.cut(machine, peer, rest, total, geometry.fragment_bytes(total))?;
                if rest.length == 0 {
                    machine.complete(Completion { context: *context, outcome: Outcome::Sent });
                }
                if is_begun {
                    (Frame::More { chunk }, rest.length)
                } else {
                    self.pairs[peer].account.credit -= cost(total);
                    (Frame::Push { envelope: *envelope, total, chunk }, rest.length)
                }
            }
            Outgoing::Pulled { id, rest, total } => {
                let chunk = self.cut(machine, peer, rest, *total, geometry.most_fragment_bytes)?;
                (Frame::Piece { id: *id, chunk }, rest.length)
            }
            Outgoing::Announcement(frame) => {
                (self.has_room(machine, peer, 0).then_some(*frame)?, 0)
            }
        };
        self.post(machine, peer, &frame);
        let backlog = &mut self.pairs.work(peer).backlog;
        if left == 0 {
            backlog.pop_front();
        } else {
            backlog[0] = outgoing;
        }
        Some(())
    }

    /// Stages the next fragment of a message of `total` bytes, if there is room.
    fn cut(
        &mut self,
        machine: &mut impl Machine,
        peer: Peer,
        rest: &mut Region,
        total: usize,
        fragment_bytes: usize,
    ) -> Option<Chunk> {
        let length = rest.length.min(fragment_bytes);
        self.has_room(machine, peer, length).then_some(())?;
        let writer = self.pairs.work(peer).writer.as_mut()?;
        let chunk = writer.stage(machine, Region { address: rest.address, length });
        *rest = Region { address: rest.address + length, length: rest.length - length };
        self.count_copy(total, length);
        Some(chunk)
    }

    /// Frames to a rank that has exited count as acknowledged.
    #[cold]
    fn write_off(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> bool {
        let work = self.pairs.work(peer);
        let moved = work.has_unsent() || !work.announced.is_empty();
        for target in work.replies.drain(..).filter_map(|reply| reply.finishes) {
            machine.complete(self.matcher.finish(&target));
        }
        for outgoing in work.backlog.drain(..) {
            if let Outgoing::Pushed { context, .. } = outgoing {
                machine.complete(Completion { context, outcome: Outcome::Sent });
            }
        }
        for message in std::mem::take(&mut work.announced).into_values() {
            self.unpaid.finish(machine, message);
        }
        moved
    }
}
