//! Batch jobs on a real Slurm cluster.

mod failures;
mod requeues;
mod signals;

use std::fs;

use crate::harness::{Cluster, Flavor, Mpi, Outcome, PATIENCE, Site, poll};

const LINUXPROC: [&str; 2] = ["ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none"];

/// Job 1 of a cluster of its own, whose script finds `stage.c` as `./stage`.
struct Batch {
    site: Site,
    cluster: Cluster,
}

impl Batch {
    /// `None` if the test is to be skipped.
    fn submit(nodes: usize, settings: &[&str], flags: &[&str], script: &str) -> Option<Self> {
        let program = Mpi::find(Flavor::OpenMpi4)?.compile("stage.c");
        let cluster = Cluster::with_slurm(nodes, settings)?;
        let batch = Self { site: cluster.site(), cluster };
        batch.site.import(program);
        batch.site.write("job.sh", format!("#!/bin/bash\n{script}\n"));
        batch.run("sbatch", &[&["--output=out"], flags, &["job.sh"]].concat()).success();
        Some(batch)
    }

    /// On the login host.
    #[track_caller]
    fn run(&self, program: &str, arguments: &[&str]) -> Outcome {
        self.site.output(self.site.command(program).args(arguments))
    }

    /// Empty if there is no such file.
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.site.path(name)).unwrap_or_default()
    }

    /// The file without what Slurm, Belay and the gates have to say.
    fn results(&self, name: &str) -> String {
        let is_remark = |line: &&str| {
            ["belay: ", "hint: ", "slurmstepd", "rank "].iter().any(|it| line.starts_with(it))
        };
        self.read(name).split_inclusive('\n').filter(|line| !is_remark(line)).collect()
    }

    #[track_caller]
    fn wait(&self, what: &str, holds: impl Fn() -> bool) {
        if poll(PATIENCE, || holds().then_some(())).is_none() {
            let logs =
                self.run("sh", &["-c", "squeue -t all; tail -n 30 belay/*/belay.log"]).stdout;
            panic!("gave up waiting for {what}\n--- out\n{}\n{logs}", self.read("out"));
        }
    }

    #[track_caller]
    fn wait_for_text(&self, file: &str, text: &str) {
        self.wait(text, || self.read(file).contains(text));
    }

    #[track_caller]
    fn wait_at(&self, gate: &str) {
        self.wait_for_text("out", &format!("rank 0 waits at gate {gate}\n"));
    }

    /// Until Slurm gives the job this state and number of requeues, such as `RUNNING 1`.
    #[track_caller]
    fn wait_for_state(&self, job: &str, state: &str) {
        self.wait(state, || {
            std::thread::sleep(std::time::Duration::from_millis(100));
            self.field(job, "State: ,RestartCnt:") == state
        });
    }

    /// Until Belay listens for the signals that Slurm sends to steps.
    #[track_caller]
    fn wait_for_a_step(&self) {
        let is_listening = r#"for pid in $(pgrep -f 'belay (sentinel|node --step)$'); do
            grep -Eq '^SigCgt:.*[4-7c-f]...$' /proc/$pid/status && ! grep -q srun /proc/$pid/comm && echo yes
        done; true"#;
        self.wait("a step", || self.cluster.administer("n1", is_listening).contains("yes"));
    }

    fn field(&self, job: &str, format: &str) -> String {
        let listed = self.run("squeue", &["-h", "-t", "all", "-j", job, "-O", format]);
        listed.stdout.trim().to_owned()
    }

    /// Of the newest job directory, once that is running.
    #[track_caller]
    fn checkpoint(&self) {
        self.wait("a checkpoint", || self.run("belay", &["checkpoint"]).status.success());
    }

    /// Limits are whole minutes, but an end can be set to the second. This one is too near to go on.
    fn bring_the_limit_near(&self) {
        self.run("scontrol", &["update", "JobId=1", "EndTime=now+15"]).success();
    }
}
