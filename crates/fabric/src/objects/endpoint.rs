//! fi_endpoint(3) and fi_cm(3).

use std::ffi::{c_int, c_void};

use belay_protocol::Port;

use super::address_vector::write_name;
use super::completion_queue::Queue;
use super::domain::Domain;
use super::info::MOST_ENDPOINTS;
use super::{
    closed_by, free, hand_out, header, messages, one_sided, own, table, unsupported, wait,
};
use crate::node::{self, Node};
use crate::rma::SERVICE_ENDPOINTS;
use crate::settings;
use crate::sys::*;
use crate::tables::{Direction, Endpoint};

const DEFAULT_MIN_MULTI_RECEIVE_BYTES: usize = 64;
/// A rank that waits to exit says so this often, since only a write finds a connection whose far
/// end has vanished.
const REMINDER_MS: c_int = 1000;

static BASIC: fi_ops = fi_ops { bind: Some(bind), control: Some(control), ..closed_by(close) };

static OPERATIONS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(get_option),
    setopt: Some(set_option),
    tx_ctx: unsupported(),
    rx_ctx: unsupported(),
    rx_size_left: unsupported(),
    tx_size_left: unsupported(),
};

static CONNECTIONS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    getname: Some(get_name),
    setname: unsupported(),
    getpeer: unsupported(),
    connect: unsupported(),
    listen: unsupported(),
    accept: unsupported(),
    reject: unsupported(),
    shutdown: unsupported(),
    join: unsupported(),
};

/// Serves as the table of collectives, which it is longer than.
#[repr(C)]
struct Refusals {
    size: usize,
    slots: [Option<extern "C" fn() -> isize>; 16],
}

const _: () = assert!(size_of::<Refusals>() >= size_of::<fi_ops_collective>());

static REFUSALS: Refusals = Refusals { size: size_of::<Refusals>(), slots: [unsupported(); 16] };

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    place: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    let direction =
        |flags: Option<u64>| Direction { flags: flags.unwrap_or(0), ..Default::default() };
    // SAFETY: the domain is ours, `info` is valid, and its attributes are null or valid.
    let mut endpoint = unsafe {
        Endpoint {
            is_open: true,
            is_directed: (*info).caps & flag::DIRECTED_RECV != 0,
            has_rma: (*info).caps & (flag::RMA | flag::ATOMIC) != 0,
            domain: own::<_, Domain>(domain).number,
            sending: direction((*info).tx_attr.as_ref().map(|attributes| attributes.op_flags)),
            receiving: direction((*info).rx_attr.as_ref().map(|attributes| attributes.op_flags)),
            min_multi_receive_bytes: DEFAULT_MIN_MULTI_RECEIVE_BYTES,
            ..Endpoint::default()
        }
    };
    if !settings::confirms_sends_by_default() {
        endpoint.sending.flags &= !flag::DELIVERY_COMPLETE;
    }
    let Some(number) = node::with(|node| add(node, endpoint)) else {
        return status(Err(Error::BUSY));
    };
    let endpoint = fid_ep {
        fid: header(FI_CLASS_EP, context, &BASIC),
        ops: table(&OPERATIONS),
        cm: table(&CONNECTIONS),
        msg: table(&messages::UNTAGGED),
        tagged: table(&messages::TAGGED),
        rma: table(&one_sided::RMA),
        atomic: table(&one_sided::ATOMICS),
        collective: table(&REFUSALS).cast(),
    };
    // SAFETY: `place` is for the result.
    unsafe { hand_out(place, endpoint, number) }
}

/// Prefers a new number, which no late message for a closed endpoint can carry.
fn add(node: &mut Node, endpoint: Endpoint) -> Option<u8> {
    if endpoint.has_rma {
        node.start_rma();
    }
    let (endpoints, first) = (&mut node.link.tables.endpoints, usize::from(SERVICE_ENDPOINTS));
    let index = if endpoints.len() < first + MOST_ENDPOINTS {
        endpoints.resize_with(endpoints.len().max(first) + 1, Endpoint::default);
        endpoints.len() - 1
    } else {
        first + endpoints[first..].iter().position(|endpoint| !endpoint.is_open)?
    };
    endpoints[index] = endpoint;
    let number = u8::try_from(index).ok()?;
    node.engine.forget(number);
    node.engine.set_closed(&mut node.link, false);
    node.dispatch_replies();
    Some(number)
}

/// # Safety
/// `endpoint` is an open endpoint of this provider.
unsafe fn with<T>(endpoint: *mut fid, action: impl FnOnce(&mut Endpoint) -> T) -> T {
    // SAFETY: the caller's promise.
    let number: u8 = unsafe { own(endpoint.cast::<fid_ep>()) };
    node::with(|node| action(&mut node.link.tables.endpoints[usize::from(number)]))
}

unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
    // SAFETY: the endpoint is ours.
    let number: u8 = unsafe { own(endpoint.cast::<fid_ep>()) };
    let was_last = node::with(|node| {
        node.engine.forget(number);
        node.abandon_accesses(number);
        let endpoints = &mut node.link.tables.endpoints;
        endpoints[usize::from(number)] = Endpoint::default();
        let was_last = endpoints.iter().all(|endpoint| !endpoint.is_open);
        node.engine.set_closed(&mut node.link, was_last);
        node.dispatch_replies();
        was_last
    });
    if was_last {
        // The process may exit next, and then no image would hold its unacknowledged frames.
        while !wait(REMINDER_MS, |node| node.engine.is_settled(&node.link)) {
            node::with(|node| node.engine.set_closed(&mut node.link, true));
        }
        node::with(|node| node.show_counters());
    }
    // SAFETY: the caller is done with it.
    unsafe { free::<fid_ep, u8>(endpoint) }
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    let bind = |endpoint: &mut Endpoint| {
        if endpoint.is_enabled {
            return Err(Error::BAD_STATE);
        }
        let directions =
            [(flag::SEND, &mut endpoint.sending), (flag::RECV, &mut endpoint.receiving)];
        let chosen = directions.into_iter().filter(|(flag, _)| flags & flag != 0);
        // SAFETY: `other` is an object of this provider, and its class says which.
        unsafe {
            match u32::try_from((*other).fclass) {
                Ok(FI_CLASS_AV) => endpoint.address_vector = Some(own(other.cast::<fid_av>())),
                Ok(FI_CLASS_CQ) => chosen.for_each(|(_, direction)| {
                    direction.queue = Some(own::<_, Queue>(other.cast::<fid_cq>()).index);
                    direction.is_selective = flags & flag::SELECTIVE_COMPLETION != 0;
                }),
                Ok(FI_CLASS_CNTR) => {
                    let counter = Some(own(other.cast::<fid_cntr>()));
                    chosen.for_each(|(_, direction)| direction.counter = counter);
                    let accesses = [
                        (flag::READ, &mut endpoint.local_accesses.reads),
                        (flag::WRITE, &mut endpoint.local_accesses.writes),
                        (flag::REMOTE_READ, &mut endpoint.remote_accesses.reads),
                        (flag::REMOTE_WRITE, &mut endpoint.remote_accesses.writes),
                    ];
                    let chosen = accesses.into_iter().filter(|(flag, _)| flags & flag != 0);
                    chosen.for_each(|(_, place)| *place = counter);
                }
                // An endpoint without connections has no events.
                Ok(FI_CLASS_EQ) => {}
                _ => return Err(Error::INVALID),
            }
        }
        Ok(())
    };
    // SAFETY: the endpoint is ours.
    status(unsafe { with(endpoint, bind) })
}

unsafe extern "C" fn control(endpoint: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    let enable = |endpoint: &mut Endpoint| {
        if command.cast_unsigned() != FI_ENABLE {
            return Err(Error::UNSUPPORTED);
        }
        endpoint.address_vector.ok_or(Error::NO_ADDRESS_VECTOR)?;
        endpoint.sending.queue.or(endpoint.receiving.queue).ok_or(Error::NO_QUEUE)?;
        endpoint.is_enabled = true;
        node::mark_in_use();
        Ok(())
    };
    // SAFETY: the endpoint is ours.
    status(unsafe { with(endpoint, enable) })
}

unsafe extern "C" fn cancel(endpoint: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the endpoint is ours.
    let number = unsafe { own(endpoint.cast::<fid_ep>()) };
    node::with(|node| {
        node.engine.cancel(&mut node.link, number, |operation| operation.context == context.addr());
        node.note_activity();
    });
    // An operation that is under way completes as usual, which is no failure of this call.
    0
}

fn check_option(level: c_int, name: c_int, length: usize) -> Result {
    if (level.cast_unsigned(), name.cast_unsigned()) != (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) {
        return Err(Error::NO_OPTION);
    }
    if length < size_of::<usize>() { Err(Error::TOO_SMALL) } else { Ok(()) }
}

unsafe extern "C" fn get_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut usize,
) -> c_int {
    // SAFETY: the endpoint is ours, and `value` has `length` bytes, which is checked to be enough.
    status(unsafe {
        check_option(level, name, *length).map(|()| {
            length.write(size_of::<usize>());
            value
                .cast::<usize>()
                .write(with(endpoint, |endpoint| endpoint.min_multi_receive_bytes));
        })
    })
}

unsafe extern "C" fn set_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the endpoint is ours, and `value` has `length` bytes, which is checked to be enough.
    status(check_option(level, name, length).map(|()| unsafe {
        with(endpoint, |endpoint| endpoint.min_multi_receive_bytes = value.cast::<usize>().read());
    }))
}

unsafe extern "C" fn get_name(
    endpoint: *mut fid,
    buffer: *mut c_void,
    length: *mut usize,
) -> c_int {
    // SAFETY: the endpoint is ours, and `buffer` has `length` bytes.
    unsafe {
        let endpoint = own(endpoint.cast::<fid_ep>());
        let name = node::with(|node| node.link.name(Port { peer: node.link.me(), endpoint }));
        status(write_name(name, buffer, length))
    }
}
