//! The names that supervisor and agents agree on, in a job directory and a payload directory.

use std::path::{Path, PathBuf};

use crate::{Epoch, Rank};

/// The preloaded library, in the payload directory.
pub const RANK_LIBRARY: &str = "libbelay.so";
/// A link to [`RANK_LIBRARY`] under the name that libfabric looks for.
pub const PROVIDER_LINK: &str = "libbelay-fi.so";

/// Holds one directory an epoch. The supervisor makes and removes those.
pub fn checkpoints(job: &Path) -> PathBuf {
    job.join("checkpoints")
}

pub fn epoch(job: &Path, epoch: Epoch) -> PathBuf {
    checkpoints(job).join(epoch.to_string())
}

/// The epoch counts exactly while this is in place.
pub fn manifest(job: &Path, number: Epoch) -> PathBuf {
    epoch(job, number).join("manifest.json")
}

pub fn image(job: &Path, number: Epoch, rank: Rank) -> PathBuf {
    epoch(job, number).join(format!("rank-{rank}.img"))
}

/// The undo journal. The agent makes it; it goes when the images go.
pub fn journal(job: &Path) -> PathBuf {
    job.join("journal")
}

/// Copies of files that something other than the job changed. Belay never removes them.
pub fn kept(job: &Path) -> PathBuf {
    job.join("kept")
}

/// The MPI library's session files. Agents make it; it goes when the images go.
pub fn scratch(job: &Path) -> PathBuf {
    job.join("scratch")
}

/// How the names of a job's own directories in `--local-dir` begin.
pub fn local_prefix(token: u64) -> String {
    format!("belay-{token:016x}-")
}
