//! The memory through which a rank passes its snapshot to its agent.

use std::os::fd::AsFd;

use rustix::mm::{self, MapFlags, ProtFlags};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Maps the area at an address that lets it use huge pages.
pub fn map(area: impl AsFd, length: usize) -> rustix::io::Result<*mut u8> {
    let (anywhere, padded) = (std::ptr::null_mut(), length + HUGE_PAGE_BYTES);
    // SAFETY: the first mapping only finds room, and the second takes its address as a hint, so
    // neither replaces anything.
    unsafe {
        let room = mm::mmap_anonymous(anywhere, padded, ProtFlags::empty(), MapFlags::PRIVATE)?;
        mm::munmap(room, padded)?;
        let hint = room.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = mm::mmap(hint, length, access, MapFlags::SHARED, area, 0)?;
        mm::madvise(start, length, mm::Advice::LinuxDontFork)?;
        mm::madvise(start, length, mm::Advice::LinuxDontDump)?;
        Ok(start.cast())
    }
}
