//! Every decision of a node controller, with no I/O and no clock.
//!
//! An [`Input`] and the time go in; [`Action`]s and the next deadline come out. This file passes
//! orders down and `reports` passes answers up, `tree` builds and repairs the lines below, `halt`
//! ends a launch, and `lease` keeps a node that is cut off from doing harm. The supervisor holds the
//! root.

mod halt;
mod lease;
mod reports;
mod tree;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::mem::Discriminant;
use std::sync::Arc;
use std::time::Duration;

use belay_control::node::{Event, Launch, Order};
use belay_control::{NodeId, Rank};

use self::halt::Halt;
use self::lease::Upward;
use self::tree::Child;
pub use self::tree::FAN_OUT;
use crate::answer::Merger;
use crate::messages::{Down, Line, Member, Parting, Report, Term, Up};
use crate::tally::Tally;

/// What a root that has no ranks of its own is called.
const SUPERVISOR: NodeId = NodeId::MAX;

#[derive(Debug)]
pub enum Input {
    Above(Down),
    /// The connection has broken, and may be made again.
    ParentSilent,
    ParentBack,
    /// The parent has hung up, or its process has ended.
    ParentGone,
    Below(Line, Up),
    /// The connection has broken and cannot be made again, for this reason.
    LineLost(Line, String),
    Agent(Event),
    /// The agent has gone, and so has every process that it started.
    AgentGone,
    /// Whether reports are piling up on their way to the parent.
    Congested(bool),
    /// For the root: an order from the supervisor.
    Order(Order),
    /// For the root: the supervisor is in charge until this time.
    Tenure(Duration),
    /// For the root: one more spare.
    Join(Member),
    /// The time that [`Relay::deadline`] named may have come.
    Deadline,
}

#[derive(Debug)]
pub enum Action {
    Up(Up),
    /// Opens a line. What is sent on it waits until it is connected.
    Call {
        line: Line,
        term: Term,
        member: Member,
    },
    Down(Line, Down),
    HangUp(Line),
    /// Nothing more is heard of any earlier agent.
    StartAgent {
        node: NodeId,
        ranks: u32,
    },
    Agent(Arc<Order>),
    /// Both are answered by [`Input::AgentGone`].
    DismissAgent,
    KillAgent,
    /// The last action.
    Exit(Parting),
}

#[derive(Default)]
enum Phase {
    /// No rank runs here or below.
    #[default]
    Idle,
    Working,
    Halting(Halt),
    Parting {
        why: Parting,
        kill_at: Option<Duration>,
    },
    Ended,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum AgentState {
    #[default]
    Absent,
    Present,
    Halting,
}

#[derive(Default)]
pub struct Relay {
    now: Duration,
    node: NodeId,
    term: Term,
    upward: Upward,
    phase: Phase,
    /// Some of this launch's messages may be missing, so only its halt can still be answered.
    is_spoilt: bool,
    /// This launch's ranks were killed without an order.
    is_fenced: bool,
    children: BTreeMap<Line, Child>,
    last_line: Line,
    /// The nodes below that the supervisor may not yet know to be lost.
    lost: HashSet<NodeId>,
    agent: AgentState,
    /// Present if this node is seated.
    tally: Option<Tally>,
    merger: Merger,
    /// The line toward rank 0, if it is below.
    input_line: Option<Line>,
    bad_news: HashSet<(Discriminant<Event>, String)>,
    /// Sent once the ranks are ready, or with the next heartbeat.
    processes: Vec<(Rank, Option<i32>)>,
    lease_until: Duration,
    /// Until then, a lost node's ranks may change files.
    fenced_at: Duration,
    last_halt: u32,
    is_held_above: bool,
    is_congested: bool,
    actions: VecDeque<Action>,
}

impl Relay {
    /// With no members, the job runs on this machine, which is node 0.
    pub fn root(now: Duration, members: Vec<Member>) -> Self {
        let node = if members.is_empty() { 0 } else { SUPERVISOR };
        let mut relay = Self { now, node, ..Self::default() };
        relay.adopt(members);
        relay
    }

    /// Waits to be adopted.
    pub fn orphan(now: Duration) -> Self {
        Self { now, upward: Upward::uncalled(now), ..Self::default() }
    }

