//! The agent's part in an epoch: snapshots into staging, then images and files to disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_control::node::{Event, MpiUse, Protocol};
use belay_control::rank::SNAPSHOT_SIGNAL;
use belay_control::{Epoch, Problem, Rank, layout};
use belay_image::Label;
use belay_image::process::Role;
use belay_imager::capture::{Assumptions, ParkedRank, Refusal, Surroundings};
use belay_imager::proc::{self, Proc};
use belay_imager::stamps::Checksums;
use belay_imager::{Staging, processor};
use rustix::time::{ClockId, clock_gettime};

use crate::calls::Caller;
use crate::node::Node;
use crate::staging::{StagingAreas, own_bytes};
use crate::storage::Saving;
use crate::tee::Tee;
use crate::{segments, system};

/// The signal does nothing if it finds the provider busy on another thread, so it is repeated.
const FIRST_REMINDER: Duration = Duration::from_millis(2);
/// After this long without an answer, the other ranks may change their files again.
const PATIENCE: Duration = Duration::from_secs(60);
/// The whole agent waits this long at most for a `tee`.
const TEE_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Checkpoints {
    pub areas: StagingAreas,
    checksums: Arc<Checksums>,
    current: Option<Current>,
}

struct Current {
    epoch: Epoch,
    began: Instant,
    next_signal: Instant,
    unanswered: BTreeSet<Rank>,
    /// Under [`Protocol::Stop`], the ranks that wait for the others to park, and since when.
    arrived: Vec<(Rank, Caller, Instant)>,
    /// Ranks that stay parked after their snapshots: until the cut, or for good.
    held: Option<Vec<ParkedRank>>,
    /// The job is about to stop or move.
    is_last: bool,
    assumptions: BTreeMap<Rank, Assumptions>,
}

impl Checkpoints {
    pub fn end_epoch(&mut self) {
        self.current = None;
    }

    fn current(&mut self, epoch: Epoch) -> Option<&mut Current> {
        self.current.as_mut().filter(|current| current.epoch == epoch)
    }
}

