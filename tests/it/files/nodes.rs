//! Files of a job on several nodes, shared and node-local.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::{CONTENT, describe, kept, open_all_gates, run_past_checkpoint};
use crate::harness::{Cluster, Flavor, LOCAL_DISK, Launch, Mpi, Site};

const HOSTS: &str = "n1:1,n2:1,n3:1";

/// `out` must be what a run on one machine leaves, and no change may have passed for foreign.
#[track_caller]
fn assert_as_undisturbed(site: &Site, run: impl Fn(&Site, &str) -> Launch) {
    let plain = Site::new();
    open_all_gates(&plain);
    run(&plain, plain.root().to_str().unwrap()).finish().success();
    assert_eq!(describe(site, "out", CONTENT), describe(&plain, "out", CONTENT));
    assert_eq!(kept(site), [""; 0]);
}

#[test]
fn ranks_on_two_nodes_that_talk_through_a_file_agree_with_it() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("files/relay.c"));
    super::relay_survives_kills(site.run(program).hosts("a:1,b:1").start());
    assert_eq!(kept(&site), [""; 0]);
}

#[test]
fn a_crash_and_a_partition_leave_no_trace() {
    let program = need!(Flavor::OpenMpi4).compile("files/nodes.c");
    let Some(mut cluster) = Cluster::with_ssh(3) else { return };
    let site = cluster.site();
    let script = "exec >>$1/shell-$BELAY_RANK; echo before; $0 $1; echo after; \
        cp $1/shell-$BELAY_RANK out";
    let run = |site: &Site, local: &str| {
        site.run("sh").args(["-c", script, site.import(&program).to_str().unwrap(), local]).ranks(3)
    };
    let job = run(&site, LOCAL_DISK).flags(["--hosts", HOSTS]).start();
    run_past_checkpoint(&job, 0);
    cluster.crash("n1");
    job.wait_recovered(1);
    job.open("1");

    run_past_checkpoint(&job, 2);
    let old_log = fs::File::open(site.path("out/log")).unwrap();
    cluster.cut_off("n3");
    job.wait_recovered(2);
    assert_eq!(old_log.metadata().unwrap().nlink(), 0, "late writes must land nowhere");
    cluster.reconnect("n3");
    open_all_gates(&site);
    job.finish().success();
    assert_as_undisturbed(&site, run);
}

on_each_mpi!(local_files_survive_a_wipe_and_unequal_ones_never_merge);
fn local_files_survive_a_wipe_and_unequal_ones_never_merge(mpi: &Mpi) {
    let program = mpi.compile("files/nodes.c");
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    let site = cluster.site();
    let run = |site: &Site, local: &str| site.run(site.import(&program)).args([local]).ranks(3);
    let job = run(&site, LOCAL_DISK).args(["same"]).flags(["--hosts", HOSTS]).start();
    run_past_checkpoint(&job, 0);
    let log = fs::File::open(site.path("out/log")).unwrap();
    job.stop().code(75);
    cluster.administer("n1", &format!("rm -r {LOCAL_DISK}/same"));

    let refusal = site.resume(&["--hosts", "n1:2,n2:1"]).finish().failure();
    refusal.says(&format!("ranks 0 and 1 each have a node-local file {LOCAL_DISK}/same/closed"));
    assert_eq!(log.metadata().unwrap().nlink(), 1, "a node that has left in order is not lost");
    // Every rank finds another's files where it arrives, or none.
    open_all_gates(&site);
    site.resume(&["--hosts", "n3:1,n1:1,n2:1"]).finish().success();
    assert_as_undisturbed(&site, run);
}

#[test]
fn equal_local_files_merge_and_part_for_as_long_as_they_do_not_change() {
    let program = need!(Flavor::Mpich5).compile("ring.c");
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let site = cluster.site();
    let script = "mkdir -p $1/work; echo table >$1/work/input; $0 100 2; \
        test $(cat $1/work/input) = table || exit 3; \
        if test -e change$BELAY_RANK; then echo more >>$1/work/input; rm $1/work/input; fi";
    let launch =
        site.run("sh").args(["-c", script, site.import(&program).to_str().unwrap(), LOCAL_DISK]);
    let job = launch.ranks(3).flags(["--hosts", "n1:2,n2:1"]).start();
    job.wait_at("0");
    job.stop().code(75);

    // On one machine no file is local, so nothing would notice a change.
    site.resume(&["--hosts", "localhost:3"]).finish().code(1).says("cannot both have it");

    // Ranks 0 and 1 are parted, and ranks 1 and 2 meet.
    let job = site.resume(&["--hosts", "n1:1,n2:2"]);
    job.wait_running();
    job.checkpoint();
    fs::write(site.path("change2"), "").unwrap();
    ["0", "1"].iter().for_each(|gate| site.open(gate));
    job.finish().code(1).says(&format!("has changed the node-local file {LOCAL_DISK}/work/input"));

    site.resume(&["--hosts", "n1:2,n2:1"]).finish().success();
}
