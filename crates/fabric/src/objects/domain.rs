//! fi_domain(3).

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{
    address_vector, closed_by, completion_queue, counter, endpoint, free, hand_out, header,
    memory_region, one_sided, table, unsupported,
};
use crate::sys::*;

#[derive(Clone, Copy)]
pub struct Domain {
    /// Each domain has its own keys.
    pub number: usize,
    pub makes_keys: bool,
    /// Whether peers name a region's bytes by address, and not by offset.
    pub uses_addresses: bool,
}

static BASIC: fi_ops = closed_by(free::<fid_domain, Domain>);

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
    query_atomic: Some(one_sided::query_atomic),
    query_collective: unsupported(),
    endpoint2: unsupported(),
};

pub unsafe extern "C" fn open(
    _fabric: *mut fid_fabric,
    info: *mut fi_info,
    place: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    if let Err(error) = super::start() {
        return status(Err(error));
    }
    // SAFETY: each pointer is null or valid.
    let attributes = unsafe { info.as_ref().and_then(|info| info.domain_attr.as_ref()) };
    let mode = attributes.map_or(0, |attributes| attributes.mr_mode.cast_unsigned());
    let own = Domain {
        number: OPENED.fetch_add(1, Ordering::Relaxed),
        makes_keys: mode & (FI_MR_BASIC | FI_MR_PROV_KEY) != 0,
        uses_addresses: mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0,
    };
    let fid = header(FI_CLASS_DOMAIN, context, &BASIC);
    let (ops, mr) = (table(&OPERATIONS), table(&memory_region::REGISTRATION));
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, fid_domain { fid, ops, mr }, own) }
}
