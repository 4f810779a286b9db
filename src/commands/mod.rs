//! One module a command, and what they share.

pub mod checkpoint;
pub mod clean;
pub mod doctor;
pub mod env;
pub mod measure;
mod placing;
pub mod report;
pub mod run;
pub mod status;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use belay_control::Problem;
use belay_supervisor::JobDirectory;
use clap::Args;
use serde::Serialize;

pub type Outcome = Result<ExitCode, Problem>;

/// The arguments of a command that acts on one job and prints a result.
#[derive(Args)]
pub struct Target {
    /// The job directory [default: the newest in ./belay]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Target {
    fn find(&self) -> Result<JobDirectory, Problem> {
        JobDirectory::find(self.directory.as_deref())
    }
}

#[derive(Args)]
pub struct Format {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    /// Prints the result as JSON, or else as the lines that `describe` makes of it.
    pub fn print<T: Serialize>(
        &self,
        result: &T,
        describe: impl FnOnce(&T) -> Vec<String>,
    ) -> Outcome {
        let text = if self.json {
            serde_json::to_string_pretty(result).expect("results are plain data")
        } else {
            describe(result).join("\n")
        };
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Problem::new(format!("cannot write to standard output: {error}")))
            }
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}
