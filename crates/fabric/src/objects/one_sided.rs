//! The many forms of read, write and atomic operation: fi_rma(3) and fi_atomic(3).

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use super::messages::{Bytes, Descriptors, Pointer, call, flagged};
use super::{Call, MOST_PARTS, Parts, own};
use crate::node;
use crate::rma::{Access, Action, Atomic, Form};
use crate::sys::*;

/// Defines a slot from its parameters after the endpoint, and the [`Access`] that they make.
macro_rules! slot {
    (($($parameter:ident: $type:ty),*) => $access:expr) => {{
        unsafe extern "C" fn slot(endpoint: *mut fid_ep, $($parameter: $type),*) -> isize {
            // SAFETY: the endpoint is ours, and the pointers are valid as the manual demands.
            let (endpoint, access): (_, Result<Access>) = unsafe { (own(endpoint), $access) };
            status(access.and_then(|mut access| {
                access.call.endpoint = endpoint;
                node::with(|node| node.access(&access))
            }))
        }
        Some(slot)
    }};
}

pub static RMA: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: slot!((buffer: Pointer, length: usize, _region: Pointer, from: fi_addr_t, offset: u64,
        key: u64, context: Pointer)
        => Ok(transfer(Action::Read, Parts::one(buffer, length), call(from, context), offset, key))),
    readv: slot!((parts: *const iovec, _regions: Descriptors, count: usize, from: fi_addr_t,
        offset: u64, key: u64, context: Pointer) => Parts::many(parts, count)
            .map(|parts| transfer(Action::Read, parts, call(from, context), offset, key))),
    readmsg: slot!((message: *const fi_msg_rma, flags: u64)
        => described(Action::Read, &*message, flags & !flag::REMOTE_CQ_DATA)),
    write: slot!((buffer: Bytes, length: usize, _region: Pointer, to: fi_addr_t, offset: u64,
        key: u64, context: Pointer) => Ok(write(buffer, length, call(to, context), offset, key))),
    writev: slot!((parts: *const iovec, _regions: Descriptors, count: usize, to: fi_addr_t,
        offset: u64, key: u64, context: Pointer) => Parts::many(parts, count)
            .map(|parts| transfer(Action::Write, parts, call(to, context), offset, key))),
    writemsg: slot!((message: *const fi_msg_rma, flags: u64)
        => described(Action::Write, &*message, flags)),
    writedata: slot!((buffer: Bytes, length: usize, _region: Pointer, data: u64, to: fi_addr_t,
        offset: u64, key: u64, context: Pointer)
        => Ok(write(buffer, length, Call { data: Some(data), ..call(to, context) }, offset, key))),
    inject: slot!((buffer: Bytes, length: usize, to: fi_addr_t, offset: u64, key: u64)
        => Ok(injected(write(buffer, length, call(to, null_mut()), offset, key)))),
    injectdata: slot!((buffer: Bytes, length: usize, data: u64, to: fi_addr_t, offset: u64,
        key: u64) => Ok(injected(
            write(buffer, length, Call { data: Some(data), ..call(to, null_mut()) }, offset, key)))),
};

