//! What the undo journal adds to each kind of change to a file.

use crate::harness::Site;
use crate::launching::{Contest, Run};
use crate::table::{self, Target};
use crate::{Options, source};

const CHANGES: [&str; 6] = [
    "append 100 B",
    "append 64 KiB",
    "open, append 100 B, close",
    "create a file",
    "rewrite 1 MiB, the first time in an epoch",
    "rewrite 1 MiB again",
];
/// As in `files.c`.
const OLD_BYTES: usize = 32 << 20;

pub fn run(options: &Options) {
    let Some(mpi) = options.mpis().next() else { return };
    let program = mpi.compile(source("files.c"));
    let prepare = &|site: &Site| {
        site.write("log", "old\n");
        site.write("grid", vec![1; OLD_BYTES]);
    };
    let contest = Contest { mpi: &mpi, program: program.as_ref(), arguments: &[], prepare };
    let figures = contest.hold(options.rounds_or(7), Run::figures);
    table::comparison("One change to a file, in µs", "mpirun");
    for (label, [belay, peer]) in CHANGES.into_iter().zip(figures) {
        table::compare(label, &belay, &peer, Target::None);
    }
}
