//! Snapshots, restores and leaving the job.

use super::Engine;
use super::long::{Fetch, Keeping};
use crate::epoch::{Sequence, Stamp};
use crate::mailbox::Mailbox;
use crate::safeguard::Safeguard;
use crate::{Epoch, Layout, Machine, News, Peer};

impl<C: Copy> Engine<C> {
    #[inline]
    pub fn epoch(&self) -> Epoch {
        self.epochs.current()
    }

    /// The epoch that must be snapshotted before the engine can go on.
    #[inline]
    pub fn snapshot_due(&self) -> Option<Epoch> {
        self.epochs.due()
    }

    /// Copies into private memory all that an image of `epoch` needs, and enters that epoch, which
    /// it does even if no image is then taken. Does not allocate.
    pub fn save(&mut self, machine: &mut impl Machine, epoch: Epoch) {
        for index in 0..self.pairs.warm.len() {
            if let Some(writer) = &mut self.pairs.work(self.pairs.warm[index]).writer {
                writer.take_acknowledgement(machine, &mut self.epochs);
                writer.save(machine);
            }
        }
        self.epochs.advance(epoch);
    }

    /// Carries on from the last [`Engine::save`] in fresh shared memory, whether or not the other
    /// ranks are there yet. The next [`Engine::transmit`] or [`Engine::progress`] sends the saved
    /// frames again. Does not allocate.
    pub fn restore(&mut self, machine: &mut impl Machine, exited: impl Iterator<Item = Peer>) {
        self.segment = machine.segment(self.me);
        self.mailbox = Mailbox::new(self.layout.mailbox(self.segment));
        self.readers.clear();
        self.loan_changes_seen = 0;
        self.pending.clear();
        self.owed.clear();
        for peer in exited {
            self.pairs[peer].has_exited = true;
        }
        for (peer, pair) in self.pairs.iter_mut() {
            pair.is_remote = machine.is_remote(peer);
            (pair.is_connected, pair.closed_in) = (false, None);
            let acknowledged = pair.first_unacknowledged();
            let Some(work) = &mut pair.work else { continue };
            work.stream.restore(acknowledged);
            if let Some(writer) = &mut work.writer {
                writer.restore(machine, &self.layout, peer);
            }
            if Safeguard::DirectCopiesRestart.holds() {
                work.fetches.iter_mut().for_each(Fetch::restart);
            }
        }
        self.publish_state(machine);
        self.was_restored = true;
    }

    /// The part of a restore that may allocate.
    #[cold]
    pub(super) fn resume(&mut self, machine: &mut impl Machine<Context = C>) {
        self.was_restored = false;
        for index in 0..self.pairs.warm.len() {
            let peer = self.pairs.warm[index];
            let pair = &self.pairs[peer];
            if pair.has_exited {
                self.flush(machine, peer);
            } else if pair.first_unacknowledged() != pair.next_to_send() {
                self.pass_on(machine, peer);
            }
            // Only a connection can tell that the peer has closed, and will ask for nothing more.
            if self.pairs[peer].is_remote && !self.pairs.work(peer).announced.is_empty() {
                self.mark_pending(peer);
            }
            if !self.pairs.work(peer).fetches.is_empty() {
                self.mark_fetch_due(peer);
            }
        }
    }

    /// Says whether this rank has no endpoint left. Peers do not wait for a rank that has none.
    pub fn set_closed(&mut self, machine: &mut impl Machine, is_closed: bool) {
        self.is_closed = is_closed;
        self.publish_state(machine);
        self.spread_status();
        for (peer, pair) in self.pairs.iter_mut() {
            if !pair.is_remote && pair.consumed != Sequence::FIRST {
                machine.wake(peer, News::Acknowledgements);
            }
        }
    }

    fn publish_state(&self, machine: &mut impl Machine) {
        let stamp = Stamp { sequence: Sequence::FIRST, epoch: self.epochs.current() };
        let word = if self.is_closed { stamp.encode() } else { 0 };
        machine.store(self.segment + Layout::STATE, word);
    }

    /// Whether the rank may exit: no image will ever need a frame or a message from it again.
    pub fn is_settled(&mut self, machine: &impl Machine) -> bool {
        (0..self.pairs.warm.len()).all(|index| {
            let peer = self.pairs.warm[index];
            let pair = &mut self.pairs[peer];
            let Some(work) = pair.work.as_mut().filter(|_| !pair.has_exited) else { return true };
            let is_acknowledged = work.writer.as_mut().is_none_or(|writer| {
                writer.take_acknowledgement(machine, &mut self.epochs);
                writer.is_acknowledged()
            });
            let has_copies =
                work.announced.values().any(|it| matches!(it.keeping, Keeping::Copied));
            let closed_in = match pair.is_remote {
                true => pair.closed_in,
                false => Layout::closed_in(machine.load(machine.segment(peer) + Layout::STATE)),
            };
            // Learning that a peer has closed obeys rule 2, like the acknowledgement it stands for.
            !work.has_unsent() && !has_copies && is_acknowledged
                || closed_in.is_some_and(|epoch| self.epochs.admit(epoch))
        })
    }
}
