//! One epoch in flight: who has answered, and what follows from that.

use std::time::Duration;

use belay_control::node::Event;
use belay_control::{Epoch, Problem, Rank};

use super::Checkpoint;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Image {
    Awaited,
    Staged,
    /// Saved, failed, or not needed.
    Settled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Files {
    Open,
    Cut,
    /// Saved, failed or abandoned.
    Settled,
}

#[derive(Clone)]
pub struct Refusal {
    pub problem: Problem,
    pub passing: bool,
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
    images: Vec<Image>,
    files: Files,
    refusal: Option<Refusal>,
    abandoned: bool,
    /// Whether the ranks stay parked, because the job is to stop.
    pub hold: bool,
}

impl Flight {
    pub fn new(epoch: Epoch, ranks: usize, progress: Duration, hold: bool) -> Self {
        Self {
            checkpoint: Checkpoint { epoch, progress, ..Checkpoint::default() },
            images: vec![Image::Awaited; ranks],
            files: Files::Open,
            refusal: None,
            abandoned: false,
            hold,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.checkpoint.epoch
    }

    /// A rank that finishes after it has staged is still restored from its image.
    pub fn rank_finished(&mut self, rank: Rank) {
        if self.images[rank as usize] == Image::Awaited {
            self.images[rank as usize] = Image::Settled;
            self.checkpoint.exited.push(rank);
        }
    }

    pub fn note(&mut self, event: Event) {
        let current = self.epoch();
        match event {
            Event::Staged { rank, epoch, pause } if epoch == current => {
                self.images[rank as usize] = Image::Staged;
                self.checkpoint.pause = self.checkpoint.pause.max(pause);
            }
            Event::Saved { rank, epoch, bytes, processor_time } if epoch == current => {
                self.images[rank as usize] = Image::Settled;
                self.checkpoint.bytes += bytes;
                self.checkpoint.processor_time = self.checkpoint.processor_time.max(processor_time);
            }
            Event::FilesSaved { epoch } if epoch == current => self.files = Files::Settled,
            Event::NotSaved { rank, epoch, mut problem, passing } if epoch == current => {
                match rank {
                    Some(rank) => {
                        self.images[rank as usize] = Image::Settled;
                        if !problem.cause.contains(&format!("rank {rank}")) {
                            problem.cause = format!("rank {rank}: {}", problem.cause);
                        }
                    }
                    None => self.files = Files::Settled,
                }
                self.refuse(Refusal { problem, passing });
            }
            _ => {}
        }
    }

    /// The first lasting cause is the one worth reporting.
    pub fn refuse(&mut self, refusal: Refusal) {
        if self.refusal.as_ref().is_none_or(|first| first.passing && !refusal.passing) {
            self.refusal = Some(refusal);
        }
    }

    /// What to do next. Once the ranks are being killed, only an epoch that was cut can commit.
    pub fn step(&mut self, ranks_live: bool) -> Option<Step> {
        if self.images.contains(&Image::Awaited) {
            return None;
        }
        let written = !self.images.contains(&Image::Staged);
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
