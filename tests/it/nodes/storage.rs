//! `--local-dir` on several nodes: partners, draining, and disks that are lost, full or damaged.

use std::fs;
use std::path::PathBuf;

use belay_control::{Epoch, layout};
use rustix::process::Signal;

use crate::harness::{
    Cluster, Flavor, Job, LOCAL_DISK, Mpi, Outcome, PATIENCE, Process, Site, poll,
};

const HOSTS: [&str; 3] = ["n1", "n2", "n3"];
const RANKS: u32 = 4;

/// Rank 0 has the large image. It and rank 1 run on `n1`, whose partner is `n2`.
fn start(cluster: &Cluster, mpi: &Mpi) -> Job {
    let site = cluster.site();
    let launch = site.run(site.import(mpi.compile("state/large_memory.c"))).args(["24"]);
    let flags = ["--hosts", "n1:2,n2:1,n3:1", "--local-dir", LOCAL_DISK];
    let job = launch.ranks(RANKS).flags(flags).start();
    job.wait_at("restore");
    site.forbid_fresh_start();
    job
}

fn images(site: &Site, epoch: Epoch) -> Vec<PathBuf> {
    (0..RANKS).map(|rank| layout::image(&site.job_directory(), epoch, rank)).collect()
}

fn is_drained(site: &Site, epoch: Epoch) -> Option<()> {
    images(site, epoch).iter().all(|image| image.exists()).then_some(())
}

fn drained_checkpoint(job: &Job) -> Epoch {
    let epoch = job.checkpoint();
    job.wait_for("the drain", || is_drained(&job.site, epoch));
    epoch
}

/// An epoch that is only on the nodes, however quick the drain was.
fn undrained_checkpoint(job: &Job) -> Epoch {
    let epoch = drained_checkpoint(job);
    images(&job.site, epoch).iter().for_each(|image| fs::remove_file(image).unwrap());
    epoch
}

/// The ranks whose images a host has.
fn held(cluster: &Cluster, host: &str) -> String {
    let list = format!("find {LOCAL_DISK} -name '*.img' | sed 's/.*-//; s/.img//' | sort | xargs");
    cluster.administer(host, &list).trim().to_owned()
}

fn wipe(cluster: &Cluster, host: &str) {
    cluster.administer(host, &format!("find {LOCAL_DISK} -mindepth 1 -delete"));
}

fn assert_disks_empty(cluster: &Cluster, hosts: &[&str]) {
    let list = || hosts.iter().map(|host| cluster.administer(host, &format!("ls {LOCAL_DISK}")));
    poll(PATIENCE, || list().all(|names| names.is_empty()).then_some(()));
    assert_eq!(list().collect::<String>(), "");
}

pub fn kill_rank(cluster: &Cluster, job: &Job, rank: usize) -> Epoch {
    let before = job.wait_running();
    let victim = &before.ranks[rank];
    cluster.administer(&victim.host, &format!("kill -KILL {}", victim.pid.unwrap()));
    job.wait_recovered(before.restarts + 1).checkpoint
}

fn finish(job: Job) -> Outcome {
    job.open("restore");
    job.finish().success().prints("intact\n")
}

on_each_mpi!(a_stop_survives_the_wiping_of_every_disk);
fn a_stop_survives_the_wiping_of_every_disk(mpi: &Mpi) {
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    let job = start(&cluster, mpi);
    let site = job.site.clone();
    job.checkpoint();
    assert_eq!(HOSTS.map(|host| held(&cluster, host)), ["0 1 3", "0 1 2", "2 3"]);
    job.stop();
    assert_disks_empty(&cluster, &HOSTS);
    let job = site.resume(&["--hosts", "n3:3,n1:1"]);
    assert_eq!(job.wait_running().checkpoint, 2);
    assert_eq!(kill_rank(&cluster, &job, 3), 2);
    finish(job);
    assert_disks_empty(&cluster, &HOSTS);
}

