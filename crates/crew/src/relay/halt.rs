//! The end of a launch, and of the controller.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use belay_control::Rank;
use belay_control::node::Order;

use super::{Action, AgentState, Phase, Relay};
use crate::messages::{Down, Line, Parting, Report, Up};

/// How long a dismissed agent may take to clean up; then it is killed.
const AGENT_EXIT_LIMIT: Duration = Duration::from_secs(10);

pub struct Halt {
    serial: u32,
    answered: BTreeSet<Line>,
    stacks: BTreeMap<Vec<String>, Vec<Rank>>,
}

impl Relay {
    pub(super) fn halt(&mut self, serial: u32, stacks: bool) {
        match &self.phase {
            Phase::Halting(halt) if halt.serial == serial => return,
            Phase::Parting { .. } => return,
            _ => {}
        }
        self.last_halt = serial;
        self.phase =
            Phase::Halting(Halt { serial, answered: BTreeSet::new(), stacks: BTreeMap::new() });
        self.tell_children(&Down::Halt { serial, stacks }, |_, _| true);
        self.halt_agent(stacks);
    }

    pub(super) fn halt_agent(&mut self, stacks: bool) {
        if self.agent == AgentState::Present {
            self.tell_agent(Order::Halt { stacks });
            self.agent = AgentState::Halting;
        }
    }

    pub(super) fn include_in_halt(&mut self, line: Line) {
        if let Phase::Halting(Halt { serial, .. }) = self.phase {
            self.act(Action::Down(line, Down::Halt { serial, stacks: false }));
        }
    }

    pub(super) fn kill_agents(&mut self) {
        self.tell_children(&Down::KillAgents, |_, _| true);
        if self.agent == AgentState::Halting {
            self.act(Action::KillAgent);
        }
    }

    pub(super) fn note_stack(&mut self, frames: Vec<String>, ranks: Vec<Rank>) {
        if let Phase::Halting(halt) = &mut self.phase {
            halt.stacks.entry(frames).or_default().extend(ranks);
        }
    }

    pub(super) fn on_child_halted(
        &mut self,
        line: Line,
        serial: u32,
        stacks: Vec<(Vec<String>, Vec<Rank>)>,
    ) {
        if let Phase::Halting(halt) = &mut self.phase
            && halt.serial == serial
        {
            halt.answered.insert(line);
            stacks.into_iter().for_each(|(frames, ranks)| self.note_stack(frames, ranks));
        }
    }

    pub(super) fn halt_deadline(&self) -> Option<Duration> {
        let is_waiting = self.is_root() && matches!(self.phase, Phase::Halting(_));
        Some(self.fenced_at).filter(|&at| is_waiting && at > self.now)
    }

    pub(super) fn tend_halt(&mut self) {
        let is_fencing = self.halt_deadline().is_some();
        let Phase::Halting(halt) = &mut self.phase else { return };
        let has_all = self.children.keys().all(|line| halt.answered.contains(line));
        if has_all && self.agent != AgentState::Halting && !is_fencing {
            let stacks = std::mem::take(&mut halt.stacks).into_iter().collect();
            let halted = Report::Halted { serial: halt.serial, stacks };
            (self.phase, self.is_spoilt) = (Phase::Idle, false);
            self.processes.clear();
            self.report(halted);
        }
    }

    pub(super) fn part(&mut self, why: Parting) {
        if !matches!(self.phase, Phase::Parting { .. }) {
            self.phase = Phase::Parting { why, kill_at: Some(self.now + AGENT_EXIT_LIMIT) };
            self.tell_children(&Down::Dismiss(why), |_, _| true);
            self.act(Action::DismissAgent);
        }
    }

    pub(super) fn tend_parting(&mut self) {
        let Phase::Parting { why, kill_at } = &mut self.phase else { return };
        let why = *why;
        if kill_at.take_if(|at| *at <= self.now).is_some() {
            self.hang_up_all();
            self.act(Action::KillAgent);
        }
        if self.children.is_empty() && self.agent == AgentState::Absent {
            self.phase = Phase::Ended;
            self.act(Action::Up(Up::Dismissed));
            self.act(Action::Exit(why));
        }
    }
}
