//! MPICH 5 makes a segment in `/dev/shm` even for a rank that is alone on its node, and removes it
//! only in `MPI_Finalize`. Every killed rank would leave one behind, so it gets a nameless one.

use std::ffi::{CStr, c_char, c_int};

use super::lifecycle::has_joined;
use super::symbols::call_next;
use super::windows;

const MPICH_PREFIXES: [&[u8]; 2] = [b"/mpich_shm_", b"/mpich_vci_"];

#[unsafe(no_mangle)]
unsafe extern "C" fn shm_open(name: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller passes a C string, and the arguments are passed on as they came.
    unsafe {
        let bytes = CStr::from_ptr(name).to_bytes();
        if has_joined()
            && !windows::are_shared()
            && MPICH_PREFIXES.iter().any(|prefix| bytes.starts_with(prefix))
        {
            return libc::memfd_create(c"mpich".as_ptr(), libc::MFD_CLOEXEC);
        }
        call_next!(shm_open(name, flags, mode))
    }
}
