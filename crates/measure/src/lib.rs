//! Measures a machine.

#![forbid(unsafe_code)]

mod quota;
pub mod speed;

use std::thread;

use belay_control::cores;

/// The physical cores that this process may use, or its control groups' quota if that is less.
pub fn usable_cores() -> f64 {
    quota::processors().unwrap_or(f64::INFINITY).min(physical_cores() as f64)
}

/// How many ranks go with so many cores.
#[expect(clippy::cast_possible_truncation, reason = "it rounds down")]
pub fn whole(cores: f64) -> u32 {
    (cores as u32).max(1)
}

fn physical_cores() -> usize {
    match cores::usable().len() {
        0 => thread::available_parallelism().map_or(1, usize::from),
        count => count,
    }
}
