//! Every decision of the supervisor, with no I/O and no clock.
//!
//! An [`Input`] and the time go in; [`Action`]s and the next deadline come out. This file launches
//! and ends the job, `checkpointing` takes it through epochs, `retention` keeps and drains them,
//! `recovery` rolls it back, and `terminating` stops it in time. The tree of controllers answers
//! for all ranks at once, so nothing here grows with their number.

mod checkpointing;
mod epoch;
mod interval;
mod messages;
mod recovery;
mod retention;
#[cfg(test)]
mod simulation;
mod stacks;
mod strikes;
mod terminating;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use belay_control::node::{Event, MpiUse, Order};
use belay_control::{Epoch, Problem, Rank};
use belay_crew::Answer;

use self::checkpointing::Checkpointing;
pub use self::interval::Every;
pub use self::messages::{
    Action, Checkpoint, Client, Ending, Input, Recovery, Request, Shortage, State,
};
use self::recovery::Failure;
use self::retention::Draining;
pub use self::stacks::Stacks;
use self::strikes::Strikes;
use self::terminating::Terminating;

/// After this long without every rank through `MPI_Init`, the user is told.
const UNPROTECTED_WARNING: Duration = Duration::from_secs(10);
/// How long the others get to print their last words when a rank exits with an error.
const ERROR_GRACE: Duration = Duration::from_millis(300);
/// How long the others get to end by themselves when they may not need the rank that has gone.
const EXIT_GRACE: Duration = Duration::from_secs(3);
/// How long an agent may take to halt before a rollback, finishing its writes; then it is killed.
const ROLLBACK_HALT_LIMIT: Duration = Duration::from_secs(600);
/// The same at the end of the job.
const FINAL_HALT_LIMIT: Duration = Duration::from_secs(30);
/// The same after Ctrl-C.
const INTERRUPT_HALT_LIMIT: Duration = Duration::from_secs(2);

pub struct Plan {
    /// How many nodes may fail.
    pub nodes: u32,
    /// Whether images go to the nodes' own disks first.
    pub has_local_storage: bool,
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

enum Phase {
    Launching {
        warn_at: Option<Duration>,
    },
    Running {
        since: Duration,
    },
    /// The job is lost, but the remaining ranks may end by themselves until the deadline.
    Lingering {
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
    /// Whether every rank has been ready in this launch.
    has_started: bool,
    has_local_storage: bool,
    draining: Draining,
    /// What the job can return to, oldest first. Never empty.
    kept: Vec<Checkpoint>,
    /// The job's progress at the point where it was last launched.
    launched_at: Duration,
    counters: Counters,
    checkpointing: Checkpointing,
    strikes: Strikes,
    /// The failure that the job has yet to recover from.
    failure: Option<Failure>,
    terminating: Option<Terminating>,
    /// When the allocation ends.
    ends_at: Option<Duration>,
    actions: VecDeque<Action>,
}

impl Machine {
    /// Time counts from this call.
    pub fn start(plan: Plan) -> Self {
        let mut machine = Self {
            now: Duration::ZERO,
            phase: Phase::Ended,
            has_started: false,
            has_local_storage: plan.has_local_storage,
            draining: Draining::default(),
            checkpointing: Checkpointing::new(plan.every, plan.nodes, plan.kept.last()),
            kept: plan.kept,
            launched_at: Duration::ZERO,
            counters: plan.counters,
            strikes: Strikes::new(plan.max_restarts),
            failure: None,
            ends_at: None,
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
            Input::Answer(answer) => self.on_answer(answer),
            Input::Event(event) => self.on_event(event),
            Input::Halted(stacks) => self.on_halted(stacks),
            Input::Lost(cause, ago) => self.on_failure(cause, None, ago),
            Input::Request(client, request) => self.on_request(client, request),
            Input::Interrupt => self.on_interrupt(),
            Input::Terminate(signal) => self.terminate(signal, &strikes::signal_name(signal)),
            Input::Preempted => self.terminate(libc::SIGTERM, "Slurm is ending the allocation"),
            Input::EndsAt(at) => self.ends_at = Some(at),
            Input::Reserved(outcome) => self.on_reserved(outcome),
            Input::Committed(outcome) => self.on_committed(outcome),
            Input::SpaceLow => self.on_space_low(),
            Input::OutputStuck => self.postpone_checkpoint(),
            Input::Deadline => self.on_deadline(),
        }
        self.tend_termination();
        self.drain_if_due();
        self.begin_epoch_if_due();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`Input::Deadline`] is next wanted.
    pub fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Launching { warn_at } => warn_at.into_iter().chain(self.stop_at()).min(),
            Phase::Running { .. } => {
                let give_up_at = self.terminating.map(|it| it.give_up_at);
                [self.next_epoch_at(), self.stop_at(), give_up_at].into_iter().flatten().min()
            }
            Phase::Lingering { deadline, .. } => Some(deadline),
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
            _ if !self.has_started => State::Starting,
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