    pub fn handle(&mut self, now: Duration, input: Input) {
        self.now = now;
        match input {
            _ if matches!(self.phase, Phase::Ended) => return,
            Input::Above(message) => self.on_down(message),
            Input::ParentSilent => self.on_parent_silent(),
            Input::ParentBack => self.upward = Upward::Connected,
            Input::ParentGone => self.on_parent_gone(),
            Input::Below(line, message) if self.children.contains_key(&line) => match message {
                Up::Heartbeat { stamp } => self.on_heartbeat(line, stamp),
                Up::Report(report) => self.on_report(line, report),
                Up::Dismissed => drop(self.hang_up(line)),
            },
            Input::Below(..) | Input::Deadline => {}
            Input::LineLost(line, why) => self.lose(line, why),
            Input::Agent(event) => self.on_event(event),
            Input::AgentGone => self.on_agent_gone(),
            Input::Congested(is_congested) => self.hold_output(self.is_held_above, is_congested),
            Input::Order(Order::Halt { stacks }) => self.halt(self.last_halt + 1, stacks),
            Input::Order(order) => self.on_order(Arc::new(order)),
            Input::Tenure(until) => self.extend_lease(until),
            Input::Join(member) => self.adopt(vec![member]),
        }
        self.tend_isolation();
        self.tend_halt();
        self.tend_parting();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`Input::Deadline`] is next wanted.
    pub fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Parting { kill_at, .. } => kill_at,
            Phase::Ended => None,
            _ => self.isolation_deadline().into_iter().chain(self.halt_deadline()).min(),
        }
    }

    fn is_root(&self) -> bool {
        matches!(self.upward, Upward::Root)
    }

    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn report(&mut self, report: Report) {
        self.act(Action::Up(Up::Report(report)));
    }

    fn tell_agent(&mut self, order: impl Into<Arc<Order>>) {
        if self.agent != AgentState::Absent {
            self.act(Action::Agent(order.into()));
        }
    }

    fn tell_children(&mut self, message: &Down, is_for: impl Fn(Line, &Child) -> bool) {
        let chosen = self.children.iter().filter(|&(&line, child)| is_for(line, child));
        self.actions.extend(chosen.map(|(&line, _)| Action::Down(line, message.clone())));
    }

    fn on_down(&mut self, message: Down) {
        match message {
            Down::Adopt { term, you, below } => self.on_adopted(term, you, below),
            Down::Order(order) => self.on_order(order),
            Down::Halt { serial, stacks } => self.halt(serial, stacks),
            Down::KillAgents => self.kill_agents(),
            Down::Heartbeat { stamp, lease } => self.on_lease(stamp + lease),
            Down::Fence => self.fence(),
            Down::Release(node) => self.release(node),
            Down::Leave => {
                self.hang_up_all();
                self.part(Parting::Dismissed);
            }
            Down::Dismiss(why) => self.part(why),
        }
    }

    fn on_order(&mut self, order: Arc<Order>) {
        match &*order {
            Order::Launch(launch) => self.launch(launch),
            Order::HoldOutput(is_held) => return self.hold_output(*is_held, self.is_congested),
            Order::Keep { .. } => {}
            _ if !matches!(self.phase, Phase::Working) || self.is_spoilt => return,
            Order::Snapshot { epoch, .. } => {
                self.tally.iter_mut().for_each(|tally| tally.begin_epoch(*epoch));
            }
            _ => {}
        }
        if self.is_spoilt {
            return;
        }
        let only = matches!(*order, Order::Input { .. }).then_some(self.input_line);
        self.tell_children(&Down::Order(order.clone()), |line, child| {
            child.is_seated && only.is_none_or(|only| only == Some(line))
        });
        if self.tally.is_some() {
            self.tell_agent(order);
        }
        self.pass_on_tally();
    }

    fn launch(&mut self, launch: &Launch) {
        let seated: HashSet<_> = launch.seating.seats.iter().map(|seat| seat.node).collect();
        let reader = launch.seating.of_rank(0).map(|seat| seat.node);
        self.phase = Phase::Working;
        self.is_fenced = false;
        self.bad_news.clear();
        self.lost.retain(|node| seated.contains(node));
        self.is_spoilt = !self.lost.is_empty();
        self.input_line = reader.and_then(|node| self.line_to(node));
        for child in self.children.values_mut() {
            child.is_seated = child.members.iter().any(|member| seated.contains(&member.node));
        }
        let seat = launch.seating.of_node(self.node).filter(|_| !self.is_spoilt);
        self.tally = seat.map(|seat| Tally::new(self.node, &seat.ranks, launch));
        let below = self.children.values().filter(|child| child.is_seated).count();
        self.merger = Merger::new(below + usize::from(seat.is_some()));
        // A rank that dies inside a fence can deadlock OpenPMIx's server (seen with Open MPI 5's),
        // which only a new process cures. Restored ranks do not need it.
        if seat.is_some() && (launch.from == 0 || self.agent == AgentState::Absent) {
            self.act(Action::StartAgent { node: self.node, ranks: launch.seating.rank_count() });
            self.agent = AgentState::Present;
            self.tell_agent(Order::Lease { until: self.lease_until });
            self.tell_agent(Order::HoldOutput(self.holds_output()));
        }
    }

    fn holds_output(&self) -> bool {
        self.is_held_above || self.is_congested
    }

    fn hold_output(&mut self, is_held_above: bool, is_congested: bool) {
        let before = self.holds_output();
        (self.is_held_above, self.is_congested) = (is_held_above, is_congested);
        if self.holds_output() != before {
            let order = Arc::new(Order::HoldOutput(!before));
            self.tell_children(&Down::Order(order.clone()), |_, _| true);
            self.tell_agent(order);
        }
    }
}
