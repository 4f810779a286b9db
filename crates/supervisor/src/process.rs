//! What `/proc` says about other processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

/// When a running process started, in ticks since boot. With its pid, that names it for good.
pub fn start_time(pid: Pid) -> Option<u64> {
    let stat = stat(pid)?;
    (!matches!(stat.state, 'Z' | 'X')).then_some(stat.starttime)
}

/// Names this boot of this machine, and the namespace in which our pids hold.
pub fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |found| found.ino());
    format!("{}-{namespace}", boot.trim())
}

fn stat(pid: Pid) -> Option<procfs::process::Stat> {
    procfs::process::Process::new(pid.as_raw_pid()).and_then(|process| process.stat()).ok()
}

/// A process of this host, which a later one with the same pid is not mistaken for.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: Pid,
    started: u64,
}

impl Process {
    pub fn at(pid: Pid) -> Option<Self> {
        Some(Self { pid, started: start_time(pid)? })
    }

    /// If that process runs here.
    pub fn identified(identity: &str) -> Option<Self> {
        let pid = Pid::from_raw(identity.split(',').next()?.parse::<u32>().ok()?.try_into().ok()?)?;
        Self::at(pid).filter(|process| process.identity() == identity)
    }

    /// Names it among all hosts, for good.
    pub fn identity(&self) -> String {
        format!("{},{},{}", self.pid.as_raw_pid(), self.started, pid_space())
    }

    pub fn parent(&self) -> Option<Self> {
        Self::at(Pid::from_raw(stat(self.pid)?.ppid)?)
    }

    pub fn started_after_boot(&self) -> Duration {
        Duration::from_millis(self.started * 1000 / procfs::ticks_per_second())
    }

    pub fn signal(&self, signal: Signal) {
        if start_time(self.pid) == Some(self.started) {
            let _ = kill_process(self.pid, signal);
        }
    }
}
