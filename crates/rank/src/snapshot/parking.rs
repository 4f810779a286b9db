//! Stops every thread in its signal handler, and starts them all again in a restored process.
//!
//! The thread that takes the snapshot leads; the others follow.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, AtomicUsize};

use belay_control::rank::SNAPSHOT_SIGNAL;
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::thread::futex::Timespec;

use super::process_state::ProcessState;
use super::signals;
use super::thread_state::ThreadState;
use crate::identity::{self, Alias};
use crate::{clocks, raw, thread, x86_64};

/// How long a thread may take to reach its handler.
const PATIENCE_NANOSECONDS: i64 = 2 * clocks::SECOND;
/// How often to look for threads that have started or ended meanwhile.
const RECOUNT: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// A parked thread, on its own stack.
struct Record {
    next: AtomicPtr<Record>,
    stack: AtomicUsize,
    real_id: AtomicI32,
    believed_id: i32,
    is_main: bool,
    thread_pointer: usize,
}

/// Odd while threads are to park.
static ROUND: AtomicU32 = AtomicU32::new(0);
/// The parked threads; [`CLOSED`] between rounds, so that a latecomer cannot add itself.
static RECORDS: AtomicPtr<Record> = AtomicPtr::new(CLOSED);
const CLOSED: *mut Record = ptr::dangling_mut();
static ARRIVED: AtomicU32 = AtomicU32::new(0);
/// How many followers the last round let go, and how many of them have noticed.
static RELEASED: AtomicU32 = AtomicU32::new(0);
static DEPARTED: AtomicU32 = AtomicU32::new(0);
/// How many followers exist again in a restored process.
static REVIVED: AtomicU32 = AtomicU32::new(0);
/// Address and length of the restorer's memory, which the main thread starts on.
static RESTORER: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

impl Record {
    fn new() -> Self {
        Self {
            next: AtomicPtr::new(null_mut()),
            stack: AtomicUsize::new(0),
            real_id: AtomicI32::new(thread::real_id()),
            believed_id: identity::thread_id(),
            is_main: thread::real_id() == thread::real_process_id(),
            thread_pointer: x86_64::thread_pointer(),
        }
    }

    /// Lists the record and runs `body`, unless the round is over. True in a restored process.
    fn suspend(&self, mut body: impl FnMut()) -> bool {
        unsafe extern "C" fn run(body: *mut c_void) {
            // SAFETY: it is the closure below, which outlives the call.
            unsafe { (*body.cast::<&mut dyn FnMut()>())() }
        }
        let mut listed: &mut dyn FnMut() = &mut || {
            let link = |head| {
                self.next.store(head, SeqCst);
                (head != CLOSED).then_some(ptr::from_ref(self).cast_mut())
            };
            if RECORDS.fetch_update(SeqCst, SeqCst, link).is_ok() {
                body();
            }
        };
        // SAFETY: the stack word is writable, and `run` is given what it expects.
        let restored =
            unsafe { x86_64::suspend(self.stack.as_ptr(), run, (&raw mut listed).cast()) };
        self.real_id.store(thread::real_id(), SeqCst);
        restored
    }
}

/// Only for the leader, during its round.
fn records() -> impl Iterator<Item = &'static Record> {
    // SAFETY: a listed thread stays in `suspend` or `follow` until the round ends.
    let record = |pointer: &AtomicPtr<Record>| unsafe { pointer.load(SeqCst).as_ref() };
    std::iter::successors(record(&RECORDS), move |previous| record(&previous.next))
}

/// Parks the calling thread if another is taking a snapshot, and says whether it did.
pub fn follow() -> bool {
    if ROUND.load(SeqCst).is_multiple_of(2) {
        return false;
    }
    let state = ThreadState::save();
    let record = Record::new();
    let wait_for_leader = || raw::wait_until(&ROUND, |round| round.is_multiple_of(2));
    let mut was_listed = false;
    let restored = record.suspend(|| {
        was_listed = true;
        raw::advance(&ARRIVED);
        wait_for_leader();
    });
    if restored {
        state.restore();
        raw::advance(&REVIVED);
        wait_for_leader();
        state.adjust_deadline();
    }
    drop(state);
    if was_listed || restored {
        raw::advance(&DEPARTED);
    }
    true
}

/// Every other thread is parked while this lives.
pub struct Parked(());

