//! What an agent is told and tells, over its standard input and output.
//!
//! Every seated node gets every order, in the same sequence. An agent answers for its own ranks.
//!
//! When its input closes, the agent kills every process of the job and exits.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::link::Link;
use crate::seating::Seating;
use crate::{Epoch, NodeId, Problem, Rank};

/// Proves that a connection belongs to the job. It stays the same when the job is resumed.
pub type Secret = [u8; 32];

/// Tells apart the gathers that are under way.
pub type Topic = String;
/// What the nodes gave to a gather, in their order.
pub type Parts = Vec<(NodeId, Vec<u8>)>;

/// The first message to an agent is `(Job, NodeId)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Random, public, and the same when the job is resumed.
    pub token: u64,
    pub secret: Secret,
    /// The job directory, absolute.
    pub directory: PathBuf,
    /// `--local-dir`: the same path on every node, but each node's own.
    pub local_directory: Option<PathBuf>,
    /// Where the rank library was extracted.
    pub payload: PathBuf,
    pub ranks: u32,
    pub link: Link,
    pub command: Vec<OsString>,
    pub working_directory: OsString,
    /// The whole environment of the command; the agent adds its own variables.
    pub environment: Vec<(OsString, OsString)>,
    pub protocol: Protocol,
    /// Whether MPI is told which ranks share a node. It needs [`Protocol::Stop`].
    pub shared_windows: bool,
    /// Whether each rank gets its own share of the cores.
    pub bind: bool,
    /// Whether ranks may come to run on other machines, so that their local files must travel.
    pub may_move: bool,
    /// The files that the supervisor's own output goes to.
    pub own_output: Vec<PathBuf>,
}

/// How the ranks' snapshots of one epoch are timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// Each rank at its own moment.
    #[default]
    Feasible,
    /// No rank is copied before all of its node have parked, and none goes on before the cut.
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Roll the files back to `from` and start the ranks there; epoch 0 is a fresh start.
    /// Answered by [`Event::Ready`] for each rank that has not `exited`, or [`Event::Unusable`].
    /// Only for a new agent, or after [`Event::Halted`].
    Launch(Launch),
    /// Make room for a snapshot while the ranks run. Answered by [`Event::Prepared`].
    Prepare,
    /// Snapshot every rank into the epoch's directory, which exists. Each rank whose command had
    /// not ended answers [`Event::Staged`] then [`Event::Saved`], or [`Event::NotSaved`] at either
    /// point, or ends without having snapshotted. With `hold` the ranks stay parked afterwards,
    /// until [`Order::Abandon`] or [`Order::Halt`].
    Snapshot { epoch: Epoch, hold: bool },
    /// Every rank has staged or ended: the files as they are now belong to the epoch. Answered by
    /// [`Event::FilesSaved`] or [`Event::NotSaved`].
    Cut { epoch: Epoch },
    /// The epoch will not commit; ranks may change files again. Sent once every rank has answered.
    Abandon { epoch: Epoch },
    /// The committed epochs that the job may return to, oldest first. Other committed or abandoned
    /// epochs can go. None are left once the job has finished.
    Keep { epochs: Vec<Epoch> },
    /// Copy this committed epoch's images of the node's ranks to the job directory. Answered by
    /// [`Event::Drained`], unless a halt comes first. Only with a local directory, one at a time.
    Drain { epoch: Epoch },
    /// Every seated node has sent [`Event::Gather`] with this topic.
    Gathered { topic: Topic, parts: Parts },
    /// The job's processes may change files until this time of [`crate::lease::now`]. It comes
    /// before the first launch, and about once a second.
    Lease { until: Duration },
    /// Kill the job's processes. Answered by [`Event::Halted`], after the last event about them and
    /// about images that were being written. With `stacks`, [`Event::Stack`]s come first.
    Halt { stacks: bool },
    /// The answer to [`Event::WantInput`], once there is one; no bytes mean the end of the input.
    Input { offset: u64, bytes: Vec<u8> },
    /// While on, ranks' output is collected only where an event must follow it, so that a slow
    /// reader slows the ranks down. It lasts across launches.
    HoldOutput(bool),
    /// Pass a signal on to every rank.
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub incarnation: u32,
    pub from: Epoch,
    /// In the whole job.
    pub exited: Vec<Rank>,
    pub seating: Seating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The process that stands for the rank: first the command, then the MPI process.
    Process {
        rank: Rank,
        pid: i32,
    },
    /// The rank has left `MPI_Init`, or has been restored and computes again.
    Ready {
        rank: Rank,
    },
    /// After a launch, a rank's output goes on from where it was at that epoch's `Staged`.
    /// No bytes mean that the rank is taking its time over a line, so its first half is to be shown.
    Output {
        rank: Rank,
        stream: Stream,
        bytes: Vec<u8>,
    },
    /// Rank 0 has room for the job's standard input from this offset. Replaces any earlier wish.
    WantInput {
        offset: u64,
    },
    /// About how much the next epoch's images will take.
    Prepared {
        image_bytes: u64,
    },
    /// The rank's snapshot is in memory. Output from before it precedes this event; later output
    /// follows it.
    Staged {
        rank: Rank,
        epoch: Epoch,
        pause: Duration,
    },
    /// The rank's image would survive the loss of any one node.
    Saved {
        rank: Rank,
        epoch: Epoch,
        bytes: u64,
        processor_time: Duration,
    },
    /// What the job wrote before the cut is durable.
    FilesSaved {
        epoch: Epoch,
    },
    /// The images are durable in the job directory, unless there is a problem.
    Drained {
        epoch: Epoch,
        problem: Option<Problem>,
    },
    /// This node's part of a gather. A halt calls every gather off.
    Gather {
        topic: Topic,
        part: Option<Vec<u8>>,
    },
    /// The rank, or else the cut, failed. A `passing` cause is worth another try soon.
    NotSaved {
        rank: Option<Rank>,
        epoch: Epoch,
        problem: Problem,
        passing: bool,
    },
    /// The launch failed and left nothing running. With `damaged`, an older epoch may do.
    Unusable {
        epoch: Epoch,
        problem: Problem,
        damaged: bool,
    },
    /// The rank's command ended by itself, and all its output has been sent.
    Exited {
        rank: Rank,
        code: i32,
        mpi: MpiUse,
    },
    /// The rank was killed; the signal is unknown if a wrapper hid it.
    Died {
        rank: Rank,
        signal: Option<i32>,
    },
    /// The rank called `MPI_Abort`.
    Aborted {
        rank: Rank,
        code: i32,
    },
    /// The first node's ranks have long been unable to call the second's, for the network's sake.
    Unreachable {
        nodes: [NodeId; 2],
        problem: Problem,
    },
    /// The job cannot go on, or not under protection.
    Fatal(Problem),
    /// Something that the user should know.
    Notice(Problem),
    /// Function names, outermost first.
    Stack {
        rank: Rank,
        frames: Vec<String>,
    },
    Halted,
}

/// How far a rank got with MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MpiUse {
    Never,
    Initialised,
    Finalised,
}
