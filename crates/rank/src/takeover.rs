//! Offers a new process to the agent, to be turned into the imaged rank.
//!
//! Recovery starts the job's own command, so that wrapper scripts and `/proc/self/exe` are as they
//! were. A process with the image's program and arguments is taken over before it runs any code;
//! failing that, the one that calls `MPI_Init` is.

use std::convert::Infallible;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs, io};

use belay_control::parked::{MESSAGE_BYTES, TakeoverStep};
use belay_control::rank::{RESTORING_VARIABLE, Reply, Request};
use belay_control::{Problem, packet};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{link, snapshot};

/// The value of [`RESTORING_VARIABLE`] in a process that had got as far as `MPI_Init`.
const CERTAIN: &str = "certain";

/// Whether this process belongs to a wrapper script that is being run again.
static IS_REPEAT: AtomicBool = AtomicBool::new(false);

/// Returns only if this process is not the one. It must have one thread.
pub fn at_start() {
    if let Some(value) = env::var_os(RESTORING_VARIABLE) {
        offer(value == CERTAIN).unwrap_or_else(|error| fail(&error));
        IS_REPEAT.store(true, Relaxed);
    }
}

pub fn is_repeat() -> bool {
    IS_REPEAT.load(Relaxed)
}

/// Moves a wrapper script into the directory that has taken the place of its own: after `mv d old;
/// mkdir d; cd d`, the rollback has removed the new `d` and brought back the rank's.
/// Async-signal-safe, since shells wait in their handlers.
pub fn reenter_working_directory() {
    if !is_repeat() {
        return;
    }
    let mut path = [0_u8; libc::PATH_MAX as usize];
    let length = rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self/cwd", &mut path);
    if let Some(end) = path[..length.unwrap_or(0)].strip_suffix(b" (deleted)").map(<[u8]>::len) {
        path[end] = 0;
        let _ = CStr::from_bytes_until_nul(&path).map(rustix::process::chdir);
    }
}

/// If the rank is still to be restored, starts this program again, to be rid of its threads.
pub fn at_mpi_init() {
    if env::var_os(RESTORING_VARIABLE).is_some_and(|value| value != CERTAIN) {
        let name = env::args_os().next().unwrap_or_default();
        let program = fs::read_link("/proc/self/exe").unwrap_or_else(|error| fail(&error));
        fail(&Command::new(program).arg0(name).env(RESTORING_VARIABLE, CERTAIN).exec());
    }
}

fn fail(error: &io::Error) -> ! {
    link::refuse(Problem::new(format!("cannot take over a process to restore the rank: {error}")))
}

fn offer(certain: bool) -> io::Result<()> {
    let agent = link::call(Request::Takeover { certain })?;
    match packet::receive(&agent, &mut [0; MESSAGE_BYTES], drop)? {
        Reply::TakeOver => match be_taken_over(&agent)? {},
        _ => Ok(()),
    }
}

fn be_taken_over(agent: &OwnedFd) -> io::Result<Infallible> {
    // The imaged rank may have raised its own limit, which is put back as it was later.
    let resource = rustix::process::Resource::Nofile;
    let maximum = rustix::process::getrlimit(resource).maximum;
    rustix::process::setrlimit(resource, rustix::process::Rlimit { current: maximum, maximum })?;
    let mut buffer = [0; MESSAGE_BYTES];
    loop {
        let mut attached = Vec::new();
        match packet::receive(agent, &mut buffer, |descriptor| attached.push(descriptor))? {
            TakeoverStep::Keep => {
                let numbers: Vec<_> = attached.into_iter().map(IntoRawFd::into_raw_fd).collect();
                packet::send(agent, &mut buffer, &numbers, &[])?;
            }
            TakeoverStep::NameConnection => {
                packet::send(agent, &mut buffer, &agent.as_raw_fd(), &[])?;
            }
            TakeoverStep::Run { address, length } => {
                let program = attached.pop().ok_or(io::ErrorKind::InvalidData)?;
                return run(program, address, length);
            }
        }
    }
}

fn run(program: OwnedFd, address: u64, length: u64) -> io::Result<Infallible> {
    let length = usize::try_from(length).map_err(io::Error::other)?;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    let _mask = snapshot::block_all();
    // SAFETY: the mapping replaces nothing, and holds the agent's program for this process, which
    // has one thread and now neither takes signals nor has memory registered with the kernel.
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let header = mm::mmap(address as _, length, access, flags, &program, 0)?;
        drop(program);
        // The first page holds the header and the code.
        mm::mprotect(header, 1, mm::MprotectFlags::READ | mm::MprotectFlags::EXEC)?;
        snapshot::unregister_from_kernel();
        belay_restorer::enter(header.cast())
    }
}
