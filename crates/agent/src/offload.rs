//! The nodes agree, at each launch, whether their ranks use the offload link.

use std::env;
use std::net::IpAddr;

use belay_control::node::{Event, Job};
use belay_control::{Epoch, NodeId, Problem};
use belay_offload::{Card, Port, Site};

use crate::node::Node;

/// What follows once the ranks' link is ready.
pub type Next = Box<dyn FnOnce(&mut Node<'_>) + Send>;

/// libfabric takes its settings from the environment. Ranks do not inherit the agent's.
///
/// # Safety
/// The process has no other thread.
pub unsafe fn adopt_settings(job: &Job) {
    for (name, value) in belay_offload::settings(&job.environment) {
        // SAFETY: the caller's promise.
        unsafe { value.map_or_else(|| env::remove_var(name), |value| env::set_var(name, value)) };
    }
}

impl Node<'_> {
    /// `ip` is for a provider that works over IP.
    pub fn try_offload(&mut self, ip: IpAddr, from: Epoch, next: Next) {
        let Some(seating) = self.incarnation.as_ref().map(|it| &it.seating) else { return };
        let ranks = seating.of_node(self.id).map_or(0, |seat| seat.ranks.len());
        let (job, nodes, launch) = (self.job.clone(), seating.seats.len(), self.launches);
        let open = move || {
            let site = Site { link: &job.link, environment: &job.environment, ip: Some(ip) };
            Port::open(&site, ranks, nodes)
        };
        self.work(open, move |node, port| {
            if node.launches == launch {
                let card = port.as_ref().map(|port| port.card().clone()).map_err(Clone::clone);
                node.share("offload".into(), card, move |node, cards| {
                    node.settle_link(port, &cards, from, next);
                });
            }
        });
    }

    fn settle_link(
        &mut self,
        port: Result<Port, Problem>,
        cards: &[(NodeId, Result<Card, Problem>)],
        from: Epoch,
        next: Next,
    ) {
        let outcome = match self.compare(cards).and_then(|cards| Ok((cards, port?))) {
            Ok((cards, port)) => self.start_offload(port, &cards),
            Err(problem) => belay_offload::fall_back(&self.job.link, problem).map(|notice| {
                if cards[0].0 == self.id {
                    self.tell(Event::Notice(notice));
                }
            }),
        };
        match outcome {
            Ok(()) => next(self),
            Err(problem) => self.unusable(from, problem, false),
        }
    }

    /// The cards in the order of the seats, if all nodes have one of the same provider. Every node
    /// comes to the same result.
    fn compare(&self, cards: &[(NodeId, Result<Card, Problem>)]) -> Result<Vec<Card>, Problem> {
        let seats = self.incarnation.as_ref().map_or(&[][..], |it| &it.seating.seats);
        let mut agreed: Vec<Card> = Vec::new();
        for seat in seats {
            let (_, card) =
                cards.iter().find(|(node, _)| *node == seat.node).expect("all have come");
            let card = card.clone().map_err(|Problem { cause, hint }| Problem {
                cause: format!("on {}, {cause}", seat.host),
                hint,
            })?;
            if let Some(first) = agreed.first().filter(|first| first.provider != card.provider) {
                let (one, other) = (&first.provider, &card.provider);
                let cause = format!("{} has {one}, but {} has {other}", seats[0].host, seat.host);
                return Err(
                    Problem::new(cause).hint("name one provider, as in `--link offload:verbs`")
                );
            }
            agreed.push(card);
        }
        Ok(agreed)
    }

    fn start_offload(&mut self, port: Port, cards: &[Card]) -> Result<(), Problem> {
        let (mailbox, launch) = (self.mailbox.clone(), self.launches);
        // An agent that leaves is replaced, and the job rolls back.
        let give_up = move |problem| {
            mailbox.post(move |node| {
                if node.launches == launch && node.incarnation.is_some() {
                    node.tell(Event::Notice(problem));
                    node.is_orphaned = true;
                }
            });
        };
        let Some(incarnation) = &mut self.incarnation else { return Ok(()) };
        let own = incarnation.seating.seats.iter().position(|seat| seat.node == self.id);
        let cards = (cards, own.expect("a node that launches has a seat"));
        let running = port.start(&self.job.secret, &incarnation.seating, cards, give_up)?;
        incarnation.wiring.offload(running).map_err(crate::cannot("set up the offload link"))
    }
}
