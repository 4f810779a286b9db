//! Feeds the machine with what happens, and does what it decides.

mod ending;
mod inbox;
mod nodes;
mod rifts;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use belay_control::node::{Event, Job, Order, Stream};
use belay_control::{Epoch, Problem};
use belay_crew::Crew;
use jiff::Timestamp;

pub use self::inbox::{Inbox, Mail, Message};
use self::nodes::Ranks;
use self::rifts::Rifts;
use crate::batch::{Step, Watch};
use crate::directory::history::{CheckpointEntry, Entry, History, RecoveryEntry};
use crate::directory::lock::Lock;
use crate::directory::records::{self, Durability, StatusRecord};
use crate::directory::store::Store;
use crate::directory::{JobDirectory, STATUS};
use crate::fleet::Fleet;
use crate::input::Spool;
use crate::machine::{
    Action, Checkpoint, Client, Ending, Input, Machine, Recovery, Request, Shortage, State,
};
use crate::output::Output;
use crate::remote::Caller;
use crate::space::Space;
use crate::words::Bytes;

/// Free space is looked at with each heartbeat, which saves waking up for it, or else this often.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);

/// Everything that a supervisor has opened before its job starts.
pub struct Parts {
    pub directory: JobDirectory,
    pub lock: Lock,
    pub job: Job,
    pub fleet: Fleet,
    pub keep: bool,
    pub store: Store,
    pub history: History,
    pub output: Output,
    pub spool: Spool,
    pub mail: Mail,
    /// In a batch script.
    pub step: Option<Step>,
    /// In a Slurm allocation.
    pub watch: Option<Watch>,
}

pub struct Driver {
    parts: Parts,
    machine: Machine,
    started: Instant,
    next_housekeeping: Instant,
    space: Space,
    crew: Crew,
    output_held: bool,
    ranks: Ranks,
    rifts: Rifts,
    callers: HashMap<Client, Caller>,
    last_client: Client,
    /// Sent once the status file says the same.
    answers: Vec<(Caller, Result<Epoch, Problem>)>,
    published: Option<StatusRecord>,
    status_is_stale: bool,
}

impl Driver {
    pub fn new(parts: Parts, machine: Machine) -> Self {
        let (started, inbox) = (Instant::now(), parts.mail.inbox());
        let tell = move |news| inbox.post(Message::Crew(news));
        let crew = Crew::start(parts.job.clone(), parts.fleet.members(), tell);
        crew.extend_leases(parts.lock.tenure().end());
        Self {
            space: Space::new(&parts.directory),
            parts,
            machine,
            started,
            next_housekeeping: started + HOUSEKEEPING_INTERVAL,
            crew,
            output_held: false,
            ranks: Ranks::default(),
            rifts: Rifts::default(),
            callers: HashMap::new(),
            last_client: 0,
            answers: Vec::new(),
            published: None,
            status_is_stale: true,
        }
    }

    /// Runs the job to its end, and gives the exit code. Fails if this supervisor is evicted.
    pub fn run(mut self) -> Result<u8, Problem> {
        loop {
            self.confirm_tenure()?;
            if let Some(ending) = self.perform_actions() {
                return self.finish(&ending);
            }
            match self.parts.spool.answer() {
                Ok(answer) => answer.into_iter().for_each(|order| self.crew.order(order)),
                Err(problem) => {
                    self.fail(problem);
                    continue;
                }
            }
            self.throttle_output();
            if std::mem::take(&mut self.status_is_stale) {
                self.publish(self.live_status());
            }
            self.send_answers();
            self.await_next();
        }
    }

    /// Gives the machine at most one input, so that its actions are done before the next.
    fn await_next(&mut self) {
        let now = Instant::now();
        let deadline = self.machine.deadline().and_then(|after| self.started.checked_add(after));
        if deadline.is_some_and(|deadline| deadline <= now) {
            return self.feed(Input::Deadline);
        }
        if self.next_housekeeping <= now {
            return self.keep_house(now);
        }
        let wake = deadline.map_or(self.next_housekeeping, |at| at.min(self.next_housekeeping));
        if let Some(message) = self.parts.mail.receive(wake) {
            self.on_message(message);
        }
    }