pub static ATOMICS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: slot!((operands: Bytes, count: usize, _region: Pointer, to: fi_addr_t, offset: u64,
        key: u64, datatype: fi_datatype, operator: fi_op, context: Pointer)
        => Arrays::single(count, operands, null(), null_mut())
            .access(Atomic { form: Form::Plain, datatype, operator }, call(to, context), offset, key)),
    writev: slot!((operands: *const fi_ioc, _regions: Descriptors, count: usize, to: fi_addr_t,
        offset: u64, key: u64, datatype: fi_datatype, operator: fi_op, context: Pointer)
        => Arrays::Listed([(operands, count), NONE, NONE])
            .access(Atomic { form: Form::Plain, datatype, operator }, call(to, context), offset, key)),
    writemsg: slot!((message: *const fi_msg_atomic, flags: u64)
        => described_atomic(Form::Plain, &*message, NONE, NONE, flags)),
    inject: slot!((operands: Bytes, count: usize, to: fi_addr_t, offset: u64, key: u64,
        datatype: fi_datatype, operator: fi_op) => Arrays::single(count, operands, null(), null_mut())
            .access(Atomic { form: Form::Plain, datatype, operator }, call(to, null_mut()), offset, key)
            .map(injected)),
    readwrite: slot!((operands: Bytes, count: usize, _region: Pointer, results: Pointer,
        _result_region: Pointer, to: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype,
        operator: fi_op, context: Pointer) => Arrays::single(count, operands, null(), results)
            .access(Atomic { form: Form::Fetch, datatype, operator }, call(to, context), offset, key)),
    readwritev: slot!((operands: *const fi_ioc, _regions: Descriptors, count: usize,
        results: *mut fi_ioc, _result_regions: Descriptors, result_count: usize, to: fi_addr_t,
        offset: u64, key: u64, datatype: fi_datatype, operator: fi_op, context: Pointer)
        => Arrays::Listed([(operands, count), NONE, (results, result_count)])
            .access(Atomic { form: Form::Fetch, datatype, operator }, call(to, context), offset, key)),
    readwritemsg: slot!((message: *const fi_msg_atomic, results: *mut fi_ioc,
        _result_regions: Descriptors, result_count: usize, flags: u64)
        => described_atomic(Form::Fetch, &*message, NONE, (results, result_count), flags)),
    compwrite: slot!((operands: Bytes, count: usize, _region: Pointer, comparands: Bytes,
        _comparand_region: Pointer, results: Pointer, _result_region: Pointer, to: fi_addr_t,
        offset: u64, key: u64, datatype: fi_datatype, operator: fi_op, context: Pointer)
        => Arrays::single(count, operands, comparands, results)
            .access(Atomic { form: Form::Compare, datatype, operator }, call(to, context), offset, key)),
    compwritev: slot!((operands: *const fi_ioc, _regions: Descriptors, count: usize,
        comparands: *const fi_ioc, _comparand_regions: Descriptors, comparand_count: usize,
        results: *mut fi_ioc, _result_regions: Descriptors, result_count: usize, to: fi_addr_t,
        offset: u64, key: u64, datatype: fi_datatype, operator: fi_op, context: Pointer)
        => Arrays::Listed([(operands, count), (comparands, comparand_count), (results, result_count)])
            .access(Atomic { form: Form::Compare, datatype, operator }, call(to, context), offset, key)),
    compwritemsg: slot!((message: *const fi_msg_atomic, comparands: *const fi_ioc,
        _comparand_regions: Descriptors, comparand_count: usize, results: *mut fi_ioc,
        _result_regions: Descriptors, result_count: usize, flags: u64) => described_atomic(
            Form::Compare, &*message, (comparands, comparand_count), (results, result_count), flags)),
    writevalid: Some(most_elements::<0>),
    readwritevalid: Some(most_elements::<FI_FETCH_ATOMIC>),
    compwritevalid: Some(most_elements::<FI_COMPARE_ATOMIC>),
};

fn transfer(action: Action, parts: Parts<MOST_PARTS>, call: Call, offset: u64, key: u64) -> Access {
    let none = Parts::NONE;
    let (operands, results) = if action == Action::Read { (none, parts) } else { (parts, none) };
    let (comparands, room, is_injected) = (none, None, false);
    Access { call, action, key, offset, operands, comparands, results, room, is_injected }
}

fn write(buffer: Bytes, length: usize, call: Call, offset: u64, key: u64) -> Access {
    transfer(Action::Write, Parts::one(buffer, length), call, offset, key)
}

fn injected(access: Access) -> Access {
    Access { is_injected: true, ..access }
}

/// # Safety
/// There are `count` of them.
unsafe fn only<T: Copy>(targets: *const T, count: usize) -> Result<T> {
    // SAFETY: the caller's promise.
    if count == 1 { Ok(unsafe { targets.read() }) } else { Err(Error::INVALID) }
}

