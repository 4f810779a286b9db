//! Files that cannot be opened again by name, whose contents go into the image.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use belay_image::PAGE_BYTES;
use belay_image::process::{SavedFile, Segment, UnnamedFile};
use rustix::fs::{OFlags, SeekFrom, fcntl_getfl, seek};
use rustix::io::Errno;

use super::data::{Data, Source};
use super::{Assumptions, Claim, OpenSegment};
use crate::proc::Region;

#[derive(Default)]
struct Found {
    name: OsString,
    file: (u64, u64),
    opened: Option<Arc<File>>,
    is_writable: bool,
    /// Without a descriptor: the addresses that show the file, and from which offset.
    views: Vec<(Range<u64>, u64)>,
}

#[derive(Default)]
pub struct UnnamedFiles {
    found: Vec<Found>,
    indices: HashMap<(u64, u64), usize>,
}

impl UnnamedFiles {
    fn index(&mut self, name: &OsStr, file: (u64, u64)) -> usize {
        *self.indices.entry(file).or_insert_with(|| {
            self.found.push(Found { name: name.to_owned(), file, ..Found::default() });
            self.found.len() - 1
        })
    }

    pub fn add_descriptor(
        &mut self,
        name: &OsStr,
        file: (u64, u64),
        lent: BorrowedFd<'_>,
    ) -> io::Result<usize> {
        let index = self.index(name, file);
        // Opened anew: the rank's may be write-only, and its offset must not move.
        let opened = File::open(format!("/proc/self/fd/{}", lent.as_raw_fd()))?;
        self.found[index].is_writable |= fcntl_getfl(lent)?.intersects(OFlags::RWMODE);
        self.found[index].opened = Some(Arc::new(opened));
        Ok(index)
    }

    pub fn add_mapping(&mut self, region: &Region, readable: Range<u64>) -> usize {
        let index = self.index(&region.name, region.file);
        // The flag is set if the mapping can be made writable.
        self.found[index].is_writable |= region.has_flag("sh");
        self.found[index].views.push((readable, region.offset));
        index
    }

    pub fn save(
        self,
        segments: &[OpenSegment],
        data: &mut Data,
        assumptions: &mut Assumptions,
    ) -> io::Result<Vec<UnnamedFile>> {
        let (mut files, mut shared) = (Vec::new(), HashMap::new());
        for OpenSegment { segment, file, .. } in segments {
            shared.insert(file.metadata().map(|it| (it.dev(), it.ino()))?, segment.id);
        }
        for Found { name, file, opened, is_writable, views } in self.found {
            if let Some(&id) = shared.get(&file) {
                files.push(UnnamedFile::Segment { id });
                continue;
            }
            let mut unnamed = SavedFile { bytes: 0, saved: Vec::new() };
            if let Some(opened) = opened {
                unnamed = save_file(&opened, Source::File, data)?;
            } else {
                for (addresses, offset) in views {
                    let extent = data.add(Source::Kernel, addresses, offset);
                    unnamed.bytes = unnamed.bytes.max(offset + extent.length);
                    unnamed.saved.push(extent);
                }
            }
            let bytes = 0..unnamed.bytes;
            assumptions.private.push(Claim { name: name.into(), file, bytes, is_writable });
            files.push(UnnamedFile::Own(unnamed));
        }
        Ok(files)
    }
}

/// Adds the contents of the segments that this rank keeps.
pub fn save_segments(
    segments: &[OpenSegment],
    data: &mut Data,
) -> io::Result<Vec<(Segment, SavedFile)>> {
    let kept = segments.iter().filter(|open| open.is_kept);
    kept.map(|open| Ok((open.segment.clone(), save_file(&open.file, Source::Shared, data)?)))
        .collect()
}

fn save_file(
    file: &Arc<File>,
    source: fn(Arc<File>) -> Source,
    data: &mut Data,
) -> io::Result<SavedFile> {
    let add = |run: Range<u64>| data.add(source(file.clone()), run.clone(), run.start);
    let saved = written_runs(file)?.into_iter().map(add).collect();
    Ok(SavedFile { bytes: file.metadata()?.len(), saved })
}

/// The parts of a file that are not holes.
fn written_runs(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut runs, mut position) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => return Ok(runs),
            found => found?,
        };
        position = seek(file, SeekFrom::Hole(start))?;
        runs.push(start / PAGE_BYTES * PAGE_BYTES..position);
    }
}
