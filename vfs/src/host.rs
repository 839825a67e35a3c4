//! The host calls that the crate makes, and all of its `unsafe`.
//!
//! Nothing here follows a symlink. Descriptors are handed out owned and close-on-exec.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use nix::unistd::{Whence, lseek};

use crate::{Kind, Result, SetTime, Stat, Time};

/// The longest path that one call takes, with its NUL.
pub const PATH_MAX: usize = 4096;
/// The longest name in a folder.
pub const NAME_MAX: usize = 255;
/// The longest extended attribute value, and the longest list of names.
pub const XATTR_SIZE_MAX: usize = 65536;
/// Opens a folder only to name things in it, which needs no read permission.
pub const FOLDER_HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY);
/// Opens a folder to list or sync it.
pub const FOLDER_READ: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY);

/// The errno behind an I/O error.
pub fn errno(error: &io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

/// Turns the errors that mean "nothing is there, short of a symlink" into `None`.
pub fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Opens `path` from `folder`. A file that this creates has mode 0600.
pub fn open_at(folder: impl AsFd, path: &[u8], flags: OFlag) -> Result<OwnedFd> {
    let mut how =
        OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    if flags.contains(OFlag::O_CREAT) {
        how = how.mode(Mode::S_IRUSR | Mode::S_IWUSR);
    }
    nix::fcntl::openat2(folder, path, how)
}

/// Opens an absolute path of any length.
pub fn open(mut path: &[u8], flags: OFlag) -> Result<OwnedFd> {
    let mut reached: Option<OwnedFd> = None;
    loop {
        let from = reached.as_ref().map_or(AT_FDCWD, AsFd::as_fd);
        let Some(most) = path.get(..PATH_MAX) else { return open_at(from, path, flags) };
        let cut = most.iter().rposition(|&byte| byte == b'/').ok_or(Errno::ENAMETOOLONG)?;
        reached = Some(open_at(from, &path[..cut], FOLDER_HANDLE)?);
        path = &path[cut + 1..];
    }
}

/// The status of an open file.
pub fn stat(file: impl AsFd) -> Result<Stat> {
    stat_at(file, b"")
}

/// The status of one name in `folder`.
pub fn stat_at(folder: impl AsFd, name: &[u8]) -> Result<Stat> {
    let mut raw = MaybeUninit::<libc::statx>::zeroed();
    let flags = libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH | libc::AT_NO_AUTOMOUNT;
    let wanted = libc::STATX_BASIC_STATS | libc::STATX_BTIME;
    let folder = folder.as_fd().as_raw_fd();
    // SAFETY: the name is NUL-terminated and `raw` has room for the answer.
    Errno::result(name.with_nix_path(|name| unsafe {
        libc::statx(folder, name.as_ptr(), flags, wanted, raw.as_mut_ptr())
    })?)?;
    // SAFETY: the structure holds only integers and was zeroed.
    let raw = unsafe { raw.assume_init() };
    let time = |stamp: libc::statx_timestamp| Time { seconds: stamp.tv_sec, nanos: stamp.tv_nsec };
    Ok(Stat {
        dev: libc::makedev(raw.stx_dev_major, raw.stx_dev_minor),
        ino: raw.stx_ino,
        mode: raw.stx_mode.into(),
        nlink: raw.stx_nlink.into(),
        uid: raw.stx_uid,
        gid: raw.stx_gid,
        rdev: libc::makedev(raw.stx_rdev_major, raw.stx_rdev_minor),
        size: raw.stx_size,
        block_size: raw.stx_blksize,
        blocks: raw.stx_blocks,
        atime: time(raw.stx_atime),
        mtime: time(raw.stx_mtime),
        ctime: time(raw.stx_ctime),
        btime: (raw.stx_mask & libc::STATX_BTIME != 0).then(|| time(raw.stx_btime)),
    })
}

/// The status of the filesystem that holds an open file.
pub fn statfs(file: impl AsFd) -> Result<libc::statfs64> {
    let mut raw = MaybeUninit::<libc::statfs64>::zeroed();
    // SAFETY: `raw` has room for the answer.
    Errno::result(unsafe { libc::fstatfs64(file.as_fd().as_raw_fd(), raw.as_mut_ptr()) })?;
    // SAFETY: the structure holds only integers and was zeroed.
    Ok(unsafe { raw.assume_init() })
}

/// The target of a symlink in `folder`.
pub fn read_link(folder: impl AsFd, name: &[u8]) -> Result<Vec<u8>> {
    nix::fcntl::readlinkat(folder, name).map(OsStringExt::into_vec)
}

/// Calls `visit` with each name in a freshly opened folder but `.` and `..`, with its inode
/// number and, where the filesystem tells it, its type.
pub fn read_folder(
    folder: impl AsFd,
    mut visit: impl FnMut(&[u8], u64, Option<Kind>),
) -> Result<()> {
    let mut buffer = Vec::<u8>::with_capacity(32 * 1024);
    let folder = folder.as_fd().as_raw_fd();
    loop {
        // SAFETY: the kernel writes at most `capacity` bytes to the buffer.
        let length = length_of(unsafe {
            libc::syscall(libc::SYS_getdents64, folder, buffer.as_mut_ptr(), buffer.capacity())
        })?;
        if length == 0 {
            return Ok(());
        }
        // SAFETY: the kernel has filled `length` bytes, which is within the capacity.
        unsafe { buffer.set_len(length) };
        let mut rest = buffer.as_slice();
        // A record is: inode number, offset, record length, type, NUL-terminated name.
        while let Some((head, _)) = rest.split_first_chunk::<19>() {
            let [ino @ .., _, _, _, _, _, _, _, _, low, high, kind] = *head;
            let (record, after) = rest.split_at(u16::from_ne_bytes([low, high]).into());
            let name = record[head.len()..].split(|&byte| byte == 0).next().unwrap_or_default();
            if name != b"." && name != b".." {
                visit(name, u64::from_ne_bytes(ino), Kind::of_mode(u32::from(kind) << 12));
            }
            rest = after;
        }
    }
}

/// Sets the access and modification times of a name in `folder`.
pub fn set_times_at(folder: impl AsFd, name: &[u8], atime: SetTime, mtime: SetTime) -> Result<()> {
    let flags = UtimensatFlags::NoFollowSymlink;
    nix::sys::stat::utimensat(folder, name, &timespec(atime), &timespec(mtime), flags)
}

/// Gives an open file the access and modification times in `like`.
pub fn copy_times(file: impl AsFd, like: &Stat) -> Result<()> {
    let (atime, mtime) = (SetTime::To(like.atime), SetTime::To(like.mtime));
    nix::sys::stat::futimens(file, &timespec(atime), &timespec(mtime))
}

/// Stamps an open file as the kernel stamps a new one.
pub fn touch(file: impl AsFd) -> Result<()> {
    nix::sys::stat::futimens(file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW)
}

fn timespec(time: SetTime) -> TimeSpec {
    match time {
        SetTime::Keep => TimeSpec::UTIME_OMIT,
        SetTime::Now => TimeSpec::UTIME_NOW,
        SetTime::To(time) => TimeSpec::new(time.seconds, time.nanos.into()),
    }
}

/// The clock that the kernel stamps files with.
pub fn file_clock() -> Time {
    let now = ClockId::CLOCK_REALTIME_COARSE.now().unwrap_or(TimeSpec::new(0, 0));
    Time { seconds: now.tv_sec(), nanos: now.tv_nsec().try_into().unwrap_or(0) }
}

/// The stamp that the kernel would give a file now. Since Linux 6.13 that can be ahead of
/// [`file_clock`], and only stamping a file tells by how much.
pub fn next_file_stamp() -> Time {
    static PROBE: LazyLock<Result<OwnedFd>> =
        LazyLock::new(|| memfd_create(c"usrun-clock", MFdFlags::MFD_CLOEXEC));
    let stamp = |probe: &OwnedFd| touch(probe).and_then(|()| stat(probe)).map(|stat| stat.mtime);
    PROBE.as_ref().ok().and_then(|probe| stamp(probe).ok()).unwrap_or_else(file_clock)
}

/// Milliseconds on a monotonic clock that costs no syscall.
pub fn ticks() -> i64 {
    let now = ClockId::CLOCK_MONOTONIC_COARSE.now().unwrap_or(TimeSpec::new(0, 0));
    now.tv_sec() * 1000 + now.tv_nsec() / 1_000_000
}

/// Fills the empty file `to` with the first `length` bytes of `from`, whose status is `source`.
/// Shares extents where the filesystem can, and keeps holes.
pub fn copy_content(from: &File, source: &Stat, to: &File, length: u64) -> Result<()> {
    let resize = || to.set_len(length).map_err(|error| errno(&error));
    let end = i64::try_from(length).map_err(|_| Errno::EFBIG)?;
    if source.blocks.saturating_mul(512) >= source.size {
        // `copy_file_range` makes a reflink by itself where there is one.
        return copy_range(from, to, 0, end);
    }
    let mut offset = 0;
    while offset < end {
        let start = match lseek(from, offset, Whence::SeekData) {
            Err(Errno::ENXIO) => break,
            other => other?,
        };
        offset = lseek(from, start, Whence::SeekHole)?;
        copy_range(from, to, start, offset.min(end))?;
    }
    resize()
}

fn copy_range(from: &File, to: &File, mut offset: i64, end: i64) -> Result<()> {
    while offset < end {
        let wanted = usize::try_from(end - offset).map_err(|_| Errno::EFBIG)?;
        let mut written = offset;
        match nix::fcntl::copy_file_range(from, Some(&mut offset), to, Some(&mut written), wanted) {
            Ok(0) => break,
            Ok(_) | Err(Errno::EINTR) => {}
            Err(Errno::EXDEV | Errno::EINVAL | Errno::ENOSYS | Errno::EOPNOTSUPP) => {
                return copy_through_memory(from, to, offset.cast_unsigned(), wanted)
                    .map_err(|error| errno(&error));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn copy_through_memory(from: &File, to: &File, mut offset: u64, mut left: usize) -> io::Result<()> {
    let mut buffer = vec![0; left.min(256 * 1024)];
    while left > 0 {
        let room = left.min(buffer.len());
        let count = from.read_at(&mut buffer[..room], offset)?;
        if count == 0 {
            break;
        }
        to.write_all_at(&buffer[..count], offset)?;
        offset += count as u64;
        left -= count;
    }
    Ok(())
}

/// The bytes that wait to be read from a socket.
pub fn unread(pipe: &OwnedFd) -> Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one `int`.
    Errno::result(unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut count) })?;
    length_of(count)
}

/// Another open file of what `file` is open on.
pub fn reopen(file: &impl AsRawFd, flags: OFlag) -> Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    nix::fcntl::open(&*path, flags | OFlag::O_CLOEXEC, Mode::empty())
}

/// The names of an open file's extended attributes.
pub fn xattr_names(file: BorrowedFd) -> Result<Vec<Vec<u8>>> {
    // SAFETY: the kernel writes at most `room.len()` bytes.
    let list = sized(|room| unsafe {
        libc::flistxattr(file.as_raw_fd(), room.as_mut_ptr().cast(), room.len())
    });
    let list = if list == Err(Errno::EOPNOTSUPP) { Vec::new() } else { list? };
    Ok(list.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(Vec::from).collect())
}

/// The value of one extended attribute of an open file.
pub fn get_xattr(file: BorrowedFd, name: &[u8]) -> Result<Vec<u8>> {
    name.with_nix_path(|name| {
        // SAFETY: the name is NUL-terminated, and the kernel writes at most `room.len()` bytes.
        sized(|room| unsafe {
            libc::fgetxattr(file.as_raw_fd(), name.as_ptr(), room.as_mut_ptr().cast(), room.len())
        })
    })?
}

/// Sets one extended attribute of an open file, or with `None` removes it.
pub fn set_xattr(file: BorrowedFd, name: &[u8], value: Option<&[u8]>) -> Result<()> {
    let file = file.as_raw_fd();
    // SAFETY: the name is NUL-terminated, and the kernel reads `value.len()` bytes of the value.
    let outcome = name.with_nix_path(|name| unsafe {
        match value {
            Some(value) => {
                libc::fsetxattr(file, name.as_ptr(), value.as_ptr().cast(), value.len(), 0)
            }
            None => libc::fremovexattr(file, name.as_ptr()),
        }
    })?;
    Errno::result(outcome).map(drop)
}

/// Runs a call that fills a buffer, with a small one first.
fn sized(mut call: impl FnMut(&mut [u8]) -> isize) -> Result<Vec<u8>> {
    let mut attempt = |size| {
        let mut buffer = vec![0; size];
        let length = length_of(call(&mut buffer))?;
        buffer.truncate(length);
        Ok(buffer)
    };
    match attempt(256) {
        Err(Errno::ERANGE) => attempt(XATTR_SIZE_MAX),
        other => other,
    }
}

fn length_of(returned: impl TryInto<usize>) -> Result<usize> {
    returned.try_into().map_err(|_| Errno::last())
}
