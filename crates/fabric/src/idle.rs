//! Gives the core away while a rank waits, if ranks share cores.
//!
//! MPI waits by polling, so the provider has to block inside a call that is not meant to. That is
//! right under `MPI_Wait`, and ruinous under an `MPI_Test` between bits of computing.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use crate::caller::Callers;
use crate::link::Nap;
use crate::node::{self, Node};

/// A waiting rank first yields, which is far cheaper than letting a core halt and waking it again.
const POLLS_BEFORE_YIELD: u32 = 4;
const POLLS_BEFORE_SLEEP: u32 = 48;
/// Looking at the stack takes microseconds, so its answer is trusted for this many yields.
const YIELDS_PER_LOOK: u32 = 64;
/// Frames end a sleep at once. This bounds the delay for what the provider cannot see, such as a
/// generalised request.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// A rank that only tests may be computing, or may be spinning. It loses a short nap in this many
/// polls, which is little beside the polls themselves and still lets its neighbour run.
const POLLS_BEFORE_NAP: u32 = 512;
const NAP: Duration = Duration::from_micros(10);
/// With a core of its own a rank still yields now and then, for the sake of its other threads.
const YIELDS_SKIPPED: u32 = 2048;

/// Set once the MPI has called [`yield_processor`]. It does that without its own locks, so it is a
/// better place to block than the poll.
static MPI_YIELDS: AtomicBool = AtomicBool::new(false);
static SHARES_CORES: AtomicBool = AtomicBool::new(false);
static SLEEPS_LIGHTLY: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Idleness {
    fruitless_polls: u32,
    is_only_testing: bool,
    yields_since_look: u32,
    polls_at_mpi_yield: Option<u32>,
    may_have_sleepers: bool,
    callers: Callers,
}

impl Idleness {
    #[inline]
    pub fn count_poll(&mut self) {
        self.fruitless_polls = self.fruitless_polls.saturating_add(1);
    }
}

enum Rest {
    None,
    Yield,
    Sleep(Nap),
}

impl Rest {
    fn take(self) {
        match self {
            Self::None => {}
            Self::Yield => rustix::thread::sched_yield(),
            Self::Sleep(nap) => nap.take(),
        }
    }
}

#[inline]
pub fn shares_cores() -> bool {
    SHARES_CORES.load(Ordering::Relaxed)
}

pub fn set_shares_cores(shares_cores: bool) {
    SHARES_CORES.store(shares_cores, Ordering::Relaxed);
}

/// For an MPI that also waits on shared memory of its own, where nothing would wake the rank.
pub fn sleep_lightly() {
    SLEEPS_LIGHTLY.store(true, Ordering::Relaxed);
}

/// Stands in for the `sched_yield` in an MPI's wait loop, which takes longer than a message.
pub fn yield_processor() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    if shares_cores() && node::is_in_use() {
        MPI_YIELDS.store(true, Ordering::Relaxed);
        let rest = node::with(|node| {
            node.idleness.polls_at_mpi_yield = Some(node.idleness.fruitless_polls);
            node.plan_rest(POLLS_BEFORE_YIELD)
        });
        return rest.take();
    }
    // Threads may lose each other's counts, which does no harm.
    let calls = CALLS.load(Ordering::Relaxed).wrapping_add(1);
    CALLS.store(calls, Ordering::Relaxed);
    if shares_cores() || calls.is_multiple_of(YIELDS_SKIPPED) {
        rustix::thread::sched_yield();
    }
}

/// Follows a poll that found nothing. The lock must not be held.
#[inline]
pub fn after_poll() {
    if shares_cores() {
        // Even an MPI that yields in its waits does not do so in `MPI_Test`.
        let mpi_yields = MPI_YIELDS.load(Ordering::Relaxed);
        let patience = if mpi_yields { POLLS_BEFORE_NAP } else { POLLS_BEFORE_YIELD };
        node::with(|node| node.plan_rest(patience)).take();
    }
}

/// One turn of a wait inside the provider, for something that `is_over` detects.
pub fn wait_once(is_over: impl Fn(&mut Node) -> bool) -> bool {
    let (rest, is_over) = node::with(|node| {
        node.progress();
        let is_tired = node.idleness.fruitless_polls >= POLLS_BEFORE_NAP;
        (if is_tired { node.prepare_sleep(LONGEST_SLEEP) } else { Rest::None }, is_over(node))
    });
    if !is_over {
        rest.take();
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

    fn plan_rest(&mut self, patience: u32) -> Rest {
        let idleness = &mut self.idleness;
        let polls = idleness.fruitless_polls;
        if polls < if idleness.is_only_testing { POLLS_BEFORE_NAP } else { patience } {
            return Rest::None;
        }
        if polls >= POLLS_BEFORE_SLEEP || idleness.yields_since_look >= YIELDS_PER_LOOK {
            // MPICH's `MPI_Waitall` is not on the stack, but gives itself away by yielding.
            let has_just_yielded = (idleness.polls_at_mpi_yield.take())
                .is_some_and(|then| polls.wrapping_sub(then) <= POLLS_BEFORE_YIELD);
            idleness.is_only_testing =
                !idleness.callers.include_blocking_call().unwrap_or(has_just_yielded);
            idleness.yields_since_look = 0;
        }
        match idleness.is_only_testing {
            true if polls >= POLLS_BEFORE_NAP => self.prepare_sleep(NAP),
            true => Rest::None,
            false if polls >= POLLS_BEFORE_SLEEP => self.prepare_sleep(LONGEST_SLEEP),
            false => {
                idleness.yields_since_look += 1;
                Rest::Yield
            }
        }
    }

    /// Asks peers for a wake-up call, then looks once more for what came before they could know.
    fn prepare_sleep(&mut self, longest: Duration) -> Rest {
        let longest = if SLEEPS_LIGHTLY.load(Ordering::Relaxed) { NAP } else { longest };
        let nap = self.link.announce_sleep(self.engine.awaits_acknowledgements(), longest);
        self.idleness.may_have_sleepers = true;
        self.engine.end_lull();
        let moved = self.progress();
        self.idleness.fruitless_polls = 0;
        if moved || self.engine.snapshot_due().is_some() {
            return Rest::None;
        }
        if longest > NAP {
            self.prepare_sockets_for_sleep();
        }
        Rest::Sleep(nap)
    }
}
