//! What happens as a rank enters and leaves `MPI_Init` and `MPI_Finalize`.

use std::cell::Cell;
use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use belay_control::Problem;
use belay_control::rank::{Launcher, Reply, Request};
use belay_mpi_abi::settings::{self, Purpose};
use belay_mpi_abi::{Family, Library, PMI1_INITIALISED};

use super::handles::Initialised;
use super::{collectives, symbols, windows, yielding};
use crate::{link, snapshot, wiring};

struct Mpi {
    library: Library,
    family: Family,
}

/// `None` inside for a serial stand-in for MPI, which has no `PMPI_` names.
static MPI: OnceLock<Option<Mpi>> = OnceLock::new();
static JOINED: AtomicBool = AtomicBool::new(false);
static IS_THREADED_OPEN_MPI_4: AtomicBool = AtomicBool::new(false);
static LEFT_INIT: AtomicBool = AtomicBool::new(false);
/// MPICH uses it by its number, and never closes it.
static PMI1_SOCKET: OnceLock<OwnedFd> = OnceLock::new();
static FINALISING: Mutex<Option<snapshot::Ban>> = Mutex::new(None);

thread_local! {
    static IS_TAKING_MPI_APART: Cell<bool> = const { Cell::new(false) };
}

/// Whether a `sleep` can be left out. Open MPI's `ofi` BTL sleeps for a second as it is closed, for
/// the sake of another provider's threads.
pub fn is_needless_sleep(seconds: u32) -> bool {
    seconds == 1 && IS_TAKING_MPI_APART.get()
}

/// Whether this process is a rank that has entered `MPI_Init`.
pub fn has_joined() -> bool {
    JOINED.load(Ordering::Acquire)
}

pub fn has_left_init() -> bool {
    LEFT_INIT.load(Ordering::Acquire)
}

/// Whether opening `path` should fail. In `MPI_Init`, libfabric 1.17 reads the kernel's whole symbol
/// table twice, a tenth of a second's work, for the sake of a provider that it will not use.
pub fn is_hidden(path: &CStr) -> bool {
    has_joined() && !has_left_init() && path == c"/proc/kallsyms"
}

pub fn family() -> Option<Family> {
    Some(MPI.get()?.as_ref()?.family)
}

/// Recognises the loaded MPI and puts its settings into the environment.
pub fn configure() {
    MPI.get_or_init(|| {
        let path = symbols::next(c"PMPI_Comm_rank").and_then(symbols::file_of)?;
        let library = Library::inspect(&path).unwrap_or_else(|| {
            link::refuse(
                Problem::new(format!("cannot read the MPI library {}", path.display()))
                    .hint("if it was being replaced, start the job again"),
            )
        });
        let family = library.protectable().unwrap_or_else(|problem| link::refuse(problem));
        refuse_inner_launcher();
        windows::configure();
        apply_settings(family);
        collectives::offer(&library, family);
        prefer_own_libfabric(&library);
        Some(Mpi { library, family })
    });
}

/// Adds the settings that depend on the thread level, an `int` in a register.
pub fn configure_threads(required: usize) {
    const MPI_THREAD_MULTIPLE: usize = 3;
    if family() == Some(Family::OpenMpi4) && required & 0xffff_ffff == MPI_THREAD_MULTIPLE {
        let (name, value) = settings::THREADED_OPEN_MPI_4;
        set_variable(name, value);
        IS_THREADED_OPEN_MPI_4.store(true, Ordering::Relaxed);
    }
}

pub fn check_dynamic_window() {
    let Some(Some(Mpi { library, .. })) = MPI.get() else { return };
    if IS_THREADED_OPEN_MPI_4.load(Ordering::Relaxed) && library.hangs_in_dynamic_rdma_windows() {
        link::refuse(
            Problem::new(format!("{library} hangs in dynamic windows under MPI_THREAD_MULTIPLE"))
                .hint(
                    "use Open MPI 4.1.5 or later, or ask for MPI_THREAD_SERIALIZED \
                 (in mpi4py, set `mpi4py.rc.thread_level = 'serialized'`)",
                ),
        );
    }
}

/// Every process that an `mpirun` inside the job starts would claim to be the same rank.
fn refuse_inner_launcher() {
    if settings::LAUNCHER_MARKS.iter().any(|name| env::var_os(name).is_some()) {
        link::refuse(
            Problem::new("the program was started through `mpirun` or `mpiexec`")
                .hint("`belay run` takes the launcher's place: have the script start it directly"),
        );
    }
}

fn apply_settings(family: Family) {
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.to_str().is_some_and(settings::misleads))
    {
        // SAFETY: as in `set_variable`.
        unsafe { env::remove_var(name) };
    }
    // A wrapper script may have loaded a module that points it elsewhere.
    if let Some(directory) = symbols::own_file().as_deref().and_then(Path::parent) {
        set_variable("FI_PROVIDER_PATH", directory);
    }
    for setting in settings::settings(family) {
        if setting.purpose != Purpose::Speed || env::var_os(setting.name).is_none() {
            set_variable(setting.name, setting.value);
        }
    }
    if windows::node_ranks().is_some() {
        for (name, value) in belay_mpi_abi::windows::SETTINGS {
            set_variable(name, value);
        }
    }
}

