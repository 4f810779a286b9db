//! The lines to the controllers below, and their repair.
//!
//! Whoever loses a child calls that child's descendants anew, so no repair involves the root.

use std::sync::Arc;

use belay_control::NodeId;
use belay_control::lease::FENCE_MARGIN;
use belay_control::node::Order;

use super::lease::{Pulse, Upward};
use super::{Action, Phase, Relay};
use crate::messages::{Down, Line, Loss, Member, Report, Term};

/// How many children a controller starts with.
pub const FAN_OUT: usize = 8;

pub struct Child {
    /// The child itself, then its descendants.
    pub members: Vec<Member>,
    /// Whether any of them has ranks in the latest launch.
    pub is_seated: bool,
    pub pulse: Pulse,
}

impl Relay {
    /// Neighbours share a subtree, so the spares at the end of the list have no ranks below them.
    pub(super) fn adopt(&mut self, members: Vec<Member>) {
        let each = members.len().div_ceil(FAN_OUT).max(1);
        members.chunks(each).for_each(|chunk| self.call(chunk.to_vec()));
    }

    fn call(&mut self, members: Vec<Member>) {
        let Some((head, below)) = members.split_first() else { return };
        if matches!(self.phase, Phase::Parting { .. }) {
            return;
        }
        self.last_line += 1;
        let line = self.last_line;
        let term = [&self.term[..], &[line]].concat();
        self.act(Action::Call { line, term: term.clone(), member: head.clone() });
        self.act(Action::Down(line, Down::Adopt { term, you: head.node, below: below.to_vec() }));
        if self.holds_output() {
            self.act(Action::Down(line, Down::Order(Arc::new(Order::HoldOutput(true)))));
        }
        self.children.insert(line, Child { members, is_seated: false, pulse: Pulse::default() });
        self.include_in_halt(line);
    }

    pub(super) fn on_adopted(&mut self, term: Term, you: NodeId, below: Vec<Member>) {
        (self.term, self.node, self.upward) = (term, you, Upward::Connected);
        self.is_spoilt |= !matches!(self.phase, Phase::Idle);
        self.hang_up_all();
        self.lost.clear();
        self.hold_output(false, false);
        self.send_heartbeat();
        self.adopt(below);
    }

    pub(super) fn line_to(&self, node: NodeId) -> Option<Line> {
        let leads_there = |child: &Child| child.members.iter().any(|member| member.node == node);
        self.children.iter().find(|(_, child)| leads_there(child)).map(|(&line, _)| line)
    }

    pub(super) fn hang_up(&mut self, line: Line) -> Option<Child> {
        self.act(Action::HangUp(line));
        self.children.remove(&line)
    }

    pub(super) fn hang_up_all(&mut self) {
        self.actions.extend(std::mem::take(&mut self.children).into_keys().map(Action::HangUp));
    }

    pub(super) fn lose(&mut self, line: Line, why: String) {
        let Some(Child { mut members, is_seated, pulse }) = self.hang_up(line) else { return };
        // A line that was opened in mid-launch has taken over nodes of unknown standing.
        let had_ranks = (is_seated || self.is_spoilt) && !matches!(self.phase, Phase::Idle);
        let fenced_in = (pulse.lease_ends_by + FENCE_MARGIN).saturating_sub(self.now);
        let silent_for = pulse.heard_at().map(|at| self.now - at);
        self.report_loss(Loss {
            node: members.remove(0).node,
            why,
            silent_for: silent_for.unwrap_or_default(),
            fenced_in: had_ranks.then_some(fenced_in),
        });
        if silent_for.is_some() {
            self.call(members);
        } else {
            // Neighbours fail together, and calling them one by one would take long.
            self.adopt(members);
        }
    }

    pub(super) fn report_loss(&mut self, loss: Loss) {
        self.lost.insert(loss.node);
        if let Some(wait) = loss.fenced_in {
            self.is_spoilt = true;
            self.fenced_at = self.fenced_at.max(self.now + wait);
        }
        self.report(Report::NodeLost(loss));
    }

    pub(super) fn forget_member(&mut self, line: Line, node: NodeId) {
        if let Some(child) = self.children.get_mut(&line) {
            child.members.retain(|member| member.node != node);
        }
    }

    pub(super) fn release(&mut self, node: NodeId) {
        let Some(line) = self.line_to(node) else { return };
        if self.children[&line].members[0].node != node {
            self.forget_member(line, node);
            return self.act(Action::Down(line, Down::Release(node)));
        }
        self.act(Action::Down(line, Down::Leave));
        let below = self.hang_up(line).map(|mut child| child.members.split_off(1));
        self.call(below.unwrap_or_default());
    }
}
