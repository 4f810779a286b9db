//! The libfabric provider and its links.

use std::ffi::c_void;
use std::io;
use std::os::fd::OwnedFd;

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

/// What `fi_prov_ini` returns.
pub fn provider() -> *mut c_void {
    std::ptr::null_mut()
}

/// The size of a node's shared memory.
pub fn shared_memory_bytes(ranks: u32) -> u64 {
    u64::from(ranks) << 20
}

/// Makes this process a rank of a job. `snapshot` returns new wiring in a restored process.
pub fn join(_wiring: Wiring<'_>, _snapshot: fn(u32) -> Option<Wiring<'static>>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Snapshots `epoch` now, or as soon as the provider can. Safe in a signal handler.
pub fn request_snapshot(_epoch: u32) {}

/// Whether an endpoint has been enabled.
pub fn is_in_use() -> bool {
    false
}

/// Stands in for an MPI's `sched_yield` in its wait loop.
pub fn yield_processor() {}
