//! Opens for the sentry the two files of a guest's `/proc` folder that the guest may write.

use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, open, openat};
use sentry::protocol::TaskFile;

/// `None` unless `tid` is a task that `sentry` traces. The open folder stays that task's.
pub(super) fn open_for_writing(
    sentry: u32,
    tid: i32,
    file: TaskFile,
    also_read: bool,
) -> Option<OwnedFd> {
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
    fn only_a_task_of_that_sentry_is_opened() {
        let own = std::process::id();
        let open = |sentry| open_for_writing(sentry, own.cast_signed(), TaskFile::Name, false);
        // Nothing traces this process, which its status shows as 0.
        assert!(open(0).is_some() && open(own).is_none());
    }
}
