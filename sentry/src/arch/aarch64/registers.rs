//! Syscalls as the registers of a stopped task hold them, presented as x86-64's kernel would.
//!
//! arm64's kernel differs in two ways. A call's first argument and its result share x0. And before a
//! stop for a signal or an interrupt, it has already forgotten the call, and wound it back if it is
//! to restart. So at those stops the call is recognised by the instructions around the program
//! counter. Whether a handler turns the restart into EINTR is by then decided, and can be chosen
//! only at the exit of a call.

#![allow(unsafe_code)]

use std::arch::asm;

use nix::Result;

use crate::abi::numbers::{low_i32, register};
use crate::abi::{ERESTARTNOINTR, ERESTARTSYS, Syscall, asks_for_restart};
use crate::host::Breakpoint;
use crate::host::ptrace::Stopped;

pub const SYSCALL_INSTRUCTION_LENGTH: u64 = 4;
/// `svc #0`.
pub(super) const SVC: u32 = 0xd400_0001;

const NT_ARM_SYSTEM_CALL: i32 = 0x404;
const NO_CALL: i32 = -1;

/// The ptrace requests that read and write [`Registers`], and write [`VectorRegisters`].
pub const REGISTER_REQUESTS: &[libc::c_uint] =
    &[libc::PTRACE_GETREGSET, libc::PTRACE_SETREGSET, libc::PTRACE_GET_SYSCALL_INFO];

pub const BREAKPOINT: Breakpoint = Breakpoint {
    // SAFETY: the instruction changes nothing, and only stops the task for its tracer.
    raise: |step, value| unsafe { asm!("brk #0", in("x0") value, in("x1") step, options(nostack)) },
    read: |stopped| general(stopped).map(|all| (all.regs[1], all.regs[0].cast_signed())),
    pass: |stopped| {
        if let Ok(all) = general(stopped) {
            set_general(stopped, &libc::user_regs_struct { pc: all.pc + 4, ..all });
        }
    },
};

#[derive(Clone, Copy)]
pub struct Registers {
    /// In a call, `pc` is behind its instruction, and x0 holds its result.
    all: libc::user_regs_struct,
    /// The call's first argument.
    first: u64,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Outside,
    /// At the start of the call with this number.
    Entering(i32),
    Leaving,
    /// Found at a call's instruction. Either the kernel has wound the call back, or it is yet to come.
    AtSite,
}

/// q0 to q31.
pub struct VectorRegisters(pub(super) [u8; 512]);

impl VectorRegisters {
    pub fn write(&self, stopped: &Stopped) {
        stopped.write_set(libc::NT_PRFPREG, &self.0);
    }
}

fn general(stopped: &Stopped) -> Result<libc::user_regs_struct> {
    // SAFETY: the structure holds only integers.
    unsafe { stopped.read_set(libc::NT_PRSTATUS) }
}

fn set_general(stopped: &Stopped, all: &libc::user_regs_struct) {
    stopped.write_set(libc::NT_PRSTATUS, all);
}

/// The kernel has it only at the stops within a call.
fn number(stopped: &Stopped) -> Result<i32> {
    // SAFETY: it is an integer.
    unsafe { stopped.read_set(NT_ARM_SYSTEM_CALL) }
}

fn is_svc(stopped: &Stopped, address: u64) -> bool {
    let word = stopped.read_code(address & !7).map(u64::from_le_bytes);
    word.is_ok_and(|word| (word >> (address % 8 * 8)) & 0xffff_ffff == u64::from(SVC))
}

impl Registers {
    /// At a call's exit, the first argument is not known.
    pub fn read(stopped: &Stopped) -> Result<Self> {
        let (mut all, number) = (general(stopped)?, number(stopped)?);
        let mut first = all.regs[0];
        let place = if number != NO_CALL {
            if stopped.is_at_entry() { Place::Entering(number) } else { Place::Leaving }
        } else if is_svc(stopped, all.pc) {
            all.pc += SYSCALL_INSTRUCTION_LENGTH;
            all.regs[0] = (-ERESTARTSYS).cast_unsigned();
            Place::AtSite
        } else if is_svc(stopped, all.pc.wrapping_sub(SYSCALL_INSTRUCTION_LENGTH)) {
            first = stopped.last_first_argument()?;
            Place::Leaving
        } else {
            Place::Outside
        };
        Ok(Self { all, first, place })
    }

