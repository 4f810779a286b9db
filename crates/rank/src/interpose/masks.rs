//! Keeps the program from blocking, taking or handling the snapshot signal.

use std::ffi::c_int;
use std::ptr;

use belay_control::rank::SNAPSHOT_SIGNAL;
use libc::{sighandler_t, sigset_t};

use super::{batch_signals, next};
use crate::{link, stack};

/// A copy of a signal set, or of no set, without the snapshot signal.
pub struct Stripped(Option<sigset_t>);

impl Stripped {
    /// # Safety
    /// `set` is null or valid.
    pub unsafe fn new(set: *const sigset_t) -> Self {
        // SAFETY: the caller's promise.
        let mut copy = unsafe { set.as_ref() }.copied();
        if let (Some(copy), Some(_)) = (&mut copy, link::rank()) {
            // SAFETY: a valid set and signal.
            unsafe { libc::sigdelset(copy, SNAPSHOT_SIGNAL) };
        }
        Self(copy)
    }

    pub fn as_ptr(&self) -> *const sigset_t {
        self.0.as_ref().map_or(ptr::null(), ptr::from_ref)
    }
}

/// # Safety
/// As for `sigaction`.
pub unsafe fn real_sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        next!(sigaction: fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int)(
            signal, new, old,
        )
    }
}

fn is_reserved(signal: c_int) -> bool {
    signal == SNAPSHOT_SIGNAL && link::rank().is_some()
}

/// What `SIGRTMAX` expands to: a program that asks never picks the snapshot signal.
#[unsafe(no_mangle)]
extern "C" fn __libc_current_sigrtmax() -> c_int {
    SNAPSHOT_SIGNAL - 1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller's arguments, or fewer.
    unsafe {
        if batch_signals::is_guarded(signal) {
            return batch_signals::exchange(signal, new, old);
        }
        let handler = new.as_ref().map(|new| new.sa_sigaction);
        let result =
            real_sigaction(signal, if is_reserved(signal) { ptr::null() } else { new }, old);
        handler.into_iter().for_each(|handler| stack::action_was_set(signal, handler));
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    if is_reserved(number) {
        return libc::SIG_DFL;
    }
    if batch_signals::is_guarded(number) {
        // SAFETY: the caller's arguments.
        return unsafe { batch_signals::set_handler(number, handler, libc::SA_RESTART) };
    }
    // SAFETY: the caller's arguments.
    let old = unsafe { next!(signal: fn(c_int, sighandler_t) -> sighandler_t)(number, handler) };
    stack::action_was_set(number, handler);
    old
}

macro_rules! with_stripped_set {
    ($name:ident($($before:ident: $before_type:ty,)* [set] $(, $after:ident: $after_type:ty)*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($before: $before_type,)* set: *const sigset_t $(, $after: $after_type)*
        ) -> c_int {
            // SAFETY: the caller's arguments, with a copy of the set.
            unsafe {
                next!($name: fn($($before_type,)* *const sigset_t $(, $after_type)*) -> c_int)(
                    $($before,)* Stripped::new(set).as_ptr() $(, $after)*
                )
            }
        }
    };
}

with_stripped_set!(sigprocmask(how: c_int, [set], old: *mut sigset_t));
with_stripped_set!(pthread_sigmask(how: c_int, [set], old: *mut sigset_t));
with_stripped_set!(sigwait([set], signal: *mut c_int));
with_stripped_set!(signalfd(descriptor: c_int, [set], flags: c_int));
