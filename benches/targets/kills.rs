//! The campaign of kills at random moments. A hang or a wrong answer ends it with the evidence.

use std::time::Instant;

use crate::harness::Flavor;
use crate::harness::campaign::{self, Moment};
use crate::{Options, table};

pub fn run(options: &Options) {
    table::heading(
        "Kills survived with the right answer, by what the job was doing",
        &["", "starting", "computing", "checkpointing", "recovering", "all", "seconds"],
    );
    for mpi in options.mpis_or(&Flavor::WITH_INTEL) {
        let began = Instant::now();
        let tally = campaign::run(&mpi, options.seed, options.kills);
        let [starting, computing, checkpointing, recovering] =
            [Moment::Starting, Moment::Computing, Moment::Checkpointing, Moment::Recovering]
                .map(|moment| tally.get(&moment).unwrap_or(&0).to_string());
        let all = format!("{} of {}", tally.values().sum::<u32>(), options.kills);
        let seconds = began.elapsed().as_secs().to_string();
        let name = mpi.flavor.name();
        table::row(&[name, &starting, &computing, &checkpointing, &recovering, &all, &seconds]);
    }
}
