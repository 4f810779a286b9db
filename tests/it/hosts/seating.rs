//! Where ranks sit, on pretended hosts.

use super::{RING_OF_FOUR, assert_nothing_is_left, ring, seats, take_down};
use crate::harness::{Flavor, Site};

#[test]
fn ranks_go_to_a_spare_then_to_survivors_and_back_to_a_host_that_returns() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let job = ring(&mpi, &site).hosts("a:1,b:1,c:2,d").flags(["--spares", "1"]).start();
    job.wait_at("0");
    assert_eq!(seats(&job.status()), "a b c c");
    job.checkpoint();
    site.forbid_fresh_start();

    take_down(&site, "c");
    assert_eq!(seats(&job.wait_recovered(1)), "a b d d");
    take_down(&site, "d");
    assert_eq!(seats(&job.wait_recovered(2)), "a b a b");
    site.write("login-d", "");
    job.wait_for_output("d is back");
    assert_eq!(seats(&job.kill_and_recover(0)), "a b d d");

    job.open("0");
    job.finish().success().prints(RING_OF_FOUR).says("2 ranks move from d to a, b");
    assert_nothing_is_left(&site);
}

#[test]
fn a_resumed_job_takes_its_earlier_hosts_that_answer_but_not_one_that_it_left() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let job = ring(&mpi, &site).hosts("n[1-4]:1").start();
    job.wait_at("0");
    site.ask("move", &["--from", "n9"]).failure().says("its hosts are n1, n2, n3, n4");
    site.ask("move", &["--from", "n2"]).success();
    job.stop();
    site.forbid_fresh_start();

    take_down(&site, "n3");
    let job = site.resume(&[]);
    assert_eq!(seats(&job.wait_running()), "n1 n1 n4 n4");
    job.stop().says("going on without n3: unreachable: No route to host");

    site.resume(&["--hosts", "n1:2,n3:2"]).finish().failure().says("cannot start on n3");
    let job = site.resume(&["--hosts", "localhost"]);
    job.wait_running();
    site.ask("move", &["--from", &job.status().ranks[0].host]).failure().says("nowhere to go");
    job.open("0");
    job.finish().success().prints("stage 1: 80\n");
}

#[test]
fn host_files_and_a_pbs_allocation_give_the_ranks() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let program = mpi.compile("ring.c");
    let run = |flags: &[&str], expected: &str| {
        let mut command = site.belay();
        command.args(["run", "--fresh", "--rsh", &site.local_rsh()]).args(flags);
        command.arg("--dir").arg(site.job_directory()).arg(&program).args(["1", "1"]);
        let job = site.spawn(command.env("PBS_NODEFILE", site.path("nodes")));
        job.wait_for_output("waits at gate 0");
        assert_eq!(seats(&job.wait_running()), expected);
        job.stop();
    };
    site.write("nodes", "a\nb\na\n");
    site.write("hosts", "# ours\nc slots=1 max_slots=1\nd slots=2\n");
    run(&[], "a a b");
    run(&["--hostfile", "hosts", "-n", "2"], "c d");
    run(&["--hostfile", "hosts", "-n", "5"], "c d d d d");
}
