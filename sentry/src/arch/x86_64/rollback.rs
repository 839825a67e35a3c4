//! Puts a thread that is inside the shortcut back at its site, so that no signal handler, unwinder
//! or runtime ever sees an address or a stack that is not the program's.
//!
//! All that it reads is the guest's to change, and decides only that thread's own registers.

use std::ops::Range;

use super::frame::{ANSWERED, FRAME_DEPTH, Frame, STACK_SIZE, STACKS, VECTORS};
use super::patch::{ENTER_AT, SITE_AT, START_AT, TRAMPOLINE_SIZE, target_of};
use super::registers::{Registers, SYSCALL_INSTRUCTION_LENGTH, VectorRegisters};
use crate::arch::labels::{GuestMemory, Shortcut};

const SINGLE_STEP: u64 = 0x100;

pub struct Rollback {
    pub registers: Registers,
    pub vectors: Option<Box<VectorRegisters>>,
    /// A fault where it stopped was the shortcut's, and not that of an instruction of the program's.
    pub hides_fault: bool,
}

/// `None` if the thread is not inside the shortcut. Its trampolines are in `areas`.
pub fn roll_back(
    shortcut: &Shortcut,
    mut now: Registers,
    areas: &[Range<u64>],
    memory: &impl GuestMemory,
) -> Option<Rollback> {
    let all = &mut now.0;
    let (mut vectors, mut hides_fault) = (None, true);
    let stack = all.rsp & !(STACK_SIZE - 1);
    if (shortcut.enter..shortcut.saved).contains(&all.rip) {
        (all.rip, all.rsp) = (all.rcx, all.r11);
    } else if (shortcut.saved..shortcut.left).contains(&all.rip) {
        restore(all, all.r11, None, memory)?;
    } else if stack.wrapping_sub(shortcut.stacks) < STACKS * STACK_SIZE {
        // Read first, since another thread may take the stack once it is free.
        vectors = Some(Box::new(VectorRegisters(memory.read(stack + VECTORS)?)));
        let outcome = (all.rip == shortcut.claimed).then_some(all.rax);
        restore(all, memory.read(stack)?, outcome, memory)?;
    } else {
        all.rip = place_in_program(shortcut, all, areas, memory).filter(|&it| it != all.rip)?;
        hides_fault = false;
    }
    // It may have stopped on its way out of one of the shortcut's own calls.
    all.orig_rax = u64::MAX;
    Some(Rollback { registers: now, vectors, hides_fault })
}

/// For a thread in a trampoline or at a jump to one: the same point in the program's own code.
fn place_in_program(
    shortcut: &Shortcut,
    all: &libc::user_regs_struct,
    areas: &[Range<u64>],
    memory: &impl GuestMemory,
) -> Option<u64> {
    let in_area = |at: u64| Some((at, areas.iter().find(|area| area.contains(&at))?));
    let (at, area) =
        in_area(all.rip).or_else(|| in_area(target_of(memory.read(all.rip)?, all.rip)?))?;
    let offset = (at - area.start) % TRAMPOLINE_SIZE as u64;
    let word = |index: usize| memory.read::<u64>(at - offset + index as u64);
    // A thread that steps itself would come back here for ever.
    if word(ENTER_AT)? != shortcut.enter || offset == 0 && all.eflags & SINGLE_STEP != 0 {
        return None;
    }
    Some(word(START_AT)?.wrapping_add(offset).min(word(SITE_AT)?))
}

fn restore(
    all: &mut libc::user_regs_struct,
    stack_pointer: u64,
    outcome: Option<u64>,
    memory: &impl GuestMemory,
) -> Option<()> {
    let frame: Frame = memory.read(stack_pointer.wrapping_sub(FRAME_DEPTH))?;
    if memory.read(frame.stack) == Some(stack_pointer) {
        memory.write_word(frame.stack, 0);
    }
    [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9] = frame.args;
    [all.rbx, all.rbp, all.r12, all.r13, all.r14, all.r15] = frame.preserved;
    (all.rsp, all.eflags) = (stack_pointer, frame.flags);
    (all.rip, all.rax) = match outcome.unwrap_or(frame.outcome) {
        ANSWERED => {
            (frame.site.wrapping_add(SYSCALL_INSTRUCTION_LENGTH), frame.result.cast_unsigned())
        }
        _ => (frame.site, frame.number),
    };
    Some(())
}
