//! All that depends on the processor.

pub const LINE_BYTES: usize = 64;

/// From here up the string instruction repays its start-up time.
const LEAST_STRING_COPY_BYTES: usize = 1024;

/// Copies between memory that another core has just used and memory of this core's own.
///
/// `rep movsb` writes whole lines without first fetching them from the other core, which makes it
/// three times as fast here as a vector loop. Whether `memcpy` uses it depends on the C library.
///
/// # Safety
/// Unless `length` is zero, `from` may be read and `to` written for that many bytes.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, length: usize) {
    if (8..=16).contains(&length) {
        // SAFETY: the caller's promise. The two words cover the bytes, and are read first.
        return unsafe {
            let words = [0, length - 8].map(|at| (at, from.add(at).cast::<u64>().read_unaligned()));
            words.into_iter().for_each(|(at, word)| to.add(at).cast::<u64>().write_unaligned(word));
        };
    }
    #[cfg(target_arch = "x86_64")]
    if length >= LEAST_STRING_COPY_BYTES && to.addr().abs_diff(from.addr()) >= length {
        // SAFETY: the caller's promise. Later stores are not reordered before a string operation.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") to => _,
                inout("rsi") from => _,
                inout("rcx") length => _,
                options(nostack, preserves_flags),
            );
        };
    }
    if length != 0 {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(from, to, length) };
    }
}

#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see, whatever the address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address as *const i8);
    }
}

#[inline(always)]
pub fn prefetch_to_write(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above. Processors that lack the instruction do nothing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

/// A number, never zero, that no other live thread has and that a restore does not change.
#[inline(always)]
pub fn thread_mark() -> usize {
    let mark;
    // SAFETY: a thread's control block starts with its own address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) mark, options(pure, nomem, nostack, preserves_flags));
    }
    mark
}
