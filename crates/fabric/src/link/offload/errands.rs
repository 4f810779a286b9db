//! The offload link's part of a poll, and of the courier's round.

use std::time::Duration;

use crate::link::now;
use crate::node::Node;

/// How often a rank that polls looks at its line, in case the courier does not get the lock.
const LINE_INTERVAL: Duration = Duration::from_micros(500);
/// The courier goes on for this many polls after the last that moved anything, since the engine
/// lets a message wait a few polls for its receive.
const FRUITLESS_POLLS: u32 = 8;
/// After this many in all it lets go of the lock, and the agent raises the alarm again.
const MOST_POLLS: u32 = 64;

impl Node {
    /// Says whether anything moved.
    pub fn serve_offload(&mut self) -> bool {
        self.link.sockets.offload.want_alarm(false);
        self.link.sockets.offload.has_sleeper = false;
        let mut moved = self.read_offload();
        self.pace.count_poll();
        let now = now();
        self.acknowledge_if_due(now);
        if self.pace.is_look_due(now, LINE_INTERVAL) {
            moved |= self.apply_changes(true);
        }
        moved | (self.engine.has_untransmitted() && self.write_sockets())
    }

    fn read_offload(&mut self) -> bool {
        let mut moved = self.link.sockets.offload.take_arrivals();
        self.apply_changes(false);
        // Reading a peer's last byte takes it off the list.
        for index in (0..self.link.sockets.offload.readable().len()).rev() {
            let peer = self.link.sockets.offload.readable()[index];
            while self.link.sockets.offload.readable().get(index) == Some(&peer)
                && self.engine.absorb(&mut self.link, peer) > 0
            {
                moved = true;
            }
        }
        moved | self.apply_changes(false)
    }

    /// Moves what can be moved while the program computes, and has the agent call again for more.
    pub fn run_offload_errands(&mut self) {
        // A sleeper is only woken: the two threads would otherwise take turns at the lock.
        if std::mem::take(&mut self.link.sockets.offload.has_sleeper) {
            return;
        }
        let mut fruitless_polls = 0;
        for _ in 0..MOST_POLLS {
            fruitless_polls = if self.progress_unasked() { 0 } else { fruitless_polls + 1 };
            if fruitless_polls == FRUITLESS_POLLS || self.engine.snapshot_due().is_some() {
                break;
            }
        }
        self.prepare_sockets_for_sleep();
        self.link.sockets.offload.has_sleeper = false;
    }
}
