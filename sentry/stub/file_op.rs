//! File operations that the runner asks for in place of a program.
//!
//! They are a guest's own calls, so they see the sandbox's view, count against its limits and
//! reach its audit log, and the view needs to hold no program. The exit status is an errno.

use crate::abi::{self, Launch};
use crate::sys::{self, *};
use crate::tree_op;

const O_CREATE_TO_WRITE: u64 = 0o1101;
/// O_NOCTTY and O_NONBLOCK: a terminal or a FIFO is turned down, not waited for.
pub const O_NO_WAITING: u64 = 0o4400;
const AT_REMOVEDIR: u64 = 0x200;
pub const ENOENT: i64 = 2;
const EISDIR: i64 = 21;
pub const EINVAL: i64 = 22;
pub const BUFFER_SIZE: u64 = 64 << 10;

pub unsafe fn run(launch: &Launch) -> ! {
    let (path, buffer) = (launch.path, sys::allocate(BUFFER_SIZE));
    match launch.file_op {
        abi::READ_FILE => copy(regular(open(path, O_NO_WAITING, 0), buffer), 1, buffer),
        abi::LIST_FOLDER => tree_op::describe(path, false, buffer),
        abi::PACK_FOLDER => tree_op::describe(path, true, buffer),
        abi::UNPACK_FOLDER => tree_op::unpack(path, buffer),
        abi::WRITE_FILE => {
            let create = || open(path, O_CREATE_TO_WRITE | O_NO_WAITING, 0o666);
            let file = regular(with_folders_above(path, create), buffer);
            copy(0, file, buffer);
            if launch.mode != abi::SAME_MODE {
                check(syscall!(FCHMOD, file, launch.mode));
            }
        }
        _ => {
            let remove = |flags: u64| syscall!(UNLINKAT, AT_FDCWD, path, flags);
            let removed = remove(0);
            check(if removed == -EISDIR { remove(AT_REMOVEDIR) } else { removed });
        }
    }
    sys::exit(0)
}

pub unsafe fn check(result: i64) -> u64 {
    if result < 0 { sys::exit(result.unsigned_abs()) } else { result.cast_unsigned() }
}

unsafe fn regular(opened: i64, buffer: u64) -> u64 {
    check(syscall!(FSTAT, check(opened), buffer));
    match (*(buffer as *const RawStat)).mode & 0o170_000 {
        0o100_000 => opened.cast_unsigned(),
        0o040_000 => check(-EISDIR),
        _ => check(-EINVAL),
    }
}

unsafe fn copy(from: u64, to: u64, buffer: u64) {
    while let length @ 1.. = check(syscall!(READ, from, buffer, BUFFER_SIZE)) {
        write_all(to, buffer, length);
    }
}

pub unsafe fn write_all(to: u64, buffer: u64, length: u64) {
    let mut done = 0;
    while done < length {
        done += check(syscall!(WRITE, to, buffer + done, length - done));
    }
}

/// If `call` misses a folder above `path`, makes those and calls it again.
pub unsafe fn with_folders_above(path: u64, call: impl Fn() -> i64) -> i64 {
    let result = call();
    if result != -ENOENT {
        return result;
    }
    let mut end = (path + 1) as *mut u8;
    while *end != 0 {
        if *end == b'/' {
            *end = 0;
            syscall!(MKDIRAT, AT_FDCWD, path, 0o777);
            *end = b'/';
        }
        end = end.add(1);
    }
    call()
}
