//! Peers on other nodes, whose frames travel over a connection.
//!
//! Frames for such a peer are posted in a lane of this rank's own segment, and written from there.
//! So they are kept, saved and restored as on shared memory, and a pair can change its link at any
//! restore. A new connection needs no handshake: the sender starts again from the last
//! acknowledgement that it has heard, and the receiver skips the frames that it has had.

mod input;
mod lead;
mod output;

use self::input::Input;
use self::output::Output;
use super::{Engine, Pair};
use crate::epoch::Sequence;
use crate::ring::Writer;
use crate::safeguard::Safeguard;
use crate::{Epoch, Machine, Peer};

/// A pair's traffic over its connections. None of it outlasts an incarnation.
#[derive(Clone)]
pub(super) struct Stream {
    is_connected: bool,
    /// Whether the peer is listed in `Engine::pending`.
    is_pending: bool,
    /// The epoch in which the peer said that it has no endpoint left.
    pub closed_in: Option<Epoch>,
    input: Input,
    output: Output,
}

impl Stream {
    /// Does not allocate.
    pub fn restore(&mut self, writer: Option<&Writer>) {
        (self.is_connected, self.is_pending, self.closed_in) = (false, false, None);
        self.input = Input::default();
        self.output.restore(acknowledged(writer));
    }
}

fn acknowledged(writer: Option<&Writer>) -> Sequence {
    writer.map_or(Sequence::FIRST, Writer::acknowledged)
}

impl<C> Pair<C> {
    fn stream(&mut self) -> &mut Stream {
        self.stream.get_or_insert_with(|| {
            Box::new(Stream {
                is_connected: false,
                is_pending: false,
                closed_in: None,
                input: Input::default(),
                output: Output::new(acknowledged(self.writer.as_ref())),
            })
        })
    }
}

impl<C: Copy> Engine<C> {
    /// The machine has a new connection to `peer`, in place of any other.
    pub fn connected(&mut self, peer: Peer) {
        let pair = &mut self.pairs[peer];
        pair.fetches.iter_mut().for_each(super::long::Fetch::ask_again);
        let stream = pair.stream();
        stream.is_connected = true;
        stream.input = Input::default();
        stream.output.start_again(Safeguard::GapsAreSentAgain.holds());
        self.mark_pending(peer);
    }

    /// The connection has ended; `by_peer` if the peer is sure to know that.
    pub fn disconnected(&mut self, machine: &mut impl Machine, peer: Peer, by_peer: bool) {
        let pair = &mut self.pairs[peer];
        let sent = pair.writer.as_ref().map_or(Sequence::FIRST, Writer::sent);
        let stream = pair.stream();
        stream.is_connected = false;
        stream.input = Input::default();
        let is_through =
            stream.closed_in.is_some() || self.is_closed && stream.output.heard() == sent;
        // A peer that does not know may be waiting for an acknowledgement.
        if !by_peer || !is_through {
            machine.dial(peer);
        }
    }

    /// The answer to a call: `peer` closed its last endpoint in `epoch`, and its process has ended.
    pub fn departed(&mut self, peer: Peer, epoch: Epoch) {
        self.pairs[peer].stream().closed_in = Some(epoch);
    }

    /// Whether [`Engine::transmit`] has anything to do. The engine writes to connections only
    /// there, so that its owner decides how much goes into one write.
    #[inline]
    pub fn has_untransmitted(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Writes what the connections will take, and says whether they took anything.
    pub fn transmit(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        if self.was_restored {
            self.resume(machine);
        }
        let mut moved = false;
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain(|&peer| {
            let has_more = if self.pairs[peer].stream().is_connected {
                self.write_out(machine, peer, &mut moved)
            } else {
                machine.dial(peer);
                false
            };
            self.pairs[peer].stream().is_pending = has_more;
            has_more
        });
        self.pending = pending;
        moved
    }

    /// Whether a peer may run out of room unless [`Engine::acknowledge`] is called. The owner first
    /// gives the program a moment to send something that the acknowledgement can travel with.
    #[inline]
    pub fn owes_acknowledgements(&self) -> bool {
        !self.owed.is_empty()
    }

    pub fn acknowledge(&mut self) {
        while let Some(peer) = self.owed.pop() {
            if self.pairs[peer].stream().is_connected {
                self.mark_pending(peer);
            }
        }
    }

    #[inline(never)]
    pub(super) fn mark_pending(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.pairs[peer].stream().is_pending, true) {
            self.pending.push(peer);
        }
    }

    pub(super) fn mark_wanting(&mut self, peer: Peer) {
        self.pairs[peer].stream().output.has_wants = true;
        self.mark_pending(peer);
    }

    /// Tells every connected peer whether this rank has closed.
    pub(super) fn spread_status(&mut self) {
        for peer in 0..self.pairs.len() {
            if let Some(stream) = self.pairs[peer].stream.as_mut().filter(|it| it.is_connected) {
                stream.output.owes_status = true;
                self.mark_pending(peer);
            }
        }
    }
}
