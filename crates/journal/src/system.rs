//! The few things that need `unsafe`. None allocates or takes a lock of the C library.

use std::ffi::{c_int, c_void};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};
use zerocopy::FromBytes;

use crate::facts::NANOSECONDS;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A `T` in pages of its own, off the heap and off a stack that may be small.
pub struct Pages<T>(NonNull<T>);

// SAFETY: it owns its `T` as a box does.
unsafe impl<T: Send> Send for Pages<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Pages<T> {}

impl<T: FromBytes> Pages<T> {
    pub fn zeroed() -> Result<Self> {
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), size_of::<T>(), READ_WRITE, MapFlags::PRIVATE)
        }?;
        NonNull::new(start.cast()).map(Self).ok_or(Errno::NOMEM)
    }
}

impl<T> Deref for Pages<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: mapped while `self` lives, aligned to a page, and any bytes are a valid `T`.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`; `SharedPages` never lends its pages mutably.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Pages<T> {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}

/// A file seen as a `T` that other processes see too, so `T` consists of atomics.
pub struct SharedPages<T>(Pages<T>);

impl<T: FromBytes + Sync> SharedPages<T> {
    pub fn map(file: BorrowedFd<'_>) -> Result<Self> {
        let bytes = size_of::<T>();
        if rustix::fs::fstat(file)?.st_size.cast_unsigned() != bytes as u64 {
            return Err(Errno::INVAL);
        }
        // SAFETY: a new mapping, at an address of the kernel's choice; advice changes no content.
        let start = unsafe {
            let start = mm::mmap(ptr::null_mut(), bytes, READ_WRITE, MapFlags::SHARED, file, 0)?;
            // Reading ahead would fill megabytes of page cache for a few entries.
            let _ = mm::madvise(start, bytes, Advice::Random);
            start
        };
        NonNull::new(start.cast()).map(|start| Self(Pages(start))).ok_or(Errno::NOMEM)
    }
}

impl<T> Deref for SharedPages<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Makes durable the page of a mapped file in which `value` starts.
pub fn sync_page<T>(value: &T) {
    let page = page_start(ptr::from_ref(value).addr());
    // SAFETY: writing a page back changes no memory.
    let _ = unsafe { mm::msync(ptr::without_provenance_mut(page), 1, MsyncFlags::SYNC) };
}

fn page_start(address: usize) -> usize {
    // SAFETY: reads a number that the loader has stored.
    let bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    address - address % usize::try_from(bytes).unwrap_or(1)
}

/// Sleeps while the word at `address` holds `value`, for at most `timeout_ms`. The address need
/// not be mapped any more.
pub fn wait_on(address: usize, value: u32, timeout_ms: u16) {
    let timeout = libc::timespec { tv_sec: 0, tv_nsec: i64::from(timeout_ms) * 1_000_000 };
    // SAFETY: the kernel only reads the word, and fails if it cannot.
    unsafe { libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAIT, value, &raw const timeout) };
}

pub fn now_s() -> i64 {
    // SAFETY: with a null pointer it only returns the time.
    unsafe { libc::time(ptr::null_mut()) }
}

/// The clock of leases, read without a system call.
#[derive(Clone, Copy)]
pub struct LeaseClock {
    /// What a restored process adds to the kernel's clock, or a little less.
    offset_ns: u64,
}

impl LeaseClock {
    pub fn new() -> Self {
        Self { offset_ns: Self::read(false).wrapping_sub(Self::read(true)) }
    }

    pub fn is_before(self, time_ns: u64) -> bool {
        Self::read(false).wrapping_sub(self.offset_ns) < time_ns || Self::read(true) < time_ns
    }

    fn read(from_kernel: bool) -> u64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: either writes one `timespec`.
        unsafe {
            if from_kernel {
                libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_BOOTTIME, &raw mut time);
            } else {
                libc::clock_gettime(libc::CLOCK_BOOTTIME, &raw mut time);
            }
        }
        (time.tv_sec.saturating_mul(NANOSECONDS).saturating_add(time.tv_nsec)).cast_unsigned()
    }
}

/// While one lives, no signal handler runs in this thread.
pub struct SignalsBlocked(u64);

impl SignalsBlocked {
    pub fn new() -> Self {
        Self(swap_signal_mask(u64::MAX))
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        swap_signal_mask(self.0);
    }
}

fn swap_signal_mask(new: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: both pointers are to signal sets of the kernel's size.
    unsafe {
        let (new, old) = (&raw const new, &raw mut old);
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, new, old, size_of::<u64>());
    }
    old
}

/// Whether any process, this one included, holds a record lock on part of the file.
pub fn has_record_lock(file: BorrowedFd<'_>) -> bool {
    const WRITE: i16 = 1;
    const NONE: i16 = 2;
    let mut lock = libc::flock { l_type: WRITE, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the command takes a pointer to a `flock`.
    let status = unsafe {
        libc::syscall(libc::SYS_fcntl, file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock)
    };
    status == 0 && lock.l_type != NONE
}

/// Runs `work` with a copy of the descriptor table, while the caller sleeps with signals blocked.
///
/// Closing any descriptor of a file drops the record locks that were taken through the same table.
pub fn with_own_descriptors(_: &SignalsBlocked, mut work: &mut dyn FnMut()) -> Result<()> {
    extern "C" fn start(work: *mut c_void) -> c_int {
        // SAFETY: it points to the caller's `work`, and the caller sleeps.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        0
    }
    let mut stack = Pages::<[u128; 16 << 10]>::zeroed()?;
    // A thread rather than a process, so that it dies with the caller.
    let flags = libc::CLONE_VM | libc::CLONE_SIGHAND | libc::CLONE_THREAD | libc::CLONE_VFORK;
    let top = stack.as_mut_ptr_range().end.cast();
    // SAFETY: the stack outlives the thread, which borrows the sleeping caller's thread-local data.
    let thread = unsafe { libc::clone(start, top, flags, (&raw mut work).cast()) };
    if thread < 0 {
        return Err(Errno::AGAIN);
    }
    // It wakes us before it has quite gone, and a snapshot must not count it.
    let process = rustix::process::getpid().as_raw_pid();
    // SAFETY: signal zero is never delivered.
    while unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) } == 0 {
        rustix::thread::sched_yield();
    }
    Ok(())
}
