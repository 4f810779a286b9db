//! Peers on other nodes, whose frames travel over a connection.
//!
//! Frames for such a peer are posted in a lane of this rank's own, and written from there.
//! So they are kept and restored like those for a mailbox, and a pair can change its link at any
//! restore. A new connection needs no handshake: the sender starts again from the last
//! acknowledgement that it has heard, and the receiver skips the frames that it has had.

mod input;
mod lead;
mod output;

pub(super) use self::input::Inbox;
use self::input::Input;
use self::output::Output;
use super::Engine;
use super::long::Fetch;
use crate::epoch::Sequence;
use crate::safeguard::Safeguard;
use crate::{Epoch, Machine, Peer};

/// A warm pair's traffic over its connections. None of it outlasts an incarnation.
#[derive(Clone, Hash)]
pub(super) struct Stream {
    /// Whether the peer is listed in `Engine::pending`.
    is_pending: bool,
    input: Input,
    /// What was left in the inbox when another peer needed that.
    leftover: Vec<u8>,
    output: Output,
}

impl Stream {
    pub fn new(acknowledged: Sequence) -> Self {
        let (input, output) = (Input::default(), Output::new(acknowledged));
        Self { is_pending: false, input, leftover: Vec::new(), output }
    }

    /// Does not allocate.
    pub fn restore(&mut self, acknowledged: Sequence) {
        self.is_pending = false;
        self.drop_input();
        self.output.restore(acknowledged);
    }

    fn drop_input(&mut self) {
        self.input = Input::default();
        self.leftover.clear();
    }

    /// Has an idle pair exchange the acknowledgements that it has put off. Says whether that needs
    /// a write.
    pub fn settle(&mut self, sent: Sequence, is_acknowledged: bool) -> bool {
        let asks = !is_acknowledged && self.output.ask_about(sent);
        self.output.owes_status |= asks || self.input.has_unacknowledged();
        self.output.owes_status
    }

    /// Whether nothing would be lost with it.
    pub fn is_at_rest(&self) -> bool {
        !self.is_pending && self.input.is_between_frames()
    }

    pub fn close(self, machine: &mut impl Machine) {
        self.output.close(machine);
    }
}

impl<C: Copy> Engine<C> {
    /// The machine has a new connection to `peer`, in place of any other.
    pub fn connected(&mut self, peer: Peer) {
        self.pairs[peer].is_connected = true;
        let work = self.pairs.work(peer);
        work.fetches.iter_mut().for_each(Fetch::ask_again);
        work.stream.drop_input();
        work.stream.output.start_again(Safeguard::GapsAreSentAgain.holds());
        self.mark_pending(peer);
    }

    /// The connection has ended; `by_peer` if the peer is sure to know that.
    pub fn disconnected(&mut self, machine: &mut impl Machine, peer: Peer, by_peer: bool) {
        let pair = &mut self.pairs[peer];
        pair.is_connected = false;
        let (sent, has_closed) = (pair.next_to_send(), pair.closed_in.is_some());
        let work = self.pairs.work(peer);
        work.stream.drop_input();
        let has_said_all = work.stream.output.heard() == sent && work.announced.is_empty();
        // A peer that has closed still hands over the messages that it has copied aside.
        let is_through = work.fetches.is_empty() && (has_closed || self.is_closed && has_said_all);
        // A peer that does not know may be waiting for an acknowledgement.
        if !by_peer || !is_through {
            machine.dial(peer);
        }
    }

    /// The answer to a call: `peer` closed its last endpoint in `epoch`, and its process has ended.
    pub fn departed(&mut self, peer: Peer, epoch: Epoch) {
        self.pairs[peer].closed_in = Some(epoch);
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
            let has_more = if self.pairs[peer].is_connected {
                self.write_out(machine, peer, &mut moved)
            } else {
                machine.dial(peer);
                false
            };
            self.pairs.work(peer).stream.is_pending = has_more;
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
            if self.pairs[peer].is_connected {
                self.mark_pending(peer);
            }
        }
    }

    #[inline(never)]
    pub(super) fn mark_pending(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.pairs.work(peer).stream.is_pending, true) {
            self.pending.push(peer);
        }
    }

    /// The fetch at `index`, which may be a new one, has to ask for its bytes.
    pub(super) fn mark_wanting(&mut self, peer: Peer, index: usize) {
        let work = self.pairs.work(peer);
        let unasked = &mut work.stream.output.unasked;
        *unasked = unasked.saturating_add(1).max(work.fetches.len() - index);
        self.mark_pending(peer);
    }

    /// Tells every connected peer whether this rank has closed.
    pub(super) fn spread_status(&mut self) {
        for peer in 0..self.layout.geometry.peers {
            if self.pairs[peer].is_connected {
                self.pairs.work(peer).stream.output.owes_status = true;
                self.mark_pending(peer);
            }
        }
    }
}
