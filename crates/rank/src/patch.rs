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
    // SAFETY: the caller's promise.
    unsafe {
        overwrite(find(c"libc.so.6", name), replacement)?;
        // Before 2.34, libpthread has its own copies of `write`, `open` and others.
        if CStr::from_ptr(libc::gnu_get_libc_version()) < c"2.34" {
            overwrite(find(c"libpthread.so.0", name), replacement)?;
        }
    }
    Ok(())
}

/// Null if the library is not loaded or lacks the function.
fn find(library: &CStr, name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and nothing is loaded, so nothing new runs.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    }
}

/// # Safety
/// As for [`redirect`]; `entry` is the function or null.
unsafe fn overwrite(entry: *mut c_void, replacement: *const ()) -> io::Result<()> {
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
