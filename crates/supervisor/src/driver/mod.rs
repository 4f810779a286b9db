//! Feeds the machine with what happens, and does what it decides.

mod ending;
mod inbox;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use belay_control::node::{Event, Job, Order, Stream};
use belay_control::{Epoch, Problem, Rank};
use jiff::Timestamp;

pub use self::inbox::{Inbox, Mail, Message};
use crate::agent::{Agent, Reaper};
use crate::directory::history::{CheckpointEntry, Entry, History, RecoveryEntry};
use crate::directory::lock::Lock;
use crate::directory::records::{self, Durability, RankStatus, StatusRecord};
use crate::directory::store::Store;
use crate::directory::{JobDirectory, STATUS};
use crate::input::Spool;
use crate::machine::{Action, Checkpoint, Client, Ending, Input, Machine, Recovery, Shortage};
use crate::output::Output;
use crate::process;
use crate::remote::Caller;
use crate::space::Space;
use crate::words::Bytes;

/// How often the lock is touched and free space is looked at.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

/// Everything that a supervisor has opened before its job starts.
pub struct Parts {
    pub directory: JobDirectory,
    pub lock: Lock,
    pub job: Job,
    pub fleet: crate::fleet::Fleet,
    pub keep: bool,
    pub store: Store,
    pub history: History,
    pub output: Output,
    pub spool: Spool,
    pub reaper: Reaper,
    pub mail: Mail,
}

pub struct Driver {
    parts: Parts,
    machine: Machine,
    started: Instant,
    next_housekeeping: Instant,
    space: Space,
    agent: Option<Agent>,
    output_held: bool,
    pids: BTreeMap<Rank, i32>,
    callers: HashMap<Client, Caller>,
    last_client: Client,
    /// Sent once the status file says the same.
    answers: Vec<(Caller, Result<Epoch, Problem>)>,
    published: Option<StatusRecord>,
    status_is_stale: bool,
}

impl Driver {
    pub fn new(parts: Parts, machine: Machine) -> Self {
        let started = Instant::now();
        Self {
            space: Space::new(&parts.directory),
            parts,
            machine,
            started,
            next_housekeeping: started + HOUSEKEEPING_INTERVAL,
            agent: None,
            output_held: false,
            pids: BTreeMap::new(),
            callers: HashMap::new(),
            last_client: 0,
            answers: Vec::new(),
            published: None,
            status_is_stale: true,
        }
    }

