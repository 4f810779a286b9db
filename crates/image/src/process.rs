//! What the kernel holds for a process that the process cannot keep in its own memory.
//!
//! These types are the stored format: changing one needs a new version and a migration.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub executable: OsString,
    /// As in `/proc/PID/cmdline`.
    pub arguments: Vec<u8>,
    pub working_directory: OsString,
    /// How much of the job's standard input the rank had taken.
    pub input_offset: u64,
    /// The process id that the program knows, which is its first.
    pub believed_id: i32,
    pub has_finalised: bool,
    /// The directories and links that its wrapper script had made before starting it.
    pub made_by_script: Vec<OsString>,
    /// If its script has a [`Role::Tee`]: the descriptor and offset of each of that one's files.
    pub tee_offsets: Option<Vec<(i32, u64)>>,
    /// Where the restorer hands over to the rank library.
    pub entry: u64,
    /// The addresses that `PR_SET_MM_MAP` takes, in its order.
    pub landmarks: [u64; 11],
    pub auxiliary_vector: Vec<u8>,
    pub processor: Processor,
    pub vdso: Vdso,
    pub mappings: Vec<Mapping>,
    pub files: Vec<MappedFile>,
    pub unnamed_files: Vec<UnnamedFile>,
    /// Those that this image holds for all their users.
    pub segments: Vec<(Segment, SavedFile)>,
    pub pipes: Vec<Pipe>,
    pub socket_pairs: Vec<SocketPair>,
    pub opens: Vec<Open>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Processor {
    /// Of the processor on which the program started, and chose its code paths.
    pub instruction_sets: BTreeSet<String>,
    /// Of the one that took the snapshot.
    pub registers: Vec<RegisterSet>,
}

/// Where `XSAVE` puts one of its components.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegisterSet {
    pub index: u32,
    pub start: u32,
    pub end: u32,
}

/// The pages that the kernel lends to every process.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vdso {
    /// The data pages and the code, by their names in `/proc/PID/maps`.
    pub parts: Vec<(OsString, Range<u64>)>,
    pub code: Vec<u8>,
}

/// Saved bytes: where they belong, in memory or in a file, and where they are in the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub position: u64,
    pub length: u64,
    pub offset: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub addresses: Range<u64>,
    pub protection: i32,
    /// For `mmap`.
    pub flags: i32,
    pub backing: Backing,
    /// For `madvise`.
    pub advice: Vec<i32>,
    pub is_locked: bool,
    pub saved: Vec<Extent>,
    /// Pages that `MADV_GUARD_INSTALL` makes fault.
    pub guards: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Backing {
    Anonymous,
    File { index: usize, offset: u64, is_writable: bool },
    Unnamed { index: usize, offset: u64 },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MappedFile {
    pub path: OsString,
    /// Present if the image relies on the file's contents, as it does on a library's.
    pub stamp: Option<Stamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub bytes: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
    /// Of the whole file, unless it is large and holds no code.
    pub checksum: Option<u64>,
}

/// A deleted file, a memfd or anonymous shared memory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum UnnamedFile {
    Own(SavedFile),
    /// Its contents are in the image of one of its users.
    Segment {
        id: u64,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedFile {
    pub bytes: u64,
    pub saved: Vec<Extent>,
}

/// Memory that the MPI shares between ranks of one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    /// Random, since the ranks of several nodes may come to share one.
    pub id: u64,
    /// Until the MPI removes it.
    pub name: Option<Vec<u8>>,
    /// The ranks that have opened it.
    pub users: BTreeSet<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Pipe {
    pub capacity: usize,
    pub unread: Vec<u8>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketPair {
    pub kind: u32,
    /// The messages waiting at each end.
    pub unread: [Vec<Vec<u8>>; 2],
}

/// An open file description, which duplicated descriptors share.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub descriptors: Vec<Descriptor>,
    /// From `F_GETFL`.
    pub flags: u32,
    pub offset: u64,
    pub locks: Vec<Lock>,
    pub object: Object,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Descriptor {
    pub number: i32,
    pub closes_on_exec: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Object {
    Agent(Role),
    Path(OsString),
    Unnamed {
        index: usize,
    },
    /// The flags say which end.
    Pipe {
        index: usize,
    },
    SocketPair {
        index: usize,
        end: usize,
    },
    /// Neither bound nor connected.
    Socket {
        family: u16,
        kind: u32,
        protocol: u32,
    },
    Event {
        count: u64,
        is_semaphore: bool,
    },
    Timer {
        clock: u32,
        left: Duration,
        interval: Duration,
        ticks: u64,
    },
    Signals {
        mask: u64,
    },
    Epoll {
        watches: Vec<Watch>,
    },
}

/// A descriptor that the agent gives to a rank, and gives anew to a restored one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Stdin,
    Stdout,
    Stderr,
    Lifeline,
    Pmi1,
    Pmix,
    /// The pipe to a `tee` in the wrapper script.
    Tee,
    Segment {
        id: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub descriptor: i32,
    pub events: u32,
    pub data: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub kind: LockKind,
    pub is_exclusive: bool,
    pub start: u64,
    /// Zero reaches the end of the file.
    pub length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LockKind {
    Flock,
    Posix,
    OpenFile,
}
