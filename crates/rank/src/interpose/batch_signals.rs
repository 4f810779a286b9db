//! Keeps a batch system's notice from ending the job's processes before their last checkpoint.
//!
//! Slurm's `proctrack/linuxproc` signals every descendant of a job, and so does PBS. The supervisor
//! gets the same notice and decides. The program sees its own dispositions, and a signal from
//! anyone else has its usual effect.

use std::ffi::{CStr, c_int, c_void};
use std::io::Write;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGTERM};
use libc::{sighandler_t, siginfo_t};

use super::{next, real_sigaction};
use crate::x86_64::syscall;
use crate::{raw, thread};

/// The other two are what `sbatch --signal` usually names. A program's handlers for them do run.
const NOTICES: [c_int; 3] = [SIGTERM, libc::SIGUSR1, libc::SIGUSR2];
const SENDERS: [&str; 2] = ["slurmstepd", "pbs_mom"];

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

static IS_ON: AtomicBool = AtomicBool::new(false);
/// The program's own for SIGTERM, while [`before_handler`] is installed. Going back to the default
/// leaves them alone, because a child of `vfork` does that in its parent's memory.
static HANDLER: AtomicUsize = AtomicUsize::new(0);
static FLAGS: AtomicI32 = AtomicI32::new(0);

pub fn is_guarded(signal: c_int) -> bool {
    NOTICES.contains(&signal) && IS_ON.load(Relaxed)
}

pub fn install() {
    IS_ON.store(true, Relaxed);
    for signal in NOTICES {
        // SAFETY: all zeros is a valid action, and the one that is read is put back.
        unsafe {
            let mut action = mem::zeroed();
            real_sigaction(signal, ptr::null(), &mut action);
            exchange(signal, &action, ptr::null_mut());
        }
    }
}

/// # Safety
/// As for `sigaction`.
pub unsafe fn exchange(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    let earlier = (HANDLER.load(SeqCst), FLAGS.load(SeqCst));
    // SAFETY: the caller's promise.
    let mut new = unsafe { new.as_ref() }.copied();
    match &mut new {
        Some(new) if new.sa_sigaction == SIG_DFL => {
            new.sa_sigaction = address(before_default);
            new.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
        }
        Some(new) if new.sa_sigaction != SIG_IGN && signal == SIGTERM => {
            HANDLER.store(mem::replace(&mut new.sa_sigaction, address(before_handler)), SeqCst);
            FLAGS.store(new.sa_flags, SeqCst);
            new.sa_flags = new.sa_flags & !SA_RESETHAND | SA_SIGINFO;
        }
        _ => {}
    }
    // SAFETY: the caller's arguments, with a copy of the action.
    unsafe {
        let result = real_sigaction(signal, new.as_ref().map_or(ptr::null(), ptr::from_ref), old);
        if let (0, Some(old)) = (result, old.as_mut()) {
            (old.sa_sigaction, old.sa_flags) = match old.sa_sigaction {
                ours if ours == address(before_default) => (SIG_DFL, 0),
                ours if ours == address(before_handler) => earlier,
                theirs => (theirs, old.sa_flags),
            };
        }
        result
    }
}

/// `signal`, whose two kinds differ in their flags.
///
/// # Safety
/// As for `signal`.
pub unsafe fn set_handler(signal: c_int, handler: sighandler_t, flags: c_int) -> sighandler_t {
    // SAFETY: all zeros is a valid action, and the handler is the caller's.
    unsafe {
        let mut old: libc::sigaction = mem::zeroed();
        let new = libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..old };
        if exchange(signal, &new, &mut old) == 0 { old.sa_sigaction } else { libc::SIG_ERR }
    }
}

/// What `signal` stands for in strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the caller's arguments.
    unsafe {
        match is_guarded(signal) {
            true => set_handler(signal, handler, SA_RESETHAND | SA_NODEFER),
            false => next!(__sysv_signal: fn(c_int, sighandler_t) -> sighandler_t)(signal, handler),
        }
    }
}

fn address(handler: Handler) -> usize {
    handler as usize
}

extern "C" fn before_default(signal: c_int, info: *mut siginfo_t, _context: *mut c_void) {
    if is_swallowed(info) {
        return;
    }
    let target = [thread::real_process_id(), thread::real_id(), signal].map(|it| it as usize);
    // SAFETY: all zeros is the default action, which then ends this process at once.
    unsafe {
        real_sigaction(signal, &mem::zeroed(), ptr::null_mut());
        syscall(libc::SYS_tgkill, target);
    }
}

extern "C" fn before_handler(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    if is_swallowed(info) {
        return;
    }
    // SAFETY: it is the program's handler, and one of the plain kind ignores further arguments.
    unsafe {
        if FLAGS.load(SeqCst) & SA_RESETHAND != 0 {
            set_handler(signal, SIG_DFL, 0);
        }
        mem::transmute::<usize, Handler>(HANDLER.load(SeqCst))(signal, info, context);
    }
}

fn is_swallowed(info: *mut siginfo_t) -> bool {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let is_notice = is_notice(unsafe { &*info });
    // As after a snapshot, the wait that was cut short goes on.
    thread::local().interruptions.fetch_add(is_notice.into(), Relaxed);
    is_notice
}

/// Whether a batch system has sent this signal.
pub fn is_notice(info: &siginfo_t) -> bool {
    // SAFETY: a signal from `kill` has these two fields.
    let (user, sender) = unsafe { (info.si_uid(), info.si_pid()) };
    if info.si_code != libc::SI_USER || user != 0 {
        return false;
    }
    let mut path = [0; 32];
    let _ = write!(&mut path[..], "/proc/{sender}/comm");
    let mut is_batch_system = false;
    let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
    match raw::for_each_line(path, |name| is_batch_system |= SENDERS.contains(&name)) {
        Ok(()) => is_batch_system,
        // Where /proc hides other users' processes, root is taken to be the batch system.
        Err(_) => raw::for_each_line(c"/proc/1/comm", |_| {}).is_err(),
    }
}
