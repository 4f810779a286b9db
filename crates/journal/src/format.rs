//! The stored form of the journal, which `docs/files.md` specifies.

use std::fmt;

use belay_control::{Epoch, Rank};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::facts::Facts;
use crate::path::PATH_BYTES;

pub const VERSION: u32 = 1;
pub const SEGMENT_MAGIC: [u8; 8] = *b"BELAYUND";
pub const RECORD_MAGIC: [u8; 4] = *b"undo";

pub const PREAMBLE_BYTES: u64 = size_of::<Preamble>() as u64;
pub const HEADER_BYTES: usize = size_of::<Header>();
/// A header and its two paths.
pub const MAX_HEAD_BYTES: usize = HEADER_BYTES + 2 * PATH_BYTES;
/// The most data in one record.
pub const MAX_DATA_BYTES: usize = 256 << 10;

/// Names an agent and its processes. It is random, since nodes' numbers change at a resume.
pub type Author = u32;

/// The name of a file in the journal's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Member {
    /// The records of the changes that follow an epoch's cut.
    Segment(Epoch),
    /// A hard link that keeps one of the job's files, numbered by a position in the segment.
    Held(Epoch, u64),
}

impl Member {
    pub fn parse(name: &[u8]) -> Option<Self> {
        let name = str::from_utf8(name).ok()?;
        if let Some(epoch) = name.strip_suffix(".undo") {
            return epoch.parse().ok().map(Self::Segment);
        }
        let (epoch, number) = name.strip_suffix(".held")?.split_once('-')?;
        Some(Self::Held(epoch.parse().ok()?, number.parse().ok()?))
    }

    pub fn epoch(self) -> Epoch {
        let (Self::Segment(epoch) | Self::Held(epoch, _)) = self;
        epoch
    }
}

impl fmt::Display for Member {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(epoch) => write!(out, "{epoch}.undo"),
            Self::Held(epoch, number) => write!(out, "{epoch}-{number}.held"),
        }
    }
}

/// The start of a segment.
#[derive(FromBytes, Immutable, IntoBytes, PartialEq)]
#[repr(C)]
pub struct Preamble {
    pub magic: [u8; 8],
    pub version: u32,
    /// The epoch of the segment before, so that its loss is noticed.
    pub previous: Epoch,
    checksum: u64,
}

impl Preamble {
    pub fn new(epoch: Epoch, previous: Epoch) -> Self {
        let checksum = xxh3_64([VERSION, epoch, previous].as_bytes());
        Self { magic: SEGMENT_MAGIC, version: VERSION, previous, checksum }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u32)]
pub enum Kind {
    /// Follows the last record, to say how much is durable. The next record overwrites it.
    End = 1,
    /// The file had the size, mode and time in `facts`.
    State = 2,
    /// The file held the record's data at `offset`.
    Bytes = 3,
    /// The file held `length` zeros at `offset`.
    Zeros = 4,
    /// Nothing had this name.
    Create = 5,
    /// The name belonged to the file in `facts`. The second path is a symbolic link's content.
    Remove = 6,
    /// The file in `facts` moves from the first path to the second.
    Rename = 7,
    /// The file in `facts`, at the first path, swaps with the file `other` at the second.
    Exchange = 8,
    /// The file is mapped, so it may change from now on without a record.
    Map = 9,
    /// The data is a `Sighting` that the table had no more room for.
    Sighting = 10,
}

/// The start of a record. Two paths and the data follow.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct Header {
    magic: [u8; 4],
    pub kind: Kind,
    /// Of the rest of the header and the paths, seeded with the record's position.
    checksum: u64,
    pub data_checksum: u64,
    /// How much of the segment had been synced when this was written.
    pub durable: u64,
    pub offset: u64,
    pub length: u64,
    /// The number of the [`Member::Held`] link to the file, or zero.
    pub held: u64,
    pub other: u64,
    pub facts: Facts,
    pub author: Author,
    pub rank: Rank,
    pub data_bytes: u32,
    path_bytes: [u16; 2],
}

const CHECKSUM: std::ops::Range<usize> = 8..16;

impl Header {
    pub fn new(kind: Kind, facts: Facts) -> Self {
        Self {
            magic: RECORD_MAGIC,
            kind,
            checksum: 0,
            data_checksum: 0,
            durable: 0,
            offset: 0,
            length: 0,
            held: 0,
            other: 0,
            facts,
            author: 0,
            rank: 0,
            data_bytes: 0,
            path_bytes: [0; 2],
        }
    }

    /// The part of a record at `position` that comes before its data.
    pub fn encode<'a>(
        mut self,
        position: u64,
        paths: [&[u8]; 2],
        data: &[u8],
        buffer: &'a mut [u8; MAX_HEAD_BYTES],
    ) -> &'a [u8] {
        self.path_bytes = paths.map(|path| path.len().try_into().expect("paths are short"));
        self.data_bytes = data.len().try_into().expect("data comes in pieces");
        self.data_checksum = xxh3_64(data);
        let mut end = 0;
        for part in [self.as_bytes(), paths[0], paths[1]] {
            buffer[end..end + part.len()].copy_from_slice(part);
            end += part.len();
        }
        let checksum = xxh3_64_with_seed(&buffer[CHECKSUM.end..end], self.seed(position));
        buffer[CHECKSUM].copy_from_slice(checksum.as_bytes());
        &buffer[..end]
    }

    /// The header and paths at the start of `bytes`, if they are whole and belong at `position`.
    pub fn decode(position: u64, bytes: &[u8]) -> Option<(Self, [&[u8]; 2])> {
        let (header, rest) = Self::try_read_from_prefix(bytes).ok()?;
        let (first, rest) = rest.split_at_checked(header.path_bytes[0].into())?;
        let second = rest.get(..header.path_bytes[1].into())?;
        let covered = &bytes[CHECKSUM.end..header.head_bytes()];
        let sound = header.magic == RECORD_MAGIC
            && header.checksum == xxh3_64_with_seed(covered, header.seed(position));
        sound.then_some((header, [first, second]))
    }

    pub fn head_bytes(&self) -> usize {
        HEADER_BYTES + usize::from(self.path_bytes[0]) + usize::from(self.path_bytes[1])
    }

    fn seed(&self, position: u64) -> u64 {
        position << 8 | self.kind as u64
    }
}
