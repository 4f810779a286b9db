//! Takes frames off the lanes, and serves receives.
//!
//! A frame is always consumed, whether or not a receive waits for it: its credit has paid for the
//! room. So a lane is never blocked by a message that nobody wants yet, and a snapshot has nothing
//! to save on this side.

use super::Engine;
use crate::credit::cost;
use crate::epoch::Sequence;
use crate::frame::{Chunk, Frame, TINY_OFFSET};
use crate::matching::{Body, Held, Target};
use crate::{
    Address, Class, Completion, Envelope, Machine, News, Outcome, Peer, Receive, Region, Selector,
};

/// The most frames taken from one lane before the others get a turn.
const BATCH_FRAMES: usize = 32;

/// MPI polls once or twice more before it returns from a receive. A message that came then would be
/// copied aside, although its own receive is about to be posted.
const LULL_POLLS: u8 = 2;

/// Where a frame's payload is.
#[derive(Clone, Copy)]
pub(super) enum Arrival {
    /// In the ring of that reader.
    Ring(usize),
    /// In the mailbox or the inbox, to which it has been copied from its sender's lane.
    Passed(Address),
}

/// A message of which more frames are on their way.
#[derive(Clone, Hash)]
pub(super) enum Pushed<C> {
    Expected {
        target: Target<C>,
        position: usize,
    },
    /// It is matched again when it is whole.
    Unexpected {
        envelope: Envelope,
        bytes: Vec<u8>,
        total: usize,
    },
}

impl<C: Copy> Engine<C> {
    /// The buffer belongs to the engine until the receive's last completion.
    #[inline(always)]
    pub fn receive(&mut self, machine: &mut impl Machine<Context = C>, receive: Receive<C>) {
        self.end_lull();
        if !self.matcher.post_at_once(receive) {
            // Built anew, so that the common case need not go through the stack.
            self.receive_held(
                machine,
                Receive { selector: Selector { ..receive.selector }, ..receive },
            );
        }
    }

    #[inline(never)]
    fn receive_held(&mut self, machine: &mut impl Machine<Context = C>, receive: Receive<C>) {
        let mut posted = self.matcher.prepare(receive);
        while let Some((held, target, is_used_up)) = self.matcher.satisfy(&mut posted) {
            self.deliver(machine, held, target, false);
            if is_used_up {
                return;
            }
        }
        self.matcher.post(posted);
    }

    /// The envelope and length of the message that a receive would take now. With a key to `claim`
    /// it under, only [`Engine::receive_claimed`] can have that message.
    pub fn peek(&mut self, selector: &Selector, claim: Option<usize>) -> Option<(Envelope, usize)> {
        let found = self.matcher.peek(selector).map(|held| (held.envelope, held.length()))?;
        if let Some(key) = claim {
            self.matcher.claim(selector, key);
        }
        Some(found)
    }

    /// Returns false if nothing is claimed under `key`.
    pub fn receive_claimed(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        key: usize,
        buffer: Region,
        context: C,
    ) -> bool {
        let Some(held) = self.matcher.take_claimed(key) else { return false };
        let target = Target::new(context, buffer, held.envelope, held.length());
        self.deliver(machine, held, target, false);
        true
    }

    /// Cancels a receive that has no message yet, and says whether there was one.
    pub fn cancel(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        endpoint: u8,
        wanted: impl Fn(&C) -> bool,
    ) -> bool {
        let Some(context) = self.matcher.cancel(endpoint, wanted) else { return false };
        machine.complete(Completion { context, outcome: Outcome::Cancelled });
        true
    }

    /// Drops the posted receives and held messages of an endpoint, without completions.
    pub fn forget(&mut self, endpoint: u8) {
        for held in self.matcher.clear(endpoint) {
            if let Body::Here(bytes) = held.body {
                let account = &mut self.pairs[held.peer].account;
                account.held -= cost(bytes.len());
                account.release(cost(bytes.len()));
            }
        }
    }

    fn deliver(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        held: Held,
        target: Target<C>,
        is_polling: bool,
    ) {
        match held.body {
            Body::Here(bytes) => {
                machine.write(target.stored.address, &bytes[..target.stored.length]);
                machine.complete(self.matcher.finish(&target));
                self.count_copy(bytes.len(), target.stored.length);
                self.pairs[held.peer].account.held -= cost(bytes.len());
                self.release(machine, held.peer, bytes.len());
                self.spare_buffers.keep(bytes);
            }
            Body::AtSender { id, address, .. } => {
                self.fetch(machine, held.peer, (id, address), target, is_polling)
            }
        }
    }

    /// Acts on the frame in `slot` of a reader's ring, and on some that follow it.
    #[inline(never)]
    pub(super) fn drain_ring(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        reader: usize,
        mut slot: Address,
    ) {
        let peer = self.readers[reader].peer;
        for _ in 0..BATCH_FRAMES {
            let wants_more = self.act(machine, peer, slot, Arrival::Ring(reader));
            let (reader, next) = (&self.readers[reader], self.pairs[peer].consumed);
            reader.acknowledge(machine, &self.epochs, next);
            match wants_more.then(|| reader.peek(machine, &mut self.epochs, next)).flatten() {
                Some(next) => slot = next,
                None => break,
            }
        }
        machine.wake(peer, News::Acknowledgements);
    }

