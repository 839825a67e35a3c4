//! The kernel features that usrun can do without.
//!
//! `USRUN_WITHOUT`, a list with commas, switches them off by name, so that the paths that older
//! kernels and containers take can be tested anywhere.

use std::os::fd::{AsFd, AsRawFd};

use nix::unistd::getpid;

use super::descriptors::{pidfd_getfd, pidfd_open, same_description};
use super::seccomp;

const KILLABLE_LISTENER: libc::c_ulong =
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;

/// Which optional features the sentry may try. One that the host refuses is done without as well.
pub struct Features {
    /// Answers inside the guest.
    pub answers: bool,
    /// A process is patched only once that pays, and not at its first question.
    pub lazy_patching: bool,
    /// Landlock domains for the sentry and the guest.
    pub landlock: bool,
    /// A call and its answer share one processor.
    pub sync_wake_up: bool,
    /// Borrowing a guest's descriptor.
    pub pidfd_getfd: bool,
    /// Comparing two descriptors.
    pub kcmp: bool,
    /// Asking whether a file is open.
    pub leases: bool,
    /// Once its call is received, only SIGKILL ends a task's wait.
    pub killable_wait: bool,
    /// The kernel never drops an answer that races with a signal.
    pub reliable_answers: bool,
}

impl Features {
    pub(crate) fn detect() -> Self {
        let without = std::env::var("USRUN_WITHOUT").unwrap_or_default();
        let wanted = |name| !without.split(',').any(|unwanted| unwanted.trim() == name);
        Self {
            answers: wanted("answers"),
            lazy_patching: wanted("lazy_patching"),
            landlock: wanted("landlock"),
            sync_wake_up: wanted("sync_wake_up"),
            pidfd_getfd: wanted("pidfd_getfd"),
            kcmp: wanted("kcmp"),
            leases: wanted("leases"),
            killable_wait: wanted("killable_wait")
                && seccomp::knows_filter_flags(KILLABLE_LISTENER),
            // A fix with no flag to ask for. Doing without it is only slower.
            reliable_answers: wanted("reliable_answers") && kernel_version() >= Some((6, 18)),
        }
    }

    /// Those that are not switched off, less those of the kernel's calls that fail when tried.
    pub fn probe() -> Self {
        let (mut features, own) = (Self::detect(), getpid());
        let process = pidfd_open(own, 0);
        let any = process.as_ref().map_or(0, AsRawFd::as_raw_fd);
        features.pidfd_getfd &=
            process.as_ref().is_ok_and(|it| pidfd_getfd(it.as_fd(), any).is_ok());
        features.kcmp &= same_description((own, any), (own, any)).is_ok();
        features.sync_wake_up &= seccomp::spare_listener()
            .is_some_and(|it| seccomp::set_flags(it.as_fd(), seccomp::SYNC_WAKE_UP).is_ok());
        features
    }

    /// What the guest's filter is installed with.
    pub(crate) fn filter_flags(&self) -> libc::c_ulong {
        if self.killable_wait { KILLABLE_LISTENER } else { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER }
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = nix::sys::utsname::uname().ok()?;
    let mut parts = system.release().to_str()?.split(|c: char| !c.is_ascii_digit());
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}
