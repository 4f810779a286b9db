//! One rank's memory when all the others flood it.

use std::time::{Duration, Instant};

use crate::harness::{Flavor, Site};
use crate::{Options, table};

const PEERS: [u32; 3] = [8, 64, 256];
const MESSAGE_BYTES: u32 = 4000;
/// Eight times the pool, whatever the number of peers.
const MESSAGES_IN_ALL: u32 = 32_768;
const LONGEST_RUN: Duration = Duration::from_secs(600);

pub fn run(options: &Options) {
    for mpi in options.mpis_or(&[Flavor::Mpich5]) {
        table::heading(
            &format!(
                "{MESSAGES_IN_ALL} messages to one rank, received backwards, {}",
                mpi.flavor.name()
            ),
            &["peers", "shared buffers, MiB", "held, MiB", "whole job, s"],
        );
        for peers in PEERS {
            let site = Site::new();
            site.open("flooded");
            let sizes = [MESSAGES_IN_ALL / peers, MESSAGE_BYTES].map(|it| it.to_string());
            let launch = site.run(mpi.compile("flood.c")).ranks(peers + 1).args(sizes);
            let start = Instant::now();
            let job = launch.args(["nonblocking"]).start();
            let outcome = job.finish_within(LONGEST_RUN).success().prints("all delivered\n");
            let report = outcome.stderr.lines().find(|line| line.starts_with("held"));
            let bytes = report.expect("the program says").split(' ').flat_map(str::parse::<f64>);
            let [held, buffers] = bytes.map(|it| it / f64::from(1 << 20)).collect::<Vec<_>>()[..]
            else {
                panic!("{report:?} has not two numbers")
            };
            let figures = [buffers, held, start.elapsed().as_secs_f64()];
            let [buffers, held, seconds] = figures.map(|it| format!("{it:.1}"));
            table::row(&[peers.to_string(), buffers, held, seconds]);
        }
    }
}
