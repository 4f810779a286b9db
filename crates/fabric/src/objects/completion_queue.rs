//! fi_cq(3). Reading a queue is what drives the protocol.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{closed_by, free, hand_out, has_no_wait_object, header, own, table, wait};
use crate::sys::*;
use crate::tables::Entry;
use crate::{idle, node};

#[derive(Clone, Copy)]
pub struct Queue {
    pub index: usize,
    format: fi_cq_format,
}

static BASIC: fi_ops = closed_by(free::<fid_cq, Queue>);

static OPERATIONS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readerr: Some(read_error),
    sread: Some(read_waiting),
    strerror: Some(describe),
    readfrom: Some(read_with_sources),
    sreadfrom: Some(read_waiting_with_sources),
    signal: Some(signal),
};

pub unsafe extern "C" fn open(
    _domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    place: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the attributes are valid.
    let attributes = unsafe { &mut *attributes };
    if attributes.format == FI_CQ_FORMAT_UNSPEC {
        attributes.format = FI_CQ_FORMAT_CONTEXT;
    }
    if attributes.format > FI_CQ_FORMAT_TAGGED || !has_no_wait_object(attributes.wait_obj) {
        return status(Err(Error::UNSUPPORTED));
    }
    let index = node::with(|node| {
        node.link.tables.queues.push(Default::default());
        node.link.tables.queues.len() - 1
    });
    let queue = fid_cq { fid: header(FI_CLASS_CQ, context, &BASIC), ops: table(&OPERATIONS) };
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, queue, Queue { index, format: attributes.format }) }
}

unsafe extern "C" fn read(queue: *mut fid_cq, buffer: *mut c_void, count: usize) -> isize {
    // SAFETY: the queue is ours.
    let Queue { index, format } = unsafe { own(queue) };
    let result = node::with(|node| {
        node.progress();
        let entries = &mut node.link.tables.queues[index];
        let mut taken = 0;
        while let Some(entry) =
            entries.front().filter(|entry| entry.error.is_none() && taken < count)
        {
            // SAFETY: `buffer` has room for `count` entries of the queue's format.
            unsafe { write_entry(entry, format, buffer, taken) };
            entries.pop_front();
            taken += 1;
        }
        match entries.front() {
            None if taken == 0 => Err(Error::AGAIN),
            Some(entry) if taken == 0 && entry.error.is_some() => Err(Error::ERROR_WAITING),
            _ => Ok(taken),
        }
    });
    if result == Err(Error::AGAIN) {
        idle::after_poll();
    }
    result.map_or_else(|error| status(Err(error)), usize::cast_signed)
}

/// # Safety
/// `buffer` has room for more than `index` entries of `format`.
#[inline(always)]
unsafe fn write_entry(entry: &Entry, format: fi_cq_format, buffer: *mut c_void, index: usize) {
    let Entry { flags, data, tag, .. } = *entry;
    let (op_context, buf) = (entry.context as *mut c_void, entry.buffer.address as *mut c_void);
    let len = entry.buffer.length;
    macro_rules! put {
        ($format:ident $fields:tt) => {
            // SAFETY: the caller's promise.
            unsafe { buffer.cast::<$format>().add(index).write($format $fields) }
        };
    }
    match format {
        FI_CQ_FORMAT_TAGGED => put!(fi_cq_tagged_entry { op_context, flags, len, buf, data, tag }),
        FI_CQ_FORMAT_DATA => put!(fi_cq_data_entry { op_context, flags, len, buf, data }),
        FI_CQ_FORMAT_MSG => put!(fi_cq_msg_entry { op_context, flags, len }),
        _ => put!(fi_cq_entry { op_context }),
    }
}

unsafe extern "C" fn read_error(
    queue: *mut fid_cq,
    place: *mut fi_cq_err_entry,
    _flags: u64,
) -> isize {
    // SAFETY: the queue is ours.
    let Queue { index, .. } = unsafe { own(queue) };
    let entry = node::with(|node| {
        node.link.tables.queues[index].pop_front_if(|entry| entry.error.is_some())
    });
    let Some(entry @ Entry { error: Some(Error(number)), .. }) = entry else {
        return status(Err(Error::AGAIN));
    };
    // SAFETY: `place` is for the result, and starts like a tagged entry.
    unsafe {
        write_entry(&entry, FI_CQ_FORMAT_TAGGED, place.cast(), 0);
        (*place).olen = entry.overflow;
        ((*place).err, (*place).prov_errno) = (number, number);
        // A size of zero means that the pointer is ours to set.
        if std::mem::take(&mut (*place).err_data_size) == 0 {
            (*place).err_data = std::ptr::null_mut();
        }
    }
    1
}

unsafe extern "C" fn read_waiting(
    queue: *mut fid_cq,
    buffer: *mut c_void,
    count: usize,
    _condition: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the queue is ours, and the rest is passed on.
    unsafe {
        let Queue { index, .. } = own(queue);
        wait(timeout_ms, |node| {
            let tables = &mut node.link.tables;
            !tables.queues[index].is_empty() || tables.signalled_queues.remove(&index)
        });
        read(queue, buffer, count)
    }
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    // SAFETY: the queue is ours.
    let Queue { index, .. } = unsafe { own(queue) };
    node::with(|node| {
        node.link.tables.signalled_queues.insert(index);
        node.note_activity();
    });
    0
}

unsafe extern "C" fn read_with_sources(
    queue: *mut fid_cq,
    buffer: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: all is passed on.
    unsafe { without_sources(read(queue, buffer, count), sources) }
}

unsafe extern "C" fn read_waiting_with_sources(
    queue: *mut fid_cq,
    buffer: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: all is passed on.
    unsafe { without_sources(read_waiting(queue, buffer, count, condition, timeout_ms), sources) }
}

/// What an endpoint without `FI_SOURCE` says.
///
/// # Safety
/// `sources` is null, or has room for as many as were `taken`.
unsafe fn without_sources(taken: isize, sources: *mut fi_addr_t) -> isize {
    for index in (0..taken).filter(|_| !sources.is_null()) {
        // SAFETY: the caller's promise.
        unsafe { sources.offset(index).write(NO_ADDRESS) };
    }
    taken
}

pub unsafe extern "C" fn describe<Queue>(
    _queue: *mut Queue,
    number: c_int,
    _details: *const c_void,
    buffer: *mut c_char,
    length: usize,
) -> *const c_char {
    let text: &CStr = match Error(number) {
        Error::TRUNCATED => c"the message is longer than the receive buffer",
        Error::CANCELLED => c"the receive was cancelled",
        Error::NO_MESSAGE => c"no message matches",
        Error::UNKNOWN_KEY => c"the target has no memory region with this key",
        Error::OUT_OF_BOUNDS => c"the access reaches outside the target's memory region",
        Error::DENIED => c"the target's memory region does not allow this access",
        Error::UNREACHABLE => c"the target's endpoint is closed, or has neither RMA nor atomics",
        _ => c"unknown error",
    };
    if !buffer.is_null() {
        // SAFETY: `buffer` has `length` bytes.
        unsafe { libc::snprintf(buffer, length, c"%s".as_ptr(), text.as_ptr()) };
    }
    text.as_ptr()
}
