//! Stops that have a deadline: a signal, preemption, or the end of an allocation.

use std::time::Duration;

use super::{AfterHalt, Ending, Machine, Phase};

/// How long the checkpoint that answers a signal may take, unless earlier ones took long.
pub const TERMINATE_LIMIT: Duration = Duration::from_secs(60);
/// What is left of an allocation once a stop is given up, for ending the job and requeueing it.
const LEAVING_TIME: Duration = Duration::from_secs(4);
/// The least time that a stop is given, and what is added to any estimate.
const LEAST_STOPPING_TIME: Duration = Duration::from_secs(6);
/// The most that is set aside while no checkpoint has been timed.
const LONGEST_GUESS: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy)]
pub struct Terminating {
    pub signal: i32,
    pub give_up_at: Duration,
}

impl Machine {
    /// The stop may find another epoch in flight, and storage that is slower than last time.
    fn stopping_time(&self) -> Option<Duration> {
        Some(3 * self.checkpointing.duration? + LEAST_STOPPING_TIME)
    }

    /// When to begin the stop that must be over before the allocation ends.
    pub(super) fn stop_at(&self) -> Option<Duration> {
        let ends_at = self.ends_at.filter(|_| self.terminating.is_none())?;
        let guess = (ends_at / 4).clamp(LEAST_STOPPING_TIME, LONGEST_GUESS);
        Some(ends_at.saturating_sub(self.stopping_time().unwrap_or(guess) + LEAVING_TIME))
    }

    /// By when a first checkpoint should show what one costs.
    pub(super) fn measure_at(&self) -> Option<Duration> {
        self.stop_at().filter(|_| self.checkpointing.duration.is_none()).map(|at| at / 2)
    }

    pub(super) fn tend_termination(&mut self) {
        if self.is_live() && self.stop_at().is_some_and(|at| at <= self.now) {
            self.terminate(libc::SIGTERM, "the time limit is near");
        }
        if let Some(Terminating { signal, give_up_at }) = self.terminating
            && give_up_at <= self.now
            && matches!(self.phase, Phase::Running { .. })
        {
            self.say("no checkpoint could be taken in time");
            self.end(Ending::Signalled(signal));
        }
    }

    pub(super) fn terminate(&mut self, signal: i32, why: &str) {
        if self.terminating.is_some() {
            return;
        }
        let usual = self.now + self.stopping_time().unwrap_or_default().max(TERMINATE_LIMIT);
        let give_up_at = match self.ends_at.map(|at| at.saturating_sub(LEAVING_TIME)) {
            Some(last) if self.stop_at().is_some_and(|at| at <= self.now) => last,
            last => last.map_or(usual, |last| last.min(usual)),
        };
        let give_up_at = give_up_at.max(self.now + LEAST_STOPPING_TIME);
        self.terminating = Some(Terminating { signal, give_up_at });
        match self.phase {
            Phase::Running { .. } => self.say(format!("{why}: checkpointing, then stopping")),
            // Nothing has been computed since the last checkpoint.
            Phase::Launching { .. } | Phase::Halting { then: AfterHalt::Relaunch, .. } => {
                self.end(Ending::Signalled(signal));
            }
            _ => {}
        }
    }
}
