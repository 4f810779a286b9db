//! Keeps clocks from running backwards or leaping ahead across a restore.
//!
//! Processor time starts afresh in a new process, and the monotonic clocks after a reboot or on
//! another node. The program sees each of them plus an offset.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{clockid_t, timespec};

use crate::thread;
use crate::x86_64::syscall;

pub const SECOND: i64 = 1_000_000_000;

const MONOTONIC_CLOCKS: [clockid_t; 4] = [
    libc::CLOCK_MONOTONIC,
    libc::CLOCK_MONOTONIC_RAW,
    libc::CLOCK_MONOTONIC_COARSE,
    libc::CLOCK_BOOTTIME,
];

/// One for each, since they drift apart by minutes on a node that has long been up.
static MONOTONIC_OFFSETS: [AtomicI64; 4] = [const { AtomicI64::new(0) }; 4];
static EARLIER_USER: AtomicI64 = AtomicI64::new(0);
static EARLIER_SYSTEM: AtomicI64 = AtomicI64::new(0);

pub fn nanoseconds(time: &timespec) -> i64 {
    time.tv_sec.saturating_mul(SECOND).saturating_add(time.tv_nsec)
}

pub fn timespec_of(nanoseconds: i64) -> timespec {
    timespec { tv_sec: nanoseconds / SECOND, tv_nsec: nanoseconds % SECOND }
}

pub fn timeval_nanoseconds(time: &libc::timeval) -> i64 {
    nanoseconds(&timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec * 1000 })
}

/// What to add to the kernel's reading of `clock`.
pub fn offset(clock: clockid_t) -> i64 {
    match clock {
        libc::CLOCK_PROCESS_CPUTIME_ID => earlier_processor_time().iter().sum(),
        libc::CLOCK_THREAD_CPUTIME_ID => thread::local().earlier_nanoseconds.load(Relaxed),
        _ => {
            let index = MONOTONIC_CLOCKS.iter().position(|&one| one == clock);
            index.map_or(0, |index| MONOTONIC_OFFSETS[index].load(Relaxed))
        }
    }
}

/// User and system time of the processes that this one continues.
pub fn earlier_processor_time() -> [i64; 2] {
    [EARLIER_USER.load(Relaxed), EARLIER_SYSTEM.load(Relaxed)]
}

/// A forked child's processor time is all its own.
pub extern "C" fn forget_processor_time() {
    EARLIER_USER.store(0, Relaxed);
    EARLIER_SYSTEM.store(0, Relaxed);
    thread::local().earlier_nanoseconds.store(0, Relaxed);
}

/// The kernel's reading.
pub fn real(clock: clockid_t) -> i64 {
    let mut time = timespec_of(0);
    // SAFETY: writes one `timespec`.
    unsafe { syscall(libc::SYS_clock_gettime, [clock as usize, (&raw mut time).addr()]) };
    nanoseconds(&time)
}

/// The program's reading.
pub fn now(clock: clockid_t) -> i64 {
    real(clock) + offset(clock)
}

/// The clock that a deadline was read from, for calls that do not say. Only the calendar's has
/// counted for thirty years.
pub fn guess(deadline: &timespec) -> clockid_t {
    if deadline.tv_sec < 1_000_000_000 { libc::CLOCK_MONOTONIC } else { libc::CLOCK_REALTIME }
}

/// The program's clocks at a snapshot.
#[derive(Clone, Copy)]
pub struct Readings {
    monotonic: [i64; 4],
    calendar: i64,
    processor: i64,
    system: i64,
}

impl Readings {
    pub fn save() -> Self {
        // SAFETY: plain numbers, which the call then fills.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: writes one `rusage`.
        unsafe { syscall(libc::SYS_getrusage, [0, (&raw mut usage).addr()]) };
        Self {
            monotonic: MONOTONIC_CLOCKS.map(now),
            calendar: real(libc::CLOCK_REALTIME),
            processor: now(libc::CLOCK_PROCESS_CPUTIME_ID),
            system: timeval_nanoseconds(&usage.ru_stime) + EARLIER_SYSTEM.load(Relaxed),
        }
    }

    pub fn restore(&self) {
        // They move on by the time that has passed, however long this node has been up.
        let passed = (real(libc::CLOCK_REALTIME) - self.calendar).max(0);
        for (index, offset) in MONOTONIC_OFFSETS.iter().enumerate() {
            let behind = self.monotonic[index] - real(MONOTONIC_CLOCKS[index]);
            let is_same_boot = behind <= 0 && (behind + passed).abs() < SECOND;
            offset.store(if is_same_boot { 0 } else { behind + passed }, Relaxed);
        }
        EARLIER_SYSTEM.store(self.system, Relaxed);
        EARLIER_USER.store(self.processor - self.system, Relaxed);
    }
}

/// A time to wait for, in the program's terms and in the kernel's.
pub struct Deadline {
    clock: clockid_t,
    wanted: timespec,
    pub real: timespec,
    /// Its own address, while it is published.
    pub home: usize,
}

impl Deadline {
    pub fn new(clock: clockid_t, wanted: timespec) -> Self {
        let mut deadline = Self { clock, wanted, real: wanted, home: 0 };
        deadline.update();
        deadline
    }

    /// Follows a change of the clock's offset.
    pub fn update(&mut self) {
        let offset = offset(self.clock);
        // Leaves a malformed time for the call to reject, and zero to disarm a timer.
        let is_time = (0..SECOND).contains(&self.wanted.tv_nsec) && nanoseconds(&self.wanted) > 0;
        self.real = if offset != 0 && is_time {
            timespec_of(nanoseconds(&self.wanted).saturating_sub(offset).max(1))
        } else {
            self.wanted
        };
    }
}
