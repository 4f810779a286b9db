//! Runs a job: decides when it checkpoints, commits and rolls back, and keeps its directory.
//!
//! `machine` decides, without I/O; `driver` connects it to the agent, the disk and the terminal.

#![deny(unsafe_code)]

mod batch;
mod directory;
mod driver;
mod examine;
mod fleet;
mod input;
mod inspect;
mod machine;
mod output;
mod payload;
mod process;
mod remote;
mod session;
mod settings;
mod signals;
mod space;
mod start;
mod windows;
mod words;

pub use batch::{abandoned, resume, run, stand_sentinel};
pub use belay_hosts::MAX_RANKS;
pub use directory::JobDirectory;
pub use directory::history::{CheckpointEntry, RecoveryEntry};
pub use directory::records::RankStatus;
pub use examine::{Check, Findings, Verdict, examine};
pub use fleet::{NodeSpeed, Placing, Speeds, measure_speeds, serve_node, working_site};
pub use inspect::{Cleaned, Report, Status, clean, report, status};
pub use machine::{Every, Request, State};
pub use payload::Payload;
pub use remote::ask;
pub use settings::Options;
pub use signals::survive_file_size_limit;
pub use words::Bytes;

/// The exit code of a job that stopped with a checkpoint: `EX_TEMPFAIL`.
pub const EXIT_STOPPED: u8 = 75;
