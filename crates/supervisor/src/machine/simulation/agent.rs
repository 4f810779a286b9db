//! A model of an agent and its ranks, which checks every order against the contract.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use belay_control::node::{Event, MpiUse, Order};
use belay_control::{Epoch, Problem, Rank};

use super::Dice;

/// The steps that a rank computes before it exits.
pub const WORK: u32 = 150;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Process {
    Gone,
    Starting,
    Computing,
    /// Has staged, and cannot go on until the cut or, if held, until the epoch is abandoned.
    Blocked,
    Exited,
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

/// What an epoch has put on disk.
#[derive(Default)]
pub struct Saved {
    /// The work done by each rank that has an image.
    pub images: BTreeMap<Rank, u32>,
    pub exited: BTreeSet<Rank>,
    pub files: bool,
    pub damaged: bool,
}

#[derive(Default)]
pub struct Agent {
    orders: VecDeque<Order>,
    pub events: VecDeque<Event>,
    pub saved: BTreeMap<Epoch, Saved>,
    /// The oldest epoch that the journal can return to.
    pub journal_floor: Epoch,
    /// Rank 0 crashes whenever it has done this much.
    pub crash_at: Option<u32>,
    processes: Vec<Process>,
    work: Vec<u32>,
    flight: Flight,
    launched: bool,
    halting: bool,
    /// Only a launch brings a new agent; until then orders go nowhere.
    present: bool,
}

impl Agent {
    pub fn new(ranks: u32) -> Self {
        let ranks = ranks as usize;
        Self { processes: vec![Process::Gone; ranks], work: vec![0; ranks], ..Self::default() }
    }

    pub fn order(&mut self, order: Order) {
        self.present |= matches!(order, Order::Launch { .. });
        self.orders.extend(self.present.then_some(order));
    }

    pub fn is_writing(&self, epoch: Epoch) -> bool {
        self.flight.epoch == epoch && self.is_busy()
    }

    fn is_busy(&self) -> bool {
        let Flight { unstaged, unwritten, syncing_files, .. } = &self.flight;
        !unstaged.is_empty() || !unwritten.is_empty() || *syncing_files
    }

    pub fn has_finished(&self) -> bool {
        self.work.iter().all(|&work| work == WORK)
    }

    pub fn is_idle(&self) -> bool {
        !self.launched
    }

    /// The agent dies, and with it all that was on its way.
    pub fn vanish(&mut self) {
        self.present = false;
        self.orders.clear();
        self.events.clear();
        self.processes.fill(Process::Gone);
        (self.flight, self.launched, self.halting) = (Flight::default(), false, false);
    }

    pub fn kill(&mut self, rank: Rank, signal: Option<i32>) {
        if !matches!(self.processes[rank as usize], Process::Gone | Process::Exited) {
            self.processes[rank as usize] = Process::Gone;
            self.flight.unstaged.remove(&rank);
            self.events.push_back(Event::Died { rank, signal });
        }
    }

    pub fn step(&mut self, dice: &mut Dice, faulty: bool) {
        while dice.one_in(2)
            && let Some(order) = self.orders.pop_front()
        {
            self.obey(order);
        }
        for rank in (0..).take(self.processes.len()) {
            if dice.one_in(2) {
                self.step_rank(rank, dice, faulty);
            }
            if dice.one_in(4) && self.flight.unwritten.remove(&rank) {
                let (epoch, processor_time) = (self.flight.epoch, Duration::ZERO);
                if faulty && dice.one_in(20) {
                    self.refuse(Some(rank), dice);
                } else {
                    self.events.push_back(Event::Saved { rank, epoch, bytes: 100, processor_time });
                }
            }
        }
        if dice.one_in(3) && std::mem::take(&mut self.flight.syncing_files) {
            if faulty && dice.one_in(20) {
                self.refuse(None, dice);
            } else {
                self.record().files = true;
                self.events.push_back(Event::FilesSaved { epoch: self.flight.epoch });
            }
        }
        if self.halting && !self.is_busy() {
            (self.flight, self.launched, self.halting) = (Flight::default(), false, false);
            self.events.push_back(Event::Halted);
        }
    }

    fn record(&mut self) -> &mut Saved {
        self.saved.get_mut(&self.flight.epoch).expect("the epoch's directory exists")
    }

    fn refuse(&mut self, rank: Option<Rank>, dice: &mut Dice) {
        rank.map(|rank| self.record().images.remove(&rank));
        let (epoch, problem) = (self.flight.epoch, Problem::new("a socket"));
        self.events.push_back(Event::NotSaved { rank, epoch, problem, passing: dice.one_in(2) });
    }

    fn step_rank(&mut self, rank: Rank, dice: &mut Dice, faulty: bool) {
        let (index, epoch) = (rank as usize, self.flight.epoch);
        let work = self.work[index];
        match self.processes[index] {
            Process::Starting => {
                self.processes[index] = Process::Computing;
                self.events.push_back(Event::Ready { rank });
            }
            Process::Computing if dice.one_in(2) && self.flight.unstaged.remove(&rank) => {
                if faulty && dice.one_in(20) {
                    return self.refuse(Some(rank), dice);
                }
                self.record().images.insert(rank, work);
                self.flight.unwritten.insert(rank);
                if self.flight.hold || dice.one_in(2) {
                    self.processes[index] = Process::Blocked;
                }
                self.events.push_back(Event::Staged { rank, epoch, pause: Duration::ZERO });
            }
            Process::Computing if rank == 0 && self.crash_at == Some(work) => {
                self.kill(rank, Some(libc::SIGSEGV));
            }
            Process::Computing if work == WORK => {
                self.processes[index] = Process::Exited;
                if self.flight.unstaged.remove(&rank) {
                    self.record().exited.insert(rank);
                }
                self.events.push_back(Event::Exited { rank, code: 0, mpi: MpiUse::Finalised });
            }
            Process::Computing => self.work[index] += 1,
            Process::Gone | Process::Blocked | Process::Exited => {}
        }
    }

    fn obey(&mut self, order: Order) {
        assert!(!self.halting, "{order:?} during a halt");
        match order {
            Order::Launch(launch) => self.launch(launch.from, &launch.exited),
            Order::Prepare => self.events.push_back(Event::Prepared { image_bytes: 100 }),
            Order::Snapshot { epoch, hold } => {
                assert!(!self.processes.contains(&Process::Starting), "a rank is not ready");
                assert!(!self.is_busy(), "two epochs are in flight");
                assert!(self.flight.epoch == 0 || self.flight.closed, "an epoch was left open");
                let ranks_in = |state| {
                    (0..).zip(&self.processes).filter(move |it| *it.1 == state).map(|it| it.0)
                };
                let exited = ranks_in(Process::Exited).collect();
                let unstaged = ranks_in(Process::Computing).collect();
                self.flight = Flight { epoch, hold, unstaged, ..Flight::default() };
                self.record().exited = exited;
            }
            Order::Cut { epoch } => {
                self.close(epoch, !self.flight.hold);
                self.flight.syncing_files = true;
            }
            Order::Abandon { epoch } => self.close(epoch, true),
            Order::Keep { epochs } => self.journal_floor = self.journal_floor.max(epochs[0]),
            Order::Halt { .. } => {
                self.processes.fill(Process::Gone);
                self.flight.unstaged.clear();
                self.halting = true;
            }
            other => unreachable!("the machine does not give {other:?}"),
        }
    }

    fn close(&mut self, epoch: Epoch, release: bool) {
        assert_eq!(epoch, self.flight.epoch);
        assert!(self.flight.unstaged.is_empty(), "a rank has yet to stage");
        self.flight.closed = true;
        for process in self.processes.iter_mut().filter(|it| release && **it == Process::Blocked) {
            *process = Process::Computing;
        }
    }

    fn launch(&mut self, from: Epoch, exited: &[Rank]) {
        assert!(!std::mem::replace(&mut self.launched, true), "launched without a halt");
        assert!(from >= self.journal_floor, "the journal no longer reaches epoch {from}");
        let saved = self.saved.get(&from);
        if saved.is_some_and(|saved| saved.damaged) {
            let problem = Problem::new("a bad checksum");
            return self.events.push_back(Event::Unusable { epoch: from, problem, damaged: true });
        }
        for (rank, (process, work)) in (0..).zip(self.processes.iter_mut().zip(&mut self.work)) {
            (*process, *work) = match from {
                0 => (Process::Starting, 0),
                _ if exited.contains(&rank) => (Process::Exited, WORK),
                _ => (Process::Starting, saved.expect("the epoch is on disk").images[&rank]),
            };
        }
    }
}
