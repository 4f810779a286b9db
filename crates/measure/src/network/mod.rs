//! `belay measure network`: LogP and LogGP parameters of each link. docs/measure.md has the method.

mod clock;
mod launch;
mod model;
mod ranks;
mod route;
mod schedule;
mod watch;

use std::env;
use std::path::PathBuf;

use belay_control::Problem;
use belay_hosts::Host;
use belay_mpi_abi::{Library, installed_mpis, named_mpi};
use serde::Serialize;

use self::launch::Launch;
pub use self::model::{Model, Segment, Size};
use self::ranks::{Brief, Record};
pub use self::ranks::{RANK_COMMAND, serve as serve_rank};
pub use self::route::{Link, Scope, Structure};
pub use self::schedule::{BURST, HEADLINE_BYTES, Overlap, Schedule};
use self::watch::Watch;

/// A rank that waits for its core for more of the time than this is worth a warning.
const CROWDED: f64 = 0.1;

/// The hosts that a job would work on.
pub struct Site {
    /// Each with whether it is this machine.
    pub hosts: Vec<(Host, bool)>,
    pub rsh: Option<Vec<String>>,
}

pub struct Request {
    pub site: Site,
    /// The size of the job that the measuring jobs imitate, on their one or two hosts.
    pub ranks: Option<u32>,
    pub mpi_prefix: Option<PathBuf>,
    pub links: Vec<Link>,
    /// Of libfabric, for the offload link.
    pub provider: Option<String>,
    pub schedule: Schedule,
}

#[derive(Serialize)]
pub struct Network {
    pub mpi: Option<String>,
    pub schedule: Schedule,
    pub links: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Finding {
    pub link: Link,
    pub scope: Scope,
    pub structure: Option<Structure>,
    pub hosts: Vec<String>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Outcome {
    Measured {
        #[serde(flatten)]
        model: Model,
        notes: Vec<String>,
    },
    Unavailable {
        unavailable: Problem,
    },
}

impl Finding {
    pub fn model(&self) -> Option<&Model> {
        match &self.outcome {
            Outcome::Measured { model, .. } => Some(model),
            Outcome::Unavailable { .. } => None,
        }
    }
}

/// Measures one link after another, and calls `announce` before each. `None` if it is interrupted.
pub fn measure(
    request: &Request,
    announce: impl Fn(Link, Scope),
) -> Result<Option<Network>, Problem> {
    if request.ranks == Some(1) {
        return Err(Problem::new("a link is measured between two ranks, and -n gives only one")
            .hint("leave out -n"));
    }
    let here = env::current_dir().map_err(|error| {
        Problem::new(format!("cannot find the working directory: {error}"))
            .hint("change to a directory that exists")
    })?;
    let mpi = match &request.mpi_prefix {
        Some(prefix) => Ok(named_mpi(&here.join(prefix))?),
        None => best_mpi(installed_mpis(&Vec::from_iter(env::vars_os()), &here)),
    };
    let survey = Survey { request, mpi, here, watch: Watch::start() };
    let mut links = Vec::new();
    for scope in Scope::ALL {
        let hosts = request.site.hosts.get(..scope.hosts()).unwrap_or_default();
        for link in Link::ALL.into_iter().filter(|it| scope.has(*it) && request.links.contains(it))
        {
            let outcome = survey.trial(link, hosts, || announce(link, scope));
            if survey.watch.is_interrupted() {
                return Ok(None);
            }
            links.push(Finding {
                link,
                scope,
                structure: link.structure(),
                hosts: hosts.iter().map(|(host, _)| host.name.clone()).collect(),
                outcome: outcome.unwrap_or_else(|unavailable| Outcome::Unavailable { unavailable }),
            });
        }
    }
    let mpi = survey.mpi.ok().map(|mpi| mpi.to_string());
    Ok(Some(Network { mpi, schedule: request.schedule, links }))
}

/// One that cannot load Belay's provider still has its own transport to measure.
fn best_mpi(installed: Vec<Library>) -> Result<Library, Problem> {
    let known = installed.into_iter().filter(|mpi| mpi.is_open_mpi().is_some());
    known.min_by_key(|mpi| mpi.protectable().is_err()).ok_or_else(|| {
        Problem::new("no MPI library was found")
            .hint("load your site's MPI, or name one with --mpi")
    })
}

struct Survey<'a> {
    request: &'a Request,
    mpi: Result<Library, Problem>,
    here: PathBuf,
    watch: Watch,
}

impl Survey<'_> {
    fn trial(
        &self,
        link: Link,
        hosts: &[(Host, bool)],
        announce: impl FnOnce(),
    ) -> Result<Outcome, Problem> {
        let Request { site, ranks, provider, schedule, .. } = self.request;
        let is_this_machine = hosts.iter().all(|(_, is_this_machine)| *is_this_machine);
        // Two names of this machine are one node to `belay run`.
        if is_this_machine && hosts.len() != 1 {
            return Err(Problem::new("there is only one host")
                .hint("name two with --hosts, or run inside an allocation"));
        }
        let mpi = self.mpi.as_ref().map_err(Problem::clone)?;
        if is_this_machine && crate::usable_cores() < 2.0 {
            return Err(ranks::one_core());
        }
        let belay = env::current_exe()
            .map_err(|error| Problem::new(format!("cannot find `belay` itself: {error}")))?;
        // Hosts share the working directory, which is where a job's directory goes by default.
        let parent = if is_this_machine { env::temp_dir() } else { self.here.clone() };
        let scratch =
            tempfile::TempDir::with_prefix_in("belay-measure-", &parent).map_err(|error| {
                Problem::new(format!("cannot write in {}: {error}", parent.display())).hint(
                    "a job on one machine needs TMPDIR, and others a shared working directory",
                )
            })?;
        let share = ranks.unwrap_or(1).div_ceil(site.hosts.len().try_into().unwrap_or(u32::MAX));
        let launch = Launch {
            belay: &belay,
            mpi,
            hosts: &Vec::from_iter(hosts.iter().map(|(host, _)| host.clone())),
            ranks_per_host: share.max(if hosts.len() == 1 { 2 } else { 1 }),
            is_this_machine,
            rsh: site.rsh.as_deref(),
            provider: provider.as_deref(),
            scratch: scratch.path(),
        };
        let brief =
            serde_json::to_string(&Brief { library: mpi.path.clone(), schedule: *schedule })
                .map_err(|error| {
                    Problem::new(format!("cannot name {mpi} to the ranks: {error}"))
                })?;
        let mut command = launch.command(link)?;
        announce();
        let (Record { timings, crowding }, mut notes) =
            self.watch.run(command.arg(&belay).args([RANK_COMMAND, &brief]))?;
        notes.extend(crowding.filter(|&share| share > CROWDED).map(|share| {
            let rival =
                if link == Link::Offload { "the agent or other work" } else { "other work" };
            format!("{rival} had the first rank's core for {:.0}% of the time", 100.0 * share)
        }));
        Ok(Outcome::Measured { model: Model::fit(timings), notes })
    }
}
