//! Paths that need no allocation.

use std::ffi::CStr;
use std::fmt;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::readlinkat_raw;
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

pub const PATH_BYTES: usize = 4096;

/// A path of fewer than `N` bytes, kept with its terminator.
#[derive(FromBytes)]
#[repr(C)]
pub struct PathBuffer<const N: usize = PATH_BYTES> {
    length: usize,
    bytes: [u8; N],
}

impl<const N: usize> PathBuffer<N> {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub fn c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = length;
        self.bytes[length] = 0;
    }

    pub fn set(&mut self, bytes: &[u8]) -> Result<()> {
        self.truncate(0);
        self.extend(bytes)
    }

    pub fn extend(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.length + bytes.len();
        if end >= N {
            return Err(Errno::NAMETOOLONG);
        }
        self.bytes[self.length..end].copy_from_slice(bytes);
        self.truncate(end);
        Ok(())
    }

    pub fn extend_with(&mut self, text: impl fmt::Display) -> Result<()> {
        fmt::Write::write_fmt(self, format_args!("{text}")).map_err(|_| Errno::NAMETOOLONG)
    }

    /// Becomes the content of a symbolic link.
    pub fn read_link(&mut self, directory: BorrowedFd<'_>, link: &CStr) -> Result<()> {
        let length = readlinkat_raw(directory, link, &mut self.bytes[..])?;
        self.truncate(length.min(N - 1));
        if length < N { Ok(()) } else { Err(Errno::NAMETOOLONG) }
    }
}

impl<const N: usize> fmt::Write for PathBuffer<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.extend(text.as_bytes()).map_err(|_| fmt::Error)
    }
}

/// A path of ours under `/proc`.
pub fn short(text: fmt::Arguments<'_>) -> PathBuffer<48> {
    let mut path = PathBuffer { length: 0, bytes: [0; 48] };
    path.extend_with(text).expect("a number and a few words fit");
    path
}

/// The link through which an open file can be named and opened again.
pub fn of_descriptor(descriptor: BorrowedFd<'_>) -> PathBuffer<48> {
    short(format_args!("/proc/thread-self/fd/{}", descriptor.as_raw_fd()))
}

/// The rest of `path` if it is `directory` or lies under it.
pub fn within<'a>(path: &'a [u8], directory: &[u8]) -> Option<&'a [u8]> {
    match path.strip_prefix(directory)? {
        [] => Some(&[]),
        [b'/', rest @ ..] => Some(rest),
        _ => None,
    }
}
