//! OpenPMIx's server, from the library that the ranks' own MPI uses.
//!
//! Ranks use it only inside `MPI_Init`, so it needs little help from its host: that carries
//! fences between the nodes, and answers "not supported" to everything else.

use std::env;
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use belay_control::{Problem, Rank};
use belay_mpi_abi::pmix::{self, Array, Completion, Info, Process, Status, Value, key};
use belay_mpi_abi::settings::{QUICK_HWLOC, misleads};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::fence::{self, Fence};
use crate::{Membership, gate, imports};

/// A `pmix_server_module_t`, with more slots than any version has.
static CALLBACKS: [Option<Fence>; 64] = {
    let mut slots: [Option<Fence>; 64] = [None; 64];
    slots[3] = Some(fence::fence);
    slots
};

/// OpenPMIx keeps its state in globals, so a process has one server.
static SERVER: OnceLock<Result<Server, Problem>> = OnceLock::new();

const WANTED_VERSION: &str = "use an Open MPI that is built on OpenPMIx 4.2 or later";

const SERVER_SETTINGS: [(&str, &str); 2] = [
    // The other stores are files that ranks would map.
    ("PMIX_MCA_gds", "hash"),
    // The alternative asks a MUNGE daemon.
    ("PMIX_MCA_psec", "native"),
];

type Init = unsafe extern "C" fn(*const Option<Fence>, *const Info, usize) -> Status;
type RegisterNamespace =
    unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Completion, *mut c_void) -> Status;
type RegisterClient = unsafe extern "C" fn(
    *const Process,
    libc::uid_t,
    libc::gid_t,
    *const c_void,
    Completion,
    *mut c_void,
) -> Status;
type SetupFork = unsafe extern "C" fn(*const Process, *mut *mut *mut c_char) -> Status;

pub struct Server {
    path: PathBuf,
    register_namespace: RegisterNamespace,
    register_client: RegisterClient,
    setup_fork: SetupFork,
    address: OnceLock<SocketAddr>,
}

