//! Everything in the rank library that depends on the processor.

use std::arch::{asm, global_asm, naked_asm};
use std::ffi::{c_long, c_void};

/// The signature that glibc registers restartable sequences with.
pub const RSEQ_SIGNATURE: usize = 0x5305_3053;

/// The size of the block behind [`thread_block`].
pub const THREAD_BLOCK_BYTES: usize = 64;

// Rust's own thread-locals go through `__tls_get_addr` in a shared library, which may call
// `malloc` after a `dlopen` and so cannot be used in a signal handler.
global_asm!(
    ".pushsection .tbss.belay_thread, \"awT\", @nobits",
    ".balign 16",
    ".globl belay_thread",
    ".hidden belay_thread",
    ".type belay_thread, @tls_object",
    "belay_thread: .zero {bytes}",
    ".popsection",
    bytes = const THREAD_BLOCK_BYTES,
);

/// Memory of the calling thread's own, zero at first.
pub fn thread_block() -> *mut c_void {
    let offset: usize;
    // SAFETY: reads an entry that the dynamic linker has filled.
    unsafe {
        asm!("mov {}, [rip + belay_thread@GOTTPOFF]", out(reg) offset,
            options(pure, readonly, nostack, preserves_flags));
    }
    thread_pointer().wrapping_add(offset) as *mut c_void
}

/// The calling thread's control block, which is also its `pthread_t`.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the block starts with its own address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(readonly, nostack, preserves_flags)) };
    pointer
}

/// A system call that leaves `errno` alone: an error comes back negated.
///
/// # Safety
/// That of the call.
pub unsafe fn syscall<const N: usize>(number: c_long, given: [usize; N]) -> isize {
    let mut arguments = [0; 6];
    arguments[..N].copy_from_slice(&given);
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inlateout("rax") number => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// Pushes the registers that a call preserves, stores the stack pointer in `stack`, and runs
/// `body(argument)`. Returns false after that, or true when [`resume`]d in a restored process.
///
/// Vector registers need nothing here: the kernel has put those of an interrupted thread in its
/// signal frame, which is on the stack too.
///
/// # Safety
/// `stack` is writable and `body` accepts `argument`.
#[unsafe(naked)]
pub unsafe extern "C" fn suspend(
    stack: *mut usize,
    body: unsafe extern "C" fn(*mut c_void),
    argument: *mut c_void,
) -> bool {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "sub rsp, 8; stmxcsr [rsp]; fnstcw [rsp + 4]",
        "mov [rdi], rsp",
        "mov rdi, rdx",
        "call rsi",
        "xor eax, eax",
        "add rsp, 56",
        "ret",
    )
}

/// Returns true from the [`suspend`] that stored `stack`.
///
/// # Safety
/// That call's frames are intact, and the thread pointer is that of its thread.
#[unsafe(naked)]
unsafe extern "C" fn resume(stack: usize) -> ! {
    naked_asm!(
        "mov rsp, rdi",
        "ldmxcsr [rsp]; fldcw [rsp + 4]; add rsp, 8",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        "mov eax, 1",
        "ret",
    )
}

/// Makes the calling thread the one that stored `stack`.
///
/// # Safety
/// As for [`resume`].
pub unsafe fn resume_as(stack: usize, thread_pointer: usize) -> ! {
    const SET_FS: usize = 0x1002;
    // SAFETY: the caller's promise.
    unsafe {
        syscall(libc::SYS_arch_prctl, [SET_FS, thread_pointer]);
        resume(stack)
    }
}

/// Starts a thread that [`resume`]s `stack`. Returns its id, or a negated error.
///
/// # Safety
/// As for [`resume`].
pub unsafe fn resume_in_new_thread(stack: usize, thread_pointer: usize) -> isize {
    const FLAGS: i32 = libc::CLONE_VM
        | libc::CLONE_FS
        | libc::CLONE_FILES
        | libc::CLONE_SIGHAND
        | libc::CLONE_THREAD
        | libc::CLONE_SYSVSEM
        | libc::CLONE_SETTLS;
    let result;
    // SAFETY: the new thread leaves at once for its own stack; the caller's goes on unchanged.
    unsafe {
        asm!("syscall", "test rax, rax", "jnz 2f", "mov rdi, rsp", "jmp {resume}", "2:",
            resume = sym resume,
            inlateout("rax") libc::SYS_clone => result,
            in("rdi") FLAGS as usize, in("rsi") stack, in("rdx") 0, in("r10") 0,
            in("r8") thread_pointer, lateout("rcx") _, lateout("r11") _);
    }
    result
}

/// Permission for the large register sets (AMX), without which their signal frames are refused.
#[derive(Clone, Copy)]
pub struct RegisterPermission(u64);

impl RegisterPermission {
    const GET: usize = 0x1022;
    const REQUEST: usize = 0x1023;
    const TILE_DATA: usize = 18;

    pub fn save() -> Self {
        let mut features = 0_u64;
        // SAFETY: writes one word; a kernel without the request writes nothing.
        unsafe { syscall(libc::SYS_arch_prctl, [Self::GET, (&raw mut features).addr()]) };
        Self(features)
    }

    pub fn restore(self) {
        if self.0 & (1 << Self::TILE_DATA) != 0 {
            // SAFETY: touches no memory. Loading an empty tile state then makes the kernel enlarge
            // this thread's register area, as it must before `sigreturn` can load the real one.
            unsafe {
                if syscall(libc::SYS_arch_prctl, [Self::REQUEST, Self::TILE_DATA]) == 0 {
                    let mut one_tile = [0_u8; 64];
                    (one_tile[0], one_tile[16], one_tile[48]) = (1, 4, 1);
                    asm!("ldtilecfg [{}]", "tilezero tmm0", "tilerelease", in(reg) &one_tile);
                }
            }
        }
    }
}

/// Copies `length` bytes past the caches, which a snapshot would otherwise empty.
///
/// # Safety
/// Both ranges are mapped whole pages and do not overlap.
pub unsafe fn copy_pages(from: usize, to: usize, length: usize) {
    // SAFETY: the caller's promise. It is assembly because the source includes this very stack.
    unsafe {
        asm!(
            "2:",
            "movdqa xmm0, [{from}]", "movdqa xmm1, [{from} + 16]",
            "movdqa xmm2, [{from} + 32]", "movdqa xmm3, [{from} + 48]",
            "prefetcht0 [{from} + 2048]",
            "movntdq [{to}], xmm0", "movntdq [{to} + 16], xmm1",
            "movntdq [{to} + 32], xmm2", "movntdq [{to} + 48], xmm3",
            "add {from}, 64", "add {to}, 64", "sub {length}, 64", "jnz 2b",
            "sfence",
            from = inout(reg) from => _, to = inout(reg) to => _, length = inout(reg) length => _,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _, options(nostack),
        );
    }
}

/// Passes its return address on as an argument.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> std::ffi::c_int {
    std::arch::naked_asm!("mov rdi, [rsp]", "jmp {}", sym crate::mpi::yield_for)
}
