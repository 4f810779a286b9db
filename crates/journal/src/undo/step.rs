//! Undoes one record.
//!
//! A record's change may never have been made, or have been undone already, so each step looks
//! first and does only what is left to do.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, symlink};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, RenameFlags, Timespec, Timestamps, UTIME_OMIT,
    chmod, fallocate, mknodat, renameat_with, utimensat,
};
use rustix::io::Errno;

use super::custody::Custody;
use crate::error::{At, Result};
use crate::facts::{Facts, NANOSECONDS};
use crate::format::{Header, Kind, MAX_DATA_BYTES};
use crate::segment::Record;

/// For any record but an exchange.
pub fn undo(record: &Record, data: &[u8], custody: &mut Custody<'_>) -> Result<()> {
    let Record { header, path, .. } = record;
    if matches!(header.kind, Kind::End | Kind::Map | Kind::Sighting) {
        return Ok(());
    }
    let now = Facts::of(path).at(path)?;
    match (header.kind, now) {
        (Kind::Remove, _) => restore(record, now, custody),
        (Kind::Rename, _) => rename_back(record, now, custody),
        (Kind::Create, Some(now)) => remove(path, &now, custody),
        // What someone else has deleted, or replaced by another kind of thing, stays so.
        (_, Some(now)) if now.kind() != header.facts.kind() => Ok(()),
        (Kind::State, Some(now)) if !now.is_file() => set_attributes(path, &header.facts),
        (_, Some(mut now)) => {
            custody.clear(path, &now)?;
            if record.held.is_none() {
                now = custody.shield(path, now)?;
            }
            custody.change(path, &now, || rewrite(record, data, &now).at(path))
        }
        (_, None) => Ok(()),
    }
}

fn rewrite(Record { header, path, .. }: &Record, data: &[u8], now: &Facts) -> io::Result<()> {
    match header.kind {
        Kind::Bytes => open_for_writing(path, now)?.write_all_at(data, header.offset),
        Kind::Zeros => {
            let end = now.size.min(header.offset.saturating_add(header.length));
            write_zeros(&open_for_writing(path, now)?, header.offset..end)
        }
        _ => {
            if now.size != header.facts.size {
                open_for_writing(path, now)?.set_len(header.facts.size)?;
            }
            Ok(apply_attributes(path, &header.facts)?)
        }
    }
}

/// The job may have written a read-only file through an older descriptor. The file's `State`
/// record, which is undone last, puts the mode right.
fn open_for_writing(path: &Path, now: &Facts) -> io::Result<File> {
    let open = || File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path);
    match open() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            chmod(path, now.permissions() | Mode::WUSR).map_err(|_| error)?;
            open()
        }
        opened => opened,
    }
}

fn write_zeros(file: &File, range: Range<u64>) -> io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if range.is_empty() || fallocate(file, punch, range.start, range.end - range.start).is_ok() {
        return Ok(());
    }
    let zeros = vec![0; MAX_DATA_BYTES];
    range.clone().step_by(zeros.len()).try_for_each(|offset| {
        let left = usize::try_from(range.end - offset).unwrap_or(usize::MAX);
        file.write_all_at(&zeros[..left.min(zeros.len())], offset)
    })
}

pub fn set_attributes(path: &Path, old: &Facts) -> Result<()> {
    apply_attributes(path, old).at(path)
}

fn apply_attributes(path: &Path, old: &Facts) -> rustix::io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: old.modified_ns.div_euclid(NANOSECONDS),
            tv_nsec: old.modified_ns.rem_euclid(NANOSECONDS),
        },
    };
    let mode =
        if old.kind() == FileType::Symlink { Ok(()) } else { chmod(path, old.permissions()) };
    match mode.and_then(|()| utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)) {
        // The job may write a file that it does not own.
        Err(Errno::PERM) => Ok(()),
        result => result,
    }
}

fn remove(path: &Path, now: &Facts, custody: &mut Custody<'_>) -> Result<()> {
    if !now.is_directory() {
        return custody.remove(path, now);
    }
    match fs::remove_dir(path) {
        // All that the job put there has gone, so the rest is someone else's.
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            custody.forget(now);
            custody.entry(path, now).set_left_over();
            Ok(())
        }
        removed => removed.at(path),
    }
}

