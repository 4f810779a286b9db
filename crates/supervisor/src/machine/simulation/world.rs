//! One job through its supervisors: a model of the driver, and the faults that befall it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use belay_control::lease::LEASE;
use belay_control::node::{Launch, Order};
use belay_control::seating::{Seat, Seating};
use belay_control::{Epoch, NodeId, Problem, Rank};
use belay_crew::{Down, Loss, Member, Report, relay};

use super::agent::{Disk, Saved, WORK};
use super::network::Network;
use super::{Dice, STEP};
use crate::machine::{
    Action, Checkpoint, Client, Counters, Ending, Every, Input, Machine, Plan, Request, Shortage,
    Stacks,
};

const STEPS_A_HEARTBEAT: u32 = 20;
const MAX_STEPS: u32 = 20_000;

pub struct World {
    seed: u64,
    pub dice: Dice,
    steps: u32,
    pub faulty_steps: u32,
    pub ranks: u32,
    /// None if the job runs alone, inside its supervisor.
    pub nodes: u32,
    pub spares: u32,
    pub every: Every,
    pub disk: Disk,
    pub manifests: BTreeMap<Epoch, Checkpoint>,
    pub counters: Counters,
    last_reserved: Epoch,
    /// The rare turns that this run took.
    pub seen: BTreeSet<&'static str>,
}

/// One `belay run` or `belay resume`.
pub struct Session<'a> {
    world: &'a mut World,
    pub machine: Machine,
    pub network: Network,
    living: Vec<NodeId>,
    seating: Seating,
    /// The next number that each rank must print.
    printed: Vec<u8>,
    /// Each waiting client, and the last epoch that had begun when it asked.
    clients: BTreeMap<Client, Epoch>,
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}, step {}", self.seed, self.steps);
        }
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        let nodes = [0, 0, 1, 2, 3, 5, 12, 24][dice.below(8) as usize];
        let every = match dice.below(6) {
            0 => Every::Never,
            1 => Every::Auto,
            _ => Every::Fixed(STEP * (1 + dice.below(60))),
        };
        let mut disk = Disk::default();
        disk.has_local_storage = dice.one_in(2);
        Self {
            seed,
            steps: 0,
            faulty_steps: 0,
            ranks: nodes + 1 + dice.below(4),
            nodes,
            spares: dice.below(nodes / 2 + 1),
            every,
            disk,
            manifests: [(0, Checkpoint::default())].into(),
            counters: Counters::default(),
            last_reserved: 0,
            seen: BTreeSet::new(),
            dice,
        }
    }

    /// Begins on new nodes, whose own disks are empty.
    pub fn session(&mut self, address: &belay_net::Address) -> Session<'_> {
        let images = self.disk.epochs.values_mut().flat_map(|saved| saved.images.values_mut());
        images.filter_map(|it| it.holders.as_mut()).for_each(|it| *it = [NodeId::MAX; 2]);
        let member = |node| Member { node, host: String::new(), address: address.clone() };
        let network = Network::new((0..self.nodes).map(member).collect(), &mut self.dice);
        let machine = Machine::start(Plan {
            nodes: self.nodes.max(1),
            has_local_storage: self.disk.has_local_storage,
            every: self.every,
            max_restarts: None,
            kept: self.manifests.values().cloned().collect(),
            counters: self.counters,
        });
        let (living, seating) = ((0..self.nodes.max(1)).collect(), Seating::default());
        let (printed, clients) = (Vec::new(), BTreeMap::new());
        Session { world: self, machine, network, living, seating, printed, clients }
    }

    pub fn newest(&self) -> Epoch {
        *self.manifests.keys().last().expect("there is always somewhere to return to")
    }

    fn is_drained(&self, epoch: Epoch) -> bool {
        epoch == 0 || self.disk.epochs[&epoch].images.values().all(|it| it.holders.is_none())
    }
}

