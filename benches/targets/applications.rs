//! Real programs between checkpoints, by their own timers, which leave out the launcher's start-up.

use crate::harness::{Flavor, Mpi, Site, installed, program_source};
use crate::launching::{Contest, Run};
use crate::table::{self, Target};
use crate::{Options, source};

const WITHIN_ONE_PERCENT: Target = Target::RatioAtMost(1.01);

/// The number that follows `label` at the start of a line.
pub fn number_after(label: &str, text: &str) -> f64 {
    let word = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {label:?} in:\n{text}"))
}

/// The MPI that the distribution's programs are linked to.
fn mpi_of(program: &str) -> Option<Mpi> {
    Mpi::find(Flavor::OpenMpi4).filter(|_| installed(program))
}

pub fn lammps(options: &Options) {
    let Some(mpi) = mpi_of("lmp") else { return };
    let arguments = &["-in", "melt.lmp", "-var", "cells", "16", "-var", "steps", "500"];
    let contest = Contest {
        mpi: &mpi,
        program: "lmp".as_ref(),
        arguments: &arguments.map(String::from),
        prepare: &|site: &Site| drop(site.import(program_source("melt.lmp"))),
    };
    table::comparison("LAMMPS on 2 ranks, in s", "mpirun");
    let loop_time = |run: &Run| vec![number_after("Loop time of", &run.stdout)];
    for [belay, peer] in contest.hold(options.rounds_or(21), loop_time) {
        table::compare("16,384 atoms, 500 steps", &belay, &peer, WITHIN_ONE_PERCENT);
    }
}

pub fn hpcc(options: &Options) {
    const PARTS: [&str; 5] = [
        "whole run with start-up, s",
        "HPL, s",
        "PTRANS, s/GB",
        "RandomAccess, s/GUP",
        "FFT, s/Gflop",
    ];
    let Some(mpi) = mpi_of("hpcc") else { return };
    let contest = Contest {
        mpi: &mpi,
        program: "hpcc".as_ref(),
        arguments: &[],
        prepare: &|site: &Site| drop(site.import(source("hpccinf.txt"))),
    };
    let times = |run: &Run| {
        let summary = run.site.read("hpccoutf.txt");
        assert!(summary.contains("\nSuccess=1\n"), "HPCC found a wrong result:\n{summary}");
        let rates = ["PTRANS_GBs=", "MPIRandomAccess_GUPs=", "MPIFFT_Gflops="];
        let mut times = vec![run.elapsed.as_secs_f64(), number_after("HPL_time=", &summary)];
        times.extend(rates.map(|rate| number_after(rate, &summary).recip()));
        times
    };
    table::comparison("HPC Challenge on 2 ranks", "mpirun");
    for (label, [belay, peer]) in PARTS.into_iter().zip(contest.hold(options.rounds_or(11), times))
    {
        table::compare(label, &belay, &peer, WITHIN_ONE_PERCENT);
    }
}
