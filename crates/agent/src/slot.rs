//! One rank in one incarnation: its processes and the descriptors that it was given.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use belay_control::node::{MpiUse, Stream};
use belay_control::processor::InstructionSets;
use belay_image::process::Role;
use belay_imager::proc::Proc;
use rustix::fs::{OFlags, fcntl_setfl, fstat};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::half_line::HalfLine;
use crate::input::Input;

pub struct Slot {
    /// The command's process, which leads a process group.
    pub command: Proc,
    pub mpi: Option<MpiProcess>,
    /// The MPI process after it has ended, when its wrapper may still ask about it.
    pub former_mpi: Option<Proc>,
    /// The id that a restored MPI process goes by.
    pub believed_id: Option<i32>,
    /// Those that a restored MPI process started with.
    pub instruction_sets: Option<InstructionSets>,
    pub mpi_use: MpiUse,
    pub has_ended: bool,
    /// The signal that killed a child of a wrapper script before the MPI process was known.
    pub killed_child: Option<i32>,
    /// The directories and links that the wrapper script made before the MPI process was known.
    pub made_by_script: Vec<OsString>,
    /// The pipes that the MPI process writes to, so that no filter takes its death for their end.
    pub held_pipes: Vec<OwnedFd>,
    pub outlets: [Outlet; 2],
    pub input: Option<Input>,
    pub lifeline: (OwnedFd, OwnedFd),
    pub roles: Roles,
    /// While the rank is to be restored, its output is a repeat. Only the end is kept, for errors.
    pub muted: Option<Vec<u8>>,
    /// Set from the rank's parking until the supervisor has been told, to keep its output in order.
    pub is_parked: bool,
    /// The code of a command that has exited while `is_parked` was still set.
    pub unreported_exit: Option<i32>,
    pub stack: Option<Vec<String>>,
    /// Connections of processes that are to wait until they are killed.
    pub unanswered: Vec<OwnedFd>,
}

impl Slot {
    pub fn mpi_pid(&self) -> Option<Proc> {
        self.mpi.as_ref().map(|mpi| mpi.process).or(self.former_mpi)
    }
}

pub struct MpiProcess {
    pub process: Proc,
    pub pidfd: OwnedFd,
}

impl MpiProcess {
    pub fn new(process: Proc) -> io::Result<Self> {
        let pid = Pid::from_raw(process.0).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { process, pidfd: pidfd_open(pid, PidfdFlags::empty())? })
    }
}

/// Where a rank's output arrives. The agent keeps the rank's end too, for a restored process.
pub struct Outlet {
    pub stream: Stream,
    pub reader: OwnedFd,
    pub writer: OwnedFd,
    pub half_line: HalfLine,
}

impl Outlet {
    /// Standard output is a terminal, as under `mpirun`, so that the program flushes each line.
    pub fn both() -> io::Result<[Self; 2]> {
        let pipe = || pipe_with(PipeFlags::CLOEXEC);
        let make = |stream, (reader, writer): (OwnedFd, OwnedFd)| -> io::Result<Self> {
            fcntl_setfl(&reader, OFlags::NONBLOCK)?;
            Ok(Self { stream, reader, writer, half_line: HalfLine::default() })
        };
        // Terminals can run out, and some containers have none.
        Ok([make(Stream::Stdout, terminal().or_else(|_| pipe())?)?, make(Stream::Stderr, pipe()?)?])
    }

    /// Whatever has arrived, up to about one message's worth.
    pub fn read(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(64 << 10);
        while bytes.len() < bytes.capacity() {
            let spare = rustix::buffer::spare_capacity(&mut bytes);
            if !matches!(rustix::io::read(&self.reader, spare), Ok(1..)) {
                break;
            }
        }
        bytes
    }
}

fn terminal() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = pty::openpt(flags)?;
    pty::unlockpt(&controller)?;
    let device = pty::ioctl_tiocgptpeer(&controller, flags)?;
    let mut settings = tcgetattr(&device)?;
    settings.make_raw();
    tcsetattr(&device, OptionalActions::Now, &settings)?;
    Ok((controller, device))
}

/// Recognises the descriptors that the agent has given to a rank, by device and inode.
#[derive(Clone, Default)]
pub struct Roles {
    known: Vec<((u64, u64), Role)>,
    /// The far ends of silent sockets, which would look hung up without.
    kept: Vec<Arc<OwnedFd>>,
}

fn identity(file: impl AsFd) -> io::Result<(u64, u64)> {
    Ok(fstat(file).map(|status| (status.st_dev, status.st_ino))?)
}

impl Roles {
    pub fn add(&mut self, file: impl AsFd, role: Role) -> io::Result<()> {
        self.known.push((identity(file)?, role));
        Ok(())
    }

    pub fn keep(&mut self, file: OwnedFd) {
        self.kept.push(Arc::new(file));
    }

    pub fn find(&self, file: BorrowedFd<'_>) -> Option<Role> {
        let wanted = identity(file).ok()?;
        self.known.iter().find(|known| known.0 == wanted).map(|known| known.1)
    }
}
