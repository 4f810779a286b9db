//! fi_eq(3). The provider has no events of its own, so a queue holds only what the caller writes.

use std::ffi::{c_int, c_void};

use super::{
    closed_by, completion_queue, free, hand_out, has_no_wait_object, header, own, table, wait,
};
use crate::node;
use crate::sys::*;

static BASIC: fi_ops = closed_by(free::<fid_eq, usize>);

static OPERATIONS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(read_error),
    write: Some(write),
    sread: Some(read_waiting),
    strerror: Some(completion_queue::describe),
};

pub unsafe extern "C" fn open(
    _fabric: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    place: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the attributes are valid.
    if !has_no_wait_object(unsafe { (*attributes).wait_obj }) {
        return status(Err(Error::UNSUPPORTED));
    }
    if let Err(error) = super::start() {
        return status(Err(error));
    }
    let index = node::with(|node| {
        node.link.tables.event_queues.push(Default::default());
        node.link.tables.event_queues.len() - 1
    });
    let queue = fid_eq { fid: header(FI_CLASS_EQ, context, &BASIC), ops: table(&OPERATIONS) };
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, queue, index) }
}

unsafe extern "C" fn write(
    queue: *mut fid_eq,
    kind: u32,
    buffer: *const c_void,
    length: usize,
    _flags: u64,
) -> isize {
    let mut bytes = vec![0_u8; length];
    // SAFETY: the queue is ours, and `buffer` has `length` bytes.
    let index: usize = unsafe {
        buffer.copy_to(bytes.as_mut_ptr().cast(), length);
        own(queue)
    };
    node::with(|node| {
        node.link.tables.event_queues[index].push_back((kind, bytes));
        node.note_activity();
    });
    length.cast_signed()
}

unsafe extern "C" fn read(
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    room: usize,
    flags: u64,
) -> isize {
    // SAFETY: the queue is ours.
    let index: usize = unsafe { own(queue) };
    let length = node::with(|node| {
        let events = &mut node.link.tables.event_queues[index];
        let (its_kind, bytes) = events.front().ok_or(Error::AGAIN)?;
        let length = Some(bytes.len()).filter(|length| *length <= room).ok_or(Error::TOO_SMALL)?;
        // SAFETY: both are for the result, and there is room.
        unsafe {
            kind.write(*its_kind);
            buffer.copy_from(bytes.as_ptr().cast(), length);
        }
        events.pop_front_if(|_| flags & flag::PEEK == 0);
        Ok(length)
    });
    length.map_or_else(|error| status(Err(error)), usize::cast_signed)
}

unsafe extern "C" fn read_waiting(
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    room: usize,
    timeout_ms: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the queue is ours, and the rest is passed on.
    unsafe {
        let index: usize = own(queue);
        wait(timeout_ms, |node| !node.link.tables.event_queues[index].is_empty());
        read(queue, kind, buffer, room, flags)
    }
}

extern "C" fn read_error(_queue: *mut fid_eq, _place: *mut fi_eq_err_entry, _flags: u64) -> isize {
    status(Err(Error::AGAIN))
}
