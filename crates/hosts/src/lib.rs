//! Reads host lists and host files, and decides which ranks sit on which host. No I/O.

#![forbid(unsafe_code)]

pub mod allocation;
mod list;
pub mod names;
mod needs;
mod plan;
mod shares;

pub use list::{Host, HostList};
pub use needs::Needs;
pub use plan::{Move, Place, Plan, Stranded};
pub use shares::{Capacity, fill, share};

/// The most hosts in a job.
pub const MAX_HOSTS: usize = 65_536;
/// The most ranks in a job.
pub const MAX_RANKS: u32 = 1 << 20;
/// Far more than one machine can run, and few enough that a slip of the finger does no harm.
pub const MAX_RANKS_ON_HOST: u32 = 4096;
