//! Copies and checksums whole files, without reading their holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use xxhash_rust::xxh3::Xxh3;

use crate::format::MAX_DATA_BYTES;

const BLOCK_BYTES: usize = 4096;

/// The parts that hold data, widened to whole blocks.
fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (size, block) = (file.metadata()?.len(), BLOCK_BYTES as u64);
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < size {
        let (start, end) = match seek(file, SeekFrom::Data(offset)) {
            Ok(start) => (start, seek(file, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => break,
            Err(_) => (offset, size),
        };
        offset = end.next_multiple_of(block).min(size);
        extents.push(start - start % block..offset);
    }
    Ok(extents)
}

/// Fills the empty file `to`.
pub fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    for Range { start, end } in extents(from)? {
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end.saturating_sub(start)), &mut to)?;
    }
    to.set_len(from.metadata()?.len())
}

/// Of the size and of each block that is not all zeros, so it does not matter which are holes.
pub fn checksum(file: &File) -> io::Result<u64> {
    let mut hasher = Xxh3::with_seed(file.metadata()?.len());
    let mut buffer = vec![0; MAX_DATA_BYTES];
    for extent in extents(file)? {
        for start in extent.clone().step_by(MAX_DATA_BYTES) {
            let left = usize::try_from(extent.end - start).unwrap_or(usize::MAX);
            let data = &mut buffer[..left.min(MAX_DATA_BYTES)];
            file.read_exact_at(data, start)?;
            for (block, offset) in data.chunks(BLOCK_BYTES).zip((start..).step_by(BLOCK_BYTES)) {
                if block != &[0; BLOCK_BYTES][..block.len()] {
                    hasher.update(&offset.to_le_bytes());
                    hasher.update(block);
                }
            }
        }
    }
    Ok(hasher.digest())
}
