//! Makes commits to one project take turns, whichever state folder or user they come from.
//!
//! The lock is `flock` on the project's folder itself, which all of them share and which needs
//! no write. The folders above are locked for sharing, since one of them may be a project too.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

use crate::text;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A longer wait is explained to the user.
const SILENT_WAIT: Duration = Duration::from_secs(2);

pub(super) struct ProjectLock {
    _folders: Vec<Flock<File>>,
}

impl ProjectLock {
    /// Waits for the lock. A folder that is gone, or cannot be locked, is left out: the commit
    /// still checks each file that it replaces.
    pub(super) fn take(project: &Path) -> ProjectLock {
        let owner = |folder: &Path| folder.metadata().ok().map(|found| found.uid());
        let projects_owner = owner(project);
        let mut folders: Vec<&Path> =
            project.ancestors().take_while(|folder| owner(folder) == projects_owner).collect();
        // From the top down, so that no two commits wait for each other.
        folders.reverse();
        let lock = |folder| match folder == project {
            true => wait_for(folder, FlockArg::LockExclusiveNonblock),
            false => wait_for(folder, FlockArg::LockSharedNonblock),
        };
        ProjectLock { _folders: folders.into_iter().filter_map(lock).collect() }
    }
}

fn wait_for(folder: &Path, how: FlockArg) -> Option<Flock<File>> {
    let mut file = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(folder).ok()?;
    let mut tell_at = Some(Instant::now() + SILENT_WAIT);
    loop {
        file = match Flock::lock(file, how) {
            Ok(lock) => return Some(lock),
            Err((file, Errno::EWOULDBLOCK | Errno::EINTR)) => file,
            Err((_, error)) => {
                tracing::debug!(%error, "cannot lock {}", text::display(folder));
                return None;
            }
        };
        if tell_at.take_if(|time| Instant::now() >= *time).is_some() {
            tracing::warn!(
                "waiting for another commit, or whatever has locked {}",
                text::display(folder)
            );
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
