//! Changes to directories.

use std::ffi::{c_char, c_int, c_uint};

use belay_journal::{Change, Target};
use libc::{AT_FDCWD, dev_t, mode_t};
use rustix::io::Errno;

use super::remaking::forgive;
use super::{Hook, fail, journalled, named, narrow, system_call};

// `remove`, `mkstemp`, `mkdtemp`, `mkfifo` and `shm_unlink` call these.
pub const HOOKS: &[Hook] = &[
    (c"rename", rename as _),
    (c"renameat", renameat as _),
    (c"renameat2", renameat2 as _),
    (c"unlink", unlink as _),
    (c"unlinkat", unlinkat as _),
    (c"rmdir", rmdir as _),
    (c"mkdir", mkdir as _),
    (c"mkdirat", mkdirat as _),
    (c"link", link as _),
    (c"linkat", linkat as _),
    (c"symlink", symlink as _),
    (c"symlinkat", symlinkat as _),
    (c"mknodat", mknodat as _),
    (c"__xmknod", versioned_mknod as _),
    (c"__xmknodat", versioned_mknodat as _),
];

type Path = *const c_char;

/// The directory entry itself, even if it is a symbolic link.
unsafe fn entry<'a>(directory: c_int, path: Path) -> Option<Target<'a>> {
    // SAFETY: the caller's promise.
    unsafe { named(directory, path, libc::AT_SYMLINK_NOFOLLOW) }
}

unsafe extern "C" fn rename(old: Path, new: Path) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { renameat2(AT_FDCWD, old, AT_FDCWD, new, 0) }
}

unsafe extern "C" fn renameat(old_in: c_int, old: Path, new_in: c_int, new: Path) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { renameat2(old_in, old, new_in, new, 0) }
}

unsafe extern "C" fn renameat2(
    old_in: c_int,
    old: Path,
    new_in: c_int,
    new: Path,
    flags: c_uint,
) -> c_int {
    // SAFETY: the caller's promise.
    let ends = unsafe { entry(old_in, old).zip(entry(new_in, new)) };
    let change = ends.map(|(from, to)| match flags & libc::RENAME_EXCHANGE {
        0 => Change::Rename { from, to },
        _ => Change::Exchange(from, to),
    });
    narrow(journalled(change, system_call!(SYS_renameat2, old_in, old, new_in, new, flags)))
}

unsafe extern "C" fn unlink(path: Path) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { unlinkat(AT_FDCWD, path, 0) }
}

unsafe extern "C" fn rmdir(path: Path) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { unlinkat(AT_FDCWD, path, libc::AT_REMOVEDIR) }
}

unsafe extern "C" fn unlinkat(directory: c_int, path: Path, flags: c_int) -> c_int {
    // SAFETY: the caller's promise.
    let target = unsafe { entry(directory, path) };
    if let Some(removed) = target.and_then(|target| crate::mpi::unlink_segment(target.path)) {
        return narrow(super::returned(|| removed));
    }
    narrow(journalled(
        target.map(Change::Remove),
        system_call!(SYS_unlinkat, directory, path, flags),
    ))
}

unsafe extern "C" fn mkdir(path: Path, mode: mode_t) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { mkdirat(AT_FDCWD, path, mode) }
}

unsafe extern "C" fn mkdirat(directory: c_int, path: Path, mode: mode_t) -> c_int {
    // SAFETY: the caller's promise.
    let target = unsafe { entry(directory, path) };
    let change = target.map(Change::MakeDirectory);
    forgive(target, narrow(journalled(change, system_call!(SYS_mkdirat, directory, path, mode))))
}

unsafe extern "C" fn link(old: Path, new: Path) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { linkat(AT_FDCWD, old, AT_FDCWD, new, 0) }
}

unsafe extern "C" fn linkat(
    old_in: c_int,
    old: Path,
    new_in: c_int,
    new: Path,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let ends = unsafe { named(old_in, old, flags).zip(entry(new_in, new)) };
    let follow = flags & libc::AT_SYMLINK_FOLLOW != 0;
    let change = ends.map(|(from, to)| Change::Link { from: Target { follow, ..from }, to });
    narrow(journalled(change, system_call!(SYS_linkat, old_in, old, new_in, new, flags)))
}

unsafe extern "C" fn symlink(content: Path, path: Path) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { symlinkat(content, AT_FDCWD, path) }
}

unsafe extern "C" fn symlinkat(content: Path, directory: c_int, path: Path) -> c_int {
    // SAFETY: the caller's promise.
    let target = unsafe { entry(directory, path) };
    let change = target.map(Change::Create);
    forgive(
        target,
        narrow(journalled(change, system_call!(SYS_symlinkat, content, directory, path))),
    )
}

unsafe extern "C" fn mknodat(directory: c_int, path: Path, mode: mode_t, device: dev_t) -> c_int {
    let Ok(device) = c_uint::try_from(device) else { return fail(Errno::INVAL) };
    // SAFETY: the caller's promise.
    let change = unsafe { entry(directory, path) }.map(Change::Create);
    narrow(journalled(change, system_call!(SYS_mknodat, directory, path, mode, device)))
}

/// What `mknod` and `mkfifo` call before glibc 2.33.
unsafe extern "C" fn versioned_mknod(
    _: c_int,
    path: Path,
    mode: mode_t,
    device: *const dev_t,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { mknodat(AT_FDCWD, path, mode, *device) }
}

unsafe extern "C" fn versioned_mknodat(
    _: c_int,
    directory: c_int,
    path: Path,
    mode: mode_t,
    device: *const dev_t,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { mknodat(directory, path, mode, *device) }
}
