//! Runs real engines in a model of a cluster, where one seed decides everything: the job's size, its
//! program, who runs next, when connections break, and when ranks are snapshotted, killed and
//! restored, and on which nodes.
//!
//! `BELAY_SEED=N` repeats one run, and `BELAY_SEEDS=N` sets how many there are.

mod machine;
mod network;
mod plan;
mod program;
mod world;

use std::panic::catch_unwind;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use self::world::{Coverage, World};
use crate::safeguard::{REMOVED, Safeguard};

const DEFAULT_SEEDS: u64 = 1000;

struct Dice(ChaCha8Rng);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Returns what the run met with, or what went wrong.
fn simulate(seed: u64) -> Result<Coverage, String> {
    catch_unwind(|| World::new(Dice(ChaCha8Rng::seed_from_u64(seed))).run()).map_err(|panic| {
        let text = panic.downcast_ref::<&str>().map(ToString::to_string);
        text.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()
    })
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

#[test]
fn every_message_arrives_once_and_in_order() {
    let only = setting("BELAY_SEED");
    let seeds =
        only.map_or(0..setting("BELAY_SEEDS").unwrap_or(DEFAULT_SEEDS), |seed| seed..seed + 1);
    let mut met = Coverage::new();
    for seed in seeds {
        met.extend(simulate(seed).unwrap_or_else(|why| panic!("BELAY_SEED={seed} fails: {why}")));
    }
    if only.is_none() {
        assert_eq!(met, Coverage::from(world::EVENTS), "the runs missed an edge");
    }
}

#[test]
fn a_seed_repeats_its_run() {
    let steps = || World::new(Dice(ChaCha8Rng::seed_from_u64(5))).steps_to_finish();
    assert_eq!(steps(), steps());
}

/// Some run must end in a way that the program itself can see is wrong, and pass with the rule.
fn is_missed(safeguard: Safeguard, symptom: &str) {
    REMOVED.set(Some(safeguard));
    let seed =
        (0..DEFAULT_SEEDS).find(|seed| simulate(*seed).is_err_and(|why| why.contains(symptom)));
    REMOVED.set(None);
    let seed = seed.unwrap_or_else(|| panic!("no run shows `{symptom}` without {safeguard:?}"));
    assert_eq!(simulate(seed).err(), None, "BELAY_SEED={seed}");
}

#[test]
fn without_rule_2_a_message_comes_from_a_past_that_was_undone() {
    is_missed(Safeguard::FramesForceSnapshots, "was never sent");
}

#[test]
fn without_rule_3_frames_in_flight_are_lost() {
    is_missed(Safeguard::UnacknowledgedFramesAreSaved, "the job hangs");
}

#[test]
fn without_rule_3_for_acknowledgements_frames_are_dropped_too_soon() {
    is_missed(Safeguard::AcknowledgementsForceSnapshots, "the job hangs");
}

#[test]
fn without_announcing_a_sender_that_lacks_credit_blocks_what_its_receiver_wants() {
    is_missed(Safeguard::SendersWithoutCreditAnnounce, "the job hangs");
}

#[test]
fn without_emptying_a_ring_that_is_given_back_its_frames_are_lost() {
    is_missed(Safeguard::RingsAreReturnedEmpty, "has left out a frame");
}

#[test]
fn without_restarting_direct_copies_a_half_is_lost() {
    is_missed(Safeguard::DirectCopiesRestart, "has wrong bytes");
}

#[test]
fn without_sending_the_gap_again_a_break_loses_frames() {
    is_missed(Safeguard::GapsAreSentAgain, "has left out a frame");
}

#[test]
fn without_releasing_a_lead_its_buffer_is_read_too_late() {
    is_missed(Safeguard::LeadsReleaseBuffers, "read after its send completed");
}

#[test]
fn without_waiting_at_exit_last_frames_are_lost() {
    is_missed(Safeguard::ExitWaitsForAcknowledgements, "the job hangs");
}

#[test]
fn without_waiting_for_the_cut_a_file_change_is_made_twice() {
    is_missed(Safeguard::FileChangesWaitForTheCut, "the file is wrong");
}
