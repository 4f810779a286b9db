//! Reads and manages the files in the journal's directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::RangeBounds;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use belay_control::Epoch;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::{At, Error, Result};
use crate::format::{
    Header, Kind, MAX_DATA_BYTES, MAX_HEAD_BYTES, Member, PREAMBLE_BYTES, Preamble, RECORD_MAGIC,
    SEGMENT_MAGIC, VERSION,
};
use crate::locality::Scope;

/// Where the journal and the job are now.
#[derive(Clone)]
pub struct Store {
    pub scope: Scope,
    pub directory: PathBuf,
    pub job: PathBuf,
}

pub struct Record {
    pub position: u64,
    pub header: Header,
    pub path: PathBuf,
    /// A rename's destination, or a symbolic link's content.
    pub second: PathBuf,
    pub held: Option<PathBuf>,
}

impl Record {
    fn data_position(&self) -> u64 {
        self.position + self.header.head_bytes() as u64
    }

    fn end(&self) -> u64 {
        self.data_position() + u64::from(self.header.data_bytes)
    }

    /// The names that the change takes from a file.
    pub fn displaced(&self) -> impl Iterator<Item = &Path> {
        let count = match self.header.kind {
            Kind::Remove => 1,
            Kind::Rename | Kind::Exchange => 2,
            _ => 0,
        };
        [self.path.as_path(), &self.second].into_iter().take(count)
    }
}

pub struct Segment {
    pub path: PathBuf,
    /// `None` if the segment was cut off while it was made.
    pub previous: Option<Epoch>,
    pub records: Vec<Record>,
}

impl Store {
    pub fn path(&self, member: Member) -> PathBuf {
        self.directory.join(member.to_string())
    }

    /// Segments first, each kind oldest first.
    pub fn members(&self) -> Result<Vec<Member>> {
        let mut members = Vec::new();
        for entry in fs::read_dir(&self.directory).at(&self.directory)? {
            members.extend(Member::parse(entry.at(&self.directory)?.file_name().as_bytes()));
        }
        members.sort_unstable();
        Ok(members)
    }

    pub fn epochs(&self) -> Result<Vec<Epoch>> {
        let members = self.members()?.into_iter();
        Ok(members.filter(|m| matches!(m, Member::Segment(_))).map(Member::epoch).collect())
    }

    /// The segments in `epochs` that can be read, oldest first, and whether that is all of them.
    pub fn readable(&self, epochs: impl RangeBounds<Epoch>) -> Result<(Vec<Segment>, bool)> {
        let wanted: Vec<_> = self.epochs()?.into_iter().filter(|e| epochs.contains(e)).collect();
        let segments: Vec<_> = wanted.iter().filter_map(|&epoch| self.read(epoch).ok()).collect();
        let is_all = segments.iter().filter(|it| it.previous.is_some()).count() == wanted.len();
        Ok((segments, is_all))
    }

    /// Makes sure that there is an empty segment for the changes after a rollback to `epoch`.
    pub fn restart(&self, epoch: Epoch) -> Result<()> {
        let epochs = self.epochs()?;
        if epochs.contains(&epoch) && self.read(epoch)?.previous.is_some() {
            let path = self.path(Member::Segment(epoch));
            let file = File::options().write(true).open(&path);
            return file.and_then(|file| file.set_len(PREAMBLE_BYTES)).at(&path);
        }
        self.start_segment(epoch, epochs.into_iter().rfind(|&older| older < epoch).unwrap_or(0))
    }

    pub fn start_segment(&self, epoch: Epoch, previous: Epoch) -> Result<()> {
        let path = self.path(Member::Segment(epoch));
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        let preamble = Preamble::new(epoch, previous);
        let written = file.and_then(|file| file.write_all_at(preamble.as_bytes(), 0));
        written.inspect_err(|_| drop(fs::remove_file(&path))).at(&path)
    }

