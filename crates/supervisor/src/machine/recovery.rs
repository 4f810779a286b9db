//! What follows a death, a lost node or a checkpoint that cannot be restored.

use std::time::Duration;

use belay_control::{Problem, Rank};

use super::checkpointing::describe;
use super::strikes::{Verdict, signal_name};
use super::terminating::Terminating;
use super::{Action, AfterHalt, Ending, Machine, Recovery};

pub struct Failure {
    cause: String,
    at: Duration,
    progress: Duration,
    announced: bool,
}

impl Machine {
    pub(super) fn on_died(&mut self, rank: Rank, signal: Option<i32>) {
        let cause = match signal {
            Some(signal) => format!("rank {rank} was killed by {}", signal_name(signal)),
            None => format!("rank {rank} was killed"),
        };
        self.on_failure(cause, signal, Duration::ZERO);
    }

    pub(super) fn on_failure(&mut self, mut cause: String, signal: Option<i32>, ago: Duration) {
        if !self.is_live() {
            return self.stop_lingering();
        }
        if let Some(Terminating { signal, .. }) = self.terminating {
            self.say(format!("{cause} before it could be checkpointed"));
            return self.end(Ending::Signalled(signal));
        }
        let progress = self.progress().saturating_sub(ago).max(self.launched_at);
        match self.strikes.judge(signal, progress, self.launched_at, self.kept.len() > 1) {
            Verdict::RollBack => {}
            Verdict::FallBack => {
                cause = format!("{cause} again, so checkpoint {} is given up", self.newest().epoch);
                self.give_up_epoch();
                self.withdraw_newest();
            }
            Verdict::GiveUp { why, stacks } => {
                let problem = Problem { cause: format!("{cause}; {}", why.cause), ..why };
                let code = signal.map_or(1, |signal| 128 + signal);
                return self.halt(AfterHalt::End(Ending::Failed { code, problem }), stacks);
            }
        }
        self.counters.restarts += 1;
        self.checkpointing.schedule.note_failure();
        // A failure during a recovery prolongs that recovery.
        let (at, progress) = self
            .failure
            .take()
            .map_or((self.now.saturating_sub(ago), progress), |first| (first.at, first.progress));
        self.failure = Some(Failure { cause, at, progress, announced: false });
        self.halt(AfterHalt::Relaunch, false);
    }

    pub(super) fn on_unusable(&mut self, problem: Problem, damaged: bool) {
        if !self.is_live() {
            return;
        }
        let epoch = self.newest().epoch;
        let state = match self.newest().is_local {
            true => "had not reached the job directory, and the nodes no longer have it",
            false => "is damaged",
        };
        if damaged && self.kept.len() > 1 {
            self.withdraw_newest();
            let older = describe(self.newest().epoch);
            self.say(format!(
                "checkpoint {epoch} {state}: {}; falling back to {older}",
                problem.cause
            ));
            return self.halt(AfterHalt::Relaunch, false);
        }
        let problem = match (epoch, damaged) {
            (0, _) => problem,
            (_, true) => Problem::new(format!(
                "checkpoint {epoch} {state}, and there is no older one: {}",
                problem.cause
            ))
            .hint(
                "nothing was deleted; put the files back, or start over with `belay run --fresh`",
            ),
            (_, false) => Problem {
                cause: format!("checkpoint {epoch} cannot be restored: {}", problem.cause),
                ..problem
            },
        };
        self.end(Ending::Failed { code: 1, problem });
    }

    /// Once the files go back past an epoch, its images no longer match them.
    fn withdraw_newest(&mut self) {
        let epoch = self.newest().epoch;
        self.kept.pop();
        self.act(Action::Withdraw(epoch));
    }

    pub(super) fn relaunch(&mut self) {
        self.leave_hosts();
        self.launch();
        let target = match self.newest().epoch {
            0 => "starting again from the beginning".to_owned(),
            epoch => format!("rolling back to checkpoint {epoch}"),
        };
        if let Some(failure) = self.failure.as_mut().filter(|failure| !failure.announced) {
            failure.announced = true;
            let line = format!("{}; {target}", failure.cause);
            self.say(line);
        }
    }

    pub(super) fn note_recovery(&mut self) {
        if let Some(Failure { cause, at, progress, .. }) = self.failure.take() {
            self.act(Action::Recovered(Recovery {
                cause,
                epoch: self.newest().epoch,
                downtime: self.now - at,
                lost: progress.saturating_sub(self.launched_at),
            }));
        }
    }
}
