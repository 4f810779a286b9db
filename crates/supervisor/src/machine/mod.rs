//! Every decision of the supervisor, with no I/O and no clock.
//!
//! An [`Input`] and the time go in; [`Action`]s and the next deadline come out. This file launches
//! and ends the job, `checkpointing` takes it through epochs, and `recovery` rolls it back.

mod checkpointing;
mod epoch;
mod interval;
mod messages;
mod recovery;
#[cfg(test)]
mod simulation;
mod stacks;
mod strikes;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use belay_control::node::{Event, MpiUse, Order};
use belay_control::{Epoch, Problem, Rank};

use self::checkpointing::Checkpointing;
pub use self::interval::Every;
pub use self::messages::{
    Action, Checkpoint, Client, Ending, Input, Recovery, Request, Shortage, State,
};
use self::recovery::Failure;
use self::stacks::Stacks;
use self::strikes::Strikes;

/// After this long with no rank through `MPI_Init`, the user is told.
const UNPROTECTED_WARNING: Duration = Duration::from_secs(10);
/// How long the others get to print their last words when a rank exits with an error.
const ERROR_GRACE: Duration = Duration::from_millis(300);
/// How long the others get to end by themselves when they may not need the rank that has gone.
const EXIT_GRACE: Duration = Duration::from_secs(3);
/// How long the checkpoint that answers SIGTERM may take.
const TERMINATE_LIMIT: Duration = Duration::from_secs(60);
/// How long an agent may take to halt before a rollback, finishing its writes; then it is killed.
const ROLLBACK_HALT_LIMIT: Duration = Duration::from_secs(600);
/// The same at the end of the job.
const FINAL_HALT_LIMIT: Duration = Duration::from_secs(30);
/// The same after Ctrl-C.
const INTERRUPT_HALT_LIMIT: Duration = Duration::from_secs(2);

pub struct Plan {
    pub ranks: u32,
    pub every: Every,
    pub max_restarts: Option<u32>,
    /// What the job can return to, oldest first. Never empty.
    pub kept: Vec<Checkpoint>,
    pub counters: Counters,
}

/// The numbers that go on rising when a job is resumed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub last_epoch: Epoch,
    pub incarnation: u32,
    pub restarts: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RankState {
    Starting,
    Ready,
    Exited(MpiUse),
}

enum Phase {
    Launching {
        warn_at: Option<Duration>,
    },
    Running {
        since: Duration,
    },
    /// The job is lost, but the remaining ranks may end by themselves until the deadline.
    Draining {
        ending: Ending,
        deadline: Duration,
    },
    Halting {
        then: AfterHalt,
        deadline: Option<Duration>,
    },
    Ended,
}

enum AfterHalt {
    Relaunch,
    End(Ending),
}

pub struct Machine {
    now: Duration,
    phase: Phase,
    ranks: Vec<RankState>,
    /// What the job can return to, oldest first. Never empty.
    kept: Vec<Checkpoint>,
    /// The job's progress at the point where it was last launched.
    launched_at: Duration,
    counters: Counters,
    checkpointing: Checkpointing,
    strikes: Strikes,
    /// The failure that the job has yet to recover from.
    failure: Option<Failure>,
    stacks: Stacks,
    /// The signal that asked for a stop, and when patience with that stop ends.
    terminating: Option<(i32, Duration)>,
    actions: VecDeque<Action>,
}

impl Machine {
    /// Time counts from this call.
    pub fn start(plan: Plan) -> Self {
        let mut machine = Self {
            now: Duration::ZERO,
            phase: Phase::Ended,
            ranks: vec![RankState::Starting; plan.ranks as usize],
            checkpointing: Checkpointing::new(plan.every, plan.kept.last()),
            kept: plan.kept,
            launched_at: Duration::ZERO,
            counters: plan.counters,
            strikes: Strikes::new(plan.max_restarts),
            failure: None,
            stacks: Stacks::default(),
            terminating: None,
            actions: VecDeque::new(),
        };
        machine.launch();
        machine
    }

