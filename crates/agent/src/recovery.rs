//! Restores the node's ranks from an epoch.
//!
//! The steps: check the images, roll the files back, start the commands, wait for the process to
//! take over in each, roll back what their wrapper scripts did meanwhile, and run the restorers.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use belay_control::node::{Event, MpiUse};
use belay_control::rank::Reply;
use belay_control::{Epoch, Problem, Rank};
use belay_image::process::{Process, Role};
use belay_imager::proc::Proc;
use belay_imager::processor;
use belay_imager::restore::Verified;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::calls::Caller;
use crate::node::Node;
use crate::storage::{self, Unobtainable};
use crate::tee::Tee;
use crate::wrapper::Given;
use crate::{cannot, open_files};

/// How long a script may take to start its `tee`.
const TEE_PATIENCE: Duration = Duration::from_secs(30);

pub struct Recovery {
    epoch: Epoch,
    images: BTreeMap<Rank, Arc<Verified>>,
    waiting: BTreeMap<Rank, Caller>,
}

impl Recovery {
    pub fn imaged(&self, rank: Rank) -> Option<&Process> {
        self.images.get(&rank).map(|image| image.process())
    }
}

impl Node<'_> {
    pub fn recover(&mut self, ranks: Vec<Rank>, from: Epoch) {
        let (job, depot) = (self.job.clone(), self.storage.depot());
        let areas = ranks.iter().map(|&rank| (rank, self.checkpoints.areas.take(rank))).collect();
        let verify = move |(rank, mut area): (Rank, Option<_>)| {
            let image = match &depot {
                Some(depot) => depot.obtain(from, rank, area.as_mut()),
                None => storage::from_job_directory(&job, from, rank, area.as_mut()),
            };
            let with_segments = |image: Verified| match image.make_segments() {
                Ok(segments) => Ok((image, segments)),
                Err(error) => {
                    let problem = cannot("restore shared memory")(error);
                    Err(Unobtainable { problem: of_rank(rank, problem), is_damage: false })
                }
            };
            (rank, area, image.and_then(with_segments))
        };
        self.work(
            move || crate::in_parallel(areas, verify),
            move |node, results| {
                let (mut images, mut segments) = (Vec::new(), Vec::new());
                for (rank, area, verified) in results {
                    node.checkpoints.areas.put_back(rank, area);
                    images.push(verified.map(|(image, kept)| {
                        segments.extend(kept);
                        (rank, Arc::new(image))
                    }));
                }
                match images.into_iter().collect() {
                    _ if node.incarnation.is_none() => {}
                    Err(Unobtainable { problem, is_damage }) => {
                        node.unusable(from, problem, is_damage)
                    }
                    Ok(images) => {
                        for (segment, file) in segments {
                            node.segments.add(segment, file);
                        }
                        node.recovery =
                            Some(Recovery { epoch: from, images, waiting: BTreeMap::new() });
                        node.after_rollback(from, move |node| node.spawn_all(&ranks, from));
                    }
                }
            },
        );
    }

    pub fn spawn_all(&mut self, ranks: &[Rank], from: Epoch) {
        if let Err(problem) = self.check_surroundings() {
            return self.unusable(from, problem, false);
        }
        if let Err(error) = ranks.iter().try_for_each(|&rank| self.spawn(rank, from > 0)) {
            let (program, place) =
                (self.job.command[0].display(), self.job.working_directory.display());
            self.unusable(from, cannot(&format!("start {program} in {place}"))(error), false);
        } else if ranks.is_empty() {
            // No takeover will lead there, and the other nodes wait for this one.
            self.undo_scripts(BTreeMap::new());
        }
    }

    fn check_surroundings(&self) -> Result<(), Problem> {
        let place = Path::new(&self.job.working_directory);
        if !place.exists() {
            let cause = format!("the job's working directory {} is gone", place.display());
            return Err(Problem::new(cause).hint(
                "the ranks remember it: move it back, or put a symbolic link to it there, and run \
                 `belay resume`",
            ));
        }
        let mut images = self.recovery.iter().flat_map(|recovery| &recovery.images);
        images.try_for_each(|(&rank, image)| {
            let checked = processor::check(&image.process().processor)
                .and_then(|()| image.check_files())
                .and_then(|()| open_files::check(image.process()));
            let warnings = checked.map_err(|problem| of_rank(rank, problem))?;
            warnings.into_iter().for_each(|warning| self.tell(Event::Notice(warning)));
            Ok(())
        })
    }

    pub fn unusable(&mut self, epoch: Epoch, problem: Problem, damaged: bool) {
        self.kill_all();
        self.tell(Event::Unusable { epoch, problem, damaged });
    }

    pub fn ended_unrestored(&mut self, rank: Rank, code: i32, output: &[u8]) {
        let Some(epoch) = self.recovery.as_ref().map(|recovery| recovery.epoch) else { return };
        let output = String::from_utf8_lossy(output);
        let cause = format!(
            "its command ended with code {code} before it started the MPI program\n{}",
            output.trim_end()
        );
        let problem = Problem::new(cause.trim_end()).hint(
            "recovery runs a wrapper script's first lines again, with the files as they were at the \
             checkpoint: make them safe to repeat, then run `belay resume`",
        );
        self.unusable(epoch, of_rank(rank, problem), false);
    }

    pub fn consider_takeover(&mut self, rank: Rank, is_certain: bool, caller: Caller) {
        let image = self.recovery.as_ref().and_then(|recovery| recovery.images.get(&rank));
        let is_wanted = self.slots[&rank].mpi_pid().is_none()
            && image.is_some_and(|image| is_certain || image.resembles(caller.process));
        if !is_wanted || !self.adopt(rank, caller.process) {
            return caller.answer(&Reply::Done, &[]);
        }
        let Some(recovery) = &mut self.recovery else { return };
        recovery.waiting.insert(rank, caller);
        if recovery.waiting.len() < recovery.images.len() {
            return;
        }
        // A `tee` that started late would empty its files after they had been rolled back.
        let piped = recovery.waiting.iter().zip(recovery.images.values());
        let piped: Vec<_> = piped
            .filter(|(_, image)| image.process().tee_offsets.is_some())
            .map(|((rank, caller), _)| (*rank, self.slots[rank].command, caller.process))
            .collect();
        let await_tee = |(rank, command, process): (Rank, Proc, Proc)| {
            Some((rank, Tee::await_idle(command, process, TEE_PATIENCE, || ())?))
        };
        self.work(
            move || crate::in_parallel(piped, await_tee).into_iter().flatten().collect(),
            |node, tees| node.undo_scripts(tees),
        );
    }

    fn undo_scripts(&mut self, tees: BTreeMap<Rank, Tee>) {
        let Some(Recovery { epoch, images, waiting }) = &self.recovery else { return };
        let given = waiting.iter().zip(images.values());
        let given: Vec<_> = given
            .map(|((&rank, caller), image)| (rank, Given::to(caller.process, image.process())))
            .collect();
        let epoch = *epoch;
        self.after_rollback(epoch, move |node| {
            let warning = given.iter().find_map(|(rank, given)| given.warning(*rank));
            warning.into_iter().for_each(|warning| node.tell(Event::Notice(warning)));
            if let Err(problem) = node.start_restorers(&tees) {
                node.unusable(epoch, problem, false);
            }
        });
    }

    fn start_restorers(&mut self, tees: &BTreeMap<Rank, Tee>) -> Result<(), Problem> {
        let Some(Recovery { epoch, images, waiting }) = self.recovery.take() else { return Ok(()) };
        for ((rank, image), caller) in images.into_iter().zip(waiting.into_values()) {
            let mut supplies =
                self.supplies(rank, &image).map_err(cannot("make a rank's descriptors"))?;
            let segments = self.segments.supplies(image.process());
            supplies.extend(segments.map_err(|problem| of_rank(rank, problem))?);
            if let Some(offsets) = &image.process().tee_offsets {
                let tee = tees.get(&rank).ok_or(io::ErrorKind::NotFound.into());
                match tee.and_then(|tee| tee.seek(offsets).and_then(|()| tee.inlet())) {
                    Ok(inlet) => supplies.push((Role::Tee, inlet)),
                    Err(_) if caller.process.is_dying() => continue,
                    Err(error) => {
                        let problem = cannot("take over its script's `tee`")(error)
                            .hint("the script must start `tee` as before; then run `belay resume`");
                        return Err(of_rank(rank, problem));
                    }
                }
            }
            // It may be where the pages come from, so it must not be given back meanwhile.
            let area = self.checkpoints.areas.take(rank);
            let restore = move || {
                let supply = |role| {
                    let found = supplies.iter().find(|supply| supply.0 == role);
                    found.ok_or(io::ErrorKind::NotFound)?.1.try_clone()
                };
                let outcome = image.restore(&caller.socket, caller.process, &supply);
                (outcome, caller)
            };
            self.work(restore, move |node, (outcome, caller)| {
                node.checkpoints.areas.put_back(rank, area);
                // A process that was killed is reported as such, and is no fault of the image.
                if let (Err(error), false) = (outcome, caller.process.is_dying()) {
                    node.unusable(epoch, of_rank(rank, Problem::new(error.to_string())), false);
                }
            });
        }
        Ok(())
    }

    /// What the restored rank gets in place of the descriptors that an agent gave it before.
    fn supplies(&mut self, rank: Rank, image: &Verified) -> io::Result<Vec<(Role, OwnedFd)>> {
        self.drain_output(rank);
        let slot = self.slots.get_mut(&rank).ok_or(io::ErrorKind::NotFound)?;
        slot.muted = None;
        slot.made_by_script.clone_from(&image.process().made_by_script);
        slot.instruction_sets = Some(image.process().processor.instruction_sets.clone());
        slot.believed_id = Some(image.process().believed_id);
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let (silent, far_end) = socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        slot.roles.keep(far_end);
        let mut supplies = vec![
            (Role::Stdout, slot.outlets[0].writer.try_clone()?),
            (Role::Stderr, slot.outlets[1].writer.try_clone()?),
            (Role::Lifeline, slot.lifeline.0.try_clone()?),
            (Role::Pmix, silent),
            (Role::Pmi1, self.services.reconnect_pmi1(rank)?),
        ];
        if let Some(input) = &mut slot.input {
            input.seek(image.process().input_offset)?;
            supplies.push((Role::Stdin, input.reader.try_clone()?));
            self.supervisor.tell(&input.wish());
        }
        supplies.iter().try_for_each(|(role, file)| slot.roles.add(file, *role))?;
        slot.mpi_use =
            if image.process().has_finalised { MpiUse::Finalised } else { MpiUse::Initialised };
        Ok(supplies)
    }
}

fn of_rank(rank: Rank, problem: Problem) -> Problem {
    Problem { cause: format!("rank {rank}: {}", problem.cause), ..problem }
}
