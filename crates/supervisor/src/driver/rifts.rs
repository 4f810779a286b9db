//! Which node to do without when two answer the supervisor but cannot reach each other.

use std::collections::HashSet;

use belay_control::NodeId;

/// With more than this, it is the network that is at fault, and not some nodes.
const MAX_RIFTS: usize = 3;

#[derive(Default)]
pub struct Rifts {
    count: usize,
    /// Those that have been part of one.
    suspects: HashSet<NodeId>,
}

impl Rifts {
    /// Nothing shows whose fault it is, until one node has been part of two rifts.
    pub fn blame(&mut self, [caller, called]: [NodeId; 2]) -> Option<NodeId> {
        self.count += 1;
        let blamed = if self.suspects.contains(&caller) { caller } else { called };
        self.suspects.extend([caller, called]);
        (self.count <= MAX_RIFTS).then_some(blamed)
    }
}

#[test]
fn a_node_that_reaches_nobody_costs_at_most_one_other_and_a_bad_network_ends_the_job() {
    let mut rifts = Rifts::default();
    let blamed = [[0, 1], [0, 2], [2, 3], [3, 4]].map(|pair| rifts.blame(pair));
    assert_eq!(blamed, [Some(1), Some(0), Some(2), None]);
}
