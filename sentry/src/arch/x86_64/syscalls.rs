//! Syscalls that differ between architectures, where the sentry must name them outside the table.

use syscalls::Sysno::{self, *};

use crate::abi::Syscall;
use crate::abi::numbers::low_i32;

pub const FSTATAT: Sysno = newfstatat;

/// Older spellings of the `*at` calls that programs make while they walk or fill a tree.
pub const LEGACY_FILE_CALLS: &[Sysno] =
    &[readlink, access, open, stat, lstat, unlink, mkdir, rename];

/// Older spellings of the calls that the shortcut answers, other than `open`.
pub const LEGACY_QUESTIONS: &[Sysno] = &[stat, lstat, access, readlink];
pub const OPENS: &[Sysno] = &[open, openat];

/// What libc uses for the sentry's own calls here, and not on every architecture.
pub const SENTRY_SPELLINGS: &[Sysno] = &[readlink, epoll_wait, poll];

/// The waits whose fourth argument is a timeout in milliseconds.
pub const EPOLL_WAITS: &[Sysno] = &[epoll_wait, epoll_pwait];

/// The waits that take an array of `pollfd`, and those that take sets of descriptors.
pub const POLLS: &[Sysno] = &[poll, ppoll];
pub const SELECTS: &[Sysno] = &[select, pselect6];

/// Older spellings of what the sentry must never do.
#[cfg(test)]
pub const LEGACY_FORBIDDEN_CALLS: &[Sysno] = &[fork, vfork, chmod];

/// The processor's settings have a call of their own here, `arch_prctl`.
pub const PROCESSOR_PRCTLS: &[i32] = &[];

/// The `CLONE_*` flags of a call that made a task, as far as they say what the two share.
pub fn clone_flags(call: Syscall) -> i32 {
    match call {
        _ if call.is(clone) => low_i32(call.args[0]),
        _ if call.is(vfork) => libc::CLONE_VM,
        _ => 0,
    }
}
