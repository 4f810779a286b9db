//! Runs one program under `belay run` and under its MPI's own launcher, in turns.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use crate::Options;
use crate::harness::{Mpi, Site};
use crate::samples::Samples;
use crate::table::{self, Target};

const LONGEST_RUN: Duration = Duration::from_secs(600);

pub struct Contest<'a> {
    pub mpi: &'a Mpi,
    pub program: &'a OsStr,
    pub arguments: &'a [String],
    /// Puts the input files in place.
    pub prepare: &'a dyn Fn(&Site),
}

pub struct Run {
    pub site: Site,
    pub stdout: String,
    pub elapsed: Duration,
}

impl Run {
    /// The numbers that the program printed, one a line.
    pub fn figures(&self) -> Vec<f64> {
        self.stdout.lines().map(|line| line.parse().expect("a number")).collect()
    }
}

impl Contest<'_> {
    /// For each figure that `read` finds in a run: Belay's samples and the launcher's.
    pub fn hold(&self, rounds: u32, read: impl Fn(&Run) -> Vec<f64>) -> Vec<[Samples; 2]> {
        self.hold_with(&[], rounds, read)
    }

    /// The same, with these variables set on both sides.
    pub fn hold_with(
        &self,
        variables: &[(&str, &str)],
        rounds: u32,
        read: impl Fn(&Run) -> Vec<f64>,
    ) -> Vec<[Samples; 2]> {
        let mut figures: Vec<[Samples; 2]> = Vec::new();
        for round in 0..rounds {
            let order = if round % 2 == 0 { [0, 1] } else { [1, 0] };
            for side in order {
                let values = read(&self.run(side == 0, variables));
                figures.resize_with(values.len(), Default::default);
                for (figure, value) in figures.iter_mut().zip(values) {
                    figure[side].push(value);
                }
            }
        }
        figures
    }

    fn run(&self, under_belay: bool, variables: &[(&str, &str)]) -> Run {
        let site = Site::new();
        (self.prepare)(&site);
        let began = Instant::now();
        let job = if under_belay {
            // Protection is on, but no checkpoint falls within the run.
            let launch = site.run(self.program).every("1h").args(self.arguments);
            variables.iter().fold(launch, |launch, (name, value)| launch.env(name, value)).start()
        } else {
            site.spawn(
                self.mpi
                    .mpirun(2)
                    .envs(variables.iter().copied())
                    .arg(self.program)
                    .args(self.arguments),
            )
        };
        let stdout = job.finish_within(LONGEST_RUN).success().stdout;
        Run { elapsed: began.elapsed(), site, stdout }
    }
}

pub fn startup(options: &Options) {
    table::comparison("Start to exit of an empty program on 2 ranks, in ms", "mpirun");
    for mpi in options.mpis() {
        let program = mpi.compile("empty.c");
        let contest =
            Contest { mpi: &mpi, program: program.as_ref(), arguments: &[], prepare: &|_| () };
        let milliseconds = |run: &Run| vec![run.elapsed.as_secs_f64() * 1e3];
        for [belay, peer] in contest.hold(options.rounds_or(15), milliseconds) {
            table::compare(mpi.flavor.name(), &belay, &peer, Target::RatioAtMost(1.0));
        }
    }
}
