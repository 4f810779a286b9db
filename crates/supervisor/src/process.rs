//! What `/proc` says about other processes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;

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

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn stat(pid: Pid) -> Option<procfs::process::Stat> {
    procfs::process::Process::new(pid.as_raw_pid()).and_then(|process| process.stat()).ok()
}
