//! Opens for the sentry what its Landlock domain denies it, after checking the request.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use nix::fcntl::OFlag;
use rustix::fs::{Mode, OFlags, open, openat};
use sentry::protocol::{TaskFile, Wanted};
use vfs::bytes_path::{as_path, names};
use vfs::view::Reasons;
use vfs::{Kind, View, host};

pub(super) struct Broker {
    view: View,
    reasons: OnceLock<Option<Reasons>>,
}

impl Broker {
    pub(super) fn new(view: View) -> Broker {
        Broker { view, reasons: OnceLock::new() }
    }

    pub(super) fn open(&self, sentry: u32, wanted: Wanted) -> Option<OwnedFd> {
        match wanted {
            Wanted::OfTask { tid, file, also_read } => {
                open_for_writing(sentry, tid, file, also_read)
            }
            Wanted::Shown(path) => self.open_shown(&path),
        }
    }

    /// Only a regular file or a folder that the view shows, through no symlink.
    fn open_shown(&self, path: &[u8]) -> Option<OwnedFd> {
        let reasons = self.reasons.get_or_init(|| Reasons::new(&self.view).ok()).as_ref()?;
        let is_plain = path.starts_with(b"/") && names(path).all(|it| it != b".." && it != b".");
        if !is_plain || !reasons.is_shown(as_path(path)) {
            return None;
        }
        // Opening a device can do something.
        let handle = host::open(path, OFlag::O_PATH).ok()?;
        matches!(host::stat(&handle).ok()?.kind(), Kind::File | Kind::Directory).then_some(())?;
        let own = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        open(own, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
    }
}

/// `None` unless `tid` is a task that `sentry` traces. The open folder stays that task's.
fn open_for_writing(sentry: u32, tid: i32, file: TaskFile, also_read: bool) -> Option<OwnedFd> {
    let folder =
        open(format!("/proc/{tid}/task/{tid}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .ok()?;
    let open_in =
        |name, access| openat(&folder, name, access | OFlags::CLOEXEC, Mode::empty()).ok();
    let mut status = Vec::new();
    std::fs::File::from(open_in("status", OFlags::RDONLY)?).read_to_end(&mut status).ok()?;
    let wanted = format!("TracerPid:\t{sentry}");
    status.split(|&byte| byte == b'\n').find(|line| *line == wanted.as_bytes())?;
    open_in(file.name(), if also_read { OFlags::RDWR } else { OFlags::WRONLY })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_view_shows_is_opened() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        std::fs::create_dir(top.join("p")).unwrap();
        for name in ["p/shown", "p/hidden", "other"] {
            std::fs::write(top.join(name), "").unwrap();
        }
        std::os::unix::fs::symlink("../other", top.join("p/link")).unwrap();
        let broker = Broker::new(View::new(top.join("p")).hide(top.join("p/hidden")).clone());
        let opens = |name| broker.open_shown(vfs::bytes_path::as_bytes(&top.join(name))).is_some();
        assert!(opens("p/shown") && opens("p"));
        assert!(!["p/hidden", "other", "p/../other", "p/link", ""].into_iter().any(opens));
    }

    #[test]
    fn only_a_task_of_that_sentry_is_opened() {
        let own = std::process::id();
        let open = |sentry| open_for_writing(sentry, own.cast_signed(), TaskFile::Name, false);
        // Nothing traces this process, which its status shows as 0.
        assert!(open(0).is_some() && open(own).is_none());
    }
}
