//! How many ranks a job gets by default.

use std::collections::BTreeSet;
use std::{fs, thread};

use rustix::thread::{CpuSet, sched_getaffinity};

/// The physical cores that this process may use, within its control group's quota.
pub fn available() -> u32 {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let cores = sched_getaffinity(None).map_or(threads, |allowed| {
        let siblings = |cpu: usize| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(path).unwrap_or_else(|_| cpu.to_string())
        };
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        cpus.map(siblings).collect::<BTreeSet<_>>().len()
    });
    u32::try_from(cores.clamp(1, threads)).unwrap_or(1)
}
