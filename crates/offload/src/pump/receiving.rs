//! From the provider to the ranks' berths.

use belay_fabric::dock::{Buffer, Class, Descriptor};

use super::sending::Cargo;
use super::{Arrival, Pump};
use crate::envelope::Envelope;

impl Pump {
    /// Says whether all the buffers that other nodes may count on are posted.
    pub(super) fn post_receives(&mut self) -> bool {
        let [letters, _] = self.plan.receives;
        for (class, wanted) in [(Class::Letter, letters), (Class::Parcel, self.routes.lent())] {
            while self.posted[class as usize] < wanted {
                let buffer = self.berths.take_free(class);
                if self.endpoint.receive(buffer) != Ok(true) {
                    self.berths.put_back(&self.endpoint.dock, buffer);
                    // So that the thread comes back before long.
                    self.routes.stir(self.plan.own);
                    return false;
                }
                self.posted[class as usize] += 1;
            }
        }
        true
    }

    /// A receive that failed has no length. Its sender finds out from the missing acknowledgement.
    pub(super) fn complete_receive(&mut self, buffer: Buffer, length: usize) {
        let pass = self.plan.neighbours[self.plan.own].pass;
        let message = self.endpoint.dock.contents(buffer).get(..length);
        let envelope = message.and_then(|message| Envelope::open(message, pass));
        let Some(envelope) = envelope.filter(|it| (it.node as usize) < self.plan.neighbours.len())
        else {
            return self.discard(buffer);
        };
        let (node, terms) = (envelope.node as usize, envelope.terms);
        if terms.session < self.routes.session(node) {
            return self.discard(buffer);
        }
        if terms.session > self.routes.session(node) {
            self.restart_session(node, terms.session);
        }
        self.plan.neighbours[node].trouble = None;
        self.routes.arrived(node, terms, buffer.class, (envelope, buffer, length));
        while let Some(arrival) = self.routes.take(node) {
            self.pass_on(arrival);
        }
    }

    pub(super) fn discard(&mut self, buffer: Buffer) {
        self.posted[buffer.class as usize] -= 1;
        self.berths.put_back(&self.endpoint.dock, buffer);
    }

    fn pass_on(&mut self, (Envelope { from, to, contents, .. }, buffer, length): Arrival) {
        let place = self.own_ranks().binary_search(&to).ok();
        let place = place.filter(|&place| !self.berths.has_left(place));
        match (contents, place) {
            (Envelope::MESSAGE, Some(place)) => {
                self.posted[buffer.class as usize] -= 1;
                let message = Descriptor::Message { peer: from, buffer, length };
                return self.berths.deliver(&mut self.endpoint.dock, place, message);
            }
            (Envelope::MESSAGE, None) => self.enqueue(Cargo { from: to, to: from, message: None }),
            (Envelope::END, Some(place)) => {
                self.berths.deliver(&mut self.endpoint.dock, place, Descriptor::Ended(from));
            }
            _ => {}
        }
        self.discard(buffer);
    }
}
