//! Completes the PMIx server's fences with the data of every node.

use std::ffi::c_void;
use std::sync::Mutex;

use belay_mpi_abi::pmix::{self, Info, Process, Status};

use crate::{Exchange, lock};

/// `pmix_server_fencenb_fn_t`
pub type Fence = unsafe extern "C" fn(
    *const Process,
    usize,
    *const Info,
    usize,
    *mut u8,
    usize,
    FenceDone,
    *mut c_void,
) -> Status;
type Release = unsafe extern "C" fn(*mut c_void);
type FenceDone = unsafe extern "C" fn(Status, *const u8, usize, *mut c_void, Release, *mut c_void);

/// The namespace whose ranks are alive, and the way to its other nodes.
static ROUTE: Mutex<Option<([u8; 256], Exchange)>> = Mutex::new(None);

pub fn route(namespace: [u8; 256], exchange: Exchange) {
    *lock(&ROUTE) = Some((namespace, exchange));
}

/// OpenPMIx calls this once the node's ranks have all come to a fence that is not theirs alone,
/// and for any fence in which one of them has died.
pub unsafe extern "C" fn fence(
    processes: *const Process,
    _: usize,
    _: *const Info,
    _: usize,
    data: *mut u8,
    bytes: usize,
    done: FenceDone,
    context: *mut c_void,
) -> Status {
    unsafe extern "C" fn release(whole: *mut c_void) {
        // SAFETY: it was boxed below, and is released once.
        drop(unsafe { Box::from_raw(whole.cast::<Vec<u8>>()) });
    }

    // SAFETY: a fence names at least one process. The data is the host's to free, and is null or
    // that many bytes from `malloc`.
    let (namespace, part) = unsafe {
        let part = (!data.is_null()).then(|| std::slice::from_raw_parts(data, bytes).to_vec());
        libc::free(data.cast());
        ((*processes).namespace, part.unwrap_or_default())
    };
    let context = context.expose_provenance();
    let complete = move |parts: Vec<Vec<u8>>| {
        let whole = Box::new(parts.concat());
        let (start, bytes) = (whole.as_ptr(), whole.len());
        let context = std::ptr::with_exposed_provenance_mut(context);
        // SAFETY: any thread may complete a fence, and the data lives until it is released.
        unsafe { done(pmix::SUCCESS, start, bytes, context, release, Box::into_raw(whole).cast()) };
    };
    let route = lock(&ROUTE).clone();
    match route.filter(|route| route.0 == namespace) {
        Some((_, exchange)) => exchange(part, Box::new(complete)),
        None => complete(vec![part]),
    }
    pmix::SUCCESS
}
