//! The way into the shortcut and out of it. It keeps every register that `syscall` would.
//!
//! A trampoline jumps to `usrun_enter` with the site in rcx and the stack pointer in r11, the two
//! registers that `syscall` destroys. No signal handler runs in here: `rollback.rs` puts the thread
//! back at its site first, and goes by these labels to know where the registers are.

use core::mem::offset_of;

use super::frame::{ANSWERED, FRAME_DEPTH, Frame, STACK_SIZE, STACKS, VECTORS};

core::arch::global_asm!(
    ".pushsection .bss",
    ".balign {stack_size}",
    ".globl usrun_stacks",
    "usrun_stacks:",
    ".zero {stack_size} * {stacks}",
    ".popsection",
    ".globl usrun_hits",
    ".set usrun_hits, {hits}",

    // Until the frame is whole, only the stack pointer changes.
    ".globl usrun_enter",
    "usrun_enter:",
    "lea rsp, [r11 - 128]",
    "pushfq", "push rcx", "push 0", "push 0", "push 0",
    "push r15", "push r14", "push r13", "push r12", "push rbp", "push rbx",
    "push r9", "push r8", "push r10", "push rdx", "push rsi", "push rdi", "push rax",

    // From here to `usrun_left`, r11 finds the frame, and the vector registers are the thread's.
    ".globl usrun_saved",
    "usrun_saved:",
    "cmp rax, 512",
    "jae 4f",
    "bt qword ptr [rip + {numbers}], rax",
    "jnc 4f",
    "lea rbx, [rip + usrun_stacks]",
    "lea rdx, [rbx + {stack_size} * {stacks}]",
    "2:",
    "mov [rsp + {stack}], rbx",
    "xor eax, eax",
    "lock cmpxchg [rbx], r11",
    "je 3f",
    "add rbx, {stack_size}",
    "cmp rbx, rdx",
    "jb 2b",
    "jmp 4f",
    "3:",
    "fxsave64 [rbx + {vectors}]",
    "cld",
    "mov rdi, rsp",
    "lea rsp, [rbx + {stack_size} - 16]",
    "jmp 7f",
    "6:",
    "lea rsp, [r11 - {depth}]",
    "mov qword ptr [rbx], 0",
    "4:",
    "mov rax, [rsp]",
    "mov rcx, [rsp + {site}]",
    "cmp qword ptr [rsp + {outcome}], {answered}",
    "jne 5f",
    "mov rax, [rsp + {result}]",
    "add rcx, 2",
    "5:",
    "pop rdi", "pop rdi", "pop rsi", "pop rdx", "pop r10", "pop r8", "pop r9",
    "pop rbx", "pop rbp", "pop r12", "pop r13", "pop r14", "pop r15",
    "add rsp, {flags} - {outcome}",
    "popfq",
    "mov rsp, r11",
    "jmp rcx",
    ".globl usrun_left",
    "usrun_left:",

    // Everywhere else, the stack pointer is in one of the stub's stacks.
    "7:",
    "call {answer}",
    "fxrstor64 [rbx + {vectors}]",
    "mov r11, [rbx]",
    "jmp 6b",

    // The sentry writes these.
    ".balign 64",
    ".globl usrun_trampolines",
    "usrun_trampolines:",
    ".fill 4096, 1, 0xcc",

    stack_size = const STACK_SIZE,
    stacks = const STACKS,
    vectors = const VECTORS,
    depth = const FRAME_DEPTH,
    answered = const ANSWERED,
    outcome = const offset_of!(Frame, outcome),
    result = const offset_of!(Frame, result),
    stack = const offset_of!(Frame, stack),
    site = const offset_of!(Frame, site),
    flags = const offset_of!(Frame, flags),
    hits = sym crate::answers::HITS,
    numbers = sym crate::answers::NUMBERS,
    answer = sym crate::answers::answer,
);

core::arch::global_asm!(
    ".globl usrun_claim",
    "usrun_claim:",
    "mov r8, rdi",
    "mov rdi, rsi",
    "mov esi, {answered}",
    "mov edx, 1",
    "mov eax, {lseek}",
    "syscall",
    // Here alone, the outcome is in rax and not yet in the frame.
    ".globl usrun_claimed",
    "usrun_claimed:",
    "mov [r8 + {outcome}], rax",
    "ret",
    answered = const ANSWERED,
    lseek = const super::LSEEK,
    outcome = const offset_of!(Frame, outcome),
);

/// Moves a directory's position on by [`ANSWERED`], and makes the new one the frame's outcome. So
/// the call is answered at the instant that its listing is consumed, if that was at its start.
pub unsafe fn claim_listing(frame: *mut Frame, fd: u64) {
    core::arch::asm!("call usrun_claim", in("rdi") frame, in("rsi") fd, clobber_abi("C"));
}
