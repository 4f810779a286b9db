//! Finds the absolute path, free of symbolic links, of what a system call names.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{CWD, Mode, OFlags, fstatfs, openat};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use crate::facts::{Facts, Medium, Target};
use crate::locality::Scope;
use crate::path::{self, PathBuffer, within};
use crate::shared::Shared;

/// The kernel's own limit.
const MAX_SYMBOLIC_LINKS: usize = 40;

#[derive(FromBytes)]
#[repr(C)]
pub struct Name {
    pub path: PathBuffer,
    spare: [PathBuffer; 2],
}

impl Name {
    /// Becomes the path of an existing file.
    pub fn locate_file(&mut self, target: Target<'_>) -> Result<Medium> {
        if target.is_open_file() && target.descriptor.as_raw_fd() != CWD.as_raw_fd() {
            return describe(target.descriptor, &mut self.path);
        }
        let follow = if target.follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        let path = if target.is_open_file() { c"." } else { target.path };
        let flags = OFlags::PATH | OFlags::CLOEXEC | follow;
        let file = openat(target.descriptor, path, flags, Mode::empty())?;
        describe(file.as_fd(), &mut self.path)
    }

    /// Becomes the path of a directory entry, which need not exist.
    pub fn locate_entry(&mut self, target: Target<'_>) -> Result<Medium> {
        let [wanted, parent] = &mut self.spare;
        wanted.set(target.path.to_bytes())?;
        for _ in 0..MAX_SYMBOLIC_LINKS {
            let (directory, last) = split(wanted.bytes());
            if matches!(last, b"" | b"." | b"..") {
                return Err(Errno::NOENT);
            }
            parent.set(if directory.is_empty() { b"." } else { directory })?;
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let directory = openat(target.descriptor, parent.c_str(), flags, Mode::empty())?;
            let medium = describe(directory.as_fd(), &mut self.path)?;
            if self.path.bytes() != b"/" {
                self.path.extend(b"/")?;
            }
            let directory_bytes = self.path.bytes().len();
            self.path.extend(last)?;
            // Opening a dangling link creates the file that it points to.
            if !target.follow || parent.read_link(CWD, self.path.c_str()).is_err() {
                return Ok(medium);
            }
            let is_absolute = parent.bytes().starts_with(b"/");
            wanted.set(&self.path.bytes()[..if is_absolute { 0 } else { directory_bytes }])?;
            wanted.extend(parent.bytes())?;
        }
        Err(Errno::LOOP)
    }

    /// Whether this is a place that is never rolled back.
    pub fn is_excluded(&self, shared: &Shared) -> bool {
        let path = self.path.bytes();
        let under = |directory: &[u8]| within(path, directory).is_some();
        let mut ours = shared.excluded.iter().chain([&shared.stream(Scope::Common).directory]);
        !path.starts_with(b"/")
            || under(b"/proc")
            || under(b"/sys")
            || under(b"/dev") && !under(b"/dev/shm")
            || shared.local_images.start_of(path).is_some()
            || ours.any(|directory| directory.strip_from(path).is_some())
    }

    /// Of the file, or else of the nearest directory above it that has not been removed.
    pub fn device(&mut self) -> u64 {
        let ([part, _], mut path) = (&mut self.spare, self.path.bytes());
        while !path.is_empty() && part.set(path).is_ok() {
            match Target::name(part.c_str()).cached_facts() {
                Ok(facts) => return facts.device,
                Err(_) => path = split(path).0,
            }
        }
        0
    }

    /// Drops what this node has cached of the path and another has changed since.
    pub fn refresh(&mut self) {
        let path = self.path.bytes();
        let ends = (1..path.len()).filter(|&end| path[end] == b'/').chain([path.len()]);
        let [part, _] = &mut self.spare;
        for end in ends {
            if part.set(&path[..end]).is_ok() {
                Facts::refresh(part.c_str());
            }
        }
    }

    pub fn target(&self) -> Target<'_> {
        Target::name(self.path.c_str())
    }

    /// Paths inside the job directory are stored relative to it, so that it can be moved.
    pub fn stored(&self, shared: &Shared) -> &[u8] {
        match shared.job.strip_from(self.path.bytes()) {
            Some([]) => b".",
            Some(relative) => relative,
            None => self.path.bytes(),
        }
    }
}

fn describe(file: BorrowedFd<'_>, path: &mut PathBuffer) -> Result<Medium> {
    let status = fstatfs(file);
    match path.read_link(CWD, path::of_descriptor(file).c_str()) {
        Ok(()) => Ok(Medium::of(status)),
        Err(_) if status.err() == Some(Errno::BADF) => Err(Errno::BADF),
        // Without `/proc`, the job's own call may well succeed.
        Err(Errno::NOENT | Errno::ACCESS) => Err(Errno::NOTSUP),
        Err(cause) => Err(cause),
    }
}

/// A path's directory, with its slash, and its last component.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
    let start = path[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    (&path[..start], &path[start..end])
}
