//! The layers behind the filter: Landlock domains for the sentry and the guest, the sentry's own
//! filter, and capabilities.

pub mod filter;

use std::os::fd::OwnedFd;

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, path_beneath_rules,
};

use crate::protocol::Config;
use crate::{devfs, host};

/// The newest rights that usrun asks for. An older kernel enforces those that it knows.
const NEWEST: ABI = ABI::V9;
const CAP_DAC_READ_SEARCH: u32 = 1 << 2;

/// Started as root, the sentry keeps only what reading the host tree needs.
pub fn drop_privileges() -> nix::Result<()> {
    nix::sys::prctl::set_no_new_privs()?;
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
pub fn restrict_sentry(config: &Config) -> Result<bool, RulesetError> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    let store = AccessFs::from_all(NEWEST) & !AccessFs::Execute;
    let status = deny_all()?
        .add_rules(path_beneath_rules(config.view.readable_roots(), read))?
        .add_rules(path_beneath_rules(["/proc", "/sys"], read))?
        .add_rules(path_beneath_rules(devfs::host_paths(), device))?
        .add_rules(path_beneath_rules([&config.store], store))?
        .restrict_self()?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

/// The guest opens nothing itself: every descriptor that it holds came from the sentry.
pub fn guest_ruleset() -> Result<Option<OwnedFd>, RulesetError> {
    Ok(deny_all()?.into())
}
