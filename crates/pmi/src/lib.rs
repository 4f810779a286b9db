//! The PMIx and PMI-1 services that MPI libraries start from.

mod pmi1;
mod pmix;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use belay_control::node::Secret;
use belay_control::rank::Launcher;
use belay_control::{Problem, Rank};

/// Told of a rank that aborts the job, with its exit code.
pub type OnAbort = Box<dyn Fn(Rank, i32) + Send + Sync>;

/// What a rank needs to reach its service.
pub struct Connection {
    pub environment: Vec<(OsString, OsString)>,
    /// For PMI-1; its number goes into `PMI_FD`.
    pub socket: Option<OwnedFd>,
}

/// Both services of one node. Each starts when a rank first asks for it.
pub struct Services {
    ranks: u32,
    token: u64,
    scratch: PathBuf,
    on_abort: Arc<OnAbort>,
    worlds: Mutex<Worlds>,
}

/// The `MPI_COMM_WORLD`s of one incarnation: a script may run several programs in turn.
#[derive(Default)]
struct Worlds {
    /// How many each rank has joined.
    joined: HashMap<Rank, u32>,
    by_turn: HashMap<u32, World>,
    restored: Vec<Arc<pmi1::World>>,
}

enum World {
    Pmi1(Arc<pmi1::World>),
    Pmix { namespace: CString },
}

impl Services {
    pub fn new(
        ranks: u32,
        token: u64,
        _secret: &Secret,
        scratch: &Path,
        on_abort: OnAbort,
    ) -> Self {
        let (scratch, on_abort) = (scratch.to_owned(), Arc::new(on_abort));
        Self { ranks, token, scratch, on_abort, worlds: Mutex::default() }
    }

    /// Forgets all earlier ranks, which are dead.
    pub fn begin(&self, _incarnation: u32) {
        let old = std::mem::take(&mut *lock(&self.worlds));
        for world in old.by_turn.values() {
            if let World::Pmi1(world) = world {
                world.close();
            }
        }
        old.restored.iter().for_each(|world| world.close());
    }

    /// Admits a rank that is entering `MPI_Init`.
    pub fn connect(&self, rank: Rank, launcher: &Launcher) -> Result<Connection, Problem> {
        let mut worlds = lock(&self.worlds);
        let joined = worlds.joined.entry(rank).or_default();
        let turn = std::mem::replace(joined, *joined + 1);
        let world = match worlds.by_turn.entry(turn) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.new_world(launcher)?),
        };
        match (world, launcher) {
            (World::Pmi1(world), Launcher::Pmi1) => {
                let socket = world.serve(rank, pmi1::Stage::Starting).map_err(|error| {
                    Problem::new(format!("cannot serve PMI to rank {rank}: {error}"))
                        .hint("raise the limits on open files and processes (`ulimit -n -u`)")
                })?;
                let environment = [("PMI_RANK", rank), ("PMI_SIZE", self.ranks)]
                    .map(|(name, number)| (name.into(), number.to_string().into()));
                Ok(Connection { environment: environment.into(), socket: Some(socket) })
            }
            (World::Pmix { namespace }, Launcher::Pmix { library }) => {
                let server = pmix::Server::get_or_start(library, &self.scratch)?;
                Ok(Connection { environment: server.admit(namespace, rank)?, socket: None })
            }
            _ => Err(mixed_mpis()),
        }
    }

    /// A PMI-1 socket for a restored rank, on which no request waits for another rank.
    pub fn reconnect_pmi1(&self, rank: Rank) -> io::Result<OwnedFd> {
        let world = self.new_pmi1_world();
        lock(&self.worlds).restored.push(Arc::clone(&world));
        world.serve(rank, pmi1::Stage::Initialised)
    }

    /// Whether this is a rank's socket to our PMIx server.
    pub fn is_pmix_connection(&self, socket: BorrowedFd<'_>) -> bool {
        pmix::Server::is_peer_of(socket)
    }

    fn new_world(&self, launcher: &Launcher) -> Result<World, Problem> {
        Ok(match launcher {
            Launcher::Pmi1 => World::Pmi1(self.new_pmi1_world()),
            Launcher::Pmix { library } => {
                let server = pmix::Server::get_or_start(library, &self.scratch)?;
                World::Pmix { namespace: server.new_namespace(self.ranks, &self.scratch)? }
            }
        })
    }

    fn new_pmi1_world(&self) -> Arc<pmi1::World> {
        let name = format!("belay_{:x}", self.token);
        Arc::new(pmi1::World::new(name, self.ranks, Arc::clone(&self.on_abort)))
    }
}

/// The variables by which wrapper scripts tell ranks apart, under the names of both launchers.
pub fn rank_environment(rank: Rank, ranks: u32) -> Vec<(String, String)> {
    [
        ("OMPI_COMM_WORLD_RANK", rank),
        ("OMPI_COMM_WORLD_SIZE", ranks),
        ("OMPI_COMM_WORLD_LOCAL_RANK", rank),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", ranks),
        ("OMPI_COMM_WORLD_NODE_RANK", rank),
        ("PMI_RANK", rank),
        ("PMI_SIZE", ranks),
        ("MPI_LOCALRANKID", rank),
        ("MPI_LOCALNRANKS", ranks),
    ]
    .map(|(name, number)| (name.to_owned(), number.to_string()))
    .into()
}

fn mixed_mpis() -> Problem {
    Problem::new("the ranks of this job use different MPI libraries")
        .hint("build every program of the job with the same MPI")
}

/// What these locks guard is whole after every statement, so a panic elsewhere does not spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
