//! How many ranks each host gets.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// How quickly a host gets through ranks of equal work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    /// How many ranks run at once at full pace. A fraction, under a quota.
    pub cores: f64,
    /// Of one core, in any unit that all hosts share.
    pub pace: f64,
    /// The most ranks that it may be given.
    pub limit: u32,
}

/// Orders hosts by how well they would bear a number of ranks.
pub(crate) type Burden = (u64, u64, u32);

impl Capacity {
    pub fn speed(&self) -> f64 {
        self.cores * self.pace
    }

    /// How long ranks of unit work take. Idle cores do not shorten it.
    pub fn time(&self, ranks: u32) -> f64 {
        (f64::from(ranks) / self.speed()).max(f64::from(ranks.min(1)) / self.pace)
    }

    /// First the time, then the load.
    pub(crate) fn burden(&self, ranks: u32) -> Burden {
        // Positive floats are ordered as their bits are; the last few hold only rounding errors.
        let key = |value: f64| (value.to_bits() + (1 << 11)) >> 12;
        (key(self.time(ranks)), key(f64::from(ranks) / self.speed()), ranks)
    }
}

/// Hands out places one at a time, each on the host that then bears its ranks best.
pub(crate) struct Dealer(BinaryHeap<Reverse<(bool, Burden, usize)>>);

impl Dealer {
    pub fn new() -> Self {
        Self(BinaryHeap::new())
    }

    /// A host that is at its limit comes after all others.
    pub fn offer(&mut self, host: usize, capacity: &Capacity, held: u32) {
        self.0.push(Reverse((held >= capacity.limit, capacity.burden(held + 1), host)));
    }

    /// The host must be offered again to get more.
    pub fn take(&mut self) -> Option<usize> {
        self.0.pop().map(|Reverse((.., host))| host)
    }
}

/// The shares with which the slowest host is done soonest.
pub fn share(ranks: u32, hosts: &[Capacity]) -> Vec<u32> {
    let mut shares = vec![0; hosts.len()];
    let mut dealer = Dealer::new();
    hosts.iter().enumerate().for_each(|(index, host)| dealer.offer(index, host, 0));
    for _ in 0..ranks {
        let Some(index) = dealer.take() else { break };
        shares[index] += 1;
        dealer.offer(index, &hosts[index], shares[index]);
    }
    shares
}

/// Fills each host's slots before the next, as `mpirun` does. None if there are too few.
pub fn fill(mut ranks: u32, slots: &[u32]) -> Option<Vec<u32>> {
    let take = |&slots: &u32| {
        let share = slots.min(ranks);
        ranks -= share;
        share
    };
    let shares = slots.iter().map(take).collect();
    (ranks == 0).then_some(shares)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn hosts(measures: &[(f64, f64)]) -> Vec<Capacity> {
        measures.iter().map(|&(cores, pace)| Capacity { cores, pace, limit: 99 }).collect()
    }

    #[test]
    fn shares_follow_speed() {
        assert_eq!(share(8, &hosts(&[(1.0, 1.0), (1.0, 1.0), (1.0, 2.0)])), [2, 2, 4]);
        assert_eq!(share(6, &hosts(&[(0.5, 1.0), (1.0, 1.0)])), [2, 4]);
        assert_eq!(share(7, &hosts(&[(3.0, 1.0), (3.0, 1.0), (1.0, 1.0)])), [3, 3, 1]);
    }

    #[test]
    fn idle_slow_cores_do_not_make_a_rank_faster() {
        assert_eq!(share(4, &hosts(&[(64.0, 1.0), (2.0, 3.0)])), [0, 4]);
    }

    #[test]
    fn slots_fill_in_order_and_limits_hold() {
        assert_eq!(fill(5, &[4, 4, 4]), Some(vec![4, 1, 0]));
        assert_eq!(fill(9, &[4, 4]), None);
        let mut both = hosts(&[(2.0, 1.0), (2.0, 1.0)]);
        both[0].limit = 2;
        assert_eq!(share(8, &both), [2, 6]);
    }

    proptest! {
        #[test]
        fn no_other_shares_are_done_sooner(
            ranks in 1_u32..24,
            measures in prop::collection::vec((0.2..8.0, 0.5..2.0), 3),
        ) {
            let hosts = hosts(&measures);
            let time = |shares: &[u32]| {
                let used = hosts.iter().zip(shares).filter(|&(_, &share)| share > 0);
                used.map(|(host, &share)| host.burden(share).0).max()
            };
            let ours = share(ranks, &hosts);
            prop_assert_eq!(ours.iter().sum::<u32>(), ranks);
            for first in 0..=ranks {
                for second in 0..=ranks - first {
                    prop_assert!(time(&ours) <= time(&[first, second, ranks - first - second]));
                }
            }
        }
    }
}
