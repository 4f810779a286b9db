//! All that a step of a batch script has printed, for a later allocation to print again.
//!
//! A requeue empties Slurm's output file, `> log` is opened anew, and a pipe has a new reader. Only
//! a file that is appended to may still hold the text, so each record says where its text went.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use belay_control::Rank;
use belay_control::node::Stream;
use rustix::fs::{OFlags, fcntl_getfl};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::echo::{self, Echo};
use super::sink::{self, Span};
use super::{Position, STREAMS};
use crate::directory::records::private_file;

const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Clone, Copy, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// A rank's output, up to the position.
    Output,
    /// One of Belay's own.
    Message,
    /// Half a line from the position on, which had not been shown when a checkpoint committed.
    Held,
    /// The path of a file that the reader appends to. The span is where the output begins there.
    Echo,
}

#[derive(Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
struct Header {
    /// Filled in once the text is written.
    span: [U64; 2],
    checksum: U64,
    about: About,
}

#[derive(Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
struct About {
    kind: Kind,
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
        source: (Rank, Stream),
        position: Position,
        text: &[u8],
    ) -> io::Result<Receipt> {
        // By now the reader has had time to open its files.
        if self.end == 0 {
            for (path, size) in echo::appended_files() {
                let (source, path) = ((0, Stream::Stdout), path.as_os_str().as_bytes());
                self.append(Kind::Echo, source, Position::default(), path)?.sign(size..size);
            }
        }
        self.append(kind, source, position, text)
    }

    fn append(
        &mut self,
        kind: Kind,
        (rank, stream): (Rank, Stream),
        position: Position,
        text: &[u8],
    ) -> io::Result<Receipt> {
        let about = About {
            kind,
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
        let (mut reader, mut at) = (io::BufReader::new(&*file), 0);
        let mut replay = Replay {
            holders: STREAMS.map(Holder::of),
            is_merged: sink::are_one(),
            echoes: Vec::new(),
            remains: Remains::new(),
        };
        while let Some((header, text)) = read_record(&mut reader, end - at)? {
            let receipt = Receipt(file.clone(), at);
            at += HEADER_BYTES + text.len() as u64;
            replay.take(&header, text, receipt)?;
        }
        file.set_len(at)?;
        for (echo, receipt) in replay.echoes {
            if echo.had_any() { echo.take_back()? } else { receipt.sign(echo.size..echo.size) }
        }
        Ok(replay.remains)
    }
}

struct Replay {
    holders: [Option<Holder>; 2],
    is_merged: bool,
    echoes: Vec<(Echo, Receipt)>,
    remains: Remains,
}

impl Replay {
    fn take(&mut self, header: &Header, text: Vec<u8>, receipt: Receipt) -> io::Result<()> {
        let About { kind, stream, rank, position: [lines, bytes], .. } = header.about;
        let (source, span) =
            ((rank.get(), usize::from(stream & 1)), header.span[0].get()..header.span[1].get());
        let position = Position { lines: lines.get(), bytes: bytes.get() };
        match kind {
            Kind::Held => drop(self.remains.insert(source, (position, text))),
            Kind::Echo => {
                let echo = Echo::open(Path::new(OsStr::from_bytes(&text)), span.start);
                self.echoes.extend(echo.ok().map(|echo| (echo, receipt)));
            }
            Kind::Output => {
                self.remains.insert(source, (position, Vec::new()));
                self.print(STREAMS[source.1], &text, span, &receipt)?;
            }
            Kind::Message => self.print(Stream::Stderr, &text, span, &receipt)?,
        }
        Ok(())
    }

    fn print(
        &mut self,
        stream: Stream,
        text: &[u8],
        span: Span,
        receipt: &Receipt,
    ) -> io::Result<()> {
        // What follows a gap is printed again too, to keep the order.
        let holder = &mut self.holders[stream as usize];
        holder.take_if(|holder| !holder.holds(span, text));
        if holder.is_some() {
            return Ok(());
        }
        if stream == Stream::Stdout || self.is_merged {
            self.echoes.iter_mut().for_each(|(echo, _)| echo.follow(text));
        }
        match sink::write(stream, text) {
            Ok(span) => receipt.sign(span),
            Err(rustix::io::Errno::PIPE) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn read_record(reader: &mut impl Read, left: u64) -> io::Result<Option<(Header, Vec<u8>)>> {
    let Some(room) = left.checked_sub(HEADER_BYTES) else { return Ok(None) };
    let mut bytes = [0; size_of::<Header>()];
    reader.read_exact(&mut bytes)?;
    let Ok(header) = Header::try_read_from_bytes(&bytes) else { return Ok(None) };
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
        echo::find(&self.file, span.start..span.end.min(self.bytes), text).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_half_line_comes_back_and_a_torn_record_does_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut transcript = Transcript::open(file.path()).unwrap();
        let position = Position { lines: 3, bytes: 0 };
        transcript.append(Kind::Held, (1, Stream::Stderr), position, b"half").unwrap();
        let whole = transcript.end;
        transcript.append(Kind::Held, (2, Stream::Stdout), position, b"torn").unwrap();
        file.as_file().set_len(transcript.end - 1).unwrap();

        let remains = Transcript::replay(file.path()).unwrap();
        assert_eq!(remains, Remains::from([((1, 1), (position, b"half".to_vec()))]));
        assert_eq!(file.as_file().metadata().unwrap().len(), whole);
    }
}
