//! The many forms of send and receive: fi_msg(3) and fi_tagged(3).

use std::ffi::c_void;

use super::{Call, MOST_PARTS, Parts, own};
use crate::node::{self, Node};
use crate::sys::*;

/// Defines a slot: its parameters after the endpoint, the method that serves it, its buffer, and
/// the fields of its [`Call`].
macro_rules! slot {
    (($($parameter:ident: $type:ty),*) => $method:ident($buffer:expr), $call:expr) => {{
        unsafe extern "C" fn slot(endpoint: *mut fid_ep, $($parameter: $type),*) -> isize {
            // SAFETY: the endpoint is ours, and the pointers are valid as the manual demands.
            let (call, buffer) = unsafe { (Call { endpoint: own(endpoint), ..$call }, $buffer) };
            status(buffer.and_then(|buffer| node::with(|node| buffer.$method(node, call))))
        }
        Some(slot)
    }};
}

pub type Pointer = *mut c_void;
pub type Bytes = *const c_void;
pub type Descriptors = *mut *mut c_void;

pub static UNTAGGED: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: slot!((buffer: Pointer, length: usize, _region: Pointer, from: fi_addr_t, context: Pointer)
        => receive(one(buffer, length)), call(from, context)),
    recvv: slot!((parts: *const iovec, _regions: Descriptors, count: usize, from: fi_addr_t,
        context: Pointer) => receive(Parts::many(parts, count)), call(from, context)),
    recvmsg: slot!((message: *const fi_msg, flags: u64)
        => receive(Parts::many((*message).msg_iov, (*message).iov_count)), untagged(&*message, flags)),
    send: slot!((buffer: Bytes, length: usize, _region: Pointer, to: fi_addr_t, context: Pointer)
        => send(one(buffer, length)), call(to, context)),
    sendv: slot!((parts: *const iovec, _regions: Descriptors, count: usize, to: fi_addr_t,
        context: Pointer) => send(Parts::many(parts, count)), call(to, context)),
    sendmsg: slot!((message: *const fi_msg, flags: u64)
        => send(Parts::many((*message).msg_iov, (*message).iov_count)), untagged(&*message, flags)),
    senddata: slot!((buffer: Bytes, length: usize, _region: Pointer, data: u64, to: fi_addr_t,
        context: Pointer) => send(one(buffer, length)), Call { data: Some(data), ..call(to, context) }),
    inject: slot!((buffer: Bytes, length: usize, to: fi_addr_t)
        => inject(one(buffer, length)), Call { address: to, ..Call::default() }),
    injectdata: slot!((buffer: Bytes, length: usize, data: u64, to: fi_addr_t)
        => inject(one(buffer, length)), Call { address: to, data: Some(data), ..Call::default() }),
};

pub static TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: slot!((buffer: Pointer, length: usize, _region: Pointer, from: fi_addr_t, tag: u64,
        ignore: u64, context: Pointer)
        => receive(one(buffer, length)), Call { tag: Some(tag), ignore, ..call(from, context) }),
    recvv: slot!((parts: *const iovec, _regions: Descriptors, count: usize, from: fi_addr_t,
        tag: u64, ignore: u64, context: Pointer)
        => receive(Parts::many(parts, count)), Call { tag: Some(tag), ignore, ..call(from, context) }),
    recvmsg: slot!((message: *const fi_msg_tagged, flags: u64)
        => receive(tagged_parts(&*message, flags)), tagged(&*message, flags)),
    send: slot!((buffer: Bytes, length: usize, _region: Pointer, to: fi_addr_t, tag: u64,
        context: Pointer) => send(one(buffer, length)), Call { tag: Some(tag), ..call(to, context) }),
    sendv: slot!((parts: *const iovec, _regions: Descriptors, count: usize, to: fi_addr_t, tag: u64,
        context: Pointer) => send(Parts::many(parts, count)), Call { tag: Some(tag), ..call(to, context) }),
    sendmsg: slot!((message: *const fi_msg_tagged, flags: u64)
        => send(tagged_parts(&*message, flags)), tagged(&*message, flags)),
    senddata: slot!((buffer: Bytes, length: usize, _region: Pointer, data: u64, to: fi_addr_t,
        tag: u64, context: Pointer) => send(one(buffer, length)),
        Call { tag: Some(tag), data: Some(data), ..call(to, context) }),
    inject: slot!((buffer: Bytes, length: usize, to: fi_addr_t, tag: u64)
        => inject(one(buffer, length)), Call { address: to, tag: Some(tag), ..Call::default() }),
    injectdata: slot!((buffer: Bytes, length: usize, data: u64, to: fi_addr_t, tag: u64)
        => inject(one(buffer, length)),
        Call { address: to, tag: Some(tag), data: Some(data), ..Call::default() }),
};

#[inline(always)]
pub fn call(address: fi_addr_t, context: Pointer) -> Call {
    Call { address, context: context.expose_provenance(), ..Call::default() }
}

#[inline(always)]
pub fn flagged(call: Call, data: u64, flags: u64) -> Call {
    Call { data: (flags & flag::REMOTE_CQ_DATA != 0).then_some(data), flags: Some(flags), ..call }
}

#[inline(always)]
fn untagged(message: &fi_msg, flags: u64) -> Call {
    flagged(call(message.addr, message.context), message.data, flags)
}

#[inline(always)]
fn tagged(message: &fi_msg_tagged, flags: u64) -> Call {
    let fi_msg_tagged { addr, context, tag, ignore, data, .. } = *message;
    flagged(Call { tag: Some(tag), ignore, ..call(addr, context) }, data, flags)
}

#[inline(always)]
fn one(buffer: Bytes, length: usize) -> Result<Parts<1>> {
    Ok(Parts::one(buffer, length))
}

/// # Safety
/// The message has the parts that it says, unless it only peeks.
#[inline(always)]
unsafe fn tagged_parts(message: &fi_msg_tagged, flags: u64) -> Result<Parts<MOST_PARTS>> {
    let count = if flags & flag::PEEK == 0 { message.iov_count } else { 0 };
    // SAFETY: the caller's promise.
    unsafe { Parts::many(message.msg_iov, count) }
}

impl<const N: usize> Parts<N> {
    #[inline(always)]
    fn send(&self, node: &mut Node, call: Call) -> Result {
        node.send(call, self)
    }

    #[inline(always)]
    fn receive(&self, node: &mut Node, call: Call) -> Result {
        node.receive(call, self)
    }
}

impl Parts<1> {
    #[inline(always)]
    fn inject(&self, node: &mut Node, call: Call) -> Result {
        node.inject(call, self[0])
    }
}
