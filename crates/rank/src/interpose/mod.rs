//! Functions of the C library that must hide snapshots and restores from the program.
//!
//! Each has the safety contract of the function that it stands in for. Those that a thread can be
//! cancelled in hold nothing that needs dropping, so glibc can unwind through them.

pub mod batch_signals;
mod children;
mod exec;
mod ids;
mod masks;
mod time;
mod timer_threads;
mod waits;

use std::ffi::c_int;
use std::io;

pub use masks::real_sigaction;

use crate::thread::{errno, set_errno};

/// The definition of a function that comes after ours, with the given type.
///
/// [`install`] looks them all up ahead of time, because `dlsym` is not safe in a signal handler.
macro_rules! next {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {{
        #[unsafe(link_section = "belay_next")]
        #[used]
        static NEXT: $crate::interpose::Next =
            $crate::interpose::Next::new(concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($argument),*) -> $result>(
            NEXT.address(),
        )
    }};
}
use next;

struct Next {
    name: &'static str,
    address: std::sync::atomic::AtomicPtr<std::ffi::c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self { name, address: std::sync::atomic::AtomicPtr::new(std::ptr::null_mut()) }
    }

    fn address(&self) -> *mut std::ffi::c_void {
        use std::sync::atomic::Ordering::Relaxed;
        if self.address.load(Relaxed).is_null() {
            let name = self.name.as_ptr().cast();
            // SAFETY: the name ends in a zero. Before glibc 2.36 `dlsym` gives the oldest version
            // of a symbol, which for condition variables and timers has another layout.
            let found = unsafe {
                match self.name {
                    "pthread_cond_timedwait\0" => {
                        libc::dlvsym(libc::RTLD_NEXT, name, c"GLIBC_2.3.2".as_ptr())
                    }
                    "timer_settime\0" => {
                        libc::dlvsym(libc::RTLD_NEXT, name, c"GLIBC_2.3.3".as_ptr())
                    }
                    _ => libc::dlsym(libc::RTLD_NEXT, name),
                }
            };
            self.address.store(found, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

unsafe extern "C" {
    static __start_belay_next: u8;
    static __stop_belay_next: u8;
}

/// # Safety
/// The process has one thread.
pub unsafe fn install() -> io::Result<()> {
    let (start, stop) = (&raw const __start_belay_next, &raw const __stop_belay_next);
    let count = (stop.addr() - start.addr()) / size_of::<Next>();
    // SAFETY: the linker puts the two symbols around the section, which holds only `Next`s.
    for next in unsafe { std::slice::from_raw_parts(start.cast::<Next>(), count) } {
        next.address();
    }
    batch_signals::install();
    // SAFETY: the caller's promise.
    unsafe {
        children::install()?;
        exec::install()?;
        ids::install()
    }
}

/// A raw system call's result in the C library's convention.
fn with_errno(result: isize) -> c_int {
    let result = c_int::try_from(result).unwrap_or(c_int::MAX);
    if result < 0 {
        set_errno(-result);
    }
    result.max(-1)
}
