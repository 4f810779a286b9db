//! Changes to the mode and the times of a file.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use belay_journal::Change;
use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, mode_t, timespec, timeval, utimbuf};
use rustix::fs::{AtFlags, FileType, statat};
use rustix::io::Errno;

use super::{Hook, fail, journalled, named, narrow, open_file, system_call};

// The time functions share a helper that glibc does not export, so each needs its own hook.
pub const HOOKS: &[Hook] = &[
    (c"chmod", chmod as _),
    (c"fchmod", fchmod as _),
    (c"fchmodat", fchmodat as _),
    (c"utimensat", utimensat as _),
    (c"futimens", futimens as _),
    (c"utime", utime as _),
    (c"utimes", utimes as _),
    (c"lutimes", lutimes as _),
    (c"futimes", futimes as _),
    (c"futimesat", futimesat as _),
];

type Path = *const c_char;

unsafe extern "C" fn chmod(path: Path, mode: mode_t) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { fchmodat(AT_FDCWD, path, mode, 0) }
}

extern "C" fn fchmod(file: c_int, mode: mode_t) -> c_int {
    narrow(journalled(
        open_file(file).map(Change::Attributes),
        system_call!(SYS_fchmod, file, mode),
    ))
}

unsafe extern "C" fn fchmodat(directory: c_int, path: Path, mode: mode_t, flags: c_int) -> c_int {
    if flags & !(AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return fail(Errno::INVAL);
    }
    // SAFETY: the caller's promise.
    let target = unsafe { named(directory, path, flags) };
    let change = target.map(Change::Attributes);
    if flags != 0 {
        let result = journalled(change, system_call!(SYS_fchmodat2, directory, path, mode, flags));
        if result == 0 || super::errno() != libc::ENOSYS {
            return narrow(result);
        }
        // Before Linux 6.6 the call takes no flags.
        let status =
            target.and_then(|t| statat(t.descriptor, t.path, AtFlags::SYMLINK_NOFOLLOW).ok());
        if status.is_some_and(|status| FileType::from_raw_mode(status.st_mode).is_symlink()) {
            return fail(Errno::OPNOTSUPP);
        }
    }
    narrow(journalled(change, system_call!(SYS_fchmodat, directory, path, mode)))
}

/// A null `path` means the descriptor's own file.
unsafe fn set_times(directory: c_int, path: Path, times: *const timespec, flags: c_int) -> c_int {
    let target = if path.is_null() {
        open_file(directory)
    } else {
        // SAFETY: the caller's promise.
        unsafe { named(directory, path, flags) }
    };
    let change = target.map(Change::Attributes);
    narrow(journalled(change, system_call!(SYS_utimensat, directory, path, times, flags)))
}

unsafe extern "C" fn utimensat(
    directory: c_int,
    path: Path,
    times: *const timespec,
    flags: c_int,
) -> c_int {
    if path.is_null() {
        return fail(Errno::INVAL);
    }
    // SAFETY: the caller's promise.
    unsafe { set_times(directory, path, times, flags) }
}

unsafe extern "C" fn futimens(file: c_int, times: *const timespec) -> c_int {
    // SAFETY: the caller's promise.
    if file < 0 { fail(Errno::BADF) } else { unsafe { set_times(file, null(), times, 0) } }
}

unsafe extern "C" fn utime(path: Path, times: *const utimbuf) -> c_int {
    let whole = |tv_sec| timeval { tv_sec, tv_usec: 0 };
    // SAFETY: the caller's promise.
    unsafe {
        let times = times.as_ref().map(|times| [whole(times.actime), whole(times.modtime)]);
        set_coarse_times(AT_FDCWD, path, times.as_ref(), 0)
    }
}

/// Both times in microseconds, or none for the present.
type CoarseTimes<'a> = Option<&'a [timeval; 2]>;

unsafe fn set_coarse_times(
    directory: c_int,
    path: Path,
    times: CoarseTimes<'_>,
    flags: c_int,
) -> c_int {
    let fine = |time: timeval| timespec {
        tv_sec: time.tv_sec,
        tv_nsec: time.tv_usec.saturating_mul(1000),
    };
    let times = times.map(|times| times.map(fine));
    // SAFETY: the caller's promise.
    unsafe {
        set_times(directory, path, times.as_ref().map_or(null(), |times| times.as_ptr()), flags)
    }
}

unsafe extern "C" fn utimes(path: Path, times: CoarseTimes<'_>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { set_coarse_times(AT_FDCWD, path, times, 0) }
}

unsafe extern "C" fn lutimes(path: Path, times: CoarseTimes<'_>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { set_coarse_times(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) }
}

extern "C" fn futimes(file: c_int, times: CoarseTimes<'_>) -> c_int {
    // SAFETY: the path is null.
    unsafe { set_coarse_times(file, null(), times, 0) }
}

unsafe extern "C" fn futimesat(directory: c_int, path: Path, times: CoarseTimes<'_>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { set_coarse_times(directory, path, times, 0) }
}
