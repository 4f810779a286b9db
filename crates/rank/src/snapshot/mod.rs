//! Parks the rank for a snapshot, and carries on from there in a restored process.
//!
//! All of this may run in a signal handler, with other threads stopped anywhere: it takes no lock
//! and does not allocate. Whatever it leaves in memory is in the image, which is how the kernel's
//! state for threads, signals and timers is saved.

mod commands;
mod conversation;
mod parking;
mod process_state;
mod signals;
mod thread_state;
mod timers;

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use belay_control::Epoch;
use belay_control::rank::{SNAPSHOT_SIGNAL, STACK_WANTED};
use belay_fabric::{Owns, Wiring};
pub use commands::child_was_reaped;
pub use signals::block_all;
pub use thread_state::unregister_from_kernel;

use self::parking::Parked;
use crate::raw::Table;
use crate::{clocks, files, stack, thread};

/// The newest epoch that the agent has asked for.
static WANTED: AtomicU32 = AtomicU32::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);
static BANS: AtomicU32 = AtomicU32::new(0);
/// The reason given for the outermost ban.
static BAN_REASON: Table<Option<&'static str>> = Table::new();

/// While one lives, this thread is not parked for a snapshot. They nest.
pub struct Delay(());

pub fn delay() -> Delay {
    let delays = &thread::local().delays;
    delays.store(delays.load(Relaxed) + 1, Relaxed);
    compiler_fence(SeqCst);
    Delay(())
}

impl Drop for Delay {
    fn drop(&mut self) {
        let local = thread::local();
        compiler_fence(SeqCst);
        let left = local.delays.load(Relaxed) - 1;
        local.delays.store(left, Relaxed);
        compiler_fence(SeqCst);
        if left == 0 && local.owes_snapshot.load(Relaxed) {
            local.owes_snapshot.store(false, Relaxed);
            signals::send_to_thread(thread::real_id(), SNAPSHOT_SIGNAL);
        }
    }
}

/// While one lives, snapshots fail, to be tried again later.
pub struct Ban(());

/// `reason` completes "the rank cannot be saved just now: ...".
pub fn forbid(reason: &'static str) -> Ban {
    let _delay = delay();
    if BANS.fetch_add(1, SeqCst) == 0 {
        BAN_REASON.clear();
        BAN_REASON.push(Some(reason));
    }
    Ban(())
}

impl Drop for Ban {
    fn drop(&mut self) {
        BANS.fetch_sub(1, SeqCst);
    }
}

/// How many restores this process has come through.
pub fn generation() -> u32 {
    GENERATION.load(SeqCst)
}

pub fn was_restored() -> bool {
    generation() > 0
}

/// Makes this process answer the agent's snapshot signal.
pub fn enable() {
    signals::handle_snapshot_signal(on_signal);
    stack::report_crashes();
    // SAFETY: the handler only clears three numbers.
    unsafe { libc::pthread_atfork(None, None, Some(clocks::forget_processor_time)) };
}

extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let errno = thread::errno();
    // SAFETY: the kernel passes a valid `siginfo_t` and `ucontext_t`.
    let (info, context) = unsafe { (&*info, &*context.cast::<libc::ucontext_t>()) };
    if info.si_code == libc::SI_QUEUE {
        // SAFETY: a queued signal has a value.
        match Epoch::try_from(unsafe { info.si_value() }.sival_ptr.addr()) {
            Ok(STACK_WANTED) => stack::report_main_thread(info),
            Ok(epoch) => _ = WANTED.fetch_max(epoch, SeqCst),
            Err(_) => {}
        }
    }
    let local = thread::local();
    if local.delays.load(Relaxed) > 0 {
        local.owes_snapshot.store(true, Relaxed);
    } else if !parking::follow() && !commands::put_off() {
        belay_fabric::request_snapshot(WANTED.load(SeqCst));
    }
    if !signals::another_handler_is_due(&context.uc_sigmask) {
        local.interruptions.fetch_add(1, Relaxed);
    }
    thread::set_errno(errno);
}

/// Takes the snapshot of `epoch`. Returns a second time, with new wiring, in a restored process.
///
/// The provider calls it with its lock held, so there is one call at a time.
pub fn take(epoch: Epoch, provider_owns: Owns<'_>) -> Option<Wiring<'static>> {
    let _mask = block_all();
    commands::settle();
    let started = clocks::real(libc::CLOCK_MONOTONIC);
    let outcome =
        parking::park_others().and_then(|parked| save(epoch, started, &parked, provider_owns));
    outcome.unwrap_or_else(|reason| {
        conversation::decline(epoch, reason);
        None
    })
}

fn save(
    epoch: Epoch,
    started: i64,
    parked: &Parked,
    provider_owns: Owns<'_>,
) -> Result<Option<Wiring<'static>>, &'static str> {
    if BANS.load(SeqCst) > 0 {
        return Err(BAN_REASON.iter().flatten().next().unwrap_or("it is inside the MPI library"));
    }
    if !parked.suspend(|| conversation::be_imaged(epoch, started, provider_owns))? {
        return Ok(None);
    }
    GENERATION.fetch_add(1, SeqCst);
    files::forget_attachment();
    Ok(Some(conversation::rejoin()))
}
