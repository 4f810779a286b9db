//! The tree of node controllers between a supervisor and its agents.
//!
//! `relay` decides, without I/O; `controller` connects it to its parent, its children and its agent.

#![forbid(unsafe_code)]

mod agent;
mod answer;
mod controller;
mod lines;
mod link;
mod messages;
pub mod relay;
mod tally;

pub use answer::{Answer, Refusal};
pub use controller::{Controller, Crew, News};
pub use lines::CONTROLLER_GONE;
pub use messages::{Down, Line, Loss, Member, Parting, Report, Term, Up};
