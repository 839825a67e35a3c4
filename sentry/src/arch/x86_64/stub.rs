//! The stub's assembly, and the numbers that it cannot take from libc.

#[path = "frame.rs"]
mod frame;
#[path = "shortcut.rs"]
mod shortcut;
#[path = "stat.rs"]
mod stat;

use core::arch::asm;

pub use self::frame::{ANSWERED, Frame, MAX_PAGE_SIZE};
pub use self::shortcut::claim_listing;
pub use self::stat::RawStat;
use crate::sys::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};

pub const READ: u64 = 0;
pub const WRITE: u64 = 1;
pub const OPEN: u64 = 2;
pub const CLOSE: u64 = 3;
pub const STAT: u64 = 4;
pub const FSTAT: u64 = 5;
pub const LSTAT: u64 = 6;
pub const LSEEK: u64 = 8;
pub const MMAP: u64 = 9;
pub const MPROTECT: u64 = 10;
pub const MUNMAP: u64 = 11;
pub const BRK: u64 = 12;
pub const RT_SIGACTION: u64 = 13;
pub const RT_SIGPROCMASK: u64 = 14;
pub const IOCTL: u64 = 16;
pub const ACCESS: u64 = 21;
pub const GETPID: u64 = 39;
pub const CLONE: u64 = 56;
pub const EXECVE: u64 = 59;
pub const WAIT4: u64 = 61;
pub const FCNTL: u64 = 72;
pub const CHDIR: u64 = 80;
pub const READLINK: u64 = 89;
pub const FCHMOD: u64 = 91;
pub const SETPGID: u64 = 109;
pub const SETSID: u64 = 112;
pub const PRCTL: u64 = 157;
pub const GETTID: u64 = 186;
pub const GETDENTS64: u64 = 217;
pub const CLOCK_GETTIME: u64 = 228;
pub const EXIT_GROUP: u64 = 231;
pub const OPENAT: u64 = 257;
pub const MKDIRAT: u64 = 258;
pub const NEWFSTATAT: u64 = 262;
pub const UNLINKAT: u64 = 263;
pub const LINKAT: u64 = 265;
pub const SYMLINKAT: u64 = 266;
pub const READLINKAT: u64 = 267;
pub const FACCESSAT: u64 = 269;
pub const UTIMENSAT: u64 = 280;
pub const EXECVEAT: u64 = 322;
pub const STATX: u64 = 332;
pub const CLOSE_RANGE: u64 = 436;
pub const FACCESSAT2: u64 = 439;

/// The calls that the shortcut may answer.
#[rustfmt::skip]
pub const ANSWERED_CALLS: &[u64] = &[
    STAT, LSTAT, FSTAT, NEWFSTATAT, STATX, ACCESS, FACCESSAT, FACCESSAT2, READLINK, READLINKAT, OPEN,
    OPENAT, GETDENTS64, FCNTL,
];

/// The call's number and arguments, with an older spelling turned into its successor.
pub fn call_in(frame: &Frame) -> (u64, [u64; 5]) {
    let [first, second, third, fourth, fifth, _] = frame.args;
    let (number, third, fourth) = match frame.number {
        STAT => (NEWFSTATAT, second, 0),
        LSTAT => (NEWFSTATAT, second, AT_SYMLINK_NOFOLLOW),
        ACCESS => (FACCESSAT, second, 0),
        READLINK => (READLINKAT, second, third),
        OPEN => (OPENAT, second, 0),
        number => return (number, [first, second, third, fourth, fifth]),
    };
    (number, [AT_FDCWD, first, third, fourth, 0])
}

pub const O_DIRECTORY: u64 = 0o200_000;
pub const O_NOFOLLOW: u64 = 0o400_000;

// The tracer borrows the instruction before the entry point for calls that it injects.
core::arch::global_asm!(
    ".globl usrun_call_site",
    "usrun_call_site:",
    "syscall",
    ".globl _start",
    "_start:",
    "mov rdi, rsp",
    "call {start}",
    start = sym crate::start,
);

#[inline(always)]
pub unsafe fn syscall(number: u64, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> i64 {
    let result;
    asm!(
        "syscall",
        inlateout("rax") number => result,
        in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
        lateout("rcx") _, lateout("r11") _,
        options(nostack),
    );
    result
}

/// Starts a program at `entry`, with its registers as the kernel would leave them.
pub unsafe fn jump(entry: u64, stack: *mut u64) -> ! {
    // rdx would be taken for a function to run at exit.
    asm!("mov rsp, {}", "xor ebp, ebp", "jmp {}", in(reg) stack, in(reg) entry, in("rdx") 0,
        options(noreturn))
}

/// Where the stub's own memory starts and ends.
pub fn image() -> (u64, u64) {
    let (start, end);
    // SAFETY: it only computes addresses.
    unsafe {
        asm!("lea {}, [rip + __ehdr_start]", "lea {}, [rip + _end]", out(reg) start, out(reg) end,
            options(pure, nomem, nostack));
    }
    (start, end)
}

/// The compiler would call `memcpy`, which the stub does not have.
pub unsafe fn copy(to: u64, from: *const u8, length: usize) {
    asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") length => _,
        options(nostack));
}

/// The compiler would call `memset`, which the stub does not have.
pub unsafe fn zero(start: u64, length: u64) {
    asm!("rep stosb", inout("rdi") start => _, inout("rcx") length => _, in("al") 0u8,
        options(nostack));
}
