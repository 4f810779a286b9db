//! Which ranks run on which node.

use serde::{Deserialize, Serialize};

use crate::{NodeId, Rank};

/// The nodes that work in one incarnation. Spares have no seat, and no agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seating {
    pub seats: Vec<Seat>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub node: NodeId,
    pub host: String,
    /// Ascending and not empty. Ranks that have exited keep their place.
    pub ranks: Vec<Rank>,
}

impl Seating {
    /// Every rank on node 0.
    pub fn alone(host: String, ranks: u32) -> Self {
        Self { seats: vec![Seat { node: 0, host, ranks: (0..ranks).collect() }] }
    }

    pub fn of_node(&self, node: NodeId) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.node == node)
    }

    pub fn of_rank(&self, rank: Rank) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.ranks.binary_search(&rank).is_ok())
    }

    pub fn rank_count(&self) -> u32 {
        let count: usize = self.seats.iter().map(|seat| seat.ranks.len()).sum();
        u32::try_from(count).expect("a rank's number has 32 bits")
    }
}
