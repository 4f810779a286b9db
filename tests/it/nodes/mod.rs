//! Jobs on a cluster whose nodes crash and are cut off.

mod limits;
mod losses;
mod seats;
mod storage;
mod survivable;

use crate::harness::{Cluster, Job, Mpi};
use crate::recovery::ring_output;

/// A ring that has been checkpointed at its first gate, and has gone on to its second.
fn ring_past_a_checkpoint(cluster: &Cluster, mpi: &Mpi, ranks: u32, flags: &[&str]) -> Job {
    let launch = cluster.site().run(mpi.compile("ring.c")).args(["100", "2"]);
    let job = launch.ranks(ranks).flags(flags).start();
    job.wait_at("0");
    job.site.forbid_fresh_start();
    job.checkpoint();
    job.open("0");
    job.wait_at("1");
    job
}

#[track_caller]
fn finish_ring(job: Job, restarts: u32) {
    let site = job.site.clone();
    let ranks = u32::try_from(job.wait_running().ranks.len()).unwrap();
    job.open("1");
    let outcome = job.finish().success().prints(&ring_output(ranks, 0..=2));
    assert_eq!(site.status().restarts, restarts, "{outcome}");
}

/// Each rank's host, in order.
fn hosts(job: &Job) -> Vec<String> {
    job.wait_running().ranks.into_iter().map(|rank| rank.host).collect()
}
