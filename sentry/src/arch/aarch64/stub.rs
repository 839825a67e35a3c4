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

pub const FCNTL: u64 = 25;
pub const IOCTL: u64 = 29;
pub const MKDIRAT: u64 = 34;
pub const UNLINKAT: u64 = 35;
pub const SYMLINKAT: u64 = 36;
pub const LINKAT: u64 = 37;
pub const FACCESSAT: u64 = 48;
pub const CHDIR: u64 = 49;
pub const FCHMOD: u64 = 52;
pub const OPENAT: u64 = 56;
pub const CLOSE: u64 = 57;
pub const GETDENTS64: u64 = 61;
pub const LSEEK: u64 = 62;
pub const READ: u64 = 63;
pub const WRITE: u64 = 64;
pub const READLINKAT: u64 = 78;
pub const NEWFSTATAT: u64 = 79;
pub const FSTAT: u64 = 80;
pub const UTIMENSAT: u64 = 88;
pub const EXIT_GROUP: u64 = 94;
pub const CLOCK_GETTIME: u64 = 113;
pub const RT_SIGACTION: u64 = 134;
pub const RT_SIGPROCMASK: u64 = 135;
pub const SETPGID: u64 = 154;
pub const SETSID: u64 = 157;
pub const PRCTL: u64 = 167;
pub const GETPID: u64 = 172;
pub const GETTID: u64 = 178;
pub const BRK: u64 = 214;
pub const MUNMAP: u64 = 215;
pub const CLONE: u64 = 220;
pub const EXECVE: u64 = 221;
pub const MMAP: u64 = 222;
pub const MPROTECT: u64 = 226;
pub const WAIT4: u64 = 260;
pub const EXECVEAT: u64 = 281;
pub const STATX: u64 = 291;
pub const CLOSE_RANGE: u64 = 436;
pub const FACCESSAT2: u64 = 439;

/// The calls that the shortcut may answer.
pub const ANSWERED_CALLS: &[u64] =
    &[FSTAT, NEWFSTATAT, STATX, FACCESSAT, FACCESSAT2, READLINKAT, OPENAT, GETDENTS64, FCNTL];

/// The call's number and arguments. None has an older spelling here.
pub fn call_in(frame: &Frame) -> (u64, [u64; 5]) {
    let [first, second, third, fourth, fifth, _] = frame.args;
    (frame.number, [first, second, third, fourth, fifth])
}

pub const O_DIRECTORY: u64 = 0o040_000;
pub const O_NOFOLLOW: u64 = 0o100_000;

// The tracer borrows the instruction before the entry point for calls that it injects.
core::arch::global_asm!(
    ".balign 4",
    ".globl usrun_call_site",
    "usrun_call_site:",
    "svc 0",
    ".globl _start",
    "_start:",
    "mov x0, sp",
    "bl {start}",
    start = sym crate::start,
);

#[inline(always)]
pub unsafe fn syscall(number: u64, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> i64 {
    let result;
    asm!(
        "svc 0",
        in("x8") number,
        inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
        options(nostack),
    );
    result
}

/// Starts a program at `entry`, with its registers as the kernel would leave them.
pub unsafe fn jump(entry: u64, stack: *mut u64) -> ! {
    // x0 would be taken for a function to run at exit.
    asm!("mov sp, x1", "mov x29, 0", "mov x30, 0", "br x16", in("x1") stack, in("x16") entry,
        in("x0") 0, options(noreturn))
}

/// Where the stub's own memory starts and ends.
pub fn image() -> (u64, u64) {
    let (start, end);
    // SAFETY: it only computes addresses.
    unsafe {
        asm!("adr {}, __ehdr_start", "adr {}, _end", out(reg) start, out(reg) end,
            options(pure, nomem, nostack));
    }
    (start, end)
}

/// The compiler would call `memcpy`, which the stub does not have.
pub unsafe fn copy(to: u64, from: *const u8, length: usize) {
    asm!(
        "2:", "cmp {length}, 8", "b.lo 3f",
        "ldr {word}, [{from}], 8", "str {word}, [{to}], 8", "sub {length}, {length}, 8", "b 2b",
        "3:", "cbz {length}, 4f",
        "ldrb {word:w}, [{from}], 1", "strb {word:w}, [{to}], 1", "sub {length}, {length}, 1", "b 3b",
        "4:",
        to = inout(reg) to => _, from = inout(reg) from => _, length = inout(reg) length => _,
        word = out(reg) _, options(nostack),
    );
}

/// The compiler would call `memset`, which the stub does not have.
pub unsafe fn zero(start: u64, length: u64) {
    asm!(
        "2:", "cmp {length}, 8", "b.lo 3f", "str xzr, [{to}], 8", "sub {length}, {length}, 8", "b 2b",
        "3:", "cbz {length}, 4f", "strb wzr, [{to}], 1", "sub {length}, {length}, 1", "b 3b",
        "4:",
        to = inout(reg) start => _, length = inout(reg) length => _, options(nostack),
    );
}
