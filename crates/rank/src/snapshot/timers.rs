//! Interval timers and POSIX timers. Each goes on with the time that it had left.

use std::ffi::c_int;

use crate::raw::{self, Table};
use crate::x86_64::syscall;
use crate::{identity, thread};

/// `itimerval` and `itimerspec` are both four words.
type Setting = [i64; 4];

#[derive(Clone, Copy, Default)]
struct PosixTimer {
    id: c_int,
    clock: c_int,
    signal: c_int,
    value: usize,
    notify: c_int,
    /// As the program knows it.
    thread: i32,
    setting: Setting,
}

/// The kernel's `struct sigevent`.
#[repr(C)]
struct Notification {
    value: usize,
    signal: c_int,
    notify: c_int,
    thread: [c_int; 12],
}

static POSIX_TIMERS: Table<PosixTimer> = Table::new();

pub struct Timers {
    interval: [Setting; 3],
}

impl Timers {
    pub fn save() -> Option<Self> {
        let mut interval = [Setting::default(); 3];
        for (which, setting) in interval.iter_mut().enumerate() {
            // SAFETY: writes one setting.
            unsafe { syscall(libc::SYS_getitimer, [which, setting.as_mut_ptr().addr()]) };
        }
        POSIX_TIMERS.clear();
        let (mut timer, mut is_complete) = (PosixTimer::default(), true);
        raw::for_each_line(c"/proc/self/timers", |line| {
            is_complete &= read_line(line, &mut timer).is_some();
        })
        .ok()?;
        is_complete.then_some(Self { interval })
    }

    pub fn restore(&self) {
        for (which, setting) in self.interval.iter().enumerate() {
            // SAFETY: reads one setting.
            unsafe { syscall(libc::SYS_setitimer, [which, setting.as_ptr().addr(), 0]) };
        }
        // The kernel numbers a process's timers in order, so making and deleting timers reaches
        // any id.
        let mut next = 0;
        let following = |next| POSIX_TIMERS.iter().filter(move |timer| timer.id >= next);
        while let Some(timer) = following(next).min_by_key(|timer| timer.id) {
            recreate(&timer);
            next = timer.id + 1;
        }
    }
}

/// Takes one line of `/proc/self/timers`, where each timer ends with its clock.
fn read_line(line: &str, timer: &mut PosixTimer) -> Option<()> {
    match line.split_once(": ")? {
        ("ID", id) => timer.id = id.parse().ok()?,
        ("signal", text) => {
            let (signal, value) = text.split_once('/')?;
            (timer.signal, timer.value) =
                (signal.parse().ok()?, usize::from_str_radix(value, 16).ok()?);
        }
        ("notify", text) => {
            let (how, target) = text.split_once('/')?;
            timer.notify = if how == "none" { libc::SIGEV_NONE } else { libc::SIGEV_SIGNAL };
            if let Some(id) = target.strip_prefix("tid.") {
                timer.notify = libc::SIGEV_THREAD_ID;
                timer.thread = identity::believed(id.parse().ok()?);
            }
        }
        ("ClockID", clock) => {
            timer.clock = clock.parse().ok()?;
            let setting = timer.setting.as_mut_ptr().addr();
            // SAFETY: writes one setting.
            unsafe { syscall(libc::SYS_timer_gettime, [timer.id as usize, setting]) };
            POSIX_TIMERS.push(*timer).then_some(())?;
        }
        _ => {}
    }
    Some(())
}

fn recreate(timer: &PosixTimer) {
    let target = if timer.thread == 0 { thread::real_id() } else { identity::real(timer.thread) };
    let event = Notification {
        value: timer.value,
        signal: timer.signal,
        notify: timer.notify,
        thread: [target; 12],
    };
    let mut id: c_int = -1;
    while id < timer.id {
        let create = [timer.clock as usize, (&raw const event).addr(), (&raw mut id).addr()];
        // SAFETY: reads the notification and the setting, and writes the id.
        unsafe {
            if syscall(libc::SYS_timer_create, create) < 0 {
                return;
            } else if id == timer.id {
                syscall(
                    libc::SYS_timer_settime,
                    [id as usize, 0, timer.setting.as_ptr().addr(), 0],
                );
            } else {
                syscall(libc::SYS_timer_delete, [id as usize]);
            }
        }
    }
}
