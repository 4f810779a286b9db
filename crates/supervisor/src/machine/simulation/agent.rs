//! A model of an agent, its ranks and the disks, which checks every order against the contract.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use belay_control::node::{Event, Launch, MpiUse, Order, Stream};
use belay_control::{Epoch, NodeId, Problem, Rank};

use super::Dice;

/// The steps that a rank computes before it exits. It prints the number of each.
pub const WORK: u8 = 100;

/// What all nodes share.
#[derive(Default)]
pub struct Disk {
    pub epochs: BTreeMap<Epoch, Saved>,
    /// The oldest epoch that the journal can return to.
    pub journal_floor: Epoch,
    /// The launch that has last rolled the files back.
    incarnation: u32,
    pub has_local_storage: bool,
    /// Rank 0 crashes whenever it has done this much.
    pub crash_at: Option<u8>,
    /// Ranks that never end or print, for jobs so large that computing would take too long.
    pub ranks_idle: bool,
}

#[derive(Default)]
pub struct Saved {
    pub images: BTreeMap<Rank, Image>,
    pub exited: BTreeSet<Rank>,
    /// The nodes that have synced their files.
    pub files: BTreeSet<NodeId>,
    pub damaged: bool,
}

pub struct Image {
    pub work: u8,
    /// The nodes that have it, unless it is in the job directory.
    pub holders: Option<[NodeId; 2]>,
}

#[derive(Default)]
struct Flight {
    epoch: Epoch,
    hold: bool,
    unstaged: BTreeSet<Rank>,
    unwritten: BTreeSet<Rank>,
    syncing_files: bool,
    closed: bool,
}

#[derive(Default)]
pub struct Agent {
    node: NodeId,
    pub orders: VecDeque<Arc<Order>>,
    pub events: VecDeque<Event>,
    launch: Option<Arc<Order>>,
    lease_until: Duration,
    /// The work that each living rank has done.
    work: BTreeMap<Rank, u8>,
    starting: BTreeSet<Rank>,
    /// They have staged, and wait for the cut or, if held, until the epoch is abandoned.
    blocked: BTreeSet<Rank>,
    exited: BTreeSet<Rank>,
    flight: Flight,
    draining: Option<Epoch>,
    halting: bool,
}

impl Agent {
    pub fn new(node: NodeId) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn has_ranks(&self) -> bool {
        !self.work.is_empty()
    }

    fn is_busy(&self) -> bool {
        let Flight { unstaged, unwritten, syncing_files, .. } = &self.flight;
        !unstaged.is_empty() || !unwritten.is_empty() || *syncing_files
    }

    pub fn kill_a_rank(&mut self, signal: Option<i32>) {
        if let Some((rank, _)) = self.work.pop_first() {
            self.flight.unstaged.remove(&rank);
            self.starting.remove(&rank);
            self.events.push_back(Event::Died { rank, signal });
        }
    }

    fn current(&self) -> &Launch {
        match self.launch.as_deref() {
            Some(Order::Launch(launch)) => launch,
            _ => panic!("nothing is launched"),
        }
    }

    pub fn step(&mut self, now: Duration, disk: &mut Disk, dice: &mut Dice) {
        while !dice.one_in(3)
            && let Some(order) = self.orders.pop_front()
        {
            self.obey(&order, disk);
        }
        for rank in self.starting.extract_if(.., |_| dice.one_in(2)) {
            self.events.extend([Event::Process { rank, pid: 1 }, Event::Ready { rank }]);
        }
        self.step_epoch(disk, dice);
        if !disk.ranks_idle && now < self.lease_until {
            let runs = |rank: &Rank| !self.starting.contains(rank) && !self.blocked.contains(rank);
            for rank in self.work.keys().copied().filter(runs).collect::<Vec<_>>() {
                assert_eq!(self.current().incarnation, disk.incarnation, "an old rank writes");
                if dice.one_in(2) {
                    self.compute(rank, disk);
                }
            }
        }
        if let Some(epoch) = self.draining.take_if(|_| dice.one_in(20)) {
            let problem = dice.fails().then(|| Problem::new("the disk is full"));
            if let (None, Some(saved)) = (&problem, disk.epochs.get_mut(&epoch)) {
                for rank in &self.current().seating.of_node(self.node).expect("it is seated").ranks
                {
                    saved.images.entry(*rank).and_modify(|image| image.holders = None);
                }
            }
            self.events.push_back(Event::Drained { epoch, problem });
        }
        if self.halting && !self.is_busy() {
            (self.flight, self.launch, self.halting) = (Flight::default(), None, false);
            self.events.push_back(Event::Halted);
        }
    }

