//! Shares the node's cores out among its ranks.

use std::hash::{DefaultHasher, Hash, Hasher};

use belay_control::cores::Core;
use rustix::thread::CpuSet;
use rustix::time::{ClockId, clock_gettime};

/// The same for nodes that are really one set of cores: containers, or two names of one machine.
pub type Pool = u64;

pub fn pool(cores: &[Core]) -> Pool {
    // Containers hide the boot id, but not when their kernel started. The coarse clocks move
    // together, so between two ticks their difference gives that to the nanosecond.
    let started = loop {
        let clocks = [ClockId::MonotonicCoarse, ClockId::RealtimeCoarse, ClockId::MonotonicCoarse];
        let [before, calendar, after] = clocks.map(clock_gettime);
        if before == after {
            break calendar - before;
        }
    };
    let mut hasher = DefaultHasher::new();
    (started.tv_sec, started.tv_nsec, cores).hash(&mut hasher);
    hasher.finish()
}

#[derive(Debug, PartialEq)]
pub struct Share {
    /// Empty if the rank may run anywhere.
    pub processors: Vec<usize>,
    pub cores: usize,
}

impl Share {
    pub fn as_set(&self) -> Option<CpuSet> {
        let mut set = CpuSet::new();
        self.processors.iter().for_each(|&processor| set.set(processor));
        (!self.processors.is_empty()).then_some(set)
    }
}

/// Gives each rank an equal run of whole cores, or else of hardware threads. With fewer even of
/// those, the scheduler does better than any fixed choice.
pub fn share_out(cores: &[Core], ranks: usize) -> Vec<Share> {
    let threads: Vec<Core> = cores.iter().flatten().map(|&thread| vec![thread]).collect();
    let units = if ranks <= cores.len() { cores } else { &threads };
    let each = units.len() / ranks.max(1);
    let share = |rank: usize| {
        // Left-over units are spread out, so that every socket gets its part of the ranks.
        let first = rank * units.len() / ranks;
        Share { processors: units[first..first + each].concat(), cores: each.max(1) }
    };
    (0..ranks).map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn processors(ranks: usize) -> Vec<Vec<usize>> {
        let cores = [vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        share_out(&cores, ranks).into_iter().map(|share| share.processors).collect()
    }

    #[test]
    fn a_pool_is_one_kernels_set_of_cores() {
        let first = pool(&[vec![0], vec![1]]);
        assert!((0..100_000).all(|_| pool(&[vec![0], vec![1]]) == first));
        assert_ne!(pool(&[vec![0]]), first);
    }

    #[test]
    fn ranks_get_whole_cores_then_threads_then_nothing() {
        assert_eq!(processors(2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(processors(3), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(processors(8), [[0], [4], [1], [5], [2], [6], [3], [7]]);
        assert!(processors(9).iter().all(Vec::is_empty));
    }
}
