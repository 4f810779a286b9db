//! The nodes, their agents and supervisor, and bad luck.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::Dice;
use super::machine::View;
use super::network::Network;
use super::plan::Plan;
use super::program::{History, Line, Program, check_consistent};
use crate::safeguard::Safeguard;
use crate::{Address, Epoch, Layout, Peer};

/// Counted from the last recovery; far more than any plan for four ranks needs.
const STEPS_UNTIL_HUNG: usize = 100_000;
const MOST_KILLS: usize = 6;
const KEPT_EPOCHS: usize = 2;

/// The edges that the runs must reach between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    ForcedSnapshot,
    AbandonedEpoch,
    FreshStart,
    FallBack,
    RestoreWithExitedRank,
    KillDuringRecovery,
    SenderWroteItsHalf,
    ReceiverTookOver,
    RefusedCopy,
    FileChangeWaited,
    BreakLostBytes,
    CallsCrossed,
    CalledDepartedRank,
    ReadIntoBuffer,
    RestoreChangedLink,
}

pub const EVENTS: [Event; 15] = [
    Event::ForcedSnapshot,
    Event::AbandonedEpoch,
    Event::FreshStart,
    Event::FallBack,
    Event::RestoreWithExitedRank,
    Event::KillDuringRecovery,
    Event::SenderWroteItsHalf,
    Event::ReceiverTookOver,
    Event::RefusedCopy,
    Event::FileChangeWaited,
    Event::BreakLostBytes,
    Event::CallsCrossed,
    Event::CalledDepartedRank,
    Event::ReadIntoBuffer,
    Event::RestoreChangedLink,
];

pub type Coverage = BTreeSet<Event>;

#[derive(Clone)]
enum Process {
    /// To be started afresh, or restored from an image.
    Coming(Option<Box<(Program, Vec<u8>)>>),
    Alive(Box<Program>),
    /// Taken out of the table while it is inside a call.
    Running,
    Killed,
    Exited(History),
}

#[derive(Clone)]
struct Checkpoint {
    epoch: Epoch,
    /// What each rank is when the job returns here; `None` until that is known.
    ranks: Vec<Option<Process>>,
    has_failed: bool,
    /// The length of the file at the cut: the moment when the last rank snapshotted.
    file_length: Option<usize>,
}

pub struct World {
    pub dice: Dice,
    pub plan: Rc<Plan>,
    pub refusals_in_four: usize,
    pub incarnation: usize,
    pub network: Network,
    pub shared: Vec<u8>,
    pub memories: Vec<Vec<u8>>,
    /// For each rank, where peers have written since it last polled, and what was there before. It
    /// cannot tell that those writes have ended, so an image taken now may lack them.
    pub overwritten: Vec<Vec<(Address, Vec<u8>)>>,
    pub has_arrived: Vec<bool>,
    pub file: Vec<Line>,
    processes: Vec<Process>,
    exited_at_restore: Vec<Peer>,
    last_epoch: Epoch,
    in_flight: Option<Checkpoint>,
    committed: Vec<Checkpoint>,
    coverage: Coverage,
}

impl World {
    pub fn new(mut dice: Dice) -> Self {
        let plan = Rc::new(Plan::new(&mut dice));
        let ranks = plan.steps.len();
        Self {
            refusals_in_four: dice.pick(&[0, 0, 0, 1, 4]),
            network: Network::new(&mut dice, ranks),
            dice,
            incarnation: 0,
            shared: vec![0; ranks * Layout::new(plan.geometry).segment_bytes()],
            memories: vec![Vec::new(); ranks],
            overwritten: vec![Vec::new(); ranks],
            has_arrived: vec![false; ranks],
            file: Vec::new(),
            processes: vec![Process::Coming(None); ranks],
            exited_at_restore: Vec::new(),
            last_epoch: 0,
            in_flight: None,
            committed: Vec::new(),
            coverage: Coverage::new(),
            plan,
        }
    }

