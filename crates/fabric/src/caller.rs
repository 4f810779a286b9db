//! Finds out whether the provider was called from an MPI function that blocks.
//!
//! `MPI_Wait` and `MPI_Test` poll in just the same way, so only the stack can tell them apart.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};

/// Deeper than any MPI's own calls.
const MOST_FRAMES: usize = 32;
/// The starts of the names of functions that poll and return.
const TESTING_CALLS: [&str; 7] =
    ["Test", "Iprobe", "Improbe", "Request_get_status", "Win_test", "Win_sync", "Parrived"];

const KEEP_UNWINDING: c_int = 0;
const STOP_UNWINDING: c_int = 4;

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        state: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Function {
    Blocking,
    Testing,
    NotMpi,
}

/// The functions seen so far, by address: looking up a name takes many microseconds.
#[derive(Default)]
pub struct Callers(BTreeMap<usize, Function>);

struct Walk<'a> {
    callers: &'a mut Callers,
    frames: usize,
    found: Function,
}

impl Callers {
    /// `None` if no MPI function is on the stack, which one that ends in a jump has left.
    pub fn include_blocking_call(&mut self) -> Option<bool> {
        let mut walk = Walk { callers: self, frames: 0, found: Function::NotMpi };
        // SAFETY: `visit` expects a `Walk`, and this one outlives the call.
        unsafe { _Unwind_Backtrace(visit, (&raw mut walk).cast()) };
        (walk.found != Function::NotMpi).then_some(walk.found == Function::Blocking)
    }
}

unsafe extern "C" fn visit(frame: *mut c_void, walk: *mut c_void) -> c_int {
    // SAFETY: the unwinder passes its current frame, and the state that it was given.
    let (start, walk) = unsafe { (_Unwind_GetRegionStart(frame), &mut *walk.cast::<Walk<'_>>()) };
    walk.found = *walk.callers.0.entry(start).or_insert_with(|| identify(start));
    walk.frames += 1;
    let is_done = walk.found != Function::NotMpi || walk.frames == MOST_FRAMES;
    if is_done { STOP_UNWINDING } else { KEEP_UNWINDING }
}

fn identify(address: usize) -> Function {
    // SAFETY: `dladdr` only compares the address. A name that it gives is a C string in a library
    // that has a frame on this stack.
    unsafe {
        let mut symbol: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address as *const c_void, &mut symbol) == 0 || symbol.dli_sname.is_null() {
            return Function::NotMpi;
        }
        classify(&CStr::from_ptr(symbol.dli_sname).to_string_lossy())
    }
}

fn classify(name: &str) -> Function {
    match name.strip_prefix('P').unwrap_or(name).strip_prefix("MPI_") {
        None => Function::NotMpi,
        Some(call) if TESTING_CALLS.iter().any(|start| call.starts_with(start)) => {
            Function::Testing
        }
        Some(_) => Function::Blocking,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_that_wait_are_blocking() {
        assert_eq!(classify("PMPI_Waitall"), Function::Blocking);
        assert_eq!(classify("MPI_Probe"), Function::Blocking);
        assert_eq!(classify("PMPI_Testsome"), Function::Testing);
        assert_eq!(classify("MPI_Iprobe"), Function::Testing);
        assert_eq!(classify("MPIR_Wait"), Function::NotMpi);
        assert_eq!(Callers::default().include_blocking_call(), None);
    }
}
