//! Changes to the bytes and the size of a file.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use belay_journal::{Change, Span};
use libc::{iovec, off_t};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::{
    Hook, cancellable, checked, errno, journalled, named, narrow, open_file, set_errno, system_call,
};
use crate::thread;

pub const HOOKS: &[Hook] = &[
    (c"write", write as _),
    (c"__write_nocancel", write_nocancel as _),
    (c"pwrite", pwrite as _),
    (c"writev", writev as _),
    (c"pwritev", pwritev as _),
    (c"pwritev2", pwritev2 as _),
    (c"truncate", truncate as _),
    (c"ftruncate", ftruncate as _),
    (c"fallocate", fallocate as _),
    (c"posix_fallocate", posix_fallocate as _),
    (c"posix_fallocate64", posix_fallocate as _),
    (c"copy_file_range", copy_file_range as _),
    (c"sendfile", sendfile as _),
    (c"splice", splice as _),
    (c"ioctl", ioctl as _),
];

fn content<'a>(descriptor: c_int, span: Span) -> Option<Change<'a>> {
    Some(Change::Content(open_file(descriptor)?, span))
}

/// A write at `offset`, or at the cursor if that is negative.
fn written<'a>(descriptor: c_int, offset: off_t, length: usize) -> Option<Change<'a>> {
    let length = Some(length as u64).filter(|&length| length > 0)?;
    let at = |offset| Span::At { offset, length };
    content(descriptor, u64::try_from(offset).map_or(Span::Cursor { length }, at))
}

/// Goes on with a write that has stopped short on Belay's account: few programs that call `write`
/// themselves try again.
fn whole(file: c_int, length: usize, write_from: impl Fn(usize) -> isize) -> isize {
    let interruptions = || thread::local().interruptions.load(Relaxed);
    // The journal makes room on a full disk only once a write has failed. At a size limit, though,
    // a second write would raise `SIGXFSZ`.
    let may_find_room = || {
        written(file, -1, length).and_then(Change::examine).is_some()
            && getrlimit(Resource::Fsize).current.is_none()
    };
    let errno_before = errno();
    let mut done = 0;
    loop {
        let before = interruptions();
        match usize::try_from(write_from(done)) {
            Err(_) if done == 0 => return -1,
            Err(_) | Ok(0) => break,
            Ok(count) => done += count,
        }
        // A snapshot's signal cuts a write to a full pipe or terminal short.
        if done == length || interruptions() == before && !may_find_room() {
            break;
        }
    }
    set_errno(errno_before);
    done.cast_signed()
}

unsafe extern "C" fn write(file: c_int, data: *const u8, length: usize) -> isize {
    whole(file, length, |done| {
        let (data, length) = (data.wrapping_add(done), length - done);
        cancellable(written(file, -1, length), system_call!(SYS_write, file, data, length))
    })
}

unsafe extern "C" fn write_nocancel(file: c_int, data: *const c_void, length: usize) -> isize {
    journalled(written(file, -1, length), system_call!(SYS_write, file, data, length))
}

unsafe extern "C" fn pwrite(file: c_int, data: *const u8, length: usize, at: off_t) -> isize {
    whole(file, length, |done| {
        let (data, length) = (data.wrapping_add(done), length - done);
        let at = at.saturating_add_unsigned(done as u64);
        cancellable(written(file, at, length), system_call!(SYS_pwrite64, file, data, length, at))
    })
}

/// # Safety
/// `parts` is null or points to `count` of them.
unsafe fn total(parts: *const iovec, count: c_int) -> usize {
    if parts.is_null() || !(0..=libc::UIO_MAXIOV).contains(&count) {
        return 0;
    }
    // SAFETY: the caller's promise.
    let parts = unsafe { std::slice::from_raw_parts(parts, count as usize) };
    parts.iter().fold(0, |sum, part| part.iov_len.saturating_add(sum))
}

unsafe extern "C" fn writev(file: c_int, parts: *const iovec, count: c_int) -> isize {
    // SAFETY: the caller's promise.
    let change = written(file, -1, unsafe { total(parts, count) });
    cancellable(change, system_call!(SYS_writev, file, parts, count))
}

unsafe extern "C" fn pwritev(file: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize {
    // SAFETY: the caller's promise.
    let change = written(file, at, unsafe { total(parts, count) });
    cancellable(change, system_call!(SYS_pwritev, file, parts, count, at, 0_usize))
}

unsafe extern "C" fn pwritev2(
    file: c_int,
    parts: *const iovec,
    count: c_int,
    at: off_t,
    flags: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    let change = written(file, at, unsafe { total(parts, count) });
    cancellable(change, system_call!(SYS_pwritev2, file, parts, count, at, 0_usize, flags))
}

fn from(offset: off_t) -> Span {
    Span::From { offset: offset.cast_unsigned() }
}

unsafe extern "C" fn truncate(path: *const c_char, size: off_t) -> c_int {
    // SAFETY: the caller's promise.
    let target = unsafe { named(libc::AT_FDCWD, path, 0) };
    let change = target.map(|target| Change::Content(target, from(size)));
    narrow(journalled(change, system_call!(SYS_truncate, path, size)))
}

unsafe extern "C" fn ftruncate(file: c_int, size: off_t) -> c_int {
    narrow(journalled(content(file, from(size)), system_call!(SYS_ftruncate, file, size)))
}

extern "C" fn fallocate(file: c_int, mode: c_int, offset: off_t, length: off_t) -> c_int {
    let span = match mode & !libc::FALLOC_FL_KEEP_SIZE {
        0 | libc::FALLOC_FL_UNSHARE_RANGE => Span::Reserved { length: length.cast_unsigned() },
        libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
            Span::At { offset: offset.cast_unsigned(), length: length.cast_unsigned() }
        }
        _ => from(offset),
    };
    narrow(journalled(content(file, span), system_call!(SYS_fallocate, file, mode, offset, length)))
}

