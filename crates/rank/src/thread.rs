//! What the library knows about the calling thread. It may be used in signal handlers.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU32, AtomicU64};

use crate::clocks::Deadline;
use crate::x86_64::{THREAD_BLOCK_BYTES, thread_block};

/// The fields are atomic because signal handlers share them with the code that they interrupt.
pub struct Local {
    /// How many [`crate::snapshot::Delay`]s it holds.
    pub delays: AtomicU32,
    /// The snapshot signal came during a delay.
    pub owes_snapshot: AtomicBool,
    /// How many system calls the snapshot signal alone has cut short.
    pub interruptions: AtomicU64,
    /// Processor time that it used in earlier processes.
    pub earlier_nanoseconds: AtomicI64,
    /// What it is waiting for, if that is a time on the monotonic clock.
    pub deadline: AtomicPtr<Deadline>,
}

const _: () = assert!(size_of::<Local>() <= THREAD_BLOCK_BYTES);

/// The reference must stay on this thread.
pub fn local() -> &'static Local {
    // SAFETY: the block is aligned and large enough, and zero is valid for every field.
    unsafe { &*thread_block().cast() }
}

/// The kernel's id for the calling thread.
pub fn real_id() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// The kernel's id for this process.
pub fn real_process_id() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

pub fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() = value };
}
