//! fi_mr(3). Nothing is pinned, and only memory that peers may reach needs registering.

use std::ffi::{c_int, c_void};

use belay_protocol::Region;

use super::domain::Domain;
use super::{closed_by, free, hand_out, header, own, wait};
use crate::node;
use crate::rma::{Exposed, Key};
use crate::sys::*;

/// How long closing a region waits for a peer to finish a long read or write.
const PATIENCE_MS: c_int = 60_000;

static BASIC: fi_ops = fi_ops { bind: Some(bind), control: Some(control), ..closed_by(close) };

pub static REGISTRATION: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register),
    regv: Some(register_parts),
    regattr: Some(register_described),
};

unsafe extern "C" fn register(
    domain: *mut fid,
    memory: *const c_void,
    length: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    place: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let part = iovec { iov_base: memory.cast_mut(), iov_len: length };
    // SAFETY: there is one part, and the rest is passed on.
    unsafe { register_parts(domain, &part, 1, access, offset, key, flags, place, context) }
}

unsafe extern "C" fn register_described(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    place: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the attributes are valid, and the rest is passed on. Callers of an old interface
    // have only these fields.
    unsafe {
        let fi_mr_attr { mr_iov, iov_count, access, offset, requested_key: key, context, .. } =
            *attributes;
        register_parts(domain, mr_iov, iov_count, access, offset, key, flags, place, context)
    }
}

unsafe extern "C" fn register_parts(
    domain: *mut fid,
    parts: *const iovec,
    count: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    _flags: u64,
    place: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    if count != 1 {
        return status(Err(Error::INVALID));
    }
    // SAFETY: the domain is ours, and there is one part.
    let (domain, part): (Domain, _) = unsafe { (own(domain.cast::<fid_domain>()), parts.read()) };
    let memory = Region { address: part.iov_base.expose_provenance(), length: part.iov_len };
    let first_offset = if domain.uses_addresses { memory.address as u64 } else { 0 };
    let access = access & (flag::REMOTE_READ | flag::REMOTE_WRITE);
    let registered = node::with(|node| {
        let regions = &mut node.rma.regions;
        let number = if domain.makes_keys { regions.make_key() } else { requested_key };
        let key = (access != 0).then_some(Key { domain: domain.number, number });
        let region = Exposed { memory, first_offset, access, counter: None };
        if let Some(key) = key {
            regions.expose(key, region)?;
            node.watch_regions();
        }
        Ok((number, key))
    });
    status(registered.map(|(number, key)| {
        let fid = header(FI_CLASS_MR, context, &BASIC);
        let region = fid_mr { fid, mem_desc: std::ptr::null_mut(), key: number };
        // SAFETY: `place` is for the result.
        unsafe { hand_out(place, region, key) };
    }))
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    // SAFETY: the region is ours.
    if let Some(key) = unsafe { own::<_, Option<Key>>(region.cast::<fid_mr>()) } {
        // The caller may free the memory next.
        let is_busy = node::with(|node| {
            node.rma.regions.withdraw(key);
            node.is_transferring(key)
        });
        if is_busy && !wait(PATIENCE_MS, |node| !node.is_transferring(key)) {
            return status(Err(Error::BUSY));
        }
    }
    // SAFETY: the caller is done with it.
    unsafe { free::<fid_mr, Option<Key>>(region) }
}

unsafe extern "C" fn bind(region: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the region is ours, and so is `other`, whose class says what it is.
    let (key, counter): (Option<Key>, usize) = unsafe {
        match u32::try_from((*other).fclass) {
            // A region serves all the endpoints of its domain.
            Ok(FI_CLASS_EP) => return 0,
            Ok(FI_CLASS_CNTR) if flags == flag::REMOTE_WRITE => {
                (own(region.cast::<fid_mr>()), own(other.cast::<fid_cntr>()))
            }
            _ => return status(Err(Error::INVALID)),
        }
    };
    status(node::with(|node| {
        let region = key.and_then(|key| node.rma.regions.get_mut(key)).ok_or(Error::INVALID)?;
        region.counter = Some(counter);
        Ok(())
    }))
}

/// A region is enabled from the start.
extern "C" fn control(_region: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    status(if command.cast_unsigned() == FI_ENABLE { Ok(()) } else { Err(Error::UNSUPPORTED) })
}