/// # Safety
/// The message has the parts and targets that it says.
unsafe fn described(action: Action, message: &fi_msg_rma, flags: u64) -> Result<Access> {
    // SAFETY: the caller's promise.
    let (parts, target) = unsafe {
        let parts = Parts::many(message.msg_iov, message.iov_count)?;
        (parts, only(message.rma_iov, message.rma_iov_count)?)
    };
    let call = flagged(call(message.addr, message.context), message.data, flags);
    Ok(Access { room: Some(target.len), ..transfer(action, parts, call, target.addr, target.key) })
}

/// The parts of an array, and how many they are.
type List = (*const fi_ioc, usize);
const NONE: List = (null(), 0);

/// The operands, comparands and results of an atomic operation.
enum Arrays {
    Single([fi_ioc; 3]),
    Listed([List; 3]),
}

impl Arrays {
    fn single(count: usize, operands: Bytes, comparands: Bytes, results: Pointer) -> Self {
        let array = |addr: Pointer| fi_ioc { addr, count: if addr.is_null() { 0 } else { count } };
        Self::Single([operands.cast_mut(), comparands.cast_mut(), results].map(array))
    }

    /// # Safety
    /// Each list has the parts that it says.
    unsafe fn access(&self, atomic: Atomic, call: Call, offset: u64, key: u64) -> Result<Access> {
        let size = atomic.limits()?.size;
        let mut lists = match self {
            Self::Single(arrays) => arrays.each_ref().map(|array| (&raw const *array, 1)),
            Self::Listed(lists) => *lists,
        };
        if atomic.operator == FI_ATOMIC_READ {
            lists[0] = NONE;
        }
        // SAFETY: the caller's promise.
        let [operands, comparands, results] =
            lists.map(|(parts, count)| unsafe { Parts::arrays(parts, count, size) });
        let access = transfer(Action::Atomic(atomic), operands?, call, offset, key);
        Ok(Access { comparands: comparands?, results: results?, ..access })
    }
}

/// # Safety
/// The message and the lists have the parts that they say.
unsafe fn described_atomic(
    form: Form,
    message: &fi_msg_atomic,
    comparands: List,
    results: List,
    flags: u64,
) -> Result<Access> {
    let atomic = Atomic { form, datatype: message.datatype, operator: message.op };
    let call = flagged(call(message.addr, message.context), message.data, flags);
    let arrays = Arrays::Listed([(message.msg_iov, message.iov_count), comparands, results]);
    // SAFETY: the caller's promise.
    unsafe {
        let target = only(message.rma_iov, message.rma_iov_count)?;
        let room = Some(target.count.saturating_mul(atomic.limits()?.size));
        Ok(Access { room, ..arrays.access(atomic, call, target.addr, target.key)? })
    }
}

fn limits(datatype: fi_datatype, operator: fi_op, flags: u64) -> Result<fi_atomic_attr> {
    let form = match flags {
        0 => Form::Plain,
        FI_FETCH_ATOMIC => Form::Fetch,
        FI_COMPARE_ATOMIC => Form::Compare,
        _ if flags & flag::TAGGED != 0 => return Err(Error::NO_SUCH_OPERATION),
        _ => return Err(Error::BAD_FLAGS),
    };
    Atomic { form, datatype, operator }.limits()
}

unsafe extern "C" fn most_elements<const FLAGS: u64>(
    _endpoint: *mut fid_ep,
    datatype: fi_datatype,
    operator: fi_op,
    place: *mut usize,
) -> c_int {
    // SAFETY: `place` is for the result.
    status(limits(datatype, operator, FLAGS).map(|limits| unsafe { place.write(limits.count) }))
}

pub unsafe extern "C" fn query_atomic(
    _domain: *mut fid_domain,
    datatype: fi_datatype,
    operator: fi_op,
    place: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    // SAFETY: `place` is null or for the result.
    let place = unsafe { place.as_mut() };
    status(
        limits(datatype, operator, flags)
            .map(|limits| place.into_iter().for_each(|it| *it = limits)),
    )
}