    /// Says whether there was a frame that the rank could act on.
    #[inline(never)]
    pub(super) fn drain_mailbox(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        let (mut frames, mut wants_more) = (0, true);
        while wants_more
            && frames < BATCH_FRAMES
            && let Some(letter) = self.mailbox.peek(machine, &mut self.epochs)
        {
            frames += 1;
            let peer = machine.caller(Frame::caller(machine, letter.slot));
            if let Some(peer) = peer.filter(|peer| self.is_next(*peer, letter.sequence)) {
                wants_more = self.act(machine, peer, letter.slot, Arrival::Passed(letter.payload));
            }
            self.mailbox.consume(machine, &self.epochs, letter);
            if let Some(peer) = peer {
                machine.wake(peer, News::Acknowledgements);
            }
        }
        self.frames_since_review += frames;
        if self.frames_since_review >= self.layout.geometry.frames_per_review {
            self.frames_since_review = 0;
            self.review_rings(machine);
        }
        frames > 0
    }

    /// False for a frame that is sent again, after a restore or a break, and has been had.
    pub(super) fn is_next(&self, peer: Peer, sequence: Sequence) -> bool {
        let expected = self.pairs[peer].consumed;
        assert!(!expected.is_before(sequence), "a link has left out a frame");
        sequence == expected
    }

    /// Consumes the next frame from `peer`. Returns false after serving the last posted receive: the
    /// next message is better left in the lane, from where its own receive takes it with one copy.
    #[inline(always)]
    pub(super) fn act(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        slot: Address,
        arrival: Arrival,
    ) -> bool {
        let pair = &mut self.pairs[peer];
        pair.consumed = pair.consumed.next();
        pair.account.add_units(Frame::credit(machine, slot));
        let mut locate = |chunk: Chunk| match arrival {
            Arrival::Ring(reader) => self.readers[reader].locate(chunk),
            Arrival::Passed(address) => Region { address, length: chunk.length },
        };
        let copies = if matches!(arrival, Arrival::Ring(_)) { 1 } else { 2 };
        let (envelope, total, payload) = match Frame::read(machine, slot) {
            Frame::Tiny { envelope, length } => {
                (envelope, length, Region { address: slot + TINY_OFFSET, length })
            }
            Frame::Push { envelope, total, chunk } => (envelope, total, locate(chunk)),
            Frame::More { chunk } => {
                let payload = locate(chunk);
                self.counters.count_copy(Class::Medium, copies * payload.length);
                return self.take_more(machine, peer, payload);
            }
            Frame::Piece { id, chunk } => {
                let payload = locate(chunk);
                self.take_piece(machine, peer, id, payload, copies);
                return true;
            }
            frame => {
                self.act_on_long(machine, peer, frame);
                return true;
            }
        };
        self.count_copy(total, copies * payload.length);
        match self.matcher.arrive(peer, envelope, total) {
            Some(target) if payload.length == total => {
                machine.copy(target.stored.address, payload.address, target.stored.length);
                machine.complete(self.matcher.finish(&target));
                self.release(machine, peer, total);
                self.expects_more(&envelope)
            }
            target => self.take_first(machine, peer, (envelope, total), payload, target),
        }
    }

    /// Follows the completion of a receive.
    #[inline(always)]
    fn expects_more(&mut self, envelope: &Envelope) -> bool {
        let expects_more = self.matcher.expects_more(envelope);
        if !expects_more {
            self.lull = LULL_POLLS;
        }
        expects_more
    }

    /// Starts on a message that has no receive, or more frames to come.
    #[inline(never)]
    fn take_first(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        (envelope, total): (Envelope, usize),
        payload: Region,
        target: Option<Target<C>>,
    ) -> bool {
        let pushed = if let Some(target) = target {
            self.release(machine, peer, total);
            Pushed::Expected { target, position: 0 }
        } else {
            let account = &mut self.pairs[peer].account;
            account.held += cost(total);
            assert!(account.held + account.owed <= account.share, "a sender overdrew its credit");
            let mut bytes = self.spare_buffers.take(total);
            if payload.length == total {
                machine.append(payload, &mut bytes);
                self.matcher.hold(Held { peer, envelope, body: Body::Here(bytes) });
                return true;
            }
            Pushed::Unexpected { envelope, bytes, total }
        };
        self.pairs.work(peer).pushed = Some(pushed);
        self.take_more(machine, peer, payload)
    }

    fn take_more(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        payload: Region,
    ) -> bool {
        let pushed = &mut self.pairs.work(peer).pushed;
        match pushed.as_mut().expect("`More` follows `Push`") {
            Pushed::Expected { target, position } => {
                let window = target.window(*position, payload.length);
                machine.copy(window.address, payload.address, window.length);
                *position += payload.length;
                if *position == target.total() {
                    let envelope = target.envelope;
                    machine.complete(self.matcher.finish(target));
                    *pushed = None;
                    self.expects_more(&envelope);
                    return false;
                }
            }
            Pushed::Unexpected { envelope, bytes, total } => {
                machine.append(payload, bytes);
                if bytes.len() == *total {
                    let body = Body::Here(std::mem::take(bytes));
                    let held = Held { peer, envelope: *envelope, body };
                    *pushed = None;
                    self.offer(machine, held);
                    // Or else a receiver that once fell behind would hold every message of a burst.
                    return false;
                }
            }
        }
        true
    }

    /// Gives a message to its receive, or holds it.
    pub(super) fn offer(&mut self, machine: &mut impl Machine<Context = C>, held: Held) {
        match self.matcher.arrive(held.peer, held.envelope, held.length()) {
            Some(target) => self.deliver(machine, held, target, true),
            None => self.matcher.hold(held),
        }
    }
}
