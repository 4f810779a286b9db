//! What every seated node says once, and how two such sayings become one.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use belay_control::node::{Parts, Topic};
use belay_control::{Epoch, Problem, Rank};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// Every rank computes, or has finished.
    Ready,
    /// Every rank's command has ended by itself.
    Exited {
        used_mpi: bool,
    },
    Prepared {
        image_bytes: u64,
    },
    /// Every rank has snapshotted, has failed to, or had `exited` first.
    Staged {
        epoch: Epoch,
        pause: Duration,
        exited: Vec<Rank>,
        refusal: Option<Refusal>,
    },
    /// Nothing is being written for the ranks any more.
    Saved {
        epoch: Epoch,
        bytes: u64,
        processor_time: Duration,
        refusal: Option<Refusal>,
    },
    FilesSaved {
        epoch: Epoch,
        refusal: Option<Refusal>,
    },
    Drained {
        epoch: Epoch,
        problem: Option<Problem>,
    },
    Gathered {
        topic: Topic,
        parts: Parts,
    },
}

/// Why an epoch cannot commit. A `passing` cause is worth another try soon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub problem: Problem,
    pub passing: bool,
}

impl Refusal {
    /// The first lasting cause is the one worth reporting.
    pub fn merge(first: &mut Option<Self>, second: Option<Self>) {
        let outranks = |new: &Self| first.as_ref().is_none_or(|old| old.passing && !new.passing);
        if second.as_ref().is_some_and(outranks) {
            *first = second;
        }
    }
}

impl Answer {
    fn subject(&self) -> Subject {
        let topic =
            if let Self::Gathered { topic, .. } = self { topic.clone() } else { Topic::new() };
        (discriminant(self), topic)
    }

    fn merge(&mut self, other: Self) {
        match (self, other) {
            (Self::Exited { used_mpi }, Self::Exited { used_mpi: too }) => *used_mpi |= too,
            (Self::Prepared { image_bytes }, Self::Prepared { image_bytes: more }) => {
                *image_bytes += more;
            }
            (
                Self::Staged { pause, exited, refusal, .. },
                Self::Staged { pause: other, exited: more, refusal: second, .. },
            ) => {
                *pause = other.max(*pause);
                exited.extend(more);
                Refusal::merge(refusal, second);
            }
            (
                Self::Saved { bytes, processor_time, refusal, .. },
                Self::Saved { bytes: more, processor_time: other, refusal: second, .. },
            ) => {
                *bytes += more;
                *processor_time = other.max(*processor_time);
                Refusal::merge(refusal, second);
            }
            (Self::FilesSaved { refusal, .. }, Self::FilesSaved { refusal: second, .. }) => {
                Refusal::merge(refusal, second);
            }
            (Self::Drained { problem, .. }, Self::Drained { problem: second, .. }) => {
                *problem = problem.take().or(second);
            }
            (Self::Gathered { parts, .. }, Self::Gathered { parts: more, .. }) => {
                parts.extend(more)
            }
            _ => {}
        }
    }
}

type Subject = (Discriminant<Answer>, Topic);

/// The answers that some of a controller's sources have given, and others have not.
#[derive(Default)]
pub struct Merger {
    sources: usize,
    open: HashMap<Subject, (usize, Answer)>,
}

impl Merger {
    pub fn new(sources: usize) -> Self {
        Self { sources, open: HashMap::new() }
    }

    /// Gives the whole once this was the last part.
    pub fn add(&mut self, answer: Answer) -> Option<Answer> {
        let subject = answer.subject();
        let (count, whole) = match self.open.remove(&subject) {
            Some((count, mut whole)) => {
                whole.merge(answer);
                (count + 1, whole)
            }
            None => (1, answer),
        };
        if count == self.sources {
            return Some(whole);
        }
        self.open.insert(subject, (count, whole));
        None
    }
}
