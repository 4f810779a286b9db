//! Snapshots, restores and leaving the job.

use super::{Engine, Pair};
use crate::epoch::{Sequence, Stamp};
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
    pub fn save(&mut self, machine: &impl Machine, epoch: Epoch) {
        for pair in self.pairs.iter_mut().filter(|pair| !pair.has_exited) {
            if let Some(writer) = &mut pair.writer {
                writer.take_acknowledgement(machine, &mut self.epochs);
                writer.save(machine);
            }
        }
        self.epochs.advance(epoch);
    }

    /// Carries on from the last [`Engine::save`] in fresh shared memory, whether or not the other
    /// ranks are there yet. Does not allocate.
    pub fn restore(&mut self, machine: &mut impl Machine, exited: impl Iterator<Item = Peer>) {
        self.segment = machine.segment(self.me);
        self.callers_seen = 0;
        for peer in exited {
            self.pairs[peer].has_exited = true;
        }
        self.pending.clear();
        self.owed.clear();
        for (peer, pair) in self.pairs.iter_mut().enumerate() {
            pair.is_remote = machine.is_remote(peer);
            if let Some(stream) = &mut pair.stream {
                stream.restore(pair.writer.as_ref());
            }
        }
        self.sort_readers();
        for reader in &mut self.readers[..self.polled] {
            reader.restore(
                machine,
                &self.epochs,
                self.layout.lane(self.segment, reader.lane_number),
            );
        }
        for (peer, pair) in self.pairs.iter_mut().enumerate().filter(|(_, pair)| !pair.has_exited) {
            if let Some(writer) = &mut pair.writer {
                writer.restore(machine, &self.layout, self.me, peer);
                if !pair.is_remote {
                    machine.wake(peer, News::Frames);
                }
            }
            if Safeguard::DirectCopiesRestart.holds() {
                pair.fetches.iter_mut().for_each(super::long::Fetch::restart);
            }
        }
        self.publish_state(machine);
        self.was_restored = true;
    }

    /// The part of a restore that may allocate.
    #[cold]
    pub(super) fn resume(&mut self, machine: &mut impl Machine<Context = C>) {
        self.was_restored = false;
        for peer in 0..self.pairs.len() {
            let pair = &self.pairs[peer];
            if pair.has_exited {
                self.flush(machine, peer);
                continue;
            }
            let has_frames = pair.writer.as_ref().is_some_and(|it| !it.is_acknowledged());
            if pair.is_remote && has_frames {
                self.mark_pending(peer);
            }
            if !self.pairs[peer].fetches.is_empty() {
                self.mark_busy(peer);
            }
        }
    }

    /// Says whether this rank has no endpoint left. Peers do not wait for a rank that has none.
    pub fn set_closed(&mut self, machine: &mut impl Machine, is_closed: bool) {
        self.is_closed = is_closed;
        self.publish_state(machine);
        self.spread_status();
        for reader in &self.readers[..self.polled] {
            machine.wake(reader.peer, News::Acknowledgements);
        }
    }

    fn publish_state(&self, machine: &mut impl Machine) {
        let stamp = Stamp { sequence: Sequence::FIRST, epoch: self.epochs.current() };
        let word = if self.is_closed { stamp.encode() } else { 0 };
        machine.store(self.segment + Layout::STATE, word);
    }

    /// Whether the rank may exit: no image will ever need a frame from it again.
    pub fn is_settled(&mut self, machine: &impl Machine) -> bool {
        let epochs = &mut self.epochs;
        let is_settled = |(peer, pair): (Peer, &mut Pair<C>)| {
            let has_unsent = pair.has_unsent();
            let Some(writer) = pair.writer.as_mut().filter(|_| !pair.has_exited) else {
                return true;
            };
            writer.take_acknowledgement(machine, epochs);
            let closed_in = match &pair.stream {
                stream if pair.is_remote => stream.as_ref().and_then(|stream| stream.closed_in),
                _ => Layout::closed_in(machine.load(machine.segment(peer) + Layout::STATE)),
            };
            // Learning that a peer has closed obeys rule 2, like the acknowledgement it stands for.
            !has_unsent && writer.is_acknowledged()
                || closed_in.is_some_and(|epoch| epochs.admit(epoch))
        };
        self.pairs.iter_mut().enumerate().all(is_settled)
    }
}
