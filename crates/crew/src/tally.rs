//! Turns one agent's events about its ranks into the node's reports.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use belay_control::node::{Event, Launch, MpiUse};
use belay_control::{Epoch, NodeId, Rank};

use crate::answer::{Answer, Refusal};
use crate::messages::Report;

/// One launch on one node.
#[derive(Default)]
pub struct Tally {
    node: NodeId,
    starting: BTreeSet<Rank>,
    running: BTreeSet<Rank>,
    /// The epoch of each rank's latest snapshot.
    snapshots: BTreeMap<Rank, Epoch>,
    finished: Vec<Rank>,
    used_mpi: bool,
    flight: Flight,
    reports: Vec<Report>,
}

#[derive(Default)]
struct Flight {
    epoch: Epoch,
    unstaged: BTreeSet<Rank>,
    unsaved: BTreeSet<Rank>,
    exited: Vec<Rank>,
    pause: Duration,
    bytes: u64,
    processor_time: Duration,
    refusal: Option<Refusal>,
}

impl Tally {
    pub fn new(node: NodeId, ranks: &[Rank], launch: &Launch) -> Self {
        let exited: BTreeSet<_> = launch.exited.iter().collect();
        let (finished, starting): (Vec<_>, Vec<_>) =
            ranks.iter().partition(|rank| exited.contains(rank));
        let mut tally = Self {
            node,
            running: starting.iter().copied().collect(),
            starting: starting.into_iter().collect(),
            used_mpi: !finished.is_empty(),
            finished,
            ..Self::default()
        };
        if tally.running.is_empty() {
            tally.answer(Answer::Ready);
            tally.answer(Answer::Exited { used_mpi: true });
        }
        tally
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    pub fn begin_epoch(&mut self, epoch: Epoch) {
        let unstaged = self.running.clone();
        let (unsaved, exited) = (unstaged.clone(), self.finished.clone());
        self.flight = Flight { epoch, unstaged, unsaved, exited, ..Flight::default() };
        if self.running.is_empty() {
            self.all_staged();
            self.all_saved();
        }
    }

    pub fn note(&mut self, event: Event) {
        match event {
            Event::Process { rank, pid } => {
                self.reports.push(Report::Processes(vec![(rank, Some(pid))]));
            }
            Event::Ready { rank } => self.ready(rank),
            Event::Output { rank, stream, bytes } => {
                let after = self.snapshots.get(&rank).copied().unwrap_or(0);
                self.reports.push(Report::Output { rank, stream, bytes, after });
            }
            Event::Prepared { image_bytes } => self.answer(Answer::Prepared { image_bytes }),
            Event::Staged { rank, epoch, pause } if epoch == self.flight.epoch => {
                self.snapshots.insert(rank, epoch);
                self.flight.pause = self.flight.pause.max(pause);
                self.staged(rank);
            }
            Event::Saved { rank, epoch, bytes, processor_time } if epoch == self.flight.epoch => {
                self.flight.bytes += bytes;
                self.flight.processor_time = self.flight.processor_time.max(processor_time);
                self.saved(rank);
            }
            Event::NotSaved { rank: Some(rank), epoch, mut problem, passing }
                if epoch == self.flight.epoch =>
            {
                if !problem.cause.contains(&format!("rank {rank}")) {
                    problem.cause = format!("rank {rank}: {}", problem.cause);
                }
                Refusal::merge(&mut self.flight.refusal, Some(Refusal { problem, passing }));
                self.staged(rank);
                self.saved(rank);
            }
            Event::NotSaved { rank: None, epoch, problem, passing } => {
                let refusal = Some(Refusal { problem, passing });
                self.answer(Answer::FilesSaved { epoch, refusal });
            }
            Event::FilesSaved { epoch } => self.answer(Answer::FilesSaved { epoch, refusal: None }),
            Event::Drained { epoch, problem } => self.answer(Answer::Drained { epoch, problem }),
            Event::Gather { topic, part } => {
                let parts = part.into_iter().map(|part| (self.node, part)).collect();
                self.answer(Answer::Gathered { topic, parts });
            }
            Event::Exited { rank, code, mpi } => self.exited(rank, code, mpi),
            Event::Died { rank, .. } => {
                self.reports.extend([Report::Processes(vec![(rank, None)]), Report::Event(event)]);
            }
            Event::Staged { .. } | Event::Saved { .. } | Event::NotSaved { .. } => {}
            event => self.reports.push(Report::Event(event)),
        }
    }

    fn answer(&mut self, answer: Answer) {
        self.reports.push(Report::Answer(answer));
    }

    fn ready(&mut self, rank: Rank) {
        if self.starting.remove(&rank) && self.starting.is_empty() {
            self.answer(Answer::Ready);
        }
    }

    fn exited(&mut self, rank: Rank, code: i32, mpi: MpiUse) {
        let has_finished = code == 0 && mpi == MpiUse::Finalised;
        self.used_mpi |= mpi != MpiUse::Never;
        self.reports.push(Report::Processes(vec![(rank, None)]));
        if has_finished {
            self.finished.push(rank);
            self.ready(rank);
        } else {
            self.reports.push(Report::Event(Event::Exited { rank, code, mpi }));
        }
        // Ahead of the epoch's answers, so that a job which is over is not taken for one to cut.
        if self.running.remove(&rank) && self.running.is_empty() {
            self.answer(Answer::Exited { used_mpi: self.used_mpi });
        }
        // A rank that finishes after it has staged is still restored from its image.
        if has_finished && self.flight.unstaged.contains(&rank) {
            self.flight.exited.push(rank);
            self.staged(rank);
            self.saved(rank);
        }
    }

    fn staged(&mut self, rank: Rank) {
        if self.flight.unstaged.remove(&rank) && self.flight.unstaged.is_empty() {
            self.all_staged();
        }
    }

    fn saved(&mut self, rank: Rank) {
        if self.flight.unsaved.remove(&rank) && self.flight.unsaved.is_empty() {
            self.all_saved();
        }
    }

    fn all_staged(&mut self) {
        let Flight { epoch, pause, .. } = self.flight;
        let (exited, refusal) = (self.flight.exited.clone(), self.flight.refusal.clone());
        self.answer(Answer::Staged { epoch, pause, exited, refusal });
    }

    fn all_saved(&mut self) {
        let Flight { epoch, bytes, processor_time, .. } = self.flight;
        let refusal = self.flight.refusal.take();
        self.answer(Answer::Saved { epoch, bytes, processor_time, refusal });
    }
}