fn restore(record: &Record, now: Option<Facts>, custody: &mut Custody<'_>) -> Result<()> {
    let Record { header, path, second, held, .. } = record;
    let old = &header.facts;
    match now {
        Some(now) if now.identity == old.identity => return Ok(()),
        Some(now) if now.is_directory() && old.is_directory() => {
            custody.forget(&now);
            return set_attributes(path, old);
        }
        // A successor that a live process has open, or our own work from an interrupted rollback.
        Some(now) if now.is_file() && old.is_file() && now.links == 1 && custody.is_ours(&now) => {
            return held.as_ref().map_or(Ok(()), |held| refill(path, &now, held, custody));
        }
        Some(now) => custody.vacate(path, &now)?,
        None => make_parent(path)?,
    }
    if let Some(held) = held {
        match fs::hard_link(held, path) {
            Ok(()) => {
                custody.relinked.extend((old.links == 1).then_some(old.identity));
                return Ok(());
            }
            // The job directory has moved to another file system.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            Err(error) => return Err(error).at(path),
        }
    }
    let private = Mode::RUSR | Mode::WUSR;
    match old.kind() {
        FileType::Directory => fs::create_dir(path).at(path)?,
        FileType::Symlink => match held {
            Some(held) => symlink(fs::read_link(held).at(held)?, path).at(path)?,
            None => symlink(second, path).at(path)?,
        },
        FileType::RegularFile => drop(File::create_new(path).at(path)?),
        kind => mknodat(CWD, path, kind, private, 0).at(path)?,
    }
    if !old.is_file() {
        set_attributes(path, old)?;
    } else {
        chmod(path, private).at(path)?;
    }
    if !old.is_directory() {
        custody.claim(path)?;
    }
    // Without a link, the records before this one hold the content.
    match (held, Facts::of(path).at(path)?) {
        (Some(held), Some(now)) if now.is_file() => refill(path, &now, held, custody),
        _ => Ok(()),
    }
}

/// Gives the file at `path` the content and attributes of `held`.
fn refill(path: &Path, now: &Facts, held: &Path, custody: &mut Custody<'_>) -> Result<()> {
    let old = Facts::of(held).and_then(|old| old.ok_or(Errno::NOENT)).at(held)?;
    // Earlier records will change the copy, and nobody would know that the content was foreign.
    custody.clear(held, &old)?;
    custody.change(path, now, || {
        let mut file = open_for_writing(path, now).at(path)?;
        file.set_len(0).at(path)?;
        io::copy(&mut File::open(held).at(held)?, &mut file).at(path)?;
        set_attributes(path, &old)
    })
}

fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

fn rename_back(record: &Record, at_source: Option<Facts>, custody: &mut Custody<'_>) -> Result<()> {
    let Record { header, path: from, second: to, .. } = record;
    let Some(moved) = Facts::of(to).at(to)? else { return Ok(()) };
    match at_source {
        Some(_) if moved.identity != header.facts.identity => return Ok(()),
        Some(intruder) => custody.vacate(from, &intruder)?,
        None => make_parent(from)?,
    }
    custody.clear(to, &moved)?;
    fs::rename(to, from).at(to)
}

/// Doing this twice would redo the exchange, and either file may have been deleted and made again
/// since. So the record is first told, through `amend`, which files it is about now.
pub fn exchange_back(record: &Record, amend: impl FnOnce(Header) -> Result<()>) -> Result<()> {
    let Record { header, path: first, second, .. } = record;
    let identity = |path| Facts::of(path).at(path).map(|now| now.map(|now| now.identity));
    let (at_first, at_second) = (identity(first)?, identity(second)?);
    if at_first == Some(header.facts.identity) || at_second == Some(header.other) {
        return Ok(());
    }
    let mut amended = *header;
    (amended.facts.identity, amended.other) = (at_second.unwrap_or(0), at_first.unwrap_or(0));
    amend(amended)?;
    // A file that was created since the cut and deleted again is not brought back.
    match (at_first, at_second) {
        (Some(_), Some(_)) => {
            renameat_with(CWD, first, CWD, second, RenameFlags::EXCHANGE).at(first)
        }
        (Some(_), None) => fs::rename(first, second).at(first),
        (None, Some(_)) => fs::rename(second, first).at(second),
        (None, None) => Ok(()),
    }
}
