//! Runs one test of the suite: undisturbed, then with a rollback, or on the MPI's own transport.

use std::path::Path;
use std::process::Stdio;
use std::sync::Once;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::super::mpi::with_only_loopback;
use super::super::{Flavor, Job, Launch, Mpi, Outcome, Site, poll};
use super::{Area, Builder, Test};

/// A test that lasts this long is checkpointed as it runs; a shorter one would outrun the command.
const LONG: Duration = Duration::from_secs(1);

/// Shared memory only.
const OWN_TRANSPORT: [(&str, &str); 6] = [
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    ("UCX_TLS", "self,sm"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It passed, and passed again when it went back to a checkpoint part-way through.
    RolledBack,
    /// It passed, but has an ending of its own, where it cannot be held for a rollback.
    Passed,
    /// It uses dynamic processes, and Belay said so.
    Refused,
    FailsOnBoth,
    /// It passes on the MPI's own transport.
    Failed,
    /// It passes undisturbed.
    FailedWithRollback,
    /// It does not compile with this MPI.
    NotBuilt,
    /// It reached a limit that was shorter than the suite's.
    Unfinished,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub verdict: Verdict,
    /// What the runs that went wrong printed.
    pub evidence: String,
}

impl Trial {
    /// Each run gets `limit`, or the suite's own limit if that is shorter.
    pub fn run(builder: &Builder, test: &Test, limit: Duration) -> Self {
        let (verdict, evidence) = match builder.program(test) {
            Ok(program) => {
                let limit = limit.min(test.limit);
                Runs { mpi: &builder.mpi, test, program: &program, limit }.judge()
            }
            Err(complaint) => (Verdict::NotBuilt, complaint),
        };
        Self { verdict, evidence }
    }
}

struct Runs<'a> {
    mpi: &'a Mpi,
    test: &'a Test,
    program: &'a Path,
    limit: Duration,
}

