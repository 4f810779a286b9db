//! The few system calls that have no safe wrapper.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use belay_control::rank::SNAPSHOT_SIGNAL;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Where a rank holds its lifeline: clear of the numbers that scripts use.
const LIFELINE: i32 = 191;
const F_SETSIG: i32 = 10;

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: zeros are the empty set, and each signal is added to a valid set.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.iter().for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

/// Turns `SIGCHLD` into something to poll. Call it before any thread is started.
///
/// Requests to end are blocked too: a batch system sends them to every process, and it is for the
/// supervisor to decide what happens then.
pub fn watch_children() -> io::Result<OwnedFd> {
    let notices = [libc::SIGTERM, libc::SIGHUP, libc::SIGINT, libc::SIGUSR1, libc::SIGUSR2];
    let blocked = signal_set(&[&notices[..], &[libc::SIGCHLD]].concat());
    // SAFETY: the sets are valid, and the descriptor is new.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        check(libc::sigprocmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut()))?;
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        let number = libc::signalfd(-1, &signal_set(&[libc::SIGCHLD]), flags);
        check(number).map(|()| OwnedFd::from_raw_fd(number))
    }
}

/// Tells things apart; it guards no secret.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// Keeps `malloc` from reserving 64 MiB of address space for each thread.
pub fn share_one_heap() {
    // SAFETY: it only changes a setting.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Sends the snapshot signal, carrying `value`, to the process behind `pidfd`.
pub fn send_snapshot_signal(pidfd: BorrowedFd<'_>, value: u32) -> io::Result<()> {
    // A `siginfo_t`, by its 32-bit words: signal, error, code, padding, sender, user, value.
    let mut info = [0; 32];
    (info[0], info[2], info[6]) = (SNAPSHOT_SIGNAL, libc::SI_QUEUE, value.cast_signed());
    // SAFETY: the call reads the 128 bytes.
    check(unsafe {
        libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), SNAPSHOT_SIGNAL, &info, 0)
    })
}

/// Makes the kernel kill a process group when the last writer of this pipe has gone. That holds
/// even when supervisor and agent are killed together.
pub fn arm_lifeline(reader: BorrowedFd<'_>, group: i32) -> io::Result<()> {
    let settings =
        [(libc::F_SETOWN, -group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
    settings.iter().try_for_each(|&(command, value)| {
        // SAFETY: each command takes an integer.
        check(unsafe { libc::fcntl(reader.as_raw_fd(), command, value) })
    })
}

/// What a rank's command starts with, besides its arguments and standard streams.
pub struct Birthright {
    pub lifeline: OwnedFd,
    pub processors: Option<CpuSet>,
    pub open_files: Rlimit,
}

pub fn give(command: &mut Command, birthright: Birthright) {
    let agent = process::getpid();
    let limit = birthright.open_files.current.and_then(|limit| i32::try_from(limit).ok());
    let lifeline = limit.map_or(LIFELINE, |limit| LIFELINE.min(limit - 1));
    let prepare = move || {
        process::setsid()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some::<Pid>(agent) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Some(processors) = &birthright.processors {
            sched_setaffinity(None, processors)?;
        }
        // SAFETY: plain system calls on this process's own descriptors and mask. Descriptors that
        // were leaked to Belay would make every checkpoint fail, so none is passed on.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            check(libc::fcntl(birthright.lifeline.as_raw_fd(), libc::F_DUPFD, lifeline))?;
            check(libc::sigprocmask(libc::SIG_SETMASK, &signal_set(&[]), std::ptr::null_mut()))?;
        }
        Ok(process::setrlimit(Resource::Nofile, birthright.open_files)?)
    };
    // SAFETY: the closure makes only system calls, which is all that a forked child may do.
    unsafe { command.pre_exec(prepare) };
}
