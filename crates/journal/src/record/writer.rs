//! Appends records to the current segment, with the journal's lock held.
//!
//! Nothing here fails. When a record cannot be written the journal is marked incomplete, and until
//! the next cut all records are dropped, so that the job itself goes on.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Epoch;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result, pread, pwrite};
use rustix::process::{Resource, getrlimit};
use zerocopy::FromBytes;

use crate::facts::{Facts, Medium, Target};
use crate::format::{
    HEADER_BYTES, Header, Kind, MAX_DATA_BYTES, MAX_HEAD_BYTES, Member, PREAMBLE_BYTES,
};
use crate::lock::Guard;
use crate::path::{self, PathBuffer};
use crate::shared::Shared;
use crate::system::{self, SignalsBlocked};

/// Less free space than this counts as a full disk.
const FULL_BYTES: u64 = 16 << 20;

#[derive(FromBytes)]
#[repr(C)]
pub struct Buffers {
    member: PathBuffer,
    head: [u8; MAX_HEAD_BYTES],
    listing: [MaybeUninit<u8>; 4096],
    data: [u8; MAX_DATA_BYTES],
}

pub struct Writer<'a> {
    segment: Segment<'a>,
    data: &'a mut [u8; MAX_DATA_BYTES],
    _lock: Guard<'a>,
    /// A handler that changed a file would wait for the lock that its own thread holds.
    signals: &'a SignalsBlocked,
}

struct Segment<'a> {
    shared: &'a Shared,
    epoch: Epoch,
    file: Option<OwnedFd>,
    member: &'a mut PathBuffer,
    head: &'a mut [u8; MAX_HEAD_BYTES],
    listing: &'a mut [MaybeUninit<u8>],
}

impl<'a> Writer<'a> {
    pub fn lock(shared: &'a Shared, buffers: &'a mut Buffers, signals: &'a SignalsBlocked) -> Self {
        let lock = shared.lock.acquire(i64::MAX).expect("there is no deadline");
        let Buffers { member, head, listing, data } = buffers;
        let epoch = shared.epoch.load(SeqCst);
        let abandoned = shared.intent.abandoned(member);
        let segment = Segment { shared, epoch, file: None, member, head, listing };
        let mut writer = Self { segment, data, _lock: lock, signals };
        abandoned.into_iter().for_each(|start| writer.retract(start));
        shared.intent.clear();
        writer
    }

    pub fn position(&self) -> u64 {
        self.segment.shared.length.load(SeqCst)
    }

    pub fn append(&mut self, header: Header, paths: [&[u8]; 2], data: &[u8]) {
        self.attempt(paths[0], |writer| writer.segment.append(header, paths, data));
    }

    /// Records the present content of `ranges`. `template` names the file if `path` is empty.
    pub fn save(
        &mut self,
        target: Target<'_>,
        template: Header,
        path: &[u8],
        ranges: impl Iterator<Item = Range<u64>> + Clone,
    ) {
        if ranges.clone().next().is_none() {
            return;
        }
        self.attempt(path, |Self { segment, data, signals, .. }| {
            segment.file = None;
            let mut result = Ok(());
            let mut copy = || {
                // The job's descriptor may be write-only or direct, and its cursor must not move.
                let reader = open_for_reading(target);
                let source = match &reader {
                    Ok(reader) => Ok(Source { file: reader.as_fd(), may_seek: true }),
                    Err(_) if target.is_open_file() => {
                        Ok(Source { file: target.descriptor, may_seek: false })
                    }
                    Err(error) => Err(*error),
                };
                result = source.and_then(|source| {
                    let mut ranges = ranges.clone();
                    ranges.try_for_each(|range| segment.copy(source, range, template, path, *data))
                });
                segment.file = None;
            };
            if target.is_open_file() && system::has_record_lock(target.descriptor) {
                system::with_own_descriptors(signals, &mut copy)?;
            } else {
                copy();
            }
            result
        });
    }

    /// Keeps a file by a hard link, and returns the link's number.
    pub fn hold(&mut self, target: Target<'_>) -> Option<u64> {
        let number = self.position();
        let Segment { shared, epoch, .. } = self.segment;
        if !shared.is_complete_since(epoch) {
            return None;
        }
        let link = self.segment.path(Some(Member::Held(epoch, number))).ok()?;
        // A process that was killed before it wrote its record may have left one.
        let _ = fs::unlink(link);
        shared.listed.store(0, SeqCst);
        let linked = if target.is_open_file() {
            let file = path::of_descriptor(target.descriptor);
            fs::linkat(CWD, file.c_str(), CWD, link, AtFlags::SYMLINK_FOLLOW)
        } else {
            let flags = if target.follow { AtFlags::SYMLINK_FOLLOW } else { AtFlags::empty() };
            fs::linkat(target.descriptor, target.path, CWD, link, flags)
        };
        linked.ok().map(|()| number)
    }

    /// Makes the records durable before a change on `medium`. It closes our descriptors too, so
    /// that the job's `open` returns the number that it expects.
    pub fn commit(&mut self, path: &[u8], medium: Medium) {
        self.attempt(path, |writer| writer.segment.commit(medium));
        self.segment.file = None;
    }