#[test]
fn a_lost_nodes_images_come_from_its_partner() {
    let Some(mut cluster) = Cluster::with_ssh(3) else { return };
    let job = start(&cluster, &need!(Flavor::OpenMpi4));
    let epoch = undrained_checkpoint(&job);
    cluster.crash("n1");
    assert_eq!(job.wait_recovered(1).checkpoint, epoch);
    finish(job);
    assert_disks_empty(&cluster, &HOSTS[1..]);
}

#[test]
fn each_source_stands_in_for_the_one_before() {
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    let job = start(&cluster, &need!(Flavor::OpenMpi4));
    let (older, newer) = (drained_checkpoint(&job), undrained_checkpoint(&job));
    let damage = |host, epoch, block| {
        let write = format!("dd if=/dev/urandom of={{}} seek={block} count=1 conv=notrunc");
        let find = format!("find {LOCAL_DISK} -name '{epoch}-*-0.img' -exec {write} ';'");
        cluster.administer(host, &find);
    };
    damage("n1", newer, 0);
    wipe(&cluster, "n3");
    assert_eq!(kill_rank(&cluster, &job, 0), newer);
    job.wait_for_output("on n1 is damaged");

    // Both copies are bad, one of them only deep in its pages.
    damage("n1", newer, 0);
    damage("n2", newer, 100);
    assert_eq!(kill_rank(&cluster, &job, 0), older);

    HOSTS.iter().for_each(|host| wipe(&cluster, host));
    assert_eq!(kill_rank(&cluster, &job, 2), older);
    finish(job);
}

#[test]
fn a_full_partner_sends_images_to_the_job_directory() {
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    cluster.administer("n2", &format!("mount -o remount,size=1m {LOCAL_DISK}"));
    let job = start(&cluster, &need!(Flavor::OpenMpi4));
    let epoch = job.checkpoint();
    assert!(images(&job.site, epoch)[..3].iter().all(|image| image.exists()));
    assert_eq!(held(&cluster, "n2"), "");
    assert_eq!(kill_rank(&cluster, &job, 2), epoch);
    let outcome = finish(job).says("on n2 cannot take an image (it is full)");
    assert_eq!(outcome.stderr.matches("cannot take").count(), 1, "{outcome}");
}

#[test]
fn a_partner_that_falls_silent_in_mid_copy_holds_nothing_up() {
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    let job = start(&cluster, &need!(Flavor::OpenMpi4));
    let epoch = undrained_checkpoint(&job);
    // Control messages pass, and rank 0's image takes minutes.
    cluster.administer("n1", "tc qdisc add dev eth0 root tbf rate 1mbit burst 100k latency 50ms");
    let request = job.site.spawn(job.site.belay().arg("checkpoint").arg(job.site.job_directory()));
    let arriving = || cluster.administer("n2", &format!("find {LOCAL_DISK} -name '2-*'"));
    let is_copying =
        || (held(&cluster, "n1").contains("0 0") && arriving().contains("2-")).then_some(());
    job.wait_for("the copy to begin", is_copying);
    cluster.cut_off("n2");
    cluster.administer("n1", "tc qdisc delete dev eth0 root");
    assert_eq!(job.wait_recovered(1).checkpoint, epoch);
    drop(request);
    finish(job);
}

#[test]
fn nodes_drain_what_was_committed_when_their_supervisor_dies() {
    let Some(cluster) = Cluster::with_ssh(3) else { return };
    let job = start(&cluster, &need!(Flavor::OpenMpi4));
    let (site, epoch) = (job.site.clone(), undrained_checkpoint(&job));
    wipe(&cluster, "n1");
    let is_supervisor = |it: &Process| it.command_line().split(' ').nth(1) == Some("run");
    assert!(job.descendants().into_iter().find(is_supervisor).unwrap().signal(Signal::KILL));
    assert!(poll(PATIENCE, || is_drained(&site, epoch)).is_some());
    assert_disks_empty(&cluster, &HOSTS);
    let job = site.resume(&[]);
    assert_eq!(job.wait_running().checkpoint, epoch);
    finish(job);
}