    fn on_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Ready => self.on_ready(),
            Answer::Exited { used_mpi } => self.on_all_exited(used_mpi),
            Answer::Prepared { image_bytes } => self.on_prepared(image_bytes),
            Answer::Drained { epoch, problem } => self.on_drained(epoch, problem),
            answer => self.on_epoch_answer(answer),
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Exited { rank, code, mpi } => self.on_exited_early(rank, code, mpi),
            Event::Died { rank, signal } => self.on_died(rank, signal),
            Event::Aborted { rank, code } => self.on_aborted(rank, code),
            Event::Unusable { problem, damaged, .. } => self.on_unusable(problem, damaged),
            Event::Fatal(problem) => self.on_fatal(problem),
            Event::Notice(problem) => self.say(problem),
            // The controllers have made answers of the rest.
            _ => {}
        }
    }

    fn launch(&mut self) {
        let Checkpoint { epoch: from, exited, progress, .. } = self.newest().clone();
        (self.has_started, self.launched_at) = (false, progress);
        self.counters.incarnation += 1;
        self.phase =
            Phase::Launching { warn_at: (from == 0).then_some(self.now + UNPROTECTED_WARNING) };
        self.act(Action::Launch { incarnation: self.counters.incarnation, from, exited });
    }

    fn on_ready(&mut self) {
        if matches!(self.phase, Phase::Launching { .. }) {
            (self.has_started, self.phase) = (true, Phase::Running { since: self.now });
            self.note_recovery();
            self.start_checkpointing();
        }
    }

    fn on_exited_early(&mut self, rank: Rank, code: i32, mpi: MpiUse) {
        if self.is_live() {
            let quick = code != 0 && mpi != MpiUse::Finalised;
            let deadline = self.now + if quick { ERROR_GRACE } else { EXIT_GRACE };
            self.give_up_epoch();
            self.phase = Phase::Lingering { ending: early_exit(rank, code, mpi), deadline };
        }
    }

    fn on_all_exited(&mut self, used_mpi: bool) {
        match &self.phase {
            Phase::Lingering { ending: Ending::Failed { code, problem }, .. } if !used_mpi => {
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
            Phase::Lingering { .. } => self.stop_lingering(),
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

    fn on_deadline(&mut self) {
        let now = self.now;
        let is_due = |deadline: &mut Duration| *deadline <= now;
        match &mut self.phase {
            Phase::Launching { warn_at } => {
                if warn_at.take_if(is_due).is_some() {
                    self.say("not every rank has got through MPI_Init yet; the job is not protected until all have");
                }
            }
            Phase::Lingering { deadline, .. } if *deadline <= now => self.stop_lingering(),
            Phase::Halting { deadline, .. } => {
                if deadline.take_if(is_due).is_some() {
                    self.act(Action::KillAgents);
                }
            }
            Phase::Running { .. } | Phase::Lingering { .. } | Phase::Ended => {}
        }
    }

    fn stop_lingering(&mut self) {
        if let Phase::Lingering { ending, .. } = &self.phase {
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

    fn on_halted(&mut self, stacks: Stacks) {
        if !matches!(self.phase, Phase::Halting { .. }) {
            return;
        }
        self.drop_epoch();
        self.forget_drain();
        match std::mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Halting { then: AfterHalt::End(ending), .. } => {
                if let Some(stacks) = stacks.merged() {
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
