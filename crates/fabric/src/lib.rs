//! The libfabric provider and its links.
//!
//! `objects` is the face that libfabric sees, `link` gives the protocol's engine real memory and
//! real processes, and `node` holds both under one lock. docs/provider.md lists the features.

mod caller;
mod idle;
mod link;
mod lock;
mod node;
mod objects;
mod processor;
mod settings;
mod sys;
mod tables;

use std::ffi::c_void;
use std::io;
use std::os::fd::OwnedFd;

pub use idle::yield_processor;
pub use node::{is_in_use, request_snapshot};

/// Where a rank stands in one incarnation of its job.
pub struct Wiring<'a> {
    pub token: u64,
    pub rank: u32,
    pub ranks: u32,
    pub incarnation: u32,
    pub shares_cores: bool,
    /// Zero-filled at first, and [`shared_memory_bytes`] long. It is mapped and closed.
    pub shared_memory: OwnedFd,
    /// The ranks that had exited in the restored epoch.
    pub exited: &'a [u32],
}

/// Images the process for an epoch. It is called with the provider's lock held, perhaps in a signal
/// handler. It returns `None` if the process just goes on, and new wiring in a restored process.
pub type Snapshot = fn(epoch: u32) -> Option<Wiring<'static>>;

/// What `fi_prov_ini` returns.
pub fn provider() -> *mut c_void {
    objects::provider().cast()
}

/// The size of a node's shared memory. Most of it is never touched.
pub fn shared_memory_bytes(ranks: u32) -> u64 {
    link::job_layout(ranks).segment_bytes() as u64 * u64::from(ranks)
}

/// Makes this process a rank of a job. Without this call the provider works alone.
pub fn join(wiring: Wiring<'_>, snapshot: Snapshot) -> io::Result<()> {
    node::join(wiring, snapshot)
}

/// Says on standard error what libfabric's error numbers cannot. Does not allocate.
fn complain(what: std::fmt::Arguments<'_>) {
    use io::Write;
    let mut line = io::Cursor::new([0; 512]);
    let _ = writeln!(line, "belay: {what}");
    let length = usize::try_from(line.position()).unwrap_or_default();
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..length]);
}
