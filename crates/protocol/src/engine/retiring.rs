//! Takes queues, lane and ring from peers that have gone idle, so that a rank's memory follows the
//! peers that it talks to now, not all that it ever did.

use super::Engine;
use crate::writer::Writer;
use crate::{Machine, Region};

/// A peer that is retired too soon costs some page faults when it is needed again.
const POLLS_PER_LOOK: usize = if cfg!(test) { 1 } else { 512 };
/// A peer must be looked at twice, and retiring must keep ahead of a rank that never polls.
const LOOKS_PER_NEW_PEER: usize = 3;

impl<C: Copy> Engine<C> {
    #[inline(never)]
    pub(super) fn retire_at_leisure(&mut self, machine: &mut impl Machine) {
        self.pairs.polls += 1;
        if self.pairs.polls == POLLS_PER_LOOK {
            self.pairs.polls = 0;
            self.consider_next(machine);
        }
    }

    /// Comes before a peer is made warm, when no other's work is in hand.
    #[cold]
    pub(super) fn make_way(&mut self, machine: &mut impl Machine) {
        for _ in 0..LOOKS_PER_NEW_PEER {
            if self.pairs.warm.len() > self.layout.geometry.warm_peers {
                self.consider_next(machine);
            }
        }
    }

    fn consider_next(&mut self, machine: &mut impl Machine) {
        let pairs = &mut self.pairs;
        pairs.hand = (pairs.hand + 1) % pairs.warm.len();
        let (hand, peer) = (pairs.hand, pairs.warm[pairs.hand]);
        let pair = &pairs[peer];
        let counts = [pair.next_to_send(), pair.consumed];
        let (has_exited, is_connected) = (pair.has_exited, pair.is_connected);
        let work = pairs.work(peer);
        let has_work = work.is_busy
            || work.pushed.is_some()
            || !work.announced.is_empty()
            || !work.fetches.is_empty();
        if work.seen.replace(counts) != Some(counts) || has_work || self.was_restored {
            return;
        }
        let is_acknowledged = has_exited
            || work.writer.as_mut().is_none_or(|writer| {
                writer.take_acknowledgement(machine, &mut self.epochs);
                writer.is_acknowledged()
            });
        if is_connected && work.stream.settle(counts[0], is_acknowledged) {
            return self.mark_pending(peer);
        }
        if !is_acknowledged || !work.stream.is_at_rest() {
            return;
        }
        let work = *pairs[peer].work.take().expect("it is warm");
        pairs[peer].sent = counts[0];
        pairs.warm.swap_remove(hand);
        pairs.warm.shrink_to(2 * pairs.warm.len().max(self.layout.geometry.warm_peers));
        self.owed.retain(|other| *other != peer);
        self.inbox.forget(peer);
        work.stream.close(machine);
        if let Some(address) = work.writer.map(|it| it.close(machine, &self.layout, peer)) {
            if pairs.spare.len() < self.layout.geometry.warm_peers {
                pairs.spare.push(address);
            } else {
                machine.free(Region { address, length: Writer::memory_bytes(&self.layout) });
            }
        }
    }
}