impl Session<'_> {
    /// Runs until `is_reached` or the job's ending, which it gives.
    pub fn run(&mut self, is_reached: impl Fn(&Machine) -> bool) -> Option<Ending> {
        loop {
            while let Some(action) = self.machine.next_action() {
                if let Action::End(ending) = action {
                    self.check_ending(&ending);
                    return Some(ending);
                }
                self.perform(action).into_iter().for_each(|answer| self.feed(answer));
            }
            if is_reached(&self.machine) {
                return None;
            } else if let Some(report) = self.network.reports.pop_front() {
                self.on_report(report);
            } else if self.machine.deadline().is_some_and(|at| at <= self.network.now) {
                self.feed(Input::Deadline);
                assert!(
                    self.machine.deadline().is_none_or(|at| at > self.network.now),
                    "a busy loop"
                );
            } else {
                self.step();
            }
        }
    }

    pub fn feed(&mut self, input: Input) {
        self.machine.handle(self.network.now, input);
    }

    pub fn ask(&mut self, request: Request) {
        let client = self.world.steps.into();
        self.clients.insert(client, self.world.last_reserved);
        self.feed(Input::Request(client, request));
    }

    fn step(&mut self) {
        let world = &mut *self.world;
        if world.steps.is_multiple_of(STEPS_A_HEARTBEAT) {
            self.network.tell_root(relay::Input::Tenure(self.network.now + LEASE));
        }
        world.steps += 1;
        assert!(world.steps < MAX_STEPS, "the job hangs");
        world.dice.is_faulty = world.steps < world.faulty_steps;
        self.network.step(STEP, &mut world.disk, &mut world.dice);
        if world.dice.is_faulty {
            self.disturb();
        }
    }

    fn disturb(&mut self) {
        let World { dice, disk, nodes, .. } = &mut *self.world;
        let (index, now) = (dice.below((*nodes).max(1)) as usize, self.network.now);
        let node = &mut self.network.nodes[index];
        let mut kill = |signal| node.agent.iter_mut().for_each(|agent| agent.kill_a_rank(signal));
        match dice.below(1500) {
            0..8 => kill(Some(libc::SIGKILL)),
            8..10 => kill(None),
            10..12 => kill(Some(libc::SIGSEGV)),
            12 => disk.epochs.values_mut().last().into_iter().for_each(|it| it.damaged = true),
            13..16 => self.network.end_agent(index),
            16..30 => self.ask(Request::Checkpoint),
            30..34 => self.ask(Request::Stop),
            34..36 => self.feed(Input::Terminate(libc::SIGTERM)),
            36 => self.feed(Input::Interrupt),
            37..40 => self.feed(Input::SpaceLow),
            40 => self.feed(Input::EndsAt(now + Duration::from_secs(30))),
            _ if *nodes == 0 => {}
            41..44 => self.network.end_controller(index),
            44..48 => node.stalled_until = now + STEP * dice.below(200),
            48..54 => {
                // A node and some of its neighbours, which may be its descendants.
                let (side, count) = (1 + dice.below(2), 1 + dice.below(3) as usize);
                let cut = self.network.nodes[..*nodes as usize].iter_mut().skip(index).take(count);
                cut.for_each(|node| node.side = side);
            }
            54..70 => self.network.nodes.iter_mut().for_each(|node| node.side = 0),
            70..74 => self.ask(Request::Move { from: index.to_string() }),
            _ => {}
        }
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::Answer(answer) => self.feed(Input::Answer(answer)),
            Report::Event(event) => self.feed(Input::Event(event)),
            Report::Halted { .. } => self.feed(Input::Halted(Stacks::default())),
            Report::Output { rank, bytes, .. } => {
                assert_eq!(bytes, [self.printed[rank as usize]], "rank {rank}'s output has a gap");
                self.printed[rank as usize] += 1;
            }
            Report::Processes(_) => {}
            Report::AgentLost(_) => self.feed(Input::Lost("an agent".into(), Duration::ZERO)),
            Report::CutOff(_) => {
                self.world.seen.insert("a node that fenced itself and came back");
                self.feed(Input::Lost("a node was cut off".into(), Duration::ZERO));
            }
            Report::NodeLost(Loss { node, silent_for, fenced_in, .. }) => {
                self.living.retain(|&it| it != node);
                if fenced_in.is_some() || self.seating.of_node(node).is_some() {
                    self.world.seen.insert("a lost node");
                    self.feed(Input::Lost("a node".into(), silent_for));
                } else {
                    self.world.seen.insert("a lost spare");
                }
            }
        }
    }

    fn launch(&mut self, incarnation: u32, from: Epoch, exited: Vec<Rank>) -> Option<Input> {
        let World { ranks, nodes, spares, disk, .. } = &*self.world;
        assert_eq!(from, self.world.newest());
        let working = self.living.len().min((nodes - spares).max(1) as usize);
        if working == 0 {
            let problem = Problem::new("no node is left");
            return Some(Input::Event(belay_control::node::Event::Fatal(problem)));
        }
        let seat = |(&node, first): (&NodeId, Rank)| Seat {
            node,
            host: String::new(),
            ranks: (first..*ranks).step_by(working).collect(),
        };
        self.seating.seats = self.living[..working].iter().zip(0..).map(seat).collect();
        let work = |rank| {
            disk.epochs.get(&from).map_or(0, |it| it.images.get(&rank).map_or(WORK, |it| it.work))
        };
        self.printed = (0..*ranks).map(work).collect();
        let launch = Launch { incarnation, from, exited, seating: self.seating.clone() };
        self.network.tell_root(relay::Input::Order(Order::Launch(launch)));
        None
    }

    fn perform(&mut self, action: Action) -> Option<Input> {
        let world = &mut *self.world;
        let fails = world.dice.is_faulty && world.dice.one_in(15);
        let problem = Problem::new("the disk is full");
        match action {
            Action::Launch { incarnation, from, exited } => {
                return self.launch(incarnation, from, exited);
            }
            Action::Order(order) => {
                if let Order::Keep { epochs } = &order {
                    assert_eq!(world.manifests.range(..epochs[0]).count(), 0);
                }
                self.network.tell_root(relay::Input::Order(order));
            }
            Action::KillAgents => self.network.tell_root(relay::Input::Above(Down::KillAgents)),
            Action::Leave(_, host) => {
                let node = host.parse().expect("it is a number");
                world.seen.insert("a move");
                self.living.retain(|&it| it != node);
                self.network.tell_root(relay::Input::Above(Down::Release(node)));
            }
            Action::Reserve { .. } if fails => {
                let missing_bytes = Some(world.dice.below(300).into());
                return Some(Input::Reserved(Err(Shortage { problem, missing_bytes })));
            }
            Action::Reserve { epoch, .. } => {
                assert!(epoch > std::mem::replace(&mut world.last_reserved, epoch));
                world.disk.epochs.insert(epoch, Saved::default());
                return Some(Input::Reserved(Ok(())));
            }
            Action::Commit(_) if fails => return Some(Input::Committed(Err(problem))),
            Action::Commit(checkpoint) => {
                self.commit(checkpoint);
                return Some(Input::Committed(Ok(())));
            }
            Action::Drained(epoch) => {
                assert!(world.is_drained(epoch), "epoch {epoch} is not in the job directory");
                world.manifests.entry(epoch).and_modify(|it| it.is_local = false);
            }
            Action::Withdraw(epoch) => {
                world.seen.insert("a fall-back");
                assert!(world.manifests.remove(&epoch).is_some() && !world.manifests.is_empty());
            }
            Action::KeepOnly(kept) => {
                assert!(kept.contains(&world.newest()), "the last good checkpoint was deleted");
                let drained = world.manifests.values().rfind(|it| !it.is_local);
                assert!(
                    drained.is_none_or(|it| kept.contains(&it.epoch)),
                    "only local copies are left"
                );
                world.manifests.retain(|epoch, _| kept.contains(epoch));
                world.disk.epochs.retain(|epoch, _| kept.contains(epoch));
                assert!(world.manifests.len() <= if world.disk.has_local_storage { 4 } else { 2 });
            }
            Action::Reply(client, answer) => {
                let begun = self.clients.remove(&client).expect("each client is answered once");
                let is_over = !self.machine.is_live();
                assert!(answer.is_err() || answer == Ok(world.newest()));
                let has_fallen_back = world.seen.contains("a fall-back");
                assert!(answer.is_err() || world.newest() > begun || is_over || has_fallen_back);
            }
            Action::Say(_) | Action::Recovered(_) | Action::End(_) => {}
        }
        None
    }

    fn commit(&mut self, checkpoint: Checkpoint) {
        let world = &mut *self.world;
        let saved = &world.disk.epochs[&checkpoint.epoch];
        assert_eq!(saved.files.len(), self.seating.seats.len());
        assert!(saved.exited.iter().eq(&checkpoint.exited));
        assert_eq!(saved.images.len() + saved.exited.len(), world.ranks as usize);
        if !saved.exited.is_empty() {
            world.seen.insert("a commit with exited ranks");
        }
        if !self.machine.is_live() {
            world.seen.insert("a commit during a halt");
        }
        world.manifests.insert(checkpoint.epoch, checkpoint);
    }

    fn check_ending(&mut self, ending: &Ending) {
        let mut agents = self.living.iter().flat_map(|&it| &self.network.nodes[it as usize].agent);
        assert!(!agents.any(|agent| agent.has_ranks()), "ended with processes left");
        assert!(self.clients.is_empty(), "a client got no answer");
        assert_eq!(self.machine.next_action(), None);
        match ending {
            Ending::Finished => assert!(self.printed.iter().all(|&count| count == WORK)),
            Ending::Stopped => assert!(self.world.is_drained(self.world.newest())),
            _ => {}
        }
        self.world.counters = self.machine.counters();
    }
}
