//! Messages that would have been pushed, had there been credit.
//!
//! Such a message is announced, so that a receive can find it however many others come first. Many
//! programs count on a short send returning before its receive is posted, so the sender copies it
//! aside and completes the send. Past an allowance the send waits instead. If it then seems that the
//! receive waits for the send, the allowance grows: no program hangs for want of credit.

use super::Engine;
use super::long::{Announced, Keeping};
use crate::frame::Frame;
use crate::{Completion, Envelope, Geometry, Machine, Outcome, Peer, Region};

/// Sends that exceed even twice the allowance wait for this many calls of [`Engine::relieve`].
const PATIENCE: usize = if cfg!(test) { 1 } else { 200 };

#[derive(Clone, Hash)]
pub(super) struct Unpaid {
    allowance_bytes: usize,
    copied_bytes: usize,
    waiting_bytes: usize,
    /// Calls of [`Engine::relieve`] since a waiting message was last asked for.
    stalls: usize,
}

impl Unpaid {
    pub fn new(geometry: &Geometry) -> Self {
        let allowance_bytes = geometry.copy_allowance_bytes;
        Self { allowance_bytes, copied_bytes: 0, waiting_bytes: 0, stalls: 0 }
    }

    pub fn is_any(&self) -> bool {
        self.copied_bytes + self.waiting_bytes > 0
    }

    fn copy(&mut self, machine: &mut impl Machine, payload: Region) -> Region {
        let address = machine.allocate(payload.length);
        machine.copy(address, payload.address, payload.length);
        self.copied_bytes += payload.length;
        Region { address, ..payload }
    }

    /// The bytes of a message are about to be read where they are.
    pub fn pin<C: Copy>(&mut self, message: &mut Announced<C>) {
        if let Keeping::Movable(context) = message.keeping {
            message.keeping = Keeping::Lent(context);
            self.waiting_bytes -= message.payload.length;
            self.stalls = 0;
        }
    }

    /// The receiver has the message, or will never take it.
    pub fn finish<C: Copy>(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        mut message: Announced<C>,
    ) {
        self.pin(&mut message);
        if let Keeping::Lent(context) = message.keeping {
            machine.complete(Completion { context, outcome: Outcome::Sent });
        } else {
            self.copied_bytes -= message.payload.length;
            machine.free(message.payload);
        }
    }
}

impl<C: Copy> Engine<C> {
    /// Returns the announcement. Without a `context` the payload is the caller's again at once.
    #[cold]
    pub(super) fn keep_unpaid(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        (envelope, mut payload): (Envelope, Region),
        context: Option<C>,
    ) -> Frame {
        let (id, total, unpaid) = (self.next_serial(), payload.length, &mut self.unpaid);
        let (keeping, address) = match context {
            Some(context) if total > self.layout.geometry.most_buffered_bytes => {
                (Keeping::Lent(context), payload.address)
            }
            Some(context) if unpaid.copied_bytes + total > unpaid.allowance_bytes => {
                unpaid.waiting_bytes += total;
                (Keeping::Movable(context), 0)
            }
            _ => {
                payload = unpaid.copy(machine, payload);
                self.count_copy(total, total);
                if let Some(context) = context {
                    machine.complete(Completion { context, outcome: Outcome::Sent });
                }
                (Keeping::Copied, payload.address)
            }
        };
        self.counters.without_credit += 1;
        self.keep_announced(machine, peer, id, Announced { payload, keeping });
        if self.unpaid.is_any() {
            machine.call_for_help();
        }
        Frame::Announce { envelope, total, id, address, lacks_credit: true }
    }

    /// To be called some twenty times a second while the engine has errands. Says whether a send
    /// has completed.
    pub fn relieve(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        let unpaid = &mut self.unpaid;
        if unpaid.waiting_bytes == 0 {
            return false;
        }
        unpaid.stalls += 1;
        if unpaid.waiting_bytes > unpaid.allowance_bytes && unpaid.stalls <= PATIENCE {
            return false;
        }
        let needed_bytes = unpaid.copied_bytes + std::mem::take(&mut unpaid.waiting_bytes);
        if needed_bytes > unpaid.allowance_bytes {
            unpaid.allowance_bytes = needed_bytes.max(2 * unpaid.allowance_bytes);
        }
        unpaid.stalls = 0;
        for index in 0..self.pairs.warm.len() {
            for message in self.pairs.work(self.pairs.warm[index]).announced.values_mut() {
                if let Keeping::Movable(context) = message.keeping {
                    let payload = self.unpaid.copy(machine, message.payload);
                    let class = crate::Class::of(&self.layout.geometry, payload.length);
                    self.counters.count_copy(class, payload.length);
                    *message = Announced { payload, keeping: Keeping::Copied };
                    machine.complete(Completion { context, outcome: Outcome::Sent });
                }
            }
        }
        true
    }
}
