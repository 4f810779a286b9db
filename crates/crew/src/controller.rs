//! Feeds a relay with what happens, and does what it decides.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;
use std::{io, thread};

use belay_control::node::{Event, Job, Order};
use belay_control::{NodeId, Problem, lease};
use belay_net::{Address, Door, Reach};
use rustix::process::Pid;

use crate::agent::{Agent, Reaper};
use crate::lines::{self, Reception};
use crate::link::{Link, Links};
use crate::messages::{Down, Line, Member, Parting, Report, Term, Up};
use crate::relay::{Action, Input, Relay};

/// Those who read from below wait once this many of their letters are unread.
const MAX_PACED_LETTERS: usize = 64;
/// Beyond this backlog to the parent, the ranks' output is held until a quarter is left.
const CONGESTED_BYTES: usize = 1 << 20;
const CONGESTION_LOOK: Duration = Duration::from_millis(2);

pub enum Letter {
    Relay(Input),
    NewParent(Term, Link),
    FromParent(Term, Input),
    /// From the agent with this number; no event means that it has gone.
    FromAgent(u32, Option<Event>),
}

#[derive(Clone)]
pub struct Post {
    letters: Sender<(Letter, bool)>,
    pace: SyncSender<()>,
    pub links: Links,
}

impl Post {
    pub fn send(&self, letter: Letter) {
        let _ = self.letters.send((letter, false));
    }

    pub fn send_paced(&self, letter: Letter) {
        let _ = self.pace.send(());
        let _ = self.letters.send((letter, true));
    }
}

/// What the root tells its supervisor.
#[derive(Debug)]
pub enum News {
    Report(Report),
    /// On this machine.
    AgentStarted(Pid),
    /// Every controller that can be reached has ended, and its node's processes before it.
    Dismissed,
}

enum Above {
    Supervisor(Box<dyn Fn(News) + Send>),
    Parent(Term, Link),
    Nobody,
}

struct Station {
    job: Job,
    relay: Relay,
    above: Above,
    lines: HashMap<Line, Link>,
    agent: Option<Agent>,
    agents_started: u32,
    /// Installed with the first agent: other children of this process are none of its business.
    reaper: Option<Reaper>,
    is_congested: bool,
    post: Post,
    letters: Receiver<(Letter, bool)>,
    pace: Receiver<()>,
}

impl Station {
    fn new(job: Job, relay: Relay, above: Above) -> Self {
        let (sender, letters) = mpsc::channel();
        let (pacer, pace) = mpsc::sync_channel(MAX_PACED_LETTERS);
        Self {
            job,
            relay,
            above,
            lines: HashMap::new(),
            agent: None,
            agents_started: 0,
            reaper: None,
            is_congested: false,
            post: Post { letters: sender, pace: pacer, links: Links::default() },
            letters,
            pace,
        }
    }

    fn serve(mut self) -> Parting {
        loop {
            while let Some(action) = self.relay.next_action() {
                if let Some(parting) = self.perform(action) {
                    return parting;
                }
            }
            let input = self.congestion().or_else(|| self.await_input());
            input.into_iter().for_each(|input| self.relay.handle(lease::now(), input));
        }
    }

    fn congestion(&mut self) -> Option<Input> {
        let Above::Parent(_, link) = &self.above else { return None };
        let limit = if self.is_congested { CONGESTED_BYTES / 4 } else { CONGESTED_BYTES };
        let was_congested = std::mem::replace(&mut self.is_congested, link.backlog_bytes() > limit);
        (was_congested != self.is_congested).then_some(Input::Congested(self.is_congested))
    }

    fn await_input(&mut self) -> Option<Input> {
        let left = self.relay.deadline().map(|at| at.saturating_sub(lease::now()));
        let limit = left.into_iter().chain(self.is_congested.then_some(CONGESTION_LOOK)).min();
        let Ok((letter, is_paced)) = self.letters.recv_timeout(limit.unwrap_or(Duration::MAX))
        else {
            return Some(Input::Deadline);
        };
        if is_paced {
            let _ = self.pace.try_recv();
        }
        match letter {
            Letter::Relay(input) => Some(input),
            Letter::NewParent(term, link) => {
                let old = std::mem::replace(&mut self.above, Above::Parent(term, link));
                if let Above::Parent(_, old) = old {
                    old.close();
                }
                self.is_congested = false;
                None
            }
            Letter::FromParent(term, input) => {
                matches!(&self.above, Above::Parent(own, _) if *own == term).then_some(input)
            }
            Letter::FromAgent(number, _) if number != self.agents_started => None,
            Letter::FromAgent(_, Some(event)) => Some(Input::Agent(event)),
            Letter::FromAgent(_, None) => {
                self.bury_agent();
                Some(Input::AgentGone)
            }
        }
    }

