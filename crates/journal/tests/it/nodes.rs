//! Several nodes change the same files, at random and at once, and are lost.

use std::collections::BTreeMap;
use std::fs::File;
use std::thread;

use proptest::prelude::*;

use crate::cluster::Cluster;
use crate::interrupted::change_at_random;
use crate::job::{DISK, MEMORY};
use crate::random::{Step, apply, cases, populate, step};

/// Each with the node that takes it.
fn steps(hard_links: bool) -> impl Strategy<Value = Vec<(Step, usize)>> {
    prop::collection::vec((step(hard_links), 0..3_usize), 1..80)
}

fn play(mut cluster: Cluster, steps: &[(Step, usize)]) {
    populate(&cluster[0]);
    let mut cuts = BTreeMap::from([(0, cluster[0].tree())]);
    // Any node may use any descriptor, which stands for its having opened the file too.
    let mut files: Vec<File> = Vec::new();
    for ((step, choice), number) in steps.iter().zip(1_u8..) {
        let node = choice % cluster.nodes.len();
        let mut target = None;
        match step {
            Step::Cut { .. } => {
                cluster.commit(number.into());
                cuts.insert(u32::from(number), cluster[0].tree());
            }
            Step::RollBack(cut) => target = cuts.keys().nth(cut.index(cuts.len())).copied(),
            Step::Forget if cuts.len() > 2 => {
                cuts.pop_first();
                let oldest = *cuts.keys().next().unwrap();
                cluster.nodes.iter().for_each(|node| node.journal.forget(oldest).unwrap());
            }
            Step::Forget => {}
            Step::Reopen => {
                cluster.lose(node);
                if number % 2 == 0 || cluster.nodes.is_empty() {
                    cluster.add();
                }
                target = cuts.keys().last().copied();
            }
            change => apply(&cluster[node], &mut files, change, number),
        }
        if let Some(epoch) = target {
            cluster.roll_back(epoch);
            cuts.split_off(&(epoch + 1));
            assert_eq!(cluster[0].tree(), cuts[&epoch], "step {number}");
        }
    }
    while let Some((epoch, tree)) = cuts.pop_last() {
        cluster.nodes.rotate_left(1);
        cluster.roll_back(epoch);
        assert_eq!(cluster[0].tree(), tree, "at last, to {epoch}");
    }
}

proptest! {
    #![proptest_config(cases(150))]

    #[test]
    fn in_memory(steps in steps(true)) {
        play(Cluster::on(MEMORY, MEMORY, 3), &steps);
    }
}

proptest! {
    #![proptest_config(cases(10))]

    #[test]
    fn with_the_journal_elsewhere(
        steps in steps(false)
    ) {
        play(Cluster::on(DISK, MEMORY, 3), &steps);
    }
}

#[test]
fn racing_nodes_are_undone_across_a_cut_that_they_do_not_wait_for() {
    let mut cluster = Cluster::on(MEMORY, MEMORY, 3);
    populate(&cluster[0]);
    let before = cluster[0].tree();
    for round in 0..10 {
        thread::scope(|scope| {
            for node in &cluster.nodes {
                scope.spawn(|| change_at_random(&node.process, true, 150));
            }
            (1..=3).for_each(|cut| cluster.commit(3 * round + cut));
        });
        cluster.lose(0);
        cluster.add();
        cluster.roll_back(0);
        assert_eq!(cluster[0].tree(), before, "round {round}");
    }
}