    fn feed(&mut self, input: Input) {
        if !matches!(input, Input::Reserved(_) | Input::Committed(_) | Input::EndsAt(_)) {
            self.allow_for_suspension();
        }
        self.machine.handle(self.started.elapsed(), input);
        self.status_is_stale = true;
    }

    fn allow_for_suspension(&mut self) {
        if let Some(end) = self.parts.watch.as_mut().and_then(Watch::end_after_pause) {
            self.on_message(Message::EndsAt(end));
        }
    }

    fn keep_house(&mut self, now: Instant) {
        self.allow_for_suspension();
        if let Some(step) = &mut self.parts.step
            && self.machine.state() == State::Running
        {
            step.while_running(self.parts.directory.path(), self.machine.newest().epoch);
        }
        self.next_housekeeping = now + HOUSEKEEPING_INTERVAL;
        if self.parts.output.console.is_swamped() {
            self.feed(Input::OutputStuck);
        }
        if !self.parts.store.is_deleting() && self.space.is_low(self.machine.is_writing_images()) {
            self.feed(Input::SpaceLow);
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::Crew(news) => self.on_news(news),
            Message::Request(caller, request) => self.on_request(caller, request),
            Message::NodeReturned(member) => {
                self.say(&format!("{} is back, as a spare", member.host));
                self.parts.fleet.welcome(&member);
                self.crew.add_spare(member);
            }
            Message::EndsAt(at) => {
                self.feed(Input::EndsAt(at.saturating_duration_since(self.started)))
            }
            Message::Preempted => self.feed(Input::Preempted),
            Message::Tenure(until) => {
                self.crew.extend_leases(until);
                self.next_housekeeping = Instant::now();
            }
            // The main loop asks the lock itself, before each of its steps.
            Message::Evicted => {}
            Message::Signal(libc::SIGINT) => self.feed(Input::Interrupt),
            Message::Signal(signal @ (libc::SIGTERM | libc::SIGHUP)) => {
                self.feed(Input::Terminate(signal));
            }
            Message::Signal(signal) => self.crew.order(Order::Signal(signal)),
            Message::Input(piece) => {
                if let Err(problem) = self.parts.spool.add(piece) {
                    self.say(&problem.to_string());
                }
            }
            Message::OutputFailed(stream, error) => {
                let name = if stream == Stream::Stdout { "output" } else { "error" };
                self.say(&format!(
                    "cannot write to standard {name}: {error}; what the job prints there is lost"
                ));
            }
            Message::Notice(problem) => self.say(&problem.to_string()),
            Message::OutputDrained => {}
        }
    }

    fn on_request(&mut self, caller: Caller, request: Request) {
        self.last_client += 1;
        self.callers.insert(self.last_client, caller);
        if let Request::Move { from } = &request
            && let Err(problem) = self.parts.fleet.can_leave(from)
        {
            return self.reply(self.last_client, Err(problem));
        }
        self.feed(Input::Request(self.last_client, request));
    }

    fn perform_actions(&mut self) -> Option<Ending> {
        while let Some(action) = self.machine.next_action() {
            match action {
                Action::Launch { incarnation, from, exited } => {
                    self.launch(incarnation, from, exited)
                }
                Action::Order(order) => self.crew.order(order),
                Action::KillAgents => self.crew.kill_halting_agents(),
                Action::Leave(client, host) => {
                    if let Err(problem) = self.leave(&host) {
                        self.reply(client, Err(problem));
                    }
                }
                Action::Drained(epoch) => {
                    self.parts.history.log(&format!("checkpoint {epoch} is in the job directory"));
                }
                Action::Reserve { epoch, image_bytes } => {
                    let outcome = self.reserve(epoch, image_bytes);
                    self.feed(Input::Reserved(outcome));
                }
                Action::Commit(checkpoint) => {
                    let outcome = self.commit(&checkpoint);
                    self.feed(Input::Committed(outcome));
                }
                Action::Withdraw(epoch) => {
                    if let Err(problem) = self.parts.store.withdraw(epoch) {
                        self.say(&problem.to_string());
                    }
                }
                Action::KeepOnly(epochs) => {
                    self.space.note_images_changed();
                    if let Err(problem) = self.parts.store.keep_only(&epochs) {
                        self.say(&problem.to_string());
                    }
                }
                Action::Say(text) => self.say(&text),
                Action::Recovered(recovery) => self.record_recovery(recovery),
                Action::Reply(client, answer) => self.reply(client, answer),
                Action::End(ending) => return Some(ending),
            }
        }
        None
    }