    fn perform(&mut self, action: Action) -> Option<Parting> {
        match action {
            Action::Up(message) => match (&self.above, message) {
                (Above::Parent(_, link), message) => link.send(&message),
                (Above::Supervisor(tell), Up::Report(report)) => tell(News::Report(report)),
                (Above::Supervisor(tell), Up::Dismissed) => tell(News::Dismissed),
                _ => {}
            },
            Action::Call { line, term, member } => {
                let link = lines::call(line, term, member, self.job.secret, self.post.clone());
                self.lines.insert(line, link);
            }
            Action::Down(line, message) => self.lines[&line].send(&message),
            Action::HangUp(line) => self.lines.remove(&line).iter().for_each(Link::close),
            Action::StartAgent { node, ranks } => self.start_agent(node, ranks),
            Action::Agent(order) => self.agent.iter().for_each(|agent| agent.order(order.clone())),
            Action::DismissAgent => self.agent.iter_mut().for_each(Agent::dismiss),
            Action::KillAgent => self.agent.iter_mut().for_each(Agent::kill),
            Action::Exit(parting) => return Some(parting),
        }
        None
    }

    fn start_agent(&mut self, node: NodeId, ranks: u32) {
        self.bury_agent();
        self.agents_started += 1;
        let (number, post) = (self.agents_started, self.post.clone());
        let tell = move |event| post.send_paced(Letter::FromAgent(number, event));
        let job = Job { ranks, ..self.job.clone() };
        let reaper = self.reaper.take().map_or_else(Reaper::install, Ok);
        match reaper.map(|it| self.reaper = Some(it)).and_then(|()| Agent::spawn(job, node, tell)) {
            Ok(agent) => {
                if let Above::Supervisor(tell) = &self.above {
                    tell(News::AgentStarted(agent.pid()));
                }
                self.agent = Some(agent);
            }
            Err(error) => {
                let problem = Problem::new(format!("cannot start the agent: {error}"));
                for event in [Some(Event::Fatal(problem)), None] {
                    self.post.send(Letter::FromAgent(number, event));
                }
            }
        }
    }

    fn bury_agent(&mut self) {
        if self.agent.take().is_some() {
            self.reaper.iter().for_each(Reaper::kill_orphans);
        }
    }
}

/// The controller of a node other than the supervisor's own process.
pub struct Controller {
    door: Door,
    station: Station,
}

impl Controller {
    /// `job.ranks` is not used: each launch says how many there are.
    pub fn open(job: Job, reach: Reach) -> io::Result<Self> {
        let station = Station::new(job, Relay::orphan(lease::now()), Above::Nobody);
        let reception = Reception::new(station.post.clone());
        let door = Door::open(&station.job.secret, reach, move |socket| reception.admit(socket))?;
        Ok(Self { door, station })
    }

    pub fn address(&self) -> &Address {
        self.door.address()
    }

    pub fn serve(self) -> Parting {
        self.station.serve()
    }
}

/// The supervisor's handle on the root. None of its calls blocks.
#[derive(Clone)]
pub struct Crew(Post);

impl Crew {
    /// With no members, the job runs on this machine alone. `tell` may block.
    pub fn start(job: Job, members: Vec<Member>, tell: impl Fn(News) + Send + 'static) -> Self {
        let relay = Relay::root(lease::now(), members);
        let station = Station::new(job, relay, Above::Supervisor(Box::new(tell)));
        let post = station.post.clone();
        thread::spawn(move || station.serve());
        Self(post)
    }

    fn input(&self, input: Input) {
        self.0.send(Letter::Relay(input));
    }

    pub fn order(&self, order: Order) {
        self.input(Input::Order(order));
    }

    /// Sends a heartbeat through the tree, with leases that end by this time of [`lease::now`].
    pub fn extend_leases(&self, until: Duration) {
        self.input(Input::Tenure(until));
    }

    pub fn add_spare(&self, member: Member) {
        self.input(Input::Join(member));
    }

    /// Only between a halt and a launch.
    pub fn release(&self, node: NodeId) {
        self.input(Input::Above(Down::Release(node)));
    }

    pub fn kill_halting_agents(&self) {
        self.input(Input::Above(Down::KillAgents));
    }

    /// Answered by [`News::Dismissed`].
    pub fn dismiss(&self) {
        self.input(Input::Above(Down::Dismiss(Parting::Dismissed)));
    }
}
