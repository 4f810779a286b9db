//! Tells which snapshot a copy outside the job directory holds.
//!
//! An epoch's number is not enough: a resumed job may use again the number of one that never
//! committed, whose copies can still lie on some node. So each launch draws a random *origin*, which
//! is in the names of its copies and in a link in the epoch's directory.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use belay_control::{Epoch, Rank, layout};
use belay_image::Label;
use serde::{Deserialize, Serialize};

pub type Origin = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub epoch: Epoch,
    pub origin: Origin,
    pub rank: Rank,
}

impl Name {
    pub fn path_in(self, directory: &Path) -> PathBuf {
        directory.join(format!("{}-{:016x}-{}.img", self.epoch, self.origin, self.rank))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.strip_suffix(".img")?.splitn(3, '-');
        let epoch = parts.next()?.parse().ok()?;
        let origin = Origin::from_str_radix(parts.next()?, 16).ok()?;
        Some(Self { epoch, origin, rank: parts.next()?.parse().ok()? })
    }

    pub fn all_in(directory: &Path) -> Vec<Self> {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::parse(entry.file_name().to_str()?)).collect()
    }

    pub fn label(self, job: u64) -> Label {
        Label { job, epoch: self.epoch, rank: self.rank }
    }

    /// Whether this is part of the newest committed epoch, and not yet in the job directory. In doubt,
    /// it is.
    pub fn awaits_drain(self, job: &Path) -> bool {
        origin(job, self.epoch).map_or(true, |found| found == Some(self.origin))
            && newest_committed(job).is_none_or(|newest| newest == self.epoch)
            && !layout::image(job, self.epoch, self.rank).exists()
    }
}

/// `None` if that cannot be told.
fn newest_committed(job: &Path) -> Option<Epoch> {
    let entries = fs::read_dir(layout::checkpoints(job)).ok()?.flatten();
    let epochs = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Some(epochs.filter(|&epoch| layout::manifest(job, epoch).exists()).max().unwrap_or(0))
}

fn link(job: &Path, epoch: Epoch) -> PathBuf {
    layout::epoch(job, epoch).join("origin")
}

/// `None` if the epoch has gone, or never had local copies.
pub fn origin(job: &Path, epoch: Epoch) -> io::Result<Option<Origin>> {
    match fs::read_link(link(job, epoch)) {
        Ok(target) => Ok(target.to_str().and_then(|text| Origin::from_str_radix(text, 16).ok())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Marks the epoch as taken by `ours`, which fails if it is another's. Its commit makes that durable.
pub fn mark(job: &Path, epoch: Epoch, ours: Origin) -> io::Result<()> {
    match std::os::unix::fs::symlink(format!("{ours:016x}"), link(job, epoch)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => check(job, epoch, ours),
        outcome => outcome,
    }
}

pub fn check(job: &Path, epoch: Epoch, ours: Origin) -> io::Result<()> {
    if origin(job, epoch)? != Some(ours) {
        return Err(io::Error::other("its checkpoint has been removed or replaced"));
    }
    Ok(())
}
