//! Waits that a signal cuts short whatever `SA_RESTART` says. After a snapshot they go on, for
//! the time that is left.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLOCK_MONOTONIC, EINTR, clockid_t, nfds_t, siginfo_t, sigset_t, timespec, timeval};

use super::masks::Stripped;
use super::{errno, next, set_errno};
use crate::clocks::{self, Deadline, SECOND};
use crate::thread;

type Opaque = *mut c_void;

/// Calls `wait`, which returns -1 and sets `errno`, again for as long as snapshots interrupt it.
fn persist(mut wait: impl FnMut() -> c_int) -> c_int {
    let (interruptions, errno_before) = (&thread::local().interruptions, errno());
    loop {
        let before = interruptions.load(Relaxed);
        let result = wait();
        if result != -1 || errno() != EINTR || interruptions.load(Relaxed) == before {
            return result;
        }
        set_errno(errno_before);
    }
}

/// As [`persist`], passing the time that is left of `timeout`, which may be null.
///
/// # Safety
/// `timeout` is null or valid.
unsafe fn persist_for(
    timeout: *const timespec,
    mut wait: impl FnMut(*const timespec) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let Some(total @ 1..) = unsafe { timeout.as_ref() }.map(clocks::nanoseconds) else {
        return persist(|| wait(timeout));
    };
    let (start, mut is_first) = (clocks::now(CLOCK_MONOTONIC), true);
    persist(|| {
        if std::mem::take(&mut is_first) {
            return wait(timeout);
        }
        wait(&clocks::timespec_of((total - (clocks::now(CLOCK_MONOTONIC) - start)).max(0)))
    })
}

/// As [`persist_for`], with a negative timeout for none.
fn persist_milliseconds(timeout: c_int, mut wait: impl FnMut(c_int) -> c_int) -> c_int {
    const MILLISECOND: i64 = SECOND / 1000;
    if timeout <= 0 {
        return persist(|| wait(timeout));
    }
    // SAFETY: a valid timeout, and so the time left is valid too.
    unsafe {
        persist_for(&clocks::timespec_of(i64::from(timeout) * MILLISECOND), |left| {
            let rounded_up = (clocks::nanoseconds(&*left) + MILLISECOND - 1) / MILLISECOND;
            wait(c_int::try_from(rounded_up).unwrap_or(timeout))
        })
    }
}

