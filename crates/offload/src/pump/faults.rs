//! Turns the provider's errors and silences into broken connections, which the ranks mend.

use std::time::{Duration, Instant};

use belay_control::Problem;

use super::Pump;

/// Also the longest that an acknowledgement is put off.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// A provider may lose a message that it has called sent. A false alarm costs only a resend.
const STALL_LIMIT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A provider may never get over a fault: after a reset, `tcp;ofi_rxm` of libfabric 1.17 keeps the
/// dead connection (`the_job_gets_over_a_reset_of_the_providers_connection`).
const LONGEST_TROUBLE: Duration = Duration::from_secs(8);
/// In a row. Time alone proves nothing, since the job may have been suspended.
const MOST_FAULTS: u32 = 4;

/// Lasts from a fault until the node is heard again.
pub struct Trouble {
    since: Instant,
    faults: u32,
    pub retry_at: Instant,
}

impl Pump {
    /// Says whether a review was due.
    pub(super) fn review(&mut self, has_worked: bool) -> bool {
        let (now, mut stalled) = (self.now, Vec::new());
        let is_due = self.review_at.take_if(|due| *due <= now).is_some();
        let is_unsettled = is_due
            && self.routes.review(now, |node, since| {
                stalled.extend((now - since > STALL_LIMIT).then_some(node));
            });
        for node in stalled {
            self.give_up_session(node, "no answer".into());
        }
        if has_worked || is_unsettled {
            self.review_at.get_or_insert(now + REVIEW_INTERVAL);
        }
        is_due
    }

    pub(super) fn give_up_session(&mut self, node: usize, error: String) {
        self.restart_session(node, self.routes.session(node) + 1);
        let (now, neighbours) = (self.now, &mut self.plan.neighbours);
        let first = Trouble { since: now, faults: 0, retry_at: now };
        let trouble = neighbours[node].trouble.get_or_insert(first);
        trouble.retry_at = now + RETRY_PAUSE * trouble.faults.min(MOST_FAULTS);
        trouble.faults += 1;
        if trouble.faults >= MOST_FAULTS
            && now - trouble.since > LONGEST_TROUBLE
            && let Some(give_up) = self.plan.give_up.take()
        {
            let [own, other] = [self.plan.own, node].map(|node| &neighbours[node].seat.host);
            let provider = self.endpoint.offer().provider();
            give_up(
                Problem::new(format!("{own} cannot reach {other} over {provider}: {error}")).hint(
                    "a new agent will open a new endpoint; if that does not help, use `--link tcp`",
                ),
            );
        }
    }

    /// Every rank that may have lost a message is told, and makes a new connection.
    pub(super) fn restart_session(&mut self, node: usize, session: u32) {
        let dropped = self.routes.restart(node, session);
        for (buffer, _) in dropped.unsent.into_iter().filter_map(|cargo| cargo.message) {
            self.berths.put_back(&self.endpoint.dock, buffer);
        }
        dropped.arrived.into_iter().for_each(|(_, buffer, _)| self.discard(buffer));
        self.berths.report_break(&mut self.endpoint.dock, &self.plan.neighbours[node].seat.ranks);
    }
}
