//! The seccomp listener: the guest's calls arrive here and are answered here.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

use super::waits::{Arrival, AtStop, Waits};
use crate::abi::Syscall;
use crate::arch::SYSCALL_INSTRUCTION_LENGTH;
use crate::host::{Features, seccomp};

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

impl Notification {
    fn arrival(&self) -> Arrival {
        let Self { id, tid, syscall, site } = *self;
        Arrival { id, tid, syscall, site }
    }
}

/// Who gives a task its answer.
#[must_use]
#[derive(PartialEq, Eq)]
pub(super) enum Delivery {
    Sent,
    /// The tracer does, once it has interrupted the task.
    AtStop,
}

pub struct Listener {
    file: OwnedFd,
    is_closed: AtomicBool,
    has_reliable_answers: bool,
    /// Only where a signal can end the wait of a call that has been received.
    waits: Option<Waits>,
}

impl Listener {
    /// Fails on a kernel whose listener cannot add descriptors.
    pub fn new(file: OwnedFd, features: &Features) -> Result<Self> {
        let has_reliable_answers = features.reliable_answers;
        let waits = (!features.killable_wait).then(Waits::default);
        let listener = Self { file, is_closed: false.into(), has_reliable_answers, waits };
        // No call has been received, so a kernel that knows the request finds none for it.
        match listener.add_with_id(0, listener.file.as_fd(), None, true) {
            Err(errno @ (Errno::EINVAL | Errno::ENOTTY)) => Err(errno),
            _ => Ok(listener),
        }
    }

    /// Every task is being killed.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Makes caller and sentry hand one core back and forth. Linux 6.6 added it.
    pub fn wake_synchronously(&self, is_on: bool) -> Result<()> {
        seccomp::set_flags(self.file.as_fd(), if is_on { seccomp::SYNC_WAKE_UP } else { 0 })
    }

    /// Waits for a call. `None` once the tracer shuts down.
    pub fn receive(&self) -> Result<Option<Notification>> {
        while let Some(call) = self.receive_any()? {
            let is_waiting = || seccomp::is_waiting(self.file.as_fd(), call.id);
            if self.waits.as_ref().is_none_or(|waits| waits.begin(call.arrival(), is_waiting)) {
                return Ok(Some(call));
            }
        }
        Ok(None)
    }

    fn receive_any(&self) -> Result<Option<Notification>> {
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
    pub(super) fn answer(&self, call: Notification, value: i64) -> Delivery {
        let Some(waits) = &self.waits else { return self.send(call, Some(value)) };
        waits.answer_at_stop(&call.arrival(), value);
        Delivery::AtStop
    }

    /// Ends the call with `value`, or with none has the kernel run it. A signal may undo that, and
    /// the task then makes the call again.
    pub(super) fn send(&self, call: Notification, value: Option<i64>) -> Delivery {
        let (val, flags) = value.map_or((0, CONTINUE), |value| (value, 0));
        let send = |id| {
            seccomp::send(self.file.as_fd(), libc::seccomp_notif_resp { id, val, error: 0, flags });
        };
        match &self.waits {
            None => send(call.id),
            Some(waits) if waits.try_send(&call.arrival(), value, send) => {}
            Some(_) => return Delivery::AtStop,
        }
        Delivery::Sent
    }

    /// Gives the caller a copy of `file`, at `number` or else at its lowest free one. If the call must
    /// be received anew for that, `before_waiting` has another thread do so.
    ///
    /// `SECCOMP_ADDFD_FLAG_SEND` would save the separate answer. But if the sentry is stopped or
    /// frozen while it waits, all but recent kernels end the call with 0.
    pub fn add_descriptor(
        &self,
        call: &Notification,
        file: BorrowedFd<'_>,
        number: Option<RawFd>,
        close_on_exec: bool,
        before_waiting: &dyn Fn(),
    ) -> Result<RawFd> {
        let add = |id| self.add_with_id(id, file, number, close_on_exec);
        match &self.waits {
            Some(waits) => waits.request(&call.arrival(), before_waiting, add),
            None => add(call.id),
        }
    }

    fn add_with_id(
        &self,
        id: u64,
        file: BorrowedFd<'_>,
        number: Option<RawFd>,
        close_on_exec: bool,
    ) -> Result<RawFd> {
        let request = libc::seccomp_notif_addfd {
            id,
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
        if !self.has_reliable_answers && self.waits.is_none() {
            _ = self.add_with_id(call.id, any_file, Some(RawFd::MAX), true);
        }
    }

    /// Whether the tracer may have blocked the caller's signals since this call arrived.
    pub fn has_stopped(&self, call: &Notification) -> bool {
        self.waits.as_ref().is_some_and(|waits| waits.has_stopped(&call.arrival()))
    }

    pub(super) fn at_stop(&self, tid: Pid, may_answer: bool) -> AtStop {
        self.waits.as_ref().map_or(AtStop::Free, |waits| waits.at_stop(tid, may_answer))
    }

    pub(super) fn forget(&self, tid: Pid) {
        self.waits.iter().for_each(|waits| waits.forget(tid));
    }
}
