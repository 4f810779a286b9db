//! Two ranks over loopback TCP, against Open MPI on its own TCP transport.

use crate::harness::{Flavor, Mpi};
use crate::launching::{Contest, Run};
use crate::table::{self, Target};
use crate::{Options, source};

/// Each side ignores or overrides the other's.
const OVER_TCP: [(&str, &str); 4] = [
    ("FI_BELAY_SHARED_MEMORY", "no"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "tcp,self"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
];

type Size = (&'static str, u32, Target);

const PINGPONG_SIZES: [Size; 6] = [
    ("8 B", 8, Target::RatioAtMost(1.0)),
    ("1 KiB", 1 << 10, Target::RatioAtMost(1.0)),
    ("64 KiB", 64 << 10, Target::None),
    ("256 KiB", 256 << 10, Target::None),
    ("1 MiB", 1 << 20, Target::SpeedupAtLeast(1.2)),
    ("16 MiB", 16 << 20, Target::None),
];
const STREAM_SIZES: [Size; 4] = [
    ("8 B", 8, Target::SpeedupAtLeast(2.0)),
    ("1 KiB", 1 << 10, Target::SpeedupAtLeast(2.0)),
    ("64 KiB", 64 << 10, Target::None),
    ("1 MiB", 1 << 20, Target::None),
];

pub fn run(options: &Options) {
    for mpi in options.mpis().filter(|mpi| mpi.flavor != Flavor::Mpich5) {
        measure(options, &mpi, "pingpong.c", "Ping-pong, one way,", &PINGPONG_SIZES);
        measure(options, &mpi, "rate.c", "One message in windows of 64,", &STREAM_SIZES);
    }
}

fn measure(options: &Options, mpi: &Mpi, program: &str, what: &str, sizes: &[Size]) {
    let program = mpi.compile(source(program));
    let arguments: Vec<_> = sizes.iter().map(|(_, bytes, _)| bytes.to_string()).collect();
    let contest =
        Contest { mpi, program: program.as_ref(), arguments: &arguments, prepare: &|_| () };
    let figures = contest.hold_with(&OVER_TCP, options.rounds_or(9), Run::figures);
    table::comparison(&format!("{what} over TCP on {}, in µs", mpi.flavor.name()), "mpirun");
    for (&(label, _, target), [belay, peer]) in sizes.iter().zip(figures) {
        table::compare(label, &belay, &peer, target);
    }
}
