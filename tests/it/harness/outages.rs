//! Crashes nodes and cuts them off at random moments, and checks what the job leaves.

use std::thread::sleep;
use std::time::Duration;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::cluster::LOCAL_DISK;
use super::{Cluster, Job, Melt, Mpi, PATIENCE, campaign, poll};

pub const RANKS: u32 = 4;
pub const MELT_STEPS: usize = 3000;
const NODES: usize = 4;

#[derive(Clone, Copy)]
pub enum Program<'a> {
    /// `campaign.c` on this MPI.
    Checker(&'a Mpi),
    Lammps(&'a Melt),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    Crash,
    Partition,
}

/// Runs one job with node-local images on a cluster of its own, and gives the outages that it met:
/// one, or in a third of the jobs a second during the recovery. Panics on a hang or a wrong result.
pub fn run(program: Program<'_>, seed: u64) -> Option<Vec<Outage>> {
    let mut numbers = ChaCha8Rng::seed_from_u64(seed);
    let mut below = |bound: usize| numbers.next_u32() as usize % bound;
    let mut cluster = Cluster::with_ssh(NODES)?;
    let site = cluster.site();
    let launch = match program {
        Program::Checker(mpi) => site.run(mpi.compile("campaign.c")).ranks(RANKS),
        Program::Lammps(melt) => melt.launch(&site),
    };
    let placement: &[&str] = match below(3) {
        0 => &["--hosts", "n1:1,n2:1,n3:1,n4:1"],
        1 => &["--hosts", "n1:2,n2:1,n3:1,n4:2", "--spares", "1"],
        _ => &["--hosts", "n1:2,n2:2,n3:2,n4:1", "--spares", "2"],
    };
    let job = launch.every("0.5s").flags(placement).flags(["--local-dir", LOCAL_DISK]).start();

    let mut hosts = working_hosts(&job);
    // One in five is hit in its start-up, or soon after.
    match program {
        _ if below(5) == 0 => sleep(millis(below(300))),
        Program::Checker(_) => sleep(millis(below(3000))),
        Program::Lammps(_) => Melt::wait_for_step(&job, below(MELT_STEPS * 3 / 4)),
    }
    let (mut outages, mut struck) = (Vec::new(), Vec::new());
    for is_first in [true, false].into_iter().take(1 + usize::from(below(3) == 0)) {
        if !is_first {
            sleep(millis(below(8000)));
        }
        let host = hosts.swap_remove(below(hosts.len()));
        let outage = [Outage::Crash, Outage::Partition][below(2)];
        if !is_first && job.has_ended() {
            break;
        }
        match outage {
            Outage::Crash => cluster.crash(&host),
            Outage::Partition => cluster.cut_off(&host),
        }
        outages.push(outage);
        struck.push(host);
    }
    // The nodes come back while the job still runs, as soon as it has given up on the first.
    job.wait_for_output(&format!("lost {}", struck[0]));
    for (host, outage) in struck.iter().zip(&outages) {
        match outage {
            Outage::Crash => cluster.boot(host),
            Outage::Partition => cluster.reconnect(host),
        }
    }
    match program {
        Program::Checker(_) => campaign::check_answer(job, RANKS),
        Program::Lammps(melt) => melt.check_ending(job),
    }
    let restarts = site.status().restarts as usize;
    assert!(restarts <= outages.len(), "{restarts} restarts after {outages:?}\n{}", site.log());
    for host in (1..=NODES).map(|number| format!("n{number}")) {
        assert_clean(&cluster, &host);
    }
    Some(outages)
}

/// Waits until the host has no process of the job's user, and then nothing on its own disk.
#[track_caller]
pub fn assert_clean(cluster: &Cluster, host: &str) {
    let left = || {
        let script =
            format!("ps -N -u root -o comm= | grep -v sshd; find {LOCAL_DISK} /dev/shm -type f");
        cluster.administer(host, &script)
    };
    assert!(poll(PATIENCE, || left().is_empty().then_some(())).is_some(), "{host}: {}", left());
}

fn working_hosts(job: &Job) -> Vec<String> {
    let status = job.wait_until("every rank to start", |it| it.ranks.len() == RANKS as usize);
    let mut hosts: Vec<_> = status.ranks.into_iter().map(|rank| rank.host).collect();
    hosts.dedup();
    hosts
}

fn millis(count: usize) -> Duration {
    Duration::from_millis(count as u64)
}
