//! The machine's cores, from which the supervisor counts ranks and the agent binds them.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The hardware threads of one core.
pub type Core = Vec<usize>;

/// The cores that this process may use, neighbours together.
pub fn usable() -> Vec<Core> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores: BTreeMap<_, Core> = BTreeMap::new();
    for processor in (0..CpuSet::MAX_CPU).filter(|&processor| allowed.is_set(processor)) {
        let first_in = |list: &str| -> Option<usize> {
            let path = format!("/sys/devices/system/cpu/cpu{processor}/topology/{list}");
            fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
        };
        let place =
            (first_in("core_siblings_list"), first_in("thread_siblings_list").unwrap_or(processor));
        cores.entry(place).or_default().push(processor);
    }
    cores.into_values().collect()
}