pub fn park_others() -> Result<Parked, &'static str> {
    // Nobody may sleep through the gap between two rounds.
    raw::wait_until(&DEPARTED, |departed| departed == RELEASED.load(SeqCst));
    [&ARRIVED, &REVIVED, &DEPARTED, &RELEASED].iter().for_each(|count| count.store(0, SeqCst));
    signals::forget_taken();
    // In this order, or a latecomer from the last round could list itself and leave.
    ROUND.fetch_add(1, SeqCst);
    RECORDS.store(null_mut(), SeqCst);
    let parked = Parked(());
    let give_up = clocks::real(libc::CLOCK_MONOTONIC) + PATIENCE_NANOSECONDS;
    let mut is_first = true;
    loop {
        let before = ARRIVED.load(SeqCst);
        let running =
            signal_running_threads(is_first).map_err(|_| "its threads cannot be listed")?;
        // One that parked during the count may have started another first.
        if running == 0 && before as usize == records().count() {
            return Ok(parked);
        }
        is_first = false;
        let recount = clocks::real(libc::CLOCK_MONOTONIC) + RECOUNT.tv_nsec;
        while clocks::real(libc::CLOCK_MONOTONIC) < recount {
            match ARRIVED.load(SeqCst) {
                arrived if arrived >= before + running => break,
                arrived => raw::sleep_on(&ARRIVED, arrived, Some(&RECOUNT)),
            }
        }
        if clocks::real(libc::CLOCK_MONOTONIC) > give_up {
            return Err("one of its threads does not stop; it may be in a long file operation");
        }
    }
}

/// Signals each other thread that is not parked, and counts them.
fn signal_running_threads(is_first: bool) -> rustix::io::Result<u32> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut tasks =
        RawDir::new(rustix::fs::open(c"/proc/self/task", flags, Mode::empty())?, &mut buffer);
    let (me, mut running) = (thread::real_id(), 0);
    while let Some(entry) = tasks.next() {
        let Some(id) = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok()) else {
            continue;
        };
        if id != me && records().all(|record| record.real_id.load(SeqCst) != id) {
            if is_first {
                signals::send_to_thread(id, SNAPSHOT_SIGNAL);
            } else {
                signals::send_past_mask(id);
            }
            running += 1;
        }
    }
    Ok(running)
}

impl Parked {
    /// Runs `image`, during which the process is copied. Returns true in the restored process,
    /// with every thread back and still parked.
    pub fn suspend(&self, image: impl FnMut()) -> Result<bool, &'static str> {
        let state = ThreadState::save();
        let process = ProcessState::save()?;
        let record = Record::new();
        let restored = record.suspend(image);
        if restored {
            state.restore();
            raw::wait_until(&REVIVED, |revived| revived as usize + 1 == records().count());
            // SAFETY: the main thread is back on its own stack, so nothing uses this memory.
            let _ = unsafe {
                rustix::mm::munmap(RESTORER[0].load(Relaxed) as _, RESTORER[1].load(Relaxed))
            };
            let alias = |record: &Record| Alias {
                believed: record.believed_id,
                real: record.real_id.load(SeqCst),
            };
            identity::restore(process.believed_id, records().map(alias));
            process.restore();
            state.adjust_deadline();
        }
        RECORDS.store(record.next.load(SeqCst), SeqCst);
        Ok(restored)
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        let mut count = 0;
        let mut next = RECORDS.swap(CLOSED, SeqCst);
        // SAFETY: as in `records`.
        while let Some(record) = unsafe { next.as_ref() } {
            count += 1;
            next = record.next.load(SeqCst);
        }
        RELEASED.store(count, SeqCst);
        raw::advance(&ROUND);
    }
}

/// Where the restorer leaves a process: one thread, no thread pointer, and the image in place.
pub unsafe extern "C" fn revive(restorer: usize, length: usize) -> ! {
    RESTORER[0].store(restorer, Relaxed);
    RESTORER[1].store(length, Relaxed);
    let mut main = None;
    // The round cannot end before the main thread is back, so the list outlasts this loop.
    for record in records() {
        let stack = record.stack.load(SeqCst);
        if record.is_main {
            main = Some(record);
        // SAFETY: the thread's stack and control block are as they were when it parked.
        } else if unsafe { x86_64::resume_in_new_thread(stack, record.thread_pointer) } < 0 {
            crate::link::die();
        }
    }
    let Some(main) = main else { crate::link::die() };
    // SAFETY: as above.
    unsafe { x86_64::resume_as(main.stack.load(SeqCst), main.thread_pointer) }
}