    pub fn remove(&self, member: Member) -> Result<()> {
        let path = self.path(member);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.at(&path),
        }
    }

    pub fn sync(&self) -> Result<()> {
        File::open(&self.directory).and_then(|directory| directory.sync_all()).at(&self.directory)
    }

    /// Reads a segment's records up to a torn tail. Of their data it checks what may be torn.
    pub fn read(&self, epoch: Epoch) -> Result<Segment> {
        let path = self.path(Member::Segment(epoch));
        let file = File::open(&path).at(&path)?;
        let mut segment = Segment { path, previous: None, records: Vec::new() };
        let mut buffer = vec![0; MAX_DATA_BYTES];
        let mut position = 0;
        if let Some(previous) = segment.read_preamble(&file, epoch)? {
            (segment.previous, position) = (Some(previous), PREAMBLE_BYTES);
            let mut durable = 0;
            loop {
                let head = segment.read_at(&file, position, &mut buffer[..MAX_HEAD_BYTES])?;
                let Some((header, paths)) = Header::decode(position, head) else { break };
                durable = header.durable.max(durable);
                if header.kind == Kind::End {
                    break;
                }
                let record = self.record(epoch, position, header, paths);
                position = record.end();
                segment.records.push(record);
            }
            let unproven = segment.records.partition_point(|record| record.end() <= durable);
            for index in unproven..segment.records.len() {
                match segment.data(&file, &segment.records[index], &mut buffer) {
                    Ok(_) => continue,
                    Err(Error::Damaged { offset, .. }) => position = offset,
                    Err(error) => return Err(error),
                }
                segment.records.truncate(index);
                break;
            }
        }
        if segment.was_durable(&file, position, &mut buffer)? {
            return Err(segment.damaged(position));
        }
        Ok(segment)
    }

    fn record(&self, epoch: Epoch, position: u64, header: Header, paths: [&[u8]; 2]) -> Record {
        let [first, second] = paths.map(OsStr::from_bytes);
        let held = (header.held != 0).then(|| self.path(Member::Held(epoch, header.held)));
        let path = match &held {
            Some(link) if first.is_empty() => link.clone(),
            _ => self.job.join(first),
        };
        let second =
            if header.kind == Kind::Remove { second.into() } else { self.job.join(second) };
        Record { position, header, path, second, held }
    }
}

impl Segment {
    pub fn open(&self) -> Result<File> {
        File::options().read(true).write(true).open(&self.path).at(&self.path)
    }

    pub fn data<'a>(&self, file: &File, record: &Record, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let wanted = buffer.len().min(record.header.data_bytes as usize);
        let data = self.read_at(file, record.data_position(), &mut buffer[..wanted])?;
        if xxh3_64(data) != record.header.data_checksum {
            return Err(self.damaged(record.position));
        }
        Ok(data)
    }

    /// Replaces the header of a record that has no data.
    pub fn amend(&self, file: &File, record: &Record, header: Header) -> Result<()> {
        let (mut old, mut new) = ([0; MAX_HEAD_BYTES], [0; MAX_HEAD_BYTES]);
        let position = record.position;
        let (_, paths) = Header::decode(position, self.read_at(file, position, &mut old)?)
            .ok_or_else(|| self.damaged(position))?;
        let head = header.encode(position, paths, b"", &mut new);
        file.write_all_at(head, position).and_then(|()| file.sync_data()).at(&self.path)
    }

    fn damaged(&self, offset: u64) -> Error {
        Error::Damaged { path: self.path.clone(), offset }
    }

    /// Reads until the buffer is full or the file ends.
    fn read_at<'a>(&self, file: &File, position: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let mut filled = 0;
        while filled < buffer.len() {
            match file.read_at(&mut buffer[filled..], position + filled as u64).at(&self.path)? {
                0 => break,
                read => filled += read,
            }
        }
        Ok(&buffer[..filled])
    }

    fn read_preamble(&self, file: &File, epoch: Epoch) -> Result<Option<Epoch>> {
        let mut buffer = [0; size_of::<Preamble>()];
        let bytes = self.read_at(file, 0, &mut buffer)?;
        match Preamble::read_from_bytes(bytes) {
            Ok(found) if found == Preamble::new(epoch, found.previous) => Ok(Some(found.previous)),
            Ok(found) if found.magic == SEGMENT_MAGIC && found.version != VERSION => {
                Err(Error::Version { path: self.path.clone(), found: found.version })
            }
            Ok(_) if bytes.iter().any(|&byte| byte != 0) => Err(self.damaged(0)),
            _ => Ok(None),
        }
    }

    /// Tells damage from a torn tail: does a later record say that `position` had been synced?
    fn was_durable(&self, file: &File, position: u64, buffer: &mut [u8]) -> Result<bool> {
        let step = buffer.len() - MAX_HEAD_BYTES;
        for start in (position..).step_by(step) {
            let bytes = self.read_at(file, start, buffer)?;
            let mut later = (0..bytes.len().min(step))
                .filter(|&index| bytes[index..].starts_with(&RECORD_MAGIC))
                .filter_map(|index| Header::decode(start + index as u64, &bytes[index..]));
            if later.any(|(header, _)| header.durable > position) {
                return Ok(true);
            }
            if bytes.len() <= step {
                break;
            }
        }
        Ok(false)
    }
}
