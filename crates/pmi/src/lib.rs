//! The PMIx and PMI-1 services that MPI libraries start from.

use std::ffi::OsString;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use belay_control::node::Secret;
use belay_control::rank::Launcher;
use belay_control::{Problem, Rank};

/// Told of a rank that aborts the job, with its exit code.
pub type OnAbort = Box<dyn Fn(Rank, i32) + Send + Sync>;

/// What a rank needs to reach its service.
pub struct Connection {
    pub environment: Vec<(OsString, OsString)>,
    pub socket: Option<OwnedFd>,
}

pub struct Services {}

impl Services {
    pub fn new(
        _ranks: u32,
        _token: u64,
        _secret: &Secret,
        _scratch: &Path,
        _on_abort: OnAbort,
    ) -> Self {
        Self {}
    }

    pub fn begin(&self, _incarnation: u32) {}

    pub fn connect(&self, _rank: Rank, _launcher: &Launcher) -> Result<Connection, Problem> {
        Err(Problem::new("no launcher service is built yet"))
    }

    pub fn reconnect_pmi1(&self, _rank: Rank) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_pmix_connection(&self, _socket: BorrowedFd<'_>) -> bool {
        false
    }
}

pub fn rank_environment(_rank: Rank, _ranks: u32) -> Vec<(String, String)> {
    Vec::new()
}
