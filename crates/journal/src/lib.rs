//! The undo journal that rolls files back with a job.

use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("{}: {source}", path.display())]
pub struct Error {
    path: PathBuf,
    source: std::io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

/// A file that something other than the job had changed, and the copy made before undoing it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub original: PathBuf,
    pub copy: PathBuf,
}

/// The changes before a cut, which must be durable before its epoch commits.
#[must_use]
pub struct Unsynced(());

impl Unsynced {
    pub fn sync(self) -> Result<()> {
        Ok(())
    }
}

/// The agent's side of the journal.
pub struct Journal(());

impl Journal {
    pub fn open(directory: &Path, _kept: &Path, _job: &Path, _ranks: u32) -> Result<Self> {
        std::fs::create_dir_all(directory)
            .map_err(|source| Error { path: directory.into(), source })?;
        Ok(Self(()))
    }

    pub fn hold(&self, _rank: u32) {}

    pub fn cut(&self, _epoch: u32) -> Result<Unsynced> {
        Ok(Unsynced(()))
    }

    pub fn release(&self) {}

    pub fn roll_back(&self, _epoch: u32) -> Result<Vec<Kept>> {
        Ok(Vec::new())
    }

    pub fn forget(&self, _before: u32) -> Result<()> {
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        0
    }
}
