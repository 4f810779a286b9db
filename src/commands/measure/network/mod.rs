//! `belay measure network`.

mod page;
mod tables;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use belay_control::Problem;
use belay_measure::network::{self, Link, Request, Schedule, Scope};
use belay_supervisor::working_site;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};

use crate::commands::{Format, Outcome, placing};

pub const HELP: &str = "\
Times two ranks on the first host, and one on each of the first two. Exits with 1 if no link could
be measured.

Example:
  belay measure network --html network.html
  belay measure network --hosts n1,n2 --only tcp,offload --json";

const EXIT_INTERRUPTED: u8 = 130;

#[derive(Args)]
#[command(mut_arg("ranks", |flag| flag.help(
    "Give each host its share of N ranks, of which all but the measured two sleep [default: 2]"
)))]
pub struct Arguments {
    #[command(flatten)]
    placing: placing::Flags,
    /// Measure with the MPI installed here [default: the first that `belay doctor` passes]
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
    /// Measure only these links
    #[arg(long, value_name = "LINKS", value_delimiter = ',', value_parser = link_parser())]
    only: Vec<Link>,
    /// The libfabric provider under the offload link [default: the best one]
    #[arg(long, value_name = "NAME", value_parser = provider)]
    provider: Option<String>,
    /// A rough look, with fewer sizes and repeats
    #[arg(long)]
    quick: bool,
    /// Time every size K times [default: 50, or fewer where that would take over 0.2 s]
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..=10_000))]
    repeats: Option<u32>,
    /// Also write a page with charts of model against measurement
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn link_parser() -> impl TypedValueParser<Value = Link> {
    PossibleValuesParser::new(Link::ALL.map(Link::key))
        .map(|key| Link::ALL.into_iter().find(|link| link.key() == key).expect("it is possible"))
}

fn provider(name: &str) -> Result<String, &'static str> {
    let link = format!("offload:{name}").parse::<belay_control::link::Link>();
    link.map(|_| name.into()).map_err(|_| "name a provider that `fi_info -l` lists, such as verbs")
}

pub fn run(arguments: Arguments) -> Outcome {
    let Arguments { placing, mpi, only, provider, quick, repeats, html, format } = arguments;
    let schedule = if quick { Schedule::QUICK } else { Schedule::FULL };
    let request = Request {
        site: working_site(&placing.hosts.into())?,
        ranks: placing.ranks,
        mpi_prefix: mpi,
        links: if only.is_empty() { Link::ALL.into() } else { only },
        provider,
        schedule: repeats.map_or(schedule, |repeats| schedule.repeating(repeats)),
    };
    html.as_deref().map(check_writable).transpose()?;
    let Some(network) = network::measure(&request, announce)? else {
        return Ok(EXIT_INTERRUPTED.into());
    };
    format.print(&network, tables::describe)?;
    if let Some(path) = &html {
        fs::write(path, page::page(&network).html()).map_err(cannot_write(path))?;
    }
    if network.links.iter().all(|finding| finding.model().is_none()) {
        return Err(Problem::new("no link could be measured"));
    }
    Ok(ExitCode::SUCCESS)
}

fn announce(link: Link, scope: Scope) {
    if io::stderr().is_terminal() {
        let _ = writeln!(io::stderr(), "belay: measuring {} {}", link.name(), scope.name());
    }
}

/// Finds out before the measuring, and leaves the path as it was.
fn check_writable(path: &Path) -> Result<(), Problem> {
    let check = match fs::File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) if path.is_file() || path.is_dir() => {
            fs::File::options().append(true).open(path).map(drop)
        }
        // Opening a pipe and closing it again would end its reader.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    };
    check.map_err(cannot_write(path))
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Problem {
    move |error| {
        Problem::new(format!("cannot write {}: {error}", path.display()))
            .hint("give --html a file in a directory that you can write to")
    }
}
