//! `belay clean`.

use std::path::PathBuf;

use belay_control::Problem;
use belay_supervisor::{Bytes, Cleaned, JobDirectory, clean};
use clap::Args;
use serde::Serialize;

use super::{Format, Outcome};

#[derive(Args)]
pub struct Arguments {
    /// A job directory, or a directory of them [default: every job in ./belay]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Summary {
    freed_bytes: u64,
    jobs: Vec<Cleaned>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let directories = JobDirectory::find_all(arguments.directory.as_deref())?;
    let jobs = directories.iter().map(clean).collect::<Result<Vec<_>, _>>()?;
    if arguments.directory.is_some() && matches!(jobs[..], [Cleaned { running: true, .. }]) {
        let name = directories[0].name();
        return Err(Problem::new(format!("the job in {name} is running, and needs its images"))
            .hint(format!("end it first with `belay stop {name}`")));
    }
    let summary = Summary { freed_bytes: jobs.iter().map(|job| job.freed_bytes).sum(), jobs };
    arguments.format.print(&summary, |summary| summary.jobs.iter().map(describe).collect())
}

fn describe(Cleaned { directory, running, freed_bytes }: &Cleaned) -> String {
    if *running {
        format!("{directory}: running, left alone")
    } else {
        format!("{directory}: freed {}", Bytes(*freed_bytes))
    }
}
