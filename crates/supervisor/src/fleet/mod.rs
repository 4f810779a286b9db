//! The job's hosts: starts a node controller on each, and decides which ranks sit where.

use belay_control::node::Job;
use belay_control::seating::Seating;
use belay_control::{Epoch, NodeId, Problem};
use belay_crew::Member;

use crate::driver::Inbox;
use crate::{cores, process};

/// The flags that say where a job runs.
#[derive(Default)]
pub struct Placing {}

pub struct Fleet {
    ranks: u32,
}

impl Fleet {
    /// Returns once every host has answered and passed its checks. `job.ranks` is not used.
    /// A host that was lost and has been started again is posted as `Message::NodeReturned`.
    pub fn start(
        _placing: &Placing,
        ranks: Option<u32>,
        _job: &Job,
        _inbox: Inbox,
    ) -> Result<Self, Problem> {
        Ok(Self { ranks: ranks.unwrap_or_else(cores::available) })
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Working nodes first, then spares in the order in which they would be used. None if the job
    /// runs on this machine alone, as node 0, under a controller inside the supervisor.
    pub fn members(&self) -> Vec<Member> {
        Vec::new()
    }

    /// For a launch from `epoch`: ranks stay where they were, unless that node is gone or is to be
    /// left. Also gives what the user should be told.
    pub fn seat(&mut self, _epoch: Epoch) -> Result<(Seating, Vec<String>), Problem> {
        Ok((Seating::alone(process::host_name(), self.ranks), Vec::new()))
    }

    pub fn host(&self, _node: NodeId) -> String {
        process::host_name()
    }

    pub fn lose(&mut self, _node: NodeId) {}

    /// Checks that the job could do without this host, and names its nodes. Changes nothing.
    pub fn can_leave(&self, host: &str) -> Result<Vec<NodeId>, Problem> {
        Err(Problem::new(format!("the job has nowhere to go from {host}")))
    }

    /// These nodes are never seated again, and their host is not started again.
    pub fn leave(&mut self, _nodes: &[NodeId]) {}
}
