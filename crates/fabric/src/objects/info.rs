//! What the provider offers: fi_getinfo(3).

use std::ffi::{CStr, c_char, c_int};

use super::{NAME, version};
use crate::link::PROTOCOL_VERSION;
use crate::rma::{INLINE_BYTES, SERVICE_ENDPOINTS};
use crate::sys::*;

pub const INJECT_BYTES: usize = 256;
pub const MOST_PARTS: usize = 4;
pub const MOST_ENDPOINTS: usize = 256 - SERVICE_ENDPOINTS as usize;
/// Queues grow as needed; this is only what callers size their own pools by.
const QUEUE_DEPTH: usize = 1 << 16;

const MESSAGES: u64 = flag::MSG | flag::TAGGED;
const ONE_SIDED: u64 = flag::RMA | flag::ATOMIC;
const KINDS: u64 = MESSAGES | ONE_SIDED;
const DIRECTIONS: u64 = flag::SEND | flag::RECV;
const LOCAL_ACCESSES: u64 = flag::READ | flag::WRITE;
const REMOTE_ACCESSES: u64 = flag::REMOTE_READ | flag::REMOTE_WRITE;
const ACCESSES: u64 = LOCAL_ACCESSES | REMOTE_ACCESSES;
/// MPI is told that each rank is a node, so to it all communication is remote.
const ALWAYS: u64 = flag::MULTI_RECV | flag::LOCAL_COMM | flag::REMOTE_COMM;
const CAPABILITIES: u64 =
    KINDS | DIRECTIONS | ACCESSES | ALWAYS | flag::DIRECTED_RECV | flag::RMA_EVENT;
/// Among reads, writes and atomics, up to the size that travels inside a request.
const ACCESS_ORDERS: u64 = (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW) as u64
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);
const ORDERS: u64 = flag::ORDER_SAS | ACCESS_ORDERS;
/// Set when a utility provider such as `ofi_rxd` looks for something to stack itself on.
const FOR_UTILITY_PROVIDER: u64 = 1 << 59;
/// Later versions of libfabric read fields beyond the ends of the structures that we know.
const GROWTH_BYTES: usize = 256;

/// The caller's hints, with zeros for those that it left out.
#[derive(Default)]
struct Hints {
    info: fi_info,
    sending: fi_tx_attr,
    receiving: fi_rx_attr,
    endpoint: fi_ep_attr,
    domain: fi_domain_attr,
    fabric: fi_fabric_attr,
}

pub unsafe extern "C" fn get(
    interface: u32,
    _node: *const c_char,
    _service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    place: *mut *mut fi_info,
) -> c_int {
    // SAFETY: each pointer of the hints is null or valid, and `place` may be written.
    unsafe {
        let mut hints = hints.as_ref().map_or_else(Hints::default, |info| Hints {
            info: *info,
            sending: info.tx_attr.as_ref().copied().unwrap_or_default(),
            receiving: info.rx_attr.as_ref().copied().unwrap_or_default(),
            endpoint: info.ep_attr.as_ref().copied().unwrap_or_default(),
            domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
            fabric: info.fabric_attr.as_ref().copied().unwrap_or_default(),
        });
        if interface < version(1, 5) && hints.domain.mr_mode == 0 {
            hints.domain.mr_mode = FI_MR_SCALABLE.cast_signed();
        }
        let is_ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
        let is_named = is_ours(hints.domain.name) && is_ours(hints.fabric.name);
        if flags & FOR_UTILITY_PROVIDER != 0 || !is_named || !can_meet(&hints) {
            return status(Err(Error::NO_DATA));
        }
        place.write(offer(&hints));
    }
    0
}

