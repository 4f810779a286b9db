//! The tree of node controllers between a supervisor and its agents.

#![forbid(unsafe_code)]

use std::io;

use belay_control::NodeId;
use belay_control::node::Job;
use belay_net::{Address, Door, Reach};
use serde::{Deserialize, Serialize};

/// A node controller that has been started and waits to be called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub node: NodeId,
    pub host: String,
    pub address: Address,
}

/// Why a node controller has ended. No process of the job is left on its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    Dismissed,
    /// Nothing has been heard from above for a long time: this node or the supervisor's is cut off.
    Abandoned,
}

pub struct Controller(Door);

impl Controller {
    /// `job.ranks` is not used: each launch says how many there are.
    pub fn open(job: Job, reach: Reach) -> io::Result<Self> {
        Door::open(&job.secret, reach, drop).map(Self)
    }

    pub fn address(&self) -> &Address {
        self.0.address()
    }

    pub fn serve(self) -> Parting {
        Parting::Dismissed
    }
}
