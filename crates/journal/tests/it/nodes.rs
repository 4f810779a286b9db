//! Several nodes change the same files, at random and at once, and are lost.

use std::collections::BTreeMap;
use std::fs::File;
use std::thread;

use belay_journal::Span;
use proptest::prelude::*;
use rustix::fs::OFlags;
use rustix::io::Errno;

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

#[test]
fn a_log_that_one_node_has_made_and_all_append_to_is_not_foreign() {
    let cluster = Cluster::on(MEMORY, MEMORY, 2);
    for epoch in [1, 2] {
        [0, 1, 0, 0].iter().for_each(|&node| cluster[node].append("log", "line\n"));
        cluster.commit(epoch);
    }
    cluster.roll_back(0);
}

#[test]
fn one_nodes_writes_are_not_foreign_to_another_but_a_strangers_are() {
    let cluster = Cluster::on(MEMORY, MEMORY, 3);
    cluster[0].plant("log", "start\n");
    cluster[0].plant("grid", vec![7; 4 << 20]);
    let before = cluster[0].tree();
    let write_together = || {
        thread::scope(|scope| {
            for (node, rank) in cluster.nodes.iter().map(|node| &node.process).zip(0..) {
                scope.spawn(move || {
                    let log = node.open("log", OFlags::APPEND).unwrap();
                    let grid = node.open("grid", OFlags::empty()).unwrap();
                    for step in 0..2000 {
                        node.write(&log, b"line\n").unwrap();
                        node.write_at(&grid, &[1; 900], (step * 3 + rank) * 900).unwrap();
                    }
                });
            }
        });
    };
    write_together();
    cluster.commit(1);
    write_together();
    cluster.roll_back(0);
    assert_eq!(cluster[0].tree(), before);

    write_together();
    cluster[0].plant("log", cluster[0].read("log") + "a note\n");
    write_together();
    let kept = cluster.try_roll_back(0).unwrap();
    assert_eq!(kept.iter().map(|it| &it.original).collect::<Vec<_>>(), [&cluster[0].path("log")]);
    assert!(std::fs::read_to_string(&kept[0].copy).unwrap().contains("a note"));
    assert_eq!(cluster[0].tree(), before);
}

#[test]
fn a_gap_that_only_a_lost_node_knew_of_is_refused() {
    let mut cluster = Cluster::on(DISK, DISK, 2);
    cluster[0].plant("big", vec![1; 1 << 20]);
    cluster[0].remove("big").unwrap();
    let file = cluster[1].open("out", OFlags::CREATE).unwrap();
    let mut answers = [Err(Errno::DQUOT), Ok(1)].into_iter();
    cluster[1].content(&file, Span::Cursor { length: 1 }, || answers.next().unwrap()).unwrap();
    cluster.lose(1);
    let error = cluster.try_roll_back(0).unwrap_err().to_string();
    assert!(error.contains("/out was not journalled: Disk quota exceeded"), "{error}");
}

#[test]
fn a_directory_that_had_to_stay_can_be_made_again_on_any_node() {
    let cluster = Cluster::on(MEMORY, MEMORY, 2);
    cluster[1].mkdir("out").unwrap();
    cluster[1].plant("out/notes", "mine");
    cluster.roll_back(0);
    cluster.roll_back(0);
    cluster[1].assert_may_make_again("out");
}
