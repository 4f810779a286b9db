//! Recognises MPI libraries and knows their settings.

#![forbid(unsafe_code)]

mod elf;
mod forwarder;
mod installed;
mod launch;
mod library;
pub mod pmix;
mod program;
pub mod settings;
mod surroundings;

pub use installed::installed_mpis;
pub use launch::{Launch, named_mpi, plan_launch, write_once};
pub use library::{Family, Library};

/// Sent by a rank to its PMI-1 server on leaving `MPI_Init`: barriers no longer wait for others.
pub const PMI1_INITIALISED: &str = "cmd=belay_initialised\n";
