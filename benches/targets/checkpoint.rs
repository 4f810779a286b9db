//! What a checkpoint and a recovery cost a program that keeps rewriting its memory, by its own clock.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::dmtcp::{Dmtcp, Setting};
use crate::harness::{Job, Mpi, PATIENCE, Site};
use crate::samples::Samples;
use crate::table::{self, Target};
use crate::{Options, source};

/// Undisturbed passes on each side of a checkpoint, which give the program's normal pace.
const QUIET_PASSES: usize = 8;
/// Passes after a checkpoint that still count as part of it, for the page faults that it leaves.
const AFTERMATH_PASSES: usize = 3;

/// `rewrite.c`, with MPI for Belay and without for DMTCP.
struct Workload {
    mpi: Mpi,
    arguments: [String; 2],
}

impl Workload {
    fn new(options: &Options, mode: &str) -> Option<Self> {
        let arguments = [options.mebibytes.to_string(), mode.into()];
        Some(Self { mpi: options.mpis().next()?, arguments })
    }

    fn under_belay(&self, ranks: u32) -> Job {
        let program = self.mpi.compile(source("rewrite.c"));
        Site::new().run(program).ranks(ranks).every("1h").args(&self.arguments).start()
    }

    fn under_dmtcp(&self, programs: &Path, setting: Setting, processes: u32) -> Dmtcp {
        let dmtcp = Dmtcp::start(programs, setting);
        for rank in 0..processes {
            let flags = [&format!("-DRANK={rank}"), "-Wl,--as-needed"];
            dmtcp.launch(&self.mpi.compile_with(source("rewrite.c"), &flags), &self.arguments);
        }
        dmtcp
    }
}

/// The numbers on the complete lines of a text.
fn times(text: &str) -> Vec<f64> {
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.parse().ok()).collect()
}

/// Waits for `count` more passes, and returns when each pass so far has ended.
fn more_passes(job: &Job, count: usize) -> Vec<f64> {
    let wanted = times(&job.stdout()).len() + count;
    job.wait_for("the program", || Some(times(&job.stdout())).filter(|ends| ends.len() >= wanted))
}

/// How much longer, in ms, the passes around `checkpoint` took than as many undisturbed ones.
fn milliseconds_lost(job: &Job, checkpoint: impl FnOnce()) -> f64 {
    let first = more_passes(job, QUIET_PASSES + 1).len() - 1;
    checkpoint();
    let last = more_passes(job, AFTERMATH_PASSES).len() - 1;
    let ends = more_passes(job, QUIET_PASSES);
    let quiet = (first - QUIET_PASSES..first).chain(last..last + QUIET_PASSES);
    let pace = quiet.map(|pass| ends[pass + 1] - ends[pass]).collect::<Samples>().median();
    (ends[last] - ends[first] - pace * (last - first) as f64) * 1e3
}

/// The losses to a job's first checkpoint and to its second.
type Losses = [Samples; 2];

fn add_losses(losses: &mut Losses, job: &Job, checkpoint: impl Fn()) {
    for samples in losses {
        samples.push(milliseconds_lost(job, &checkpoint));
    }
}

/// DMTCP's forked checkpoints crash the program in some releases.
fn survives(workload: &Workload, programs: &Path, setting: Setting) -> bool {
    let trial = Workload { mpi: workload.mpi.clone(), arguments: ["64".into(), "passes".into()] };
    let dmtcp = trial.under_dmtcp(programs, setting, 1);
    more_passes(&dmtcp.shell, 1);
    let survived = dmtcp.survives_checkpoints();
    if !survived {
        eprintln!("DMTCP with {} does not survive its checkpoints", setting.name());
    }
    survived
}

pub fn lost_time(options: &Options) {
    let Some(workload) = Workload::new(options, "passes") else { return };
    let settings: Vec<_> = (options.dmtcp.iter())
        .flat_map(|programs| [(programs, Setting::Uncompressed), (programs, Setting::Forked)])
        .filter(|(programs, setting)| survives(&workload, programs, *setting))
        .collect();
    let title =
        format!("Time that a rank of {} MiB loses to a checkpoint, in ms", options.mebibytes);
    table::comparison(&title, "DMTCP");

    let all_cores = sched_getaffinity(None).expect("a thread has an affinity");
    let mut one_core = CpuSet::new();
    one_core.set(rustix::thread::sched_getcpu());
    for (place, cores) in [("no spare core", one_core), ("a spare core", all_cores)] {
        // All that is started from here on inherits it.
        sched_setaffinity(None, &cores).expect("these cores are ours");
        let mut belay = Losses::default();
        let mut peers = vec![Losses::default(); settings.len()];
        for _ in 0..options.rounds_or(7) {
            let job = workload.under_belay(1);
            add_losses(&mut belay, &job, || drop(job.site.ask("checkpoint", &[]).success()));
            drop(job);
            for (losses, (programs, setting)) in peers.iter_mut().zip(&settings) {
                let dmtcp = workload.under_dmtcp(programs, *setting, 1);
                add_losses(losses, &dmtcp.shell, || dmtcp.checkpoint());
            }
        }
        for (index, which) in ["first", "later"].into_iter().enumerate() {
            let measured = peers.iter().map(|losses| &losses[index]).zip(&settings);
            let best = measured.min_by(|left, right| left.0.median().total_cmp(&right.0.median()));
            let (peer, note) = best.map_or_else(Default::default, |(peer, (_, setting))| {
                (peer.clone(), format!(" (DMTCP: {})", setting.name()))
            });
            let label = format!("{which} checkpoint, {place}{note}");
            table::compare(&label, &belay[index], &peer, Target::RatioAtMost(0.5));
        }
    }
}

pub fn time_of_day() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970").as_secs_f64()
}

/// When both ranks had begun to compute again after `moment`.
pub fn awake_after(job: &Job, moment: f64) -> f64 {
    let awake = |rank| {
        let stamps = fs::read_to_string(job.site.path(format!("awake-{rank}"))).ok()?;
        times(&stamps).into_iter().find(|&time| time > moment)
    };
    job.wait_for("both ranks to compute", || Some(awake(0)?.max(awake(1)?)))
}

pub fn recovery(options: &Options) {
    /// Lets the work that a checkpoint leaves in the background end before the kill.
    const SETTLE: Duration = Duration::from_secs(1);
    let Some(workload) = Workload::new(options, "gaps") else { return };
    let (mut belay, mut peer) = (Samples::default(), Samples::default());
    for round in 0..options.rounds_or(7) {
        let job = workload.under_belay(2);
        awake_after(&job, 0.0);
        job.checkpoint();
        thread::sleep(SETTLE);
        let victim = job.rank_process(round % 2).expect("the rank runs");
        let killed = time_of_day();
        assert!(victim.signal(Signal::KILL));
        belay.push(awake_after(&job, killed) - killed);
        assert!(victim.ends_within(PATIENCE) && job.wait_running().restarts == 1);
        drop(job);

        if let Some(programs) = &options.dmtcp {
            let dmtcp = workload.under_dmtcp(programs, Setting::Uncompressed, 2);
            awake_after(&dmtcp.shell, 0.0);
            dmtcp.checkpoint();
            thread::sleep(SETTLE);
            let killed = time_of_day();
            dmtcp.kill_and_restart();
            peer.push(awake_after(&dmtcp.shell, killed) - killed);
        }
    }
    table::comparison("From the kill to computing again, in s", "DMTCP, restarted at once");
    let label = format!("2 ranks of {} MiB", options.mebibytes);
    table::compare(&label, &belay, &peer, Target::Under(1.5));
}
