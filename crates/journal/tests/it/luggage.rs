//! Node-local files, of a job that has one node at a time. Emptying a directory in memory stands
//! for going to another node.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use belay_control::layout;
use belay_journal::Error;
use proptest::prelude::*;

use crate::cluster::Cluster;
use crate::job::{DISK, MEMORY};
use crate::random::{Step, apply, cases, step};

fn movable() -> Cluster {
    let mut cluster = Cluster::on(MEMORY, DISK, 1);
    (cluster.template.may_move, cluster.template.ranks) = (true, [0].into());
    relaunch(&mut cluster, 0);
    cluster
}

fn relaunch(cluster: &mut Cluster, epoch: u32) {
    cluster.template.incarnation += 1;
    cluster.roll_back(epoch);
}

fn change_node(cluster: &mut Cluster) {
    cluster.lose(0);
    cluster.add();
    fs::remove_dir_all(&cluster.work).unwrap();
    fs::create_dir(&cluster.work).unwrap();
}

fn play(steps: &[Step]) {
    let mut cluster = movable();
    let (mut cuts, mut files) = (BTreeMap::from([(0, cluster[0].tree())]), Vec::new());
    for (step, number) in steps.iter().zip(1_u8..) {
        let mut target = None;
        match step {
            Step::Cut { .. } | Step::Forget => {
                cluster.commit(number.into());
                cuts.insert(u32::from(number), cluster[0].tree());
            }
            Step::RollBack(cut) => target = cuts.keys().nth(cut.index(cuts.len())).copied(),
            Step::Reopen => {
                change_node(&mut cluster);
                target = cuts.keys().last().copied();
            }
            change => apply(&cluster[0], &mut files, change, number),
        }
        if let Some(epoch) = target {
            files.clear();
            relaunch(&mut cluster, epoch);
            cuts.split_off(&(epoch + 1));
            assert_eq!(cluster[0].tree(), cuts[&epoch], "step {number}");
        }
    }
    while let Some((epoch, tree)) = cuts.pop_last() {
        if epoch % 2 == 1 {
            change_node(&mut cluster);
        }
        relaunch(&mut cluster, epoch);
        assert_eq!(cluster[0].tree(), tree, "at last, to {epoch}");
    }
}

proptest! {
    #![proptest_config(cases(25))]

    #[test]
    fn they_follow_the_job(steps in prop::collection::vec(step(false), 1..60)) {
        play(&steps);
    }
}

#[test]
fn an_unchanged_file_is_stored_once_and_links_stay_links() {
    let mut cluster = movable();
    cluster[0].replace("table", "constant");
    cluster.commit(1);
    cluster.commit(2);
    let copy = layout::journal(&cluster.directory).join("2.luggage/rank-0/0");
    assert_eq!(copy.metadata().unwrap().nlink(), 2);
    cluster[0].link("table", "twin").unwrap();
    cluster.commit(3);
    cluster.nodes[0].journal.forget(3).unwrap();
    assert!(!copy.exists());

    change_node(&mut cluster);
    relaunch(&mut cluster, 3);
    cluster[0].append("twin", ", or not");
    assert_eq!(cluster[0].read("table"), "constant, or not");
}

#[test]
fn a_damaged_copy_is_refused_and_a_strangers_file_is_kept() {
    let mut cluster = movable();
    for epoch in [1, 2] {
        cluster[0].append("log", "line\n");
        cluster.commit(epoch);
    }
    fs::write(layout::journal(&cluster.directory).join("2.luggage/rank-0/0"), "lime\nline\n")
        .unwrap();
    change_node(&mut cluster);
    cluster[0].plant("log", "a stranger's");
    assert!(matches!(cluster.try_roll_back(2), Err(Error::DamagedLuggage { .. })));
    cluster.template.incarnation += 1;
    let kept = cluster.try_roll_back(1).unwrap();
    assert_eq!(fs::read_to_string(&kept[0].copy).unwrap(), "a stranger's");
    assert_eq!(cluster[0].read("log"), "line\n");
}
