//! One epoch in flight: what has been answered, and what follows from that.

use std::time::Duration;

use belay_control::Epoch;
use belay_crew::{Answer, Refusal};

use super::Checkpoint;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Images {
    Awaited,
    Staged,
    /// Saved or failed.
    Settled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Files {
    Open,
    Cut,
    /// Saved, failed or abandoned.
    Settled,
}

pub enum Step {
    Cut,
    Abandon,
    Commit(Checkpoint),
    /// The epoch has failed, and nothing is being written for it any more.
    Fail(Refusal),
}

pub struct Flight {
    checkpoint: Checkpoint,
    images: Images,
    files: Files,
    refusal: Option<Refusal>,
    abandoned: bool,
    /// Whether the ranks stay parked, because the job is to stop or move.
    pub hold: bool,
}

impl Flight {
    pub fn new(epoch: Epoch, progress: Duration, hold: bool, is_local: bool) -> Self {
        Self {
            checkpoint: Checkpoint { epoch, progress, is_local, ..Checkpoint::default() },
            images: Images::Awaited,
            files: Files::Open,
            refusal: None,
            abandoned: false,
            hold,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.checkpoint.epoch
    }

    pub fn note(&mut self, answer: Answer) {
        let current = self.epoch();
        let refusal = match answer {
            Answer::Staged { epoch, pause, mut exited, refusal } if epoch == current => {
                exited.sort_unstable();
                self.images = Images::Staged;
                (self.checkpoint.pause, self.checkpoint.exited) = (pause, exited);
                refusal
            }
            Answer::Saved { epoch, bytes, processor_time, refusal } if epoch == current => {
                self.images = Images::Settled;
                (self.checkpoint.bytes, self.checkpoint.processor_time) = (bytes, processor_time);
                refusal
            }
            Answer::FilesSaved { epoch, refusal } if epoch == current => {
                self.files = Files::Settled;
                refusal
            }
            _ => None,
        };
        Refusal::merge(&mut self.refusal, refusal);
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        Refusal::merge(&mut self.refusal, Some(refusal));
    }

    /// What to do next. Once the ranks are being killed, only an epoch that was cut can commit.
    pub fn step(&mut self, ranks_live: bool) -> Option<Step> {
        if self.images == Images::Awaited {
            return None;
        }
        let written = self.images == Images::Settled;
        match (&self.refusal, self.files) {
            (None, Files::Settled) if written => Some(Step::Commit(self.checkpoint.clone())),
            _ if !ranks_live => None,
            (None, Files::Open) => {
                self.files = Files::Cut;
                Some(Step::Cut)
            }
            (None, _) | (Some(_), Files::Cut) => None,
            (Some(_), _) if !self.abandoned => {
                self.abandoned = true;
                Some(Step::Abandon)
            }
            (Some(refusal), _) => written.then(|| Step::Fail(refusal.clone())),
        }
    }
}
