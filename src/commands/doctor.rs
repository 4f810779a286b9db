//! `belay doctor`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use belay_control::link::Link;
use belay_supervisor::{Check, Verdict, examine};
use clap::Args;

use super::{Format, Outcome, placing};
use crate::PAYLOAD;

pub const HELP: &str = "Exits with 1 if a job could not be protected.

Example:
  belay doctor ./simulate";

#[derive(Args)]
pub struct Arguments {
    /// The program or whole command to check, besides the machine
    #[arg(value_name = "PROG")]
    command: Vec<OsString>,
    /// Check the program on the MPI installed there, as `belay run --mpi` would run it
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
    /// Check this link between nodes, as `belay run --link` would use it
    #[arg(long, default_value_t)]
    link: Link,
    #[command(flatten)]
    hosts: placing::Hosts,
    #[command(flatten)]
    format: Format,
}

pub fn run(Arguments { command, mpi, link, hosts, format }: Arguments) -> Outcome {
    let findings = examine(&command, mpi.as_deref(), &link, &hosts.into(), &PAYLOAD);
    format.print(&findings, |findings| findings.checks.iter().map(describe).collect())?;
    Ok(if findings.protected { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(Check { name, verdict, finding, remedy }: &Check) -> String {
    let verdict = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "FAILED",
    };
    let hint = remedy.as_ref().map(|remedy| format!("\n{:23}hint: {remedy}", ""));
    format!("{verdict:9}{name:14}{finding}{}", hint.unwrap_or_default())
}
