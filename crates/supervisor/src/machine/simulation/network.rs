//! Real relays on model nodes, joined by lines that are slow, break and are cut.

use std::collections::VecDeque;
use std::time::Duration;

use belay_crew::relay::{Action, Input, Relay};
use belay_crew::{Down, Line, Member, Report, Term, Up};

use super::Dice;
use super::agent::{Agent, Disk};

/// How long a child, and then its parent, take to give up a connection on which nothing moves.
const CHILD_NOTICES: Duration = Duration::from_secs(3);
const PARENT_NOTICES: Duration = Duration::from_secs(5);

pub struct Node {
    /// Gone once the controller has ended.
    relay: Option<Relay>,
    pub agent: Option<Agent>,
    /// No two nodes' clocks agree.
    clock: Duration,
    parent: Term,
    /// Nodes reach each other while this is the same. The supervisor's is 0.
    pub side: u32,
    /// Its kernel answers, but nothing else runs.
    pub stalled_until: Duration,
}

struct Wire {
    parent: usize,
    child: usize,
    line: Line,
    term: Term,
    down: VecDeque<Down>,
    up: VecDeque<Up>,
    /// Whether each end still holds it.
    parent_holds: bool,
    child_holds: bool,
    silent_since: Option<Duration>,
    child_noticed: bool,
}

/// The nodes come in the order of their numbers, and the root last.
pub struct Network {
    pub now: Duration,
    pub nodes: Vec<Node>,
    wires: Vec<Wire>,
    pub reports: VecDeque<Report>,
    /// All that the root has been told, but for heartbeats.
    pub messages_to_root: usize,
}

impl Network {
    pub fn new(members: Vec<Member>, dice: &mut Dice) -> Self {
        let node = |relay, clock| Node {
            relay: Some(relay),
            agent: None,
            clock,
            parent: Term::new(),
            side: 0,
            stalled_until: Duration::ZERO,
        };
        let clocks = members.iter().map(|_| Duration::from_secs(dice.below(100).into()));
        let mut nodes: Vec<_> = clocks.map(|clock| node(Relay::orphan(clock), clock)).collect();
        nodes.push(node(Relay::root(Duration::ZERO, members), Duration::ZERO));
        let (now, wires, reports) = (Duration::ZERO, Vec::new(), VecDeque::new());
        Self { now, nodes, wires, reports, messages_to_root: 0 }
    }

    pub fn tell_root(&mut self, input: Input) {
        self.tell(self.nodes.len() - 1, input);
    }

    pub fn end_controller(&mut self, index: usize) {
        (self.nodes[index].relay, self.nodes[index].agent) = (None, None);
    }

    pub fn end_agent(&mut self, index: usize) {
        if self.nodes[index].agent.take().is_some() {
            self.tell(index, Input::AgentGone);
        }
    }

    fn tell(&mut self, index: usize, input: Input) {
        let node = &mut self.nodes[index];
        let Some(relay) = &mut node.relay else { return };
        relay.handle(self.now + node.clock, input);
        while let Some(action) = self.nodes[index].relay.as_mut().and_then(Relay::next_action) {
            self.perform(index, action);
        }
    }

    fn perform(&mut self, index: usize, action: Action) {
        let is_root = index + 1 == self.nodes.len();
        let mut own = self.wires.iter_mut().filter(|it| it.parent == index && it.parent_holds);
        match action {
            Action::Up(Up::Report(report)) if is_root => self.reports.push_back(report),
            Action::Up(message) => {
                let wire = self.wires.iter_mut().find(|it| it.child == index && it.child_holds);
                wire.into_iter().zip([message]).for_each(|(wire, it)| wire.up.push_back(it));
            }
            Action::Call { line, term, member } => self.wires.push(Wire {
                parent: index,
                child: member.node as usize,
                line,
                term,
                down: VecDeque::new(),
                up: VecDeque::new(),
                parent_holds: true,
                child_holds: false,
                silent_since: None,
                child_noticed: false,
            }),
            Action::Down(line, message) => {
                own.find(|it| it.line == line).expect("the line is open").down.push_back(message);
            }
            Action::HangUp(line) => {
                own.filter(|it| it.line == line).for_each(|it| it.parent_holds = false)
            }
            Action::StartAgent { node, .. } => self.nodes[index].agent = Some(Agent::new(node)),
            Action::Agent(order) => {
                self.nodes[index].agent.as_mut().expect("it was started").orders.push_back(order);
            }
            Action::DismissAgent | Action::KillAgent => self.end_agent(index),
            Action::Exit(_) => self.end_controller(index),
        }
    }

