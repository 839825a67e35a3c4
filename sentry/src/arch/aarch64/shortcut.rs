//! The way into the shortcut and out of it. It keeps every register that `svc` would: all but x0.
//!
//! A trampoline saves x16 and x30, and calls `usrun_enter`. The frame lies below the stack pointer,
//! which is safe because no signal handler runs in here: `rollback.rs` puts the thread back at its
//! site first, and goes by these labels to know where the registers are.

use core::mem::offset_of;

use super::frame::{
    ANSWERED, ANSWERED_OFFSET, FRAME_DEPTH, Frame, SCRATCH_DEPTH, STACK_SIZE, STACKS, VECTORS,
};

// The trampoline's store comes first, and must be the frame's end.
const _: () = assert!(FRAME_DEPTH.is_multiple_of(16) && SCRATCH_DEPTH == 32);

core::arch::global_asm!(
    ".pushsection .bss",
    ".balign {stack_size}",
    ".globl usrun_stacks",
    "usrun_stacks:",
    ".zero {stack_size} * {stacks}",
    ".popsection",
    ".globl usrun_hits",
    ".set usrun_hits, {hits}",

    // Stores or loads the frame at x16, from x2 up to its link.
    ".macro general op",
    "\\op x2, x3, [x16, 16]", "\\op x4, x5, [x16, 32]", "\\op x6, x7, [x16, 48]",
    "\\op x8, x9, [x16, 64]", "\\op x10, x11, [x16, 80]", "\\op x12, x13, [x16, 96]",
    "\\op x14, x15, [x16, 112]", "\\op x17, x18, [x16, 128]", "\\op x19, x20, [x16, 144]",
    "\\op x21, x22, [x16, 160]", "\\op x23, x24, [x16, 176]", "\\op x25, x26, [x16, 192]",
    "\\op x27, x28, [x16, 208]", "\\op x29, x30, [x16, 224]",
    ".endm",
    // The same for the vector registers, in the stack at x19.
    ".macro vectors op",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
    "\\op q\\n, [x19, {vectors} + 16 * \\n]",
    ".endr",
    ".endm",

    // Until the frame is whole, only x16 changes.
    ".globl usrun_enter",
    "usrun_enter:",
    "sub x16, sp, {depth}",
    "stp x0, x1, [x16]",
    "general stp",
    "stp xzr, xzr, [x16, {stack}]",
    "mrs x16, nzcv",
    "stur x16, [sp, {flags} - {depth}]",

    // From here to `usrun_left`, the vector registers are the thread's.
    ".globl usrun_saved",
    "usrun_saved:",
    "cmp x8, 512",
    "b.hs 4f",
    "adr x0, {numbers}",
    "lsr x1, x8, 6",
    "ldr x0, [x0, x1, lsl 3]",
    "lsr x0, x0, x8",
    "tbz x0, 0, 4f",
    "mov x20, sp",
    "sub x0, sp, {depth}",
    "adr x19, usrun_stacks",
    "add x2, x19, {stack_size} * {stacks}",
    "2:",
    "str x19, [x0, {stack}]",
    "8:",
    "ldaxr x1, [x19]",
    "cbnz x1, 3f",
    "stxr w1, x20, [x19]",
    "cbnz w1, 8b",
    "vectors str",
    "add sp, x19, {stack_size} - 16",
    "b 7f",
    "3:",
    "add x19, x19, {stack_size}",
    "cmp x19, x2",
    "b.lo 2b",
    "b 4f",
    "6:",
    "mov sp, x20",
    "stlr xzr, [x19]",
    "4:",
    "sub x16, sp, {depth}",
    "general ldp",
    "ldr x0, [x16, {outcome}]",
    "mov x1, {answered}",
    "cmp x0, x1",
    "ldr x0, [x16]",
    "b.ne 5f",
    "ldr x0, [x16, {result}]",
    "add x30, x30, {answered_offset}",
    "5:",
    "ldr x1, [x16, {flags}]",
    "msr nzcv, x1",
    "ldr x1, [x16, 8]",
    "ret",
    ".globl usrun_left",
    "usrun_left:",

    // Everywhere else, the stack pointer is in one of the stub's stacks.
    "7:",
    "bl {answer}",
    "vectors ldr",
    "b 6b",

    // The sentry writes these.
    ".balign 64",
    ".globl usrun_trampolines",
    "usrun_trampolines:",
    ".zero 4096",

    stack_size = const STACK_SIZE,
    stacks = const STACKS,
    vectors = const VECTORS,
    depth = const FRAME_DEPTH,
    answered = const ANSWERED,
    answered_offset = const ANSWERED_OFFSET,
    outcome = const offset_of!(Frame, outcome),
    result = const offset_of!(Frame, result),
    stack = const offset_of!(Frame, stack),
    flags = const offset_of!(Frame, flags),
    hits = sym crate::answers::HITS,
    numbers = sym crate::answers::NUMBERS,
    answer = sym crate::answers::answer,
);

core::arch::global_asm!(
    ".globl usrun_claim",
    "usrun_claim:",
    "mov x9, x0",
    "mov x0, x1",
    "mov x1, {answered}",
    "mov x2, 1",
    "mov x8, {lseek}",
    "svc 0",
    // Here alone, the outcome is in x0 and not yet in the frame.
    ".globl usrun_claimed",
    "usrun_claimed:",
    "str x0, [x9, {outcome}]",
    "ret",
    answered = const ANSWERED,
    lseek = const super::LSEEK,
    outcome = const offset_of!(Frame, outcome),
);

/// Moves a directory's position on by [`ANSWERED`], and makes the new one the frame's outcome. So
/// the call is answered at the instant that its listing is consumed, if that was at its start.
pub unsafe fn claim_listing(frame: *mut Frame, fd: u64) {
    core::arch::asm!("bl usrun_claim", in("x0") frame, in("x1") fd, clobber_abi("C"));
}
