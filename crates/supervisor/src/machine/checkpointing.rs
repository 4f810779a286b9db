//! When epochs begin, and what happens when they commit or fail.

use std::mem;
use std::time::Duration;

use belay_control::node::Order;
use belay_control::{Epoch, Problem};
use belay_crew::{Answer, Refusal};

use super::epoch::{Flight, Step};
use super::interval::{Every, Schedule};
use super::terminating::Terminating;
use super::{Action, AfterHalt, Checkpoint, Client, Ending, Machine, Phase, Request, Shortage};

/// A passing failure is retried this often, at doubling delays, before it counts as lasting.
const QUIET_RETRIES: u32 = 7;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const STUCK_OUTPUT_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Preparing,
    Reserving {
        image_bytes: u64,
    },
    Flying(Flight),
    Committing(Flight, Checkpoint),
    /// The newest epoch has committed, and the ranks stay parked until it has been drained.
    Holding,
}

#[derive(Default)]
pub struct Checkpointing {
    pub schedule: Schedule,
    stage: Stage,
    /// When the schedule wants the next epoch.
    due: Option<Duration>,
    /// When to try again after a passing failure; no epoch begins before then.
    retry_at: Option<Duration>,
    retries: u32,
    /// The last failure that the user was told about.
    reported: Option<String>,
    /// Clients that need an epoch which begins after they asked.
    waiting: Vec<(Client, Request)>,
    /// Clients that the epoch in flight will satisfy.
    served: Vec<(Client, Request)>,
    /// Clients that are answered once the job runs on its new hosts.
    moving: Vec<(Client, Request)>,
    /// When the latest epoch began.
    began: Duration,
    /// The same for the oldest committed one that the job directory has yet to catch up with.
    timed: Option<(Epoch, Duration)>,
    /// How long a checkpoint last took to get there.
    pub duration: Option<Duration>,
}

impl Checkpointing {
    pub fn new(every: Every, nodes: u32, newest: Option<&Checkpoint>) -> Self {
        let mut schedule = Schedule::new(every, nodes);
        newest.into_iter().filter(|newest| newest.epoch > 0).for_each(|it| schedule.measured(it));
        Self { schedule, ..Self::default() }
    }

    pub fn epoch_in_flight(&self) -> Option<Epoch> {
        if let Stage::Flying(flight) = &self.stage { Some(flight.epoch()) } else { None }
    }

    fn take_clients(&mut self) -> Vec<(Client, Request)> {
        self.served.drain(..).chain(self.waiting.drain(..)).collect()
    }
}

impl Machine {
    pub(super) fn start_checkpointing(&mut self) {
        // The launch has worked, so epochs that were withdrawn or left half written can go.
        self.drop_old_checkpoints();
        self.schedule_next_epoch();
        for (client, _) in mem::take(&mut self.checkpointing.moving) {
            self.act(Action::Reply(client, Ok(self.newest().epoch)));
        }
    }

    fn schedule_next_epoch(&mut self) {
        let interval = self.checkpointing.schedule.interval(self.now);
        self.checkpointing.due = interval.map(|interval| self.now.saturating_add(interval));
        self.checkpointing.retry_at = None;
        self.checkpointing.retries = 0;
    }

    pub(super) fn postpone_checkpoint(&mut self) {
        let earliest = self.now + STUCK_OUTPUT_DELAY;
        self.checkpointing.due = self.checkpointing.due.map(|due| due.max(earliest));
    }

    pub(super) fn next_epoch_at(&self) -> Option<Duration> {
        let Checkpointing { stage, due, retry_at, waiting, .. } = &self.checkpointing;
        if !matches!((&self.phase, stage), (Phase::Running { .. }, Stage::Idle)) {
            return None;
        }
        let asked = !waiting.is_empty() || self.terminating.is_some();
        let is_first = self.checkpointing.began.is_zero();
        let measure_at = self.measure_at().filter(|_| is_first).unwrap_or(Duration::MAX);
        retry_at.or(asked.then_some(self.now)).or(due.map(|due| due.min(measure_at)))
    }

    pub(super) fn begin_epoch_if_due(&mut self) {
        if self.next_epoch_at().is_some_and(|at| at <= self.now) {
            self.checkpointing.stage = Stage::Preparing;
            self.checkpointing.began = self.now;
            self.order(Order::Prepare);
        }
    }

