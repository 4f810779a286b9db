//! Replaces functions of the C library in place.
//!
//! A preloaded `write` does not see the calls that glibc makes to its own `write`, from stdio for
//! one. A jump written over the function's first instructions catches every caller.

use std::ffi::{CStr, c_void};
use std::io;

use rustix::mm::{MprotectFlags, mprotect};

/// `jmp [rip]` and its address. glibc aligns functions to 16 bytes, so it always fits.
const JUMP_BYTES: usize = 14;

/// Sends every call of glibc's `name` to `replacement`. A name that this glibc lacks is skipped.
///
/// # Safety
/// `replacement` has the function's signature, and the process has one thread.
pub unsafe fn redirect(name: &CStr, replacement: *const ()) -> io::Result<()> {
    // SAFETY: both names are C strings, and glibc is loaded, so nothing new runs.
    let entry = unsafe {
        let glibc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlsym(glibc, name.as_ptr())
    };
    if entry.is_null() {
        return Ok(());
    }
    let mut jump = [0; JUMP_BYTES];
    jump[..2].copy_from_slice(&[0xff, 0x25]);
    jump[6..].copy_from_slice(&replacement.addr().to_le_bytes());

    let page: *mut c_void = entry.map_addr(|address| address & !0xfff);
    let length = entry.addr() + JUMP_BYTES - page.addr();
    let code = MprotectFlags::READ | MprotectFlags::EXEC;
    // SAFETY: the page stays executable throughout, and no other thread can be inside the function.
    unsafe {
        mprotect(page, length, code | MprotectFlags::WRITE)?;
        entry.cast::<[u8; JUMP_BYTES]>().write(jump);
        Ok(mprotect(page, length, code)?)
    }
}
