//! One-way message times between two ranks, against the same MPI on its own shared memory.

use crate::launching::{Contest, Run};
use crate::table::{self, Target};
use crate::{Options, source};

const FASTER: Target = Target::SpeedupAtLeast(1.5);
const SIZES: [(&str, u32, Target); 8] = [
    ("8 B", 8, Target::RatioAtMost(1.25)),
    ("1 KiB", 1 << 10, Target::None),
    ("8 KiB", 8 << 10, Target::None),
    ("64 KiB", 64 << 10, FASTER),
    ("256 KiB", 256 << 10, FASTER),
    ("1 MiB", 1 << 20, FASTER),
    ("4 MiB", 4 << 20, FASTER),
    ("16 MiB", 16 << 20, FASTER),
];

pub fn run(options: &Options) {
    for mpi in options.mpis() {
        let program = mpi.compile(source("pingpong.c"));
        let arguments = &SIZES.map(|(_, bytes, _)| bytes.to_string());
        let contest = Contest { mpi: &mpi, program: program.as_ref(), arguments, prepare: &|_| () };
        let figures = contest.hold(options.rounds_or(9), Run::figures);
        table::comparison(&format!("Ping-pong on {}, one way, in µs", mpi.flavor.name()), "mpirun");
        for ((label, _, target), [belay, peer]) in SIZES.into_iter().zip(figures) {
            table::compare(label, &belay, &peer, target);
        }
    }
}
