//! Exit codes, signals and the crash-loop rule.

use rustix::process::Signal;

use super::conduct;
use crate::harness::{Flavor, Job, Mpi, Site};

on_each_mpi!(a_rank_that_means_it_ends_the_job);
fn a_rank_that_means_it_ends_the_job(mpi: &Mpi) {
    for (arguments, code, message) in [
        (["exit", "7"], 7, "rank 1 exited with code 7"),
        (["abort", "9"], 9, "rank 1 called MPI_Abort"),
        (["exit", "0"], 1, "rank 1 exited without calling MPI_Finalize"),
    ] {
        let site = Site::new();
        conduct(&site, mpi, &arguments).finish().code(code).says(message);
        let status = site.status();
        assert_eq!((status.state.as_str(), status.restarts), ("failed", 0));
    }
}

#[test]
fn a_script_that_never_uses_mpi_is_not_a_success() {
    let run = Site::new().run("sh").args(["-c", "echo hello"]);
    run.finish().failure().says("not an MPI program").prints("hello\nhello\n");
}

#[test]
fn a_repeated_crash_ends_the_job_and_shows_the_stacks() {
    let site = Site::new();
    let run = conduct(&site, &need!(Flavor::OpenMpi4), &["crash", "200"]).ranks(3);
    run.finish()
        .code(139)
        .says("SIGSEGV")
        .says("where the ranks were")
        .says("wait_for_the_culprit");
    assert_eq!(site.status().restarts, 1);
}

#[test]
fn the_culprit_is_shown_when_fortran_overflows_its_stack() {
    let program = need!(Flavor::OpenMpi4).compile_with("overflow.f90", &["-O0"]);
    let small_stack = ["sh", "-c", "ulimit -s 2048 && exec \"$@\"", "sh"];
    let outcome = Site::new().run(program).under(&small_stack).finish();
    outcome.code(139).says("rank 1:\n    descend");
}

#[test]
fn a_filter_does_not_take_a_death_for_the_end_of_the_output() {
    let ring = need!(Flavor::OpenMpi4).compile("ring.c");
    let job = Site::new().run("sh").args(["-c", "$0 100 1 | cat | tail -n 1"]).args([ring]).start();
    for _ in 0..3 {
        job.wait_at("0");
        job.kill_and_recover(0);
    }
    job.open("0");
    job.finish().success().prints("stage 1: 400\n");
}

#[test]
fn a_filter_sees_the_end_of_a_program_that_gives_up() {
    let program = need!(Flavor::OpenMpi4).compile("conduct.c");
    let script = "set -o pipefail; $0 exit 5 | cat";
    Site::new().run("bash").args(["-c", script]).args([program]).finish().code(5);
}

#[test]
fn checkpoints_before_a_crash_do_not_keep_it_going() {
    let site = Site::new();
    let run = conduct(&site, &need!(Flavor::OpenMpi4), &["crash", "500"]).every("0.05s");
    run.finish().code(139).says("in a row");
    assert_eq!(site.status().state, "failed");
}

#[test]
fn max_restarts_leaves_a_job_that_can_be_resumed() {
    let site = Site::new();
    let job =
        conduct(&site, &need!(Flavor::OpenMpi4), &["wait"]).flags(["--max-restarts", "1"]).start();
    job.checkpoint();
    job.kill_and_recover(0);
    job.kill_rank(0);
    job.finish().code(137).says("--max-restarts").says("belay resume");
    resume_to_the_end(&site);
}

fn resume_to_the_end(site: &Site) {
    site.forbid_fresh_start();
    site.open("0");
    site.resume(&[]).finish().success();
}

#[test]
fn ctrl_c_keeps_the_last_checkpoint() {
    let site = Site::new();
    let job = conduct(&site, &need!(Flavor::OpenMpi4), &["wait"]).start();
    job.wait_at("0");
    let epoch = job.checkpoint();
    job.signal(Signal::INT);
    job.finish().code(130).says("belay resume");
    assert!(site.processes().is_empty());
    let status = site.status();
    assert_eq!((status.state.as_str(), status.checkpoint), ("stopped", epoch));
    resume_to_the_end(&site);
}

#[test]
fn sigterm_checkpoints_and_stops() {
    let site = Site::new();
    let job = conduct(&site, &need!(Flavor::OpenMpi4), &["wait"]).start();
    job.wait_at("0");
    job.signal(Signal::TERM);
    job.finish().code(Job::STOPPED).says("stopped at checkpoint 1");
    resume_to_the_end(&site);
}

#[test]
fn sigusr1_reaches_every_rank() {
    let job = conduct(&Site::new(), &need!(Flavor::OpenMpi4), &["signal"]).start();
    job.wait_at("0");
    job.signal(Signal::USR1);
    job.finish().success().prints("signalled\nsignalled\n");
}
