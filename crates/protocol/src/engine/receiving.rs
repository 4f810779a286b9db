//! Takes frames off the lanes, and serves receives.
//!
//! A frame is always consumed, whether or not a receive waits for it. So a lane is never blocked
//! by a message that nobody wants yet, and a snapshot has nothing to save on this side.

use super::Engine;
use crate::frame::{Chunk, Frame, TINY_OFFSET};
use crate::matching::{Body, Held, Target};
use crate::{
    Address, Completion, Envelope, Machine, News, Outcome, Peer, Receive, Region, Selector,
};

/// The most frames taken from one lane before the others get a turn.
const BATCH_FRAMES: usize = 32;

/// A message of which more frames are on their way.
#[derive(Clone)]
pub(super) enum Pushed<C> {
    Expected {
        target: Target<C>,
        position: usize,
        total: usize,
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
    #[inline]
    pub fn receive(&mut self, machine: &mut impl Machine<Context = C>, receive: Receive<C>) {
        let mut posted = self.matcher.prepare(receive);
        while let Some((held, target, is_used_up)) = self.matcher.satisfy(&mut posted) {
            self.deliver(machine, held, target);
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
        self.deliver(machine, held, target);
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
        self.matcher.clear(endpoint);
    }

    fn deliver(&mut self, machine: &mut impl Machine<Context = C>, held: Held, target: Target<C>) {
        match held.body {
            Body::Here(bytes) => {
                machine.write(target.stored.address, &bytes[..target.stored.length]);
                machine.complete(self.matcher.finish(&target));
            }
            Body::AtSender { id, address, .. } => {
                self.fetch(machine, held.peer, id, address, target)
            }
        }
    }

    /// Acts on the frame in `slot` of a reader's lane, and on some that follow it.
    #[inline(never)]
    pub(super) fn drain(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        reader: usize,
        mut slot: Address,
    ) {
        for _ in 0..BATCH_FRAMES {
            let wants_more = self.act(machine, reader, slot, None);
            let reader = &mut self.readers[reader];
            reader.consume(machine, &self.epochs);
            match wants_more.then(|| reader.peek(machine, &mut self.epochs)).flatten() {
                Some(next) => slot = next,
                None => break,
            }
        }
        machine.wake(self.readers[reader].peer, News::Acknowledgements);
    }

    /// Returns false after serving the last posted receive: the next message is better left in the
    /// lane, from where its own receive can take it with one copy.
    ///
    /// A frame that came over a connection has its payload `apart` from any lane.
    #[inline(always)]
    pub(super) fn act(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        reader: usize,
        slot: Address,
        apart: Option<Address>,
    ) -> bool {
        let reader = &mut self.readers[reader];
        let peer = reader.peer;
        let mut locate = |chunk: Chunk| match apart {
            Some(address) => Region { address, length: chunk.length },
            None => reader.locate(chunk),
        };
        let (envelope, total, payload) = match Frame::read(machine, slot) {
            Frame::Tiny { envelope, length } => {
                (envelope, length, Region { address: slot + TINY_OFFSET, length })
            }
            Frame::Push { envelope, total, chunk } => (envelope, total, locate(chunk)),
            Frame::More { chunk } => {
                let payload = locate(chunk);
                return self.take_more(machine, peer, payload);
            }
            Frame::Piece { id, chunk } => {
                let payload = locate(chunk);
                self.take_piece(machine, peer, id, payload);
                return true;
            }
            frame => {
                self.act_on_long(machine, peer, frame);
                return true;
            }
        };
        let pushed = match self.matcher.arrive(peer, envelope, total) {
            Some(target) if payload.length == total => {
                machine.copy(target.stored.address, payload.address, target.stored.length);
                machine.complete(self.matcher.finish(&target));
                return self.matcher.expects_more(&envelope);
            }
            Some(target) => Pushed::Expected { target, position: 0, total },
            None => Pushed::Unexpected { envelope, bytes: Vec::with_capacity(total), total },
        };
        self.pairs[peer].pushed = Some(pushed);
        self.take_more(machine, peer, payload)
    }

    fn take_more(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        payload: Region,
    ) -> bool {
        let pushed = &mut self.pairs[peer].pushed;
        match pushed.as_mut().expect("`More` follows `Push`") {
            Pushed::Expected { target, position, total } => {
                let window = target.window(*position, payload.length);
                machine.copy(window.address, payload.address, window.length);
                *position += payload.length;
                if position == total {
                    machine.complete(self.matcher.finish(target));
                    *pushed = None;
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
                }
            }
        }
        true
    }

    /// Gives a message to its receive, or holds it.
    pub(super) fn offer(&mut self, machine: &mut impl Machine<Context = C>, held: Held) {
        match self.matcher.arrive(held.peer, held.envelope, held.length()) {
            Some(target) => self.deliver(machine, held, target),
            None => self.matcher.hold(held),
        }
    }
}