    pub fn run(mut self) -> Coverage {
        self.steps_to_finish();
        self.coverage
    }

    /// Runs the job to its end and checks it. The kills run out, so it must get there.
    pub fn steps_to_finish(&mut self) -> usize {
        let ranks = self.processes.len();
        let (epoch_odds, signal_odds) = (self.dice.pick(&[3, 40]), self.dice.pick(&[2, 15, 60]));
        let kill_odds = self.dice.pick(&[60, 200, 500]);
        let (mut steps, mut recovered_at, mut favourite) = (0, 0, 0);
        while !self.processes.iter().all(|process| matches!(process, Process::Exited(_))) {
            steps += 1;
            assert!(
                steps - recovered_at < STEPS_UNTIL_HUNG * (ranks * ranks / 16).max(1),
                "the job hangs"
            );
            // One rank often runs for a while, so that others fall behind.
            if self.dice.one_in(3) {
                favourite = self.dice.below(ranks);
            }
            self.run_rank(favourite);
            // A job that hangs need not be imaged for ever.
            if self.dice.one_in(epoch_odds) && steps - recovered_at < STEPS_UNTIL_HUNG / 50 {
                self.start_epoch();
            }
            if self.dice.one_in(signal_odds) {
                let rank = self.dice.below(ranks);
                self.signal(rank);
            }
            self.tend_network();
            self.conclude_epoch();
            if self.processes.iter().any(|process| matches!(process, Process::Killed)) {
                if self.dice.one_in(10) {
                    self.recover();
                    recovered_at = steps;
                }
            } else if self.incarnation < MOST_KILLS && self.dice.one_in(kill_odds) {
                let rank = self.dice.below(ranks);
                self.kill(rank);
            }
        }
        let histories = self.processes.iter().filter_map(|process| match process {
            Process::Exited(history) => Some(history),
            _ => None,
        });
        check_consistent(&self.plan, &histories.collect::<Vec<_>>(), &self.file);
        steps
    }

    pub fn note(&mut self, event: Event) {
        self.coverage.insert(event);
    }

    pub fn is_gone(&self, rank: Peer) -> bool {
        matches!(self.processes[rank], Process::Killed | Process::Exited(_))
    }

    pub fn run_rank(&mut self, rank: Peer) {
        self.processes[rank] = match std::mem::replace(&mut self.processes[rank], Process::Running)
        {
            Process::Coming(image) if self.dice.one_in(8) => {
                Process::Alive(self.bring_up(rank, image))
            }
            Process::Alive(mut program) => {
                let has_exited = program.advance(&mut View::new(self, rank));
                if let Some(epoch) = program.engine.snapshot_due() {
                    self.note(Event::ForcedSnapshot);
                    self.snapshot(rank, &mut program, epoch);
                }
                if has_exited { Process::Exited(program.history) } else { Process::Alive(program) }
            }
            unchanged => unchanged,
        };
    }

    fn bring_up(&mut self, rank: Peer, image: Option<Box<(Program, Vec<u8>)>>) -> Box<Program> {
        self.has_arrived[rank] = true;
        let Some(image) = image else {
            self.memories[rank] = vec![0; self.plan.memory_bytes[rank]];
            return Box::new(Program::new(&View::new(self, rank)));
        };
        let (mut program, memory) = *image;
        self.memories[rank] = memory;
        let exited = self.exited_at_restore.clone();
        program.engine.restore(&mut View::new(self, rank), exited.into_iter());
        Box::new(program)
    }

    fn start_epoch(&mut self) {
        let is_up = |process: &Process| matches!(process, Process::Alive(_) | Process::Exited(_));
        if self.in_flight.is_none() && self.processes.iter().all(is_up) {
            self.last_epoch += 1;
            let (epoch, ranks) = (self.last_epoch, vec![None; self.processes.len()]);
            self.in_flight =
                Some(Checkpoint { epoch, ranks, has_failed: false, file_length: None });
        }
    }

