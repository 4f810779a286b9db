//! Ends an incarnation.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use belay_control::children;
use belay_control::node::Event;
use belay_control::rank::STACK_WANTED;

use crate::node::Node;
use crate::system;

/// How long the ranks get to report their stacks.
const STACK_PATIENCE: Duration = Duration::from_secs(2);

pub enum Halting {
    CollectingStacks { until: Instant },
    AwaitingWorkers,
}

impl Node<'_> {
    pub fn halt(&mut self, with_stacks: bool) {
        if !with_stacks {
            self.kill_all();
            self.halting = Some(Halting::AwaitingWorkers);
            return;
        }
        for mpi in self.slots.values().filter_map(|slot| slot.mpi.as_ref()) {
            let _ = system::send_snapshot_signal(mpi.pidfd.as_fd(), STACK_WANTED);
        }
        self.halting = Some(Halting::CollectingStacks { until: Instant::now() + STACK_PATIENCE });
    }

    /// Moves a halt on, and says when to look again.
    pub fn tend_halt(&mut self) -> Option<Instant> {
        if let Halting::CollectingStacks { until } = *self.halting.as_ref()? {
            let is_due = self.slots.values().any(|slot| slot.mpi.is_some() && slot.stack.is_none());
            if is_due && Instant::now() < until {
                return Some(until);
            }
            for (&rank, slot) in &self.slots {
                slot.stack
                    .clone()
                    .into_iter()
                    .for_each(|frames| self.tell(Event::Stack { rank, frames }));
            }
            self.halt(false);
        }
        if self.workers == 0 {
            self.halting = None;
            self.checkpoints.end_epoch();
            self.tell(Event::Halted);
        }
        None
    }

    pub fn kill_all(&mut self) {
        // Output is taken first: a filter that outlives its feeder prints a false result.
        for rank in self.slots.keys().copied().collect::<Vec<_>>() {
            // What a parked rank has written since must not come before the news of its snapshot.
            if !self.slots[&rank].is_parked {
                self.drain_output(rank);
            }
        }
        self.storage.call_off();
        self.kill_groups();
        children::kill_all(|_| true);
        self.slots.clear();
        self.segments = Default::default();
        self.incarnation = None;
        self.recovery = None;
        self.gathers = Default::default();
    }
}
