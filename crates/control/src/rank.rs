//! What the processes of a job and their agent tell each other, as [`crate::packet`]s.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Problem, Rank};

/// The name of the agent's socket in the abstract namespace.
pub const AGENT_VARIABLE: &str = "BELAY_AGENT";
/// The job's secret in hexadecimal, which is the first packet on every connection.
pub const SECRET_VARIABLE: &str = "BELAY_SECRET";
pub const RANK_VARIABLE: &str = "BELAY_RANK";
/// Set while a rank is to be restored: each new process asks whether it is the one to take over.
pub const RESTORING_VARIABLE: &str = "BELAY_RESTORING";
/// Set only with shared windows: the node's ranks, with commas between them.
pub const NODE_RANKS_VARIABLE: &str = "BELAY_NODE_RANKS";

/// The real-time signal that asks for a snapshot: `SIGRTMAX - 1`.
pub const SNAPSHOT_SIGNAL: i32 = 63;

/// Sent with [`SNAPSHOT_SIGNAL`] in place of an epoch, it asks for [`Request::Stack`].
pub const STACK_WANTED: Epoch = Epoch::MAX;

/// The second packet on a connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    pub rank: Rank,
    pub request: Request,
}

/// How an MPI library finds its peers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Launcher {
    /// PMIx, with the OpenPMIx library that the MPI itself uses.
    Pmix {
        library: PathBuf,
    },
    Pmi1,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Journal`].
    Journal,
    /// The process is entering `MPI_Init`. Answered by [`Reply::Joined`].
    Join(Launcher),
    /// The process has left `MPI_Init`.
    Initialised,
    /// The process has left `MPI_Finalize`.
    Finalised,
    /// Never answered.
    Abort { code: i32 },
    /// The job must end, for this reason. Never answered.
    Refuse(Problem),
    /// A child of the caller was killed. Not answered if that child was the rank.
    ChildKilled { pid: i32, signal: i32 },
    /// Is this the process to turn into the imaged one? It is `certain` at `MPI_Init`.
    Takeover { certain: bool },
    /// The rank is parked for a snapshot.
    Parked { epoch: Epoch },
    /// The rank has passed the epoch without a snapshot. A packet with the reason follows, and
    /// the agent hangs up once it has taken note.
    NotParked { epoch: Epoch },
    /// The rank has joined, or is back. Answered by a [`Placement`] with the node's shared memory
    /// and perhaps a [line](crate::line). Two lists follow, a packet for each `Some(Rank)` and one
    /// for `None`: the node's ranks, and the job's that have exited.
    Wiring { is_restored: bool },
    /// A packet with the caller's return addresses follows, innermost first.
    Stack,
    /// Answered by the kernel's id, as an `i32`, for what may be a restored rank's old one.
    RealId { pid: i32 },
    /// A script has made a directory or a link, or found that it `existed`. A packet with its path
    /// from the descriptor `directory` follows. Answered by a `bool`: is it to count as made?
    Made { directory: i32, existed: bool },
    /// About memory that the MPI shares by name. A packet follows, with the first rank of what the
    /// MPI takes for its node, and the name. Answered by an `i32`: an error number, or zero and any
    /// descriptor.
    Segment(SegmentCall),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SegmentCall {
    Open { create: bool, exclusive: bool },
    Unlink,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// It keeps its place, for [`BorrowedReply`].
    Journal {
        state: PathBuf,
    },
    /// [`crate::parked::TakeoverStep`]s follow.
    TakeOver,
    /// For PMI-1, with the socket to its server.
    Joined {
        environment: Vec<(OsString, OsString)>,
    },
}

/// The first variants of [`Reply`], for a receiver that may not allocate.
#[derive(Debug, Deserialize)]
pub enum BorrowedReply<'a> {
    Done,
    Journal { state: &'a [u8] },
}

/// Where a rank stands in one incarnation of its job.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    pub token: u64,
    pub ranks: u32,
    pub incarnation: u32,
    pub shares_cores: bool,
    /// If not, even the ranks of one node talk over TCP.
    pub shares_memory: bool,
}
