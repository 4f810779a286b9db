//! Chooses, by timing both, between a direct copy and fragments for a long message.
//!
//! The kernel pins each page that it copies directly. With pages of 4 KiB that can take four times
//! as long as the copy; with huge pages it takes next to nothing. Either way both ranks share the
//! work, so a direct copy is better if it takes less than the two copies of a fragment.

use std::time::Duration;

/// Lengths are judged in groups, since they meet different caches and pages.
const GROUP_LIMITS_BYTES: [usize; 2] = [2 << 20, 16 << 20];
/// In copies out of a ring, which are all that is timed. The copy into it often takes longer.
const COST_OF_FRAGMENTS: f64 = 2.5;
/// One message in so many goes the slower way, in case that has changed.
const MESSAGES_PER_TRIAL: u32 = 32;
const PIECES_PER_TIMING: u32 = 8;
/// The time of a shorter copy is mostly overhead.
const LEAST_TIMED_BYTES: usize = 16 << 10;
/// A page fault or a lost time slice makes a copy seem slow, and nothing makes it seem fast.
const MOST_RISE: f64 = 1.25;
/// A sender that is polling answers within this. A longer message is given a few percent of its
/// time on top, so that one interrupt does not send the rest of it the slower way.
const LEAST_PATIENCE_NS: u64 = 30_000;
const BYTES_PER_NS_OF_PATIENCE: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Direct,
    Fragments,
}

#[derive(Clone, Copy, Default)]
struct Group {
    /// For each [`Way`], of one copy.
    ns_per_byte: [Option<f64>; 2],
    messages: u32,
}

#[derive(Default)]
pub struct Chooser {
    groups: [Group; GROUP_LIMITS_BYTES.len() + 1],
    /// That of the latest message, to which timings are put down.
    group: usize,
    pieces: u32,
}

impl Chooser {
    pub fn choose(&mut self, length: usize) -> Way {
        self.group = GROUP_LIMITS_BYTES.partition_point(|limit| *limit <= length);
        let group = &mut self.groups[self.group];
        group.messages = group.messages.wrapping_add(1);
        let is_trial = group.messages.is_multiple_of(MESSAGES_PER_TRIAL);
        match group.ns_per_byte {
            [Some(direct), Some(fragment)]
                if (direct < COST_OF_FRAGMENTS * fragment) != is_trial =>
            {
                Way::Direct
            }
            [None, _] => Way::Direct,
            _ => Way::Fragments,
        }
    }

    pub fn wants_piece_timed(&mut self) -> bool {
        self.pieces = self.pieces.wrapping_add(1);
        self.pieces.is_multiple_of(PIECES_PER_TIMING)
    }

    pub fn record(&mut self, way: Way, bytes: usize, time: Duration) {
        if bytes >= LEAST_TIMED_BYTES {
            let new = time.as_nanos() as f64 / bytes as f64;
            let known = &mut self.groups[self.group].ns_per_byte[way as usize];
            *known = Some(known.map_or(new, |old| new.min(old * MOST_RISE)));
        }
    }
}

/// How long to wait for the next fragment, with `bytes` to come.
pub fn patience_ns(bytes: usize) -> u64 {
    LEAST_PATIENCE_NS + bytes as u64 / BYTES_PER_NS_OF_PATIENCE
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// How many of 256 messages go directly, if a copy of each way takes so many µs.
    fn directly(chooser: &mut Chooser, length: usize, times_us: [u64; 2]) -> usize {
        let mut send = || {
            let way = chooser.choose(length);
            chooser.record(way, length, Duration::from_micros(times_us[way as usize]));
            way
        };
        (0..256).filter(|_| send() == Way::Direct).count()
    }

    #[test]
    fn the_faster_way_is_taken_for_each_length_and_a_change_is_noticed() {
        let chooser = &mut Chooser::default();
        assert_eq!(directly(chooser, MIB, [100, 25]), 9);
        assert_eq!(directly(chooser, 4 * MIB, [130, 100]), 247);
        assert_eq!(directly(chooser, MIB, [30, 25]), 218);
    }
}
