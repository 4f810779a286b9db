//! What each rank started with and must keep: instruction sets, and perhaps its neighbours.

use belay_control::Rank;
use belay_control::processor::InstructionSets;
use serde::{Deserialize, Serialize};

/// Ranks that started on like processors are of one kind. Ranks of no kind need nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    kinds: Vec<Kind>,
    /// Ranks that share memory. If there are any, every rank is in one.
    pub(crate) groups: Vec<Vec<Rank>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Kind {
    instruction_sets: InstructionSets,
    /// Ascending.
    ranks: Vec<Rank>,
}

impl Needs {
    pub(crate) fn of<'a>(seats: impl Iterator<Item = (&'a InstructionSets, &'a [Rank])>) -> Self {
        let mut kinds: Vec<Kind> = Vec::new();
        for (sets, ranks) in seats.filter(|(_, ranks)| !ranks.is_empty()) {
            match kinds.iter_mut().find(|kind| kind.instruction_sets == *sets) {
                Some(kind) => kind.ranks.extend(ranks),
                None => kinds.push(Kind { instruction_sets: sets.clone(), ranks: ranks.into() }),
            }
        }
        kinds.iter_mut().for_each(|kind| kind.ranks.sort_unstable());
        Self { kinds, groups: Vec::new() }
    }

    /// The ranks by what they need, the most demanding first.
    pub(crate) fn sort(&self, ranks: &[Rank]) -> Vec<(InstructionSets, Vec<Rank>)> {
        let mut groups: Vec<_> =
            self.kinds.iter().map(|kind| (kind.instruction_sets.clone(), Vec::new())).collect();
        groups.push(Default::default());
        for &rank in ranks {
            let kind = self.kinds.iter().position(|kind| kind.ranks.binary_search(&rank).is_ok());
            groups[kind.unwrap_or(self.kinds.len())].1.push(rank);
        }
        groups.retain(|(_, ranks)| !ranks.is_empty());
        groups.sort_by_key(|(sets, _)| std::cmp::Reverse(sets.len()));
        groups
    }

    pub(crate) fn allow(&self, rank: Rank, offered: &InstructionSets) -> bool {
        let kind = self.kinds.iter().find(|kind| kind.ranks.binary_search(&rank).is_ok());
        kind.is_none_or(|kind| kind.instruction_sets.is_subset(offered))
    }
}
