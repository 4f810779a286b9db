//! fi_av(3). Maps and tables are the same here: an address is an index.

use std::ffi::{c_char, c_int, c_void};

use super::{closed_by, free, hand_out, header, own, table, unsupported};
use crate::link::Name;
use crate::sys::*;
use crate::{complain, node};

static BASIC: fi_ops = closed_by(free::<fid_av, usize>);

static OPERATIONS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    remove: Some(remove),
    lookup: Some(look_up),
    straddr: Some(describe),
    insertsvc: unsupported(),
    insertsym: unsupported(),
    av_set: unsupported(),
};

pub unsafe extern "C" fn open(
    _domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    place: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the attributes are valid.
    let attributes = unsafe { &mut *attributes };
    // Neither vectors shared by name nor asynchronous ones exist.
    if !attributes.name.is_null() || attributes.flags & flag::COMPLETION != 0 {
        return status(Err(Error::UNSUPPORTED));
    }
    if attributes.type_ == FI_AV_UNSPEC {
        attributes.type_ = FI_AV_TABLE;
    }
    let index = node::with(|node| {
        node.link.tables.address_vectors.push(Default::default());
        node.link.tables.address_vectors.len() - 1
    });
    let vector = fid_av { fid: header(FI_CLASS_AV, context, &BASIC), ops: table(&OPERATIONS) };
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, vector, index) }
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    names: *const c_void,
    count: usize,
    addresses: *mut fi_addr_t,
    _flags: u64,
    _context: *mut c_void,
) -> c_int {
    if names.is_null() && count > 0 {
        return status(Err(Error::INVALID));
    }
    let mut inserted = 0;
    for index in 0..count {
        // SAFETY: the vector is ours, and there are `count` names.
        let (vector, name): (usize, _) =
            unsafe { (own(vector), names.cast::<Name>().add(index).read_unaligned()) };
        let address = node::with(|node| {
            let port = node.link.resolve(name)?;
            Ok::<_, String>(node.link.tables.address_vectors[vector].insert(port))
        });
        if !addresses.is_null() {
            // SAFETY: there is room for `count` addresses.
            unsafe { addresses.add(index).write(*address.as_ref().unwrap_or(&NO_ADDRESS)) };
        }
        if let Err(why) = address {
            complain(format_args!("{why}"));
            // MPIs do not all look at a short count, but they stop at an error.
            return status(Err(Error::UNREACHABLE));
        }
        inserted += 1;
    }
    inserted
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    addresses: *mut fi_addr_t,
    count: usize,
    _flags: u64,
) -> c_int {
    status((0..count).try_for_each(|index| {
        // SAFETY: the vector is ours, and there are `count` addresses.
        let (vector, address): (usize, _) = unsafe { (own(vector), addresses.add(index).read()) };
        node::with(|node| node.link.tables.address_vectors[vector].remove(address))
            .ok_or(Error::INVALID)
    }))
}

unsafe extern "C" fn look_up(
    vector: *mut fid_av,
    address: fi_addr_t,
    buffer: *mut c_void,
    length: *mut usize,
) -> c_int {
    // SAFETY: the vector is ours.
    let vector = unsafe { own(vector) };
    let name = node::with(|node| Ok(node.link.name(node.link.tables.port(Some(vector), address)?)));
    status(name.map(|name| {
        // SAFETY: `buffer` has `length` bytes. A name that is cut short is no error here.
        let _ = unsafe { write_name(name, buffer, length) };
    }))
}

/// # Safety
/// `length` may be read and written, and `buffer` has that many bytes.
pub unsafe fn write_name(name: Name, buffer: *mut c_void, length: *mut usize) -> Result {
    // SAFETY: the caller's promise; a name has no padding.
    unsafe {
        let room = length.replace(size_of::<Name>());
        if room > 0 {
            buffer.copy_from((&raw const name).cast(), room.min(size_of::<Name>()));
        }
        if room < size_of::<Name>() { Err(Error::TOO_SMALL) } else { Ok(()) }
    }
}

unsafe extern "C" fn describe(
    _vector: *mut fid_av,
    name: *const c_void,
    buffer: *mut c_char,
    length: *mut usize,
) -> *const c_char {
    // SAFETY: `name` is one of ours, and `buffer` has `length` bytes.
    unsafe {
        let Name { realm, number, endpoint, .. } = name.cast::<Name>().read_unaligned();
        let text = format!("belay://{realm:016x}/{number}/{endpoint}\0");
        libc::snprintf(buffer, length.replace(text.len()), c"%s".as_ptr(), text.as_ptr());
    }
    buffer
}
