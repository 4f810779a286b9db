//! The places where one incarnation's images can be, and the ways from one to another.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use belay_control::node::Job;
use belay_control::{Epoch, Problem, Rank, layout};
use belay_image::{Image, Label, Unpacker};
use belay_imager::Staging;
use belay_imager::restore::Verified;

use super::draft::Draft;
use super::line::{Cancel, Cancellable};
use super::name::{self, Name, Origin};
use super::peer::Peer;
use super::shelf::Shelf;

#[derive(Clone)]
pub struct Depot {
    pub shelf: Arc<Shelf>,
    /// Of the epochs that this incarnation takes.
    pub origin: Origin,
    pub partner: Option<Peer>,
    /// The other nodes that have this node's ranks' images of the epoch that it started from.
    pub holders: Arc<BTreeMap<Rank, Vec<Peer>>>,
    pub cancel: Cancel,
}

/// Why a rank cannot be restored.
pub struct Unobtainable {
    pub problem: Problem,
    pub is_damage: bool,
}

impl Depot {
    fn holders_of(&self, name: Name) -> &[Peer] {
        if name.origin == self.origin {
            return self.partner.as_slice();
        }
        self.holders.get(&name.rank).map_or(&[], Vec::as_slice)
    }

    /// `None` if the epoch is only in the job directory.
    fn name(&self, epoch: Epoch, rank: Rank) -> io::Result<Option<Name>> {
        let origin = name::origin(&self.shelf.job.directory, epoch)?;
        Ok(origin.map(|origin| Name { epoch, origin, rank }))
    }

    /// Brings a rank's image to the job directory, from this node or else from another.
    pub fn drain(&self, epoch: Epoch, rank: Rank) -> io::Result<()> {
        if layout::image(&self.shelf.job.directory, epoch, rank).exists() {
            return Ok(());
        }
        let name = self.name(epoch, rank)?.ok_or(io::ErrorKind::NotFound)?;
        let own = drain_own(&self.shelf, name, &self.cancel);
        self.holders_of(name).iter().fold(own, |outcome, peer| {
            outcome.or_else(|first| self.drain_from(peer, name).map_err(|_| first))
        })
    }

    fn drain_from(&self, peer: &Peer, name: Name) -> io::Result<()> {
        peer.fetch(name, &self.cancel, |line| deposit(&self.shelf.job, name, line))
    }

    /// Tries this node's copy, then the other nodes', then the job directory.
    pub fn obtain(
        &self,
        epoch: Epoch,
        rank: Rank,
        mut area: Option<&mut Staging>,
    ) -> Result<Verified, Unobtainable> {
        let (shelf, job) = (&self.shelf, &self.shelf.job);
        let name = self.name(epoch, rank).map_err(|error| Unobtainable {
            problem: crate::cannot("read the job directory")(error),
            is_damage: false,
        })?;
        let Some(name) = name else { return from_job_directory(job, epoch, rank, area) };
        let (mut faults, mut is_damage) = (Vec::new(), true);
        let mut note = |host: &str, what: String| {
            let fault = format!("rank {rank}'s image of checkpoint {epoch} on {host} {what}");
            if self.cancel.check().is_ok() {
                shelf.warn(Problem::new(format!("{fault}; looking for another copy")));
            }
            faults.push(fault);
        };
        let mut unfetched = Vec::new();
        for peer in [None].into_iter().chain(self.holders_of(name).iter().map(Some)) {
            if let Some(peer) = peer
                && let Err(error) = peer.fetch(name, &self.cancel, |line| shelf.receive(name, line))
            {
                note(&peer.host, format!("cannot be copied to {}: {error}", shelf.host));
                unfetched.push(peer);
                continue;
            }
            match shelf.open(name).and_then(|image| Verified::new(image, area.as_deref_mut())) {
                Ok(image) => return Ok(image),
                Err(error) if error.is_missing() => {}
                Err(error) => {
                    note(&shelf.host, error.to_string());
                    if error.is_damage() { shelf.remove(name) } else { is_damage = false }
                }
            }
        }
        // It may be this node's disk that failed them.
        if !layout::image(&job.directory, epoch, rank).exists()
            && !unfetched.iter().any(|peer| self.drain_from(peer, name).is_ok())
        {
            let lost = format!("rank {rank}'s image is on no node, nor yet in the job directory");
            faults.push(lost);
            return Err(Unobtainable { problem: Problem::new(faults.remove(0)), is_damage });
        }
        from_job_directory(job, epoch, rank, area)
            .map_err(|last| Unobtainable { is_damage: is_damage && last.is_damage, ..last })
    }
}

pub fn from_job_directory(
    job: &Job,
    epoch: Epoch,
    rank: Rank,
    area: Option<&mut Staging>,
) -> Result<Verified, Unobtainable> {
    let path = layout::image(&job.directory, epoch, rank);
    let image = Image::open(&path, Label { job: job.token, epoch, rank });
    image.and_then(|image| Verified::new(image, area)).map_err(|error| Unobtainable {
        problem: Problem::new(format!("the image {} {error}", path.display())),
        is_damage: error.is_damage(),
    })
}

pub fn drain_own(shelf: &Shelf, name: Name, cancel: &Cancel) -> io::Result<()> {
    let image = shelf.open(name).map_err(|error| io::Error::other(format!("its copy {error}")))?;
    deposit(&shelf.job, name, &mut Cancellable(image.pack()?, cancel))
}

fn deposit(job: &Job, name: Name, source: &mut impl Read) -> io::Result<()> {
    let draft = Draft::new(layout::image(&job.directory, name.epoch, name.rank));
    Unpacker::new(source, name.label(job.token))?.unpack(source, &mut draft.writer())?;
    publish(job, name, &draft)
}

/// Puts an image into its epoch's directory. This needs no lease, since it can only ever add the
/// right image: if the directory is replaced after the check, the draft has gone with it.
pub fn publish(job: &Job, name: Name, draft: &Draft) -> io::Result<()> {
    name::check(&job.directory, name.epoch, name.origin)?;
    if layout::image(&job.directory, name.epoch, name.rank).exists() {
        return Ok(());
    }
    draft.publish()
}
