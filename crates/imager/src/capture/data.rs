//! The bytes that an image saves, and their way into the staging area.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use belay_control::parked::{BATCH, Instruction, Piece};
use belay_image::process::Extent;
use belay_image::{CHUNK_BYTES, PAGE_BYTES, Writer};

use crate::peer::Peer;
use crate::proc::Proc;
use crate::{Staging, size};

#[derive(Clone)]
pub enum Source {
    /// Pages that the rank can read, and copies itself.
    Rank,
    /// Pages that might fault in the rank, which are read through `/proc/PID/mem`.
    Kernel,
    File(Arc<File>),
    /// As a file, but the agent knows its size before the snapshot.
    Shared(Arc<File>),
}

struct Segment {
    source: Source,
    from: u64,
    /// Where it lies in the data.
    span: Range<u64>,
}

pub struct Data {
    pub memory: File,
    segments: Vec<Segment>,
    bytes: u64,
}

impl Data {
    pub fn new(process: Proc) -> io::Result<Self> {
        Ok(Self { memory: File::open(process.path("mem"))?, segments: Vec::new(), bytes: 0 })
    }

    /// Adds the bytes at `from`, which belong at `position` when they are restored.
    pub fn add(&mut self, source: Source, from: Range<u64>, position: u64) -> Extent {
        let (offset, length) = (self.bytes, from.end - from.start);
        self.bytes += length.next_multiple_of(PAGE_BYTES);
        self.segments.push(Segment { source, from: from.start, span: offset..self.bytes });
        Extent { position, length, offset }
    }

    /// Leaves as much as fits in `staging`. What comes before that passes through it to `writer`
    /// while the rank waits, so the cost rises smoothly as memory gets short.
    pub fn transfer(
        &self,
        rank: &Peer,
        staging: &mut Staging,
        writer: &mut Writer,
    ) -> io::Result<()> {
        let (identity, length) = (staging.identity()?, staging.capacity());
        rank.tell(&Instruction::Map { identity, length }, &[staging.as_fd()])?;
        if !rank.hear::<bool>()?.0 {
            return Err(io::Error::other(
                "it cannot map the staging area; is its address space limited (ulimit -v)?",
            ));
        }
        let indirect = (self.segments.iter())
            .filter(|segment| matches!(segment.source, Source::Kernel | Source::File(_)));
        staging.from_files = indirect.map(|segment| segment.span.end - segment.span.start).sum();
        let overflow = self.bytes.saturating_sub(length).next_multiple_of(CHUNK_BYTES as u64);
        for start in (0..overflow).step_by(size(length)) {
            self.fill(start..overflow.min(start + length), rank, staging)?;
            writer.append(staging.contents())?;
        }
        self.fill(overflow..self.bytes, rank, staging)
    }

    fn fill(&self, window: Range<u64>, rank: &Peer, staging: &mut Staging) -> io::Result<()> {
        staging.filled = window.end - window.start;
        let first = self.segments.partition_point(|segment| segment.span.end <= window.start);
        let (mut pieces, mut reads) = (Vec::new(), Vec::new());
        for segment in self.segments[first..].iter().take_while(|next| next.span.start < window.end)
        {
            let start = segment.span.start.max(window.start);
            let piece = Piece {
                address: segment.from + (start - segment.span.start),
                length: segment.span.end.min(window.end) - start,
                offset: start - window.start,
            };
            match &segment.source {
                Source::Rank => pieces.push(piece),
                Source::Kernel => reads.push((&self.memory, piece)),
                Source::File(file) | Source::Shared(file) => reads.push((file, piece)),
            }
        }
        for batch in pieces.chunks(BATCH) {
            let mut padded = [Piece::default(); BATCH];
            padded[..batch.len()].copy_from_slice(batch);
            rank.tell(&Instruction::Copy(padded), &[])?;
        }
        rank.tell(&Instruction::Confirm, &[])?;
        let read = reads.into_iter().try_for_each(|(file, piece)| {
            let target = &mut staging.bytes_mut()[size(piece.offset)..][..size(piece.length)];
            read_padded(file, target, piece.address)
        });
        // Even after an error: the area may be freed only once the rank has stopped copying.
        rank.hear::<bool>()?;
        read
    }
}

/// Reads up to the end of a file, and fills the rest with zeros.
fn read_padded(file: &File, mut target: &mut [u8], mut position: u64) -> io::Result<()> {
    while !target.is_empty() {
        let count = file.read_at(target, position)?;
        if count == 0 {
            break;
        }
        target = &mut target[count..];
        position += count as u64;
    }
    target.fill(0);
    Ok(())
}
