//! Which hosts a job is to use, and how they are reached.

use std::path::{self, PathBuf};
use std::{env, fs, io};

use belay_control::Problem;
use belay_control::system::host_name;
use belay_hosts::{Host, HostList, allocation, names};
use serde::{Deserialize, Serialize};

/// Far above a line for each core of the largest machine's share of hosts.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// The flags that say where a job runs.
#[derive(Default)]
pub struct Placing {
    pub hosts: Option<String>,
    pub host_file: Option<PathBuf>,
    pub rsh: Option<String>,
    pub spares: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Flags,
    /// The job's hosts from before it was resumed.
    Earlier,
    Slurm,
    Pbs,
    ThisMachine,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub source: Source,
    #[serde(flatten)]
    pub list: HostList,
    /// The last hosts.
    pub spares: usize,
    pub rsh: Option<Vec<String>>,
    pub uses_srun: bool,
}

impl Roster {
    /// `earlier` is a resumed job's.
    pub fn choose(placing: &Placing, earlier: Option<&Self>) -> Result<Self, Problem> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let allocated = allocation::read(variable)?;
        let node_file = variable("PBS_NODEFILE").map(PathBuf::from);
        let kept = earlier.filter(|it| it.source != Source::ThisMachine && !it.is_allocated());
        let (source, mut list) = match (&placing.hosts, &placing.host_file) {
            (Some(text), _) => (Source::Flags, HostList::from_flag(text)?),
            (_, Some(path)) => (Source::Flags, read_file(path)?),
            _ => match (allocated.clone(), &node_file, kept) {
                (Some(list), ..) => (Source::Slurm, list),
                (_, Some(path), _) => (Source::Pbs, read_file(path)?),
                (.., Some(kept)) => (Source::Earlier, kept.list.clone()),
                _ => {
                    let own = Host { name: host_name(), ..Host::default() };
                    (Source::ThisMachine, HostList { hosts: vec![own], bare_is_one: false })
                }
            },
        };
        list.bare_is_one |=
            source == Source::Pbs || node_file.is_some() && placing.host_file == node_file;

        let inherited = kept.filter(|_| source == Source::Earlier).map(|kept| kept.spares);
        let mut spares = placing.spares.or(inherited).unwrap_or(0);
        if earlier.is_some() {
            spares = spares.min(list.hosts.len() - 1);
        } else if spares >= list.hosts.len() {
            let count = list.hosts.len();
            let cause = format!("--spares {spares} leaves no host to work: the job has {count}");
            return Err(Problem::new(cause).hint("hold back fewer, or give the job more hosts"));
        }

        let is_allocated = |host: &Host| {
            source == Source::Slurm
                || allocated.iter().flat_map(|it| &it.hosts).any(|it| it.name == host.name)
        };
        let uses_srun = placing.rsh.is_none() && list.hosts.iter().all(is_allocated);
        let rsh = match &placing.rsh {
            Some(text) => Some(split_command(text)?),
            None => kept.and_then(|kept| kept.rsh.clone()),
        };
        Ok(Self { source, list, spares, rsh, uses_srun })
    }

    /// Whether the hosts are a batch system's, and so someone else's once the allocation has ended.
    pub fn is_allocated(&self) -> bool {
        self.uses_srun || matches!(self.source, Source::Slurm | Source::Pbs)
    }

    pub fn is_this_machine(&self) -> bool {
        self.list.hosts.iter().all(is_this_machine)
    }

    /// Whether the job goes on without hosts that do not answer, since the user did not name them.
    pub fn can_do_without(&self) -> bool {
        matches!(self.source, Source::Earlier | Source::Slurm)
    }

    pub fn strike_off(&mut self, name: &str) {
        let hosts = &mut self.list.hosts;
        if let Some(index) = hosts.iter().position(|host| host.name == name && hosts.len() > 1) {
            hosts.remove(index);
            self.spares = self.spares.saturating_sub(1);
        }
    }
}

pub fn is_this_machine(host: &Host) -> bool {
    let Host { name, user, port, .. } = host;
    let is_own = ["localhost", "127.0.0.1", "::1"].contains(&name.as_str())
        || names::same(name, &host_name())
        || env::var("SLURMD_NODENAME").is_ok_and(|own| own == *name);
    let is_us = user.is_none() || *user == env::var("USER").ok();
    is_own && is_us && port.is_none()
}

fn read_file(path: &path::Path) -> Result<HostList, Problem> {
    let read = || -> io::Result<String> {
        let text = io::read_to_string(io::Read::take(fs::File::open(path)?, MAX_FILE_BYTES))?;
        if text.len() as u64 == MAX_FILE_BYTES {
            Err(io::ErrorKind::FileTooLarge)?
        } else {
            Ok(text)
        }
    };
    let name = path.display().to_string();
    let text = read().map_err(|error| {
        Problem::new(format!("cannot read the host file {name}: {error}"))
            .hint("name a plain text file with one host a line")
    })?;
    HostList::from_file(&text, &name)
}

/// As a shell would. A path is made absolute, so that it holds for a resume from elsewhere.
fn split_command(text: &str) -> Result<Vec<String>, Problem> {
    let mut words = shlex::split(text).filter(|words| !words.is_empty()).ok_or_else(|| {
        Problem::new(format!("--rsh: `{text}` is not a command"))
            .hint("write it as you would in a shell, such as --rsh 'ssh -p 2222'")
    })?;
    if words[0].contains('/')
        && let Some(absolute) = path::absolute(&words[0]).ok().as_ref().and_then(|it| it.to_str())
    {
        words[0] = absolute.to_owned();
    }
    Ok(words)
}
