//! Memory that the agent owns and a rank copies itself into.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;

use belay_image::Image;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm;

use crate::{HUGE_PAGE_BYTES, size};

pub struct Staging {
    file: File,
    memory: NonNull<u8>,
    length: u64,
    resident: u64,
    /// How many bytes of the last snapshot it holds.
    pub(crate) filled: u64,
    pub(crate) from_files: u64,
}

// SAFETY: the mapping belongs to the value, like a `Vec`'s memory.
unsafe impl Send for Staging {}

impl Staging {
    /// An area with room for `bytes`, which takes no memory until it is used.
    pub fn new(bytes: u64) -> io::Result<Self> {
        let length = bytes.max(1).next_multiple_of(HUGE_PAGE_BYTES);
        let file = File::from(memfd_create("belay-staging", MemfdFlags::CLOEXEC)?);
        file.set_len(length)?;
        let memory = belay_control::staging::map(&file, size(length))?;
        let memory = NonNull::new(memory).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { file, memory, length, resident: 0, filled: 0, from_files: 0 })
    }

    pub fn capacity(&self) -> u64 {
        self.length
    }

    /// How much of the last snapshot came from files and shared memory.
    pub fn bytes_from_files(&self) -> u64 {
        self.from_files
    }

    /// The memory that it takes now.
    pub fn resident_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    /// Touches the first `bytes` now, so that the rank does not wait for fresh memory later.
    pub fn make_resident(&mut self, bytes: u64) {
        let end = bytes.min(self.length).next_multiple_of(HUGE_PAGE_BYTES);
        for start in (self.resident..end).step_by(size(HUGE_PAGE_BYTES)) {
            // Shared memory seldom gets huge pages unasked, but from Linux 6.1 a range with one
            // page in it can be collapsed. They are quicker to get, to map and to write out.
            self.advise(start, 1, libc::MADV_POPULATE_WRITE);
            self.advise(start, HUGE_PAGE_BYTES, libc::MADV_COLLAPSE);
            self.advise(start, HUGE_PAGE_BYTES, libc::MADV_POPULATE_WRITE);
        }
        self.resident = self.resident.max(end);
    }

    /// Only for advice that changes speed; an older kernel ignores it.
    fn advise(&self, start: u64, length: u64, advice: i32) {
        // SAFETY: the range is inside the mapping, and no advice used here changes its contents.
        unsafe {
            libc::madvise(self.memory.as_ptr().add(size(start)).cast(), size(length), advice)
        };
    }

    pub(crate) fn identity(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.ino())
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lives as long as `self`. The rank writes only when told to, and
        // then not where this process does.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr(), size(self.length)) }
    }

    /// Makes it hold `image`'s pages if they fit in the memory that it has, and says whether it does.
    pub(crate) fn load(&mut self, image: &Image) -> bool {
        let bytes = image.contents.data_bytes;
        if image.matches(self.contents()) {
            return true;
        }
        if bytes > self.resident.max(self.filled) {
            return false;
        }
        self.filled = bytes;
        image.read_pages(&mut self.bytes_mut()[..size(bytes)]).is_ok()
            && image.matches(self.contents())
    }

    /// The part of the last snapshot that it holds.
    pub fn contents(&self) -> &[u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), size(self.filled)) }
    }
}

impl AsFd for Staging {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Frees the memory although a rank may still have it mapped.
        let _ = self.file.set_len(0);
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { mm::munmap(self.memory.as_ptr().cast(), size(self.length)) };
    }
}
