//! The kernel features that usrun can do without.
//!
//! `USRUN_WITHOUT`, a list with commas, switches them off by name, so that the paths that older
//! kernels and containers take can be tested anywhere.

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
            reliable_answers: wanted("reliable_answers") && kernel_version() >= Some((6, 18)),
        }
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = nix::sys::utsname::uname().ok()?;
    let mut parts = system.release().to_str()?.split(|c: char| !c.is_ascii_digit());
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}
