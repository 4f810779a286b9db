//! A random program that cannot deadlock.

use std::collections::BTreeMap;

use super::Dice;
use crate::{Address, Geometry, Peer};

/// No receive asks for this tag.
const STRAY_TAG: u64 = 1 << 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Plain,
    Injected,
    Confirmed,
    /// Nobody receives it, and its receiver may have exited.
    Stray,
}

pub struct Message {
    pub from: Peer,
    pub to: Peer,
    pub tag: u64,
    /// The bits of the tag that the receive does not look at.
    pub ignore: u64,
    pub length: usize,
    /// The length of the receive buffer.
    pub room: usize,
    pub manner: Manner,
    pub source: Address,
    pub target: Address,
}

/// Messages and lines of the file are named by their numbers.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Send(usize),
    Receive(usize),
    AwaitSend(usize),
    AwaitReceive(usize),
    AppendLine(usize),
    AwaitLine(usize),
}

pub struct Plan {
    pub geometry: Geometry,
    pub messages: Vec<Message>,
    pub steps: Vec<Vec<Step>>,
    pub memory_bytes: Vec<usize>,
}

impl Plan {
    /// Every step gets a time, and waits only for steps with earlier times.
    pub fn new(dice: &mut Dice) -> Self {
        let ranks = if dice.one_in(20) { 5 + dice.below(20) } else { 2 + dice.below(3) };
        let geometry = Geometry {
            peers: ranks,
            rings: dice.pick(&[0, 1, 2, 8]),
            mailbox_slots: dice.pick(&[2, 8, 64]),
            mailbox_area_bytes: dice.pick(&[256, 2048]),
            frames_per_review: dice.pick(&[1, 8]),
            base_credit_bytes: dice.pick(&[0, 128, 10_000]),
            lendable_bytes: dice.pick(&[0, 500, 5000]),
            most_credit_bytes: dice.pick(&[256, 2000]),
            copy_allowance_bytes: dice.pick(&[0, 300, 10_000]),
            most_buffered_bytes: dice.pick(&[80, 400]),
            warm_peers: dice.pick(&[0, 1, 32]),
            slots: dice.pick(&[4, 8, 32]),
            area_bytes: dice.pick(&[256, 1024]),
            least_fragment_bytes: 64,
            most_fragment_bytes: 128,
            push_limit_bytes: dice.pick(&[100, 400]),
            most_bulk_bytes: dice.pick(&[100, 2000]),
            lead_bytes: dice.pick(&[50, 256]),
            leads_until_trusted: dice.pick(&[0, 2]),
        };
        let buffered_bytes = geometry.push_limit_bytes.min(geometry.most_buffered_bytes);
        let mut messages = Vec::new();
        let mut timed = Vec::new();
        // No buffer lies at address zero.
        let mut memory_bytes = vec![1; ranks];
        let mut last_posted = BTreeMap::new();
        let spread = dice.pick(&[2, 30, 300]);
        let receivers = dice.pick(&[1, ranks, ranks]);
        // Ranks drop out at different times, so that some exit early.
        let count = 10 + dice.below(20 * ranks);
        for number in 0..count {
            let active = 2.max(ranks - number * ranks / count / 2);
            let (from, to) = (dice.below(active), dice.below(active.min(receivers)));
            let sent = 300 + 10 * number;
            if dice.one_in(8) {
                timed.push((sent, from, Step::AppendLine(number)));
                timed.push((sent + 1 + dice.below(spread), to, Step::AwaitLine(number)));
            }
            let longest = dice.pick(&[33, 65, 400, 1000]);
            let length = dice.below(longest);
            let manner = match dice.below(10) {
                0 => Manner::Confirmed,
                1 if length <= buffered_bytes => Manner::Stray,
                2..6 if length <= geometry.least_fragment_bytes => Manner::Injected,
                _ => Manner::Plain,
            };
            let (to, tag) = match manner {
                Manner::Stray => (dice.below(ranks), STRAY_TAG),
                _ => (to, dice.below(2) as u64),
            };
            let ignore = ((from + to) % 2) as u64;
            timed.push((sent, from, Step::Send(number)));
            if manner != Manner::Stray {
                // Receives that could take the same message are posted in the order of sending.
                let earliest = last_posted.entry((from, to, tag & !ignore)).or_insert(0);
                *earliest = (sent + dice.below(2 * spread) - spread).max(*earliest);
                let ready = sent.max(*earliest) + 1;
                timed.push((*earliest, to, Step::Receive(number)));
                // A short message is sent whether or not its receive is posted.
                let is_buffered = manner != Manner::Confirmed && length <= buffered_bytes;
                let sendable = if is_buffered { sent + 1 } else { ready };
                timed.push((sendable + dice.below(spread), from, Step::AwaitSend(number)));
                timed.push((ready + dice.below(spread), to, Step::AwaitReceive(number)));
            }
            let room = match dice.below(30) {
                0 => 0,
                1..3 => dice.below(length + 1),
                _ => length + dice.below(9),
            };
            let mut allot = |rank: Peer, bytes| {
                memory_bytes[rank] += bytes;
                memory_bytes[rank] - bytes
            };
            let (source, target) = (allot(from, length), allot(to, room));
            messages.push(Message { from, to, tag, ignore, length, room, manner, source, target });
        }
        timed.sort_by_key(|(time, ..)| *time);
        let mut steps = vec![Vec::new(); ranks];
        for (_, rank, step) in timed {
            steps[rank].push(step);
        }
        Self { geometry, messages, steps, memory_bytes }
    }
}
