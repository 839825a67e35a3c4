//! The calls that the shortcut answers. Arguments that the sentry would refuse are left to it.

use core::mem::MaybeUninit;

use super::layout::*;
use super::table::Table;
use super::walk::{self, AT_FDCWD, is_null, path_at};
use crate::arch::{Frame, RawStat};
use crate::sys::{self, *};

const AT_EACCESS: u64 = 0x200;
const AT_NO_AUTOMOUNT: u64 = 0x800;
const AT_EMPTY_PATH: u64 = 0x1000;
const AT_STATX_DONT_SYNC: u64 = 0x4000;
const F_GETFL: u64 = 3;
const O_ACCMODE: i64 = 3;
const O_CREAT: u64 = 0o100;
const O_TMPFILE: u64 = 0o20_000_000;
const SEEK_CUR: u64 = 1;
const EINVAL: i64 = -22;

/// A bit for each of these calls' numbers.
pub static NUMBERS: [u64; 8] = {
    let (mut bits, mut next) = ([0; 8], 0);
    while next < ANSWERED_CALLS.len() {
        bits[(ANSWERED_CALLS[next] / 64) as usize % 8] |= 1 << (ANSWERED_CALLS[next] % 64);
        next += 1;
    }
    bits
};

/// Where a status goes, and in which form.
#[derive(Clone, Copy)]
enum Out {
    Stat(u64),
    Statx(u64),
}

