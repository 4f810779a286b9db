//! What costs a job a rollback.

use rustix::process::Signal;

use super::{finish_ring, hosts, ring_past_a_checkpoint};
use crate::harness::cluster::LOCAL_DISK;
use crate::harness::outages::{self, Program, assert_clean};
use crate::harness::{Cluster, Flavor, Melt, Mpi};

fn a_crashed_nodes_ranks_go_to_a_spare(mpi: &Mpi) {
    let Some(mut cluster) = Cluster::with_ssh(3) else { return };
    let flags = ["--hosts", "n1:2,n2:2,n3:2", "--spares", "1", "--local-dir", LOCAL_DISK];
    let job = ring_past_a_checkpoint(&cluster, mpi, 4, &flags);
    assert_eq!(hosts(&job), ["n1", "n1", "n2", "n2"]);
    cluster.crash("n1");
    job.wait_recovered(1);
    assert_eq!(hosts(&job), ["n3", "n3", "n2", "n2"]);
    finish_ring(job, 1);
    ["n2", "n3"].iter().for_each(|host| assert_clean(&cluster, host));
}
on_each_mpi!(a_crashed_nodes_ranks_go_to_a_spare);

#[test]
fn a_node_that_is_cut_off_has_ended_its_ranks_before_they_are_replaced() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let job =
        ring_past_a_checkpoint(&cluster, &need!(Flavor::Mpich5), 3, &["--hosts", "n1:1,n2:2"]);
    cluster.cut_off("n2");
    job.wait_recovered(1);
    assert_eq!(hosts(&job), ["n1"; 3]);
    assert!(!cluster.administer("n2", "ps -e -o comm=").contains("ring"));
    finish_ring(job, 1);
    assert_clean(&cluster, "n2");
}

#[test]
fn a_supervisor_that_is_cut_off_for_a_while_does_not_blame_its_nodes() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let job =
        ring_past_a_checkpoint(&cluster, &need!(Flavor::Mpich5), 2, &["--hosts", "n1:1,n2:1"]);
    cluster.cut_off("login");
    cluster.administer("n1", "while ps -e -o comm= | grep -q ring; do sleep 0.1; done");
    cluster.reconnect("login");
    job.wait_recovered(1);
    assert_eq!(hosts(&job), ["n1", "n2"]);
    finish_ring(job, 1);
}

#[test]
fn of_two_nodes_that_cannot_reach_each_other_one_is_left() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    cluster.administer("n1", "ip route add unreachable $(getent hosts n2 | cut -d' ' -f1)");
    let launch = cluster.site().run(need!(Flavor::Mpich5).compile("ring.c")).args(["100", "2"]);
    let job = launch.ranks(2).flags(["--hosts", "n1:1,n2:1"]).start();
    job.wait_for_output("cannot reach");
    job.open("0");
    job.wait_at("1");
    let hosts = hosts(&job);
    assert_eq!(hosts[0], hosts[1]);
    finish_ring(job, 1);
}

/// With sixteen nodes, each odd one is the parent of the next.
#[test]
fn sixty_four_ranks_on_sixteen_nodes_survive_the_loss_of_a_parent_and_of_a_leaf() {
    let Some(mut cluster) = Cluster::with_ssh(16) else { return };
    let flags = ["--hosts", "n[1-16]:4", "--local-dir", LOCAL_DISK];
    let job = ring_past_a_checkpoint(&cluster, &need!(Flavor::Mpich5), 64, &flags);
    cluster.crash("n5");
    job.wait_recovered(1);
    job.checkpoint();
    cluster.cut_off("n12");
    job.wait_recovered(2);
    let hosts = hosts(&job);
    assert_eq!(hosts[20..24], ["n6"; 4]);
    assert!(!hosts.iter().any(|host| host == "n5" || host == "n12"), "{hosts:?}");
    finish_ring(job, 2);
}

#[test]
fn a_rank_an_agent_and_a_controller_are_each_replaced() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let flags = ["--hosts", "n1:1,n2:1"];
    let job = ring_past_a_checkpoint(&cluster, &need!(Flavor::OpenMpi4), 2, &flags);
    for generations in 0..3 {
        assert_eq!(hosts(&job), ["n1", "n2"]);
        let mut victim = job.status().ranks[1].pid.unwrap().to_string();
        for _ in 0..generations {
            victim = cluster.administer("n2", &format!("ps -o ppid= -p {}", victim.trim()));
        }
        cluster.administer("n2", &format!("kill -KILL {victim}"));
        job.wait_recovered(generations + 1);
    }
    finish_ring(job, 3);
    assert_clean(&cluster, "n2");
}

#[test]
fn a_killed_supervisor_leaves_nothing_running_and_the_job_resumes_on_fewer_nodes() {
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    let flags = ["--hosts", "n1:1,n2:1,n3:1"];
    let job = ring_past_a_checkpoint(&cluster, &need!(Flavor::OpenMpi5), 3, &flags);
    let site = job.site.clone();
    let supervisor =
        job.descendants().into_iter().find(|it| it.command_line().contains("belay run"));
    assert!(supervisor.unwrap().signal(Signal::KILL));
    ["n1", "n2", "n3"].iter().for_each(|host| assert_clean(&cluster, host));
    site.open("1");
    let outcome = site.resume(&["--hosts", "n3:2,n1:1"]).finish().success();
    outcome.prints("stage 2: 900\n");
}

#[test]
fn with_every_node_lost_the_job_ends_and_keeps_its_checkpoint() {
    let Some(mut cluster) = Cluster::with_ssh(2) else { return };
    let job =
        ring_past_a_checkpoint(&cluster, &need!(Flavor::Mpich5), 2, &["--hosts", "n1:1,n2:1"]);
    let site = job.site.clone();
    ["n1", "n2"].iter().for_each(|host| cluster.crash(host));
    let outcome = job.finish().code(1);
    assert!(outcome.stderr.contains("belay resume"), "{outcome}");
    ["n1", "n2"].iter().for_each(|host| cluster.boot(host));
    site.open("1");
    site.resume(&[]).finish().success().prints("stage 2: 600\n");
}

#[test]
fn a_lost_host_that_comes_back_is_a_spare() {
    let Some(mut cluster) = Cluster::with_ssh(2) else { return };
    let job =
        ring_past_a_checkpoint(&cluster, &need!(Flavor::Mpich5), 2, &["--hosts", "n1:1,n2:1"]);
    cluster.crash("n2");
    job.wait_recovered(1);
    cluster.boot("n2");
    job.wait_for_output("n2 is back");
    cluster.crash("n1");
    job.wait_recovered(2);
    assert_eq!(hosts(&job), ["n2"; 2]);
    finish_ring(job, 2);
}

fn a_campaign_of_outages(mpi: &Mpi) {
    outages::run(Program::Checker(mpi), mpi.flavor as u64);
}
on_each_mpi!(a_campaign_of_outages);

#[test]
fn lammps_survives_an_outage() {
    let Some(melt) = Melt::new(outages::RANKS, outages::MELT_STEPS) else { return };
    outages::run(Program::Lammps(&melt), 3);
}
