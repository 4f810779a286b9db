//! The command line: arguments in, one library call, text or JSON out.

#![forbid(unsafe_code)]

mod commands;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use belay_measure::network;
use belay_supervisor::{Payload, Request};
use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    Format, Target, checkpoint, clean, doctor, env, measure, report, run, status,
};

/// The library that is loaded into ranks.
const PAYLOAD: Payload =
    Payload { library: include_bytes!(env!("BELAY_PAYLOAD")), hash: env!("BELAY_PAYLOAD_HASH") };

/// Keeps MPI jobs alive: use `belay run` in place of `mpirun`
#[derive(Parser)]
#[command(version, after_help = "Example:\n  belay run -n 4 --every 10m -- ./simulate input.dat")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an MPI program, checkpoint it, and roll it back when a rank dies
    #[command(after_help = run::RUN_HELP)]
    Run(run::RunArguments),
    /// Show a job's state, newest checkpoint, ranks and disk use
    #[command(after_help = "Example:\n  belay status --json")]
    Status(Target),
    /// Checkpoint a running job now, and return once that is committed
    #[command(after_help = "Example:\n  belay checkpoint /scratch/melt")]
    Checkpoint(Target),
    /// Checkpoint a running job, then end it
    #[command(after_help = "Example:\n  belay stop /scratch/melt && belay resume /scratch/melt")]
    Stop(Target),
    /// Checkpoint a running job, and go on without one of its hosts
    #[command(after_help = "Example:\n  belay move /scratch/melt --from n17")]
    Move {
        #[command(flatten)]
        target: Target,
        /// The host to leave
        #[arg(long, value_name = "HOST")]
        from: String,
    },
    /// Go on with a job from its newest checkpoint
    #[command(after_help = "Example:\n  belay resume /scratch/melt --every 30m")]
    Resume(run::ResumeArguments),
    /// Free the images of jobs that are not running; they cannot be resumed afterwards
    #[command(after_help = "Example:\n  belay clean /scratch/melt")]
    Clean(clean::Arguments),
    /// List a job's checkpoints and recoveries, and what they cost
    #[command(after_help = "Example:\n  belay report /scratch/melt --json")]
    Report(Target),
    /// Check what works on this machine for a program, and how to mend what does not
    #[command(after_help = doctor::HELP)]
    Doctor(doctor::Arguments),
    /// Print shell exports that put Belay's provider under an ordinary `mpirun`
    #[command(after_help = env::HELP)]
    Env(Format),
    /// Measure the machine
    #[command(subcommand, after_help = measure::HELP)]
    Measure(measure::Quantity),
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    Sentinel,
    #[command(hide = true, name = network::RANK_COMMAND)]
    MeasuringRank { brief: String },
    #[command(hide = true)]
    Node {
        /// Started by srun
        #[arg(long)]
        step: bool,
    },
}

fn main() -> ExitCode {
    belay_supervisor::survive_file_size_limit();
    let outcome = match Cli::parse_from(arguments()).command {
        Command::Run(arguments) => run::run(arguments),
        Command::Resume(arguments) => run::resume(arguments),
        Command::Status(target) => status::run(&target),
        Command::Checkpoint(target) => checkpoint::run(&target, Request::Checkpoint),
        Command::Stop(target) => checkpoint::run(&target, Request::Stop),
        Command::Move { target, from } => checkpoint::run(&target, Request::Move { from }),
        Command::Clean(arguments) => clean::run(&arguments),
        Command::Report(target) => report::run(&target),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Env(format) => env::run(&format),
        Command::Measure(quantity) => measure::run(quantity),
        Command::Node { step } => {
            belay_supervisor::serve_node(step, &PAYLOAD);
            Ok(ExitCode::SUCCESS)
        }
        Command::Sentinel => belay_supervisor::stand_sentinel().map(|()| ExitCode::SUCCESS),
        Command::MeasuringRank { brief } => network::serve_rank(&brief).map(|()| ExitCode::SUCCESS),
        Command::Agent => Ok(belay_agent::run()),
    };
    outcome.unwrap_or_else(|problem| {
        let _ = writeln!(io::stderr(), "belay: {problem}");
        ExitCode::FAILURE
    })
}

/// The arguments, with `mpirun`'s `-np` spelt as clap can read it. The program's own are left alone.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let cli = Cli::command();
    let Some(command) = arguments.get(1).and_then(|name| cli.find_subcommand(name)) else {
        return arguments;
    };
    let takes_value = |word: &str| {
        command.get_arguments().filter(|flag| flag.get_action().takes_values()).any(|flag| {
            flag.get_long().is_some_and(|long| word == format!("--{long}"))
                || flag.get_short().is_some_and(|short| word == format!("-{short}"))
        })
    };
    let mut words = arguments.iter_mut().skip(2);
    while let Some(word) = words.next() {
        if word == "-np" || word == "--np" {
            *word = "-n".into();
        }
        match word.to_str() {
            Some(flag) if takes_value(flag) => drop(words.next()),
            Some(flag) if flag.starts_with('-') && flag != "--" => {}
            _ => break,
        }
    }
    arguments
}
