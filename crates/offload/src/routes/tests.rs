//! Seeded runs of several nodes, over a network that reorders messages and sometimes loses one.

use std::time::Instant;

use belay_fabric::dock::Class;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::{LEAST_WINDOW, Routes, Terms};

/// A class, and a number that counts up in each direction of each pair.
type Cargo = (Class, u32);

struct Packet {
    from: usize,
    to: usize,
    terms: Terms,
    cargo: Option<Cargo>,
}

struct World {
    random: ChaCha8Rng,
    nodes: Vec<Routes<Cargo, Option<Cargo>>>,
    window: u32,
    parcels: usize,
    network: Vec<Packet>,
    /// By sender and receiver: the number of the last cargo that was given, and that has come.
    given: Vec<Vec<u32>>,
    come: Vec<Vec<u32>>,
    has_lost: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let count = 1 + random.next_u32() as usize % 5;
        let window = LEAST_WINDOW + random.next_u32() % 3 * 7;
        let parcels = 1 + random.next_u32() as usize % 24;
        let node = |_| Routes::new(std::iter::repeat_n(window, count), window, parcels);
        let (nodes, none) = ((0..count).map(node).collect(), vec![vec![0; count]; count]);
        let (given, come) = (none.clone(), none);
        Self { random, nodes, window, parcels, network: Vec::new(), given, come, has_lost: false }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random.next_u32() as usize % limit
    }

    fn give(&mut self, from: usize, to: usize) {
        let class = Class::ALL[self.below(2)];
        self.given[from][to] += 1;
        self.nodes[from].enqueue(to, class, (class, self.given[from][to]));
    }

    fn flush(&mut self, from: usize) {
        let mut stirred = Vec::new();
        self.nodes[from].take_stirred(&mut stirred);
        for to in stirred {
            while let Some((terms, cargo)) = self.nodes[from].next(to) {
                let cargo = cargo.copied();
                self.nodes[from].sent(to, terms, cargo.is_some());
                self.network.push(Packet { from, to, terms, cargo });
                self.check_buffers(from, to);
            }
        }
    }

    fn check_buffers(&self, from: usize, to: usize) {
        let coming = || self.network.iter().filter(|packet| packet.to == to);
        let parcels = coming().filter(|it| matches!(it.cargo, Some((Class::Parcel, _)))).count();
        let lent = self.nodes[to].lent();
        assert!(lent <= self.parcels);
        if !self.has_lost {
            assert!(parcels <= lent, "a parcel has no buffer");
            assert!(coming().filter(|it| it.from == from).count() <= self.window as usize);
        }
    }

    fn deliver(&mut self) {
        let at = self.below(self.network.len());
        let Packet { from, to, terms, cargo } = self.network.swap_remove(at);
        let node = &mut self.nodes[to];
        if terms.session > node.session(from) {
            node.restart(from, terms.session);
        }
        if terms.session == node.session(from) {
            node.arrived(from, terms, cargo.map_or(Class::Letter, |(class, _)| class), cargo);
        }
        while let Some(cargo) = node.take(from) {
            if let Some((_, number)) = cargo {
                let last = std::mem::replace(&mut self.come[from][to], number);
                assert!(number == last + 1 || self.has_lost && number > last, "out of order");
            }
        }
    }

    /// Runs until the network is quiet, which no timer is needed for.
    fn drain(&mut self) {
        for _ in 0..100_000 {
            (0..self.nodes.len()).for_each(|node| self.flush(node));
            if self.network.is_empty() {
                return;
            }
            self.deliver();
        }
        panic!("the nodes talk without end");
    }

    /// Lets the timers run, and says how many sessions they gave up.
    fn settle(&mut self) -> usize {
        let mut given_up = 0;
        for round in 0..12 {
            self.drain();
            for node in &mut self.nodes {
                let mut stalled = Vec::new();
                node.review(Instant::now(), |other, _| stalled.push(other));
                for other in stalled.into_iter().filter(|_| round % 4 == 3) {
                    node.restart(other, node.session(other) + 1);
                    given_up += 1;
                }
            }
        }
        given_up
    }

    fn run(&mut self, loses: bool) {
        for _ in 0..400 {
            let (from, to) = (self.below(self.nodes.len()), self.below(self.nodes.len()));
            match self.below(60) {
                0 if loses => self.has_lost |= self.network.pop().is_some(),
                1 => drop(self.nodes[from].review(Instant::now(), |_, _| ())),
                0 | 2..15 => self.give(from, to),
                15..30 => self.flush(from),
                _ if !self.network.is_empty() => self.deliver(),
                _ => {}
            }
        }
    }
}

#[test]
fn every_message_finds_a_buffer_and_arrives_in_order() {
    for seed in 0..400 {
        let mut world = World::new(seed);
        world.run(false);
        world.drain();
        assert_eq!(world.come, world.given, "seed {seed}");
        assert_eq!(world.settle(), 0, "seed {seed}");
    }
}

#[test]
fn a_loss_is_noticed_and_the_next_session_works() {
    for seed in 0..400 {
        let mut world = World::new(seed);
        world.run(true);
        world.drain();
        let has_lost_cargo = world.come != world.given;
        assert!(world.settle() > 0 || !has_lost_cargo, "seed {seed}");
        // The loss of a bare acknowledgement shows only when something follows it.
        for _ in 0..2 {
            world.settle();
            for pair in 0..world.nodes.len().pow(2) {
                world.give(pair / world.nodes.len(), pair % world.nodes.len());
            }
            world.drain();
        }
        assert_eq!(world.come, world.given, "seed {seed}");
    }
}
