//! Which ranks share a node, as far as the MPI is told.

use std::fmt::Write;
use std::sync::Arc;

use belay_control::seating::Seating;

/// Each rank's node. Nodes are numbered in the order of their first ranks.
#[derive(Clone)]
pub struct Layout(Arc<[usize]>);

impl Layout {
    /// Every rank on a node of its own, so that the MPI shares no memory.
    pub fn apart(ranks: u32) -> Self {
        Self((0..ranks as usize).collect())
    }

    pub fn of(seating: &Seating) -> Self {
        let mut seats: Vec<_> = seating.seats.iter().map(|seat| &seat.ranks).collect();
        seats.sort();
        let mut nodes = vec![0; seating.rank_count() as usize];
        for (node, ranks) in seats.into_iter().enumerate() {
            ranks.iter().for_each(|&rank| nodes[rank as usize] = node);
        }
        Self(nodes.into())
    }

    /// Each rank's number on its node.
    pub(crate) fn local_ranks(&self) -> impl Iterator<Item = u16> {
        let mut counts = vec![0; self.0.len()];
        self.0.iter().map(move |&node| {
            counts[node] += 1;
            counts[node] - 1
        })
    }

    /// `PMI_process_mapping`: blocks of a first node, a number of nodes, and the ranks on each.
    pub(crate) fn mapping(&self) -> String {
        let runs = self.0.chunk_by(PartialEq::eq).map(|run| (run[0], run.len()));
        let runs: Vec<_> = runs.collect();
        let mut text = "(vector".to_owned();
        for block in runs.chunk_by(|one, next| *next == (one.0 + 1, one.1)) {
            let _ = write!(text, ",({},{},{})", block[0].0, block.len(), block[0].1);
        }
        text + ")"
    }
}

#[cfg(test)]
mod tests {
    use belay_control::seating::Seat;

    use super::*;

    #[test]
    fn scattered_ranks_are_described_exactly() {
        let seat = |ranks: &[u32]| Seat { node: 0, host: String::new(), ranks: ranks.into() };
        let seats = vec![seat(&[2, 3, 6]), seat(&[0, 1, 5]), seat(&[4])];
        let layout = Layout::of(&Seating { seats });
        assert_eq!(layout.mapping(), "(vector,(0,2,2),(2,1,1),(0,2,1))");
        assert_eq!(Vec::from_iter(layout.local_ranks()), [0, 1, 0, 1, 0, 2, 2]);
        assert_eq!(Layout::apart(5).mapping(), "(vector,(0,5,1))");
    }
}