    /// Runs the job to its end, and gives the exit code.
    pub fn run(mut self) -> u8 {
        loop {
            if let Some(ending) = self.perform_actions() {
                return self.finish(&ending);
            }
            match self.parts.spool.answer() {
                Ok(answer) => answer.into_iter().for_each(|order| self.order(order)),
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
        self.parts.output.flush_lingering(now);
        let deadline = self.machine.deadline().and_then(|after| self.started.checked_add(after));
        if deadline.is_some_and(|deadline| deadline <= now) {
            return self.feed(Input::Deadline);
        }
        if self.next_housekeeping <= now {
            return self.keep_house(now);
        }
        let wake = [deadline, self.parts.output.next_flush()].into_iter().flatten();
        if let Some(message) =
            self.parts.mail.receive(wake.fold(self.next_housekeeping, Instant::min))
        {
            self.on_message(message);
        }
    }

    fn feed(&mut self, input: Input) {
        self.machine.handle(self.started.elapsed(), input);
        self.status_is_stale = true;
    }

    fn keep_house(&mut self, now: Instant) {
        self.next_housekeeping = now + HOUSEKEEPING_INTERVAL;
        self.parts.lock.touch();
        self.order(Order::Lease {
            until: belay_control::lease::now() + belay_control::lease::LEASE,
        });
        if self.parts.output.console.is_swamped() {
            self.feed(Input::OutputStuck);
        }
        if !self.parts.store.is_deleting() && self.space.is_low() {
            self.feed(Input::SpaceLow);
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::Agent(event) => self.on_event(event),
            Message::AgentGone => {
                self.bury_agent();
                self.feed(Input::AgentLost);
            }
            Message::Request(caller, request) => {
                self.last_client += 1;
                self.callers.insert(self.last_client, caller);
                self.feed(Input::Request(self.last_client, request));
            }
            Message::Signal(libc::SIGINT) => self.feed(Input::Interrupt),
            Message::Signal(signal @ (libc::SIGTERM | libc::SIGHUP)) => {
                self.feed(Input::Terminate(signal));
            }
            Message::Signal(signal) => self.order(Order::Signal(signal)),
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
            Message::OutputDrained
            | Message::NodeReturned(_)
            | Message::EndsAt(_)
            | Message::Preempted
            | Message::Tenure(_)
            | Message::Evicted(_) => {}
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Output { rank, stream, bytes } => {
                return self.parts.output.add(rank, stream, &bytes);
            }
            Event::WantInput { offset } => return self.parts.spool.want(Some(offset)),
            Event::Gather { topic, part } => {
                let parts = part.into_iter().map(|part| (0, part)).collect();
                return self.order(Order::Gathered { topic, parts });
            }
            Event::Staged { rank, .. } => self.parts.output.mark(rank),
            Event::Process { rank, pid } => drop(self.pids.insert(rank, pid)),
            Event::Exited { rank, .. } | Event::Died { rank, .. } => drop(self.pids.remove(&rank)),
            Event::Halted => self.pids.clear(),
            _ => {}
        }
        self.feed(Input::Agent(event));
    }

    fn perform_actions(&mut self) -> Option<Ending> {
        while let Some(action) = self.machine.next_action() {
            match action {
                Action::Order(Order::Launch(mut launch)) => {
                    launch.seating = self.parts.fleet.seat(launch.from).expect("one node").0;
                    self.launch(launch.from, Order::Launch(launch));
                }
                Action::Order(order) => self.order(order),
                Action::KillAgent => match &mut self.agent {
                    Some(agent) => agent.kill(),
                    None => self.feed(Input::AgentLost),
                },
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
                    if let Err(problem) = self.parts.store.keep_only(&epochs) {
                        self.say(&problem.to_string());
                    }
                }
                Action::Say(text) => self.say(&text),
                Action::Recovered(recovery) => self.record_recovery(recovery),
                Action::Reply(client, answer) => {
                    self.answers.extend(self.callers.remove(&client).map(|it| (it, answer)));
                }
                Action::End(ending) => return Some(ending),
            }
        }
        None
    }

    fn order(&self, order: Order) {
        if let Some(agent) = &self.agent {
            agent.order(order);
        }
    }

    fn launch(&mut self, from: Epoch, order: Order) {
        self.parts.output.rewind(self.parts.store.output_at(from));
        self.parts.spool.want(None);
        // A rank that dies inside a fence can deadlock OpenPMIx's server (seen with Open MPI 5's),
        // which only a new process cures. Restored ranks do not need it.
        if from == 0 && self.agent.is_some() {
            self.bury_agent();
        }
        if self.agent.is_none() {
            match Agent::spawn(self.parts.job.clone(), self.parts.mail.inbox()) {
                Ok(agent) => {
                    self.parts.lock.share_with_agent(agent.pid());
                    self.agent = Some(agent);
                    self.output_held = false;
                }
                Err(error) => {
                    self.fail(Problem::new(format!("cannot start the agent: {error}")));
                    self.feed(Input::AgentLost);
                }
            }
        }
        self.order(Order::Lease {
            until: belay_control::lease::now() + belay_control::lease::LEASE,
        });
        self.order(order);
    }

    fn fail(&mut self, problem: Problem) {
        self.feed(Input::Agent(Event::Fatal(problem)));
    }

    fn bury_agent(&mut self) {
        self.agent = None;
        self.parts.reaper.kill_orphans();
        self.pids.clear();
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
        self.parts.store.commit(checkpoint, incarnation, self.parts.output.marks())?;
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
            self.order(Order::HoldOutput(hold));
        }
    }

    fn live_status(&self) -> StatusRecord {
        let (counters, host) = (self.machine.counters(), process::host_name());
        let status = |(&rank, &pid)| RankStatus { rank, pid: Some(pid), host: host.clone() };
        StatusRecord {
            state: self.machine.state(),
            checkpoint: self.machine.newest().epoch,
            restarts: counters.restarts,
            last_epoch: counters.last_epoch,
            incarnation: counters.incarnation,
            ranks: self.pids.iter().map(status).collect(),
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
