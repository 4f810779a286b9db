//! Appends records to the current segment, with the journal's lock held.
//!
//! Nothing here fails. When a record cannot be written the journal is marked incomplete, and until
//! the next cut all records are dropped, so that the job itself goes on.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Rank;
use rustix::fs::{self, AtFlags, CWD};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use super::output::{Output, Source, open_for_reading};
use crate::facts::{Medium, Target};
use crate::format::{Header, MAX_DATA_BYTES, MAX_HEAD_BYTES, Member, PREAMBLE_BYTES};
use crate::locality::Scope;
use crate::lock::Guard;
use crate::path::{self, PathBuffer};
use crate::shared::{Hold, Shared};
use crate::system::{self, LeaseClock, SignalsBlocked};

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
    segment: Output<'a>,
    data: &'a mut [u8; MAX_DATA_BYTES],
    _lock: Guard<'a>,
    /// A handler that changed a file would wait for the lock that its own thread holds.
    signals: &'a SignalsBlocked,
}

impl<'a> Writer<'a> {
    /// First mends what the lock's last holder has left, if it was killed.
    pub fn new(
        shared: &'a Shared,
        lock: Guard<'a>,
        (rank, clock): (Rank, LeaseClock),
        buffers: &'a mut Buffers,
        signals: &'a SignalsBlocked,
    ) -> Self {
        let Buffers { member, head, listing, data } = buffers;
        let (scope, epoch) = (Scope::Common, shared.epoch.load(SeqCst));
        let (abandoned, lacks_end) = (shared.intent.abandoned(member), shared.turn.is_held());
        let segment = Output {
            shared,
            scope,
            epoch,
            rank,
            clock,
            file: None,
            lacks_end,
            member,
            head,
            listing,
        };
        let mut writer = Self { segment, data, _lock: lock, signals };
        if let Some((scope, start)) = abandoned {
            writer.segment.scope = scope;
            writer.retract(start);
            writer.segment.scope = Scope::Common;
        }
        shared.intent.clear();
        writer.end_turn();
        writer
    }

    /// Prepares for the records about `path`, unless another node has the turn.
    pub fn choose(&mut self, scope: Scope, path: &[u8]) -> Option<Hold> {
        let Output { shared, epoch, .. } = self.segment;
        self.segment.scope = scope;
        if scope == Scope::Local || !shared.turn.is_needed() || !shared.is_complete_since(epoch) {
            return None;
        }
        match shared.turn.take(shared, self.segment.member) {
            Ok(Some(patience_ms)) => return Some(shared.hold_for(patience_ms)),
            Ok(None) => self.attempt(path, |writer| writer.segment.catch_up()),
            Err(cause) => {
                self.give_up(path, cause);
                return None;
            }
        }
        shared.turn.begin();
        None
    }

    fn end_turn(&mut self) {
        let shared = self.segment.shared;
        if shared.turn.is_held() && self.segment.lacks_end {
            self.attempt(b"", |writer| writer.segment.seal());
        }
        shared.turn.give_back(shared, self.segment.member);
    }

    pub fn rank(&self) -> Rank {
        self.segment.rank
    }

    pub fn scope(&self) -> Scope {
        self.segment.scope
    }

    pub fn position(&self) -> u64 {
        self.segment.stream().length.load(SeqCst)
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
        let Output { shared, epoch, .. } = self.segment;
        if !shared.is_complete_since(epoch) {
            return None;
        }
        self.segment.stream().listed.store(0, SeqCst);
        let link = self.segment.path(Some(Member::Held(epoch, number))).ok()?;
        // A process that was killed before it wrote its record may have left one.
        let _ = fs::unlink(link);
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
        let Output { shared, epoch, .. } = self.segment;
        if position < self.position() && shared.is_complete_since(epoch) {
            self.segment.stream().durable.fetch_min(position, SeqCst);
            self.segment.stream().length.store(position, SeqCst);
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
        let Output { shared, epoch, .. } = self.segment;
        shared.mark_incomplete(path, cause);
        self.segment.stream().durable.fetch_min(PREAMBLE_BYTES, SeqCst);
        self.segment.stream().length.store(PREAMBLE_BYTES, SeqCst);
        self.segment.file = None;
        let _ = self.segment.each_member(|directory, name, member| {
            if member.epoch() <= epoch && member != Member::Segment(epoch) {
                let _ = fs::unlinkat(directory, name, AtFlags::empty());
            }
        });
        // Without its preamble, the segment tells other nodes that their records have gone too.
        let length = if shared.turn.is_needed() { 0 } else { PREAMBLE_BYTES };
        let _ = self.segment.open().and_then(|file| fs::ftruncate(file, length));
    }

    fn attempt(&mut self, path: &[u8], work: impl FnOnce(&mut Self) -> Result<()>) {
        if self.segment.shared.is_complete_since(self.segment.epoch)
            && let Err(cause) = work(self)
        {
            self.give_up(path, cause);
        }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.end_turn();
    }
}