    pub(super) fn on_request(&mut self, client: Client, request: Request) {
        self.checkpointing.waiting.push((client, request));
    }

    pub(super) fn on_prepared(&mut self, image_bytes: u64) {
        if self.is_live() && matches!(self.checkpointing.stage, Stage::Preparing) {
            self.counters.last_epoch += 1;
            self.checkpointing.served = mem::take(&mut self.checkpointing.waiting);
            self.reserve(image_bytes);
        }
    }

    fn reserve(&mut self, image_bytes: u64) {
        self.checkpointing.stage = Stage::Reserving { image_bytes };
        self.act(Action::Reserve { epoch: self.counters.last_epoch, image_bytes });
    }

    pub(super) fn on_reserved(&mut self, outcome: Result<(), Shortage>) {
        let Stage::Reserving { image_bytes } = self.checkpointing.stage else { return };
        let Err(Shortage { problem, missing_bytes }) = outcome else { return self.snapshot() };
        match self.spare_checkpoint().zip(missing_bytes) {
            Some((&Checkpoint { epoch, bytes, .. }, missing)) if bytes >= missing => {
                self.give_up_checkpoint(epoch);
                self.reserve(image_bytes);
            }
            _ => self.fail_epoch(Refusal { problem, passing: false }),
        }
    }

    fn snapshot(&mut self) {
        let epoch = self.counters.last_epoch;
        let hold = self.terminating.is_some()
            || self.checkpointing.served.iter().any(|(_, it)| *it != Request::Checkpoint);
        let flight = Flight::new(epoch, self.progress(), hold, self.has_local_storage);
        self.checkpointing.stage = Stage::Flying(flight);
        self.order(Order::Snapshot { epoch, hold });
    }

    pub(super) fn on_epoch_answer(&mut self, answer: Answer) {
        if let Stage::Flying(flight) = &mut self.checkpointing.stage {
            flight.note(answer);
            self.advance_epoch();
        }
    }

    fn advance_epoch(&mut self) {
        let ranks_live = self.is_live();
        while let Stage::Flying(flight) = &mut self.checkpointing.stage {
            let epoch = flight.epoch();
            match flight.step(ranks_live) {
                None => return,
                Some(Step::Cut) => self.order(Order::Cut { epoch }),
                Some(Step::Abandon) => self.order(Order::Abandon { epoch }),
                Some(Step::Fail(refusal)) => self.fail_epoch(refusal),
                Some(Step::Commit(checkpoint)) => {
                    if let Stage::Flying(flight) = mem::take(&mut self.checkpointing.stage) {
                        self.checkpointing.stage = Stage::Committing(flight, checkpoint.clone());
                        self.act(Action::Commit(checkpoint));
                    }
                }
            }
        }
    }

    pub(super) fn on_committed(&mut self, outcome: Result<(), Problem>) {
        let Stage::Committing(mut flight, checkpoint) = mem::take(&mut self.checkpointing.stage)
        else {
            return;
        };
        if let Err(problem) = outcome {
            flight.refuse(Refusal { problem, passing: false });
            self.checkpointing.stage = Stage::Flying(flight);
            return self.advance_epoch();
        }
        let (epoch, is_local) = (checkpoint.epoch, checkpoint.is_local);
        self.checkpointing.schedule.measured(&checkpoint);
        self.checkpointing.timed.get_or_insert((epoch, self.checkpointing.began));
        self.kept.push(checkpoint);
        if self.is_live() {
            self.strikes.note_checkpoint();
        }
        if self.checkpointing.reported.take().is_some() {
            self.say(format!("checkpoints work again: checkpoint {epoch} is saved"));
        }
        self.drop_old_checkpoints();
        self.schedule_next_epoch();
        if flight.hold {
            self.checkpointing.stage = Stage::Holding;
        } else {
            self.answer_served(Ok(epoch));
        }
        if !is_local {
            self.on_durable(epoch, None);
        }
    }

