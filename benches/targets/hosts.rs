//! Starting on several hosts, and placing ranks on unequal ones.

use std::time::Instant;

use crate::harness::{Cluster, Flavor, Outcome};
use crate::samples::Samples;
use crate::table::{self, Target};
use crate::{Options, source};

const RANKS: u32 = 6;
/// One whole core, and half of another.
const SPEED: f64 = 1.5;
const STEPS_AND_SWEEPS: [&str; 2] = ["100", "2000"];
const STARTUP_NODES: usize = 4;

/// The ideal time is that of one rank alone on the whole core, times the ranks, over the speed.
pub fn unequal(options: &Options) {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    for (host, core) in [("n1", 0), ("n2", 1)] {
        cluster.cgroup(host).set("cpuset.cpus", core);
    }
    cluster.cgroup("n2").throttle(50);
    table::comparison("6 ranks on a whole node and one throttled to half, in s", "ideal");
    for mpi in options.mpis() {
        let site = cluster.site();
        let program = site.import(mpi.compile(source("relax.c")));
        let seconds = |hosts: &str, ranks| -> f64 {
            let launch = site.run(&program).args(STEPS_AND_SWEEPS).ranks(ranks);
            let Outcome { stdout, .. } = launch.flags(["--hosts", hosts]).finish().success();
            stdout.split(' ').next().and_then(|it| it.parse().ok()).expect("it prints its time")
        };
        let [mut ideal, mut by_speed, mut equal]: [Samples; 3] = Default::default();
        for _ in 0..options.rounds_or(7) {
            ideal.push(seconds("n1:1", 1) * f64::from(RANKS) / SPEED);
            by_speed.push(seconds("n1,n2", RANKS));
            equal.push(seconds("n1:3,n2:3", RANKS));
        }
        let name = mpi.flavor.name();
        table::compare(&format!("{name}, by speed"), &by_speed, &ideal, Target::RatioAtMost(1.1));
        table::compare(&format!("{name}, equal shares"), &equal, &ideal, Target::None);
    }
}

pub fn startup(options: &Options) {
    let Some(cluster) = Cluster::with_slurm(STARTUP_NODES, &[]) else { return };
    table::comparison("Start to exit of an empty program on 4 nodes, in ms", "mpirun");
    for mpi in options.mpis() {
        let site = cluster.site();
        let program = site.import(mpi.compile("empty.c"));
        let hosts = Vec::from_iter((1..=STARTUP_NODES).map(|it| format!("n{it}:1"))).join(",");
        let mpirun = mpi.mpirun(STARTUP_NODES.try_into().expect("it is small"));
        let host_flag = if mpi.flavor == Flavor::Mpich5 { "-hosts" } else { "--host" };
        let allocation = ["--quiet".to_owned(), format!("--nodes={STARTUP_NODES}")];
        for in_slurm in [false, true] {
            let milliseconds = |under_belay: bool| {
                let mut command = site.command(if in_slurm { "salloc" } else { "env" });
                command.args(allocation.iter().filter(|_| in_slurm));
                match under_belay {
                    true => command.args(["belay", "run"]),
                    false => command.arg(mpirun.get_program()).args(mpirun.get_args()),
                };
                if !in_slurm {
                    command.args([if under_belay { "--hosts" } else { host_flag }, &hosts]);
                }
                // A new allocation waits until the last has been cleared away.
                while !site.output(site.command("squeue").arg("-h")).stdout.is_empty() {}
                let began = Instant::now();
                site.output(command.arg(&program)).success();
                began.elapsed().as_secs_f64() * 1e3
            };
            let rounds = (0..options.rounds_or(9)).map(|_| [true, false].map(milliseconds));
            let rounds: Vec<_> = rounds.collect();
            let [belay, peer] = [0, 1].map(|side| rounds.iter().map(|it| it[side]).collect());
            let label =
                format!("{}, {}", mpi.flavor.name(), if in_slurm { "Slurm" } else { "ssh" });
            table::compare(&label, &belay, &peer, Target::None);
        }
    }
}
