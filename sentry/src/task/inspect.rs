//! Reads what the host's `/proc` knows about a task: its state, and its descriptors.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::Result;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat};
use nix::sys::stat::{Mode, fstat, fstatat};
use nix::unistd::Pid;
use vfs::Stat;

use super::thread::Task;
use crate::abi::Fd;
use crate::host::{self, read_host_file, stat_of};

/// The fields of `/proc/ID/stat`.
pub struct TaskStat(Vec<u8>);

impl TaskStat {
    pub fn read(id: Pid) -> Result<Self> {
        read_host_file(&format!("/proc/{id}/stat")).map(Self)
    }

    /// A field by its number in proc(5), from 3 on. The name before them may hold any byte.
    fn text(&self, number: usize) -> Option<&[u8]> {
        let after_name = self.0.rsplit(|&byte| byte == b')').next()?;
        after_name.trim_ascii().split(|&byte| byte == b' ').nth(number - 3)
    }

    pub fn field<T: std::str::FromStr + Default>(&self, number: usize) -> T {
        let text = self.text(number).and_then(|text| str::from_utf8(text).ok());
        text.and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    pub fn state(&self) -> u8 {
        self.text(3).and_then(<[u8]>::first).copied().unwrap_or(b'X')
    }

    pub fn parent(&self) -> Pid {
        Pid::from_raw(self.field(4))
    }

    pub fn session(&self) -> Pid {
        Pid::from_raw(self.field(6))
    }

    /// The device number of its controlling terminal, or 0.
    pub fn terminal(&self) -> u64 {
        self.field::<i32>(7).cast_unsigned().into()
    }
}

/// A file of `Name:\tvalue` lines, as `status` and `fdinfo` are.
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.split(|&byte| byte == b'\n').filter_map(move |line| {
            let value = line.strip_prefix(name.as_bytes())?.strip_prefix(b":")?;
            str::from_utf8(value.trim_ascii()).ok()
        })
    }

    pub fn number(&self, name: &str, radix: u32) -> Option<u64> {
        u64::from_str_radix(self.all(name).next()?, radix).ok()
    }

    /// Of `fdinfo`: the descriptor's flags, O_CLOEXEC among them.
    pub fn open_flags(&self) -> OFlag {
        OFlag::from_bits_retain(crate::abi::numbers::low_i32(self.number("flags", 8).unwrap_or(0)))
    }
}

/// A descriptor's name in its folder, made without allocating.
fn with_name<T>(fd: Fd, act: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let mut name = std::io::Cursor::new([0; 11]);
    write!(name, "{}", fd.0).map_err(|_| Errno::EBADF)?;
    act(&name.get_ref()[..crate::abi::numbers::to_usize(name.position())])
        .map_err(no_such_descriptor)
}

fn no_such_descriptor(errno: Errno) -> Errno {
    if errno == Errno::ENOENT { Errno::EBADF } else { errno }
}

impl Task {
    /// A file of the task's folder in the host's `/proc`.
    pub fn read_proc(&self, name: &str) -> Result<Vec<u8>> {
        self.while_alive(|tid| read_host_file(&format!("/proc/{tid}/task/{tid}/{name}")))
    }

    pub fn stat(&self) -> Result<TaskStat> {
        self.read_proc("stat").map(TaskStat)
    }

    fn descriptor_folder(&self) -> Result<BorrowedFd<'_>> {
        if let Some(folder) = self.descriptor_folder.get() {
            return Ok(folder.as_fd());
        }
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let folder =
            self.while_alive(|tid| open(&*format!("/proc/{tid}/fd"), flags, Mode::empty()))?;
        Ok(self.descriptor_folder.get_or_init(|| folder).as_fd())
    }

    /// The kernel's own `fstat` of one of the task's descriptors.
    pub fn stat_descriptor(&self, fd: Fd) -> Result<Stat> {
        let folder = self.descriptor_folder()?;
        with_name(fd, |name| fstatat(folder, name, AtFlags::empty())).map(|raw| stat_of(&raw))
    }

    /// An O_PATH handle of the file behind a descriptor. It does not keep the file open.
    pub fn descriptor_handle(&self, fd: Fd) -> Result<OwnedFd> {
        let (folder, flags) = (self.descriptor_folder()?, OFlag::O_PATH | OFlag::O_CLOEXEC);
        with_name(fd, |name| openat(folder, name, flags, Mode::empty()))
    }

    pub fn descriptor_info(&self, fd: Fd) -> Result<Fields> {
        let read = |tid| read_host_file(&format!("/proc/{tid}/fdinfo/{}", fd.0));
        self.while_alive(read).map(Fields).map_err(no_such_descriptor)
    }

    /// The descriptor's access mode and status flags, such as O_NONBLOCK.
    pub fn descriptor_flags(&self, fd: Fd) -> Result<OFlag> {
        Ok(self.descriptor_info(fd)?.open_flags())
    }

    pub fn descriptors(&self) -> Result<Vec<Fd>> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let list = |tid| Dir::open(&*format!("/proc/{tid}/fd"), flags, Mode::empty());
        let mut numbers = Vec::new();
        for entry in self.while_alive(list)? {
            numbers.extend(
                entry?.file_name().to_str().ok().and_then(|name| name.parse().ok()).map(Fd),
            );
        }
        Ok(numbers)
    }

    pub fn has_no_free_descriptor(&self) -> bool {
        let limit = self.while_alive(|tid| host::exchange_limit(tid, libc::RLIMIT_NOFILE, None));
        let Some(limit) = limit.ok().and_then(|[soft, _]| i32::try_from(soft).ok()) else {
            return false;
        };
        // Since Linux 6.2 the folder's size is the number of descriptors.
        let count = self.descriptor_folder().and_then(fstat).map_or(0, |folder| folder.st_size);
        if (1..limit.into()).contains(&count) {
            return false;
        }
        // From the top, where a free number is nearly always found at once.
        (0..limit).rev().all(|number| self.stat_descriptor(Fd(number)).is_ok())
    }

    /// Whether `signal` would have been dropped when it was sent, had the task not been traced.
    pub fn ignores(&self, signal: i32) -> bool {
        let Ok(status) = self.read_proc("status").map(Fields) else { return false };
        let has = |set| status.number(set, 16).is_some_and(|set| set >> (signal - 1) & 1 != 0);
        let by_default = [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH, libc::SIGCONT];
        has("SigIgn") || by_default.contains(&signal) && !has("SigCgt")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = TaskStat(b"7 (x) Z 1 1 1 0) S 42 7 9 34817 0\n".to_vec());
        assert_eq!((stat.state(), stat.parent().as_raw()), (b'S', 42));
        assert_eq!((stat.session().as_raw(), stat.terminal()), (9, 34817));
    }
}
