//! The files in `belay.lock/`: whom each stands for, and whether that process is alive.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use belay_control::system::host_name;
use belay_slurm::{Allocation, Standing};
use rustix::process::Pid;

use crate::directory::records::private_file;
use crate::process::{self, Process};

/// For those who only look: a holder on another host is alive if it touches its file this often.
const SIGN_OF_LIFE: Duration = Duration::from_secs(3);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A supervisor that has been evicted. Its lease may not be over yet.
    Evicted,
    /// A supervisor's nodes, which go on until their lease is over if it dies.
    Nodes,
    Agent,
    Supervisor,
}

impl Role {
    const ALL: [Self; 4] = [Self::Evicted, Self::Nodes, Self::Agent, Self::Supervisor];

    fn name(self) -> &'static str {
        match self {
            Self::Evicted => "evicted",
            Self::Nodes => "nodes",
            Self::Agent => "agent",
            Self::Supervisor => "supervisor",
        }
    }
}

#[derive(Clone)]
pub struct Holder {
    pub pid: Pid,
    pub host: String,
    /// Whether its pid means the same here.
    pub is_local: bool,
    pub allocation: Option<Allocation>,
    pub(super) role: Role,
    pub(super) path: PathBuf,
    started: u64,
    /// The file's name without the role.
    identity: String,
}

impl Holder {
    /// Makes the file for a process of this host.
    pub(super) fn enter(directory: &Path, role: Role, pid: Pid) -> io::Result<Self> {
        let process = Process::at(pid).ok_or_else(|| io::Error::other("/proc is missing"))?;
        let host = host_name().replace('/', "_");
        let allocation = Allocation::current().map(|it| it.to_string()).unwrap_or_default();
        let (role, process) = (role.name(), process.identity());
        let path = directory.join(format!("{role},{process},{allocation},{host}"));
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        private_file().open(&path)?;
        Self::parse(path).ok_or_else(|| io::Error::other("the host's name cannot be used"))
    }

    pub(super) fn all(directory: &Path) -> Vec<Self> {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::parse(entry.path())).collect()
    }

    fn parse(path: PathBuf) -> Option<Self> {
        let (role, identity) = path.file_name()?.to_str()?.split_once(',')?;
        let fields: Vec<_> = identity.splitn(5, ',').collect();
        let [pid, started, space, allocation, host] = fields[..] else { return None };
        Some(Self {
            pid: Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?)?,
            host: host.to_owned(),
            is_local: space == process::pid_space(),
            allocation: allocation.parse().ok(),
            role: Role::ALL.into_iter().find(|it| it.name() == role)?,
            started: started.parse().ok()?,
            identity: identity.to_owned(),
            path,
        })
    }

    /// Names the process among all hosts, for good.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    pub(super) fn path_as(&self, role: Role) -> PathBuf {
        self.path.with_file_name(format!("{},{}", role.name(), self.identity))
    }

    pub(super) fn runs_here(&self) -> bool {
        self.is_local && process::start_time(self.pid) == Some(self.started)
    }

    /// Whether it is from an earlier allocation of the Slurm job that this process belongs to.
    pub(super) fn is_superseded(&self) -> bool {
        (self.allocation.zip(Allocation::current()))
            .is_some_and(|(its, own)| its.job == own.job && its.restarts < own.restarts)
    }

    pub(super) fn is_suspended(&self) -> bool {
        let facts = self.allocation.and_then(|allocation| allocation.facts().ok());
        facts.is_some_and(|facts| facts.standing == Standing::Suspended)
    }

    /// For those who only look. Whoever would take its place must evict it all the same.
    pub fn is_alive(&self) -> bool {
        let Ok(last) = last_touch(&self.path) else { return false };
        match self.is_local {
            true => self.runs_here(),
            // Where the clocks agree, this spares the wait for a touch.
            false if last.elapsed().is_ok_and(|age| age < SIGN_OF_LIFE) => true,
            false => (self.pulse(SIGN_OF_LIFE))
                .is_ok_and(|it| it == Pulse::Beating || self.is_suspended()),
        }
    }

    /// Watches the file until it changes, which needs no clock but this host's.
    pub fn pulse(&self, limit: Duration) -> io::Result<Pulse> {
        let first = last_touch(&self.path)?;
        // Counting looks rather than time leaves out a time for which both sides were suspended.
        for _ in 0..limit.as_millis().div_ceil(LOOK_INTERVAL.as_millis()) {
            thread::sleep(LOOK_INTERVAL);
            if last_touch(&self.path)? != first {
                return Ok(Pulse::Beating);
            }
        }
        Ok(Pulse::SilentSince(first))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pulse {
    Beating,
    SilentSince(SystemTime),
}

/// Opens the file, since only that makes NFS ask its server.
pub(super) fn last_touch(path: &Path) -> io::Result<SystemTime> {
    let found = File::open(path)?.metadata()?;
    if found.nlink() == 0 { Err(io::ErrorKind::NotFound.into()) } else { found.modified() }
}
