//! Finds the gap between two commands, in a rank that runs them all the time.
//!
//! A rank with a child cannot be saved, and signals sent at random would seldom find every rank
//! without one. So a rank that has waited for children before puts the snapshot off, for a while,
//! until it has waited for this one too.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64};

use belay_control::rank::SNAPSHOT_SIGNAL;
use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::signals;
use crate::{clocks, thread};

/// The other ranks cannot change their files meanwhile.
const PATIENCE_NANOSECONDS: i64 = 2 * clocks::SECOND;

static RUNS_COMMANDS: AtomicBool = AtomicBool::new(false);
/// The process that has put a snapshot off, or 0. Not a flag, which a forked child would inherit.
static DEBTOR: AtomicI32 = AtomicI32::new(0);
static PUT_OFF_AT: AtomicI64 = AtomicI64::new(0);

/// Whether the snapshot that the agent wants is to wait for a child.
pub fn put_off() -> bool {
    if RUNS_COMMANDS.load(SeqCst) && has_child() {
        let now = clocks::real(libc::CLOCK_MONOTONIC);
        if DEBTOR.swap(thread::real_process_id(), SeqCst) == 0 {
            PUT_OFF_AT.store(now, SeqCst);
        }
        if (0..PATIENCE_NANOSECONDS).contains(&(now - PUT_OFF_AT.load(SeqCst))) {
            return true;
        }
        RUNS_COMMANDS.store(false, SeqCst);
    }
    settle();
    false
}

/// No snapshot is owed any more.
pub fn settle() {
    DEBTOR.store(0, SeqCst);
}

/// Takes the snapshot that was put off, if the child just waited for was the last.
pub fn child_was_reaped() {
    RUNS_COMMANDS.store(true, SeqCst);
    if DEBTOR.load(SeqCst) == thread::real_process_id() {
        signals::send_to_thread(thread::real_id(), SNAPSHOT_SIGNAL);
    }
}

fn has_child() -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::All, only_look).is_ok()
}
