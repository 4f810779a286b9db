//! Hosts that differ, behind a real sshd.

use rustix::process::Signal;

use super::{RING_OF_FOUR, assert_nothing_is_left, ring, seats};
use crate::harness::{Cluster, Flavor};

#[test]
fn hosts_that_are_cut_off_or_lack_something_are_named() {
    let mpi = need!(Flavor::Mpich5);
    let Some(cluster) = Cluster::with_ssh(6) else { return };
    let site = cluster.site();
    let hosts = ["--hosts", "n[1-6]:1", "--local-dir", "/run/local/images"];
    let launch = ring(&mpi, &site).flags(hosts);
    let (root, job) = (site.root().display(), site.job_directory());
    site.output(site.command("mkdir").arg(&job)).success();
    let program = std::fs::read_dir(site.path("")).unwrap().next().unwrap().unwrap().path();
    cluster.cut_off("n2");
    cluster.administer("n3", &format!("mount --bind /dev/null {root}/belay"));
    cluster.administer("n4", &format!("mount --bind /dev/null {}", program.display()));
    cluster.administer("n5", &format!("mount -t tmpfs none {}", job.display()));
    cluster.administer("n6", "chmod 755 /run/local");
    let outcome = (launch.finish().failure())
        .says("n2: unreachable: ssh: connect to host n2")
        .says("n3: `belay` is neither at")
        .says(&format!("n4: `{}`", program.display()))
        .says("n5: it cannot see the job directory")
        .says("n6: it cannot write in /run/local/images");
    assert!(!outcome.stderr.contains("n1"), "{outcome}");
    assert_nothing_is_left(&site);
}

#[test]
fn a_job_outlives_its_logins_and_shuns_a_lesser_processor() {
    let mpi = need!(Flavor::Mpich5);
    let Some(mut cluster) = Cluster::with_ssh(3) else { return };
    let site = cluster.site();
    let lessen =
        "sed 's/ popcnt//' /proc/cpuinfo >/run/cpuinfo; mount --bind /run/cpuinfo /proc/cpuinfo";
    cluster.administer("n3", lessen);
    let job = ring(&mpi, &site).flags(["--hosts", "n[1-3]:2", "--spares", "1"]).start();
    job.wait_at("0");
    let mut logins = job.descendants();
    logins.retain(|it| it.command_line().starts_with("ssh ") && it.signal(Signal::KILL));
    assert_eq!(logins.len(), 3);
    job.checkpoint();
    assert_eq!(job.status().restarts, 0);
    site.forbid_fresh_start();

    cluster.crash("n2");
    assert_eq!(seats(&job.wait_recovered(1)), "n1 n1 n1 n1");
    site.ask("move", &["--from", "n1"]).failure().says("the best lacks popcnt");
    cluster.boot("n2");
    job.wait_for_output("n2 is back");
    let before = job.stop().stdout;
    site.resume(&["--hosts", "n3:4"]).finish().failure().says("the best lacks popcnt");

    let job = site.resume(&["--hosts", "n[1-3]:2"]);
    assert_eq!(seats(&job.wait_running()), "n1 n1 n2 n2");
    job.open("0");
    assert_eq!(before + &job.finish().success().stdout, RING_OF_FOUR);
    assert_nothing_is_left(&site);
}

#[test]
fn a_substitute_mpi_reaches_hosts_whose_cache_is_their_own() {
    let (debians, substitute) = (need!(Flavor::Mpich4), need!(Flavor::Mpich5));
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let (site, compiler) = (cluster.site(), substitute.tool("mpicc"));
    site.open("0");
    let launch = ring(&debians, &site).flags(["--hosts", "n1:2,n2:2", "--mpi"]);
    let launch = launch.flags([compiler.ancestors().nth(2).unwrap()]);
    launch.env("BELAY_CACHE_DIR", "/run/local/cache").finish().success().prints(RING_OF_FOUR);
}

#[test]
fn a_throttled_host_gets_fewer_ranks() {
    let mpi = need!(Flavor::Mpich5);
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let site = cluster.site();
    for (host, percent) in [("n1", 10), ("n2", 50)] {
        cluster.cgroup(host).throttle(percent);
        // The highest weight, so that the machine's other work takes nothing from the quota.
        cluster.cgroup(host).set("cpu.shares", 1 << 18);
    }
    let flags = ["measure", "speed", "--json", "--hosts", "n1,n2"];
    let speeds = site.output(site.belay().args(flags)).success().json();
    let nodes = speeds["nodes"].as_array().unwrap();
    assert_eq!([&nodes[0]["cores"], &nodes[1]["cores"], &nodes[1]["speed"]], [0.1, 0.5, 1.0]);

    let job = ring(&mpi, &site).flags(["--hosts", "n1,n2"]).start();
    let seats = seats(&job.wait_until("the ranks", |status| status.ranks.len() == 4));
    assert!(seats.ends_with("n2 n2 n2"), "{seats}");
    job.wait_for_output("placed by speed: n1:");
}
