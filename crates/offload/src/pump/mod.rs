//! The thread that moves messages between the ranks' berths and the provider.

mod faults;
mod receiving;
mod sending;

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use belay_control::seating::Seat;
use belay_control::{Problem, Rank};
use belay_fabric::dock::Buffer;

use self::faults::Trouble;
use self::sending::Cargo;
use crate::berths::Berths;
use crate::envelope::{Envelope, Pass};
use crate::port::Signals;
use crate::provider::{Address, Completion, Endpoint};
use crate::rest::Rest;
use crate::routes::Routes;

/// How many messages without a rank's buffer the agent may be sending at once.
pub const MOST_OWN_LETTERS: usize = 32;

/// A node of the job, which may be this one.
pub struct Neighbour {
    seat: Seat,
    address: Address,
    pass: Pass,
    window: u32,
    trouble: Option<Trouble>,
}

impl Neighbour {
    pub fn new(seat: Seat, address: Address, pass: Pass, window: u32) -> Self {
        Self { seat, address, pass, window, trouble: None }
    }
}

pub struct Plan {
    pub neighbours: Vec<Neighbour>,
    /// This node's place among them.
    pub own: usize,
    /// By class, the most buffers that are posted.
    pub receives: [usize; 2],
    /// The places of ranks whose processes have ended.
    pub departed: mpsc::Receiver<usize>,
    pub give_up: Option<Box<dyn FnOnce(Problem) + Send>>,
}

/// A message that has come: its envelope, buffer and length.
type Arrival = (Envelope, Buffer, usize);

pub struct Pump {
    endpoint: Endpoint,
    signals: Arc<Signals>,
    plan: Plan,
    /// For each rank of the job, its node's place.
    nodes: Vec<usize>,
    berths: Berths,
    routes: Routes<Cargo, Arrival>,
    /// By class, the buffers that are posted, or have come too early to be taken.
    posted: [usize; 2],
    /// The node and session of each send that the provider has.
    sending: HashMap<Buffer, (usize, u32)>,
    own_letters: usize,
    review_at: Option<Instant>,
    /// The time of this turn.
    now: Instant,
}

impl Pump {
    pub fn new(endpoint: Endpoint, signals: Arc<Signals>, plan: Plan) -> Self {
        let seats = || plan.neighbours.iter().map(|neighbour| &neighbour.seat.ranks);
        let mut nodes = vec![0; seats().map(Vec::len).sum()];
        for (node, ranks) in seats().enumerate() {
            ranks.iter().for_each(|&rank| nodes[rank as usize] = node);
        }
        let (windows, [_, parcels]) = (plan.neighbours.iter().map(|it| it.window), plan.receives);
        Self {
            routes: Routes::new(windows, plan.neighbours[plan.own].window, parcels),
            berths: Berths::new(&endpoint.dock, signals.clone()),
            endpoint,
            signals,
            plan,
            nodes,
            posted: [0; 2],
            sending: HashMap::new(),
            own_letters: 0,
            review_at: None,
            now: Instant::now(),
        }
    }

    pub fn run(mut self) {
        let (mut rest, mut completions, mut stirred) = (Rest::new(self.now), vec![], vec![]);
        while !self.signals.is_over.load(Ordering::Relaxed) {
            self.now = Instant::now();
            let mut has_worked = self.take_posts();
            has_worked |= self.flush(&mut stirred);
            self.endpoint.read(&mut completions);
            has_worked |= !completions.is_empty();
            completions.drain(..).for_each(|completion| self.complete(completion));
            let reminder = self.berths.tend(&mut self.endpoint.dock, self.now);
            let has_reviewed = self.review(has_worked);
            if has_worked {
                rest.note_work(Instant::now());
            } else if !has_reviewed && !rest.yields(self.now) {
                self.sleep(&rest, reminder.into_iter().chain(self.review_at).min());
            }
        }
    }

    fn sleep(&mut self, rest: &Rest, deadline: Option<Instant>) {
        let dock = &self.endpoint.dock;
        dock.bell().make();
        if (0..self.berths.count()).all(|place| dock.berth(place).to_agent.is_empty()) {
            rest.sleep(&mut self.endpoint, &self.signals.bell, deadline, self.routes.is_stirred());
        }
        self.endpoint.dock.bell().withdraw();
    }

    fn complete(&mut self, Completion { buffer, outcome }: Completion) {
        // Whatever an error without an operation has lost shows as a stall.
        let Some(buffer) = buffer else { return };
        match self.sending.remove(&buffer) {
            Some(send) => self.complete_send(buffer, send, outcome.err()),
            None => self.complete_receive(buffer, outcome.unwrap_or(0)),
        }
    }

    fn own_ranks(&self) -> &[Rank] {
        &self.plan.neighbours[self.plan.own].seat.ranks
    }
}
