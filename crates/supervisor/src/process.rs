//! What `/proc` says about other processes.

use rustix::process::Pid;

/// When a running process started, in ticks since boot. With its pid, that names it for good.
pub fn start_time(pid: Pid) -> Option<u64> {
    let stat = stat(pid)?;
    (!matches!(stat.state, 'Z' | 'X')).then_some(stat.starttime)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn stat(pid: Pid) -> Option<procfs::process::Stat> {
    procfs::process::Process::new(pid.as_raw_pid()).and_then(|process| process.stat()).ok()
}
