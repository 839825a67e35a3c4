//! A syscall and its result, as the kernel has them on every architecture.

use nix::Result;
use nix::errno::Errno;
use syscalls::Sysno;

use super::numbers::low_i32;

// The kernel's own results for an interrupted call. It never shows them to the program: on the
// way out it restarts the call, or turns them into EINTR.

/// EINTR if a handler without SA_RESTART runs.
pub const ERESTARTSYS: i64 = 512;
/// Never EINTR.
pub const ERESTARTNOINTR: i64 = 513;
/// EINTR if any handler runs.
pub const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;

const MAX_ERRNO: i64 = 4095;

/// A syscall as its registers have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syscall {
    pub number: i32,
    pub args: [u64; 6],
}

impl Syscall {
    /// What it leaves when a signal ends its wait. System V's calls ignore SA_RESTART.
    pub fn restart_code(self) -> i64 {
        let system_v = [Sysno::semop, Sysno::semtimedop, Sysno::msgsnd, Sysno::msgrcv];
        if self.is_among(&system_v) { ERESTARTNOHAND } else { ERESTARTSYS }
    }

    /// A call with its first arguments given and the others zero.
    pub fn new<const N: usize>(name: Sysno, given: [u64; N]) -> Self {
        let args = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        Self { number: name.id(), args }
    }

    pub fn is(&self, name: Sysno) -> bool {
        self.number == name.id()
    }

    pub fn is_among(&self, names: &[Sysno]) -> bool {
        names.iter().any(|&name| self.is(name))
    }
}

/// A result as the kernel puts it in a register.
pub fn encode(result: Result<i64>) -> i64 {
    result.unwrap_or_else(|errno| -(errno as i64))
}

pub fn asks_for_restart(result: i64) -> bool {
    [ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK]
        .contains(&result.wrapping_neg())
}

pub fn decode(result: i64) -> Result<i64> {
    match (-MAX_ERRNO..0).contains(&result) {
        true => Err(Errno::from_raw(low_i32(result.unsigned_abs()))),
        false => Ok(result),
    }
}
