//! Takes a rank's snapshot to where it would survive the loss of any one node.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use belay_control::node::Job;
use belay_control::{Epoch, Problem, layout};
use belay_image::process::Process;
use belay_image::{Label, Writer};
use belay_imager::capture::Refusal;

use super::depot::{self, Depot};
use super::draft::Draft;
use super::name::{self, Name};
use super::shelf::Room;

/// For how long a local disk is left alone once it has cost a checkpoint.
const AVOIDED_EPOCHS: Epoch = 8;

pub struct Saving {
    /// For the part of the snapshot that does not fit in staging.
    pub writer: Writer,
    label: Label,
    /// In the job directory.
    path: PathBuf,
    route: Route,
}

enum Route {
    /// The job has no local directory.
    Plain,
    Local(Depot, Room),
    Detour(Depot, Draft),
}

fn name_of(depot: &Depot, Label { epoch, rank, .. }: Label) -> Name {
    Name { epoch, origin: depot.origin, rank }
}

impl Saving {
    /// The rank is waiting, so this does not touch the job directory.
    pub fn begin(job: &Job, depot: Option<Depot>, label: Label, bytes: u64) -> Self {
        let path = layout::image(&job.directory, label.epoch, label.rank);
        let Some(depot) = depot else {
            return Self { writer: Writer::new(path.clone()), label, path, route: Route::Plain };
        };
        match depot.shelf.make_room(name_of(&depot, label), bytes) {
            Ok(room) => {
                Self { writer: room.draft.writer(), label, path, route: Route::Local(depot, room) }
            }
            Err(error) => Self::detour(depot, label, path, &error),
        }
    }

    fn detour(depot: Depot, label: Label, path: PathBuf, error: &io::Error) -> Self {
        depot.shelf.warn_of_detour(&depot.shelf.host, error);
        let draft = Draft::new(path.clone());
        Self { writer: draft.writer(), label, path, route: Route::Detour(depot, draft) }
    }

    /// Pages that had to pass through a failing local disk are lost, but another try can avoid it.
    pub fn explain(&self, mut refusal: Refusal) -> Refusal {
        if let Route::Local(depot, _) = &self.route
            && self.writer.has_failed()
        {
            let (shelf, cause) = (&depot.shelf, &refusal.problem.cause);
            shelf.avoid_until.store(self.label.epoch + AVOIDED_EPOCHS, Ordering::Relaxed);
            let cause = format!("{} on {}: {cause}", shelf.root.display(), shelf.host);
            refusal = Refusal { problem: Problem::new(cause), passing: true };
        }
        refusal
    }

    /// Adds the `pages` that were staged, and returns the size of the image.
    pub fn finish(&mut self, pages: &[u8], process: &Process) -> io::Result<u64> {
        let (label, is_all_staged) = (self.label, self.writer.is_empty());
        let written = self.writer.append(pages).and_then(|()| self.writer.finish(label, process));
        let outcome = match &self.route {
            Route::Plain => written,
            Route::Detour(depot, draft) => written.and_then(|bytes| {
                name::mark(&depot.shelf.job.directory, label.epoch, depot.origin)?;
                depot::publish(&depot.shelf.job, name_of(depot, label), draft).map(|()| bytes)
            }),
            Route::Local(depot, room) => {
                let name = name_of(depot, label);
                let saved = written.and_then(|bytes| {
                    room.draft.publish().and_then(|()| duplicate(depot, name)).map(|()| bytes)
                });
                match saved {
                    Err(error) if is_all_staged && depot.shelf.open(name).is_err() => {
                        depot.cancel.check()?;
                        *self = Self::detour(depot.clone(), label, self.path.clone(), &error);
                        return self.finish(pages, process);
                    }
                    saved => saved,
                }
            }
        };
        outcome.map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", self.path.display()))
        })
    }
}

/// Makes the second copy: on the partner, or else in the job directory.
fn duplicate(depot: &Depot, name: Name) -> io::Result<()> {
    let (shelf, job) = (&depot.shelf, &depot.shelf.job.directory);
    name::mark(job, name.epoch, name.origin)?;
    let mut refusal = None;
    if let Some(partner) = &depot.partner {
        let Err(error) = partner.store(shelf, name, &depot.cancel) else { return Ok(()) };
        depot.cancel.check()?;
        refusal = Some((&partner.host, error));
    }
    depot::drain_own(shelf, name, &depot.cancel)?;
    refusal.inspect(|(host, error)| shelf.warn_of_detour(host, error));
    Ok(())
}
