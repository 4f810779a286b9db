//! The libfabric provider and its links.
//!
//! `objects` is the face that libfabric sees, `link` gives the protocol's engine real memory and
//! real processes, and `node` holds both under one lock. docs/provider.md lists the features.

mod addresses;
mod caller;
mod courier;
mod idle;
mod link;
mod lock;
mod node;
mod objects;
mod processor;
mod rma;
mod settings;
pub mod sys;
mod tables;
mod traffic;

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use belay_control::rank::Placement;
use belay_control::{Epoch, Rank};
use belay_protocol::Layout;

pub use idle::{sleep_lightly, yield_processor};
pub use link::dock;
pub use node::{is_in_use, request_snapshot};
pub use settings::allows_shared_memory;

/// Where a rank stands in one incarnation of its job.
pub struct Wiring<'a> {
    pub placement: Placement,
    pub rank: Rank,
    /// The node's ranks, this one included, in the order of their segments.
    pub neighbours: &'a [Rank],
    /// Zero-filled at first, and [`shared_memory_bytes`] long. It is mapped and closed.
    pub shared_memory: OwnedFd,
    /// To the agent's switchboard, if any peer is reached over TCP.
    pub line: Option<OwnedFd>,
    /// The ranks that had exited in the restored epoch.
    pub exited: &'a [Rank],
}

/// Says whether a descriptor is the provider's, and so no part of an image.
pub type Owns<'a> = &'a dyn Fn(RawFd) -> bool;

/// Images the process for an epoch. It is called with the provider's lock held, perhaps in a signal
/// handler. It returns `None` if the process just goes on, and new wiring in a restored process.
pub type Snapshot = fn(Epoch, Owns<'_>) -> Option<Wiring<'static>>;

/// What `fi_prov_ini` returns.
pub fn provider() -> *mut c_void {
    objects::provider().cast()
}

/// The size of a node's shared memory. Most of it is never touched.
pub fn shared_memory_bytes(ranks: u32, neighbours: usize) -> u64 {
    link::job_layout(ranks).segment_bytes() as u64 * neighbours as u64
}

/// The epoch in which the node's rank number `place` closed its last endpoint, if it has.
pub fn closed_in(shared_memory: impl AsFd, ranks: u32, place: usize) -> Option<Epoch> {
    let (mut state, segment) = ([0; 8], shared_memory_bytes(ranks, place));
    rustix::io::pread(shared_memory, &mut state, segment + Layout::STATE as u64).ok()?;
    Layout::closed_in(u64::from_ne_bytes(state))
}

/// Makes this process a rank of a job. Without this call the provider works alone.
pub fn join(wiring: Wiring<'_>, snapshot: Snapshot) -> io::Result<()> {
    node::join(wiring, snapshot)?;
    courier::start()
}

/// Ends the job, for a cause that a restart would meet again.
fn give_up(why: std::fmt::Arguments<'_>) -> ! {
    complain(why);
    // SAFETY: ends the process without running any of its code.
    unsafe { libc::_exit(1) }
}

/// Says on standard error what libfabric's error numbers cannot. Does not allocate.
fn complain(what: std::fmt::Arguments<'_>) {
    use io::Write;
    let mut line = io::Cursor::new([0; 512]);
    let _ = writeln!(line, "belay: {what}");
    let length = usize::try_from(line.position()).unwrap_or_default();
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..length]);
}
