//! A stand-in for a job on several nodes, whose agents take each step one after the other.

use std::path::PathBuf;
use std::time::Duration;

use belay_journal::{Journal, Kept, Result, Station};
use tempfile::TempDir;

use crate::job::{self, Process};

pub struct Node {
    pub host: String,
    pub journal: Journal,
    pub process: Process,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub directory: PathBuf,
    pub work: PathBuf,
    /// What all nodes' stations have in common.
    pub template: Station,
    hosts: u32,
    _places: [TempDir; 2],
}

impl Cluster {
    pub fn on(files: &str, journal: &str, nodes: usize) -> Self {
        let places = [files, journal].map(|parent| TempDir::new_in(parent).unwrap());
        let [work, directory] = [0, 1].map(|index| places[index].path().canonicalize().unwrap());
        let (template, hosts) = (Station::default(), 0);
        let mut cluster =
            Self { nodes: Vec::new(), directory, work, template, hosts, _places: places };
        (0..nodes).for_each(|_| cluster.add());
        cluster.roll_back(0);
        cluster
    }

    /// A rollback must follow.
    pub fn add(&mut self) {
        let journal = job::open(&self.directory);
        let process = Process::attach(journal.state(), &self.work, self.hosts);
        self.nodes.push(Node { host: format!("n{}", self.hosts), journal, process });
        self.hosts += 1;
    }

    /// The node's lease runs out, and nothing more is heard of it. A rollback must follow.
    pub fn lose(&mut self, index: usize) -> Node {
        let node = self.nodes.remove(index);
        node.journal.extend_lease(Duration::ZERO);
        node
    }

    pub fn commit(&self, epoch: u32) {
        self.nodes.iter().for_each(|node| node.journal.begin_cut(epoch).unwrap());
        self.nodes.iter().for_each(|node| node.journal.finish_cut(epoch).sync().unwrap());
    }

    pub fn station(&self, index: usize) -> Station {
        Station {
            host: self.nodes[index].host.clone(),
            has_peers: self.nodes.len() > 1,
            follows: index > 0,
            ..self.template.clone()
        }
    }

    pub fn try_roll_back(&self, epoch: u32) -> Result<Vec<Kept>> {
        let (mut all, mut kept, mut restarts) = (Vec::new(), Vec::new(), Vec::new());
        for (index, node) in self.nodes.iter().enumerate() {
            let (presence, more) = node.journal.withdraw(epoch, &self.station(index))?;
            all.push(presence);
            kept.extend(more);
        }
        for (index, node) in self.nodes.iter().enumerate() {
            let (restart, more) = node.journal.restore(epoch, &self.station(index), &all)?;
            restarts.extend(restart);
            kept.extend(more);
        }
        for (index, node) in self.nodes.iter().enumerate() {
            kept.extend(node.journal.resume(epoch, &self.station(index), &restarts[0])?);
        }
        Ok(kept)
    }

    /// Rolls back, and expects no foreign change.
    #[track_caller]
    pub fn roll_back(&self, epoch: u32) {
        assert_eq!(self.try_roll_back(epoch).unwrap(), []);
    }
}

impl std::ops::Index<usize> for Cluster {
    type Output = Process;

    fn index(&self, index: usize) -> &Process {
        &self.nodes[index].process
    }
}
