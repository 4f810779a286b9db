//! Recognises MPI libraries and knows their settings.

#![deny(unsafe_code)]

pub mod collectives;
mod container;
mod elf;
mod forwarder;
mod installed;
mod launch;
mod library;
mod parts;
pub mod pmix;
mod product;
mod program;
pub mod settings;
mod substitute;
mod surroundings;
pub mod windows;
#[allow(unsafe_code, reason = "it calls the MPI")]
pub mod world;

pub use installed::installed_mpis;
pub use launch::{Launch, named_mpi, plan_launch};
pub use library::{Family, Library};
pub use substitute::write_once;

/// Sent by a rank to its PMI-1 server on leaving `MPI_Init`: barriers no longer wait for others.
pub const PMI1_INITIALISED: &str = "cmd=belay_initialised\n";
