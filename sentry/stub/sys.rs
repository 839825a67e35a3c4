//! Raw syscalls, and the few constants that the stub needs.

pub use crate::arch::*;

pub const PROT_READ_WRITE: u64 = 3;
pub const MAP_PRIVATE: u64 = 0x2;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const MAP_NORESERVE: u64 = 0x4000;
pub const NO_FILE: u64 = u64::MAX;
pub const PR_SET_NAME: u64 = 15;
pub const AT_FDCWD: u64 = (-100_i64).cast_unsigned();
pub const AT_SYMLINK_NOFOLLOW: u64 = 0x100;

/// Makes a syscall with up to six arguments. A negative result is an errno.
macro_rules! syscall {
    ($number:expr $(, $argument:expr)*) => {{
        let given = [$($argument as u64,)* 0, 0, 0, 0, 0, 0];
        $crate::arch::syscall($number, given[0], given[1], given[2], given[3], given[4], given[5])
    }};
}

pub unsafe fn request(request: u64, argument: u64) -> i64 {
    syscall!(PRCTL, crate::abi::STUB_REQUEST, request, argument)
}

pub unsafe fn open(path: u64, flags: u64, mode: u64) -> i64 {
    syscall!(OPENAT, AT_FDCWD, path, flags, mode)
}

pub unsafe fn allocate(size: u64) -> u64 {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    must(syscall!(MMAP, 0, size, PROT_READ_WRITE, flags, NO_FILE))
}

/// The result of a call that must not fail.
pub unsafe fn must(result: i64) -> u64 {
    if result < 0 { die() } else { result.cast_unsigned() }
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

/// Lossless, since usrun runs only on 64-bit machines.
#[expect(clippy::cast_possible_truncation)]
pub fn to_usize(value: u64) -> usize {
    value as usize
}