impl Runs<'_> {
    fn judge(&self) -> (Verdict, String) {
        let began = Instant::now();
        let (ending, was_cut_short) = self.watch(self.launch(0).start());
        let evidence = match ending {
            Ok(outcome) if passed(&outcome) => {
                return self.judge_rollback(&outcome, began.elapsed());
            }
            Ok(outcome) if refused(&outcome) => return (Verdict::Refused, String::new()),
            Ok(outcome) => outcome.to_string(),
            Err(output) => output,
        };
        let unexcused = if was_cut_short { Verdict::Unfinished } else { Verdict::Failed };
        if self.test.area == Area::DynamicProcesses || (was_cut_short && self.test.is_heavy()) {
            return (unexcused, evidence);
        }
        let began = Instant::now();
        let (ending, might_pass) = self.watch(self.start_on_own_transport());
        let (verdict, own) = match ending {
            // A warning from the MPI's own transport is no excuse.
            Ok(outcome) if outcome.status.success() && outcome.stdout.trim() == "No Errors" => {
                (unexcused, format!("passed in {:.1?}", began.elapsed()))
            }
            Ok(outcome) => (Verdict::FailsOnBoth, outcome.to_string()),
            Err(output) if might_pass => (unexcused, output),
            Err(output) => (Verdict::FailsOnBoth, output),
        };
        (verdict, format!("{evidence}\n=== on the MPI's own transport\n{own}"))
    }

    /// How the run ended, and whether it might have passed with all the time that the suite allows.
    fn watch(&self, job: Job) -> (Result<Outcome, String>, bool) {
        let has_ended = job.ends_within(self.limit);
        let is_blameless = matches!(job.stdout().trim(), "" | "No Errors");
        let ending = if has_ended { Ok(job.finish()) } else { Err(overdue(&job, self.limit)) };
        (ending, !has_ended && is_blameless && self.limit < self.test.limit)
    }

    fn judge_rollback(&self, undisturbed: &Outcome, duration: Duration) -> (Verdict, String) {
        let steps = undisturbed.stderr.lines().find_map(|line| line.split_once(" took steps: "));
        match steps.map(|(_, steps)| self.roll_back(steps, duration)) {
            None => (Verdict::Passed, String::new()),
            Some(Ok(())) => (Verdict::RolledBack, String::new()),
            Some(Err(evidence)) => (Verdict::FailedWithRollback, evidence),
        }
    }

    /// Checkpoints at the first gate of `suite.c` or soon after, and kills the victim at the second.
    fn roll_back(&self, steps: &str, duration: Duration) -> Result<(), String> {
        let limit = self.limit + duration * 3;
        let job = self.launch(1).env("SUITE_STEPS", steps).start();
        let site = job.site.clone();
        let fault = |what: &str| format!("{what}\n{}", job.transcript());
        let reach = |gate: &str| {
            let is_there = || job.stderr().contains(&format!(" waits at gate {gate}\n"));
            poll(limit, || (job.has_ended() || is_there()).then_some(()));
            if is_there() { Ok(()) } else { Err(fault(&format!("gate {gate} was not reached"))) }
        };
        reach("1")?;
        if duration > LONG {
            job.open("1");
        }
        let checkpoint = site.spawn(site.belay().arg("checkpoint").arg(site.job_directory()));
        let checkpoint = end(checkpoint, limit).map_err(|why| fault(&why))?;
        if !checkpoint.status.success() {
            return Err(fault(&checkpoint.stderr));
        }
        job.open("1");
        reach("2")?;
        job.kill_rank(self.victim());
        job.open("2");
        let outcome = end(job, limit)?;
        let report = site.ask("report", &["--json"]).json();
        let epoch = report["recoveries"][0]["epoch"].as_u64();
        match passed(&outcome) && epoch.is_some_and(|epoch| epoch > 0) {
            true => Ok(()),
            false => Err(outcome.to_string()),
        }
    }

    /// It varies among tests, but not among runs.
    fn victim(&self) -> u32 {
        self.test.name.bytes().map(u32::from).sum::<u32>() % self.test.ranks
    }

    /// Restarts are limited to the kills, so that no crash goes unnoticed.
    fn launch(&self, kills: u32) -> Launch {
        let launch = Site::new().run(self.program).ranks(self.test.ranks);
        let launch = launch.flags(["--max-restarts", &kills.to_string()]);
        let launch = launch.env("SUITE_VICTIM", self.victim().to_string());
        let variables = self.test.environment.iter();
        variables
            .fold(launch, |launch, (name, value)| launch.env(name, value))
            .args(&self.test.arguments)
    }

    fn start_on_own_transport(&self) -> Job {
        let mpirun = || {
            // The launchers listen on every interface.
            let mut mpirun = with_only_loopback(&self.mpi.mpirun(self.test.ranks));
            if self.mpi.flavor == Flavor::Mpich5 {
                mpirun.args(["-localhost", "127.0.0.1"]);
            }
            mpirun.envs(OWN_TRANSPORT).stdin(Stdio::null());
            mpirun
        };
        // A launcher that can start nothing would excuse every failure.
        static WORKS: Once = Once::new();
        let site = Site::new();
        WORKS.call_once(|| drop(site.output(mpirun().arg(self.mpi.compile("empty.c"))).success()));
        let mut mpirun = mpirun();
        mpirun.envs(self.test.environment.iter().cloned());
        site.spawn(mpirun.arg(self.program).args(&self.test.arguments))
    }
}

/// How the command ended, or else what it had printed when it was stopped.
fn end(job: Job, limit: Duration) -> Result<Outcome, String> {
    match job.ends_within(limit) {
        true => Ok(job.finish()),
        false => Err(overdue(&job, limit)),
    }
}

fn overdue(job: &Job, limit: Duration) -> String {
    format!("no end within {limit:?}\n{}", job.transcript())
}

/// The suite's rule: that one line and no other, on either stream. Ours do not count.
fn passed(outcome: &Outcome) -> bool {
    const OURS: [&str; 3] = ["belay: ", " waits at gate ", " took steps: "];
    let from_program =
        outcome.stderr.lines().filter(|line| !OURS.iter().any(|it| line.contains(it)));
    let mut lines = outcome.stdout.lines().chain(from_program).map(str::trim);
    outcome.status.success()
        && lines.next().is_some_and(|line| line.eq_ignore_ascii_case("No Errors"))
        && lines.next().is_none()
}

fn refused(outcome: &Outcome) -> bool {
    let says = |text| outcome.stderr.contains(text);
    outcome.status.code() == Some(1) && says("dynamic processes cannot be saved") && says("hint: ")
}
