//! Gives the core away while a rank waits, if ranks share cores.
//!
//! MPI waits by polling, so the provider has to sleep inside a call that is not meant to block.
//! That is right under `MPI_Wait`, and ruinous under an `MPI_Test` between bits of computing.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use crate::caller::Callers;
use crate::link::Nap;
use crate::node::{self, Node};

/// Fruitless polls before a waiting rank sleeps. MPI needs a few to notice what has completed.
const POLLS_BEFORE_SLEEP: u32 = 32;
/// Frames end a sleep at once. This bounds the delay for what the provider cannot see, such as a
/// generalised request.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// A rank that only tests may be computing, or may be spinning. It loses a short nap in this many
/// polls, which is little beside the polls themselves and still lets its neighbour run.
const POLLS_BEFORE_NAP: u32 = 512;
const NAP: Duration = Duration::from_micros(10);
/// With a core of its own a rank still yields now and then, for the sake of its other threads.
const YIELDS_SKIPPED: u32 = 2048;

/// Set once the MPI has called [`yield_processor`]. It does that without its own locks, so it is a
/// better place to sleep than the poll.
static MPI_YIELDS: AtomicBool = AtomicBool::new(false);
static SHARES_CORES: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Idleness {
    fruitless_polls: u32,
    is_only_testing: bool,
    may_have_sleepers: bool,
    callers: Callers,
}

impl Idleness {
    #[inline]
    pub fn count_poll(&mut self) {
        self.fruitless_polls = self.fruitless_polls.saturating_add(1);
    }
}

#[inline]
pub fn shares_cores() -> bool {
    SHARES_CORES.load(Ordering::Relaxed)
}

pub fn set_shares_cores(shares_cores: bool) {
    SHARES_CORES.store(shares_cores, Ordering::Relaxed);
}

/// Stands in for the `sched_yield` in an MPI's wait loop, which costs five times a message.
pub fn yield_processor() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    if shares_cores() && node::is_in_use() {
        MPI_YIELDS.store(true, Ordering::Relaxed);
        rest();
        return;
    }
    // Threads may lose each other's counts, which does no harm.
    let calls = CALLS.load(Ordering::Relaxed).wrapping_add(1);
    CALLS.store(calls, Ordering::Relaxed);
    if calls.is_multiple_of(YIELDS_SKIPPED) {
        rustix::thread::sched_yield();
    }
}

/// Follows a poll that found nothing. The lock must not be held.
#[inline]
pub fn after_poll() {
    if shares_cores() && !MPI_YIELDS.load(Ordering::Relaxed) {
        rest();
    }
}

fn rest() {
    if let Some(nap) = node::with(Node::plan_rest) {
        nap.take();
    }
}

/// One turn of a wait inside the provider, for something that `is_over` detects.
pub fn wait_once(is_over: impl Fn(&mut Node) -> bool) -> bool {
    let mut nap = None;
    let is_over = node::with(|node| {
        node.progress();
        if node.idleness.fruitless_polls >= POLLS_BEFORE_NAP {
            nap = node.prepare_nap(LONGEST_SLEEP);
        }
        is_over(node)
    });
    if let Some(nap) = nap.filter(|_| !is_over) {
        nap.take();
    }
    is_over
}

impl Node {
    #[inline]
    pub fn note_activity(&mut self) {
        self.idleness.fruitless_polls = 0;
        if self.idleness.may_have_sleepers {
            // Another thread may be asleep, waiting for what this one has just done.
            self.idleness.may_have_sleepers = false;
            self.link.wake_own_threads();
        }
    }

    fn plan_rest(&mut self) -> Option<Nap> {
        let idleness = &mut self.idleness;
        let patience = if idleness.is_only_testing { POLLS_BEFORE_NAP } else { POLLS_BEFORE_SLEEP };
        if idleness.fruitless_polls < patience {
            return None;
        }
        idleness.is_only_testing = !idleness.callers.include_blocking_call();
        if !idleness.is_only_testing {
            self.prepare_nap(LONGEST_SLEEP)
        } else if idleness.fruitless_polls >= POLLS_BEFORE_NAP {
            self.prepare_nap(NAP)
        } else {
            None
        }
    }

    /// Asks peers for a wake-up call, then looks once more for what came before they could know.
    fn prepare_nap(&mut self, longest: Duration) -> Option<Nap> {
        let nap = self.link.announce_sleep(self.engine.awaits_acknowledgements(), longest);
        self.idleness.may_have_sleepers = true;
        let moved = self.progress();
        self.idleness.fruitless_polls = 0;
        (!moved && self.engine.snapshot_due().is_none()).then_some(nap)
    }
}
