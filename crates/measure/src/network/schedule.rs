//! Which exchanges are timed, and how often. All times are in microseconds.

use belay_stats::median;
use serde::{Deserialize, Serialize};

/// The n of R(n, d, s).
pub const BURST: u32 = 10;
/// The size at which links are compared for bandwidth and overlap.
pub const HEADLINE_BYTES: u32 = 1 << 20;
/// A shorter message takes too little beyond an empty one to tell what part of that hides.
const LEAST_OVERLAP_BYTES: u32 = 64 << 10;
/// The computing lasts this many transfers, so that a transfer has room to slow down.
const WORK_PER_TRANSFER: f64 = 2.0;
/// The three kinds of round trip together take about as long as this many bursts.
const BURSTS_PER_REPEAT: f64 = 4.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Schedule {
    pub largest_bytes: u32,
    pub sizes_per_doubling: u32,
    pub repeats: u32,
    /// The repeats are spread over this many sweeps of all sizes. Otherwise a slow spell of the
    /// machine would fall on neighbouring sizes, and look like a protocol.
    pub sweeps: u32,
    /// A size whose repeats would take longer gets fewer, but one in each sweep.
    pub limit_us: Option<f64>,
}

/// Two ranks, as the one with the clock sees them.
pub trait Pair {
    /// R(n, d, s), `repeats` times: sends with a delay between them, then one reply of that size.
    fn round_trips(&mut self, sends: u32, delay: f64, bytes: u32, repeats: u32) -> Vec<f64>;
    /// How long a delay really lasts, since reading the clock takes time.
    fn true_delay(&mut self, delay: f64) -> f64;
    /// Both start a transfer, compute for about the time `work`, and wait for the transfer.
    fn transfer(&mut self, bytes: u32, work: f64) -> f64;
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Timings {
    pub sizes: Vec<Timing>,
    pub overlaps: Vec<Overlap>,
}

/// The medians of one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub bytes: u32,
    pub repeats: usize,
    /// R(1, 0, s).
    pub single: f64,
    /// R(n, 0, s).
    pub burst: f64,
    /// R(n, d, s) less its delays, since d is found anew in each sweep.
    pub spaced: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Overlap {
    pub bytes: u32,
    /// What the message takes beyond an empty one, between ranks that only wait for it.
    pub transfer_us: f64,
    /// The same between ranks that compute meanwhile.
    pub exposed_us: f64,
}

impl Overlap {
    /// The part of the transfer that hides behind the computing. `None` if noise swallowed it.
    pub fn hidden(&self) -> Option<f64> {
        (self.transfer_us > 0.0).then(|| (1.0 - self.exposed_us / self.transfer_us).clamp(0.0, 1.0))
    }
}

impl Schedule {
    pub const FULL: Self = Self {
        largest_bytes: 4 << 20,
        sizes_per_doubling: 4,
        repeats: 50,
        sweeps: 5,
        limit_us: Some(200e3),
    };
    pub const QUICK: Self = Self {
        largest_bytes: HEADLINE_BYTES,
        sizes_per_doubling: 1,
        repeats: 5,
        sweeps: 1,
        limit_us: Some(20e3),
    };

    /// With this many repeats of every size, however long they take.
    #[must_use]
    pub fn repeating(self, repeats: u32) -> Self {
        Self { repeats, sweeps: self.sweeps.min(repeats), limit_us: None, ..self }
    }

    #[expect(clippy::cast_possible_truncation, reason = "a size is rounded to whole bytes")]
    fn sizes(&self) -> Vec<u32> {
        let size = |step| (f64::from(step) / f64::from(self.sizes_per_doubling)).exp2().round();
        let steps = 0..=self.largest_bytes.ilog2() * self.sizes_per_doubling;
        let mut sizes: Vec<_> = steps.map(|step| size(step) as u32).collect();
        sizes.dedup();
        sizes
    }

    /// The repeats in one sweep, if each takes the time `each`.
    #[expect(clippy::cast_possible_truncation, reason = "it rounds down")]
    fn repeats_in(&self, sweep: u32, each: f64) -> u32 {
        let affordable = self.limit_us.unwrap_or(f64::INFINITY) / f64::from(self.sweeps) / each;
        ((self.repeats + sweep) / self.sweeps).min(affordable as u32).max(1)
    }

    pub fn run(&self, pair: &mut impl Pair) -> Timings {
        let sizes = self.sizes();
        let mut samples = vec![[const { Vec::new() }; 3]; sizes.len()];
        for sweep in 0..self.sweeps {
            for (&bytes, [singles, bursts, spaced]) in sizes.iter().zip(&mut samples) {
                let warm_up = pair.round_trips(BURST, 0.0, bytes, 1)[0];
                let repeats = self.repeats_in(sweep, BURSTS_PER_REPEAT * warm_up);
                let fresh = pair.round_trips(1, 0.0, bytes, repeats);
                let delay = middle(&fresh);
                singles.extend(fresh);
                bursts.extend(pair.round_trips(BURST, 0.0, bytes, repeats));
                let delays = f64::from(BURST - 1) * pair.true_delay(delay);
                let times = pair.round_trips(BURST, delay, bytes, repeats);
                spaced.extend(times.iter().map(|time| time - delays));
            }
        }
        let timing = |(&bytes, samples): (&u32, &[Vec<f64>; 3])| {
            let [single, burst, spaced] = samples.each_ref().map(|times| middle(times));
            Timing { bytes, repeats: samples[0].len(), single, burst, spaced }
        };
        let long = sizes.iter().filter(|it| it.is_power_of_two() && **it >= LEAST_OVERLAP_BYTES);
        Timings {
            overlaps: long.map(|&bytes| self.overlap(pair, bytes)).collect(),
            sizes: sizes.iter().zip(&samples).map(timing).collect(),
        }
    }

    fn overlap(&self, pair: &mut impl Pair, bytes: u32) -> Overlap {
        let alone = middle(&[(); 3].map(|()| pair.transfer(bytes, 0.0)));
        let work = WORK_PER_TRANSFER * alone;
        let each = 2.0 * (alone + work);
        let repeats: u32 = (0..self.sweeps).map(|sweep| self.repeats_in(sweep, each)).sum();
        let mut beyond_empty = |work| pair.transfer(bytes, work) - pair.transfer(0, work);
        let (transfers, exposed): (Vec<_>, Vec<_>) =
            (0..repeats).map(|_| (beyond_empty(0.0), beyond_empty(work))).unzip();
        Overlap { bytes, transfer_us: middle(&transfers), exposed_us: middle(&exposed) }
    }
}

pub fn middle(times: &[f64]) -> f64 {
    median(times.iter().copied()).expect("everything is timed at least once")
}
