use std::io;
use std::path::{Path, PathBuf};

use belay_control::{Epoch, Rank};

use crate::format::VERSION;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io {
        path: PathBuf,
        #[source]
        cause: io::Error,
    },
    #[error("{} is damaged at byte {offset}", path.display())]
    Damaged { path: PathBuf, offset: u64 },
    #[error("{} has format version {found}, and this Belay reads {VERSION}", path.display())]
    Version { path: PathBuf, found: u32 },
    #[error("{} is missing, so files cannot return to checkpoint {epoch}", path.display())]
    Missing { path: PathBuf, epoch: Epoch },
    #[error(
        "files cannot return to checkpoint {epoch}: a later change to {} was not journalled: {cause}",
        path.display()
    )]
    Incomplete { path: PathBuf, epoch: Epoch, cause: io::Error },
    #[error("{} already reaches checkpoint {epoch}", path.display())]
    Reused { path: PathBuf, epoch: Epoch },
    #[error("{} is damaged", path.display())]
    DamagedLuggage { path: PathBuf },
    #[error(
        "ranks {} and {} each have a node-local file {}, and cannot both have it on one node",
        ranks[0], ranks[1], path.display()
    )]
    Collision { path: PathBuf, ranks: [Rank; 2] },
    #[error(
        "ranks {} and {} share the node-local file {}, and cannot do so from different nodes",
        ranks[0], ranks[1], path.display()
    )]
    Parted { path: PathBuf, ranks: [Rank; 2] },
    #[error(
        "the job has changed the node-local file {}, but the ranks that shared it have been regrouped",
        path.display()
    )]
    Sealed { path: PathBuf },
    #[error("rank {rank} may need node-local files that it wrote while the journal had no room")]
    LeftBehind { rank: Rank },
    #[error("{} is locked by a process of the job that makes no progress", path.display())]
    Busy { path: PathBuf },
}

pub type Result<T> = std::result::Result<T, Error>;

/// Names the file in an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { path: path.into(), cause: cause.into() })
    }
}
