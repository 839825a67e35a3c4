//! Syscalls as the registers of a stopped x86-64 task hold them.

use nix::errno::Errno;

use crate::abi::numbers::{low_i32, register};
use crate::host::Syscall;
use crate::host::ptrace::Registers;

// The kernel's own results for an interrupted call. It never shows them to the program: on the
// way out it restarts the call, or turns them into EINTR.

/// EINTR if a handler without SA_RESTART runs.
pub const ERESTARTSYS: i64 = 512;
/// Never EINTR.
pub const ERESTARTNOINTR: i64 = 513;
/// EINTR if any handler runs.
pub const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;

const SYSCALL_INSTRUCTION_LENGTH: u64 = 2;
const MAX_ERRNO: i64 = 4095;

pub trait SyscallRegisters {
    /// The call that the task is in or is leaving.
    fn syscall(&self) -> Option<Syscall>;
    fn result(&self) -> i64;
    fn with_result(self, result: i64) -> Self;
    /// The address of the instruction that made the call.
    fn call_site(&self) -> u64;
    /// About to make `syscall` with the instruction at `site`.
    fn calling(self, syscall: Syscall, site: u64) -> Self;
}

impl SyscallRegisters for Registers {
    fn syscall(&self) -> Option<Syscall> {
        let args = [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9];
        Some(Syscall { number: low_i32(self.orig_rax), args }).filter(|call| call.number != -1)
    }

    fn result(&self) -> i64 {
        self.rax.cast_signed()
    }

    fn with_result(self, result: i64) -> Self {
        Self { rax: result.cast_unsigned(), ..self }
    }

    fn call_site(&self) -> u64 {
        self.rip.wrapping_sub(SYSCALL_INSTRUCTION_LENGTH)
    }

    fn calling(self, syscall: Syscall, site: u64) -> Self {
        let [rdi, rsi, rdx, r10, r8, r9] = syscall.args;
        let rax = register(syscall.number);
        Self { rip: site, rax, orig_rax: u64::MAX, rdi, rsi, rdx, r10, r8, r9, ..self }
    }
}

pub fn asks_for_restart(result: i64) -> bool {
    [ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK]
        .contains(&result.wrapping_neg())
}

pub fn decode(result: i64) -> nix::Result<i64> {
    match (-MAX_ERRNO..0).contains(&result) {
        true => Err(Errno::from_raw(low_i32(result.unsigned_abs()))),
        false => Ok(result),
    }
}