    fn reply(&mut self, client: Client, answer: Result<Epoch, Problem>) {
        self.answers.extend(self.callers.remove(&client).map(|caller| (caller, answer)));
    }

    fn fail(&mut self, problem: Problem) {
        self.feed(Input::Event(Event::Fatal(problem)));
    }

    fn reserve(&mut self, epoch: Epoch, image_bytes: u64) -> Result<(), Shortage> {
        self.parts.store.finish_deleting();
        self.space.check(image_bytes)?;
        // The number is on record before it is used, so that a resumed job does not use it again.
        self.publish(self.live_status());
        self.parts.store.begin(epoch).map_err(|problem| Shortage { problem, missing_bytes: None })
    }

    fn commit(&mut self, checkpoint: &Checkpoint) -> Result<(), Problem> {
        let &Checkpoint { epoch, bytes, pause, processor_time, .. } = checkpoint;
        let incarnation = self.machine.counters().incarnation;
        if let Some(step) = &mut self.parts.step {
            step.before_commit(self.parts.directory.path(), epoch)?;
            self.parts.output.secure();
        }
        self.parts.store.commit(checkpoint, incarnation, self.parts.output.marks())?;
        self.parts.step.iter().for_each(Step::after_commit);
        let (pause_ms, processor_ms) = (milliseconds(pause), milliseconds(processor_time));
        let entry =
            CheckpointEntry { epoch, time: Timestamp::now(), pause_ms, processor_ms, bytes };
        self.parts.history.add(&Entry::Checkpoint(entry));
        self.mention(&format!(
            "checkpoint {epoch} saved: {}, paused {pause_ms:.1} ms",
            Bytes(bytes)
        ));
        Ok(())
    }

    fn record_recovery(&mut self, Recovery { cause, epoch, downtime, lost }: Recovery) {
        let (downtime_ms, lost_s) = (milliseconds(downtime), milliseconds(lost) / 1000.0);
        self.parts.history.log(&format!("computing again after {downtime_ms:.0} ms"));
        let entry = RecoveryEntry { epoch, time: Timestamp::now(), cause, downtime_ms, lost_s };
        self.parts.history.add(&Entry::Recovery(entry));
    }

    /// A slow reader slows the ranks down, as it would without Belay in between.
    fn throttle_output(&mut self) {
        let hold = self.parts.output.console.is_congested();
        if std::mem::replace(&mut self.output_held, hold) != hold {
            self.crew.order(Order::HoldOutput(hold));
        }
    }

    fn live_status(&self) -> StatusRecord {
        let counters = self.machine.counters();
        StatusRecord {
            state: self.machine.state(),
            checkpoint: self.machine.newest().epoch,
            restarts: counters.restarts,
            last_epoch: counters.last_epoch,
            incarnation: counters.incarnation,
            ranks: self.ranks.statuses(false),
            exit_code: None,
            reason: None,
        }
    }

    fn publish(&mut self, status: StatusRecord) {
        if self.published.as_ref() != Some(&status) {
            let path = self.parts.directory.file(STATUS);
            let outcome = records::write(&path, &status, Durability::Cached)
                .or_else(|_| records::overwrite(&path, &status));
            self.published = outcome.is_ok().then_some(status);
        }
    }

    fn send_answers(&mut self) {
        self.answers.drain(..).for_each(|(caller, answer)| caller.answer(&answer));
    }

    fn say(&mut self, text: &str) {
        self.parts.history.log(text);
        self.parts.output.console.say(text);
    }

    /// Routine news, which would only clutter a batch job's output.
    fn mention(&mut self, text: &str) {
        if self.parts.output.console.is_watched() {
            self.say(text);
        } else {
            self.parts.history.log(text);
        }
    }
}

/// To the microsecond.
fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
