//! Raw syscalls, and the few constants that the stub needs.

use core::arch::asm;

pub const WRITE: u64 = 1;
pub const CLOSE: u64 = 3;
pub const MMAP: u64 = 9;
pub const MPROTECT: u64 = 10;
pub const MUNMAP: u64 = 11;
pub const RT_SIGACTION: u64 = 13;
pub const RT_SIGPROCMASK: u64 = 14;
pub const IOCTL: u64 = 16;
pub const GETPID: u64 = 39;
pub const FORK: u64 = 57;
pub const EXECVE: u64 = 59;
pub const WAIT4: u64 = 61;
pub const SETPGID: u64 = 109;
pub const SETSID: u64 = 112;
pub const PRCTL: u64 = 157;
pub const EXIT_GROUP: u64 = 231;
pub const EXECVEAT: u64 = 322;
pub const CLOSE_RANGE: u64 = 436;

pub const PROT_READ_WRITE: u64 = 3;
pub const MAP_PRIVATE: u64 = 0x2;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const MAP_NORESERVE: u64 = 0x4000;
pub const PR_SET_NAME: u64 = 15;

/// Makes a syscall with up to six arguments. A negative result is an errno.
macro_rules! syscall {
    ($number:expr $(, $argument:expr)*) => {{
        let given = [$($argument as u64,)* 0, 0, 0, 0, 0, 0];
        $crate::sys::raw($number, given[0], given[1], given[2], given[3], given[4], given[5])
    }};
}

#[inline(always)]
pub unsafe fn raw(number: u64, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> i64 {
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

pub unsafe fn ask(question: u64, argument: u64) -> i64 {
    syscall!(PRCTL, crate::abi::ASK, question, argument)
}

pub unsafe fn allocate(size: u64) -> u64 {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    must(syscall!(MMAP, 0, size, PROT_READ_WRITE, flags, -1i64))
}

pub unsafe fn must(result: i64) -> u64 {
    if result < 0 { die() } else { result as u64 }
}

pub unsafe fn exit(status: u64) -> ! {
    loop {
        syscall!(EXIT_GROUP, status);
    }
}

/// Past the point of no return of an exec, there is no caller to give an errno to.
pub unsafe fn die() -> ! {
    let message = b"usrun: cannot map the program: out of memory, or on a noexec mount\n";
    syscall!(WRITE, 2, message.as_ptr(), message.len());
    exit(126)
}
