//! How much a node computes with all its cores busy.
//!
//! That is a product of three things, which differ in how noisy they are: the cores that it is
//! allowed, the part of them that it gets, and the work that a core does in a second of its time.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use belay_control::cores::Core;
use rustix::thread::{CpuSet, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Three periods of a control group's usual quota.
const TRIAL: Duration = Duration::from_millis(300);
/// Two arrays of these fit in a core's own cache.
const CELLS: usize = 8192;
const SWEEPS_IN_A_LAP: usize = 16;
/// A node that gets this much of its cores has them to itself.
const UNDISTURBED: f64 = 0.85;
/// Measurements this close to a better one are taken to be equal to it.
const SAME_PACE: f64 = 0.85;
const SAME_AVAILABILITY: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// See [`crate::usable_cores`].
    pub cores: f64,
    /// The part of those cores' time that the trial got.
    pub availability: f64,
    /// Cells updated in a second of one core's time.
    pub pace: f64,
}

impl Speed {
    pub fn measure() -> Self {
        let (cores, places) = (crate::usable_cores(), crate::physical_cores());
        let started = Instant::now();
        let mut laps: Vec<_> = thread::scope(|scope| {
            let runners: Vec<_> =
                places.iter().map(|core| scope.spawn(|| run(core, started))).collect();
            runners.into_iter().flat_map(|it| it.join().expect("it cannot fail")).collect()
        });
        let got = laps.iter().sum::<Duration>().div_duration_f64(started.elapsed());
        laps.sort_unstable();
        let median = laps[laps.len() / 2].max(Duration::from_nanos(1));
        let pace = (CELLS * SWEEPS_IN_A_LAP) as f64 / median.as_secs_f64();
        Self { cores, availability: (got / cores).clamp(0.001, 1.0), pace }
    }

    /// Whether something else took its cores, which may have been another node's trial.
    pub fn was_disturbed(&self) -> bool {
        self.availability < UNDISTURBED
    }

    /// The cores that a job can count on.
    pub fn free_cores(&self) -> f64 {
        self.cores * self.availability
    }

    pub fn total(&self) -> f64 {
        self.free_cores() * self.pace
    }
}

/// Relaxes a rod's temperatures until the trial ends, and gives each lap's processor time.
fn run(core: &Core, started: Instant) -> Vec<Duration> {
    // A scheduler may leave two threads on one core for longer than the trial lasts.
    let mut processors = CpuSet::new();
    core.iter().for_each(|&processor| processors.set(processor));
    let _ = sched_setaffinity(None, &processors);

    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (mut old, mut new) = (vec![1.0_f64; CELLS + 2], vec![1.0; CELLS + 2]);
    let (mut laps, mut last) = (Vec::new(), now());
    while laps.is_empty() || started.elapsed() < TRIAL {
        for _ in 0..SWEEPS_IN_A_LAP {
            for (cell, around) in new[1..].iter_mut().zip(black_box(&old).windows(3)) {
                *cell = 0.25 * (around[0] + around[2]) + 0.5 * around[1];
            }
            std::mem::swap(&mut old, &mut new);
        }
        let end = now();
        laps.push(end - std::mem::replace(&mut last, end));
    }
    laps
}

/// Takes out the differences that may be noise, so that equal nodes get equal shares.
pub fn level(speeds: &mut [Speed]) {
    level_by(speeds, |speed| &mut speed.pace, SAME_PACE);
    level_by(speeds, |speed| &mut speed.availability, SAME_AVAILABILITY);
    speeds.iter_mut().filter(|it| !it.was_disturbed()).for_each(|it| it.availability = 1.0);
}

/// Noise only slows a node down, so each group takes the value of its best.
fn level_by(speeds: &mut [Speed], field: fn(&mut Speed) -> &mut f64, same: f64) {
    let mut values: Vec<_> = speeds.iter_mut().map(field).collect();
    values.sort_by(|one, other| other.total_cmp(one));
    let mut best = f64::INFINITY;
    for value in values {
        if *value < best * same {
            best = *value;
        }
        *value = best;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_goes_and_real_differences_stay() {
        let mut speeds = [
            (2.0, 0.97, 100.0),
            (2.0, 0.74, 91.0),
            (1.0, 1.0, 96.0),
            (2.0, 0.5, 99.0),
            (2.0, 0.9, 70.0),
        ]
        .map(|(cores, availability, pace)| Speed { cores, availability, pace });
        level(&mut speeds);
        assert_eq!(speeds.map(|speed| speed.total()), [200.0, 200.0, 100.0, 100.0, 140.0]);
    }
}