impl Out {
    fn size(self) -> usize {
        if matches!(self, Self::Stat(_)) { size_of::<RawStat>() } else { STATX_SIZE }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the kernel reads an int so")]
fn int(register: u64) -> i32 {
    register as i32
}

pub unsafe fn answer(table: &Table, frame: *mut Frame) -> Option<i64> {
    let (number, [first, second, third, fourth, fifth]) = call_in(&*frame);
    let (fd, low) = (int(first), |register: u64| register & 0xffff_ffff);
    match number {
        FSTAT => stat_descriptor(table, fd, Out::Stat(second)),
        NEWFSTATAT => stat(table, fd, second, low(fourth), Out::Stat(third)),
        STATX if int(fourth) >= 0 => stat(table, fd, second, low(third), Out::Statx(fifth)),
        FACCESSAT => access(table, fd, second, low(third), 0),
        FACCESSAT2 => access(table, fd, second, low(third), low(fourth)),
        READLINKAT => read_link(table, fd, second, third, int(fourth)),
        OPENAT => open(table, fd, second, third),
        GETDENTS64 => list(table, frame, fd, second, low(third)),
        FCNTL if low(second) == F_GETFL => status_flags(fd),
        _ => None,
    }
}

/// The kernel's answer is true of all but a token, which has both access bits.
unsafe fn status_flags(fd: i32) -> Option<i64> {
    let flags = syscall!(FCNTL, fd.cast_unsigned(), F_GETFL, 0, 0, 0, MARK);
    (flags >= 0 && flags & O_ACCMODE != O_ACCMODE).then_some(flags)
}

unsafe fn stat(table: &Table, dir: i32, path: u64, flags: u64, out: Out) -> Option<i64> {
    if flags & !(AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | AT_EMPTY_PATH | AT_STATX_DONT_SYNC) != 0 {
        return None;
    } else if flags & AT_EMPTY_PATH != 0 && (path == 0 || path_at(path)?.is_empty()) {
        return stat_descriptor(table, dir, out);
    }
    let (path, Out::Stat(to) | Out::Statx(to)) = (path_at(path)?, out);
    match walk::lookup(table, dir, path, flags & AT_SYMLINK_NOFOLLOW == 0)? {
        Ok(_) if overlaps(path, to, out.size()) => None,
        Ok(node) => {
            let status = table.get(Kind::Status, node.serial)?.status();
            super::count_hit();
            give(&*status, out)
        }
        Err(result) => Some(result),
    }
}

unsafe fn stat_descriptor(table: &Table, fd: i32, out: Out) -> Option<i64> {
    let mut real = MaybeUninit::<RawStat>::uninit();
    if syscall!(FSTAT, fd.cast_unsigned(), real.as_mut_ptr(), 0, 0, 0, MARK) != 0 {
        return None;
    }
    let real = real.assume_init_ref();
    let Some(file) = table.find(Key::new(Kind::File, real.ino, &real.dev.to_ne_bytes())) else {
        let folder = walk::directory(table, fd)?.word(0);
        return give(&*table.get(Kind::Status, folder)?.status(), out);
    };
    let mut status = MaybeUninit::<Status>::uninit();
    sys::copy(status.as_mut_ptr() as u64, file.status().cast(), size_of::<Status>());
    let status = status.assume_init_mut();
    let stat = &mut status.stat;
    let order = |[seconds, nanos]: [i64; 2]| (seconds, nanos);
    let version = |stat: &RawStat| (order(stat.ctime), order(stat.mtime), stat.size, stat.nlink);
    match status.detail {
        BACKS_CONTENT => {
            (stat.size, stat.blocks, stat.block_size) = (real.size, real.blocks, real.block_size);
            (stat.atime, stat.mtime) = (real.atime, real.mtime);
            if order(real.ctime) > order(stat.ctime) {
                stat.ctime = real.ctime;
            }
        }
        BACKS_HOST if version(stat) != version(real) => return None,
        BACKS_HOST => (stat.atime, stat.blocks) = (real.atime, real.blocks),
        _ => {}
    }
    give(status, out)
}

unsafe fn give(status: &Status, out: Out) -> Option<i64> {
    match out {
        Out::Stat(to) | Out::Statx(to) if is_null(to) => return None,
        Out::Stat(to) => sys::copy(to, (&raw const status.stat).cast(), size_of::<RawStat>()),
        Out::Statx(to) => {
            let (head, length) = (status.statx(), size_of::<StatxHead>());
            sys::copy(to, (&raw const head).cast(), length);
            sys::zero(to + length as u64, (STATX_SIZE - length) as u64);
        }
    }
    Some(0)
}

unsafe fn access(table: &Table, dir: i32, path: u64, wanted: u64, flags: u64) -> Option<i64> {
    // While the table is open, every task's real ids are its effective ones.
    if wanted > 7 || flags & !(AT_SYMLINK_NOFOLLOW | AT_EACCESS) != 0 {
        return None;
    }
    match walk::lookup(table, dir, path_at(path)?, flags & AT_SYMLINK_NOFOLLOW == 0)? {
        Ok(_) if wanted == 0 => Some(0),
        Ok(node) => {
            let granted = (*table.get(Kind::Status, node.serial)?.status()).detail;
            (wanted & !u64::from(granted) == 0).then_some(0)
        }
        Err(result) => Some(result),
    }
}

unsafe fn read_link(table: &Table, dir: i32, path: u64, to: u64, size: i32) -> Option<i64> {
    let size = usize::try_from(size).ok().filter(|&size| size > 0)?;
    let path = path_at(path)?;
    let node = match walk::lookup(table, dir, path, false)? {
        Ok(node) if node.is_symlink() => node,
        Ok(_) => return Some(EINVAL),
        Err(result) => return Some(result),
    };
    let length = node.target.len().min(size);
    if is_null(to) || overlaps(path, to, length) {
        return None;
    }
    sys::copy(to, node.target.as_ptr(), length);
    i64::try_from(length).ok()
}

/// The real call may still follow, and must find its path as it was.
fn overlaps(path: &[u8], to: u64, length: usize) -> bool {
    let start = path.as_ptr() as u64;
    to <= start + path.len() as u64 && start < to.wrapping_add(length as u64)
}

/// Only a failure can be answered.
unsafe fn open(table: &Table, dir: i32, path: u64, flags: u64) -> Option<i64> {
    if flags & (O_CREAT | O_TMPFILE) != 0 {
        return None;
    }
    // Through a descriptor, programs mostly open what they have just listed, and asking costs a call.
    let path = path_at(path).filter(|path| dir == AT_FDCWD || path.first() == Some(&b'/'))?;
    walk::lookup(table, dir, path, flags & O_NOFOLLOW == 0)?.err()
}

/// Gives a whole listing at once, or says that it has ended.
unsafe fn list(table: &Table, frame: *mut Frame, fd: i32, to: u64, size: u64) -> Option<i64> {
    let directory = walk::directory(table, fd)?;
    let fd = u64::from(fd.cast_unsigned());
    match syscall!(LSEEK, fd, 0, SEEK_CUR).cast_unsigned() {
        0 if !is_null(to) => {}
        position => return (position != 0 && position % LISTING_END == 0).then_some(0),
    }
    let listing = table.get(Kind::Listing, directory.word(0))?;
    let entries = listing.rest(1);
    if listing.word(0) != directory.word(1) || entries.len() as u64 > size {
        return None;
    }
    sys::copy(to, entries.as_ptr(), entries.len());
    if table.is_unchanged() {
        (&raw mut (*frame).result).write_volatile(i64::try_from(entries.len()).ok()?);
        claim_listing(frame, fd);
    }
    // The claim itself has said whether the call is answered.
    None
}
