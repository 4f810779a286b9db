//! Frames, matching, credits, epochs and recovery, without I/O.
//!
//! An [`Engine`] is one rank's side of the protocol. It reaches memory and other processes only
//! through a [`Machine`]: the provider's is the real one, and the simulator's is a model.
//! docs/protocol.md explains the rules.

#![forbid(unsafe_code)]

#[cfg(test)]
mod checks;
mod counters;
mod credit;
mod engine;
mod epoch;
mod frame;
mod layout;
mod machine;
mod mailbox;
mod matching;
mod message;
mod note;
mod queue;
mod ring;
mod safeguard;
#[cfg(test)]
mod simulator;
mod spare;
mod writer;

pub use counters::{Class, Counters, Tally};
pub use engine::{Engine, NoRoom};
pub use epoch::Epoch;
pub use layout::{Geometry, Layout};
pub use machine::{Address, Machine, News, Peer, Refused};
pub use message::{Completion, Envelope, Outcome, Port, Receive, Region, Selector, Send};
