//! What is chosen for speed does no harm, also across a rollback.

use crate::harness::{Flavor, Mpi, Site};

on_each_mpi!(a_long_message_does_not_wait_for_a_sender_that_computes);
fn a_long_message_does_not_wait_for_a_sender_that_computes(mpi: &Mpi) {
    let job = Site::new().run(mpi.compile("absent_sender.c")).start();
    for round in 0..3 {
        job.wait_at(&round.to_string());
        if round == 1 {
            job.site.forbid_fresh_start();
            job.checkpoint();
            job.kill_and_recover(0);
        }
        job.open(&round.to_string());
    }
    job.finish().success();
}

#[test]
fn mpich_reduces_a_small_vector_in_one_step_also_after_a_rollback() {
    let launch = Site::new().run(need!(Flavor::Mpich5).compile("reductions.c"));
    let job = launch.env("FI_BELAY_COUNTERS", "yes").start();
    job.wait_at("half");
    job.site.forbid_fresh_start();
    job.checkpoint();
    job.kill_and_recover(1);
    job.open("half");
    let stderr = job.finish().success().stderr;
    // By its own rules it sends two halves each time.
    assert!(stderr.contains("rank 0: short: sent 200 messages of 25600 bytes"), "{stderr}");
}
