//! Syscalls as the registers of a stopped task hold them.

#![allow(unsafe_code)]

use std::arch::asm;

use nix::Result;

use crate::abi::Syscall;
use crate::abi::numbers::{low_i32, register};
use crate::host::Breakpoint;
use crate::host::ptrace::Stopped;

pub const SYSCALL_INSTRUCTION_LENGTH: u64 = 2;

/// The ptrace requests that read and write [`Registers`], and write [`VectorRegisters`].
pub const REGISTER_REQUESTS: &[libc::c_uint] =
    &[libc::PTRACE_GETREGS, libc::PTRACE_SETREGS, libc::PTRACE_SETFPREGS];

pub const BREAKPOINT: Breakpoint = Breakpoint {
    // SAFETY: the instruction changes nothing, and only stops the task for its tracer.
    raise: |step, value| unsafe { asm!("int3", in("rax") value, in("rdi") step, options(nostack)) },
    read: |stopped| Registers::read(stopped).map(|all| (all.0.rdi, all.result())),
    pass: |_| {},
};

#[derive(Clone, Copy)]
pub struct Registers(pub(super) libc::user_regs_struct);

/// What `fxsave` stores.
pub struct VectorRegisters(pub(super) [u8; size_of::<libc::user_fpregs_struct>()]);

impl VectorRegisters {
    pub fn write(&self, stopped: &Stopped) {
        // SAFETY: this request reads a `user_fpregs_struct`.
        unsafe { stopped.set(libc::PTRACE_SETFPREGS, &self.0) }
    }
}

impl Registers {
    pub fn read(stopped: &Stopped) -> Result<Self> {
        // SAFETY: this request fills a `user_regs_struct`.
        unsafe { stopped.get(libc::PTRACE_GETREGS) }.map(Self)
    }

    pub fn write(&self, stopped: &Stopped) {
        // SAFETY: this request reads a `user_regs_struct`.
        unsafe { stopped.set(libc::PTRACE_SETREGS, &self.0) }
    }

    /// The call that the task is in or is leaving.
    pub fn syscall(&self) -> Option<Syscall> {
        let libc::user_regs_struct { rdi, rsi, rdx, r10, r8, r9, orig_rax, .. } = self.0;
        let call = Syscall { number: low_i32(orig_rax), args: [rdi, rsi, rdx, r10, r8, r9] };
        (call.number != -1).then_some(call)
    }

    /// At a syscall stop: the call, if it has not run yet or the kernel has no such call.
    pub fn entered_syscall(&self) -> Option<Syscall> {
        self.syscall().filter(|_| self.result() == -i64::from(libc::ENOSYS))
    }

    /// At such a stop: the same, with another call's number.
    pub fn entering_instead(mut self, number: i32) -> Self {
        self.0.orig_rax = register(number);
        self
    }

    pub fn result(&self) -> i64 {
        self.0.rax.cast_signed()
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.0.rax = result.cast_unsigned();
        self
    }

    /// The address of the instruction that made the call.
    pub fn call_site(&self) -> u64 {
        self.0.rip.wrapping_sub(SYSCALL_INSTRUCTION_LENGTH)
    }

    pub fn stack_pointer(&self) -> u64 {
        self.0.rsp
    }

    /// About to make `syscall` with the instruction at `site`.
    pub fn calling(mut self, syscall: Syscall, site: u64) -> Self {
        let all = &mut self.0;
        [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9] = syscall.args;
        (all.rip, all.rax, all.orig_rax) = (site, register(syscall.number), u64::MAX);
        self
    }

    /// What the kernel makes of [`Self::calling`] once the call has ended with `result`.
    pub fn returned(mut self, result: i64) -> Self {
        self.0.orig_rax = self.0.rax;
        self.0.rip += SYSCALL_INSTRUCTION_LENGTH;
        self.with_result(result)
    }

    /// Whether the task is leaving a call at `site`, or is about to make it again.
    pub fn is_at(&self, site: u64) -> bool {
        self.0.rip == site || self.call_site() == site
    }

    /// The kernel looks at the result after every stop, so any stop will do for a restart.
    pub fn needs_exit_stop(&self, _before_handler: bool) -> bool {
        false
    }
}

/// Nothing need be kept: after a handler's return, the registers show that no call is under way.
#[derive(Default)]
pub struct SignalFrames;

impl SignalFrames {
    pub fn note(&mut self, _at_signal: impl FnOnce() -> Option<Registers>) {}

    pub fn has_returned_to(&self, _now: &Registers) -> bool {
        false
    }
}

#[cfg(test)]
impl Registers {
    pub fn zeroed() -> Self {
        // SAFETY: the structure holds only integers.
        Self(unsafe { std::mem::zeroed() })
    }
}
