//! The kernel features that usrun can do without.
//!
//! `USRUN_WITHOUT`, a list with commas, switches them off by name, so that the paths that older
//! kernels and containers take can be tested anywhere.

use super::seccomp;

const KILLABLE_LISTENER: libc::c_ulong =
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;

/// Which optional features the sentry may try. One that the host refuses is done without as well.
pub struct Features {
    pub answers: bool,
    /// A process is patched only once that pays, and not at its first question.
    pub lazy_patching: bool,
    pub landlock: bool,
    pub sync_wake_up: bool,
    pub pidfd_getfd: bool,
    pub kcmp: bool,
    pub leases: bool,
    /// Once its call is received, only SIGKILL ends a task's wait.
    pub killable_wait: bool,
    /// The kernel never drops an answer that races with a signal.
    pub reliable_answers: bool,
}

impl Features {
    pub fn detect() -> Self {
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

    /// What the guest's filter is installed with.
    pub fn filter_flags(&self) -> libc::c_ulong {
        if self.killable_wait { KILLABLE_LISTENER } else { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER }
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = nix::sys::utsname::uname().ok()?;
    let mut parts = system.release().to_str()?.split(|c: char| !c.is_ascii_digit());
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}