    /// A committed epoch has reached the job directory, unless there is a problem.
    pub(super) fn on_durable(&mut self, epoch: Epoch, problem: Option<Problem>) {
        if let Some((_, began)) = self.checkpointing.timed.take_if(|(timed, _)| *timed <= epoch) {
            self.checkpointing.duration = Some(self.now - began);
        }
        let is_ending = matches!(self.phase, Phase::Halting { then: AfterHalt::End(_), .. });
        let is_held = matches!(self.checkpointing.stage, Stage::Holding);
        if !is_held || epoch != self.newest().epoch || is_ending {
            return;
        }
        self.checkpointing.stage = Stage::Idle;
        let stops = self.checkpointing.served.iter().any(|(_, it)| *it == Request::Stop);
        match (problem, self.terminating) {
            (Some(_), Some(Terminating { signal, .. })) => self.end(Ending::Signalled(signal)),
            (Some(problem), None) => {
                self.answer_served(Err(problem));
                if self.is_live() {
                    self.order(Order::Abandon { epoch });
                }
            }
            // The clients are answered at the end, when the job can be resumed.
            (None, terminating) if stops || terminating.is_some() => self.end(Ending::Stopped),
            (None, _) => {
                self.checkpointing.moving.append(&mut self.checkpointing.served);
                self.halt(AfterHalt::Relaunch, false);
            }
        }
    }

    pub(super) fn leave_hosts(&mut self) {
        for (client, request) in &mut self.checkpointing.moving {
            if let Request::Move { from } = mem::replace(request, Request::Checkpoint) {
                self.actions.push_back(Action::Leave(*client, from));
            }
        }
    }

    fn answer_served(&mut self, answer: Result<Epoch, Problem>) {
        for (client, _) in mem::take(&mut self.checkpointing.served) {
            self.act(Action::Reply(client, answer.clone()));
        }
    }

    fn fail_epoch(&mut self, Refusal { problem, passing }: Refusal) {
        self.drop_epoch();
        if passing && self.checkpointing.retries < QUIET_RETRIES {
            let delay = FIRST_RETRY_DELAY * 2_u32.pow(self.checkpointing.retries);
            self.checkpointing.retry_at = Some(self.now + delay);
            self.checkpointing.retries += 1;
            return;
        }
        let problem = Problem { cause: format!("no checkpoint: {}", problem.cause), ..problem };
        for (client, _) in self.checkpointing.take_clients() {
            self.act(Action::Reply(client, Err(problem.clone())));
        }
        // Sizes and addresses differ from one attempt to the next, while the trouble is the same.
        let gist = problem.cause.replace(|letter: char| letter.is_ascii_digit(), "");
        let is_news = self.checkpointing.reported.replace(gist.clone()) != Some(gist);
        if let Some(Terminating { signal, .. }) = self.terminating {
            self.say(problem);
            return self.end(Ending::Signalled(signal));
        }
        if is_news {
            let fallback = describe(self.newest().epoch);
            let cause = format!(
                "{}; the job runs on, and a failure would cost all since {fallback}",
                problem.cause
            );
            self.say(Problem { cause, ..problem });
        }
        self.schedule_next_epoch();
    }

    /// Sees to it that the epoch in flight never commits. Its images may still be being written.
    pub(super) fn give_up_epoch(&mut self) {
        if let Stage::Flying(flight) = &mut self.checkpointing.stage {
            flight.refuse(Refusal { problem: Problem::new("the job has failed"), passing: true });
        }
    }

    /// Forgets the epoch in flight, for which nothing is being written any more.
    pub(super) fn drop_epoch(&mut self) {
        self.checkpointing.timed = None;
        if matches!(mem::take(&mut self.checkpointing.stage), Stage::Flying(_)) {
            self.keep_only_checkpoints();
        }
        self.checkpointing.waiting = self.checkpointing.take_clients();
    }

    pub(super) fn answer_remaining_clients(&mut self, ending: &Ending) {
        let answer = match ending {
            Ending::Stopped => Ok(self.newest().epoch),
            Ending::Finished => Err("the job finished first".to_owned()),
            Ending::Signalled(_) => Err("a signal ended the job first".to_owned()),
            Ending::Failed { problem, .. } => Err(format!("the job failed: {}", problem.cause)),
        };
        let answer = answer.map_err(|why| Problem::new(format!("no checkpoint: {why}")));
        let moving = mem::take(&mut self.checkpointing.moving);
        for (client, _) in self.checkpointing.take_clients().into_iter().chain(moving) {
            self.act(Action::Reply(client, answer.clone()));
        }
    }
}

/// An epoch, as a point to return to.
pub fn describe(epoch: Epoch) -> String {
    if epoch == 0 { "the start".to_owned() } else { format!("checkpoint {epoch}") }
}
