//! All that a step of a batch script has printed, for a later allocation to print again.
//!
//! A requeue empties Slurm's output file, `> log` is opened anew, and a pipe has a new reader. Only
//! a file that is appended to may still hold the text, so each record says where its text went.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use belay_control::Rank;
use belay_control::node::Stream;
use rustix::fs::{OFlags, fcntl_getfl};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Position;
use super::sink::{self, Span};
use crate::directory::records::private_file;

const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Clone, Copy)]
pub enum Kind {
    /// A rank's output, up to the position.
    Output,
    /// One of Belay's own.
    Message,
    /// Half a line from the position on, which had not been shown when a checkpoint committed.
    Held,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    /// Filled in once the text is written.
    span: [U64; 2],
    checksum: U64,
    about: About,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct About {
    kind: u8,
    stream: u8,
    rank: U32,
    position: [U64; 2],
    length: U32,
}

impl About {
    fn checksum(&self, text: &[u8]) -> U64 {
        xxh3_64_with_seed(text, xxh3_64(self.as_bytes())).into()
    }
}

/// For each rank and stream: how far it has been shown, and the half line that follows.
pub type Remains = BTreeMap<(Rank, usize), (Position, Vec<u8>)>;

pub struct Transcript {
    file: Arc<File>,
    end: u64,
}

/// A record whose text is on its way out.
pub struct Receipt(Arc<File>, u64);

impl Receipt {
    pub fn sign(&self, span: Span) {
        let _ = self.0.write_all_at([span.start, span.end].map(U64::new).as_bytes(), self.1);
    }
}

impl Transcript {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = private_file().read(true).open(path)?;
        Ok(Self { end: file.metadata()?.len(), file: Arc::new(file) })
    }

    pub(super) fn add(
        &mut self,
        kind: Kind,
        (rank, stream): (Rank, Stream),
        position: Position,
        text: &[u8],
    ) -> io::Result<Receipt> {
        let about = About {
            kind: kind as u8,
            stream: stream as u8,
            rank: rank.into(),
            position: [position.lines, position.bytes].map(U64::new),
            length: u32::try_from(text.len()).map_err(io::Error::other)?.into(),
        };
        let header = Header { span: [U64::ZERO; 2], checksum: about.checksum(text), about };
        self.file.write_all_at(&[header.as_bytes(), text].concat(), self.end)?;
        let receipt = Receipt(self.file.clone(), self.end);
        self.end += HEADER_BYTES + text.len() as u64;
        Ok(receipt)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// Prints whatever the two streams have lost, and drops a torn tail.
    pub fn replay(path: &Path) -> io::Result<Remains> {
        let Self { file, end } = Self::open(path)?;
        let mut holders = super::STREAMS.map(Holder::of);
        let (mut reader, mut at, mut remains) = (io::BufReader::new(&*file), 0, Remains::new());
        while let Some((header, text)) = read_record(&mut reader, end - at)? {
            let (About { kind, rank, position, .. }, index) =
                (&header.about, header.about.stream & 1);
            let (index, receipt) = (usize::from(index), Receipt(file.clone(), at));
            at += HEADER_BYTES + text.len() as u64;
            let position = Position { lines: position[0].get(), bytes: position[1].get() };
            if *kind == Kind::Held as u8 {
                remains.insert((rank.get(), index), (position, text));
                continue;
            }
            if *kind == Kind::Output as u8 {
                remains.insert((rank.get(), index), (position, Vec::new()));
            }
            // What follows a gap is printed again too, to keep the order.
            holders[index]
                .take_if(|it| !it.holds(header.span[0].get()..header.span[1].get(), &text));
            if holders[index].is_none() {
                match sink::write(super::STREAMS[index], &text) {
                    Ok(span) => receipt.sign(span),
                    Err(rustix::io::Errno::PIPE) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        file.set_len(at)?;
        Ok(remains)
    }
}

fn read_record(reader: &mut impl Read, left: u64) -> io::Result<Option<(Header, Vec<u8>)>> {
    let Some(room) = left.checked_sub(HEADER_BYTES) else { return Ok(None) };
    let mut header = Header::new_zeroed();
    reader.read_exact(header.as_mut_bytes())?;
    let mut text = Vec::new();
    reader.take(room.min(header.about.length.get().into())).read_to_end(&mut text)?;
    Ok((header.checksum == header.about.checksum(&text)).then_some((header, text)))
}

/// A file that a stream appends to, as it was before the replay.
struct Holder {
    file: File,
    bytes: u64,
}

impl Holder {
    fn of(stream: Stream) -> Option<Self> {
        let descriptor = sink::descriptor(stream);
        let bytes = sink::size(stream)?;
        fcntl_getfl(descriptor).ok()?.contains(OFlags::APPEND).then_some(())?;
        Some(Self {
            file: File::open(format!("/proc/self/fd/{}", descriptor.as_raw_fd())).ok()?,
            bytes,
        })
    }

    /// The span is longer than the text if others wrote at the same time.
    fn holds(&self, span: Span, text: &[u8]) -> bool {
        let length = span.end.min(self.bytes).saturating_sub(span.start);
        let mut found = vec![0; usize::try_from(length).unwrap_or(0)];
        self.file.read_exact_at(&mut found, span.start).is_ok()
            && memchr::memmem::find(&found, text).is_some()
    }
}