    pub fn handle(&mut self, now: Duration, input: Input) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.now = now;
        match input {
            Input::Agent(event) => self.on_event(event),
            Input::AgentLost => self.on_agent_lost(),
            Input::Request(client, request) => self.on_request(client, request),
            Input::Interrupt => self.on_interrupt(),
            Input::Terminate(signal) => self.on_terminate(signal),
            Input::Reserved(outcome) => self.on_reserved(outcome),
            Input::Committed(outcome) => self.on_committed(outcome),
            Input::SpaceLow => self.on_space_low(),
            Input::OutputStuck => self.postpone_checkpoint(),
            Input::Deadline => self.on_deadline(),
        }
        self.begin_epoch_if_due();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`Input::Deadline`] is next wanted.
    pub fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Launching { warn_at } => warn_at,
            Phase::Running { .. } => {
                self.next_epoch_at().into_iter().chain(self.terminating.map(|(_, at)| at)).min()
            }
            Phase::Draining { deadline, .. } => Some(deadline),
            Phase::Halting { deadline, .. } => deadline,
            Phase::Ended => None,
        }
    }

    /// The state until [`Action::End`], which says what follows.
    pub fn state(&self) -> State {
        match self.phase {
            _ if self.failure.is_some() => State::Recovering,
            Phase::Launching { .. } | Phase::Halting { then: AfterHalt::Relaunch, .. } => {
                State::Starting
            }
            _ if self.ranks.contains(&RankState::Starting) => State::Starting,
            _ => State::Running,
        }
    }

    pub fn is_terminating(&self) -> bool {
        self.terminating.is_some()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn newest(&self) -> &Checkpoint {
        self.kept.last().expect("the last checkpoint is never given up")
    }

    /// How long the job would have run to get here without failures.
    fn progress(&self) -> Duration {
        match self.phase {
            Phase::Running { since } => self.launched_at + self.now.saturating_sub(since),
            _ => self.launched_at,
        }
    }

    fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Launching { .. } | Phase::Running { .. })
    }

    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn order(&mut self, order: Order) {
        self.act(Action::Order(order));
    }

    fn say(&mut self, message: impl ToString) {
        self.act(Action::Say(message.to_string()));
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Ready { rank } => self.on_ready(rank),
            Event::Exited { rank, code, mpi } => self.on_exited(rank, code, mpi),
            Event::Died { rank, signal } => self.on_died(rank, signal),
            Event::Aborted { rank, code } => self.on_aborted(rank, code),
            Event::Unusable { problem, damaged, .. } => self.on_unusable(problem, damaged),
            Event::Fatal(problem) => self.on_fatal(problem),
            Event::Notice(problem) => self.say(problem),
            Event::Stack { rank, frames } => self.stacks.add(rank, frames),
            Event::Halted => self.on_halted(),
            Event::Prepared { image_bytes } => self.on_prepared(image_bytes),
            Event::Staged { .. }
            | Event::Saved { .. }
            | Event::FilesSaved { .. }
            | Event::NotSaved { .. } => self.on_epoch_event(event),
            Event::Drained { .. }
            | Event::Gather { .. }
            | Event::Process { .. }
            | Event::Output { .. }
            | Event::WantInput { .. } => {}
        }
    }

    fn launch(&mut self) {
        let Checkpoint { epoch: from, exited, progress, .. } = self.newest().clone();
        self.ranks.fill(RankState::Starting);
        for &rank in &exited {
            self.ranks[rank as usize] = RankState::Exited(MpiUse::Finalised);
        }
        self.launched_at = progress;
        self.counters.incarnation += 1;
        self.phase =
            Phase::Launching { warn_at: (from == 0).then_some(self.now + UNPROTECTED_WARNING) };
        self.order(Order::Launch(belay_control::node::Launch {
            incarnation: self.counters.incarnation,
            from,
            exited,
            seating: Default::default(),
        }));
    }

    fn on_ready(&mut self, rank: Rank) {
        let state = &mut self.ranks[rank as usize];
        if *state == RankState::Starting {
            *state = RankState::Ready;
        }
        if matches!(self.phase, Phase::Launching { .. })
            && !self.ranks.contains(&RankState::Starting)
        {
            self.phase = Phase::Running { since: self.now };
            self.note_recovery();
            self.start_checkpointing();
        }
    }

    fn on_exited(&mut self, rank: Rank, code: i32, mpi: MpiUse) {
        self.ranks[rank as usize] = RankState::Exited(mpi);
        if code == 0 && mpi == MpiUse::Finalised {
            self.on_rank_finished(rank);
            self.on_ready(rank);
        } else if self.is_live() {
            let quick = code != 0 && mpi != MpiUse::Finalised;
            let deadline = self.now + if quick { ERROR_GRACE } else { EXIT_GRACE };
            self.give_up_epoch();
            self.phase = Phase::Draining { ending: early_exit(rank, code, mpi), deadline };
        }
        if self.ranks.iter().all(|state| matches!(state, RankState::Exited(_))) {
            self.on_all_exited();
        }
    }

    fn on_all_exited(&mut self) {
        let without_mpi = self.ranks.iter().all(|&state| state == RankState::Exited(MpiUse::Never));
        match &self.phase {
            Phase::Draining { ending: Ending::Failed { code, problem }, .. } if without_mpi => {
                let cause = format!(
                    "{}; no rank called MPI_Init, so this is not an MPI program, \
                     or it ended before it got there",
                    problem.cause
                );
                let problem = Problem::new(cause).hint(
                    "Belay protects dynamically linked MPI programs, and a script must pass its \
                     environment on to them; try `belay doctor PROG`",
                );
                self.end(Ending::Failed { code: *code, problem });
            }
            Phase::Draining { .. } => self.finish_draining(),
            _ if self.is_live() => self.end(Ending::Finished),
            _ => {}
        }
    }

    fn on_aborted(&mut self, rank: Rank, code: i32) {
        if self.is_live() {
            let problem = Problem::new(format!("rank {rank} called MPI_Abort with code {code}"));
            // Only the low byte reaches the shell, where code 256 must not look like success.
            let code = if code != 0 && code & 0xff == 0 { 1 } else { code & 0xff };
            self.end(Ending::Failed { code, problem });
        }
    }

    fn on_fatal(&mut self, problem: Problem) {
        match &self.phase {
            Phase::Halting { then: AfterHalt::End(_), .. } => self.say(problem),
            _ => self.end(Ending::Failed { code: 1, problem }),
        }
    }

    fn on_interrupt(&mut self) {
        if !matches!(self.phase, Phase::Halting { then: AfterHalt::End(_), .. }) {
            self.end(Ending::Signalled(libc::SIGINT));
        }
        if let Phase::Halting { deadline: Some(deadline), .. } = &mut self.phase {
            *deadline = (self.now + INTERRUPT_HALT_LIMIT).min(*deadline);
        }
    }

    fn on_terminate(&mut self, signal: i32) {
        if self.terminating.is_some() {
            return;
        }
        self.terminating = Some((signal, self.now + TERMINATE_LIMIT));
        match self.phase {
            Phase::Running { .. } => {
                self.say(format!("{}: checkpointing, then stopping", strikes::signal_name(signal)));
            }
            // Nothing has been computed since the last checkpoint.
            Phase::Launching { .. } | Phase::Halting { then: AfterHalt::Relaunch, .. } => {
                self.end(Ending::Signalled(signal));
            }
            _ => {}
        }
    }

    fn on_deadline(&mut self) {
        let now = self.now;
        let is_due = |deadline: &mut Duration| *deadline <= now;
        match &mut self.phase {
            Phase::Launching { warn_at } => {
                if warn_at.take_if(is_due).is_some() && !self.ranks.contains(&RankState::Ready) {
                    self.say("no rank has got through MPI_Init yet; the job is not protected until all have");
                }
            }
            Phase::Running { .. } => {
                if let Some((signal, _)) = self.terminating.filter(|&(_, limit)| limit <= now) {
                    self.say(format!("no checkpoint could be taken within {TERMINATE_LIMIT:?}"));
                    self.end(Ending::Signalled(signal));
                }
            }
            Phase::Draining { deadline, .. } if *deadline <= now => self.finish_draining(),
            Phase::Halting { deadline, .. } => {
                if deadline.take_if(is_due).is_some() {
                    self.act(Action::KillAgent);
                }
            }
            Phase::Draining { .. } | Phase::Ended => {}
        }
    }

    fn finish_draining(&mut self) {
        if let Phase::Draining { ending, .. } = &self.phase {
            self.end(ending.clone());
        }
    }

    fn end(&mut self, ending: Ending) {
        self.halt(AfterHalt::End(ending), false);
    }

    /// During a halt, this changes only what follows it.
    fn halt(&mut self, then: AfterHalt, stacks: bool) {
        let limit = match then {
            AfterHalt::Relaunch => ROLLBACK_HALT_LIMIT,
            AfterHalt::End(_) => FINAL_HALT_LIMIT,
        };
        if !matches!(self.phase, Phase::Halting { .. }) {
            self.order(Order::Halt { stacks });
        }
        self.phase = Phase::Halting { then, deadline: Some(self.now + limit) };
    }

    fn on_halted(&mut self) {
        if !matches!(self.phase, Phase::Halting { .. }) {
            return;
        }
        self.drop_epoch();
        match std::mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Halting { then: AfterHalt::End(ending), .. } => {
                if let Some(stacks) = self.stacks.merged() {
                    self.say(stacks);
                }
                self.answer_remaining_clients(&ending);
                self.act(Action::End(ending));
            }
            _ => self.relaunch(),
        }
    }
}

/// The ending of a job whose rank exited with an error, or without finalising MPI.
fn early_exit(rank: Rank, code: i32, mpi: MpiUse) -> Ending {
    let problem = match (code, mpi) {
        (0, MpiUse::Never) => Problem::new(format!("rank {rank} exited without using MPI"))
            .hint("every rank must call MPI_Init and MPI_Finalize"),
        (0, _) => Problem::new(format!("rank {rank} exited without calling MPI_Finalize"))
            .hint("every rank must call MPI_Finalize before it exits"),
        _ => Problem::new(format!("rank {rank} exited with code {code}")),
    };
    Ending::Failed { code: if code == 0 { 1 } else { code }, problem }
}
