//! From the ranks' descriptors to the provider.

use belay_control::Rank;
use belay_fabric::dock::{Buffer, Class, Descriptor, HEAD_BYTES};

use super::{MOST_OWN_LETTERS, Pump};
use crate::envelope::Envelope;
use crate::routes::Terms;

#[derive(Clone, Copy)]
pub struct Cargo {
    pub from: Rank,
    pub to: Rank,
    /// A buffer and its length, or else word that `from` has ended.
    pub message: Option<(Buffer, usize)>,
}

impl Pump {
    /// Says whether there were any.
    pub(super) fn take_posts(&mut self) -> bool {
        // What a rank posted before it ended goes first.
        let departed = self.plan.departed.try_recv().ok();
        let mut has_taken = departed.is_some();
        for place in 0..self.berths.count() {
            while let Some(post) = self.berths.take_post(&mut self.endpoint.dock, place) {
                has_taken = true;
                // A program's stray write may have made it, and must not bring the agent down.
                if let Descriptor::Message { peer, buffer, length } = post
                    && self.endpoint.dock.owner(buffer) == Some(place)
                    && (HEAD_BYTES..=buffer.class.bytes()).contains(&length)
                {
                    let from = self.own_ranks()[place];
                    self.enqueue(Cargo { from, to: peer, message: Some((buffer, length)) });
                }
            }
        }
        if let Some(place) = departed {
            for to in self.berths.leave(place) {
                self.enqueue(Cargo { from: self.own_ranks()[place], to, message: None });
            }
        }
        has_taken
    }

    pub(super) fn enqueue(&mut self, cargo: Cargo) {
        if let Some(&node) = self.nodes.get(cargo.to as usize) {
            let class = cargo.message.map_or(Class::Letter, |(buffer, _)| buffer.class);
            self.routes.enqueue(node, class, cargo);
        }
    }

    /// Sends what may be sent, and says whether anything was. `stirred` is only room to work in.
    pub(super) fn flush(&mut self, stirred: &mut Vec<usize>) -> bool {
        if !self.post_receives() {
            return false;
        }
        let mut has_sent = false;
        self.routes.take_stirred(stirred);
        for node in stirred.drain(..) {
            while let Some((terms, cargo)) = self.routes.next(node) {
                if !self.send(node, terms, cargo.copied()) {
                    self.routes.stir(node);
                    break;
                }
                has_sent = true;
            }
        }
        has_sent
    }

    /// Says whether the provider took it.
    fn send(&mut self, node: usize, terms: Terms, cargo: Option<Cargo>) -> bool {
        let (neighbour, message) = (&self.plan.neighbours[node], cargo.and_then(|it| it.message));
        if neighbour.trouble.as_ref().is_some_and(|trouble| self.now < trouble.retry_at)
            || self.sending.len() >= self.endpoint.offer().depths().0
            || message.is_none() && self.own_letters >= MOST_OWN_LETTERS
        {
            return false;
        }
        let (from, to, contents) = match cargo {
            Some(Cargo { from, to, message: Some(_) }) => (from, to, Envelope::MESSAGE),
            Some(Cargo { from, to, message: None }) => (from, to, Envelope::END),
            None => (0, 0, Envelope::NOTHING),
        };
        let (buffer, length) =
            message.unwrap_or_else(|| (self.berths.take_free(Class::Letter), HEAD_BYTES));
        let own = u32::try_from(self.plan.own).expect("there are no more nodes than ranks");
        Envelope { pass: neighbour.pass, node: own, terms, from, to, contents }
            .write(self.endpoint.dock.contents(buffer));
        let outcome = self.endpoint.send(buffer, length, neighbour.address);
        if outcome == Ok(true) {
            self.routes.sent(node, terms, cargo.is_some());
            self.sending.insert(buffer, (node, terms.session));
            self.own_letters += usize::from(message.is_none());
        } else if message.is_none() {
            self.berths.put_back(&self.endpoint.dock, buffer);
        }
        outcome.unwrap_or_else(|error| {
            self.give_up_session(node, error);
            false
        })
    }

    pub(super) fn complete_send(
        &mut self,
        buffer: Buffer,
        (node, session): (usize, u32),
        error: Option<String>,
    ) {
        self.own_letters -= usize::from(self.endpoint.dock.owner(buffer).is_none());
        self.berths.put_back(&self.endpoint.dock, buffer);
        if let Some(error) = error.filter(|_| session == self.routes.session(node)) {
            self.give_up_session(node, error);
        }
    }
}
