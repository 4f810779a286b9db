//! Starting in a Slurm allocation, and outliving Slurm's signals.

use std::path::Path;

use super::{RING_OF_FOUR, seats};
use crate::harness::{Cluster, Flavor, Job, Site};

/// Runs the script in an allocation. It is not a batch job, so nothing is requeued.
fn allocate(site: &Site, flags: &str, script: &str) -> Job {
    site.spawn(
        site.command("salloc").arg("--quiet").args(flags.split(' ')).args(["sh", "-ec", script]),
    )
}

fn run(site: &Site, program: &Path, arguments: &str) -> String {
    let (job, program) = (site.job_directory(), site.import(program));
    format!("belay run --every never --dir {} {} {arguments}", job.display(), program.display())
}

#[test]
fn tasks_become_ranks_and_a_later_step_does_without_a_dead_node() {
    let mpi = need!(Flavor::Mpich5);
    let Some(mut cluster) = Cluster::with_slurm(3, &["SlurmdTimeout=300"]) else { return };
    let site = cluster.site();
    let step = run(&site, &mpi.compile("ring.c"), "10 1");
    let wait = "echo between >&2; until [ -e gate-step ]; do sleep 0.05; done";
    let script = format!("{step}; rm gate-0; {wait}; {step}");
    let job = allocate(&site, "--no-kill -N3 -n4 -c2 --distribution=cyclic", &script);
    job.wait_at("0");
    let first = seats(&job.status());
    assert_eq!(first, "n1 n1 n2 n3");
    let step = site.output(site.command("scontrol").args(["show", "step"])).stdout;
    assert!(step.contains("Nodes=3 CPUs=8 Tasks=3"), "{step}");
    job.open("0");
    job.wait_for_output("between");

    cluster.crash("n3");
    site.open("step");
    assert_eq!(seats(&job.wait_running()), "n1 n1 n2 n1");
    job.open("0");
    job.finish().success().prints(&RING_OF_FOUR.repeat(2)).says("going on without n3");
}

#[test]
fn slurms_signals_to_every_process_leave_time_for_a_checkpoint() {
    let mpi = need!(Flavor::Mpich5);
    let tracking = ["ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none"];
    let Some(cluster) = Cluster::with_slurm(2, &tracking) else { return };
    let site = cluster.site();
    let program = site.import(mpi.compile("notices.c"));
    let wrapper = format!("-c '{} && echo wrapped'", program.display());
    let job = allocate(&site, "-N2 -n2", &run(&site, Path::new("/bin/sh"), &wrapper));
    job.wait_at("0");
    for signal in ["--signal=USR1", "--signal=TERM"] {
        site.output(site.command("scancel").args([signal, "--me"])).success();
    }
    job.finish().code(Job::STOPPED);
    assert_eq!((site.status().checkpoint, site.status().restarts), (1, 0));

    site.forbid_fresh_start();
    site.open("0");
    site.resume(&[]).finish().success().prints("wrapped\nwrapped\n").says("outside an allocation");
}
