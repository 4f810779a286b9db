//! Calls the provider through its tables, as libfabric's inline functions do.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use belay_control::rank::Placement;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::Wiring;
use crate::link::Name;
use crate::sys::*;

/// Calls a slot of one of an object's tables, with the object as its first argument.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $slot:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass live objects, and buffers that outlast their operations.
        unsafe { (*(*$object)$(.$table)+).$slot.unwrap()($object.cast(), $($argument),*) }
    };
}
pub(super) use call;

thread_local! {
    pub static HEAP_CALLS: Cell<usize> = const { Cell::new(0) };
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call is passed on.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn fresh_wiring(incarnation: u32) -> Wiring<'static> {
    let shared_memory = memfd_create(c"test", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&shared_memory, crate::shared_memory_bytes(1, 1)).unwrap();
    let placement = Placement { ranks: 1, incarnation, ..Placement::default() };
    Wiring { placement, rank: 0, neighbours: &[0], shared_memory, line: None, exited: &[] }
}

pub fn get_info(hints: *const fi_info) -> Result<*mut fi_info> {
    let mut info = null_mut();
    // SAFETY: the hints are null or valid.
    let status = unsafe { crate::objects::info::get(0, null(), null(), 0, hints, &mut info) };
    if status == 0 { Ok(info) } else { Err(Error(-status)) }
}

/// Two endpoints of a job of one rank, in which every snapshot is followed by a restore.
pub struct Pair {
    pub sender: Endpoint,
    pub receiver: Endpoint,
    pub domain: *mut fid_domain,
    _turn: MutexGuard<'static, ()>,
}

pub struct Endpoint {
    pub it: *mut fid_ep,
    pub address: fi_addr_t,
    pub vector: *mut fid_av,
    pub counter: *mut fid_cntr,
    queue: *mut fid_cq,
}

impl Pair {
    pub fn open() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static JOIN: Once = Once::new();
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        JOIN.call_once(|| {
            crate::join(fresh_wiring(0), |epoch, _| Some(fresh_wiring(epoch))).unwrap()
        });
        let (mut fabric, mut domain, mut vector) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the attributes and the context are not used.
        unsafe { crate::objects::fabric::open(null_mut(), &mut fabric, null_mut()) };
        assert_eq!(call!(fabric, ops => domain(null_mut(), &mut domain, null_mut())), 0);
        let mut attributes = fi_av_attr::default();
        assert_eq!(call!(domain, ops => av_open(&mut attributes, &mut vector, null_mut())), 0);
        let [sender, receiver] = [(); 2].map(|()| Endpoint::open(domain, vector));
        Self { sender, receiver, domain, _turn: turn }
    }
}

impl Endpoint {
    fn open(domain: *mut fid_domain, vector: *mut fid_av) -> Self {
        let (mut it, mut queue, mut counter) = (null_mut(), null_mut(), null_mut());
        let mut format = fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, ..Default::default() };
        let info = get_info(null()).unwrap();
        let accesses = flag::READ | flag::WRITE | flag::REMOTE_READ | flag::REMOTE_WRITE;
        assert_eq!(call!(domain, ops => endpoint(info, &mut it, null_mut())), 0);
        assert_eq!(call!(domain, ops => cq_open(&mut format, &mut queue, null_mut())), 0);
        assert_eq!(
            call!(domain, ops => cntr_open(&mut Default::default(), &mut counter, null_mut())),
            0
        );
        let enable = || call!(it, fid.ops => control(FI_ENABLE.cast_signed(), null_mut()));
        assert_eq!(enable(), status(Err(Error::NO_ADDRESS_VECTOR)));
        for other in [vector.cast(), queue.cast(), counter.cast()] {
            assert_eq!(call!(it, fid.ops => bind(other, flag::SEND | flag::RECV | accesses)), 0);
        }
        assert_eq!(enable(), 0);
        let mut endpoint = Self { it, address: NO_ADDRESS, vector, counter, queue };
        endpoint.address = endpoint.insert(endpoint.name()).unwrap();
        endpoint
    }

    pub fn name(&self) -> Name {
        let (mut name, mut length) = (std::mem::MaybeUninit::<Name>::uninit(), size_of::<Name>());
        assert_eq!(call!(self.it, cm => getname(name.as_mut_ptr().cast(), &mut length)), 0);
        // SAFETY: the call has filled it.
        unsafe { name.assume_init() }
    }

    pub fn insert(&self, name: Name) -> Option<fi_addr_t> {
        let (name, mut address) = ((&raw const name).cast(), 0);
        let count = call!(self.vector, ops => insert(name, 1, &mut address, 0, null_mut()));
        (count == 1).then_some(address)
    }

    pub fn send(&self, to: &Self, tag: u64, bytes: &[u8]) {
        let (start, length) = (bytes.as_ptr().cast(), bytes.len());
        assert_eq!(
            call!(self.it, tagged => send(start, length, null_mut(), to.address, tag, null_mut())),
            0
        );
    }

    pub fn receive(&self, from: fi_addr_t, tag: u64, buffer: &mut [u8], flags: u64) -> isize {
        let part = part(buffer);
        let message = fi_msg_tagged {
            msg_iov: &part,
            iov_count: 1,
            addr: from,
            tag,
            context: CONTEXT,
            ..Default::default()
        };
        call!(self.it, tagged => recvmsg(&message, flags))
    }

    /// The next completion, successful or not. Both endpoints move whichever queue is read.
    pub fn next(&self) -> Option<fi_cq_err_entry> {
        let mut entry = fi_cq_err_entry::default();
        for _ in 0..100 {
            if call!(self.queue, ops => read((&raw mut entry).cast(), 1)) == 1
                || call!(self.queue, ops => readerr(&mut entry, 0)) == 1
            {
                return Some(entry);
            }
        }
        None
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        call!(self.it, fid.ops => close());
    }
}

pub const CONTEXT: *mut c_void = 0x1234 as _;

pub fn part(bytes: &mut [u8]) -> iovec {
    iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }
}