/// Calls `wait` with `wanted` in the kernel's terms, at an address where a restore updates it.
///
/// # Safety
/// `wanted` is valid.
unsafe fn until(
    clock: clockid_t,
    wanted: *const timespec,
    wait: impl FnOnce(*const timespec) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let mut deadline = Deadline::new(clock, unsafe { *wanted });
    deadline.home = (&raw const deadline).addr();
    let deadline = &raw mut deadline;
    let outer = thread::local().deadline.swap(deadline, Relaxed);
    // SAFETY: it is the local above, which a restore may have overtaken before it was published.
    let result = wait(unsafe {
        (*deadline).update();
        &raw const (*deadline).real
    });
    thread::local().deadline.store(outer, Relaxed);
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_nanosleep(
    clock: clockid_t,
    flags: c_int,
    time: *const timespec,
    left: *mut timespec,
) -> c_int {
    let errno_before = errno();
    // SAFETY: the caller's arguments, with the time translated or reduced.
    let result = unsafe {
        let sleep =
            next!(clock_nanosleep: fn(clockid_t, c_int, *const timespec, *mut timespec) -> c_int);
        let wait = |time| match sleep(clock, flags, time, left) {
            0 => 0,
            error => {
                set_errno(error);
                -1
            }
        };
        if flags & libc::TIMER_ABSTIME == 0 || time.is_null() {
            persist_for(time, wait)
        } else {
            until(clock, time, |time| persist(|| wait(time)))
        }
    };
    let error = if result == 0 { 0 } else { errno() };
    set_errno(errno_before);
    error
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nanosleep(time: *const timespec, left: *mut timespec) -> c_int {
    // SAFETY: the caller's arguments, with the time reduced.
    unsafe {
        let sleep = next!(nanosleep: fn(*const timespec, *mut timespec) -> c_int);
        persist_for(time, |time| sleep(time, left))
    }
}

#[unsafe(no_mangle)]
extern "C" fn usleep(microseconds: c_uint) -> c_int {
    // SAFETY: a valid time.
    unsafe { nanosleep(&clocks::timespec_of(i64::from(microseconds) * 1000), null_mut()) }
}

#[unsafe(no_mangle)]
extern "C" fn sleep(seconds: c_uint) -> c_uint {
    if crate::mpi::is_needless_sleep(seconds) {
        return 0;
    }
    let mut left = clocks::timespec_of(0);
    // SAFETY: two valid times.
    match unsafe { nanosleep(&clocks::timespec_of(i64::from(seconds) * SECOND), &mut left) } {
        0 => 0,
        _ => c_uint::try_from(left.tv_sec).unwrap_or(seconds),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn select(
    count: c_int,
    reads: Opaque,
    writes: Opaque,
    errors: Opaque,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: the caller's arguments. Linux itself leaves the time left in the timeout.
    unsafe {
        let wait = next!(select: fn(c_int, Opaque, Opaque, Opaque, *mut timeval) -> c_int);
        persist(|| wait(count, reads, writes, errors, timeout))
    }
}

/// Defines a wait: its signature, how to persist, and the arguments to pass on.
macro_rules! wait {
    ($name:ident($($parameter:ident: $type:ty),*), |$real:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            // SAFETY: the caller's arguments, with copies of its times and signal sets.
            unsafe {
                let $real = next!($name: fn($($type),*) -> c_int);
                $body
            }
        }
    };
}

wait!(pause(), |real| persist(|| real()));
wait!(sigsuspend(mask: *const sigset_t), |real| persist(|| real(Stripped::new(mask).as_ptr())));
wait!(sigwaitinfo(set: *const sigset_t, info: *mut siginfo_t), |real| {
    persist(|| real(Stripped::new(set).as_ptr(), info))
});
wait!(sigtimedwait(set: *const sigset_t, info: *mut siginfo_t, time: *const timespec), |real| {
    persist_for(time, |time| real(Stripped::new(set).as_ptr(), info, time))
});
wait!(poll(entries: Opaque, count: nfds_t, time: c_int), |real| {
    persist_milliseconds(time, |time| real(entries, count, time))
});
wait!(__poll_chk(entries: Opaque, count: nfds_t, time: c_int, room: usize), |real| {
    persist_milliseconds(time, |time| real(entries, count, time, room))
});
wait!(ppoll(entries: Opaque, count: nfds_t, time: *const timespec, mask: *const sigset_t), |real| {
    persist_for(time, |time| real(entries, count, time, Stripped::new(mask).as_ptr()))
});
wait!(
    pselect(count: c_int, r: Opaque, w: Opaque, e: Opaque, time: *const timespec, mask: *const sigset_t),
    |real| persist_for(time, |time| real(count, r, w, e, time, Stripped::new(mask).as_ptr()))
);
wait!(epoll_wait(set: c_int, events: Opaque, room: c_int, time: c_int), |real| {
    persist_milliseconds(time, |time| real(set, events, room, time))
});
wait!(
    epoll_pwait(set: c_int, events: Opaque, room: c_int, time: c_int, mask: *const sigset_t),
    |real| {
        persist_milliseconds(time, |time| real(set, events, room, time, Stripped::new(mask).as_ptr()))
    }
);
wait!(
    __ppoll_chk(entries: Opaque, count: nfds_t, time: *const timespec, mask: *const sigset_t, room: usize),
    |real| persist_for(time, |time| real(entries, count, time, Stripped::new(mask).as_ptr(), room))
);
wait!(thrd_sleep(time: *const timespec, left: *mut timespec), |real| {
    persist_for(time, |time| {
        // It reports an interruption as -1, but leaves `errno` alone.
        let result = real(time, left);
        set_errno(if result == -1 { EINTR } else { errno() });
        result
    })
});
wait!(sem_timedwait(semaphore: Opaque, time: *const timespec), |real| {
    persist(|| real(semaphore, time))
});
wait!(sem_clockwait(semaphore: Opaque, clock: clockid_t, time: *const timespec), |real| {
    until(clock, time, |time| persist(|| real(semaphore, clock, time)))
});
wait!(pthread_cond_timedwait(condition: Opaque, mutex: Opaque, time: *const timespec), |real| {
    until(clocks::guess(&*time), time, |time| real(condition, mutex, time))
});
wait!(
    pthread_cond_clockwait(condition: Opaque, mutex: Opaque, clock: clockid_t, time: *const timespec),
    |real| until(clock, time, |time| real(condition, mutex, clock, time))
);