impl Server {
    pub fn get_or_start(library: &Path, scratch: &Path) -> Result<&'static Self, Problem> {
        let library = library.canonicalize().unwrap_or_else(|_| library.to_owned());
        match SERVER.get_or_init(|| Self::start(&library, scratch)) {
            Ok(server) if server.path == library => Ok(server),
            Ok(_) => Err(crate::mixed_mpis()),
            Err(problem) => Err(problem.clone()),
        }
    }

    fn start(path: &Path, scratch: &Path) -> Result<Self, Problem> {
        configure();
        let unloadable = |error: libloading::Error| {
            Problem::new(format!("cannot load the PMIx server from {}: {error}", path.display()))
                .hint(WANTED_VERSION)
        };
        // SAFETY: the ranks run this same library, and the types are those of `pmix_server.h`.
        // Its threads run until the process ends, so it is never unloaded.
        let (init, server) = unsafe {
            let library = Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL).map_err(unloadable)?;
            let library = std::mem::ManuallyDrop::new(library);
            let server = Self {
                path: path.to_owned(),
                register_namespace: *library
                    .get("PMIx_server_register_nspace")
                    .map_err(unloadable)?,
                register_client: *library.get("PMIx_server_register_client").map_err(unloadable)?,
                setup_fork: *library.get("PMIx_server_setup_fork").map_err(unloadable)?,
                address: OnceLock::new(),
            };
            (*library.get::<Init>("PMIx_server_init").map_err(unloadable)?, server)
        };
        // SAFETY: the server has not started, and both functions are `accept`.
        unsafe { imports::replace(path, init as _, "accept", gate::accept as _) }.map_err(
            |error| {
                Problem::new(format!("cannot guard the PMIx server in {}: {error}", path.display()))
                    .hint(WANTED_VERSION)
            },
        )?;
        let scratch = c_path(scratch);
        let options = [
            Info::new(key::SERVER_TMPDIR, Value::string(&scratch)),
            Info::new(key::SYSTEM_TMPDIR, Value::string(&scratch)),
            Info::new(key::SERVER_TOOL_SUPPORT, Value::flag(false)),
            Info::new(key::SERVER_REMOTE_CONNECTIONS, Value::flag(false)),
            Info::new(key::TCP_DISABLE_IPV6, Value::flag(true)),
        ];
        // SAFETY: it copies what it keeps of both arguments.
        let status = unsafe { init(CALLBACKS.as_ptr(), options.as_ptr(), options.len()) };
        check("start", status).map(|()| server)
    }

    /// Registers a world of `ranks` under a name that only its ranks will learn.
    ///
    /// Namespaces are never taken back. One is small, and the server may still be clearing up after
    /// ranks that died inside a fence.
    pub fn new_namespace(
        &self,
        ranks: u32,
        membership: &Membership,
        scratch: &Path,
    ) -> Result<CString, Problem> {
        let name = format!("belay-{:032x}", membership.name);
        let name = CString::new(name).expect("digits hold no NUL");

        let scratch = c_path(scratch);
        let of_rank = |(rank, local_rank)| {
            [
                Info::new(key::RANK, Value::rank(rank)),
                Info::new(key::APPNUM, Value::number(0)),
                Info::new(key::LOCAL_RANK, Value::short(local_rank)),
                Info::new(key::NODE_RANK, Value::short(local_rank)),
                Info::new(key::PROCDIR, Value::string(&scratch)),
            ]
        };
        let of_ranks: Vec<_> =
            (0..ranks).zip(membership.layout.local_ranks()).map(of_rank).collect();
        let arrays: Vec<_> = of_ranks.iter().map(|items| Array::new(items)).collect();
        let mut facts = vec![
            Info::new(key::JOB_SIZE, Value::number(ranks)),
            Info::new(key::MAX_PROCS, Value::number(ranks)),
            Info::new(key::UNIV_SIZE, Value::number(ranks)),
            Info::new(key::JOB_NUM_APPS, Value::number(1)),
            Info::new(key::TMPDIR, Value::string(&scratch)),
            Info::new(key::NSDIR, Value::string(&scratch)),
            Info::new(key::TDIR_RMCLEAN, Value::flag(true)),
        ];
        facts.extend(
            arrays.iter().map(|array| Info::new(key::PROC_INFO_ARRAY, Value::array(array))),
        );

        let padded = Process::new(&name, 0).namespace;
        fence::route(padded, membership.exchange.clone());
        // SAFETY: without a callback it returns once it has copied everything.
        let status = unsafe {
            let (local, count) = (membership.local_ranks.cast_signed(), facts.len());
            (self.register_namespace)(
                padded.as_ptr(),
                local,
                facts.as_ptr(),
                count,
                None,
                null_mut(),
            )
        };
        check("register the job", status).map(|()| name)
    }

    /// Lets a rank connect, and returns the variables that tell it how.
    pub fn admit(
        &self,
        namespace: &CStr,
        rank: Rank,
    ) -> Result<Vec<(OsString, OsString)>, Problem> {
        let process = Process::new(namespace, rank);
        let user = rustix::process::geteuid().as_raw();
        let group = rustix::process::getegid().as_raw();
        // SAFETY: without a callback it returns once it has copied `process`.
        let status =
            unsafe { (self.register_client)(&process, user, group, null(), None, null_mut()) };
        check("register a rank", status)?;

        let mut list = null_mut();
        // SAFETY: it grows the empty list into a null-terminated one from `malloc`.
        let (status, environment) =
            unsafe { ((self.setup_fork)(&process, &mut list), take_environment(list)) };
        check("prepare a rank", status)?;
        let mut values = environment.iter().filter_map(|(_, value)| value.to_str());
        if let Some(address) = values.find_map(|uri| uri.split_once(";tcp4://")?.1.parse().ok()) {
            self.address.get_or_init(|| address);
        }
        Ok(environment)
    }

    pub fn is_peer_of(socket: BorrowedFd<'_>) -> bool {
        let Some(Ok(server)) = SERVER.get() else { return false };
        let Ok(Some(peer)) = rustix::net::getpeername(socket) else { return false };
        SocketAddr::try_from(peer).is_ok_and(|peer| server.address.get() == Some(&peer))
    }
}

/// OpenPMIx and hwloc take these settings only from the environment.
fn configure() {
    let foreign = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(misleads));
    // SAFETY: the agent's other threads read the environment only through `std`, which locks it,
    // and OpenPMIx has not started its own.
    unsafe {
        foreign.for_each(|(name, _)| env::remove_var(name));
        SERVER_SETTINGS
            .iter()
            .chain(&QUICK_HWLOC)
            .for_each(|(name, value)| env::set_var(name, value));
    }
}

/// # Safety
/// `list` is null, or a null-terminated array of strings, all from `malloc` and not used again.
unsafe fn take_environment(list: *mut *mut c_char) -> Vec<(OsString, OsString)> {
    let mut environment = Vec::new();
    let mut next = list;
    // SAFETY: as the caller promises.
    unsafe {
        while let Some(&entry) = next.as_ref().filter(|entry| !entry.is_null()) {
            let mut parts = CStr::from_ptr(entry).to_bytes().splitn(2, |&byte| byte == b'=');
            let mut part = || OsStr::from_bytes(parts.next().unwrap_or_default()).to_owned();
            environment.push((part(), part()));
            libc::free(entry.cast());
            next = next.add(1);
        }
        libc::free(list.cast());
    }
    environment
}

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).expect("the path of a directory holds no NUL")
}

fn check(action: &str, status: Status) -> Result<(), Problem> {
    if matches!(status, pmix::SUCCESS | pmix::OPERATION_SUCCEEDED) {
        return Ok(());
    }
    Err(Problem::new(format!("the PMIx server could not {action} (status {status})"))
        .hint("it needs the loopback interface to be up and the job directory to be writable"))
}