/// Intel MPI would otherwise take the system's, if there is one, unless its `vars.sh` was read.
fn prefer_own_libfabric(library: &Library) {
    let is_chosen = ["I_MPI_OFI_LIBRARY", "I_MPI_OFI_LIBRARY_INTERNAL"].map(env::var_os);
    let is_declined = |value: &OsString| ["0", "no", "off", "disable"].iter().any(|no| value == no);
    if let [None, internal] = is_chosen
        && !internal.as_ref().is_some_and(is_declined)
        && let Some(libfabric) = library.own_libfabric()
    {
        set_variable("I_MPI_OFI_LIBRARY", libfabric);
    }
}

pub(super) fn set_variable(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
    // SAFETY: we are in `MPI_Init`, where MPI libraries change the environment too, so no other
    // thread of a correct program is reading it.
    unsafe { env::set_var(name, value) };
}

/// Makes this process the rank, on its way into `MPI_Init`.
pub fn join() {
    if !has_joined() {
        crate::takeover::at_mpi_init();
    }
    configure();
    let (Some(Some(mpi)), Some(rank)) = (MPI.get(), link::rank()) else { return };
    if JOINED.swap(true, Ordering::AcqRel) {
        return;
    }
    let (environment, descriptors) = match ask(Request::Join(launcher(mpi))) {
        (Reply::Joined { environment }, descriptors) => (environment, descriptors),
        (other, _) => agent_failed(format_args!("it answered {other:?}")),
    };
    for (name, value) in environment {
        set_variable(name, value);
    }
    if let Some(socket) = descriptors.into_iter().next() {
        set_variable("PMI_FD", PMI1_SOCKET.get_or_init(|| socket).as_raw_fd().to_string());
    }
    let wiring = wiring::ask(false).unwrap_or_else(|error| agent_failed(error));
    if let Err(error) = belay_fabric::join(wiring, snapshot::take) {
        link::refuse(
            Problem::new(format!("rank {rank} cannot set up its links: {error}"))
                .hint("raise the limits on memory, threads and files (`ulimit -v`, `-u`, `-n`)"),
        );
    }
    snapshot::enable();
    if windows::are_shared() {
        belay_fabric::sleep_lightly();
    }
    if mpi.family.is_like_mpich()
        && let Some(code) = symbols::next(c"PMPI_Comm_rank").and_then(symbols::segment_of)
    {
        yielding::divert(code);
    }
}

fn launcher(mpi: &Mpi) -> Launcher {
    let client = mpi.library.pmix_client.as_ref().filter(|_| !mpi.family.is_like_mpich());
    let Some(client) = client else { return Launcher::Pmi1 };
    // This also keeps Open MPI 4 from unloading PMIx, whose thread we leave running to the end.
    let library = symbols::load(client, c"PMIx_server_init").and_then(symbols::file_of);
    match library.and_then(|path| path.canonicalize().ok()) {
        Some(library) => Launcher::Pmix { library },
        None => link::refuse(
            Problem::new(format!("cannot load the PMIx library of {}", mpi.library))
                .hint(format!("`ldd {}` shows what is missing", client.display())),
        ),
    }
}

/// Cuts the rank off from its launcher and lets snapshots begin, on its way out of `MPI_Init`.
pub fn initialised() {
    let Some(Some(mpi)) = MPI.get() else { return };
    if LEFT_INIT.swap(true, Ordering::AcqRel) {
        return;
    }
    if !belay_fabric::is_in_use() {
        link::refuse(Problem::new(format!("{} did not load Belay's provider", mpi.library)).hint(
            "look for settings in the MPI's own files that choose a network; FI_LOG_LEVEL=info shows more",
        ));
    }
    // SAFETY: `MPI_Init` has succeeded.
    let handles = unsafe { Initialised::new(mpi.family) };
    collectives::withdraw();
    handles.settle_attributes();
    handles.at_finalize(finalising);
    if let Some(socket) = PMI1_SOCKET.get() {
        // If the agent has gone, the request below says so.
        let _ = rustix::io::write(socket, PMI1_INITIALISED.as_bytes());
    }
    ask(Request::Initialised);
}

/// Takes the place of the launcher's barrier. A rank can be saved while it waits here for the
/// others, but not once its MPI is coming apart.
fn finalising() {
    let Some(family) = family() else { return };
    // SAFETY: MPI still works in this callback.
    unsafe { Initialised::new(family) }.barrier();
    IS_TAKING_MPI_APART.set(true);
    let ban = snapshot::forbid("it is in MPI_Finalize");
    if let Ok(mut finalising) = FINALISING.lock() {
        *finalising = Some(ban);
    }
}

pub fn finalised() {
    IS_TAKING_MPI_APART.set(false);
    if let Some(_ban) = FINALISING.lock().ok().and_then(|mut finalising| finalising.take()) {
        ask(Request::Finalised);
    }
}

/// Ends the whole job with `code`.
pub fn abort(code: i32) -> ! {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        static stderr: *mut libc::FILE;
    }
    // SAFETY: these are the C library's own streams.
    unsafe {
        libc::fflush(stdout);
        libc::fflush(stderr);
    }
    // It returns only if the agent has gone.
    let _ = link::ask(Request::Abort { code });
    // SAFETY: ends the process without running any of its code.
    unsafe { libc::_exit(code) }
}

fn ask(request: Request) -> (Reply, Vec<OwnedFd>) {
    link::ask(request).unwrap_or_else(|error| agent_failed(error))
}

fn agent_failed(cause: impl std::fmt::Display) -> ! {
    link::refuse(
        Problem::new(format!("a rank cannot talk to its agent: {cause}"))
            .hint("start MPI programs directly under `belay run`, as the same user"),
    )
}