    fn signal(&mut self, rank: Peer) {
        if let Some(Checkpoint { epoch, .. }) = self.in_flight
            && let Process::Alive(program) = &self.processes[rank]
            && program.engine.epoch() < epoch
        {
            let mut program = program.clone();
            self.snapshot(rank, &mut program, epoch);
            self.processes[rank] = Process::Alive(program);
        }
    }

    fn snapshot(&mut self, rank: Peer, program: &mut Program, epoch: Epoch) {
        program.engine.save(&mut View::new(self, rank), epoch);
        let checkpoint = self.in_flight.as_mut().expect("an epoch lasts until all have entered it");
        assert_eq!(checkpoint.epoch, epoch);
        let mut memory = self.memories[rank].clone();
        for (address, old) in &self.overwritten[rank] {
            memory[*address..][..old.len()].copy_from_slice(old);
        }
        let image = (program.clone(), memory);
        checkpoint.ranks[rank] = Some(Process::Coming(Some(Box::new(image))));
        checkpoint.has_failed |= self.dice.one_in(20);
    }

    /// Notices the cut, and some time later commits the epoch or abandons it.
    fn conclude_epoch(&mut self) {
        let Some(checkpoint) = &mut self.in_flight else { return };
        for (saved, process) in checkpoint.ranks.iter_mut().zip(&self.processes) {
            if saved.is_none() && matches!(process, Process::Exited(_)) {
                *saved = Some(process.clone());
            }
        }
        if checkpoint.ranks.iter().any(Option::is_none) {
            return;
        }
        checkpoint.file_length.get_or_insert(self.file.len());
        match self.in_flight.take_if(|_| self.dice.one_in(5)) {
            Some(checkpoint) if checkpoint.has_failed => self.note(Event::AbandonedEpoch),
            Some(checkpoint) => self.committed.push(checkpoint),
            None => {}
        }
        self.committed.drain(..self.committed.len().saturating_sub(KEPT_EPOCHS));
    }

    /// Says whether the line was written. After its snapshot a rank must wait for the cut.
    pub fn append_line(&mut self, rank: Peer, line: Line) -> bool {
        let must_wait = self.in_flight.as_ref().is_some_and(|checkpoint| {
            checkpoint.ranks[rank].is_some() && checkpoint.file_length.is_none()
        });
        if must_wait && Safeguard::FileChangesWaitForTheCut.holds() {
            self.note(Event::FileChangeWaited);
            return false;
        }
        self.file.push(line);
        true
    }

    fn kill(&mut self, rank: Peer) {
        if matches!(self.processes[rank], Process::Coming(Some(_))) {
            self.note(Event::KillDuringRecovery);
        }
        if !self.is_gone(rank) {
            self.processes[rank] = Process::Killed;
        }
    }

    fn recover(&mut self) {
        self.incarnation += 1;
        self.in_flight = None;
        let network = Network::new(&mut self.dice, self.processes.len());
        if network.separates(0, 1) != self.network.separates(0, 1) && !self.committed.is_empty() {
            self.note(Event::RestoreChangedLink);
        }
        self.network = network;
        self.shared.fill(0);
        self.overwritten.fill(Vec::new());
        self.has_arrived.fill(false);
        if self.committed.len() == KEPT_EPOCHS && self.dice.one_in(5) {
            self.note(Event::FallBack);
            self.committed.pop();
        }
        if let Some(checkpoint) = self.committed.last() {
            self.file.truncate(checkpoint.file_length.expect("it was committed"));
            self.processes = checkpoint.ranks.iter().flatten().cloned().collect();
        } else {
            self.note(Event::FreshStart);
            self.file.clear();
            self.processes.fill(Process::Coming(None));
        }
        self.exited_at_restore =
            (0..self.processes.len()).filter(|rank| self.is_gone(*rank)).collect();
        if !self.exited_at_restore.is_empty() {
            self.note(Event::RestoreWithExitedRank);
        }
    }
}
