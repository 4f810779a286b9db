//! An image as a stream, for copying it: the description, then the pages that are not all zeros.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_setfl};
use xxhash_rust::xxh3::xxh3_64;

use crate::reader::MAX_CONTENTS_BYTES;
use crate::{CHUNK_BYTES, Contents, DATA_START, Image, Label, PAGE_BYTES, Writer};

const BATCH_BYTES: usize = 4 * CHUNK_BYTES;

/// Aligned memory, for direct I/O.
struct Batch(Vec<u8>);

impl Batch {
    fn new() -> Self {
        Self(vec![0; BATCH_BYTES + size(PAGE_BYTES)])
    }

    fn first(&mut self, bytes: usize) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(size(PAGE_BYTES));
        &mut self.0[start..][..bytes]
    }
}

fn size(bytes: u64) -> usize {
    usize::try_from(bytes).expect("addresses have 64 bits")
}

impl Contents {
    /// The first stretch of `window` that is not all zeros.
    fn first_written(&self, window: Range<u64>) -> Option<Range<u64>> {
        let (mut start, end) = (window.start, window.end.min(self.data_bytes));
        let mut zeros =
            self.zeros[self.zeros.partition_point(|zeros| zeros.end <= start)..].iter().peekable();
        if let Some(skipped) = zeros.next_if(|zeros| zeros.start <= start) {
            start = skipped.end;
        }
        Some(start..zeros.next().map_or(end, |zeros| zeros.start.min(end)))
            .filter(|stretch| !stretch.is_empty())
    }
}

pub struct Packed {
    image: Image,
    head: io::Cursor<Vec<u8>>,
    batch: Batch,
    unread: Range<usize>,
    position: u64,
}

impl Image {
    pub fn pack(self) -> io::Result<Packed> {
        let encoded = postcard::to_stdvec(&self.contents).map_err(io::Error::other)?;
        let prefix = [encoded.len() as u64, xxh3_64(&encoded)].map(u64::to_le_bytes);
        let head = io::Cursor::new([prefix.as_flattened(), &encoded].concat());
        // Past the page cache, where the file system allows.
        let _ = fcntl_setfl(&self.file, OFlags::DIRECT);
        Ok(Packed { image: self, head, batch: Batch::new(), unread: 0..0, position: 0 })
    }
}

impl BufRead for Packed {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if !self.head.fill_buf()?.is_empty() {
            return self.head.fill_buf();
        }
        if self.unread.is_empty()
            && let Some(next) = self.image.contents.first_written(self.position..u64::MAX)
        {
            let bytes = size(next.end - next.start).min(BATCH_BYTES);
            self.image.file.read_exact_at(self.batch.first(bytes), DATA_START + next.start)?;
            (self.unread, self.position) = (0..bytes, next.start + bytes as u64);
        }
        Ok(&self.batch.first(self.unread.end)[self.unread.start..])
    }

    fn consume(&mut self, bytes: usize) {
        if self.unread.is_empty() { self.head.consume(bytes) } else { self.unread.start += bytes }
    }
}

impl Read for Packed {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let bytes = self.fill_buf()?.read(target)?;
        self.consume(bytes);
        Ok(bytes)
    }
}

/// The description at the head of a [`Packed`] image.
pub struct Unpacker(Contents);

fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {what}"))
}

impl Unpacker {
    pub fn new(source: &mut impl Read, label: Label) -> io::Result<Self> {
        let mut prefix = [[0; 8]; 2];
        source.read_exact(prefix.as_flattened_mut())?;
        let [length, checksum] = prefix.map(u64::from_le_bytes);
        if length > MAX_CONTENTS_BYTES as u64 {
            return Err(damaged("its description is too long"));
        }
        let mut encoded = vec![0; size(length)];
        source.read_exact(&mut encoded)?;
        Contents::decode(&encoded, checksum, label).map(Self).map_err(damaged)
    }

    /// About how much room the copy will take.
    pub fn bytes(&self) -> u64 {
        self.0.written_bytes()
    }

    /// Makes a durable copy from the rest of `source`, checking every page on the way.
    pub fn unpack(self, source: &mut impl Read, writer: &mut Writer) -> io::Result<()> {
        let (contents, mut batch) = (self.0, Batch::new());
        for start in (0..contents.data_bytes).step_by(BATCH_BYTES) {
            let end = contents.data_bytes.min(start + BATCH_BYTES as u64);
            let (pages, mut filled) = (batch.first(size(end - start)), 0);
            while let Some(next) = contents.first_written(start + filled as u64..end) {
                pages[filled..size(next.start - start)].fill(0);
                filled = size(next.end - start);
                source.read_exact(&mut pages[size(next.start - start)..filled])?;
            }
            pages[filled..].fill(0);
            writer.append(pages)?;
        }
        if writer.checksums != contents.checksums {
            return Err(damaged("its pages do not match their checksums"));
        }
        writer.finish(contents.label, &contents.process).map(drop)
    }
}
