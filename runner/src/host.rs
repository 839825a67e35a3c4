//! What a front end needs to know of the host, and do to it, in the way that the library does.

use std::path::{Path, PathBuf};

use crate::error::Result;
pub use crate::limits::cgroup::{
    REMEDY as CGROUP_REMEDY, delegated as delegated_cgroup, enter_user_scope,
};
use crate::view::{ViewInputs, anonymous_view};

/// Which version of Landlock the kernel has, if any.
pub fn landlock_abi() -> Option<u32> {
    sentry::landlock_abi()
}

/// The kernel's features that only make usrun faster, each with whether it can be used here. The
/// names are those that `USRUN_WITHOUT` takes.
pub fn kernel_features() -> Vec<(&'static str, bool)> {
    let sentry::Features { killable_wait, sync_wake_up, pidfd_getfd, kcmp, .. } =
        sentry::Features::probe();
    vec![
        ("killable_wait", killable_wait),
        ("sync_wake_up", sync_wake_up),
        ("pidfd_getfd", pidfd_getfd),
        ("kcmp", kcmp),
    ]
}

/// An absolute path with its symlinks followed, as far as it exists.
pub fn resolve(path: &Path) -> PathBuf {
    vfs::view::resolve(path)
}

/// The host's folders that an [anonymous](crate::Builder::anonymous) sandbox which is shown
/// `shown` can read, beside its project.
pub fn anonymous_roots(shown: &[PathBuf]) -> Vec<PathBuf> {
    let nowhere = Path::new("/nonexistent");
    anonymous_view(&ViewInputs::bare(nowhere, None, shown), nowhere).readable_roots()
}

/// The bytes that a folder takes on disk, with all that is below it.
pub fn tree_size(folder: &Path) -> Result<u64> {
    Ok(review::size(folder)?)
}

/// Removes a folder with all that is below it, whatever permissions a guest gave that.
pub fn remove_tree(folder: &Path) -> Result<()> {
    Ok(review::remove(folder)?)
}

/// This process's file mode creation mask. Unlike the syscall, asking does not change it.
pub fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    mask.and_then(|mask| u32::from_str_radix(mask.trim(), 8).ok()).unwrap_or(0o022)
}
