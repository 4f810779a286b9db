//! The same targets by the OSU micro-benchmarks, which reuse their buffers.

use std::collections::BTreeMap;

use crate::Options;
use crate::harness::Site;
use crate::messages::{Pattern, size_label};
use crate::samples::Samples;
use crate::sides::{self, Side};

/// Each program with its sizes and iterations.
const RUNS: [(Pattern, &str, &str, &str); 8] = [
    (Pattern::Pingpong, "osu_latency", "8:8", "50000"),
    (Pattern::Pingpong, "osu_latency", "65536:16777216", "20"),
    (Pattern::Stream, "osu_mbw_mr", "8:8", "3000"),
    (Pattern::Stream, "osu_bw", "64:1048576", "20"),
    (Pattern::BothWays, "osu_bibw", "8:1048576", "20"),
    (Pattern::Allreduce, "osu_allreduce", "8:1048576", "300"),
    (Pattern::Broadcast, "osu_bcast", "8:1048576", "300"),
    (Pattern::Alltoall, "osu_alltoall", "8:1048576", "300"),
];

pub fn run(options: &Options) {
    let Some(directory) = crate::suite(&options.osu, "--osu") else { return };
    let sides = Side::all(options);
    let patterns = options.patterns_or(&[Pattern::Pingpong, Pattern::Stream]);
    for (pattern, name, sizes, iterations) in RUNS.into_iter().filter(|it| patterns.contains(&it.0))
    {
        let mut times = BTreeMap::<usize, Vec<Samples>>::new();
        for round in 0..options.rounds_or(5) {
            for turn in sides::turns(sides.len(), round) {
                let program = directory.join(sides[turn].mpi.flavor.name()).join(name);
                let arguments = ["-m", sizes, "-i", iterations];
                let job = sides[turn].start(&Site::new(), 2, program.as_ref(), &arguments);
                for (bytes, figure) in job.finish().success().stdout.lines().filter_map(parse) {
                    // A bandwidth is in bytes a microsecond.
                    let time = if name.contains("bw") { bytes as f64 / figure } else { figure };
                    let row = times.entry(bytes).or_default();
                    row.resize_with(sides.len(), Samples::default);
                    row[turn].push(time);
                }
            }
        }
        assert!(!times.is_empty(), "{name} printed no figures");
        sides::heading(&format!("{name}, in µs a message"), &sides);
        for (bytes, times) in times {
            sides::row(&size_label(bytes), &sides, &times, pattern.target(bytes));
        }
    }
}

fn parse(line: &str) -> Option<(usize, f64)> {
    let mut words = line.split_whitespace();
    Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?))
}
