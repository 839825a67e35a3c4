//! Puts a thread that is inside the shortcut back at its site, so that no signal handler, unwinder
//! or runtime ever sees an address or a stack that is not the program's.
//!
//! All that it reads is the guest's to change, and decides only that thread's own registers.

use std::ops::Range;

use super::frame::{
    ANSWERED, ANSWERED_OFFSET, FRAME_DEPTH, Frame, SCRATCH_DEPTH, STACK_SIZE, STACKS, VECTORS,
};
use super::patch::{ENTER_AT, LINK_AT, SAVE_AT, SITE_AT, TRAMPOLINE_SIZE};
use super::registers::{Registers, VectorRegisters};
use crate::arch::labels::{GuestMemory, Shortcut};

/// N, Z, C and V.
const FLAGS: u64 = 0xf << 28;
/// What kind of indirect branch led to the next instruction.
const BRANCH_TYPE: u64 = 0x3 << 10;

pub struct Rollback {
    pub registers: Registers,
    pub vectors: Option<Box<VectorRegisters>>,
    /// A fault where it stopped was the shortcut's, and not that of an instruction of the program's.
    pub hides_fault: bool,
}

/// `None` if the thread is not inside the shortcut. Its trampolines are in `areas`.
pub fn roll_back(
    shortcut: &Shortcut,
    now: Registers,
    areas: &[Range<u64>],
    memory: &impl GuestMemory,
) -> Option<Rollback> {
    let (mut all, mut vectors) = (now.to_run_on(), None);
    let stack = all.sp & !(STACK_SIZE - 1);
    // First back to the trampoline.
    if (shortcut.enter..shortcut.saved).contains(&all.pc) {
        all.pc = all.regs[30];
    } else if stack.wrapping_sub(shortcut.stacks) < STACKS * STACK_SIZE {
        // Read first, since another thread may take the stack once it is free.
        vectors = Some(Box::new(VectorRegisters(memory.read(stack + VECTORS)?)));
        let outcome = (all.pc == shortcut.claimed).then_some(all.regs[0]);
        all.sp = memory.read(stack)?;
        restore(&mut all, outcome, memory)?;
    } else if (shortcut.saved..shortcut.left).contains(&all.pc) {
        restore(&mut all, None, memory)?;
    }

    let area = areas.iter().find(|area| area.contains(&all.pc))?;
    let offset = (all.pc - area.start) % TRAMPOLINE_SIZE as u64;
    let word = |at: u64| memory.read::<u64>(all.pc - offset + at);
    let site = word(SITE_AT).filter(|_| word(ENTER_AT) == Some(shortcut.enter))?;
    if offset > SAVE_AT {
        [all.regs[16], all.regs[30]] = memory.read(all.sp.wrapping_sub(SCRATCH_DEPTH))?;
    }
    all.pc = match offset {
        0 => site.wrapping_sub(4),
        _ if offset < LINK_AT + ANSWERED_OFFSET => site,
        _ => site.wrapping_add(4),
    };
    all.pstate &= !BRANCH_TYPE;
    Some(Rollback { registers: Registers::outside(all), vectors, hides_fault: offset != 0 })
}

fn restore(
    all: &mut libc::user_regs_struct,
    outcome: Option<u64>,
    memory: &impl GuestMemory,
) -> Option<()> {
    let frame: Frame = memory.read(all.sp.wrapping_sub(FRAME_DEPTH))?;
    if memory.read(frame.stack) == Some(all.sp) {
        memory.write_word(frame.stack, 0);
    }
    let (below_x16, above_x16) = frame.upper.split_at(7);
    let saved = [&frame.args[..], &frame.lower, &[frame.number], below_x16, &[0], above_x16];
    all.regs[..30].copy_from_slice(&saved.concat());
    (all.pc, all.pstate) = (frame.link, all.pstate & !FLAGS | frame.flags & FLAGS);
    if outcome.unwrap_or(frame.outcome) == ANSWERED {
        all.pc = frame.link.wrapping_add(ANSWERED_OFFSET);
        all.regs[0] = frame.result.cast_unsigned();
    }
    Some(())
}
