//! The PMIx and PMI-1 services that MPI libraries start from.

mod fence;
mod gate;
mod imports;
mod layout;
mod pmi1;
mod pmix;

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use belay_control::rank::Launcher;
use belay_control::{Problem, Rank};
pub use layout::Layout;

/// Told of a rank that aborts the job, with its exit code.
pub type OnAbort = Box<dyn Fn(Rank, i32) + Send + Sync>;

/// Gets every node's part of an exchange.
pub type Exchanged = Box<dyn FnOnce(Vec<Vec<u8>>) + Send>;
/// Gives this node's part to all nodes. It must not block, and need never answer once the
/// incarnation is over.
pub type Exchange = Arc<dyn Fn(Vec<u8>, Exchanged) + Send + Sync>;

/// This node's share in one incarnation.
#[derive(Clone)]
pub struct Membership {
    /// The same on every node, new in each incarnation, and not to be guessed.
    pub name: u128,
    pub local_ranks: u32,
    pub layout: Layout,
    pub exchange: Exchange,
}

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
    incarnation: Mutex<Option<Incarnation>>,
}

struct Incarnation {
    membership: Membership,
    /// Made for the first rank.
    world: Option<World>,
}

#[derive(Clone)]
enum World {
    Pmi1(Arc<pmi1::World>),
    Pmix { namespace: CString },
}

impl Services {
    pub fn new(ranks: u32, token: u64, scratch: &Path, on_abort: OnAbort) -> Self {
        let (scratch, on_abort) = (scratch.to_owned(), Arc::new(on_abort));
        Self { ranks, token, scratch, on_abort, incarnation: Mutex::default() }
    }

    /// Forgets all earlier ranks, which are dead.
    pub fn begin(&self, membership: Membership) {
        gate::forget(|_| true);
        let earlier = lock(&self.incarnation).replace(Incarnation { membership, world: None });
        if let Some(World::Pmi1(world)) = earlier.and_then(|earlier| earlier.world) {
            world.close();
        }
    }

    /// Admits a rank that is entering `MPI_Init`.
    pub fn connect(
        &self,
        rank: Rank,
        pid: i32,
        launcher: &Launcher,
    ) -> Result<Connection, Problem> {
        match (self.world(launcher)?, launcher) {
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
                gate::expect(pid);
                Ok(Connection { environment: server.admit(&namespace, rank)?, socket: None })
            }
            _ => Err(mixed_mpis()),
        }
    }

    /// The process has left `MPI_Init`, and makes no more connections.
    pub fn initialised(&self, pid: i32) {
        gate::forget(|expected| expected == pid);
    }

    /// A PMI-1 socket for a restored rank, on which no request waits for another rank.
    pub fn reconnect_pmi1(&self, rank: Rank) -> io::Result<OwnedFd> {
        match self.world(&Launcher::Pmi1) {
            Ok(World::Pmi1(world)) => world.serve(rank, pmi1::Stage::Initialised),
            _ => Err(io::Error::other(mixed_mpis())),
        }
    }

    /// The code with which a rank that has died had aborted the job, even if `on_abort` has yet to
    /// hear of it. MPICH expects to be killed for an abort, and crashes if that takes a moment.
    pub fn abort_code(&self, rank: Rank) -> Option<i32> {
        // It is held for long only while a PMIx server starts.
        let world = self.incarnation.try_lock().ok()?.as_ref()?.world.clone();
        let Some(World::Pmi1(world)) = world else { return None };
        world.abort_code(rank)
    }

    /// Whether this is a rank's socket to our PMIx server.
    pub fn is_pmix_connection(&self, socket: BorrowedFd<'_>) -> bool {
        pmix::Server::is_peer_of(socket)
    }

    fn world(&self, launcher: &Launcher) -> Result<World, Problem> {
        let mut incarnation = lock(&self.incarnation);
        let Incarnation { membership, world: current } =
            incarnation.as_mut().expect("ranks start after `begin`");
        let world = match (&*current, launcher) {
            (Some(world), _) => world.clone(),
            (None, Launcher::Pmi1) => {
                let (name, on_abort) =
                    (format!("belay_{:x}", self.token), Arc::clone(&self.on_abort));
                World::Pmi1(Arc::new(pmi1::World::new(
                    name,
                    self.ranks,
                    membership.clone(),
                    on_abort,
                )))
            }
            (None, Launcher::Pmix { library }) => {
                let server = pmix::Server::get_or_start(library, &self.scratch)?;
                World::Pmix {
                    namespace: server.new_namespace(self.ranks, membership, &self.scratch)?,
                }
            }
        };
        Ok(current.insert(world).clone())
    }
}

/// The variables by which wrapper scripts tell ranks apart, under the names of both launchers.
pub fn rank_environment(
    [rank, ranks]: [usize; 2],
    [local_rank, local_ranks]: [usize; 2],
) -> Vec<(String, String)> {
    [
        ("OMPI_COMM_WORLD_RANK", rank),
        ("OMPI_COMM_WORLD_SIZE", ranks),
        ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local_ranks),
        ("OMPI_COMM_WORLD_NODE_RANK", local_rank),
        ("PMI_RANK", rank),
        ("PMI_SIZE", ranks),
        ("MPI_LOCALRANKID", local_rank),
        ("MPI_LOCALNRANKS", local_ranks),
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
