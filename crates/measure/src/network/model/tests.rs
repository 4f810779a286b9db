//! The schedule and the fit together, on a simulated LogGP network.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::*;
use crate::network::schedule::{Pair, Schedule};

/// L, o and g in microseconds, and G in nanoseconds.
type Parameters = [f64; 4];

const EAGER: Parameters = [5.0, 1.5, 2.5, 0.9];
const RENDEZVOUS: Parameters = [17.0, 4.0, 16.0, 0.4];
const EAGER_LIMIT: u32 = 8192;
/// What a delay lasts longer than it should.
const OVERSHOOT: f64 = 0.3;

struct Simulated {
    eager: Parameters,
    rendezvous: Parameters,
    /// The part of a message's bytes that move while its ranks compute.
    background: f64,
    /// Every cost varies by up to this part, and one in a thousand is interrupted for long.
    noise: f64,
    random: ChaCha8Rng,
}

impl Simulated {
    fn new(rendezvous: Parameters, noise: f64, seed: u64) -> Self {
        let random = ChaCha8Rng::seed_from_u64(seed);
        Self { eager: EAGER, rendezvous, background: 0.0, noise, random }
    }

    fn disturb(&mut self, time: f64) -> f64 {
        let chance = f64::from(self.random.next_u32()) / f64::from(u32::MAX);
        let interruption = if chance < 0.001 { 1e4 } else { 0.0 };
        time + self.noise * (time * (2.0 * chance - 1.0) + interruption)
    }

    /// When the last of so many messages has been received.
    fn deliver(&mut self, sends: u32, delay: f64, bytes: u32) -> f64 {
        let [latency, overhead, gap, per_byte] =
            if bytes <= EAGER_LIMIT { self.eager } else { self.rendezvous };
        let (mut processor, mut wire_is_free, mut last_byte) = (0.0, 0.0, 0.0);
        for _ in 0..sends {
            processor += self.disturb(overhead);
            let on_wire = self.disturb(f64::from(bytes.max(1) - 1) * per_byte / 1e3);
            last_byte = f64::max(processor, wire_is_free) + on_wire;
            wire_is_free = last_byte + self.disturb(gap);
            processor += if delay > 0.0 { delay + OVERSHOOT } else { 0.0 };
        }
        last_byte + self.disturb(latency) + self.disturb(overhead)
    }
}

impl Pair for Simulated {
    fn round_trips(&mut self, sends: u32, delay: f64, bytes: u32, repeats: u32) -> Vec<f64> {
        (0..repeats)
            .map(|_| self.deliver(sends, delay, bytes) + self.deliver(1, 0.0, bytes))
            .collect()
    }

    fn true_delay(&mut self, delay: f64) -> f64 {
        delay + OVERSHOOT
    }

    fn transfer(&mut self, bytes: u32, work: f64) -> f64 {
        let (whole, empty) = (self.deliver(1, 0.0, bytes), self.deliver(1, 0.0, 0));
        work + whole - f64::min(work, self.background * (whole - empty))
    }
}

fn measure(mut network: Simulated) -> Model {
    Model::fit(Schedule::FULL.run(&mut network))
}

#[track_caller]
fn assert_recovered(segment: &Segment, truth: Parameters, seed: u64) {
    let &Segment { latency_us, overhead_us, gap_us, gap_per_byte_ns, miss, .. } = segment;
    let found = [latency_us, overhead_us, gap_us, gap_per_byte_ns.unwrap()];
    let is_close = found.iter().zip(truth).all(|(found, truth)| (found / truth - 1.0).abs() < 0.05);
    assert!(is_close && miss < 0.05, "seed {seed}: {segment:?} for {truth:?}");
}

#[test]
fn both_protocols_and_their_switch_are_recovered_through_noise() {
    for seed in 0..15 {
        let model = measure(Simulated::new(RENDEZVOUS, 0.05, seed));
        let [eager, rendezvous] = &model.segments[..] else { panic!("{seed}: {model:?}") };
        assert_eq!([eager.from_bytes, eager.to_bytes], [1, EAGER_LIMIT]);
        assert_eq!(rendezvous.to_bytes, 4 << 20);
        assert_recovered(eager, EAGER, seed);
        assert_recovered(rendezvous, RENDEZVOUS, seed);
    }
}

#[test]
fn one_protocol_is_one_segment_however_good_the_fit() {
    for (seed, noise) in (0..15).zip([0.0, 1e-9, 1e-6, 1e-3, 0.05].into_iter().cycle()) {
        // A step that is there, but that no one would call a protocol.
        let model = measure(Simulated::new(EAGER.map(|it| it * 1.002), noise, seed));
        assert_eq!(model.segments.len(), 1, "seed {seed}: {:?}", model.segments);
        assert_recovered(&model.segments[0], EAGER, seed);
    }
}

#[test]
fn overheads_that_overlap_give_a_negative_latency() {
    let eager = [-1.0, 2.0, 2.5, 0.9];
    let model = measure(Simulated { eager, ..Simulated::new(eager, 0.0, 0) });
    assert_recovered(&model.segments[0], eager, 0);
}

#[test]
fn a_gap_that_does_not_grow_has_no_cost_per_byte() {
    let eager = [5.0, 1.5, 2.5, -0.01];
    let model = measure(Simulated { eager, ..Simulated::new(RENDEZVOUS, 0.0, 0) });
    assert_eq!(model.segments[0].gap_per_byte_ns, None);
}

#[test]
fn overlap_is_the_part_that_moves_in_the_background() {
    for background in [0.0, 0.4, 1.0] {
        let model = measure(Simulated { background, ..Simulated::new(RENDEZVOUS, 0.05, 1) });
        assert!((model.overlap.unwrap() - background).abs() < 0.05, "{:?}", model.overlaps);
    }
}

#[test]
fn only_sizes_that_take_long_get_fewer_repeats() {
    let repeats = |schedule: Schedule| {
        let sizes = schedule.run(&mut Simulated::new(RENDEZVOUS, 0.0, 0)).sizes;
        [sizes.len(), sizes[0].repeats, sizes[sizes.len() - 1].repeats]
    };
    assert_eq!(repeats(Schedule::FULL), [84, 50, 5]);
    assert_eq!(repeats(Schedule::FULL.repeating(13)), [84, 13, 13]);
    assert_eq!(repeats(Schedule::FULL.repeating(1)), [84, 1, 1]);
}
