//! Stops a wrapper script at the moment when it learns that the rank was killed. It would
//! otherwise run its next lines on unfinished output. Other parts, too, learn here of a child's end.

use std::ffi::c_int;
use std::io;

use belay_control::packet;
use belay_control::rank::{Reply, Request};
use libc::{pid_t, rusage, siginfo_t};

use super::with_errno;
use crate::x86_64::syscall;
use crate::{link, patch, snapshot, takeover};

/// Replaced in place, so that `system` and `pclose` are seen too.
///
/// # Safety
/// The process has one thread.
pub unsafe fn install() -> io::Result<()> {
    // SAFETY: the signatures match, with the caller's promise.
    unsafe {
        patch::redirect(c"wait4", wait4 as _)?;
        patch::redirect(c"waitpid", waitpid as _)?;
        patch::redirect(c"waitid", waitid as _)
    }
}

fn reaped(pid: pid_t, killed_by: Option<c_int>) {
    killed_by.into_iter().for_each(|signal| report(pid, signal));
    takeover::reenter_working_directory();
    snapshot::child_was_reaped();
}

fn report(pid: pid_t, signal: c_int) {
    let _delay = snapshot::delay();
    // If the agent has gone, this process is about to be killed.
    let _ = link::call(Request::ChildKilled { pid, signal })
        .and_then(|agent| packet::receive::<Reply>(&agent, &mut [0; 16], drop));
}

unsafe extern "C" fn wait4(
    pid: pid_t,
    status: *mut c_int,
    options: c_int,
    usage: *mut rusage,
) -> pid_t {
    let mut found: c_int = 0;
    let arguments = [pid as usize, (&raw mut found).addr(), options as usize, usage.addr()];
    // SAFETY: the caller's pointers are null or writable.
    unsafe {
        let child = with_errno(syscall(libc::SYS_wait4, arguments));
        if child > 0 {
            status.as_mut().into_iter().for_each(|status| *status = found);
            reaped(child, libc::WIFSIGNALED(found).then(|| libc::WTERMSIG(found)));
        }
        child
    }
}

unsafe extern "C" fn waitpid(pid: pid_t, status: *mut c_int, options: c_int) -> pid_t {
    // SAFETY: the same contract.
    unsafe { wait4(pid, status, options, std::ptr::null_mut()) }
}

unsafe extern "C" fn waitid(kind: c_int, id: c_int, info: *mut siginfo_t, options: c_int) -> c_int {
    let arguments = [kind as usize, id as usize, info.addr(), options as usize];
    // SAFETY: the caller's pointer is null or writable, and then describes a child.
    unsafe {
        let result = with_errno(syscall(libc::SYS_waitid, arguments));
        if let (0, Some(info)) = (result, info.as_ref())
            && info.si_pid() != 0
        {
            let was_killed = matches!(info.si_code, libc::CLD_KILLED | libc::CLD_DUMPED);
            reaped(info.si_pid(), was_killed.then(|| info.si_status()));
        }
        result
    }
}
