//! Gives a `read` of a directory its EISDIR.
//!
//! `read` never reaches the sentry, and on a token the kernel says EBADF. A program that finds out
//! by reading has opened the directory without O_DIRECTORY, and reads it at once. So the tracer
//! follows the next few calls of such a program and corrects the errno.

use std::sync::Arc;

use nix::fcntl::OFlag;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use syscalls::Sysno;

use super::files::Files;
use super::token::Token;
use crate::abi::numbers::low_i32;
use crate::abi::{Fd, Syscall};
use crate::task::{PendingCall, Task};

/// What a watch may spend. Each call stops twice.
const BUDGET: u8 = 240;
const COST_OF_A_STOP: u8 = 10;
const MAX_WATCHED_THREADS: usize = 64;

const READS: [Sysno; 5] =
    [Sysno::read, Sysno::pread64, Sysno::readv, Sysno::preadv, Sysno::preadv2];
/// After one of these, the program knows what it has opened or has moved on.
#[rustfmt::skip]
const OTHER_USES: [Sysno; 8] = [
    Sysno::getdents64, Sysno::close, Sysno::fsync, Sysno::fdatasync, Sysno::openat, Sysno::fchdir,
    Sysno::flock, Sysno::execve,
];

/// How many of these come between two steps of a program depends on timing, and on whether the
/// host's clock can be read without a call. Their stops cost 1.
#[rustfmt::skip]
const INCIDENTAL: [Sysno; 9] = [
    Sysno::clock_gettime, Sysno::gettimeofday, Sysno::futex, Sysno::sched_yield, Sysno::brk,
    Sysno::mmap, Sysno::munmap, Sysno::mprotect, Sysno::madvise,
];
/// With one of these, a thread tells another that it has done its part.
const HANDOVERS: [Sysno; 2] = [Sysno::futex, Sysno::write];

/// Kept for each task.
#[derive(Default)]
struct Watch {
    /// While some is left, the tracer stops at the entries and exits of the task's calls.
    budget: u8,
    /// Among those was one by which threads tell each other things.
    may_have_handed_on: bool,
}

fn watch_of(task: &Task) -> MutexGuard<'_, Watch> {
    task.locals.get::<Mutex<Watch>>().lock()
}

pub fn is_watched(task: &Task) -> bool {
    watch_of(task).budget > 0
}

pub fn may_be_read(flags: OFlag) -> bool {
    !flags.intersects(OFlag::O_DIRECTORY | OFlag::O_PATH)
}

/// The caller is about to get a token that it may take for a file.
pub fn watch_opener(call: &PendingCall) {
    watch_of(call.task).may_have_handed_on = false;
    watch(call, std::slice::from_ref(call.task));
}

/// The caller asks for a token's status. If another task opened it, or may have been told of it,
/// any thread may do the reading, as in a thread pool.
pub fn watch_after_stat(files: &Files, call: &PendingCall, token: &Token) {
    let is_handed_on = watch_of(call.task).may_have_handed_on;
    let is_shared = |opener: &mut Pid| is_handed_on || *opener != call.task.tid;
    if token.unused_since_opened_by.lock().take_if(is_shared).is_some() {
        let threads = files.tasks.threads_of(call.task.process.pid);
        watch(call, &threads[..threads.len().min(MAX_WATCHED_THREADS)]);
    }
}

fn watch(call: &PendingCall, tasks: &[Arc<Task>]) {
    tasks.iter().for_each(|task| watch_of(task).budget = BUDGET);
    call.interrupt(tasks.iter().map(|task| task.tid).collect());
}

/// For a watched task at the entry or exit of `call`: the result that the call should have.
pub fn at_syscall(files: &Files, task: &Task, call: Syscall, result: i64) -> Option<i64> {
    let (fd, at_entry) = (Fd(low_i32(call.args[0])), result == -i64::from(libc::ENOSYS));
    let moved_on = at_entry && call.is_among(&OTHER_USES) && fd != Fd::CWD;
    let cost = if call.is_among(&INCIDENTAL) { 1 } else { COST_OF_A_STOP };
    let mut watch = watch_of(task);
    watch.budget = if moved_on { 0 } else { watch.budget.saturating_sub(cost) };
    watch.may_have_handed_on |= call.is_among(&HANDOVERS);
    drop(watch);
    let failed = result == -i64::from(libc::EBADF) && call.is_among(&READS);
    let descriptor = failed.then(|| files.identify(task, fd).ok())??;
    descriptor.opened().ok()?.token().map(|_| -i64::from(libc::EISDIR))
}
