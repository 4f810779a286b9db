//! Opening, which may create or truncate.

use std::ffi::{c_char, c_int};

use belay_journal::{Call, Change, Target};
use libc::{AT_FDCWD, O_CREAT, O_EXCL, O_NOFOLLOW, O_PATH, O_TMPFILE, O_TRUNC, mode_t};
use rustix::fs::{AtFlags, FileType, statat};
use rustix::process::geteuid;

use super::{Hook, cancellable, errno, journalled, named, narrow, set_errno, system_call};

// The `64` forms are other names for the same code, and the fortified ones call it.
pub const HOOKS: &[Hook] = &[
    (c"open", open as _),
    (c"openat", openat as _),
    (c"creat", creat as _),
    (c"__open_nocancel", open_nocancel as _),
];

unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { openat(AT_FDCWD, path, flags, mode) }
}

unsafe extern "C" fn creat(path: *const c_char, mode: mode_t) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { openat(AT_FDCWD, path, libc::O_WRONLY | O_CREAT | O_TRUNC, mode) }
}

unsafe extern "C" fn openat(
    directory: c_int,
    path: *const c_char,
    flags: c_int,
    mode: mode_t,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { open_through(cancellable, directory, path, flags, mode) }
}

unsafe extern "C" fn open_nocancel(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { open_through(journalled, AT_FDCWD, path, flags, mode) }
}

unsafe fn open_through(
    perform: fn(Option<Change<'_>>, Call<'_>) -> isize,
    directory: c_int,
    mut path: *const c_char,
    flags: c_int,
    mode: mode_t,
) -> c_int {
    let has = |wanted: c_int| flags & wanted == wanted;
    let (create, truncate) = (has(O_CREAT), has(O_TRUNC));
    let stops_at_link = has(O_NOFOLLOW) || has(O_CREAT | O_EXCL);
    let changes = (create || truncate) && !has(O_PATH) && !has(O_TMPFILE);
    // `O_EXCL` opens no file that there is to truncate.
    let truncate = truncate && !has(O_CREAT | O_EXCL);
    let only_creates = changes && !truncate && !has(O_EXCL);
    let link_flags = if stops_at_link { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
    // SAFETY: the caller's promise.
    let mut target = unsafe { named(directory, path, link_flags) };

    let mut buffer = [0; 256];
    if let Some(target) = &mut target
        && let Some(real) = crate::identity::translate_proc_path(target.path, &mut buffer)
    {
        (target.path, path) = (real, real.as_ptr());
    }
    if target.is_some_and(|target| crate::mpi::is_hidden(target.path)) {
        return super::fail(rustix::io::Errno::NOENT);
    }
    if let Some(opened) = target.and_then(|target| crate::mpi::open_segment(target.path, flags)) {
        return narrow(super::returned(|| opened));
    }
    // Programs reopen their logs often. Without `O_CREAT` that is sure to change nothing.
    if only_creates && target.is_some_and(is_own_file) {
        let before = errno();
        let file = perform(None, system_call!(SYS_openat, directory, path, flags & !O_CREAT, mode));
        if file >= 0 || errno() != libc::ENOENT {
            return narrow(file);
        }
        set_errno(before);
    }
    let change = target.filter(|_| changes).map(|target| Change::Open { target, create, truncate });
    narrow(perform(change, system_call!(SYS_openat, directory, path, flags, mode)))
}

/// On another user's file, `O_CREAT` also asks for the check of `fs.protected_regular`.
fn is_own_file(target: Target<'_>) -> bool {
    statat(target.descriptor, target.path, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|status| {
        FileType::from_raw_mode(status.st_mode).is_file() && status.st_uid == geteuid().as_raw()
    })
}
