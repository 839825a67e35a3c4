//! The seccomp listener: the guest's calls arrive here and are answered here.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

const RECEIVE: libc::Ioctl = libc::_IOWR::<libc::seccomp_notif>(b'!' as u32, 0);
const SEND: libc::Ioctl = libc::_IOWR::<libc::seccomp_notif_resp>(b'!' as u32, 1);
const ADD_DESCRIPTOR: libc::Ioctl = libc::_IOW::<libc::seccomp_notif_addfd>(b'!' as u32, 3);
const SET_FLAGS: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 4);
/// The requests that are made of the listener while it serves.
pub const LISTENER_REQUESTS: [libc::Ioctl; 4] = [RECEIVE, SEND, ADD_DESCRIPTOR, SET_FLAGS];
const SYNC_WAKE_UP: u64 = 1;
const CONTINUE: u32 = 1;
const AT_GIVEN_NUMBER: u32 = 1;

/// A syscall as its registers have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syscall {
    pub number: i32,
    pub args: [u64; 6],
}

impl Syscall {
    /// A call with its first arguments given and the others zero.
    pub fn new<const N: usize>(name: syscalls::Sysno, given: [u64; N]) -> Self {
        let args = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        Self { number: name.id(), args }
    }
}

/// A call whose task waits. Answering consumes it.
#[must_use = "the task waits until it is answered"]
pub struct Notification {
    id: u64,
    pub tid: Pid,
    pub syscall: Syscall,
}

pub struct Listener(pub(super) OwnedFd);

impl Listener {
    /// Makes caller and sentry hand one core back and forth. Linux 6.6 added it.
    pub fn wake_synchronously(&self, is_on: bool) -> Result<()> {
        let flags = if is_on { SYNC_WAKE_UP } else { 0 };
        // SAFETY: this request takes an integer.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), SET_FLAGS, flags) }).map(drop)
    }

    /// Waits for a call. ENOENT means that a signal took it back first.
    pub fn receive(&self) -> Result<Notification> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut raw = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: this request fills a `seccomp_notif`.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), RECEIVE, &raw mut raw) })?;
        let syscall = Syscall { number: raw.data.nr, args: raw.data.args };
        Ok(Notification { id: raw.id, tid: Pid::from_raw(raw.pid.cast_signed()), syscall })
    }

    /// Ends the call with this value in its result register.
    pub fn answer(&self, call: Notification, value: i64) {
        self.send(libc::seccomp_notif_resp { id: call.id, val: value, error: 0, flags: 0 });
    }

    /// Lets the kernel run the call, on whatever the guest's memory and descriptors then hold.
    pub fn let_run(&self, call: Notification) {
        self.send(libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: CONTINUE });
    }

    fn send(&self, response: libc::seccomp_notif_resp) {
        // SAFETY: this request reads a `seccomp_notif_resp`. It fails only if the task was killed.
        unsafe { libc::ioctl(self.0.as_raw_fd(), SEND, &raw const response) };
    }

    /// Gives the caller a copy of `file`, at `number` or else at its lowest free one.
    ///
    /// `SECCOMP_ADDFD_FLAG_SEND` would save the separate answer. But if the sentry is stopped or
    /// frozen while it waits, all but recent kernels end the call with 0.
    pub fn add_descriptor(
        &self,
        call: &Notification,
        file: BorrowedFd<'_>,
        number: Option<RawFd>,
        close_on_exec: bool,
    ) -> Result<RawFd> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: if number.is_some() { AT_GIVEN_NUMBER } else { 0 },
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: number.unwrap_or(0).cast_unsigned(),
            newfd_flags: if close_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 },
        };
        // SAFETY: this request reads a `seccomp_notif_addfd`.
        Errno::result(unsafe {
            libc::ioctl(self.0.as_raw_fd(), ADD_DESCRIPTOR, &raw const request)
        })
    }

    /// Makes sure that the answer to `call` will be taken.
    ///
    /// Before Linux 6.18, a task that a signal had woken dropped an answer that came before it ran
    /// again, and then repeated its call. A request that the task itself must refuse makes it run
    /// and go back to a sleep that only SIGKILL ends.
    pub fn secure_answer(&self, call: &Notification, any_file: BorrowedFd<'_>) {
        _ = self.add_descriptor(call, any_file, Some(RawFd::MAX), true);
    }
}