fn can_meet(Hints { info, sending, receiving, endpoint, domain, .. }: &Hints) -> bool {
    (info.caps | sending.caps | receiving.caps | domain.caps) & !CAPABILITIES == 0
        && info.addr_format == 0
        && matches!(endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM)
        && endpoint.tx_ctx_cnt.max(endpoint.rx_ctx_cnt) <= 1
        && (sending.msg_order | receiving.msg_order) & !ORDERS == 0
        && sending.rma_iov_limit <= 1
        && [endpoint.max_order_raw_size, endpoint.max_order_war_size, endpoint.max_order_waw_size]
            .iter()
            .all(|size| *size <= INLINE_BYTES)
        && sending.comp_order | receiving.comp_order == 0
        && sending.inject_size <= INJECT_BYTES
        && sending.iov_limit.max(receiving.iov_limit) <= MOST_PARTS
        && domain.cq_data_size <= size_of::<u64>()
        && domain.data_progress != FI_PROGRESS_AUTO
}

fn offer(hints: &Hints) -> *mut fi_info {
    let asked = if hints.info.caps == 0 { CAPABILITIES } else { hints.info.caps };
    let all_unless_chosen = |group| if asked & group == 0 { group } else { 0 };
    let kinds = asked & KINDS | all_unless_chosen(KINDS);
    let modifiers = |kind, group| if kinds & kind == 0 { 0 } else { all_unless_chosen(group) };
    let caps =
        asked | kinds | ALWAYS | modifiers(MESSAGES, DIRECTIONS) | modifiers(ONE_SIDED, ACCESSES);
    let or = |hint: u32, default| if hint == 0 { default } else { hint };
    // SAFETY: it is a C string.
    let name = || unsafe { libc::strdup(NAME.as_ptr()) };
    allocate(fi_info {
        caps,
        tx_attr: allocate(fi_tx_attr {
            caps: caps & (KINDS | flag::SEND | LOCAL_ACCESSES),
            op_flags: hints.sending.op_flags,
            msg_order: ORDERS,
            inject_size: INJECT_BYTES,
            size: QUEUE_DEPTH,
            iov_limit: MOST_PARTS,
            rma_iov_limit: 1,
            ..Default::default()
        }),
        rx_attr: allocate(fi_rx_attr {
            caps: caps & !(flag::SEND | LOCAL_ACCESSES | flag::LOCAL_COMM | flag::REMOTE_COMM),
            op_flags: hints.receiving.op_flags,
            msg_order: ORDERS,
            size: QUEUE_DEPTH,
            iov_limit: MOST_PARTS,
            ..Default::default()
        }),
        ep_attr: allocate(fi_ep_attr {
            type_: FI_EP_RDM,
            protocol_version: PROTOCOL_VERSION,
            max_msg_size: isize::MAX.cast_unsigned(),
            max_order_raw_size: INLINE_BYTES,
            max_order_war_size: INLINE_BYTES,
            max_order_waw_size: INLINE_BYTES,
            // All 64 bits are matched; alternating ones say that any division into fields will do.
            mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        }),
        domain_attr: allocate(fi_domain_attr {
            name: name(),
            threading: or(hints.domain.threading, FI_THREAD_SAFE),
            control_progress: or(hints.domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            av_type: or(hints.domain.av_type, FI_AV_TABLE),
            // The two old modes are choices; the newer bits only allow what is not needed.
            mr_mode: hints.domain.mr_mode & (FI_MR_BASIC | FI_MR_SCALABLE).cast_signed(),
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: 2 * MOST_ENDPOINTS,
            cntr_cnt: 2 * MOST_ENDPOINTS,
            ep_cnt: MOST_ENDPOINTS,
            tx_ctx_cnt: MOST_ENDPOINTS,
            rx_ctx_cnt: MOST_ENDPOINTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            mr_iov_limit: 1,
            mr_cnt: QUEUE_DEPTH,
            caps: flag::LOCAL_COMM | flag::REMOTE_COMM,
            ..Default::default()
        }),
        // libfabric adds the provider's name and version.
        fabric_attr: allocate(fi_fabric_attr { name: name(), ..Default::default() }),
        ..Default::default()
    })
}

/// Moves `value` to memory that `fi_freeinfo` can free.
fn allocate<T>(value: T) -> *mut T {
    // SAFETY: `calloc` aligns for any C type, and the result is checked before it is written.
    unsafe {
        let place = libc::calloc(1, size_of::<T>() + GROWTH_BYTES).cast::<T>();
        assert!(!place.is_null(), "out of memory");
        place.write(value);
        place
    }
}
