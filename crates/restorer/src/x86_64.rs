use core::arch::{asm, global_asm};
use core::mem::offset_of;

use crate::{Header, Step};

// Position-independent, since it runs from a copy. Takes the header in rdi.
global_asm!(
    ".pushsection .rodata.belay_restorer, \"a\"",
    ".globl belay_restorer_start, belay_restorer_end",
    ".hidden belay_restorer_start, belay_restorer_end",
    "belay_restorer_start:",
    "    mov rbx, rdi",
    "    mov rsp, [rbx + {stack_top}]",
    "    mov r12, [rbx + {steps}]",
    "    xor r13d, r13d",
    "2:  cmp r13, [rbx + {step_count}]",
    "    je 4f",
    "    mov rax, [r12]",
    "    mov rdi, [r12 + 8]",
    "    mov rsi, [r12 + 16]",
    "    mov rdx, [r12 + 24]",
    "    mov r10, [r12 + 32]",
    "    mov r8, [r12 + 40]",
    "    mov r9, [r12 + 48]",
    "    syscall",
    "    mov rcx, [r12 + {expected}]",
    "    cmp rcx, -1",
    "    je 3f",
    "    cmp rcx, rax",
    "    jne 5f",
    "3:  add r12, {step_bytes}",
    "    inc r13",
    "    jmp 2b",
    "4:  mov rdi, rbx",
    "    mov rsi, [rbx + {length}]",
    "    call [rbx + {entry}]",
    "5:  push rax",
    "    push r13",
    "    mov eax, 1", // write
    "    mov rdi, [r12 + {report_to}]",
    "    mov rsi, rsp",
    "    mov edx, 16",
    "    syscall",
    // Wait to be killed, so that the failure is not mistaken for the program's exit.
    "    xor eax, eax", // read
    "    syscall",
    "    mov eax, 231", // exit_group
    "    mov edi, 1",
    "    syscall",
    "belay_restorer_end:",
    ".popsection",
    stack_top = const offset_of!(Header, stack_top),
    steps = const offset_of!(Header, steps),
    step_count = const offset_of!(Header, step_count),
    entry = const offset_of!(Header, entry),
    length = const offset_of!(Header, length),
    expected = const offset_of!(Step, expected),
    report_to = const offset_of!(Step, report_to),
    step_bytes = const size_of::<Step>(),
);

unsafe extern "C" {
    static belay_restorer_start: u8;
    static belay_restorer_end: u8;
}

/// The restorer's machine code.
pub fn code() -> &'static [u8] {
    let (start, end) = (&raw const belay_restorer_start, &raw const belay_restorer_end);
    // SAFETY: the two labels enclose read-only bytes of one section.
    unsafe { core::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// Runs the restorer.
///
/// # Safety
/// `header` starts a complete, executable program; the process has one thread, every signal
/// blocked, and no address registered with the kernel for it to write to.
pub unsafe fn enter(header: *const Header) -> ! {
    // SAFETY: the caller's promise.
    unsafe { asm!("jmp {}", in(reg) (*header).code, in("rdi") header, options(noreturn)) }
}

/// Machine code that passes a call on to `target`.
pub fn jump_to(target: u64) -> [u8; 12] {
    // mov rax, target; jmp rax
    let mut code = [0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xe0];
    code[2..10].copy_from_slice(&target.to_le_bytes());
    code
}

/// Machine code that returns `-ENOSYS`: `mov rax, -38; ret`.
pub const NOT_IMPLEMENTED: [u8; 12] = [0x48, 0xc7, 0xc0, 0xda, 0xff, 0xff, 0xff, 0xc3, 0, 0, 0, 0];
