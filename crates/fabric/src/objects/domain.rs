//! fi_domain(3) and fi_mr(3). No memory needs registering, so a region is only a key.

use std::ffi::{c_int, c_void};

use super::{
    address_vector, closed_by, completion_queue, counter, endpoint, free, hand_out, header, table,
    unsupported,
};
use crate::sys::*;
use crate::{complain, node};

static BASIC: fi_ops = closed_by(free::<fid_domain, ()>);
static REGION: fi_ops = closed_by(free::<fid_mr, ()>);

static OPERATIONS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(address_vector::open),
    cq_open: Some(completion_queue::open),
    endpoint: Some(endpoint::open),
    cntr_open: Some(counter::open),
    scalable_ep: unsupported(),
    poll_open: unsupported(),
    stx_ctx: unsupported(),
    srx_ctx: unsupported(),
    query_atomic: unsupported(),
    query_collective: unsupported(),
    endpoint2: unsupported(),
};

static REGISTRATION: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register::<c_void>),
    regv: Some(register::<iovec>),
    regattr: Some(register_described),
};

pub unsafe extern "C" fn open(
    _fabric: *mut fid_fabric,
    _info: *mut fi_info,
    place: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    if let Err(error) = node::start() {
        complain(format_args!("cannot set up the provider's shared memory: {error}"));
        return -error.raw_os_error().unwrap_or(libc::EIO);
    }
    let fid = header(FI_CLASS_DOMAIN, context, &BASIC);
    let domain = fid_domain { fid, ops: table(&OPERATIONS), mr: table(&REGISTRATION) };
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, domain, ()) }
}

unsafe extern "C" fn register<T>(
    _domain: *mut fid,
    _memory: *const T,
    _count: usize,
    _access: u64,
    _offset: u64,
    key: u64,
    _flags: u64,
    place: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let fid = header(FI_CLASS_MR, context, &REGION);
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, fid_mr { fid, mem_desc: std::ptr::null_mut(), key }, ()) }
}

unsafe extern "C" fn register_described(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    place: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the attributes are valid, and the rest is passed on.
    unsafe {
        let fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, .. } =
            *attributes;
        register(domain, mr_iov, iov_count, access, offset, requested_key, flags, place, context)
    }
}
