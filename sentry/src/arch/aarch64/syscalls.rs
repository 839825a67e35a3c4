//! Syscalls that differ between architectures, where the sentry must name them outside the table.

use syscalls::Sysno::{self, *};

use crate::abi::Syscall;
use crate::abi::numbers::low_i32;

pub const FSTATAT: Sysno = fstatat;

/// arm64 has none of x86-64's older spellings.
pub const LEGACY_FILE_CALLS: &[Sysno] = &[];
pub const LEGACY_QUESTIONS: &[Sysno] = &[];
#[cfg(test)]
pub const LEGACY_FORBIDDEN_CALLS: &[Sysno] = &[];

pub const OPENS: &[Sysno] = &[openat];

/// What libc uses for the sentry's own calls here, and not on every architecture.
pub const SENTRY_SPELLINGS: &[Sysno] = &[epoll_pwait];

/// The waits whose fourth argument is a timeout in milliseconds.
pub const EPOLL_WAITS: &[Sysno] = &[epoll_pwait];

/// The waits that take an array of `pollfd`, and those that take sets of descriptors.
pub const POLLS: &[Sysno] = &[ppoll];
pub const SELECTS: &[Sysno] = &[pselect6];

/// PR_SVE_SET_VL, PR_SVE_GET_VL and their SME twins: the length of the caller's own vectors.
pub const PROCESSOR_PRCTLS: &[i32] = &[50, 51, 63, 64];

/// The `CLONE_*` flags of a call that made a task.
pub fn clone_flags(call: Syscall) -> i32 {
    low_i32(call.args[0])
}
