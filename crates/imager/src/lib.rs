//! Describes a parked rank, and plans its restoration.
//!
//! This is the agent's half of imaging. It reads `/proc` and decides, in ordinary Rust; the rank
//! and the restorer only follow instructions.

pub mod capture;
mod peer;
pub mod proc;
pub mod processor;
pub mod restore;
mod staging;
pub mod stamps;

pub use staging::Staging;

const HUGE_PAGE_BYTES: u64 = belay_control::staging::HUGE_PAGE_BYTES as u64;

/// Every size here is an address or a part of memory, on a 64-bit machine.
fn size(bytes: u64) -> usize {
    usize::try_from(bytes).expect("addresses have 64 bits")
}
