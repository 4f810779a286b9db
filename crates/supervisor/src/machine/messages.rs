//! What goes into the machine and what comes out.

use std::time::Duration;

use belay_control::node::{Event, Order};
use belay_control::{Epoch, Problem, Rank};
use belay_crew::Answer;
use serde::{Deserialize, Serialize};

use super::stacks::Stacks;

/// Tells apart the commands that wait for an answer.
pub type Client = u64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Checkpoint,
    /// Checkpoint, then end the job.
    Stop,
    /// Checkpoint, then go on without this host.
    Move {
        from: String,
    },
}

#[derive(Debug)]
pub enum Input {
    Answer(Answer),
    /// Bad news, or a notice.
    Event(Event),
    /// No rank is left, and a lost node can no longer change the job's files.
    Halted(Stacks),
    /// Ranks have been lost with their node or their agent, as this says, this long ago.
    Lost(String, Duration),
    Request(Client, Request),
    /// Ctrl-C.
    Interrupt,
    /// A signal that asks for a checkpoint and a stop.
    Terminate(i32),
    Preempted,
    /// When the allocation ends.
    EndsAt(Duration),
    /// Answers [`Action::Reserve`], before any other input.
    Reserved(Result<(), Shortage>),
    /// Answers [`Action::Commit`], before any other input.
    Committed(Result<(), Problem>),
    /// The job's own files are about to run out of room.
    SpaceLow,
    /// Nobody reads the job's output, and every epoch would add to what is held back.
    OutputStuck,
    /// The time that `Machine::deadline` named may have come.
    Deadline,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Order(Order),
    /// Seat the ranks, and launch them.
    Launch {
        incarnation: u32,
        from: Epoch,
        exited: Vec<Rank>,
    },
    /// The halt is overdue.
    KillAgents,
    /// Before a launch: do without this host, as the client has asked.
    Leave(Client, String),
    /// The epoch's images have reached the job directory.
    Drained(Epoch),
    /// Check for room, and make the epoch's directory.
    Reserve {
        epoch: Epoch,
        image_bytes: u64,
    },
    /// Put the manifest in place, durably.
    Commit(Checkpoint),
    /// See to it that the job is never resumed from this epoch, but delete nothing.
    Withdraw(Epoch),
    /// Delete every epoch but these.
    KeepOnly(Vec<Epoch>),
    Say(String),
    Recovered(Recovery),
    Reply(Client, Result<Epoch, Problem>),
    /// The last action. No process of the job is left.
    End(Ending),
}

/// Why an epoch cannot start.
#[derive(Debug)]
pub struct Shortage {
    pub problem: Problem,
    /// How much more room would do, if room is what is missing.
    pub missing_bytes: Option<u64>,
}

/// A point that the job can return to. The default is its start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub epoch: Epoch,
    /// The ranks that had finished, and so have no image.
    pub exited: Vec<Rank>,
    /// How long the job would have run to get here without failures.
    pub progress: Duration,
    pub bytes: u64,
    /// The longest time that any rank stood still.
    pub pause: Duration,
    /// The most processor time that went into saving any one image.
    pub processor_time: Duration,
    /// Whether some of its images are still only on the nodes' own disks.
    pub is_local: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    pub cause: String,
    pub epoch: Epoch,
    /// From the failure until every rank computed again.
    pub downtime: Duration,
    /// The work that had to be done again.
    pub lost: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    /// The newest checkpoint holds everything that the job has done.
    Stopped,
    /// This signal ended the job without a fresh checkpoint.
    Signalled(i32),
    Failed {
        code: i32,
        problem: Problem,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Starting,
    Running,
    Recovering,
    Stopped,
    Finished,
    Failed,
}

impl State {
    /// Whether a supervisor must exist for this to be true.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Starting | Self::Running | Self::Recovering)
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(out)
    }
}
