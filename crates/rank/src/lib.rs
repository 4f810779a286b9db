//! The library that is preloaded into every process of a job.

mod clocks;
mod files;
mod identity;
mod interpose;
mod link;
mod mpi;
mod patch;
mod raw;
mod robust;
mod snapshot;
mod stack;
mod takeover;
mod thread;
mod wiring;
mod x86_64;

use std::ffi::{c_char, c_int};

use belay_control::Problem;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) = start;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Runs before every other constructor, the C library's included.
extern "C" fn start(_count: c_int, _arguments: *mut *mut c_char, environment: *mut *mut c_char) {
    // SAFETY: if it is unset we were preloaded, so there is one thread; glibc is about to do the same.
    unsafe {
        if environ.is_null() {
            environ = environment;
        }
    }
    if link::find_agent().is_none() {
        return;
    }
    takeover::at_start();
    robust::install();
    // SAFETY: there is one thread.
    if let Err(error) = unsafe { files::install().and_then(|()| interpose::install()) } {
        link::refuse(
            Problem::new(format!("cannot intercept the C library's calls: {error}"))
                .hint("ask the administrator whether SELinux forbids `execmod`"),
        );
    }
}

/// libfabric's entry to the provider.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut std::ffi::c_void {
    belay_fabric::provider()
}
