//! File operations on a whole folder, which read or write a stream of [`FileRecord`]s.

use crate::file_op::{
    BUFFER_SIZE, EINVAL, ENOENT, O_NO_WAITING, check, with_folders_above, write_all,
};
use crate::file_record::{FileRecord, MAX_DEPTH, MAX_TEXT};
use crate::sys::{self, *};

const O_CREATE_NEW: u64 = 0o301;
const ELOOP: i64 = 40;
const ESTALE: i64 = 116;
const S_IFMT: u64 = 0o170_000;
const S_IFDIR: u64 = 0o040_000;
const S_IFREG: u64 = 0o100_000;
const S_IFLNK: u64 = 0o120_000;
const RECORD_SIZE: u64 = size_of::<FileRecord>() as u64;
/// Offsets in a `linux_dirent64`.
const D_RECLEN: u64 = 16;
const D_TYPE: u64 = 18;
const D_NAME: u64 = 19;
const DIRENTS_SIZE: u64 = 8 << 10;

/// Describes the entries of the folder at `path`, and if it `packs` all below them with contents.
pub unsafe fn describe(path: u64, packs: bool, buffer: u64) {
    walk(check(open(path, O_DIRECTORY, 0)), 0, packs, buffer);
    zero(buffer, RECORD_SIZE);
    write_all(1, buffer, RECORD_SIZE);
}

unsafe fn walk(folder: u64, depth: u64, packs: bool, buffer: u64) {
    if depth > MAX_DEPTH {
        check(-ELOOP);
    }
    let dirents = sys::allocate(DIRENTS_SIZE);
    while let length @ 1.. = check(syscall!(GETDENTS64, folder, dirents, DIRENTS_SIZE)) {
        let mut dirent = dirents;
        while dirent < dirents + length {
            let name = (dirent + D_NAME) as *const [u8; 3];
            if !matches!(*name, [b'.', 0, _] | [b'.', b'.', 0]) {
                visit(folder, dirent, depth, packs, buffer);
            }
            dirent += length_of(dirent);
        }
    }
    syscall!(MUNMAP, dirents, DIRENTS_SIZE);
    syscall!(CLOSE, folder);
}

unsafe fn length_of(dirent: u64) -> u64 {
    u64::from(*((dirent + D_RECLEN) as *const u16))
}

unsafe fn visit(folder: u64, dirent: u64, depth: u64, packs: bool, buffer: u64) {
    let name = dirent + D_NAME;
    let found = syscall!(NEWFSTATAT, folder, name, buffer, AT_SYMLINK_NOFOLLOW);
    if found == -ENOENT {
        return;
    } else if found < 0 {
        // A folder that can be read and not searched still gives names and types.
        zero(buffer, size_of::<RawStat>() as u64);
        (*(buffer as *mut RawStat)).mode = u32::from(*((dirent + D_TYPE) as *const u8)) << 12;
    }
    let stat = &*(buffer as *const RawStat);
    let mut record = FileRecord {
        depth,
        mode: stat.mode.into(),
        size: stat.size,
        modified: [stat.mtime[0].cast_unsigned(), stat.mtime[1].cast_unsigned()],
        owner: [stat.uid, stat.gid],
        name_length: length_of(dirent) - D_NAME,
        target_length: 0,
    };
    if record.mode & S_IFMT == S_IFLNK {
        let length = syscall!(READLINKAT, folder, name, buffer, MAX_TEXT);
        record.target_length = length.max(0).cast_unsigned();
    }
    write_all(1, &raw const record as u64, RECORD_SIZE);
    write_all(1, name, record.name_length);
    write_all(1, buffer, record.target_length);
    if !packs {
        return;
    }
    check(found);
    let open = |flags: u64| check(syscall!(OPENAT, folder, name, flags | O_NOFOLLOW));
    match record.mode & S_IFMT {
        S_IFDIR => walk(open(O_DIRECTORY), depth + 1, packs, buffer),
        S_IFREG => {
            let file = open(O_NO_WAITING);
            check(copy_exactly(file, 1, record.size, buffer));
            syscall!(CLOSE, file);
        }
        _ => {}
    }
}

/// Makes the files that descriptor 0 describes, in the folder `path`, which ends in a slash. The
/// name of one that fails goes to descriptor 1.
pub unsafe fn unpack(path: u64, buffer: u64) {
    check(with_folders_above(path, || syscall!(CHDIR, path)));
    let space = sys::allocate(RECORD_SIZE + 2 * MAX_TEXT);
    let name = space + RECORD_SIZE;
    loop {
        read_exactly(space, RECORD_SIZE);
        let record = &*(space as *const FileRecord);
        if record.name_length == 0 {
            return;
        } else if record.name_length.max(record.target_length) > MAX_TEXT {
            check(-EINVAL);
        }
        read_exactly(name, record.name_length + record.target_length);
        if let Err(errno) = make(record, name, name + record.name_length, buffer) {
            write_all(1, name, record.name_length - 1);
            check(errno);
        }
    }
}

unsafe fn make(record: &FileRecord, name: u64, target: u64, buffer: u64) -> Result<(), i64> {
    let done = |result: i64| u64::try_from(result).map_err(|_| result);
    let kind = record.mode & S_IFMT;
    if kind != S_IFDIR {
        syscall!(UNLINKAT, AT_FDCWD, name);
    }
    let made = with_folders_above(name, || match kind {
        S_IFDIR => syscall!(MKDIRAT, AT_FDCWD, name, 0o700),
        S_IFREG => open(name, O_CREATE_NEW, 0o600),
        S_IFLNK => syscall!(SYMLINKAT, target, AT_FDCWD, name),
        _ => syscall!(LINKAT, AT_FDCWD, target, AT_FDCWD, name),
    });
    let file = match kind {
        S_IFDIR => match open(name, O_DIRECTORY, 0) {
            // Why it could not be made says more.
            opened if opened == -ENOENT => return Err(if made < 0 { made } else { opened }),
            opened => done(opened)?,
        },
        S_IFREG => done(made)?,
        _ => return done(made).map(drop),
    };
    done(copy_exactly(0, file, record.size, buffer))?;
    done(syscall!(FCHMOD, file, record.mode & !S_IFMT))?;
    let times = [record.modified, record.modified];
    done(syscall!(UTIMENSAT, AT_FDCWD, name, &raw const times, 0))?;
    done(syscall!(CLOSE, file)).map(drop)
}

/// ESTALE if `from` ends too early, as a file does that has shrunk since it was described.
unsafe fn copy_exactly(from: u64, to: u64, mut left: u64, buffer: u64) -> i64 {
    while left > 0 {
        let length = match syscall!(READ, from, buffer, left.min(BUFFER_SIZE)) {
            0 => return -ESTALE,
            errno @ ..0 => return errno,
            length => length.cast_unsigned(),
        };
        write_all(to, buffer, length);
        left -= length;
    }
    0
}

unsafe fn read_exactly(to: u64, length: u64) {
    let mut done = 0;
    while done < length {
        let read = syscall!(READ, 0, to + done, length - done);
        done += check(if read == 0 { -EINVAL } else { read });
    }
}