    /// A node that is cut off may write to an epoch that has been deleted.
    fn record<'a>(&self, disk: &'a mut Disk) -> Option<&'a mut Saved> {
        disk.epochs.get_mut(&self.flight.epoch)
    }

    fn step_epoch(&mut self, disk: &mut Disk, dice: &mut Dice) {
        let (epoch, time) = (self.flight.epoch, Duration::ZERO);
        let refusal = |rank, dice: &mut Dice| {
            let (problem, passing) = (Problem::new("a socket"), dice.one_in(2));
            dice.fails().then_some(Event::NotSaved { rank, epoch, problem, passing })
        };
        for rank in self.flight.unwritten.extract_if(.., |_| dice.one_in(2)).collect::<Vec<_>>() {
            let event = refusal(Some(rank), dice);
            if event.is_some() {
                self.record(disk).map(|saved| saved.images.remove(&rank));
            }
            let saved = Event::Saved { rank, epoch, bytes: 100, processor_time: time };
            self.events.push_back(event.unwrap_or(saved));
        }
        for rank in self.flight.unstaged.extract_if(.., |_| dice.one_in(2)).collect::<Vec<_>>() {
            if let Some(event) = refusal(Some(rank), dice) {
                self.events.push_back(event);
                continue;
            }
            let seats = &self.current().seating.seats;
            let partner = || seats[rank as usize % seats.len()].node;
            let holders = disk.has_local_storage.then(|| [self.node, partner()]);
            let image = Image { work: self.work[&rank], holders };
            self.record(disk).map(|saved| saved.images.insert(rank, image));
            self.flight.unwritten.insert(rank);
            self.blocked.extend((self.flight.hold || dice.one_in(2)).then_some(rank));
            self.events.push_back(Event::Staged { rank, epoch, pause: time });
        }
        if dice.one_in(3) && std::mem::take(&mut self.flight.syncing_files) {
            let event = refusal(None, dice);
            if event.is_none() {
                self.record(disk).map(|saved| saved.files.insert(self.node));
            }
            self.events.push_back(event.unwrap_or(Event::FilesSaved { epoch }));
        }
    }

    fn compute(&mut self, rank: Rank, disk: &mut Disk) {
        let work = self.work[&rank];
        if rank == 0 && disk.crash_at == Some(work) {
            self.kill_a_rank(Some(libc::SIGSEGV));
        } else if work < WORK {
            self.work.insert(rank, work + 1);
            self.events.push_back(Event::Output {
                rank,
                stream: Stream::Stdout,
                bytes: vec![work],
            });
        } else {
            self.work.remove(&rank);
            self.exited.insert(rank);
            if self.flight.unstaged.remove(&rank) {
                self.record(disk).map(|saved| saved.exited.insert(rank));
            }
            self.events.push_back(Event::Exited { rank, code: 0, mpi: MpiUse::Finalised });
        }
    }

    fn obey(&mut self, order: &Arc<Order>, disk: &mut Disk) {
        match **order {
            Order::Lease { until } => self.lease_until = until,
            Order::HoldOutput(_) => {}
            Order::Keep { ref epochs } => disk.journal_floor = disk.journal_floor.max(epochs[0]),
            _ if self.halting => panic!("{order:?} during a halt"),
            Order::Launch(_) => {
                assert!(self.launch.replace(order.clone()).is_none(), "launched without a halt");
                let is_first = self.current().seating.seats[0].node == self.node;
                let part = (is_first || !disk.ranks_idle).then(Vec::new);
                self.events.push_back(Event::Gather { topic: "launch".into(), part });
            }
            Order::Gathered { ref parts, .. } => {
                let mut seated: Vec<_> =
                    self.current().seating.seats.iter().map(|it| it.node).collect();
                seated.sort_unstable();
                assert!(
                    disk.ranks_idle || parts.iter().map(|it| it.0).eq(seated),
                    "a part is missing"
                );
                self.restore(disk);
            }
            Order::Prepare => self.events.push_back(Event::Prepared { image_bytes: 100 }),
            Order::Snapshot { epoch, hold } => {
                assert!(self.starting.is_empty(), "a rank is not ready");
                assert!(!self.is_busy(), "two epochs are in flight");
                assert!(self.flight.epoch == 0 || self.flight.closed, "an epoch was left open");
                let unstaged = self.work.keys().copied().collect();
                self.flight = Flight { epoch, hold, unstaged, ..Flight::default() };
                self.record(disk).into_iter().for_each(|saved| saved.exited.extend(&self.exited));
            }
            Order::Cut { epoch } => {
                self.close(epoch, !self.flight.hold);
                self.flight.syncing_files = true;
            }
            Order::Abandon { epoch } => self.close(epoch, true),
            Order::Drain { epoch } => assert_eq!(self.draining.replace(epoch), None),
            Order::Halt { .. } => {
                self.work.clear();
                self.starting.clear();
                self.blocked.clear();
                self.flight.unstaged.clear();
                (self.draining, self.halting) = (None, true);
            }
            Order::Input { .. } | Order::Signal(_) => unreachable!("the machine does not give it"),
        }
    }

    fn close(&mut self, epoch: Epoch, release: bool) {
        assert_eq!(epoch, self.flight.epoch);
        assert!(self.flight.unstaged.is_empty(), "a rank has yet to stage");
        self.flight.closed = true;
        self.blocked.retain(|_| !release);
    }

    fn restore(&mut self, disk: &mut Disk) {
        let Launch { incarnation, from, exited, seating } = self.current();
        // A node that is cut off has no lease, and so touches nothing.
        if *incarnation < disk.incarnation {
            return;
        }
        disk.incarnation = *incarnation;
        assert!(*from >= disk.journal_floor, "the journal no longer reaches epoch {from}");
        let ranks = seating.of_node(self.node).expect("it is seated").ranks.iter().copied();
        let (gone, living): (BTreeSet<_>, _) = ranks.partition(|rank| exited.contains(rank));
        let work_of = |rank: Rank| {
            let Some(saved) = disk.epochs.get(from) else {
                return (*from == 0).then_some((rank, 0));
            };
            let Image { work, holders } = saved.images[&rank];
            let is_held =
                holders.is_none_or(|it| it.iter().any(|&it| seating.of_node(it).is_some()));
            (is_held && !saved.damaged).then_some((rank, work))
        };
        match living.iter().copied().map(work_of).collect() {
            Some(work) => (self.work, self.starting, self.exited) = (work, living, gone),
            None => {
                let problem = Problem::new("an image is damaged");
                self.events.push_back(Event::Unusable { epoch: *from, problem, damaged: true });
            }
        }
    }
}
