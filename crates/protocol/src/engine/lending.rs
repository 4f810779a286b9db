//! A receiver's side of rings and credits: who has them, and calling them back from the idle.

use super::Engine;
use crate::credit::cost;
use crate::frame::Frame;
use crate::ring::{self, Reader};
use crate::{Machine, Peer};

impl<C: Copy> Engine<C> {
    /// Watches the rings that senders have taken, and frees those that they have given back.
    #[cold]
    pub(super) fn follow_loans(&mut self, machine: &mut impl Machine) {
        for ring in 0..self.layout.geometry.rings {
            let borrower = ring::borrower(machine, &self.layout, self.segment, ring);
            match (borrower, self.readers.iter().position(|reader| reader.ring == ring)) {
                (None, Some(index)) => drop(self.readers.swap_remove(index)),
                (Some(number), None) => {
                    let lane = self.layout.ring(self.segment, ring);
                    self.readers
                        .extend(machine.caller(number).map(|it| Reader::new(it, ring, lane)));
                }
                _ => {}
            }
        }
    }

    /// The mailbox has been busy. Asks for one ring that has had no frame meanwhile.
    #[cold]
    pub(super) fn review_rings(&mut self, machine: &mut impl Machine<Context = C>) {
        let is_short = self.readers.len() == self.layout.geometry.rings;
        let mut evicted = None;
        for reader in &mut self.readers {
            let consumed = self.pairs[reader.peer].consumed;
            match &mut reader.reviewed {
                Some((then, is_recalled)) if *then == consumed => {
                    if is_short && !*is_recalled && evicted.is_none() {
                        (*is_recalled, evicted) = (true, Some(reader.peer));
                    }
                }
                other => *other = Some((consumed, false)),
            }
        }
        if let Some(peer) = evicted {
            self.reply(machine, peer, Frame::Evict, None);
        }
    }

    /// A pushed message of `length` bytes takes no room any more, or never did.
    #[inline(always)]
    pub(super) fn release(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        length: usize,
    ) {
        if cost(length) > 0 && self.pairs[peer].account.release(cost(length)) {
            self.return_credit(machine, peer);
        }
    }

    #[inline(never)]
    fn return_credit(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) {
        let bytes = std::mem::take(&mut self.pairs[peer].account.owed);
        if bytes > 0 {
            self.reply(machine, peer, Frame::Credit { bytes }, None);
        }
    }

    /// `peer` has had to announce a message of `length` bytes.
    pub(super) fn lend(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        length: usize,
    ) {
        let geometry = self.layout.geometry;
        let is_met = self.pool.lend(&geometry, peer, &mut self.pairs[peer].account, cost(length));
        self.return_credit(machine, peer);
        if is_met {
            return;
        }
        for other in self.pool.next_to_review() {
            if let Some(bytes) = self.pool.recall(&geometry, other, &mut self.pairs[other].account)
            {
                self.reply(machine, other, Frame::Recall { bytes }, None);
            }
        }
    }

    /// Acts on a frame about credits or rings.
    pub(super) fn act_on_loan(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        frame: Frame,
    ) {
        let pair = &mut self.pairs[peer];
        match frame {
            Frame::Credit { bytes } => pair.account.credit += bytes,
            Frame::Recall { bytes } => {
                let bytes = bytes.min(pair.account.credit);
                pair.account.credit -= bytes;
                self.reply(machine, peer, Frame::Return { bytes }, None);
            }
            Frame::Return { bytes } => {
                self.pool.take_back(&self.layout.geometry, peer, &mut pair.account, bytes);
            }
            Frame::Evict => {
                if let Some(writer) = pair.work.as_mut().and_then(|work| work.writer.as_mut()) {
                    writer.take_acknowledgement(machine, &mut self.epochs);
                    writer.leave_ring(machine, &self.layout, peer);
                }
            }
            _ => unreachable!("{frame:?} is about a message"),
        }
    }
}
