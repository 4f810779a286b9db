//! Heartbeats, the leases that ride on them, and what a node does when it is cut off.
//!
//! A lease counts from a moment on the holder's own clock that came before its parent heard of it,
//! and never outlasts the parent's. So the parent knows by when it ends, whatever the delays.

use std::time::Duration;

use belay_control::lease::LEASE;
use belay_control::node::Order;

use super::tree::Child;
use super::{Action, Phase, Relay};
use crate::messages::{Down, Line, Parting, Report, Up};

/// A node whose kernel answers is only busy, until its controller has missed this many heartbeats.
/// They are counted rather than timed, since a suspended job sends none.
const MAX_UNANSWERED: u32 = 60;
/// A parent that was held up sends the overdue ones all at once, and those count as one.
const LEAST_HEARTBEAT_GAP: Duration = Duration::from_millis(500);
/// How long a controller with no parent waits for a new one.
const ABANDONED_AFTER: Duration = Duration::from_secs(12);
/// The same for its first, which calls once every host has started.
const FIRST_CALL_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub enum Upward {
    #[default]
    Root,
    Connected,
    Missing {
        give_up_at: Duration,
    },
}

impl Upward {
    pub fn uncalled(now: Duration) -> Self {
        Self::Missing { give_up_at: now + FIRST_CALL_LIMIT }
    }
}

/// What a parent knows of a child's heartbeats.
#[derive(Default)]
pub struct Pulse {
    /// The child's last stamp, and when it arrived.
    heard: Option<(Duration, Duration)>,
    unanswered: u32,
    next_counts_at: Duration,
    pub lease_ends_by: Duration,
}

impl Pulse {
    pub fn heard_at(&self) -> Option<Duration> {
        self.heard.map(|(_, at)| at)
    }

    fn is_wedged_at(&mut self, now: Duration) -> bool {
        if self.next_counts_at <= now {
            self.unanswered += 1;
            self.next_counts_at = now + LEAST_HEARTBEAT_GAP;
        }
        self.unanswered > MAX_UNANSWERED
    }

    fn grant(&mut self, at_most_until: Duration) -> Option<Down> {
        let (stamp, heard_at) = self.heard?;
        let lease = LEASE.min(at_most_until.saturating_sub(heard_at));
        self.lease_ends_by = self.lease_ends_by.max(heard_at + lease);
        Some(Down::Heartbeat { stamp, lease })
    }
}

impl Relay {
    pub(super) fn send_heartbeat(&mut self) {
        self.flush_processes();
        self.act(Action::Up(Up::Heartbeat { stamp: self.now }));
    }

    pub(super) fn on_lease(&mut self, until: Duration) {
        self.send_heartbeat();
        self.extend_lease(until);
    }

    pub(super) fn extend_lease(&mut self, until: Duration) {
        self.lease_until = self.lease_until.max(until);
        self.tell_agent(Order::Lease { until: self.lease_until });
        let mut wedged = Vec::new();
        for (&line, Child { pulse, .. }) in &mut self.children {
            self.actions.extend(pulse.grant(self.lease_until).map(|it| Action::Down(line, it)));
            wedged.extend(pulse.is_wedged_at(self.now).then_some(line));
        }
        for line in wedged {
            self.lose(line, format!("its controller has missed {MAX_UNANSWERED} heartbeats"));
        }
    }

    pub(super) fn on_heartbeat(&mut self, line: Line, stamp: Duration) {
        let Some(Child { pulse, .. }) = self.children.get_mut(&line) else { return };
        pulse.unanswered = 0;
        if pulse.heard.replace((stamp, self.now)).is_none() {
            self.actions.extend(pulse.grant(self.lease_until).map(|it| Action::Down(line, it)));
        }
    }

    pub(super) fn on_parent_silent(&mut self) {
        if matches!(self.upward, Upward::Connected) {
            self.upward = Upward::Missing { give_up_at: self.now + ABANDONED_AFTER };
        }
    }

    pub(super) fn on_parent_gone(&mut self) {
        if self.term.len() == 1 {
            return self.part(Parting::Dismissed);
        }
        self.on_parent_silent();
        self.fence();
    }

    pub(super) fn isolation_deadline(&self) -> Option<Duration> {
        let Upward::Missing { give_up_at } = self.upward else { return None };
        Some(if self.has_unfenced_ranks() { give_up_at.min(self.lease_until) } else { give_up_at })
    }

    pub(super) fn tend_isolation(&mut self) {
        let Upward::Missing { give_up_at } = self.upward else { return };
        if give_up_at <= self.now {
            self.part(Parting::Abandoned);
        } else if self.lease_until <= self.now {
            self.fence();
        }
    }

    fn has_unfenced_ranks(&self) -> bool {
        matches!(self.phase, Phase::Working) && !self.is_fenced
    }

    /// The lease stops only what the journal sees, so the ranks are killed as well.
    pub(super) fn fence(&mut self) {
        if self.has_unfenced_ranks() {
            self.pass_on(Report::CutOff(self.node));
            (self.is_fenced, self.is_spoilt) = (true, true);
            self.tell_children(&Down::Fence, |_, _| true);
            self.halt_agent(false);
        }
    }
}
