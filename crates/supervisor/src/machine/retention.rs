//! Which checkpoints are kept, and their way from the nodes' own disks to the job directory.

use belay_control::node::Order;
use belay_control::{Epoch, Problem};

use super::{Action, Checkpoint, Machine, Phase};

/// So many are kept, and besides them the newest in the job directory and the one on its way there.
const KEPT_CHECKPOINTS: usize = 2;

#[derive(Default)]
pub struct Draining {
    pub epoch: Option<Epoch>,
    /// The last epoch that could not be drained in this launch.
    failed: Option<Epoch>,
    is_reported: bool,
}

impl Machine {
    /// Only the newest is drained: when draining is slower than checkpointing, epochs are skipped.
    pub(super) fn drain_if_due(&mut self) {
        let &Checkpoint { epoch, is_local, .. } = self.newest();
        let is_free = self.draining.epoch.is_none() && self.draining.failed != Some(epoch);
        if is_local && is_free && matches!(self.phase, Phase::Running { .. }) {
            self.draining.epoch = Some(epoch);
            self.order(Order::Drain { epoch });
        }
    }

    pub(super) fn on_drained(&mut self, epoch: Epoch, problem: Option<Problem>) {
        if self.draining.epoch.take_if(|it| *it == epoch).is_none() {
            return;
        }
        let problem = problem.map(|problem| Problem {
            cause: format!(
                "checkpoint {epoch} cannot be copied to the job directory: {}",
                problem.cause
            ),
            ..problem
        });
        let was_reported = std::mem::replace(&mut self.draining.is_reported, problem.is_some());
        match &problem {
            Some(problem) => {
                self.draining.failed = Some(epoch);
                if !was_reported {
                    self.say(problem);
                }
            }
            None => {
                self.kept
                    .iter_mut()
                    .filter(|it| it.epoch == epoch)
                    .for_each(|it| it.is_local = false);
                self.act(Action::Drained(epoch));
            }
        }
        self.drop_old_checkpoints();
        self.on_durable(epoch, problem);
    }

    /// Whenever that ends, [`Action::KeepOnly`] follows.
    pub fn is_writing_images(&self) -> bool {
        self.draining.epoch.is_some() || self.checkpointing.epoch_in_flight().is_some()
    }

    /// A halt calls the drain off.
    pub(super) fn forget_drain(&mut self) {
        (self.draining.epoch, self.draining.failed) = (None, None);
    }

    fn is_needed(&self, epoch: Epoch) -> bool {
        let newest_drained = self.kept.iter().rfind(|it| !it.is_local).map(|it| it.epoch);
        [Some(self.newest().epoch), newest_drained, self.draining.epoch].contains(&Some(epoch))
    }

    pub(super) fn drop_old_checkpoints(&mut self) {
        let oldest_wanted = self.kept[self.kept.len().saturating_sub(KEPT_CHECKPOINTS)].epoch;
        let is_kept = |it: &&Checkpoint| it.epoch >= oldest_wanted || self.is_needed(it.epoch);
        self.kept = self.kept.iter().filter(is_kept).cloned().collect();
        self.keep_only_checkpoints();
    }

    /// The oldest checkpoint that the job can do without.
    pub(super) fn spare_checkpoint(&self) -> Option<&Checkpoint> {
        self.kept.iter().find(|it| !self.is_needed(it.epoch))
    }

    pub(super) fn give_up_checkpoint(&mut self, epoch: Epoch) {
        self.kept.retain(|it| it.epoch != epoch);
        self.keep_only_checkpoints();
    }

    pub(super) fn on_space_low(&mut self) {
        let Some(&Checkpoint { epoch, .. }) = self.spare_checkpoint() else { return };
        if matches!(self.phase, Phase::Running { .. }) {
            if epoch > 0 {
                self.say(format!(
                    "disk space is short: giving up checkpoint {epoch} and keeping checkpoint {}",
                    self.newest().epoch
                ));
            }
            self.give_up_checkpoint(epoch);
        }
    }

    /// Manifests go before the journal that they need does.
    pub(super) fn keep_only_checkpoints(&mut self) {
        let epochs: Vec<Epoch> = self.kept.iter().map(|checkpoint| checkpoint.epoch).collect();
        let in_flight = self.checkpointing.epoch_in_flight();
        self.act(Action::KeepOnly(epochs.iter().copied().chain(in_flight).collect()));
        if self.is_live() {
            self.order(Order::Keep { epochs });
        }
    }
}