    pub fn step(&mut self, time: Duration, disk: &mut Disk, dice: &mut Dice) {
        self.now += time;
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            let (now, is_stalled) = (self.now + node.clock, node.stalled_until > self.now);
            // Only the controller stalls: ranks that run on without it are the harder case.
            node.agent.iter_mut().for_each(|agent| agent.step(now, disk, dice));
            if is_stalled {
                continue;
            }
            while let Some(event) =
                self.nodes[index].agent.as_mut().and_then(|it| it.events.pop_front())
            {
                self.tell(index, Input::Agent(event));
            }
            let deadline = |nodes: &[Node]| nodes[index].relay.as_ref().and_then(Relay::deadline);
            if deadline(&self.nodes).is_some_and(|at| at <= now) {
                self.tell(index, Input::Deadline);
                assert!(deadline(&self.nodes).is_none_or(|next| next > now), "a busy loop");
            }
        }
        (0..self.wires.len()).for_each(|wire| self.carry(wire, dice));
        self.wires.retain(|wire| wire.parent_holds || wire.child_holds);
    }

    fn carry(&mut self, index: usize, dice: &mut Dice) {
        let Wire { parent, child, line, .. } = self.wires[index];
        if [parent, child].iter().any(|&it| self.nodes[it].stalled_until > self.now) {
            return;
        }
        let (above, below) = (&self.nodes[parent], &self.nodes[child]);
        let wire = &mut self.wires[index];
        wire.parent_holds &= above.relay.is_some();
        let is_wanted = below.relay.is_some() && below.parent <= wire.term;
        wire.child_holds &= is_wanted;
        if above.side != below.side {
            let silence = self.now - *wire.silent_since.get_or_insert(self.now);
            // Safety must not depend on how long the parent waits.
            let is_hasty = dice.is_faulty && dice.one_in(100);
            let is_lost = (silence > PARENT_NOTICES || is_hasty) && wire.parent_holds;
            if silence > CHILD_NOTICES
                && wire.child_holds
                && !std::mem::replace(&mut wire.child_noticed, true)
            {
                self.tell(child, Input::ParentSilent);
            }
            if is_lost {
                self.tell(parent, Input::LineLost(line, "silent".into()));
            }
            return;
        }
        if wire.silent_since.take().is_some() && !wire.parent_holds && wire.child_noticed {
            wire.child_holds = false;
        } else if std::mem::take(&mut wire.child_noticed) && wire.child_holds {
            self.tell(child, Input::ParentBack);
        } else if !is_wanted && wire.parent_holds {
            self.tell(parent, Input::LineLost(line, "gone".into()));
        } else if wire.parent_holds && below.parent < wire.term {
            (wire.child_holds, self.nodes[child].parent) = (true, wire.term.clone());
            let others = self.wires.iter_mut().enumerate().filter(|it| it.0 != index);
            others.filter(|it| it.1.child == child).for_each(|it| it.1.child_holds = false);
            let adoption = self.wires[index].down.pop_front().expect("it is the first message");
            self.tell(child, Input::Above(adoption));
        } else {
            self.deliver(index, dice);
        }
    }

    fn deliver(&mut self, index: usize, dice: &mut Dice) {
        let Wire { parent, child, line, .. } = self.wires[index];
        while self.wires[index].child_holds
            && !dice.one_in(8)
            && let Some(message) = self.wires[index].down.pop_front()
        {
            self.tell(child, Input::Above(message));
        }
        let count = if dice.one_in(3) { dice.below(3) as usize } else { usize::MAX };
        let up = &mut self.wires[index].up;
        for message in up.drain(..count.min(up.len())).collect::<Vec<_>>() {
            let is_counted = parent + 1 == self.nodes.len() && matches!(message, Up::Report(_));
            self.messages_to_root += usize::from(is_counted);
            self.tell(parent, Input::Below(line, message));
        }
        let wire = &mut self.wires[index];
        if !wire.parent_holds && wire.down.is_empty() && std::mem::take(&mut wire.child_holds) {
            self.tell(child, Input::ParentGone);
        }
    }
}
