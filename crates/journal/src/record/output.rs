//! The segment that a writer appends to.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use belay_control::{Epoch, Rank};
use rustix::fs::{self, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result, pread, pwrite};
use rustix::process::{Resource, getrlimit};

use crate::facts::{Facts, Medium, Target};
use crate::format::{HEADER_BYTES, Header, Kind, MAX_HEAD_BYTES, Member, PREAMBLE_BYTES};
use crate::locality::Scope;
use crate::path::{self, PathBuffer};
use crate::shared::{Shared, Stream};
use crate::system::LeaseClock;

pub struct Output<'a> {
    pub shared: &'a Shared,
    pub scope: Scope,
    pub epoch: Epoch,
    pub rank: Rank,
    pub clock: LeaseClock,
    pub file: Option<OwnedFd>,
    /// Whether a record has overwritten the end mark.
    pub lacks_end: bool,
    pub member: &'a mut PathBuffer,
    pub head: &'a mut [u8; MAX_HEAD_BYTES],
    pub listing: &'a mut [MaybeUninit<u8>],
}

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub file: BorrowedFd<'a>,
    pub may_seek: bool,
}

impl Source<'_> {
    fn next_data(self, offset: u64) -> u64 {
        match self.may_seek.then(|| fs::seek(self.file, SeekFrom::Data(offset))) {
            Some(Ok(start)) => start,
            Some(Err(Errno::NXIO)) => u64::MAX,
            _ => offset,
        }
    }
}

pub fn open_for_reading(target: Target<'_>) -> Result<OwnedFd> {
    let flags = OFlags::CLOEXEC | OFlags::NONBLOCK;
    if target.is_open_file() {
        fs::open(path::of_descriptor(target.descriptor).c_str(), flags, Mode::empty())
    } else {
        fs::openat(target.descriptor, target.path, flags, Mode::empty())
    }
}

impl<'a> Output<'a> {
    pub fn stream(&self) -> &'a Stream {
        self.shared.stream(self.scope)
    }

    /// Goes on where other nodes have left the segment, which is with an end mark or empty.
    pub fn catch_up(&mut self) -> Result<()> {
        let size = Target::name(self.path(Some(Member::Segment(self.epoch)))?).fresh_facts()?.size;
        let length = size.saturating_sub(HEADER_BYTES as u64).max(PREAMBLE_BYTES);
        self.stream().length.store(length, SeqCst);
        self.stream().durable.fetch_min(length, SeqCst);
        Ok(())
    }

    /// The path of a member, or of the directory.
    pub fn path(&mut self, member: Option<Member>) -> Result<&CStr> {
        self.shared.await_lease(self.clock);
        self.stream().directory.copy_to(self.member)?;
        if let Some(member) = member {
            self.member.extend_with(format_args!("/{member}"))?;
        }
        Ok(self.member.c_str())
    }

    fn open_directory(&mut self) -> Result<OwnedFd> {
        fs::open(self.path(None)?, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    /// Opens the segment, and cuts off what a killed writer has left at its end.
    pub fn open(&mut self) -> Result<OwnedFd> {
        let path = self.path(Some(Member::Segment(self.epoch)))?;
        let file = fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        // Once the lease is over, the name may be that of a successor's segment.
        self.shared.await_lease(self.clock);
        let length = self.stream().length.load(SeqCst);
        if fs::seek(&file, SeekFrom::End(0))? > length + HEADER_BYTES as u64 {
            fs::ftruncate(&file, length)?;
        }
        Ok(file)
    }

    fn take_file(&mut self) -> Result<OwnedFd> {
        self.file.take().map_or_else(|| self.open(), Ok)
    }

    /// Writes a record after the last, and returns where it ends.
    fn write(&mut self, mut header: Header, paths: [&[u8]; 2], data: &[u8]) -> Result<u64> {
        let file = self.take_file()?;
        let mut position = self.stream().length.load(SeqCst);
        header.durable = self.stream().durable.load(SeqCst);
        (header.author, header.rank) = (self.shared.author.load(SeqCst), self.rank);
        self.lacks_end = header.kind != Kind::End;
        self.shared.await_lease(self.clock);
        let head = header.encode(position, paths, data, self.head);
        // Passing the job's limit would kill it with `SIGXFSZ`.
        let end = position + (head.len() + data.len()) as u64;
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
            return Err(Errno::FBIG);
        }
        for mut part in [head, data] {
            while !part.is_empty() {
                let written = pwrite(&file, part, position)?;
                part = &part[written..];
                position += written as u64;
            }
        }
        self.file = Some(file);
        Ok(end)
    }

    pub fn append(&mut self, header: Header, paths: [&[u8]; 2], data: &[u8]) -> Result<()> {
        let end = self.write(header, paths, data)?;
        self.stream().length.store(end, SeqCst);
        Ok(())
    }

    pub fn seal(&mut self) -> Result<()> {
        let written = self.write(Header::new(Kind::End, Facts::default()), [b"", b""], b"");
        self.file = None;
        written.map(drop)
    }

    pub fn copy(
        &mut self,
        source: Source<'_>,
        Range { start: mut offset, end }: Range<u64>,
        mut header: Header,
        path: &[u8],
        buffer: &mut [u8],
    ) -> Result<()> {
        while offset < end {
            let hole = source.next_data(offset).min(end) - offset;
            let wanted = usize::try_from(end - offset).unwrap_or(usize::MAX).min(buffer.len());
            let read =
                if hole > 0 { 0 } else { pread(source.file, &mut buffer[..wanted], offset)? };
            (header.kind, header.length) = match (hole, read) {
                (0, 0) => return Ok(()),
                (0, _) => (Kind::Bytes, read as u64),
                _ => (Kind::Zeros, hole),
            };
            header.offset = offset;
            self.append(header, [path, b""], &buffer[..read])?;
            offset += header.length;
        }
        Ok(())
    }

    pub fn commit(&mut self, medium: Medium) -> Result<()> {
        let (shared, stream) = (self.shared, self.stream());
        let length = stream.length.load(SeqCst);
        if length == stream.durable.load(SeqCst) {
            return Ok(());
        }
        if shared.volatile.load(SeqCst) == 0 {
            if medium == Medium::Memory {
                return if shared.turn.is_held() { self.seal() } else { Ok(()) };
            }
            fs::fdatasync(self.take_file()?)?;
            if stream.listed.load(SeqCst) == 0 {
                fs::fsync(self.open_directory()?)?;
                stream.listed.store(1, SeqCst);
            }
        }
        stream.durable.store(length, SeqCst);
        self.seal()
    }

    pub fn each_member(
        &mut self,
        mut visit: impl FnMut(BorrowedFd<'_>, &CStr, Member),
    ) -> Result<()> {
        let directory = self.open_directory()?;
        let mut entries = RawDir::new(&directory, self.listing);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            if let Some(member) = Member::parse(entry.file_name().to_bytes()) {
                visit(directory.as_fd(), entry.file_name(), member);
            }
        }
        Ok(())
    }
}
