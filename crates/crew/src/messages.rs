//! What travels down and up the tree.

use std::sync::Arc;
use std::time::Duration;

use belay_control::node::{Event, Order, Stream};
use belay_control::{Epoch, NodeId, Rank};
use belay_net::Address;
use serde::{Deserialize, Serialize};

use crate::answer::Answer;

/// A node controller that has been started and waits to be called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub node: NodeId,
    pub host: String,
    pub address: Address,
}

/// Numbers the calls that one controller has made to those below it.
pub type Line = u32;

/// The lines from the supervisor to a controller. A controller obeys the greatest that has called
/// it, so a parent that was given up for lost cannot take its children back.
pub type Term = Vec<Line>;

/// Why a node controller has ended. No process of the job is left on its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parting {
    Dismissed,
    /// Nothing has been heard from above for a long time: this node or the supervisor's is cut off.
    Abandoned,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Down {
    /// The first message on a line. It replaces all the lines that the controller had.
    Adopt {
        term: Term,
        you: NodeId,
        below: Vec<Member>,
    },
    /// Any order but a halt.
    Order(Arc<Order>),
    /// A repaired tree may answer a halt twice, so halts are numbered.
    Halt {
        serial: u32,
        stacks: bool,
    },
    /// A halt is overdue.
    KillAgents,
    /// The lease lasts this long from the `stamp` of the controller's own last heartbeat.
    Heartbeat {
        stamp: Duration,
        lease: Duration,
    },
    /// The sender is cut off: kill the ranks.
    Fence,
    /// Between a halt and a launch: dismiss this node alone.
    Release(NodeId),
    Leave,
    Dismiss(Parting),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Up {
    Heartbeat { stamp: Duration },
    Report(Report),
    Dismissed,
}

/// What a subtree tells its parent, and the whole tree its supervisor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Answer(Answer),
    /// The ranks are dead. At the supervisor, the leases of lost nodes have run out too.
    Halted {
        serial: u32,
        stacks: Vec<(Vec<String>, Vec<Rank>)>,
    },
    /// Output from `after` the rank's snapshot of that epoch; 0 if it has taken none in this launch.
    Output {
        rank: Rank,
        stream: Stream,
        bytes: Vec<u8>,
        after: Epoch,
    },
    /// Changes to the processes that stand for ranks, in order.
    Processes(Vec<(Rank, Option<i32>)>),
    /// What cannot wait for other nodes. Of each kind of bad news, a launch reports only the first.
    Event(Event),
    AgentLost(NodeId),
    /// The node had no parent for so long that it killed its ranks.
    CutOff(NodeId),
    NodeLost(Loss),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub node: NodeId,
    pub why: String,
    /// Since its last heartbeat.
    pub silent_for: Duration,
    /// If ranks were running on it or below it: how much longer they might change files.
    pub fenced_in: Option<Duration>,
}