    /// Takes back the records from `position` on, whose change has failed.
    pub fn retract(&mut self, position: u64) {
        let Segment { shared, epoch, .. } = self.segment;
        if position < self.position() && shared.is_complete_since(epoch) {
            shared.durable.fetch_min(position, SeqCst);
            shared.length.store(position, SeqCst);
            // Should this fail, undoing a change that was never made does no harm.
            if self.segment.seal().is_ok() {
                let _ = self.segment.path(Some(Member::Held(epoch, position))).and_then(fs::unlink);
            }
        }
    }

    /// Gives up the journal if that frees the disk for `bytes` of the job's own.
    pub fn make_room(&mut self, path: &[u8], bytes: u64, cause: Errno) -> bool {
        let Ok(disk) = self.segment.path(None).and_then(fs::statvfs) else { return false };
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let mut used = 0;
        let _ = self.segment.each_member(|directory, name, _| {
            let facts = Target { descriptor: directory, path: name, follow: false }.facts();
            let freed = facts.ok().filter(|facts| facts.links == 1).map_or(0, |facts| facts.size);
            used += freed.saturating_sub(PREAMBLE_BYTES);
        });
        let is_full = cause == Errno::DQUOT || free < bytes.saturating_add(FULL_BYTES);
        let helps = is_full && used > 0 && used.saturating_add(free) >= bytes;
        if helps {
            self.give_up(path, cause);
        }
        helps
    }

    /// Marks the journal incomplete, and frees what has become useless.
    pub fn give_up(&mut self, path: &[u8], cause: Errno) {
        let Segment { shared, epoch, .. } = self.segment;
        shared.mark_incomplete(path, cause);
        shared.durable.fetch_min(PREAMBLE_BYTES, SeqCst);
        shared.length.store(PREAMBLE_BYTES, SeqCst);
        self.segment.file = None;
        let _ = self.segment.each_member(|directory, name, member| {
            if member != Member::Segment(epoch) {
                let _ = fs::unlinkat(directory, name, AtFlags::empty());
            }
        });
        let _ = self.segment.open().and_then(|file| fs::ftruncate(file, PREAMBLE_BYTES));
    }

    fn attempt(&mut self, path: &[u8], work: impl FnOnce(&mut Self) -> Result<()>) {
        if self.segment.shared.is_complete_since(self.segment.epoch)
            && let Err(cause) = work(self)
        {
            self.give_up(path, cause);
        }
    }
}

#[derive(Clone, Copy)]
struct Source<'a> {
    file: BorrowedFd<'a>,
    may_seek: bool,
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

fn open_for_reading(target: Target<'_>) -> Result<OwnedFd> {
    let flags = OFlags::CLOEXEC | OFlags::NONBLOCK;
    if target.is_open_file() {
        fs::open(path::of_descriptor(target.descriptor).c_str(), flags, Mode::empty())
    } else {
        fs::openat(target.descriptor, target.path, flags, Mode::empty())
    }
}

impl Segment<'_> {
    /// The path of a member, or of the directory.
    fn path(&mut self, member: Option<Member>) -> Result<&CStr> {
        self.shared.directory.copy_to(self.member)?;
        if let Some(member) = member {
            self.member.extend_with(format_args!("/{member}"))?;
        }
        Ok(self.member.c_str())
    }

    fn open_directory(&mut self) -> Result<OwnedFd> {
        fs::open(self.path(None)?, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    /// Opens the segment, and cuts off what a killed writer has left at its end.
    fn open(&mut self) -> Result<OwnedFd> {
        let path = self.path(Some(Member::Segment(self.epoch)))?;
        let file = fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        let length = self.shared.length.load(SeqCst);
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
        let mut position = self.shared.length.load(SeqCst);
        header.durable = self.shared.durable.load(SeqCst);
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

    fn append(&mut self, header: Header, paths: [&[u8]; 2], data: &[u8]) -> Result<()> {
        let end = self.write(header, paths, data)?;
        self.shared.length.store(end, SeqCst);
        Ok(())
    }

    fn seal(&mut self) -> Result<()> {
        let written = self.write(Header::new(Kind::End, Facts::default()), [b"", b""], b"");
        self.file = None;
        written.map(drop)
    }

    fn copy(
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

    fn commit(&mut self, medium: Medium) -> Result<()> {
        let shared = self.shared;
        let length = shared.length.load(SeqCst);
        if length == shared.durable.load(SeqCst) {
            return Ok(());
        }
        if shared.volatile.load(SeqCst) == 0 {
            if medium == Medium::Memory {
                return Ok(());
            }
            fs::fdatasync(self.take_file()?)?;
            if shared.listed.load(SeqCst) == 0 {
                fs::fsync(self.open_directory()?)?;
                shared.listed.store(1, SeqCst);
            }
        }
        shared.durable.store(length, SeqCst);
        self.seal()
    }

    fn each_member(&mut self, mut visit: impl FnMut(BorrowedFd<'_>, &CStr, Member)) -> Result<()> {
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
