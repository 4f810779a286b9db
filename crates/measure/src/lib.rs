//! Measures a machine.

#![forbid(unsafe_code)]

pub mod network;
mod quota;
pub mod speed;

use std::thread;

use belay_control::cores::{self, Core};

/// The physical cores that this process may use, or its control groups' quota if that is less.
pub fn usable_cores() -> f64 {
    quota::processors().unwrap_or(f64::INFINITY).min(physical_cores().len() as f64)
}

/// How many ranks go with so many cores.
#[expect(clippy::cast_possible_truncation, reason = "it rounds down")]
pub fn whole(cores: f64) -> u32 {
    (cores as u32).max(1)
}

/// Never empty; a core's threads are if they are not known.
fn physical_cores() -> Vec<Core> {
    let count = || thread::available_parallelism().map_or(1, usize::from);
    Some(cores::usable()).filter(|it| !it.is_empty()).unwrap_or_else(|| vec![Core::new(); count()])
}
