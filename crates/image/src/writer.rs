use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::{OFlags, fcntl_setfl};
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;

use crate::header::Header;
use crate::process::Process;
use crate::{CHUNK_BYTES, Contents, DATA_START, Label};

/// Shorter runs of zeros are not worth a write of their own on either side.
const ZERO_BLOCK_BYTES: usize = 64 << 10;
const WRITE_BYTES: usize = 16 * CHUNK_BYTES;

/// Writes an image. The file is made at the first write, so making a writer never waits.
pub struct Writer {
    path: PathBuf,
    file: Option<File>,
    data_bytes: u64,
    pub(crate) checksums: Vec<u64>,
    zeros: Vec<Range<u64>>,
    has_failed: bool,
}

impl Writer {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            file: None,
            data_bytes: 0,
            checksums: Vec::new(),
            zeros: Vec::new(),
            has_failed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.data_bytes == 0
    }

    /// Whether pages could not be written.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    fn file(&mut self) -> io::Result<&File> {
        if self.file.is_none() {
            let file =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(&self.path)?;
            // Direct I/O costs a tenth of the processor time and spares the page cache. A file
            // system that refuses it gets ordinary writes.
            let _ = fcntl_setfl(&file, OFlags::DIRECT);
            self.file = Some(file);
        }
        Ok(self.file.as_ref().expect("it was just opened"))
    }

    /// Adds whole pages from page-aligned memory. Only the last call may end inside a chunk.
    pub fn append(&mut self, data: &[u8]) -> io::Result<()> {
        assert!(self.data_bytes.is_multiple_of(CHUNK_BYTES as u64));
        for batch in data.chunks(WRITE_BYTES) {
            self.checksums.extend(batch.chunks(CHUNK_BYTES).map(xxh3_64));
            let mut unwritten = 0;
            for (index, block) in batch.chunks(ZERO_BLOCK_BYTES).enumerate() {
                if block == &[0; ZERO_BLOCK_BYTES][..block.len()] {
                    let start = index * ZERO_BLOCK_BYTES;
                    self.write(&batch[unwritten..start])?;
                    self.skip(block.len() as u64);
                    unwritten = start + block.len();
                }
            }
            self.write(&batch[unwritten..])?;
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let position = DATA_START + self.data_bytes;
        self.data_bytes += bytes.len() as u64;
        let written = self.file().and_then(|file| file.write_all_at(bytes, position));
        written.inspect_err(|_| self.has_failed = true)
    }

    fn skip(&mut self, bytes: u64) {
        let end = self.data_bytes + bytes;
        match self.zeros.last_mut() {
            Some(last) if last.end == self.data_bytes => last.end = end,
            _ => self.zeros.push(self.data_bytes..end),
        }
        self.data_bytes = end;
    }

    /// Makes the image durable, and returns how many bytes it takes.
    pub fn finish(&mut self, label: Label, process: &Process) -> io::Result<u64> {
        let contents = Contents {
            label,
            process,
            data_bytes: self.data_bytes,
            checksums: std::mem::take(&mut self.checksums),
            zeros: std::mem::take(&mut self.zeros),
        };
        let encoded = postcard::to_stdvec(&contents).map_err(io::Error::other)?;
        let file = self.file()?;
        fcntl_setfl(file, OFlags::empty())?;
        file.write_all_at(&encoded, DATA_START + contents.data_bytes)?;
        file.write_all_at(Header::new(contents.data_bytes, &encoded).as_bytes(), 0)?;
        file.sync_all()?;
        self.path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())?;
        Ok(DATA_START + contents.written_bytes() + encoded.len() as u64)
    }
}
