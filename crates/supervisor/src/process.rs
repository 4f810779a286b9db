//! What `/proc` says about other processes.

use std::fs;

use rustix::process::{Pid, WaitId, WaitIdOptions, getpid, waitid};

/// When a running process started, in ticks since boot. With its pid, that names it for good.
pub fn start_time(pid: Pid) -> Option<u64> {
    let stat = stat(pid)?;
    (!matches!(stat.state, 'Z' | 'X')).then_some(stat.starttime)
}

/// The children of this process, dead ones included.
pub fn children() -> Vec<Pid> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    // Nearly always there are none, which spares a walk over every process of the machine.
    if waitid(WaitId::All, peek).is_err() {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|&pid| stat(pid).is_some_and(|stat| stat.ppid == getpid().as_raw_pid()))
        .collect()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn stat(pid: Pid) -> Option<procfs::process::Stat> {
    procfs::process::Process::new(pid.as_raw_pid()).and_then(|process| process.stat()).ok()
}
