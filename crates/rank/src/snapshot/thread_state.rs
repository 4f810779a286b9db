//! What the kernel holds for one thread, besides its registers.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use super::signals::{self, Taken};
use crate::x86_64::{RSEQ_SIGNATURE, RegisterPermission, syscall, thread_pointer};
use crate::{clocks, identity, robust, thread};

/// Where glibc 2.35 and later keep a thread's restartable-sequence area, and its length.
static RSEQ: OnceLock<Option<(isize, usize)>> = OnceLock::new();

/// Looks the area up; `dlsym` cannot be called later, with threads parked.
pub fn find_rseq_area() {
    RSEQ.get_or_init(|| {
        // SAFETY: the two symbols have these types in every glibc that has them.
        let (offset, size) = unsafe {
            let find = |name: &std::ffi::CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let offset = *find(c"__rseq_offset").cast::<isize>().as_ref()?;
            (offset, *find(c"__rseq_size").cast::<c_uint>().as_ref()?)
        };
        // The size counts the fields in use, but at least the original 32 bytes are registered.
        (size > 0).then_some((offset, (size as usize).max(32)))
    });
}

fn register_rseq(flags: c_int) {
    if let Some(&Some((offset, length))) = RSEQ.get() {
        let area = thread_pointer().wrapping_add_signed(offset);
        // SAFETY: the area is the one that glibc set aside for the kernel.
        unsafe { syscall(libc::SYS_rseq, [area, length, flags as usize, RSEQ_SIGNATURE]) };
    }
}

/// Stops the kernel from writing to this thread's memory, which is about to be replaced.
pub fn unregister_from_kernel() {
    const UNREGISTER: c_int = 1;
    find_rseq_area();
    register_rseq(UNREGISTER);
}

pub struct ThreadState {
    id_address: usize,
    robust_list: [usize; 2],
    alternate_stack: libc::stack_t,
    name: [u8; 16],
    processor_nanoseconds: i64,
    registers: RegisterPermission,
    /// Queued again when the state is dropped, in this process or a restored one.
    _pending: Taken,
}

impl ThreadState {
    pub fn save() -> Self {
        let mut state = Self {
            id_address: identity::id_address(),
            robust_list: [0; 2],
            alternate_stack: libc::stack_t { ss_sp: std::ptr::null_mut(), ss_flags: 0, ss_size: 0 },
            name: [0; 16],
            processor_nanoseconds: clocks::now(libc::CLOCK_THREAD_CPUTIME_ID),
            registers: RegisterPermission::save(),
            _pending: signals::take_pending_of_thread(),
        };
        let [head, length] = state.robust_list.each_mut().map(|word| (&raw mut *word).addr());
        // SAFETY: each call fills the field that it is given.
        unsafe {
            syscall(libc::SYS_get_robust_list, [0, head, length]);
            syscall(libc::SYS_sigaltstack, [0, (&raw mut state.alternate_stack).addr()]);
            syscall(libc::SYS_prctl, [libc::PR_GET_NAME as usize, (&raw mut state.name).addr()]);
        }
        state.alternate_stack.ss_flags &= !libc::SS_ONSTACK;
        state
    }

    pub fn restore(&self) {
        // SAFETY: gives the kernel the addresses that it had, in memory that is back in place.
        unsafe {
            syscall(libc::SYS_set_tid_address, [self.id_address]);
            syscall(libc::SYS_set_robust_list, self.robust_list);
            syscall(libc::SYS_sigaltstack, [(&raw const self.alternate_stack).addr(), 0]);
            syscall(libc::SYS_prctl, [libc::PR_SET_NAME as usize, (&raw const self.name).addr()]);
        }
        robust::watch(self.robust_list[0]);
        register_rseq(0);
        self.registers.restore();
        thread::local().earlier_nanoseconds.store(self.processor_nanoseconds, Relaxed);
    }

    /// Once the clocks are restored: glibc goes on waiting for the time behind this pointer.
    pub fn adjust_deadline(&self) {
        let published = thread::local().deadline.load(Relaxed);
        // SAFETY: it points into this thread's stack, at plain numbers. A `longjmp` out of the wait
        // leaves it set, so it is trusted only while it still knows its own address.
        if let Some(deadline) = unsafe { published.as_mut() }
            && deadline.home == published.addr()
        {
            deadline.update();
        }
    }
}
