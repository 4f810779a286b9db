//! Takes the snapshot of a parked rank.

mod channels;
mod data;
mod descriptors;
mod fdinfo;
mod memory;
mod unnamed;

use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use belay_control::parked::{Instruction, Introduction};
use belay_control::{Problem, limits};
use belay_image::Writer;
use belay_image::process::{MappedFile, Process, Role, Segment, Stamp};

use self::data::Data;
pub(crate) use self::fdinfo::flags as open_flags;
use self::unnamed::UnnamedFiles;
use crate::Staging;
use crate::peer::Peer;
use crate::proc::Proc;

/// Why a rank was not saved. The cause completes "rank N cannot be saved: ...".
#[derive(Debug)]
pub struct Refusal {
    pub problem: Problem,
    /// The cause is likely to go away by itself.
    pub passing: bool,
}

impl Refusal {
    fn lasting(cause: String, hint: &str) -> Self {
        Self { problem: Problem::new(cause).hint(hint), passing: false }
    }

    fn passing(cause: String, hint: &str) -> Self {
        Self { passing: true, ..Self::lasting(cause, hint) }
    }
}

impl<E: Into<io::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        let error: io::Error = error.into();
        let problem = Problem::new(error.to_string());
        let problem = match error.kind() {
            io::ErrorKind::PermissionDenied => problem.hint(
                "the job directory must be writable, and the program must not make itself \
                 undumpable (PR_SET_DUMPABLE)",
            ),
            _ => Problem { hint: limits::remedy(&error).map(Into::into), ..problem },
        };
        Self { problem, passing: false }
    }
}

/// What the agent knows about the things that a rank holds.
pub struct Surroundings<'a> {
    pub role_of: &'a dyn Fn(BorrowedFd<'_>) -> Option<Role>,
    /// Files here are Belay's own, and left out of the image.
    pub journal: &'a Path,
    /// Files here do not outlast the agent, so their contents are saved.
    pub scratch: &'a Path,
    /// Those that the rank has opened.
    pub segments: &'a [OpenSegment],
}

/// Memory that the rank may share with others, all of which are then parked.
pub struct OpenSegment {
    pub segment: Segment,
    pub file: Arc<fs::File>,
    /// Whether its contents go into this rank's image.
    pub is_kept: bool,
}

impl Surroundings<'_> {
    fn is_ours(&self, name: &OsStr) -> bool {
        name.as_bytes().starts_with(b"/memfd:belay-") || Path::new(name).starts_with(self.journal)
    }

    fn is_fleeting(&self, name: &OsStr) -> bool {
        let nscd = ["/var/cache/nscd", "/var/db/nscd", "/var/lib/nscd", "/run/nscd"].map(Path::new);
        nscd.iter().chain([&self.scratch]).any(|directory| Path::new(name).starts_with(directory))
    }
}

/// What an image assumes about the other ranks, to be checked once all have been taken.
#[derive(Debug, Default)]
pub struct Assumptions {
    /// Files that it will open again, with their inodes.
    pub named: Vec<(PathBuf, u64)>,
    /// Files whose pages it leaves out.
    pub unchanged: Vec<(PathBuf, Stamp)>,
    /// Parts of files whose contents it saved, so that ranks may share them only to read.
    pub private: Vec<Claim>,
}

#[derive(Debug)]
pub struct Claim {
    pub name: PathBuf,
    /// Device and inode.
    pub file: (u64, u64),
    pub bytes: Range<u64>,
    pub is_writable: bool,
}

impl Claim {
    /// Whether two ranks with these claims on one file would miss each other's writes.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.is_writable || other.is_writable)
            && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }
}

/// A rank that waits for instructions. Dropping this lets it go on.
pub struct ParkedRank {
    peer: Peer,
    process: Proc,
    introduction: Introduction,
}

impl ParkedRank {
    pub fn greet(connection: OwnedFd, process: Proc) -> io::Result<Self> {
        let peer = Peer(connection);
        let (introduction, _) = peer.hear()?;
        Ok(Self { peer, process, introduction })
    }

    /// How long the rank had already spent parking its threads.
    pub fn parking_time(&self) -> Duration {
        Duration::from_nanos(self.introduction.parking_nanoseconds)
    }

    /// Copies the rank into `staging`. What does not fit there goes to `writer` first.
    pub fn capture(
        &self,
        surroundings: &Surroundings<'_>,
        staging: &mut Staging,
        writer: &mut Writer,
    ) -> Result<(Process, Assumptions), Refusal> {
        let mut description = Description {
            rank: self,
            surroundings,
            process: self.describe_process()?,
            assumptions: Assumptions::default(),
            unnamed: UnnamedFiles::default(),
            data: Data::new(self.process)?,
        };
        let directory = description.process.working_directory.clone().into();
        let inode = fs::metadata(self.process.path("cwd"))?.ino();
        description.assumptions.named.push((directory, inode));
        description.add_descriptors()?;
        description.add_memory()?;
        let Description { mut process, mut assumptions, unnamed, mut data, .. } = description;
        process.unnamed_files = unnamed.save(surroundings.segments, &mut data, &mut assumptions)?;
        process.segments = unnamed::save_segments(surroundings.segments, &mut data)?;
        let stamped = |file: &MappedFile| Some((file.path.clone().into(), file.stamp?));
        assumptions.unchanged = process.files.iter().filter_map(stamped).collect();
        data.transfer(&self.peer, staging, writer)?;
        Ok((process, assumptions))
    }

    fn describe_process(&self) -> Result<Process, Refusal> {
        let process = self.process;
        if let Some(child) = process.children()?.first() {
            let name = child.text("comm").unwrap_or_default();
            return Err(Refusal::passing(
                format!("it has a child process ({}, pid {})", name.trim_end(), child.0),
                "checkpoints go on once the program has waited for its children",
            ));
        }
        let (working_directory, is_deleted) = process.link("cwd")?;
        if is_deleted {
            return Err(Refusal::passing(
                format!("its working directory {} has been removed", working_directory.display()),
                "checkpoints go on once the program has left it",
            ));
        }
        // The heap's start is listed twice, to make a place for its break, which `stat` lacks.
        let mut landmarks = process.statistics([26, 27, 45, 46, 47, 47, 28, 48, 49, 50, 51])?;
        landmarks[5] = self.introduction.heap_break;
        Ok(Process {
            executable: process.link("exe")?.0,
            arguments: fs::read(process.path("cmdline"))?,
            working_directory,
            believed_id: self.introduction.believed_id,
            entry: self.introduction.entry,
            landmarks,
            auxiliary_vector: fs::read(process.path("auxv"))?,
            ..Process::default()
        })
    }
}

impl Drop for ParkedRank {
    fn drop(&mut self) {
        // Hanging up says the same, but only once a child that is being started lets go too.
        let _ = self.peer.tell(&Instruction::Resume, &[]);
    }
}

/// A process's description while it is being put together.
struct Description<'a> {
    rank: &'a ParkedRank,
    surroundings: &'a Surroundings<'a>,
    process: Process,
    assumptions: Assumptions,
    unnamed: UnnamedFiles,
    data: Data,
}
