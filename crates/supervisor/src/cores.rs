//! How many ranks a job gets by default.

use std::thread;

use belay_control::cores;

/// The physical cores that this process may use, within its control group's quota.
pub fn available() -> u32 {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let cores = Some(cores::usable().len()).filter(|&count| count > 0).unwrap_or(threads);
    u32::try_from(cores.clamp(1, threads)).unwrap_or(1)
}
