//! Messages between supervisor, agents and ranks.
//!
//! None of them is stored, and all three parties come from one build, so they carry no version.

#![deny(unsafe_code)]

pub mod children;
pub mod cores;
pub mod layout;
pub mod lease;
pub mod limits;
pub mod line;
pub mod link;
pub mod node;
pub mod packet;
pub mod parked;
mod problem;
pub mod processor;
pub mod rank;
pub mod seating;
#[expect(unsafe_code, reason = "it maps memory")]
pub mod staging;
pub mod stream;
pub mod system;

pub use problem::Problem;

/// A process's number in `MPI_COMM_WORLD`.
pub type Rank = u32;

/// Names a node controller while one supervisor lasts. A host that comes back gets a new number.
pub type NodeId = u32;

/// The number of a checkpoint. Zero is the start of the job; numbers are never reused.
pub type Epoch = u32;
