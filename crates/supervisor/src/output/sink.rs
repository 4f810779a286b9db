//! The supervisor's own standard output and standard error.

use std::os::fd::BorrowedFd;

use belay_control::node::Stream;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

/// The size of a file before and after a write; empty for anything but a file.
pub type Span = std::ops::Range<u64>;

pub fn descriptor(stream: Stream) -> BorrowedFd<'static> {
    if stream == Stream::Stdout { stdout() } else { stderr() }
}

/// As after `2>&1`.
pub fn are_one() -> bool {
    let identity = |fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(stdout()) == identity(stderr())
}

/// Only for a file.
pub fn size(stream: Stream) -> Option<u64> {
    let found = fstat(descriptor(stream)).ok()?;
    let is_file = FileType::from_raw_mode(found.st_mode) == FileType::RegularFile;
    found.st_size.try_into().ok().filter(|_| is_file)
}

/// Also for descriptors that whoever shares them has made non-blocking.
pub fn write(stream: Stream, mut bytes: &[u8]) -> Result<Span, Errno> {
    let (fd, before) = (descriptor(stream), size(stream));
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            Err(error) => return Err(error),
        }
    }
    Ok(before.map_or(0..0, |before| before..size(stream).unwrap_or(before)))
}
