//! The format of a rank's image: a fixed header, the saved pages, and a description of the process.

#![forbid(unsafe_code)]

mod header;
pub mod process;
mod reader;
mod writer;

use std::ops::Range;

pub use reader::{Error, Image};
use serde::{Deserialize, Serialize};
pub use writer::Writer;

pub const PAGE_BYTES: u64 = 4096;
/// The pages are checksummed in chunks of this size.
pub const CHUNK_BYTES: usize = 1 << 20;
/// Where the pages start in the file.
pub const DATA_START: u64 = PAGE_BYTES;

/// All that follows the pages.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub label: Label,
    pub process: process::Process,
    pub data_bytes: u64,
    checksums: Vec<u64>,
    /// Stretches of the data that are all zeros, in order. They take no room on disk.
    pub zeros: Vec<Range<u64>>,
}

/// Which snapshot an image holds, so that one in the wrong place is noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub job: u64,
    pub epoch: u32,
    pub rank: u32,
}
