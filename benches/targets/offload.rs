//! The offload link over libfabric's `tcp`, against the same MPI straight over that provider.

use std::path::Path;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::harness::{Flavor, Mpi, Site};
use crate::samples::Samples;
use crate::table::{self, Target};
use crate::{Options, source};

const LONGEST_RUN: Duration = Duration::from_secs(600);
const BARE: [(&str, &str); 4] = [
    ("FI_PROVIDER", "tcp"),
    ("FI_TCP_IFACE", "lo"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];
/// 80% of the provider's bandwidth.
const BANDWIDTH: Target = Target::RatioAtMost(1.25);

type Size = (&'static str, u32, Target);

const PINGPONG_SIZES: [Size; 4] = [
    ("8 B", 8, Target::None),
    ("64 KiB", 64 << 10, Target::None),
    ("1 MiB", 1 << 20, Target::None),
    ("16 MiB", 16 << 20, BANDWIDTH),
];
const STREAM_SIZES: [Size; 3] =
    [("8 B", 8, Target::None), ("64 KiB", 64 << 10, BANDWIDTH), ("1 MiB", 1 << 20, BANDWIDTH)];

pub fn run(options: &Options) {
    let Some(mpi) = options.mpis().find(|mpi| mpi.flavor == Flavor::Mpich5) else { return };
    let measure_all = |cores: &str| {
        measure(
            options,
            &mpi,
            "pingpong.c",
            &format!("Ping-pong, one way, {cores}"),
            &PINGPONG_SIZES,
        );
        measure(
            options,
            &mpi,
            "rate.c",
            &format!("One message in windows of 64, {cores}"),
            &STREAM_SIZES,
        );
    };
    let all = sched_getaffinity(None).expect("a thread may ask for its own");
    if all.count() >= 4 {
        measure_all("with cores to spare for the agents");
    }
    let mut two = CpuSet::new();
    (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)).take(2).for_each(|core| two.set(core));
    sched_setaffinity(None, &two).expect("they are among its own");
    measure_all("with a rank on every core");
    sched_setaffinity(None, &all).expect("it had them before");
}

fn measure(options: &Options, mpi: &Mpi, program: &str, what: &str, sizes: &[Size]) {
    let program = mpi.compile(source(program));
    let arguments: Vec<_> = sizes.iter().map(|(_, bytes, _)| bytes.to_string()).collect();
    let mut figures: Vec<[Samples; 2]> = sizes.iter().map(|_| Default::default()).collect();
    for round in 0..options.rounds_or(9) {
        for side in if round % 2 == 0 { [0, 1] } else { [1, 0] } {
            let printed = run_once(mpi, &program, &arguments, side == 0);
            for (figure, line) in figures.iter_mut().zip(printed.lines()) {
                figure[side].push(line.parse().expect("a number"));
            }
        }
    }
    table::comparison(&format!("{what}, in µs"), "bare `tcp`");
    for (&(label, _, target), [belay, peer]) in sizes.iter().zip(figures) {
        table::compare(label, &belay, &peer, target);
    }
}

/// Each rank has an agent of its own, which loads the MPI's libfabric.
fn run_once(mpi: &Mpi, program: &Path, arguments: &[String], is_offloaded: bool) -> String {
    let site = Site::new();
    let job = if is_offloaded {
        let launch = site.run(program).args(arguments).every("1h").hosts("a:1,b:1");
        let launch = launch.env("BELAY_LIBFABRIC", mpi.prefix.join("lib/libfabric.so.1"));
        launch.flags(["--link", "offload:tcp"]).start()
    } else {
        site.spawn(mpi.mpirun(2).envs(BARE).arg(program).args(arguments))
    };
    job.finish_within(LONGEST_RUN).success().stdout
}
