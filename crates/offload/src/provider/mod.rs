//! Another libfabric provider, used by the strictest rules of `verbs`, `cxi` and `efa`.

mod endpoint;
mod library;

use std::ffi::c_int;

pub use endpoint::{Address, Completion, Endpoint};
pub use library::{Library, Offer};

/// From `rdma/fabric.h`: what only a caller of providers needs.
mod constant {
    use super::c_int;

    /// 1.17, whose structures the bindings describe, would shut out older libraries for nothing.
    pub const VERSION: u32 = 1 << 16 | 9;
    pub const SOURCE: u64 = 1 << 57;
    pub const CONTEXT: u64 = 1 << 59;
    pub const CONTEXT2: u64 = 1 << 52;
    pub const MR_LOCAL: c_int = 1 << 2;
    pub const MR_VIRT_ADDR: c_int = 1 << 4;
    pub const MR_ALLOCATED: c_int = 1 << 5;
    pub const MR_PROV_KEY: c_int = 1 << 6;
    pub const MR_ENDPOINT: c_int = 1 << 9;
    /// `FI_SOCKADDR`, `FI_SOCKADDR_IN` and `FI_SOCKADDR_IN6`.
    pub const IP_FORMATS: [u32; 3] = [1, 2, 3];
}
