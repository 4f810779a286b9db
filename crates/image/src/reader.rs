use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromZeros, IntoBytes};

use crate::header::{Header, MAGIC, VERSION};
use crate::{CHUNK_BYTES, Contents, DATA_START, Label};

/// Far above the description of any process.
pub(crate) const MAX_CONTENTS_BYTES: usize = 1 << 30;

/// Each completes "the image ...".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("is cut off: it has {found} of its {expected} bytes")]
    CutOff { found: u64, expected: u64 },
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("has format version {0}, and this Belay reads up to version {VERSION}")]
    TooNew(u64),
}

impl Error {
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Unreadable(error) if error.kind() == io::ErrorKind::NotFound)
    }

    /// False if the image may well be sound, and the fault lies with this machine or this Belay.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Unreadable(error) => !matches!(
                Errno::from_io_error(error),
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)
            ),
            Self::CutOff { .. } | Self::Damaged(_) => true,
            Self::TooNew(_) => false,
        }
    }
}

/// An image whose header and description are intact.
pub struct Image {
    pub file: File,
    pub contents: Contents,
}

impl Image {
    pub fn open(path: &Path, label: Label) -> Result<Self, Error> {
        let damaged = |what: &str| Error::Damaged(what.to_owned());
        let file = File::open(path)?;
        let found = file.metadata()?.len();
        if found < DATA_START {
            return Err(Error::CutOff { found, expected: DATA_START });
        }
        let mut header = Header::new_zeroed();
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        if header.magic != MAGIC || header.checksum != header.own_checksum() {
            return Err(damaged("its header does not match its checksum"));
        }
        if header.version != VERSION {
            return Err(Error::TooNew(header.version.get()));
        }
        let start = DATA_START.saturating_add(header.data_bytes.get());
        let expected = start.saturating_add(header.contents_bytes.get());
        if found < expected {
            return Err(Error::CutOff { found, expected });
        }
        let length = usize::try_from(header.contents_bytes.get()).ok();
        let length = length.filter(|&length| length <= MAX_CONTENTS_BYTES);
        let mut encoded = vec![0; length.ok_or_else(|| damaged("its description is too long"))?];
        file.read_exact_at(&mut encoded, start)?;
        let contents =
            Contents::decode(&encoded, header.contents_checksum.get(), label).map_err(damaged)?;
        Ok(Self { file, contents })
    }

    /// Checks the pages in the file.
    pub fn verify(&self) -> Result<(), Error> {
        let mut buffer = vec![0; CHUNK_BYTES];
        for (offset, &checksum) in (0..).step_by(CHUNK_BYTES).zip(&self.contents.checksums) {
            let left = usize::try_from(self.contents.data_bytes - offset).unwrap_or(CHUNK_BYTES);
            let chunk = &mut buffer[..left.min(CHUNK_BYTES)];
            self.file.read_exact_at(chunk, DATA_START + offset)?;
            if xxh3_64(chunk) != checksum {
                let position = DATA_START + offset;
                return Err(Error::Damaged(format!(
                    "the megabyte from byte {position} does not match its checksum"
                )));
            }
        }
        Ok(())
    }

    /// Reads the pages, unchecked, into page-aligned memory of their size.
    pub fn read_pages(&self, copy: &mut [u8]) -> io::Result<()> {
        // Past the page cache, where the file system allows.
        let _ = fcntl_setfl(&self.file, OFlags::DIRECT);
        let outcome = self.file.read_exact_at(copy, DATA_START);
        fcntl_setfl(&self.file, OFlags::empty())?;
        outcome
    }

    /// Whether `copy` is the same as this image's pages.
    pub fn matches(&self, copy: &[u8]) -> bool {
        copy.len() as u64 == self.contents.data_bytes
            && copy.chunks(CHUNK_BYTES).map(xxh3_64).eq(self.contents.checksums.iter().copied())
    }
}
