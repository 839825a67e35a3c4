//! File operations that the runner asks for in place of a program.
//!
//! They are a guest's own calls, so they see the sandbox's view, count against its limits and
//! reach its audit log, and the view needs to hold no program. The exit status is an errno.

use crate::abi::{self, Launch};
use crate::sys::{self, *};

const O_CREATE_TO_WRITE: u64 = 0o1101;
/// O_NOCTTY and O_NONBLOCK: a terminal or a FIFO is turned down, not waited for.
const O_NO_WAITING: u64 = 0o4400;
const ENOENT: i64 = 2;
const EISDIR: i64 = 21;
const EINVAL: i64 = 22;
const BUFFER_SIZE: u64 = 64 << 10;

pub unsafe fn run(launch: &Launch) -> ! {
    let (path, buffer) = (launch.path, sys::allocate(BUFFER_SIZE));
    match launch.file_op {
        abi::READ_FILE => {
            copy(READ, regular(syscall!(OPEN, path, O_NO_WAITING), buffer), 1, buffer)
        }
        abi::LIST_FOLDER => copy(GETDENTS64, check(syscall!(OPEN, path, O_DIRECTORY)), 1, buffer),
        abi::WRITE_FILE => {
            let create = || syscall!(OPEN, path, O_CREATE_TO_WRITE | O_NO_WAITING, 0o666);
            let mut opened = create();
            if opened == -ENOENT {
                make_folders_above(path as *mut u8);
                opened = create();
            }
            let file = regular(opened, buffer);
            copy(READ, 0, file, buffer);
            if launch.mode != abi::SAME_MODE {
                check(syscall!(FCHMOD, file, launch.mode));
            }
        }
        _ => {
            let removed = syscall!(UNLINK, path);
            check(if removed == -EISDIR { syscall!(RMDIR, path) } else { removed });
        }
    }
    sys::exit(0)
}

unsafe fn check(result: i64) -> u64 {
    if result < 0 { sys::exit(result.unsigned_abs()) } else { result.cast_unsigned() }
}

unsafe fn regular(opened: i64, buffer: u64) -> u64 {
    check(syscall!(FSTAT, check(opened), buffer));
    match *((buffer + MODE_OFFSET) as *const u32) & 0o170_000 {
        0o100_000 => opened.cast_unsigned(),
        0o040_000 => check(-EISDIR),
        _ => check(-EINVAL),
    }
}

/// `read` is the syscall that fills the buffer.
unsafe fn copy(read: u64, from: u64, to: u64, buffer: u64) {
    loop {
        let (mut done, length) = (0, check(syscall!(read, from, buffer, BUFFER_SIZE)));
        if length == 0 {
            return;
        }
        while done < length {
            done += check(syscall!(WRITE, to, buffer + done, length - done));
        }
    }
}

/// A failure shows when the file is opened.
unsafe fn make_folders_above(path: *mut u8) {
    let mut end = path.add(1);
    while *end != 0 {
        if *end == b'/' {
            *end = 0;
            syscall!(MKDIR, path, 0o777);
            *end = b'/';
        }
        end = end.add(1);
    }
}