/// Returns its error, and leaves `errno` alone.
extern "C" fn posix_fallocate(file: c_int, offset: off_t, length: off_t) -> c_int {
    let before = errno();
    let mut succeeded = fallocate(file, 0, offset, length) == 0;
    if !succeeded && errno() == libc::EOPNOTSUPP {
        let change = content(file, Span::Reserved { length: length.cast_unsigned() });
        succeeded = journalled(change, &mut || touch_blocks(file, offset, length)) == 0;
    }
    let error = if succeeded { 0 } else { errno() };
    set_errno(before);
    error
}

/// Reserves space where the file system cannot, by writing a zero over a zero in every block.
fn touch_blocks(file: c_int, offset: off_t, length: off_t) -> Result<usize, Errno> {
    const BLOCK_BYTES: usize = 4096;
    let file = open_file(file).ok_or(Errno::BADF)?.descriptor;
    if fcntl_getfl(file)?.contains(OFlags::APPEND) {
        return Err(Errno::BADF);
    }
    let size = fstat(file)?.st_size.cast_unsigned();
    let (start, last) = (offset.cast_unsigned(), offset.saturating_add(length - 1).cast_unsigned());
    for position in (start..last).step_by(BLOCK_BYTES).chain([last]) {
        let mut byte = [0];
        if position < size {
            rustix::io::pread(file, &mut byte, position)?;
        }
        if byte == [0] {
            rustix::io::pwrite(file, &byte, position)?;
        }
    }
    Ok(0)
}

/// A copy of at most `length` bytes from `source` to `file`, at `*at` or else at the cursor.
///
/// # Safety
/// `at` is null or valid.
unsafe fn copied<'a>(
    source: c_int,
    file: c_int,
    at: *const off_t,
    length: usize,
    may_block: bool,
) -> Option<Change<'a>> {
    let source = open_file(source)?.descriptor;
    let status = fstat(source).ok()?;
    let is_file = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
    // Callers ask for "everything". Files in `/proc` have no size, but some content.
    let available = usize::try_from(status.st_size).ok().filter(|&size| is_file && size > 0);
    // SAFETY: the caller's promise.
    let at = unsafe { at.as_ref() }.copied().unwrap_or(-1);
    let change = written(file, at, length.min(available.unwrap_or(length)))?;
    change.examine()?;
    if !is_file && may_block && !fcntl_getfl(source).ok()?.contains(OFlags::NONBLOCK) {
        // Waiting for data inside the journalled call would keep snapshots waiting too.
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&source, PollFlags::IN)], None));
    }
    Some(change)
}

unsafe extern "C" fn copy_file_range(
    source: c_int,
    from: *mut off_t,
    file: c_int,
    at: *mut off_t,
    length: usize,
    flags: c_uint,
) -> isize {
    // SAFETY: the caller's promise.
    let change = unsafe { copied(source, file, at, length, false) };
    cancellable(change, system_call!(SYS_copy_file_range, source, from, file, at, length, flags))
}

unsafe extern "C" fn sendfile(
    file: c_int,
    source: c_int,
    from: *mut off_t,
    length: usize,
) -> isize {
    // SAFETY: the offset is null.
    let change = unsafe { copied(source, file, null_mut(), length, true) };
    journalled(change, system_call!(SYS_sendfile, file, source, from, length))
}

unsafe extern "C" fn splice(
    source: c_int,
    from: *mut off_t,
    file: c_int,
    at: *mut off_t,
    length: usize,
    flags: c_uint,
) -> isize {
    // SAFETY: the caller's promise.
    let change = unsafe { copied(source, file, at, length, flags & libc::SPLICE_F_NONBLOCK == 0) };
    cancellable(change, system_call!(SYS_splice, source, from, file, at, length, flags))
}

/// `cp` shares blocks this way where it can.
unsafe extern "C" fn ioctl(file: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let clones = matches!(request, libc::FICLONE | libc::FICLONERANGE);
    let change = content(file, from(0)).filter(|_| clones);
    narrow(journalled(change, system_call!(SYS_ioctl, file, request, argument)))
}

type Mmap = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, off_t) -> *mut c_void;

/// Null outside a job.
static NEXT_MMAP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// Open MPI and UCX overwrite glibc's `mmap` themselves, so ours comes before it instead.
pub fn find_next_mmap() {
    // SAFETY: the name is a C string.
    NEXT_MMAP.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"mmap".as_ptr()) }, Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: *mut c_void,
    length: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    let next = NEXT_MMAP.load(Relaxed);
    // SAFETY: the program's own call, to the kernel or to a function of this signature.
    let mut map = || unsafe {
        checked(if next.is_null() {
            libc::syscall(libc::SYS_mmap, address, length, access, flags, file, offset)
        } else {
            let next = std::mem::transmute::<*mut c_void, Mmap>(next);
            next(address, length, access, flags, file, offset).expose_provenance() as i64
        })
    };
    let writes_file = access & libc::PROT_WRITE != 0
        && flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED;
    let span = Span::Mapped { offset: offset.cast_unsigned(), length: length as u64 };
    let change = content(file, span).filter(|_| writes_file && !next.is_null());
    with_exposed_provenance_mut(journalled(change, &mut map).cast_unsigned())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    address: *mut c_void,
    length: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { mmap(address, length, access, flags, file, offset) }
}
