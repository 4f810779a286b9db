//! `belay run` and `belay resume`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use belay_control::link::Link;
use belay_control::node;
use belay_supervisor::{Every, Options};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::{Outcome, placing};
use crate::PAYLOAD;

pub const RUN_HELP: &str = "\
Exits with the program's code, 75 when stopped with a checkpoint, or 130 after Ctrl-C.

Example:
  belay run -n 4 --every 10m -- lmp -in melt.in
  belay run --hosts n[1-5]:16 --spares 1 -- lmp -in melt.in";

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    flags: Flags,
    /// The program and its arguments
    #[arg(value_name = "PROG", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct ResumeArguments {
    /// The job directory [default: the newest in ./belay]
    #[arg(value_name = "DIR", conflicts_with = "dir")]
    directory: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Args)]
#[group(skip)]
struct Flags {
    #[command(flatten)]
    placing: placing::Flags,
    /// What carries messages between nodes: auto, tcp, offload or offload:PROVIDER [default: auto]
    #[arg(long)]
    link: Option<Link>,
    /// The time between checkpoints: a duration such as 90s or 10m, auto or never [default: auto]
    #[arg(long, value_name = "TIME")]
    every: Option<Every>,
    /// Where checkpoints and the log go [default: ./belay/<job id>]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Save images on each node's own disk or memory and on a partner's, and copy them to the job
    /// directory in the background
    #[arg(long, value_name = "D")]
    local_dir: Option<PathBuf>,
    /// The checkpoint protocol [default: feasible, or stop with shared windows]
    #[arg(long, value_enum)]
    protocol: Option<Protocol>,
    /// Tell MPI which ranks share a node [default: if the program calls MPI_Win_allocate_shared]
    #[arg(long, value_name = "yes|no", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "yes", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    shared_windows: Option<bool>,
    /// Give up after this many restarts [default: only when restarts do not help]
    #[arg(long, value_name = "K")]
    max_restarts: Option<u32>,
    /// Run on the MPI installed here, for a program whose own MPI cannot load Belay's provider
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
    /// Keep the images when the job succeeds
    #[arg(long)]
    keep: bool,
    /// Discard an unfinished job in the job directory
    #[arg(long)]
    fresh: bool,
    /// Do not bind ranks to cores
    #[arg(long)]
    no_bind: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Protocol {
    /// No rank waits for another; agreement is put off until recovery
    Feasible,
    /// All ranks halt, are saved, and go on
    Stop,
}

impl From<Protocol> for node::Protocol {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Feasible => Self::Feasible,
            Protocol::Stop => Self::Stop,
        }
    }
}

impl From<Flags> for Options {
    fn from(flags: Flags) -> Self {
        let Flags { every, dir, max_restarts, mpi, keep, fresh, no_bind, local_dir, .. } = flags;
        Self {
            directory: dir,
            ranks: flags.placing.ranks,
            link: flags.link,
            protocol: flags.protocol.map(Into::into),
            shared_windows: flags.shared_windows,
            every,
            max_restarts,
            mpi_prefix: mpi,
            keep,
            fresh,
            no_bind,
            local_directory: local_dir,
            placing: flags.placing.hosts.into(),
        }
    }
}

pub fn run(arguments: RunArguments) -> Outcome {
    belay_supervisor::run(&arguments.command, &arguments.flags.into(), &PAYLOAD).map(ExitCode::from)
}

pub fn resume(arguments: ResumeArguments) -> Outcome {
    let mut options = Options::from(arguments.flags);
    options.directory = options.directory.or(arguments.directory);
    belay_supervisor::resume(&options, &PAYLOAD).map(ExitCode::from)
}
