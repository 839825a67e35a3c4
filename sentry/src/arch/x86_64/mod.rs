//! x86-64. `stub.rs`, beside this file, is compiled only into the stub.

mod layouts;
mod registers;
mod syscalls;

use nix::fcntl::OFlag;

pub use self::layouts::{RawStat, epoll_event, semid_tail};
pub use self::registers::{BREAKPOINT, REGISTER_REQUESTS, Registers};
pub use self::syscalls::*;

pub const PAGE_SIZE: usize = 4096;
/// The end of the addresses that a program may be loaded at.
pub const ADDRESS_SPACE: u64 = 1 << 47;
pub const ELF_MACHINE: u16 = object::elf::EM_X86_64;
pub const SECCOMP_ARCH: seccompiler::TargetArch = seccompiler::TargetArch::x86_64;
/// The kernel's O_LARGEFILE, which libc has as 0.
pub const O_LARGEFILE: OFlag = OFlag::from_bits_retain(0o100_000);

/// What `seccomp_data.arch` holds for a native call, and for one made through `int 0x80`.
#[cfg(test)]
pub const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(test)]
pub const COMPAT_AUDIT_ARCH: u32 = 0x4000_0003;
