//! fi_cntr(3).

use std::ffi::{c_int, c_void};

use super::{closed_by, free, hand_out, has_no_wait_object, header, own, table, wait};
use crate::node::{self, Node};
use crate::sys::*;
use crate::tables::Counter;

static BASIC: fi_ops = closed_by(free::<fid_cntr, usize>);

static OPERATIONS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read::<false>),
    readerr: Some(read::<true>),
    add: Some(add::<false>),
    adderr: Some(add::<true>),
    set: Some(set::<false>),
    seterr: Some(set::<true>),
    wait: Some(wait_for),
};

pub unsafe extern "C" fn open(
    _domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    place: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the attributes are valid.
    let fi_cntr_attr { events, wait_obj, .. } = unsafe { *attributes };
    if events != FI_CNTR_EVENTS_COMP || !has_no_wait_object(wait_obj) {
        return status(Err(Error::UNSUPPORTED));
    }
    let index = node::with(|node| {
        node.link.tables.counters.push(Counter::default());
        node.link.tables.counters.len() - 1
    });
    let counter = fid_cntr { fid: header(FI_CLASS_CNTR, context, &BASIC), ops: table(&OPERATIONS) };
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, counter, index) }
}

fn value<const ERRORS: bool>(node: &mut Node, index: usize) -> &mut u64 {
    let counter = &mut node.link.tables.counters[index];
    if ERRORS { &mut counter.errors } else { &mut counter.successes }
}

unsafe extern "C" fn read<const ERRORS: bool>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the counter is ours.
    let index = unsafe { own(counter) };
    node::with(|node| {
        node.progress();
        *value::<ERRORS>(node, index)
    })
}

unsafe extern "C" fn add<const ERRORS: bool>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: the counter is ours.
    let index = unsafe { own(counter) };
    node::with(|node| *value::<ERRORS>(node, index) += amount);
    0
}

unsafe extern "C" fn set<const ERRORS: bool>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: the counter is ours.
    let index = unsafe { own(counter) };
    node::with(|node| *value::<ERRORS>(node, index) = amount);
    0
}

unsafe extern "C" fn wait_for(counter: *mut fid_cntr, threshold: u64, timeout_ms: c_int) -> c_int {
    // SAFETY: the counter is ours.
    let index: usize = unsafe { own(counter) };
    let look = |node: &mut Node| node.link.tables.counters[index];
    let errors = node::with(look).errors;
    let outcome = |now: Counter| match now {
        _ if now.successes >= threshold => Ok(()),
        _ if now.errors != errors => Err(Error::ERROR_WAITING),
        _ => Err(Error::TIMED_OUT),
    };
    wait(timeout_ms, |node| outcome(look(node)) != Err(Error::TIMED_OUT));
    status(outcome(node::with(look)))
}
