//! The NAS Parallel Benchmarks with four ranks a core, by their own timers.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::Options;
use crate::applications::number_after;
use crate::harness::Site;
use crate::samples::Samples;
use crate::sides::{self, Side};
use crate::table::{self, Target};

const RANKS_A_CORE: u32 = 4;
/// An MPI that spins can take minutes, so it is stopped after this many times Belay's whole run.
const PATIENCE: u32 = 4;

pub fn run(options: &Options) {
    let Some(directory) = crate::suite(&options.npb, "--npb") else { return };
    // The kernels need a power of two.
    let cores = 1 << std::thread::available_parallelism().expect("there are cores").ilog2();
    let crowd = RANKS_A_CORE * cores;
    let columns = [
        "",
        "Belay",
        "mpirun",
        "mpirun, a rank a core",
        "over mpirun; target 0.5",
        "or over a rank a core; target 1.1",
    ];
    table::heading(&format!("NAS with {crowd} ranks on {cores} cores, in s"), &columns);
    for kernel in &options.kernels {
        for mpi in options.mpis() {
            let program = directory.join(mpi.flavor.name()).join(format!("{kernel}.x"));
            let own = Side::peer("mpirun", mpi.clone(), "");
            let variables = [""].into_iter().chain(options.variant.iter().map(String::as_str));
            let ours: Vec<_> = variables.map(|it| Side::belay(&mpi, it)).collect();
            let mut runs: Vec<_> = ours.iter().map(|side| (side, crowd)).collect();
            runs.extend([(&own, cores), (&own, crowd)]);
            let mut times = vec![Samples::default(); runs.len()];
            let (mut limit, mut was_stopped) = (Duration::MAX, false);
            for round in 0..options.rounds_or(3) {
                for turn in sides::turns(runs.len(), round) {
                    let is_crowded_peer = turn == runs.len() - 1;
                    if is_crowded_peer && was_stopped {
                        continue;
                    }
                    let began = Instant::now();
                    let limit_here = if is_crowded_peer { limit } else { Duration::MAX };
                    match seconds(runs[turn], &program, limit_here) {
                        Some(seconds) => times[turn].push(seconds),
                        None => was_stopped = true,
                    }
                    if turn == 0 {
                        limit = PATIENCE * began.elapsed() + Duration::from_secs(1);
                    }
                }
            }
            let (alone, crowded) = (&times[ours.len()], &times[ours.len() + 1]);
            let against = |own: &Samples, peer, target: Target| {
                format!("{:.2} {}", own.over(peer).median(), target.verdict(own, peer))
            };
            for (side, own) in ours.iter().zip(&times) {
                let (peer, ratio) = match was_stopped {
                    true => (format!("stopped after {limit:.1?}"), "pass".into()),
                    false => {
                        (crowded.to_string(), against(own, crowded, Target::SpeedupAtLeast(2.0)))
                    }
                };
                let near = against(own, alone, Target::RatioAtMost(1.1));
                let label = format!("{kernel}, {}", side.name);
                table::row(&[label, own.to_string(), peer, alone.to_string(), ratio, near]);
            }
        }
    }
}

/// `None` if the whole run took longer than `limit`.
fn seconds((side, ranks): (&Side, u32), program: &Path, limit: Duration) -> Option<f64> {
    let began = Instant::now();
    let job = side.start(&Site::new(), ranks, program.as_ref(), &[]);
    while !job.has_ended() {
        if began.elapsed() > limit {
            return None;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    let report = job.finish().success().stdout;
    assert!(report.contains(" SUCCESSFUL"), "a wrong result:\n{report}");
    Some(number_after(" Time in seconds =", &report))
}
