//! Lets the kernel release the robust mutexes that a restored thread holds when it ends.
//!
//! The kernel marks only those whose owner is the thread's real id, and glibc writes the believed
//! one. So a thread-specific destructor, the last of our code that the thread runs, swaps them.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::{identity, thread};

const OWNER_BITS: u32 = 0x3fff_ffff;
/// Marks a link to a mutex with priority inheritance.
const LINK_FLAG: usize = 1;

/// The kernel's `struct robust_list_head`. Each link points to the next, and the last back here.
#[repr(C)]
struct Head {
    first: usize,
    word_from_link: isize,
}

static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

/// Must come early: glibc sets its first 32 keys without allocating, which a restore may not do.
pub fn install() {
    let mut key = 0;
    // SAFETY: writes one key.
    if unsafe { libc::pthread_key_create(&mut key, Some(hand_over)) } == 0 {
        KEY.get_or_init(|| key);
    }
}

/// Called by each restored thread, with the address of its list.
pub fn watch(head: usize) {
    if let Some(&key) = KEY.get() {
        // SAFETY: the key is ours.
        unsafe { libc::pthread_setspecific(key, ptr::with_exposed_provenance(head)) };
    }
}

unsafe extern "C" fn hand_over(head: *mut c_void) {
    let (believed, real) =
        (identity::thread_id().cast_unsigned(), thread::real_id().cast_unsigned());
    let swap = |word| (word & OWNER_BITS == believed).then_some(word & !OWNER_BITS | real);
    // SAFETY: only this thread changes its list, and each mutex on it is held and so alive.
    unsafe {
        let Head { first: mut link, word_from_link } = head.cast::<Head>().read();
        while link & !LINK_FLAG != head.addr() {
            let entry = ptr::with_exposed_provenance::<usize>(link & !LINK_FLAG);
            let word = &*entry.byte_offset(word_from_link).cast::<AtomicU32>();
            let _ = word.fetch_update(SeqCst, SeqCst, swap);
            link = *entry;
        }
    }
}