    pub fn write(&self, stopped: &Stopped) {
        let is_in_call = number(stopped).is_ok_and(|number| number != NO_CALL);
        let (all, number) = match self.place {
            Place::Entering(number) => (self.all, number),
            _ if is_in_call && self.needs_exit_stop(false) => (self.all, low_i32(self.all.regs[8])),
            _ => (self.to_run_on(), NO_CALL),
        };
        set_general(stopped, &all);
        if is_in_call {
            stopped.write_set(NT_ARM_SYSTEM_CALL, &number);
        }
    }

    /// What the task would run on with if no handler came.
    pub(super) fn to_run_on(self) -> libc::user_regs_struct {
        let mut all = self.all;
        if self.place != Place::Outside && asks_for_restart(self.result()) {
            (all.pc, all.regs[0]) = (self.call_site(), self.first);
        }
        all
    }

    pub(super) fn outside(all: libc::user_regs_struct) -> Self {
        Self { all, first: all.regs[0], place: Place::Outside }
    }

    /// The call that the task is in or is leaving.
    pub fn syscall(&self) -> Option<Syscall> {
        let [_, second, third, fourth, fifth, sixth, _, _, number, ..] = self.all.regs;
        let args = [self.first, second, third, fourth, fifth, sixth];
        (self.place != Place::Outside).then_some(Syscall { number: low_i32(number), args })
    }

    /// At a syscall stop: the call, if it has not run yet.
    pub fn entered_syscall(&self) -> Option<Syscall> {
        self.syscall().filter(|_| matches!(self.place, Place::Entering(_)))
    }

    /// At such a stop: the same, with another call's number.
    pub fn entering_instead(self, number: i32) -> Self {
        Self { place: Place::Entering(number), ..self }
    }

    pub fn result(&self) -> i64 {
        self.all.regs[0].cast_signed()
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.all.regs[0] = result.cast_unsigned();
        Self { place: Place::Leaving, ..self }
    }

    /// The address of the instruction that made the call.
    pub fn call_site(&self) -> u64 {
        self.all.pc.wrapping_sub(SYSCALL_INSTRUCTION_LENGTH)
    }

    pub fn stack_pointer(&self) -> u64 {
        self.all.sp
    }

    /// About to make `syscall` with the instruction at `site`.
    pub fn calling(mut self, syscall: Syscall, site: u64) -> Self {
        self.all.regs[..6].copy_from_slice(&syscall.args);
        (self.all.pc, self.all.regs[8]) = (site, register(syscall.number));
        Self::outside(self.all)
    }

    /// What the kernel makes of [`Self::calling`] once the call has ended with `result`.
    pub fn returned(mut self, result: i64) -> Self {
        self.all.pc += SYSCALL_INSTRUCTION_LENGTH;
        self.with_result(result)
    }

    /// Whether the task is leaving a call at `site`, or is about to make it again.
    pub fn is_at(&self, site: u64) -> bool {
        self.call_site() == site
    }

    /// Whether these hold a restart that a handler would get wrong unless it is set at a call's exit.
    /// One that no handler ends is safe from any that has not come yet, since that has its own stop.
    pub fn needs_exit_stop(&self, before_handler: bool) -> bool {
        let result = self.result();
        self.place == Place::Leaving
            && asks_for_restart(result)
            && (before_handler || result != -ERESTARTNOINTR)
    }
}

/// The calls that the last few signals were delivered at. A task that has returned from a handler
/// looks as if it were just leaving its call, but the kernel then has another call's first argument.
#[derive(Default)]
pub struct SignalFrames(Vec<Registers>);

impl SignalFrames {
    const MAX_NESTING: usize = 8;

    pub fn note(&mut self, at_signal: impl FnOnce() -> Option<Registers>) {
        if let Some(registers) = at_signal().filter(|it| it.place != Place::Outside) {
            // The signal may be the next to find the task at the same place.
            if !self.0.iter().any(|known| is_same_place(known, &registers)) {
                self.0.insert(0, registers);
                self.0.truncate(Self::MAX_NESTING);
            }
        }
    }

    pub fn has_returned_to(&self, now: &Registers) -> bool {
        let is_left = |known: &Registers| is_same_place(known, now) && known.first != now.first;
        now.place == Place::Leaving && self.0.iter().any(is_left)
    }
}

fn is_same_place(one: &Registers, other: &Registers) -> bool {
    let [one, other] = [one, other].map(|it| (it.all.pc, it.all.sp, &it.all.regs[1..]));
    one == other
}

#[cfg(test)]
impl Registers {
    pub fn zeroed() -> Self {
        Self::outside(libc::user_regs_struct { regs: [0; 31], sp: 0, pc: 0, pstate: 0 })
    }
}
