//! Keeps this library in the programs that a script starts after setting or unsetting `LD_PRELOAD`.
//!
//! Without it each copy of the program would run as a job of one rank, unprotected.

use std::ffi::{CStr, c_char, c_int};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::{env, io, ptr, slice};

use belay_control::layout::RANK_LIBRARY;
use belay_control::rank::AGENT_VARIABLE;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::with_errno;
use crate::patch;
use crate::x86_64::syscall;

const PRELOAD: &[u8] = b"LD_PRELOAD=";

/// This library's path.
static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();

type Strings = *const *const c_char;

/// Replaced in place, so that `execvp` and `posix_spawn` are seen too.
///
/// # Safety
/// The process has one thread.
pub unsafe fn install() -> io::Result<()> {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default().into_vec();
    let Some(library) = entries(&list).find(|path| path.ends_with(RANK_LIBRARY.as_bytes())) else {
        return Ok(());
    };
    LIBRARY.get_or_init(|| library.to_vec());
    // SAFETY: the signature matches, with the caller's promise.
    unsafe { patch::redirect(c"execve", execve as _) }
}

fn entries(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| b": ".contains(byte))
}

/// It may run after `vfork`, so it does not allocate.
unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    // SAFETY: the caller's strings, and lists of them that end in null.
    let execute = |environment: Strings| unsafe {
        syscall(libc::SYS_execve, [path.addr(), arguments.addr(), environment.addr()])
    };
    let Some(library) = LIBRARY.get().filter(|_| !environment.is_null()) else {
        return with_errno(execute(environment));
    };
    // SAFETY: as above.
    let variables = unsafe {
        let count = (0..).take_while(|&at| !environment.add(at).read().is_null()).count();
        slice::from_raw_parts(environment, count).iter().map(|&one| CStr::from_ptr(one).to_bytes())
    };
    let is_in_job = variables.clone().any(|one| one.starts_with(AGENT_VARIABLE.as_bytes()));
    let theirs = variables.clone().rev().find_map(|one| one.strip_prefix(PRELOAD));
    let theirs = theirs.unwrap_or_default();
    if !is_in_job || entries(theirs).any(|path| path == library) {
        return with_errno(execute(environment));
    }

    let list_bytes = (variables.len() + 2) * size_of::<usize>();
    let pieces = [PRELOAD, library, b":", theirs, b"\0"];
    let bytes = list_bytes + pieces.iter().map(|piece| piece.len()).sum::<usize>();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping of zeros, with room for the list, its null, and the new variable.
    with_errno(unsafe {
        match mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) {
            Err(_) => -libc::ENOMEM as isize,
            Ok(memory) => {
                let (list, preload) =
                    (memory.cast::<*const u8>(), memory.cast::<u8>().add(list_bytes));
                let text = pieces.into_iter().flatten();
                text.enumerate().for_each(|(at, &byte)| preload.add(at).write(byte));
                let others = variables.filter(|one| !one.starts_with(PRELOAD)).map(<[u8]>::as_ptr);
                let all = others.chain([preload.cast_const()]);
                all.enumerate().for_each(|(at, one)| list.add(at).write(one));
                let result = execute(list.cast());
                let _ = munmap(memory, bytes);
                result
            }
        }
    })
}
