//! Sends the process's changes to files through the undo journal.
//!
//! The hooks replace functions of the C library, and each has the safety contract of the one that
//! it replaces. They run wherever those do, so they neither allocate nor take its locks. Those that
//! a thread can be cancelled in hold nothing that needs dropping at that point.

mod attachment;
mod attributes;
mod content;
mod names;
mod open;
mod remaking;

use std::ffi::{CStr, c_char, c_int, c_long};
use std::io;
use std::os::fd::BorrowedFd;

pub use attachment::forget_attachment;
use belay_journal::{Call, Change, Outcome, Target};
use rustix::io::{Errno, Result};

use crate::thread::{errno, set_errno};

/// A function of the C library and its replacement.
type Hook = (&'static CStr, *const ());

/// # Safety
/// The process has one thread.
pub unsafe fn install() -> io::Result<()> {
    content::find_next_mmap();
    for &(name, hook) in
        [open::HOOKS, content::HOOKS, names::HOOKS, attributes::HOOKS].into_iter().flatten()
    {
        // SAFETY: each hook has the signature of its function, and there is one thread.
        unsafe { crate::patch::redirect(name, hook) }?;
    }
    Ok(())
}

/// A closure that makes a system call with the program's arguments.
macro_rules! system_call {
    ($number:ident $(, $argument:expr)*) => {
        // SAFETY: the program's own call, for whose arguments it answers.
        &mut || $crate::files::checked(unsafe { libc::syscall(libc::$number $(, $argument)*) })
    };
}
use system_call;

fn checked(result: c_long) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(errno()))
}

/// Makes `call`, after recording how to undo `change`. `None` is a change that needs no record.
fn journalled(change: Option<Change<'_>>, call: Call<'_>) -> isize {
    returned(|| try_journalled(change, call).unwrap_or_else(call))
}

/// The same for a cancellation point. Only a call that the journal ignores can block for long.
fn cancellable(change: Option<Change<'_>>, call: Call<'_>) -> isize {
    const ASYNCHRONOUS: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcanceltype(kind: c_int, previous: *mut c_int) -> c_int;
        fn pthread_testcancel();
    }
    returned(|| {
        let mut previous = 0;
        // SAFETY: as glibc's own wrappers do, this allows cancellation for the system call alone.
        unsafe {
            pthread_testcancel();
            try_journalled(change, call).unwrap_or_else(|| {
                pthread_setcanceltype(ASYNCHRONOUS, &mut previous);
                let result = call();
                pthread_setcanceltype(previous, &mut previous);
                result
            })
        }
    })
}

/// `None` if the journal has no interest, and the call has not been made.
fn try_journalled(change: Option<Change<'_>>, call: Call<'_>) -> Option<Result<usize>> {
    loop {
        let examined = change?.examine()?;
        // No snapshot falls between a record and its change, or while the journal's memory is used.
        let delay = crate::snapshot::delay();
        let outcome = attachment::recorder(&delay)?.perform(&examined, call);
        drop(delay);
        match outcome {
            Outcome::Done(result) => return Some(result),
            Outcome::Untracked => return None,
            Outcome::Held(hold) => hold.wait(),
        }
    }
}

/// A result in the C library's convention. Success leaves `errno` as it was.
fn returned(work: impl FnOnce() -> Result<usize>) -> isize {
    let before = errno();
    let result = work();
    set_errno(result.err().map_or(before, Errno::raw_os_error));
    result.map_or(-1, usize::cast_signed)
}

/// For the functions that return an `int`.
fn narrow(result: isize) -> c_int {
    c_int::try_from(result).unwrap_or(c_int::MAX)
}

fn fail(cause: Errno) -> c_int {
    set_errno(cause.raw_os_error());
    -1
}

/// `None` if the kernel is bound to refuse the number.
fn open_file<'a>(descriptor: c_int) -> Option<Target<'a>> {
    // SAFETY: not -1, and only ever passed to the kernel, which refuses one that is closed.
    (descriptor >= 0).then(|| Target::open_file(unsafe { BorrowedFd::borrow_raw(descriptor) }))
}

/// What a `*at` call with `flags` names. `None` if the kernel is bound to refuse it.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn named<'a>(directory: c_int, path: *const c_char, flags: c_int) -> Option<Target<'a>> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    if path.is_empty() && flags & libc::AT_EMPTY_PATH == 0 {
        return None;
    }
    let descriptor = if directory == libc::AT_FDCWD || path.to_bytes().starts_with(b"/") {
        rustix::fs::CWD
    } else {
        open_file(directory)?.descriptor
    };
    Some(Target { descriptor, path, follow: flags & libc::AT_SYMLINK_NOFOLLOW == 0 })
}
