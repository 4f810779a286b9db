//! POSIX timers that name a thread or start one.
//!
//! For `SIGEV_THREAD`, glibc starts a helper and hands the kernel its cached id with every new
//! timer, which fails after a restore. So the helper here is our own.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::ptr::{self, null_mut};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, MutexGuard, PoisonError};

use belay_control::rank::SNAPSHOT_SIGNAL;
use libc::{clockid_t, pthread_attr_t, sigevent, sigval, timer_t};

use super::{next, set_errno};
use crate::{identity, link, snapshot};

/// Like the snapshot signal, it lies above what the program is told is `SIGRTMAX`.
const EXPIRY_SIGNAL: c_int = SNAPSHOT_SIGNAL + 1;

/// A `struct sigevent` as `SIGEV_THREAD` reads it.
#[repr(C)]
struct ThreadEvent {
    value: usize,
    signal: c_int,
    notify: c_int,
    function: unsafe extern "C" fn(usize),
    attributes: *const pthread_attr_t,
}

#[derive(Clone, Copy)]
struct Callback {
    timer: usize,
    function: unsafe extern "C" fn(usize),
    value: usize,
    stack_bytes: Option<usize>,
}

struct Helper {
    /// A forked child has neither the helper nor the timers.
    process: i32,
    thread: i32,
    /// By a number that is never used again, since a deleted timer's signal may still be queued.
    callbacks: BTreeMap<usize, Callback>,
    next_number: usize,
}

fn helper() -> MutexGuard<'static, Option<Helper>> {
    static HELPER: Mutex<Option<Helper>> = Mutex::new(None);
    let mut helper = HELPER.lock().unwrap_or_else(PoisonError::into_inner);
    helper.take_if(|helper| helper.process != identity::process_id());
    helper
}

/// Starts a detached thread that owns `argument`; false if it cannot be started.
fn detach<T: Send>(
    routine: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: T,
    stack_bytes: Option<usize>,
) -> bool {
    let (mut thread, mut attributes) = (0, MaybeUninit::uninit());
    let (attributes, argument) = (attributes.as_mut_ptr(), Box::into_raw(Box::new(argument)));
    // SAFETY: the attributes are initialised first; the box is freed here only if no thread has it.
    unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        stack_bytes.map(|bytes| libc::pthread_attr_setstacksize(attributes, bytes));
        let started = libc::pthread_create(&mut thread, attributes, routine, argument.cast()) == 0;
        libc::pthread_attr_destroy(attributes);
        if !started {
            drop(Box::from_raw(argument));
        }
        started
    }
}

extern "C" fn run_callback(boxed: *mut c_void) -> *mut c_void {
    // SAFETY: the box from `detach`, and the program's own function with its own value.
    unsafe {
        let callback = *Box::from_raw(boxed.cast::<Callback>());
        (callback.function)(callback.value);
    }
    null_mut()
}

extern "C" fn serve(boxed: *mut c_void) -> *mut c_void {
    // SAFETY: the box from `detach`; the set and the information are plain data that the calls fill.
    unsafe {
        let (mut set, mut info) = (zeroed(), zeroed());
        libc::sigfillset(&mut set);
        libc::pthread_sigmask(libc::SIG_SETMASK, &set, null_mut());
        let _ = Box::from_raw(boxed.cast::<SyncSender<i32>>()).send(identity::thread_id());
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, EXPIRY_SIGNAL);
        loop {
            if libc::sigwaitinfo(&set, &mut info) < 0 || info.si_code != libc::SI_TIMER {
                continue;
            }
            let number = info.si_value().sival_ptr.addr();
            let callback = helper().as_ref().and_then(|it| it.callbacks.get(&number).copied());
            callback.map(|callback| detach(run_callback, callback, callback.stack_bytes));
        }
    }
}

fn start_helper() -> Option<Helper> {
    let (sender, receiver) = mpsc::sync_channel::<i32>(1);
    let thread = detach(serve, sender, None).then(|| receiver.recv().ok())??;
    let process = identity::process_id();
    Some(Helper { process, thread, callbacks: BTreeMap::new(), next_number: 0 })
}

/// # Safety
/// As for `timer_create`.
unsafe fn create_for_thread(clock: clockid_t, mut event: sigevent, timer: *mut timer_t) -> c_int {
    // A restore between the two steps would make the real id stale.
    let _delay = snapshot::delay();
    event.sigev_notify_thread_id = identity::real(event.sigev_notify_thread_id);
    // SAFETY: the caller's promise.
    unsafe { real_create(clock, &event, timer) }
}

/// # Safety
/// As for `timer_create`.
unsafe fn create_with_callback(
    clock: clockid_t,
    asked: &ThreadEvent,
    timer: *mut timer_t,
) -> c_int {
    let mut helper = helper();
    *helper = helper.take().or_else(start_helper);
    let Some(helper) = helper.as_mut() else {
        set_errno(libc::EAGAIN);
        return -1;
    };
    helper.next_number += 1;
    // SAFETY: zeros make a valid event; the attributes and the timer are the caller's.
    unsafe {
        let mut event: sigevent = zeroed();
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = helper.thread;
        event.sigev_signo = EXPIRY_SIGNAL;
        event.sigev_value = sigval { sival_ptr: ptr::without_provenance_mut(helper.next_number) };
        if create_for_thread(clock, event, timer) != 0 {
            return -1;
        }
        let stack_bytes = asked.attributes.as_ref().map(|attributes| {
            let mut bytes = 0;
            libc::pthread_attr_getstacksize(attributes, &mut bytes);
            bytes
        });
        let (timer, function, value) = ((*timer).addr(), asked.function, asked.value);
        helper
            .callbacks
            .insert(helper.next_number, Callback { timer, function, value, stack_bytes });
    }
    0
}

/// # Safety
/// As for `timer_create`.
unsafe fn real_create(clock: clockid_t, event: *const sigevent, timer: *mut timer_t) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        next!(timer_create: fn(clockid_t, *const sigevent, *mut timer_t) -> c_int)(
            clock, event, timer,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn timer_create(
    clock: clockid_t,
    event: *const sigevent,
    timer: *mut timer_t,
) -> c_int {
    // SAFETY: the caller's arguments; `notify` says which form the event has.
    unsafe {
        match link::rank().and(event.as_ref()).map(|event| event.sigev_notify) {
            Some(libc::SIGEV_THREAD) => create_with_callback(clock, &*event.cast(), timer),
            Some(libc::SIGEV_THREAD_ID) => create_for_thread(clock, *event, timer),
            _ => real_create(clock, event, timer),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn timer_delete(timer: timer_t) -> c_int {
    if let Some(helper) = helper().as_mut() {
        helper.callbacks.retain(|_, callback| callback.timer != timer.addr());
    }
    // SAFETY: the caller's argument.
    unsafe { next!(timer_delete: fn(timer_t) -> c_int)(timer) }
}
