//! The job's files: takes the journal through its cuts and rollbacks, in step with other nodes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use belay_control::node::{Event, Job};
use belay_control::{Epoch, NodeId, Problem, Rank, layout};
use belay_image::process::{Backing, Object, Process};
use belay_imager::capture::{Assumptions, Refusal};
use belay_journal::{Error, Journal, Kept, Places, Restart, Station};
use rustix::fs::OFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::assumptions::{CommonClaim, check_assumptions, check_common_claims, common_claims};
use crate::cannot;
use crate::node::{Incarnation, Node};

const REGROUP_HINT: &str = "run `belay resume` with the ranks grouped on nodes as before; to survive \
    a lost node, add `--spares 1`, or give each rank files of its own";

/// What a node says at the cut: its claims, or why the epoch fails and whether that may pass.
type Verdict = Result<Vec<CommonClaim>, (Problem, bool)>;

pub fn open_journal(job: &Job) -> Result<Journal, Problem> {
    let working_directory = Path::new(&job.working_directory);
    let images =
        job.local_directory.as_ref().map(|root| root.join(layout::local_prefix(job.token)));
    let places = Places { job: &job.directory, working_directory, local_images: images.as_deref() };
    Journal::open(places, job.ranks).map_err(cannot("open the journal"))
}

impl Node<'_> {
    /// Returns the files to `epoch`, then goes on with `next` unless the launch has been called off.
    /// Every seated node calls it, and none goes on before all have.
    pub fn after_rollback(
        &mut self,
        epoch: Epoch,
        next: impl FnOnce(&mut Node<'_>) + Send + 'static,
    ) {
        let Some(station) = self.station().map(Arc::new) else { return };
        let own = Arc::clone(&station);
        let withdraw = move |journal: &Journal| {
            journal.withdraw(epoch, &own).map(|(presence, kept)| (Some(presence), kept))
        };
        self.rollback_step("withdrawn", epoch, withdraw, move |node, all| {
            let own = Arc::clone(&station);
            let restore = move |journal: &Journal| journal.restore(epoch, &own, &all);
            node.rollback_step("restored", epoch, restore, move |node, restart: Vec<Restart>| {
                let resume = move |journal: &Journal| {
                    journal.resume(epoch, &station, &restart[0]).map(|kept| ((), kept))
                };
                node.roll_back(epoch, resume, |node, ()| next(node));
            });
        });
    }

    fn station(&self) -> Option<Station> {
        let Incarnation { wiring, seating, .. } = self.incarnation.as_ref()?;
        let seat = seating.of_node(self.id)?;
        let imaged = |&rank| Some((rank, self.recovery.as_ref()?.imaged(rank)?));
        let written = |(rank, process)| written_files(process).map(move |path| (rank, path));
        Some(Station {
            incarnation: wiring.placement.incarnation,
            ranks: seat.ranks.iter().copied().collect(),
            written: seat.ranks.iter().filter_map(imaged).flat_map(written).collect(),
            host: seat.host.clone(),
            has_peers: seating.seats.len() > 1,
            follows: seating.seats[0].node != self.id,
            may_move: self.job.may_move,
            pinned: self.job.own_output.clone(),
        })
    }

    /// Takes `step` on a thread, and goes on with what all nodes' steps have given.
    fn rollback_step<T: Serialize + DeserializeOwned + Send + 'static>(
        &mut self,
        topic: &'static str,
        epoch: Epoch,
        step: impl FnOnce(&Journal) -> belay_journal::Result<(Option<T>, Vec<Kept>)> + Send + 'static,
        next: impl FnOnce(&mut Node<'_>, Vec<T>) + Send + 'static,
    ) {
        self.roll_back(epoch, step, move |node, part| {
            node.share(format!("files {topic}"), part, |node, parts| {
                next(node, parts.into_iter().filter_map(|(_, part)| part).collect());
            });
        });
    }

    fn roll_back<T: Send + 'static>(
        &mut self,
        epoch: Epoch,
        step: impl FnOnce(&Journal) -> belay_journal::Result<(T, Vec<Kept>)> + Send + 'static,
        next: impl FnOnce(&mut Node<'_>, T) + Send + 'static,
    ) {
        let journal = self.journal.clone();
        self.work(move || step(&journal), move |node, outcome| {
            for kept in outcome.iter().flat_map(|(_, kept)| kept) {
                let (original, copy) = (kept.original.display(), kept.copy.display());
                node.tell(Event::Notice(Problem::new(format!(
                    "something other than the job changed {original}; before rolling it back, Belay kept a copy in {copy}"
                ))));
            }
            match outcome {
                _ if node.incarnation.is_none() => {}
                Ok((part, _)) => next(node, part),
                Err(error) => {
                    let is_damage = matches!(error, Error::DamagedLuggage { .. });
                    node.unusable(epoch, cannot_roll_back(error), is_damage);
                }
            }
        });
    }

    /// Makes the files as they are now those of `epoch`, and answers the supervisor.
    pub fn cut_files(&mut self, epoch: Epoch, ranks: BTreeMap<Rank, Assumptions>) {
        let has_peers = self.incarnation.as_ref().is_some_and(|it| it.seating.seats.len() > 1);
        let journal = self.journal.clone();
        let begin = move || -> Verdict {
            journal.begin_cut(epoch).map_err(|error| (cannot_save(error), false))?;
            let named = ranks.values().flat_map(|assumptions| &assumptions.named);
            journal.refresh(named.map(|(path, _)| path.as_path()));
            check_assumptions(&ranks).map_err(|Refusal { problem, passing }| (problem, passing))?;
            Ok(common_claims(&ranks, |path| !has_peers || journal.is_local(path)))
        };
        self.work(begin, move |node, verdict| {
            if verdict.is_err() {
                node.guard_sealed_files();
            }
            node.share("files cut".into(), verdict, move |node, all| node.finish_cut(epoch, all));
        });
    }

    fn finish_cut(&mut self, epoch: Epoch, verdicts: Vec<(NodeId, Verdict)>) {
        let fail = move |node: &mut Node<'_>, (problem, passing)| {
            node.tell(Event::NotSaved { rank: None, epoch, problem, passing });
        };
        let verdicts = verdicts.into_iter().map(|(_, verdict)| verdict);
        let agreed = verdicts.collect::<Result<Vec<_>, _>>().and_then(|claims| {
            check_common_claims(claims.into_iter().flatten().collect())
                .map_err(|Refusal { problem, passing }| (problem, passing))
        });
        if let Err(refusal) = agreed {
            return fail(self, refusal);
        }
        let unsynced = self.journal.finish_cut(epoch);
        self.work(
            move || unsynced.sync(),
            move |node, outcome| match outcome {
                Ok(()) => node.tell(Event::FilesSaved { epoch }),
                Err(error) => fail(node, (cannot_save(error), false)),
            },
        );
    }

    /// Ends the job if regrouping its ranks has turned out to matter.
    pub fn guard_sealed_files(&self) {
        if self.recovery.is_none()
            && let Err(error) = self.journal.check_sealed_files()
        {
            self.tell(Event::Fatal(Problem::new(error.to_string()).hint(REGROUP_HINT)));
        }
    }

    pub fn forget_files(&mut self, before: Epoch) {
        let journal = self.journal.clone();
        self.work(
            move || journal.forget(before),
            |node, outcome| {
                if let Err(error) = outcome {
                    node.tell(Event::Notice(cannot("shorten the journal")(error)));
                }
            },
        );
    }

    pub fn extend_lease(&mut self, until: Duration) {
        self.journal.extend_lease(until);
        if self.journal.has_turn() {
            let journal = self.journal.clone();
            self.work(move || journal.tidy(), |_, ()| {});
        }
    }
}

fn cannot_save(error: Error) -> Problem {
    cannot("save the job's files")(error)
}

fn cannot_roll_back(error: Error) -> Problem {
    let hint = match error {
        Error::Collision { .. } | Error::Parted { .. } => REGROUP_HINT,
        Error::LeftBehind { .. } => "run `belay resume` on the nodes that the job last ran on",
        _ => return cannot("roll the files back")(error),
    };
    cannot("roll the files back")(error).hint(hint)
}

/// The files that an imaged rank had open for writing, or mapped so.
fn written_files(process: &Process) -> impl Iterator<Item = PathBuf> {
    let opened = process.opens.iter().filter_map(|open| match &open.object {
        Object::Path(path) if open.flags & OFlags::RWMODE.bits() != 0 => Some(path),
        _ => None,
    });
    let mapped = process.mappings.iter().filter_map(|mapping| match mapping.backing {
        Backing::File { index, is_writable: true, .. } => Some(&process.files[index].path),
        _ => None,
    });
    opened.chain(mapped).map(Into::into)
}
