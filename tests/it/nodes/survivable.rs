//! What costs a job no rollback.

use std::thread::sleep;

use belay_control::lease::LEASE;

use super::{finish_ring, hosts, ring_past_a_checkpoint};
use crate::harness::cluster::LOCAL_DISK;
use crate::harness::outages::assert_clean;
use crate::harness::{Cluster, Flavor, campaign};

#[test]
fn a_node_or_a_supervisor_that_stands_still_is_not_given_up() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let launch = cluster.site().run(need!(Flavor::Mpich5).compile("campaign.c"));
    let job = launch.every("0.5s").flags(["--hosts", "n1:1,n2:1"]).start();
    let site = job.site.clone();
    for host in ["n2", "login"] {
        job.checkpoint();
        cluster.cgroup(host).set("freezer.state", "FROZEN");
        sleep(LEASE * 3 / 2);
        cluster.cgroup(host).thaw();
    }
    campaign::check_answer(job, 2);
    assert_eq!(site.status().restarts, 0);
}

#[test]
fn a_spare_is_lost_without_a_rollback() {
    let Some(mut cluster) = Cluster::with_ssh(2) else { return };
    let flags = ["--hosts", "n1:2,n2:2", "--spares", "1"];
    let job = ring_past_a_checkpoint(&cluster, &need!(Flavor::Mpich5), 2, &flags);
    cluster.crash("n2");
    job.wait_for_output("lost n2");
    job.checkpoint();
    finish_ring(job, 0);
}

#[test]
fn a_job_moves_off_a_node_which_can_then_be_switched_off() {
    let Some(mut cluster) = Cluster::with_ssh(10) else { return };
    // n1 is the parent of n2.
    let flags = ["--hosts", "n[1-10]:1", "--spares", "7", "--local-dir", LOCAL_DISK];
    let job = ring_past_a_checkpoint(&cluster, &need!(Flavor::OpenMpi4), 3, &flags);
    let refusal = job.site.ask("move", &["--from", "n11"]).code(1);
    assert!(refusal.stderr.contains("n11"), "{refusal}");
    job.site.ask("move", &["--from", "n1"]).success();
    assert_eq!(hosts(&job), ["n4", "n2", "n3"]);
    assert_clean(&cluster, "n1");
    cluster.crash("n1");
    job.checkpoint();
    assert_eq!(job.stderr().matches("rank 0 waits at gate 1").count(), 1);
    finish_ring(job, 0);
}

#[test]
fn every_connection_of_a_node_is_reset_again_and_again() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let launch = cluster.site().run(need!(Flavor::Mpich5).compile("campaign.c")).ranks(3);
    let job =
        launch.every("0.2s").flags(["--hosts", "n1:1,n2:2", "--local-dir", LOCAL_DISK]).start();
    let site = job.site.clone();
    for _ in 0..10 {
        let lines = job.wait_running().ranks.len() + job.stdout().lines().count();
        job.wait_for_output(&format!("line {lines}\n"));
        let reset = cluster.administer("n2", "ss -HKt state established dst 10.0.0.0/8");
        assert!(reset.lines().count() >= 2, "{reset}");
    }
    campaign::check_answer(job, 3);
    assert_eq!(site.status().restarts, 0);
}

#[test]
fn strangers_at_every_port_cost_the_job_nothing() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let flags = ["--hosts", "n1:1,n2:1", "--local-dir", LOCAL_DISK];
    let job = ring_past_a_checkpoint(&cluster, &need!(Flavor::OpenMpi4), 2, &flags);
    let script = r#"
        for port in $(ss -Hltn 'sport != :22' | awk '{ sub(/.*:/, "", $4); print $4 }'); do
            head -c 100000 /dev/urandom 2>&- >/dev/tcp/127.0.0.1/$port
            for _ in $(seq 100); do exec {silent}<>/dev/tcp/127.0.0.1/$port; done
            count=$((count + 1))
        done
        echo "$count ports"; sleep infinity"#;
    let site = cluster.on("n2", &job.site);
    let strangers = site.spawn(site.command("bash").args(["-c", script]));
    strangers.wait_for_output(" ports");
    assert!(strangers.stdout().starts_with(char::is_numeric));
    job.checkpoint();
    cluster.administer("n1", &format!("kill -KILL {}", job.status().ranks[0].pid.unwrap()));
    job.wait_recovered(1);
    finish_ring(job, 1);
}
