//! The seccomp listener: the guest's calls arrive here and are answered here.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

use crate::abi::Syscall;
use crate::arch::SYSCALL_INSTRUCTION_LENGTH;
use crate::host::seccomp;

const SYNC_WAKE_UP: u64 = 1;
const CONTINUE: u32 = 1;
const AT_GIVEN_NUMBER: u32 = 1;

/// A call whose task waits. Answering consumes it.
#[must_use = "the task waits until it is answered"]
pub struct Notification {
    id: u64,
    pub tid: Pid,
    pub syscall: Syscall,
    /// The address of the instruction that made it.
    pub site: u64,
}

pub struct Listener {
    file: OwnedFd,
    is_closed: AtomicBool,
}

impl Listener {
    pub fn new(file: OwnedFd) -> Self {
        Self { file, is_closed: AtomicBool::new(false) }
    }

    /// Every task is being killed.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Makes caller and sentry hand one core back and forth. Linux 6.6 added it.
    pub fn wake_synchronously(&self, is_on: bool) -> Result<()> {
        seccomp::set_flags(self.file.as_fd(), if is_on { SYNC_WAKE_UP } else { 0 })
    }

    /// Waits for a call. `None` once the tracer shuts down.
    pub fn receive(&self) -> Result<Option<Notification>> {
        let raw = loop {
            match seccomp::receive(self.file.as_fd()) {
                // With no task left the request fails at once, and a loop would delay the tracer.
                Err(Errno::ENOENT) if self.is_closed.load(Relaxed) => return Ok(None),
                // A signal took the call back first.
                Err(Errno::ENOENT | Errno::EINTR) => {}
                other => break other?,
            }
        };
        let syscall = Syscall { number: raw.data.nr, args: raw.data.args };
        let site = raw.data.instruction_pointer.wrapping_sub(SYSCALL_INSTRUCTION_LENGTH);
        Ok(Some(Notification {
            id: raw.id,
            tid: Pid::from_raw(raw.pid.cast_signed()),
            syscall,
            site,
        }))
    }

    /// Ends the call with this value in its result register.
    pub fn answer(&self, call: Notification, value: i64) {
        seccomp::send(
            self.file.as_fd(),
            libc::seccomp_notif_resp { id: call.id, val: value, error: 0, flags: 0 },
        );
    }

    /// Lets the kernel run the call, on whatever the guest's memory and descriptors then hold.
    pub fn let_run(&self, call: Notification) {
        seccomp::send(
            self.file.as_fd(),
            libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: CONTINUE },
        );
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
        seccomp::add_descriptor(self.file.as_fd(), request)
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
