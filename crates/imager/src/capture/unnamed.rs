//! Files that cannot be opened again by name, whose contents go into the image.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;

use belay_image::PAGE_BYTES;
use belay_image::process::UnnamedFile;
use rustix::fs::{OFlags, SeekFrom, fcntl_getfl, seek};
use rustix::io::Errno;

use super::data::{Data, Source};
use super::{Assumptions, Claim};
use crate::proc::Region;

#[derive(Default)]
struct Found {
    name: OsString,
    file: (u64, u64),
    opened: Option<Rc<File>>,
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
        self.found[index].opened = Some(Rc::new(opened));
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
        data: &mut Data,
        assumptions: &mut Assumptions,
    ) -> io::Result<Vec<UnnamedFile>> {
        let mut files = Vec::new();
        for Found { name, file, opened, is_writable, views } in self.found {
            let mut unnamed = UnnamedFile { bytes: 0, saved: Vec::new() };
            if let Some(opened) = opened {
                unnamed.bytes = opened.metadata()?.len();
                for run in written_runs(&opened)? {
                    unnamed.saved.push(data.add(
                        Source::File(opened.clone()),
                        run.clone(),
                        run.start,
                    ));
                }
            } else {
                for (addresses, offset) in views {
                    let extent = data.add(Source::Kernel, addresses, offset);
                    unnamed.bytes = unnamed.bytes.max(offset + extent.length);
                    unnamed.saved.push(extent);
                }
            }
            let bytes = 0..unnamed.bytes;
            assumptions.private.push(Claim { name: name.into(), file, bytes, is_writable });
            files.push(unnamed);
        }
        Ok(files)
    }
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
