//! Calls that take or give a process or thread id. See [`crate::identity`].

use std::ffi::{c_int, c_long, c_void};
use std::io;

use libc::{clockid_t, pid_t, pthread_t, sigval};

use super::{next, with_errno};
use crate::identity::{self, real, real_in_job, stale_thread};
use crate::x86_64::syscall;
use crate::{patch, snapshot, thread};

/// The signal by which glibc cancels a thread that is blocked.
const CANCEL_SIGNAL: usize = 32;

/// These are replaced in place because glibc calls them itself with the ids that it has cached,
/// from `pthread_getattr_np` and `pthread_setschedparam` for example.
///
/// # Safety
/// The process has one thread.
pub unsafe fn install() -> io::Result<()> {
    let replacements: [(_, *const ()); 8] = [
        (c"sched_getparam", with_real_id::<{ libc::SYS_sched_getparam }> as _),
        (c"sched_setparam", with_real_id::<{ libc::SYS_sched_setparam }> as _),
        (c"sched_getscheduler", with_real_id::<{ libc::SYS_sched_getscheduler }> as _),
        (c"sched_setscheduler", with_real_id::<{ libc::SYS_sched_setscheduler }> as _),
        (c"sched_setaffinity", with_real_id::<{ libc::SYS_sched_setaffinity }> as _),
        (c"sched_getaffinity", get_affinity as _),
        (c"kill", kill_process as _),
        (c"tgkill", kill_thread as _),
    ];
    // SAFETY: each takes the function's arguments, with the caller's promise.
    replacements.into_iter().try_for_each(|(name, to)| unsafe { patch::redirect(name, to) })?;
    if identity::measure_thread_layout() {
        // SAFETY: as above.
        unsafe {
            patch::redirect(c"pthread_getaffinity_np", get_thread_affinity as _)?;
            patch::redirect(c"pthread_setaffinity_np", set_thread_affinity as _)?;
        }
    }
    Ok(())
}

unsafe extern "C" fn with_real_id<const CALL: c_long>(id: pid_t, a: usize, b: usize) -> c_int {
    // A restore between the two steps would make the real id stale.
    let _mask = snapshot::block_all();
    // SAFETY: the caller's arguments, for the same call.
    with_errno(unsafe { syscall(CALL, [real(id) as usize, a, b]) })
}

extern "C" fn kill_process(pid: pid_t, signal: c_int) -> c_int {
    let _mask = snapshot::block_all();
    // SAFETY: touches no memory.
    with_errno(unsafe { syscall(libc::SYS_kill, [real_in_job(pid) as usize, signal as usize]) })
}

unsafe extern "C" fn kill_thread(process: pid_t, id: pid_t, signal: c_int) -> c_int {
    // SAFETY: touches no memory.
    unsafe { with_real_id::<{ libc::SYS_tgkill }>(process, real(id) as usize, signal as usize) }
}

unsafe extern "C" fn get_affinity(id: pid_t, bytes: usize, set: *mut u8) -> c_int {
    // SAFETY: the set is `bytes` long, and the kernel says how much of it was filled.
    unsafe {
        let filled = with_real_id::<{ libc::SYS_sched_getaffinity }>(id, bytes, set.addr());
        let Ok(filled) = usize::try_from(filled) else { return -1 };
        set.add(filled).write_bytes(0, bytes - filled);
    }
    0
}

fn as_error_number(result: c_int) -> c_int {
    if result < 0 { super::errno() } else { 0 }
}

unsafe extern "C" fn get_thread_affinity(thread: usize, bytes: usize, set: *mut u8) -> c_int {
    // SAFETY: the caller's arguments.
    as_error_number(unsafe { get_affinity(identity::cached_id(thread), bytes, set) })
}

unsafe extern "C" fn set_thread_affinity(thread: usize, bytes: usize, set: usize) -> c_int {
    // SAFETY: the caller's arguments.
    as_error_number(unsafe {
        with_real_id::<{ libc::SYS_sched_setaffinity }>(identity::cached_id(thread), bytes, set)
    })
}

#[unsafe(no_mangle)]
extern "C" fn getpid() -> pid_t {
    identity::process_id()
}

#[unsafe(no_mangle)]
extern "C" fn gettid() -> pid_t {
    identity::thread_id()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigqueue(pid: pid_t, signal: c_int, value: sigval) -> c_int {
    let _mask = snapshot::block_all();
    // SAFETY: the caller's arguments.
    unsafe { next!(sigqueue: fn(pid_t, c_int, sigval) -> c_int)(real_in_job(pid), signal, value) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_kill(target: usize, signal: c_int) -> c_int {
    // SAFETY: the caller's arguments.
    unsafe {
        match stale_thread(target) {
            Some(id) => {
                let process = thread::real_process_id() as usize;
                as_error_number(with_errno(syscall(
                    libc::SYS_tgkill,
                    [process, id as usize, signal as usize],
                )))
            }
            None => next!(pthread_kill: fn(usize, c_int) -> c_int)(target, signal),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cancel(target: usize) -> c_int {
    // SAFETY: the caller's argument. glibc marks the thread, but its signal goes nowhere. The
    // handler acts only on a thread that can be cancelled at once, so a spare signal is harmless.
    unsafe {
        let stale = stale_thread(target);
        let result = next!(pthread_cancel: fn(usize) -> c_int)(target);
        let Some(id) = stale.filter(|_| result == libc::ESRCH) else { return result };
        syscall(libc::SYS_tgkill, [thread::real_process_id() as usize, id as usize, CANCEL_SIGNAL]);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_getcpuclockid(target: usize, clock: *mut clockid_t) -> c_int {
    /// How the kernel spells "the scheduler's clock of one thread" in a clock's low bits.
    const THREAD_CLOCK: clockid_t = 6;
    // SAFETY: the caller's arguments.
    unsafe {
        let result =
            next!(pthread_getcpuclockid: fn(usize, *mut clockid_t) -> c_int)(target, clock);
        if let (0, Some(id)) = (result, stale_thread(target)) {
            *clock = (!id << 3) | THREAD_CLOCK;
        }
        result
    }
}

/// The kernel would look for the owner of a priority-inheriting mutex by its stale id. Only
/// real-time threads could tell such a mutex from a plain one.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_mutexattr_setprotocol(attributes: *mut c_void, kind: c_int) -> c_int {
    let kind = if kind == libc::PTHREAD_PRIO_INHERIT { libc::PTHREAD_PRIO_NONE } else { kind };
    // SAFETY: the caller's arguments.
    unsafe {
        next!(pthread_mutexattr_setprotocol: fn(*mut c_void, c_int) -> c_int)(attributes, kind)
    }
}

type Routine = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const c_void,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    unsafe extern "C" fn start(boxed: *mut c_void) -> *mut c_void {
        identity::avoid_clash();
        // SAFETY: the box below, which only this thread was given.
        unsafe {
            let (routine, argument) = *Box::from_raw(boxed.cast::<(Routine, *mut c_void)>());
            routine(argument)
        }
    }
    // SAFETY: the caller's arguments; the box is freed by the new thread, or here without one.
    unsafe {
        let create =
            next!(pthread_create: fn(*mut pthread_t, *const c_void, Routine, *mut c_void) -> c_int);
        if !snapshot::was_restored() {
            return create(thread, attributes, routine, argument);
        }
        let boxed = Box::into_raw(Box::new((routine, argument)));
        let result = create(thread, attributes, start, boxed.cast());
        if result != 0 {
            drop(Box::from_raw(boxed));
        }
        result
    }
}
