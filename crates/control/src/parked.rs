//! The two conversations in which a process follows its agent's instructions: while it is parked
//! for a snapshot, and while it is taken over. No message to or from a parked rank allocates.

use serde::{Deserialize, Serialize};

/// How many items travel in one instruction.
pub const BATCH: usize = 32;
/// Holds any message of this module.
pub const MESSAGE_BYTES: usize = 1 << 10;

/// What only the rank can tell about itself; it follows [`crate::rank::Request::Parked`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Introduction {
    /// Where a restored process starts, given the address and length of the restorer's memory.
    pub entry: u64,
    pub heap_break: u64,
    /// What `getpid` tells the program.
    pub believed_id: i32,
    /// This connection's descriptor, which is no part of the image.
    pub connection: i32,
    /// How long it took to park the threads.
    pub parking_nanoseconds: u64,
}

/// Memory to copy into the staging area.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Piece {
    pub address: u64,
    pub length: u64,
    pub offset: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a parked rank cannot allocate")]
pub enum Instruction {
    /// Send these descriptors but for the provider's, with a `[bool; BATCH]` of those sent.
    Lend([Option<i32>; BATCH]),
    /// Map the attached staging area, unless it is the one already mapped. Answer whether it is.
    Map {
        identity: u64,
        length: u64,
    },
    Copy([Piece; BATCH]),
    /// Answer `true` once the copies are made.
    Confirm,
    Resume,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TakeoverStep {
    /// Keep the attached descriptors, and answer with their numbers.
    Keep,
    /// Answer with the number of this connection's descriptor.
    NameConnection,
    /// Map the attached restorer program at `address` and run it.
    Run { address: u64, length: u64 },
}
