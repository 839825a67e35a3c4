//! The layers behind the filter: Landlock domains for the sentry and the guest, the sentry's own
//! filter, and capabilities.

pub mod filter;

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, path_beneath_rules,
};
use vfs::View;

use crate::{devfs, host};

/// The newest rights that usrun asks for. An older kernel enforces those that it knows.
const NEWEST: ABI = ABI::V9;
const CAP_DAC_READ_SEARCH: u32 = 1 << 2;

/// Started as root, the sentry keeps only what reading the host tree needs.
pub fn drop_privileges() -> nix::Result<()> {
    nix::sys::prctl::set_no_new_privs()?;
    host::empty_bounding_set();
    host::keep_only_capabilities(CAP_DAC_READ_SEARCH)
}

/// A ruleset that denies every file, TCP port, outside signal and outside abstract socket.
fn deny_all() -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()
}

/// Lets the sentry read the visible tree and write the overlay. False without Landlock.
pub fn restrict_sentry(
    view: &View,
    store_folder: &OsStr,
    removed: BorrowedFd<'_>,
) -> Result<bool, RulesetError> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    let store = AccessFs::from_all(NEWEST) & !AccessFs::Execute;
    let status = deny_all()?
        .add_rules(path_beneath_rules(view.readable_roots(), read))?
        .add_rules(path_beneath_rules(["/proc", "/sys"], read))?
        .add_rules(path_beneath_rules(devfs::host_paths(), device))?
        .add_rules(path_beneath_rules([store_folder], store))?
        .add_rule(PathBeneath::new(removed, AccessFs::ReadDir))?
        .restrict_self()?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

/// The guest opens nothing itself: every descriptor that it holds came from the sentry.
pub fn guest_ruleset() -> Result<Option<OwnedFd>, RulesetError> {
    Ok(deny_all()?.into())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn the_sentry_reads_only_the_view_and_writes_only_the_store() {
        let scratch = tempfile::tempdir().unwrap();
        let folders = ["project", "store", "other"].map(|name| scratch.path().join(name));
        for folder in &folders {
            fs::create_dir(folder).and_then(|()| fs::write(folder.join("file"), "")).unwrap();
        }
        let rights = || {
            let files = folders.each_ref().map(|folder| folder.join("file"));
            files.map(|file| (fs::read(&file).is_ok(), fs::write(&file, "").is_ok()))
        };
        let store = fs::File::open(&folders[1]).unwrap();
        // A domain is one thread's.
        let confined = || {
            let is_enforced =
                restrict_sentry(&View::new(&folders[0]), folders[1].as_os_str(), store.as_fd());
            assert!(is_enforced.unwrap(), "this test needs Landlock");
            rights()
        };
        let inside = std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
        assert_eq!(inside, [(true, false), (true, true), (false, false)]);
        assert_eq!(rights(), [(true, true); 3]);
    }
}
