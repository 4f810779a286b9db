//! Starts the ranks' commands, and tells their deaths from their exits.

use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::Duration;
use std::{io, thread};

use belay_control::Rank;
use belay_control::node::{Event, MpiUse};
use belay_image::process::Role;
use belay_imager::proc::Proc;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::environment;
use crate::input::Input;
use crate::node::Node;
use crate::slot::{Outlet, Roles, Slot};
use crate::system::{self, Birthright};

/// A shell reports a child's death by a signal as this plus the signal.
const SHELL_SIGNAL_BASE: i32 = 128;
/// How long a wrapper that has waited for the MPI process gets to report that it was killed.
const REPORT_PATIENCE: Duration = Duration::from_millis(500);

impl Node<'_> {
    pub fn spawn(&mut self, rank: Rank, is_restoring: bool) -> io::Result<()> {
        let outlets = Outlet::both()?;
        let input = (rank == 0).then(Input::new).transpose()?;
        let lifeline = pipe_with(PipeFlags::CLOEXEC)?;
        let mut roles = Roles::default();
        roles.add(&outlets[0].writer, Role::Stdout)?;
        roles.add(&outlets[1].writer, Role::Stderr)?;
        roles.add(&lifeline.0, Role::Lifeline)?;

        let place = &self.places[&rank];
        let mut command = environment::command(&self.job, rank, place, is_restoring);
        command.stdout(outlets[0].writer.try_clone()?).stderr(outlets[1].writer.try_clone()?);
        command.stdin(Stdio::null());
        if let Some(input) = &input {
            roles.add(&input.reader, Role::Stdin)?;
            command.stdin(input.reader.try_clone()?);
            self.tell(input.wish());
        }
        let processors = place.share.as_set().filter(|_| self.job.bind);
        let birthright = Birthright {
            lifeline: lifeline.0.try_clone()?,
            processors,
            open_files: self.open_files,
        };
        system::give(&mut command, birthright);
        let pid = command.spawn()?.id().cast_signed();
        system::arm_lifeline(lifeline.0.as_fd(), pid)?;
        let slot = Slot {
            command: Proc(pid),
            mpi: None,
            former_mpi: None,
            believed_id: None,
            instruction_sets: None,
            mpi_use: MpiUse::Never,
            has_ended: false,
            killed_child: None,
            held_pipes: Vec::new(),
            made_by_script: Vec::new(),
            outlets,
            input,
            lifeline,
            roles,
            muted: is_restoring.then(Vec::new),
            is_parked: false,
            unreported_exit: None,
            stack: None,
            unanswered: Vec::new(),
        };
        self.slots.insert(rank, slot);
        self.tell(Event::Process { rank, pid });
        Ok(())
    }

    pub fn reap(&mut self) {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            let child = Proc(pid.as_raw_nonzero().get());
            let is_rank = |slot: &Slot| slot.command == child || slot.mpi_pid() == Some(child);
            let Some((&rank, slot)) = self.slots.iter().find(|(_, slot)| is_rank(slot)) else {
                continue;
            };
            match status.exit_status() {
                None => self.died(rank, status.terminating_signal()),
                Some(code) if slot.command == child => self.exited(rank, code),
                Some(_) => {}
            }
        }
    }

    /// Notices the death of an MPI process whose wrapper is not waiting for it just now.
    pub fn mpi_process_ended(&mut self, rank: Rank) {
        let Some(slot) = self.slots.get_mut(&rank) else { return };
        let Some(mpi) = slot.mpi.take() else { return };
        slot.former_mpi = Some(mpi.process);
        if let Some(signal) = fatal_signal(mpi.process) {
            self.died(rank, Some(signal));
        } else if slot.mpi_use == MpiUse::Finalised {
            slot.held_pipes.clear();
        } else {
            let (mailbox, process) = (self.mailbox.clone(), mpi.process);
            thread::spawn(move || {
                thread::sleep(REPORT_PATIENCE);
                mailbox.post(move |node| {
                    let is_unreported =
                        |slot: &&mut Slot| !slot.has_ended && slot.former_mpi == Some(process);
                    node.slots
                        .values_mut()
                        .filter(is_unreported)
                        .for_each(|slot| slot.held_pipes.clear());
                });
            });
        }
    }

    /// Before a rank's error is passed on: inside `MPI_Init` it may be the echo of another's
    /// death, whose connections close before the agent is told.
    fn notice_deaths(&mut self) {
        let dying =
            self.slots.iter().filter(|(_, slot)| !slot.has_ended).find_map(|(&rank, slot)| {
                let process = slot.mpi_pid().filter(|process| process.is_dying())?;
                Some((rank, fatal_signal(process)?))
            });
        if let Some((rank, signal)) = dying {
            self.died(rank, Some(signal));
        }
    }

    /// Marks the rank as ended, and says whether that is news.
    fn end(&mut self, rank: Rank) -> bool {
        let Some(slot) = self.slots.get_mut(&rank) else { return false };
        let is_news = !std::mem::replace(&mut slot.has_ended, true);
        self.drain_output(rank);
        is_news
    }

    pub fn died(&mut self, rank: Rank, signal: Option<i32>) {
        if self.end(rank) {
            self.tell(match self.services.abort_code(rank) {
                Some(code) => Event::Aborted { rank, code },
                None => Event::Died { rank, signal },
            });
        }
    }

    pub fn aborted(&mut self, rank: Rank, code: i32) {
        self.notice_deaths();
        if self.end(rank) {
            self.guard_sealed_files();
            self.tell(Event::Aborted { rank, code });
        }
    }

    pub fn exited(&mut self, rank: Rank, code: i32) {
        if code != 0 {
            self.notice_deaths();
        }
        let Some(slot) = self.slots.get_mut(&rank) else { return };
        // The supervisor would take the rank for one that had ended before the epoch.
        if slot.is_parked {
            slot.unreported_exit = Some(code);
            return;
        }
        let (mpi, was_wrapped) =
            (slot.mpi_use, slot.mpi_pid().is_some_and(|mpi| mpi != slot.command));
        // A wrapper that does not load the rank library can only hint with its code.
        let hinted =
            Some(code - SHELL_SIGNAL_BASE).filter(|signal| (1..=libc::SIGSYS).contains(signal));
        let signal = match mpi {
            MpiUse::Never => slot.killed_child,
            MpiUse::Initialised => hinted.filter(|_| was_wrapped),
            MpiUse::Finalised => None,
        };
        if signal.is_some() {
            self.died(rank, signal);
        } else if !self.end(rank) {
            // It was reported already.
        } else if let Some(output) = self.slots[&rank].muted.clone() {
            self.ended_unrestored(rank, code, &output);
        } else {
            self.guard_sealed_files();
            self.tell(Event::Exited { rank, code, mpi });
        }
    }

    pub fn signal_ranks(&self, number: i32) {
        let Some(signal) = Signal::from_named_raw(number) else { return };
        for mpi in self.slots.values().filter_map(|slot| slot.mpi.as_ref()) {
            let _ = process::pidfd_send_signal(&mpi.pidfd, signal);
        }
    }

    /// Kills each running rank's process group at once, so that no script sees its child die.
    pub fn kill_groups(&self) {
        // Once a leader has been waited for, its number may be another group's.
        let groups =
            self.slots.values().filter(|slot| !slot.has_ended && slot.unreported_exit.is_none());
        for group in groups.filter_map(|slot| Pid::from_raw(slot.command.0)) {
            let _ = process::kill_process_group(group, Signal::KILL);
        }
    }
}

/// The signal that is ending `process`, which shows until its parent has waited for it.
fn fatal_signal(process: Proc) -> Option<i32> {
    let [status] = process.statistics([52]).ok()?;
    i32::try_from(status & 0x7f).ok().filter(|&signal| signal != 0)
}
