//! What it costs to watch nodes and to lose them, on a test cluster.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::checkpoint::{awake_after, time_of_day};
use crate::harness::cluster::LOCAL_DISK;
use crate::harness::outages::{self, Outage, Program};
use crate::harness::{Cluster, Melt};
use crate::samples::Samples;
use crate::table::{self, Target};
use crate::{Options, source};

pub fn detection(options: &Options) {
    const WINDOW: Duration = Duration::from_secs(5);
    // With nine nodes and more, n1 has a child.
    let (Some(mpi), Some(cluster)) = (options.mpis().next(), Cluster::with_ssh(16)) else { return };
    let launch = cluster.site().run(mpi.compile(source("asleep.c"))).ranks(16).every("auto");
    let job = launch.flags(["--hosts", "n[1-16]:1"]).start();
    job.checkpoint();
    thread::sleep(WINDOW);
    let hosts = [
        ("login", "the supervisor, with 8 children"),
        ("n1", "a node with a child"),
        ("n2", "a leaf"),
    ];
    let used_s = |host| {
        cluster.cgroup(host).get("cpuacct.usage").trim().parse::<f64>().expect("it is a number")
            / 1e9
    };
    let mut shares = hosts.map(|_| Samples::default());
    for _ in 0..options.rounds_or(7) {
        let (before, began) = (hosts.map(|(host, _)| used_s(host)), Instant::now());
        thread::sleep(WINDOW);
        for (((host, _), before), shares) in hosts.iter().zip(before).zip(&mut shares) {
            shares.push(1e6 * (used_s(host) - before) / began.elapsed().as_secs_f64());
        }
    }
    table::comparison("All the processor time of a host whose ranks sleep, in µs a second", "");
    for ((_, label), shares) in hosts.iter().zip(&shares) {
        table::compare(label, shares, &Samples::default(), Target::Under(1000.0));
    }
}

pub fn silence(options: &Options) {
    let Some(mpi) = options.mpis().next() else { return };
    table::comparison("From a node's silence to computing again, in s", "");
    for outage in [Outage::Crash, Outage::Partition] {
        let rounds = options.rounds_or(7);
        let measure = |round: u32| {
            let mut cluster = Cluster::with_ssh(3)?;
            let launch = cluster.site().run(mpi.compile(source("rewrite.c"))).args(["16", "gaps"]);
            let flags = ["--hosts", "n1:1,n2:1,n3:1", "--spares", "1", "--local-dir", LOCAL_DISK];
            let job = launch.flags(flags).start();
            awake_after(&job, 0.0);
            job.checkpoint();
            // The rounds cover the time between two heartbeats.
            thread::sleep(Duration::from_secs(1) + Duration::from_secs(1) * round / rounds);
            let silenced = time_of_day();
            match outage {
                Outage::Crash => cluster.crash("n2"),
                Outage::Partition => cluster.cut_off("n2"),
            }
            job.wait_recovered(1);
            Some(awake_after(&job, silenced + 1.0) - silenced)
        };
        let times = (0..rounds).filter_map(measure).collect();
        table::compare(&format!("{outage:?}"), &times, &Samples::default(), Target::Under(10.0));
    }
}

/// A hang or a wrong answer ends it with the evidence.
pub fn campaign(options: &Options) {
    /// Most of a job's time goes into waiting for a lease.
    const AT_ONCE: usize = 3;
    let Some(melt) = Melt::new(outages::RANKS, outages::MELT_STEPS) else { return };
    let mpis: Vec<_> = options.mpis().collect();
    let checkers = mpis.iter().map(|mpi| (mpi.flavor.name(), Program::Checker(mpi)));
    let programs: Vec<_> = checkers.chain([("LAMMPS", Program::Lammps(&melt))]).collect();
    let (next, tally) = (AtomicU64::new(0), Mutex::new(BTreeMap::<_, [usize; 3]>::new()));
    let work = || {
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            if number >= options.rounds_or(100).into() {
                return;
            }
            let (name, program) =
                programs[usize::try_from(number).expect("it is small") % programs.len()];
            let seed = options.seed * 1000 + number;
            eprintln!("job {number}: {name}, seed {seed}");
            let Some(outages) = outages::run(program, seed) else { return };
            let mut tally = tally.lock().expect("nothing panics with it");
            let counts = tally.entry(name).or_default();
            counts[2] += 1;
            outages.into_iter().for_each(|outage| counts[outage as usize] += 1);
        }
    };
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
    table::heading(
        "Outages survived",
        &["", "crashes", "partitions", "jobs with the right answer"],
    );
    for (name, counts) in tally.into_inner().expect("nothing has panicked") {
        let [crashes, partitions, jobs] = counts.map(|count| count.to_string());
        table::row(&[name, &crashes, &partitions, &jobs]);
    }
}
