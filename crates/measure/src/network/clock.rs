//! Timing, waiting and computing, to within tens of nanoseconds. All times are in microseconds.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::schedule::middle;

/// Calibrating a delay may take about this long.
const CALIBRATION: f64 = 200.0;

pub struct Clock {
    /// What timing nothing gives.
    reading: f64,
    steps_per_microsecond: f64,
}

impl Clock {
    pub fn calibrate() -> Self {
        const STEPS: u32 = 100_000;
        let reading = middle(&[(); 1001].map(|()| elapsed(|| ())));
        // The quickest try is the one that nothing interrupted.
        let tries = (0..9).map(|_| elapsed(|| compute(STEPS.into())));
        Self { reading, steps_per_microsecond: f64::from(STEPS) / tries.fold(f64::MAX, f64::min) }
    }

    /// Above zero, even by a clock that is too coarse for `action`.
    pub fn time(&self, action: impl FnOnce()) -> f64 {
        (elapsed(action) - self.reading).max(1e-3)
    }

    /// How long [`spin`] takes when asked for `delay`. Beside a long delay, the excess is nothing.
    pub fn true_delay(&self, delay: f64) -> f64 {
        let span = duration(delay);
        let affordable = (1..=15).take_while(|&tries| f64::from(tries) * delay < CALIBRATION);
        belay_stats::median(affordable.map(|_| self.time(|| spin(span)))).unwrap_or(delay)
    }

    /// What to give [`compute`] for it to take that long.
    #[expect(clippy::cast_possible_truncation, reason = "it rounds down")]
    pub fn steps(&self, time: f64) -> u64 {
        (time * self.steps_per_microsecond) as u64
    }
}

pub fn duration(time: f64) -> Duration {
    Duration::from_secs_f64(time / 1e6)
}

fn elapsed(action: impl FnOnce()) -> f64 {
    let start = Instant::now();
    action();
    start.elapsed().as_secs_f64() * 1e6
}

/// A sleep would end tens of microseconds late, and on a cold core.
pub fn spin(span: Duration) {
    let end = Instant::now() + span;
    while Instant::now() < end {}
}

/// A fixed amount of work. Watching the clock instead would count time in which something else had
/// the core, such as the agent moving the message, as computing.
#[inline(never)]
pub fn compute(steps: u64) {
    let mix =
        |state: u64, step: u64| (state ^ step).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23);
    black_box((0..black_box(steps)).fold(0, mix));
}
