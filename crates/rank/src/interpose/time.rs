//! Calls that read a clock or set a timer by one. See [`crate::clocks`].

use std::ffi::{c_int, c_void};

use libc::{clock_t, clockid_t, itimerspec, rusage, timespec, timeval, tms};

use super::next;
use crate::clocks::{self, Deadline, SECOND};
use crate::snapshot;

/// The kernel's unit for `times`, on every architecture.
const TICK_NANOSECONDS: i64 = SECOND / 100;

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    loop {
        let generation = snapshot::generation();
        // SAFETY: the caller's arguments; the time is valid if the call succeeded.
        let result = unsafe {
            let result = next!(clock_gettime: fn(clockid_t, *mut timespec) -> c_int)(clock, time);
            if let (0, offset @ (..=-1 | 1..)) = (result, clocks::offset(clock)) {
                *time = clocks::timespec_of(clocks::nanoseconds(&*time) + offset);
            }
            result
        };
        // The reading and its offset must come from the same process.
        if generation == snapshot::generation() {
            return result;
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn clock() -> clock_t {
    let _delay = snapshot::delay();
    clocks::now(libc::CLOCK_PROCESS_CPUTIME_ID) / 1000
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrusage(who: c_int, usage: *mut rusage) -> c_int {
    let _delay = snapshot::delay();
    let add = |time: &mut timeval, earlier| {
        let sum = clocks::timespec_of(clocks::timeval_nanoseconds(time) + earlier);
        *time = timeval { tv_sec: sum.tv_sec, tv_usec: sum.tv_nsec / 1000 };
    };
    // SAFETY: the caller's arguments; the usage is valid if the call succeeded.
    unsafe {
        let result = next!(getrusage: fn(c_int, *mut rusage) -> c_int)(who, usage);
        if result == 0 && who == libc::RUSAGE_SELF {
            let [user, system] = clocks::earlier_processor_time();
            add(&mut (*usage).ru_utime, user);
            add(&mut (*usage).ru_stime, system);
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn times(used: *mut tms) -> clock_t {
    let _delay = snapshot::delay();
    // SAFETY: the caller's pointer is null or valid.
    unsafe {
        let ticks = next!(times: fn(*mut tms) -> clock_t)(used);
        if let Some(used) = used.as_mut() {
            let [user, system] = clocks::earlier_processor_time();
            used.tms_utime += user / TICK_NANOSECONDS;
            used.tms_stime += system / TICK_NANOSECONDS;
        }
        ticks + clocks::offset(libc::CLOCK_MONOTONIC) / TICK_NANOSECONDS
    }
}

/// `setting` with its first expiry in the kernel's terms.
///
/// # Safety
/// `setting` is valid.
unsafe fn on_real_clock(clock: clockid_t, setting: *const itimerspec) -> itimerspec {
    // SAFETY: the caller's promise.
    let setting = unsafe { *setting };
    itimerspec { it_value: Deadline::new(clock, setting.it_value).real, ..setting }
}

/// Whether a time to set a timer by needs translating.
fn is_shifted(flags: c_int, setting: *const itimerspec) -> bool {
    flags & libc::TIMER_ABSTIME != 0
        && !setting.is_null()
        && clocks::offset(libc::CLOCK_MONOTONIC) != 0
}

macro_rules! timer_setter {
    ($name:ident, $timer:ty) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            timer: $timer,
            flags: c_int,
            new: *const itimerspec,
            old: *mut itimerspec,
        ) -> c_int {
            let _delay = snapshot::delay();
            // SAFETY: the caller's arguments, with a copy of the setting.
            unsafe {
                let set = next!($name: fn($timer, c_int, *const itimerspec, *mut itimerspec) -> c_int);
                if !is_shifted(flags, new) {
                    return set(timer, flags, new, old);
                }
                set(timer, flags, &on_real_clock(clocks::guess(&(*new).it_value), new), old)
            }
        }
    };
}

timer_setter!(timerfd_settime, c_int);
timer_setter!(timer_settime, *mut c_void);