impl Node<'_> {
    pub fn begin_epoch(&mut self, epoch: Epoch, hold: bool) {
        self.storage.close_epochs_before(epoch);
        let (now, running) =
            (Instant::now(), self.slots.iter().filter(|(_, slot)| !slot.has_ended));
        self.checkpoints.current = Some(Current {
            epoch,
            began: now,
            next_signal: now,
            unanswered: running.map(|(&rank, _)| rank).collect(),
            arrived: Vec::new(),
            held: (hold || self.job.protocol == Protocol::Stop).then(Vec::new),
            is_last: hold,
            assumptions: BTreeMap::new(),
        });
    }

    /// Signals the ranks that have yet to park, and says when to look again.
    pub fn tend_checkpoints(&mut self) -> Option<Instant> {
        // The images that are about to be restored may be in the staging areas.
        if self.recovery.is_some() {
            return None;
        }
        let cores = self.places.values().map(|place| place.share.cores).sum();
        let next_look = self.checkpoints.areas.give_back_if_short(cores);
        let Some(current) = self.checkpoints.current.as_mut() else { return next_look };
        current.unanswered.retain(|rank| self.slots.get(rank).is_some_and(|slot| !slot.has_ended));
        if current.unanswered.is_empty() {
            let epoch = current.epoch;
            for (rank, caller, started) in std::mem::take(&mut current.arrived) {
                self.snapshot(rank, epoch, caller, started);
            }
            return next_look;
        }
        let (now, epoch, waited) = (Instant::now(), current.epoch, current.began.elapsed());
        if now < current.next_signal {
            return Some(current.next_signal);
        }
        let next_signal = now + FIRST_REMINDER.max(waited / 4);
        current.next_signal = next_signal;
        for rank in current.unanswered.clone() {
            match &self.slots[&rank].mpi {
                _ if waited > PATIENCE => {
                    self.not_parked(rank, epoch, "it does not answer; is it stopped?".into());
                }
                Some(mpi) if takes_snapshot_signal(mpi.process) => {
                    let _ = system::send_snapshot_signal(mpi.pidfd.as_fd(), epoch);
                }
                // A command that is about to end gets a moment to do so.
                _ if waited < 50 * FIRST_REMINDER => {}
                _ => {
                    let reason =
                        "its MPI process has finished, but the rest of its command has not";
                    self.not_parked(rank, epoch, reason.into());
                }
            }
        }
        // Ranks that have parked must not wait on for one that was just given up.
        let is_awaiting =
            self.checkpoints.current(epoch).is_some_and(|it| !it.unanswered.is_empty());
        Some(if is_awaiting { next_signal } else { now })
    }

    /// Whether this is the rank's first answer for the epoch in flight.
    fn is_awaited(&mut self, rank: Rank, epoch: Epoch) -> bool {
        self.checkpoints.current(epoch).is_some_and(|current| current.unanswered.remove(&rank))
    }

    pub fn not_parked(&mut self, rank: Rank, epoch: Epoch, reason: String) {
        if self.is_awaited(rank, epoch) {
            self.not_saved(rank, epoch, Refusal { problem: Problem::new(reason), passing: true });
        }
    }

    fn not_saved(&self, rank: Rank, epoch: Epoch, Refusal { mut problem, passing }: Refusal) {
        problem.cause = format!("rank {rank} cannot be saved: {}", problem.cause);
        self.tell(Event::NotSaved { rank: Some(rank), epoch, problem, passing });
    }

    pub fn parked(&mut self, rank: Rank, epoch: Epoch, caller: Caller) {
        let started = Instant::now();
        if !self.is_awaited(rank, epoch) {
            return;
        }
        match self.checkpoints.current(epoch).filter(|_| self.job.protocol == Protocol::Stop) {
            Some(current) => current.arrived.push((rank, caller, started)),
            None => self.snapshot(rank, epoch, caller, started),
        }
    }

    fn snapshot(&mut self, rank: Rank, epoch: Epoch, caller: Caller, started: Instant) {
        let segments = self.segments_of(rank);
        // Before the hold, which would keep it from writing its files.
        let tee = self.settle_tee(rank, caller.process);
        self.journal.hold(rank);
        self.drain_output(rank);
        let Some(slot) = self.slots.get_mut(&rank) else { return };
        slot.is_parked = true;
        let input_offset = slot.input.as_ref().map_or(0, |input| input.taken());
        let has_finalised = slot.mpi_use == MpiUse::Finalised;
        let (made_by_script, started_with) =
            (slot.made_by_script.clone(), slot.instruction_sets.clone());
        let (mut roles, services) = (slot.roles.clone(), self.services.clone());
        let tee_offsets = tee.and_then(|tee| {
            let offsets = tee.offsets(&roles).ok()?;
            roles.add(tee.inlet().ok()?, Role::Tee).ok().map(|()| offsets)
        });
        let (job, mailbox) = (self.job.clone(), self.mailbox.clone());
        let holds = self.checkpoints.current(epoch).is_some_and(|current| current.held.is_some());
        let checksums = self.checkpoints.checksums.clone();
        let (mut area, depot) = (self.checkpoints.areas.take(rank), self.storage.depot());
        let save = move |area: &mut Option<Staging>| -> Result<u64, Refusal> {
            let parked = ParkedRank::greet(caller.socket, caller.process)?;
            let staging = StagingAreas::at_least_small(area)?;
            let (journal, scratch) =
                (layout::journal(&job.directory), layout::scratch(&job.directory));
            let surroundings = Surroundings {
                role_of: &|file| {
                    let pmix = || services.is_pmix_connection(file).then_some(Role::Pmix);
                    roles.find(file).or_else(pmix)
                },
                journal: &fs::canonicalize(journal)?,
                scratch: &fs::canonicalize(scratch)?,
                segments: &segments,
            };
            let bytes = (depot.as_ref())
                .map_or(0, |_| own_bytes(caller.process) + segments::kept_bytes(&segments));
            let mut saving =
                Saving::begin(&job, depot, Label { job: job.token, epoch, rank }, bytes);
            let captured = parked.capture(&surroundings, staging, &mut saving.writer);
            let (mut process, assumptions) = captured.map_err(|refusal| saving.explain(refusal))?;
            let pause = started.elapsed() + parked.parking_time();
            let held = holds.then_some(parked);
            mailbox.post(move |node| node.staged(rank, epoch, pause, assumptions, held));
            (process.input_offset, process.has_finalised) = (input_offset, has_finalised);
            (process.made_by_script, process.tee_offsets) = (made_by_script, tee_offsets);
            process.processor = processor::this_one().clone();
            if let Some(sets) = started_with {
                process.processor.instruction_sets = sets;
            }
            checksums.add_to(&mut process);
            let bytes = saving.finish(staging.contents(), &process);
            bytes.map_err(|error| saving.explain(error.into()))
        };
        self.work(
            move || (save(&mut area), area, thread_time()),
            move |node, (outcome, area, processor_time)| {
                node.checkpoints.areas.put_back(rank, area);
                match outcome {
                    Ok(bytes) => {
                        node.storage.note_image(epoch, rank);
                        node.tell(Event::Saved { rank, epoch, bytes, processor_time });
                    }
                    Err(mut refusal) => {
                        refusal.passing |= node.has_gone(rank);
                        node.not_saved(rank, epoch, refusal);
                        node.unpark(rank);
                    }
                }
            },
        );
    }

    /// The `tee` that a parked rank writes to, once it has passed everything on.
    fn settle_tee(&mut self, rank: Rank, process: Proc) -> Option<Tee> {
        let command = self.slots.get(&rank)?.command;
        Tee::find(command, process)?;
        Tee::await_idle(command, process, TEE_PATIENCE, || self.drain_output(rank))
    }

    /// Lets the rank's output and its exit through again.
    fn unpark(&mut self, rank: Rank) {
        let Some(slot) = self.slots.get_mut(&rank) else { return };
        slot.is_parked = false;
        if let Some(code) = slot.unreported_exit.take() {
            self.exited(rank, code);
        }
    }

    /// A process that is being torn down has lost its memory before it is reported dead.
    fn has_gone(&self, rank: Rank) -> bool {
        let mpi = self.slots.get(&rank).and_then(|slot| slot.mpi.as_ref());
        mpi.is_none_or(|mpi| !takes_snapshot_signal(mpi.process))
    }

    fn staged(
        &mut self,
        rank: Rank,
        epoch: Epoch,
        pause: Duration,
        assumptions: Assumptions,
        held: Option<ParkedRank>,
    ) {
        if let Some(current) = self.checkpoints.current(epoch) {
            current.assumptions.insert(rank, assumptions);
            current.held.iter_mut().zip(held).for_each(|(all, one)| all.push(one));
        }
        self.tell(Event::Staged { rank, epoch, pause });
        self.unpark(rank);
    }

    pub fn cut(&mut self, epoch: Epoch) {
        let Some(current) = self.checkpoints.current(epoch) else { return };
        let assumptions = std::mem::take(&mut current.assumptions);
        if !current.is_last {
            current.held = None;
        }
        self.cut_files(epoch, assumptions);
    }

    pub fn abandon(&mut self, epoch: Epoch) {
        self.storage.close_epochs_before(epoch + 1);
        self.journal.release();
        self.checkpoints.end_epoch();
    }
}

/// False once the process has ended or become another program, which the signal would kill.
fn takes_snapshot_signal(process: Proc) -> bool {
    let status = process.text("status").unwrap_or_default();
    let caught = proc::field(&status, "SigCgt").and_then(|set| u64::from_str_radix(set, 16).ok());
    !process.is_dying() && caught.is_some_and(|set| set & (1 << (SNAPSHOT_SIGNAL - 1)) != 0)
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
