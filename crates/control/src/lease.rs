//! How long a node may change the job's files without hearing from its supervisor.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The longest that a lease lasts, from a moment at which its giver was known to be in charge.
pub const LEASE: Duration = Duration::from_secs(6);
/// What a successor waits beyond a lease, for changes that had begun and for clocks that drift.
pub const FENCE_MARGIN: Duration = Duration::from_millis(500);

/// The clock of leases. It is common to a node's processes, and runs on while the node sleeps.
pub fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}
