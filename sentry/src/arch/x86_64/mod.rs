//! x86-64. `stub.rs` and `shortcut.rs`, beside this file, are compiled only into the stub.

mod frame;
mod layouts;
mod patch;
mod registers;
mod rollback;
mod stat;
mod syscalls;

use nix::fcntl::OFlag;

pub use self::frame::{ANSWERED, MAX_PAGE_SIZE};
pub use self::layouts::{epoll_event, semid_tail};
pub use self::patch::{BYTES_AFTER_SITE, BYTES_BEFORE_SITE, Patch, TRAMPOLINE_SIZE};
pub use self::registers::{
    BREAKPOINT, REGISTER_REQUESTS, Registers, SYSCALL_INSTRUCTION_LENGTH, SignalFrames,
    VectorRegisters,
};
pub use self::rollback::{Rollback, roll_back};
pub use self::stat::RawStat;
pub use self::syscalls::*;

/// The end of the addresses that a program may be loaded at.
pub const ADDRESS_SPACE: u64 = 1 << 47;
pub const ELF_MACHINE: u16 = object::elf::EM_X86_64;
pub const SECCOMP_ARCH: seccompiler::TargetArch = seccompiler::TargetArch::x86_64;
/// The name of `clock_gettime` in the vDSO.
pub const VDSO_CLOCK: &[u8] = b"__vdso_clock_gettime";
/// The kernel's O_LARGEFILE, which libc has as 0.
pub const O_LARGEFILE: OFlag = OFlag::from_bits_retain(0o100_000);

/// What `seccomp_data.arch` holds for a native call, and for one made through `int 0x80`.
#[cfg(test)]
pub const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(test)]
pub const COMPAT_AUDIT_ARCH: u32 = 0x4000_0003;
