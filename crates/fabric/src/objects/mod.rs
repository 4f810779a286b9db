//! The objects that libfabric's callers see, one module for each.
//!
//! Every `unsafe extern "C"` function here is a slot of an operations table. Its caller promises
//! what that call's manual page demands: live handles of this provider, and valid pointers.

mod address_vector;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
mod event_queue;
mod fabric;
mod info;
mod memory_region;
mod messages;
mod one_sided;
mod parts;
#[cfg(test)]
mod tests;
mod transfer;

use std::ffi::{CStr, c_int, c_void};
use std::time::{Duration, Instant};

pub use self::info::{INJECT_BYTES, MOST_PARTS};
pub use self::parts::Parts;
pub use self::transfer::Call;
use crate::node::{self, Node};
use crate::sys::*;
use crate::{complain, idle, settings};

const NAME: &CStr = c"belay";

const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

pub fn provider() -> *mut fi_provider {
    // libfabric keeps its own notes in the context, so this cannot be constant.
    static mut PROVIDER: fi_provider = fi_provider {
        version: version(0, 1),
        // libfabric skips a provider that is older than the interface a program asks for. Nothing
        // used here has changed since 1.5, nor may it within version 2.
        fi_version: version(2, 99),
        context: fi_context { internal: [std::ptr::null_mut(); 4] },
        name: NAME.as_ptr(),
        getinfo: Some(info::get),
        fabric: Some(fabric::open),
        cleanup: None,
    };
    settings::declare(&raw const PROVIDER);
    &raw mut PROVIDER
}

/// Comes before the first object that has state.
fn start() -> Result {
    node::start().map_err(|error| {
        complain(format_args!("cannot set up the provider's shared memory: {error}"));
        Error(error.raw_os_error().unwrap_or(libc::EIO))
    })
}

/// Waiting happens only inside the provider's own calls.
fn has_no_wait_object(wanted: fi_wait_obj) -> bool {
    matches!(wanted, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD)
}

/// A C object, which starts with a `fid`, and our own part after it.
#[repr(C)]
struct Handle<C, T> {
    object: C,
    own: T,
}

/// Makes an object, and gives it to the caller through `place`.
///
/// # Safety
/// `place` may be written.
unsafe fn hand_out<C, T>(place: *mut *mut C, object: C, own: T) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { place.write(Box::into_raw(Box::new(Handle { object, own })).cast()) };
    0
}

/// # Safety
/// `object` came from [`hand_out`] with these types.
#[inline(always)]
unsafe fn own<C, T: Copy>(object: *mut C) -> T {
    // SAFETY: the caller's promise.
    unsafe { (*object.cast::<Handle<C, T>>()).own }
}

/// # Safety
/// `object` came from [`hand_out`] with these types, and is not used again.
unsafe extern "C" fn free<C, T>(object: *mut fid) -> c_int {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(object.cast::<Handle<C, T>>()) });
    0
}

fn header(class: u32, context: *mut c_void, operations: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: table(operations) }
}

/// libfabric declares its tables mutable, but only reads them.
fn table<T>(operations: &'static T) -> *mut T {
    std::ptr::from_ref(operations).cast_mut()
}

/// Fills a slot that returns an integer with a function that says `-FI_ENOSYS`.
const fn unsupported<F>() -> Option<F> {
    extern "C" fn refuse() -> isize {
        status(Err(Error::UNSUPPORTED))
    }
    const { assert!(size_of::<F>() == size_of::<usize>()) };
    // SAFETY: `F` is a C function pointer that only C calls. In the C calling convention a function
    // may ignore its arguments, and an `int` is the low half of the register.
    unsafe { std::mem::transmute_copy(&(refuse as extern "C" fn() -> isize)) }
}

/// The operations of an object that can only be closed.
const fn closed_by(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close),
        bind: unsupported(),
        control: unsupported(),
        ops_open: unsupported(),
        tostr: unsupported(),
        ops_set: unsupported(),
    }
}

/// Makes progress until `is_over`, and says whether that was in time. A negative time is no limit.
fn wait(timeout_ms: c_int, is_over: impl Fn(&mut Node) -> bool) -> bool {
    let limit = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
    let start = Instant::now();
    while !idle::wait_once(&is_over) {
        if limit.is_some_and(|limit| start.elapsed() >= limit) {
            return false;
        }
    }
    true
}
