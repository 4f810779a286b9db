//! fi_fabric(3).

use std::ffi::{c_int, c_void};

use super::{closed_by, domain, event_queue, free, hand_out, header, table, unsupported};
use crate::sys::*;

static BASIC: fi_ops = closed_by(free::<fid_fabric, ()>);

static OPERATIONS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: unsupported(),
    eq_open: Some(event_queue::open),
    wait_open: unsupported(),
    trywait: unsupported(),
    domain2: unsupported(),
};

pub unsafe extern "C" fn open(
    _attributes: *mut fi_fabric_attr,
    place: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    let fid = header(FI_CLASS_FABRIC, context, &BASIC);
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, fid_fabric { fid, ops: table(&OPERATIONS), api_version: 0 }, ()) }
}
