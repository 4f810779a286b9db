//! The format of a rank's image: a fixed header, the saved pages, and a description of the process.

#![forbid(unsafe_code)]

mod header;
mod packed;
pub mod process;
mod reader;
mod writer;

use std::ops::Range;

pub use packed::{Packed, Unpacker};
pub use reader::{Error, Image};
use serde::{Deserialize, Serialize};
pub use writer::Writer;
use xxhash_rust::xxh3::xxh3_64;

pub const PAGE_BYTES: u64 = 4096;
/// The pages are checksummed in chunks of this size.
pub const CHUNK_BYTES: usize = 1 << 20;
/// Where the pages start in the file.
pub const DATA_START: u64 = PAGE_BYTES;

/// All that follows the pages.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents<P = process::Process> {
    pub label: Label,
    pub process: P,
    pub data_bytes: u64,
    checksums: Vec<u64>,
    /// Stretches of the data that are all zeros, in order. They take no room on disk.
    pub zeros: Vec<Range<u64>>,
}

impl<P> Contents<P> {
    fn written_bytes(&self) -> u64 {
        self.data_bytes - self.zeros.iter().map(|zeros| zeros.end - zeros.start).sum::<u64>()
    }
}

impl Contents {
    fn decode(encoded: &[u8], checksum: u64, label: Label) -> Result<Self, &'static str> {
        let contents: Self = Some(encoded)
            .filter(|encoded| checksum == xxh3_64(encoded))
            .and_then(|encoded| postcard::from_bytes(encoded).ok())
            .ok_or("its description does not match its checksum")?;
        if contents.label != label {
            return Err("it belongs to another job, checkpoint or rank");
        }
        Ok(contents)
    }
}

/// Which snapshot an image holds, so that one in the wrong place is noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub job: u64,
    pub epoch: u32,
    pub rank: u32,
}
