//! A task's users, groups and capabilities, with Linux's rules for changing them.
//!
//! They exist only here. To the host, every guest is the user who started usrun, without
//! capabilities.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno::EPERM;
use nix::unistd::{getegid, geteuid, getgroups};
use vfs::Credentials;

pub const LAST_CAPABILITY: u64 = 40;
const ALL_CAPABILITIES: u64 = (1 << (LAST_CAPABILITY + 1)) - 1;

/// The capabilities that the sentry consults, by number.
#[derive(Clone, Copy)]
pub enum Capability {
    Kill = 5,
    SetGid = 6,
    SetUid = 7,
    SetCapabilities = 8,
    IpcOwner = 15,
}

/// The user ids of a task, or its group ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub filesystem: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub bounding: u64,
    /// PR_SET_KEEPCAPS.
    pub kept: bool,
}

#[derive(Clone, Debug)]
pub struct Identity {
    pub user: Ids,
    pub group: Ids,
    pub capabilities: Capabilities,
    /// The filesystem ids again, and the supplementary groups.
    pub files: Credentials,
}

impl Ids {
    fn all(id: u32) -> Self {
        Self { real: id, effective: id, saved: id, filesystem: id }
    }

    fn holds(&self, id: u32) -> bool {
        [self.real, self.effective, self.saved].contains(&id)
    }

    /// `setuid` and `setgid`.
    pub fn set_one(self, id: u32, privileged: bool) -> Result<Self> {
        match privileged {
            true => Ok(Self::all(id)),
            false if id == self.real || id == self.saved => {
                Ok(Self { effective: id, filesystem: id, ..self })
            }
            false => Err(EPERM),
        }
    }

    /// `setreuid` and `setregid`.
    pub fn set_two(
        self,
        real: Option<u32>,
        effective: Option<u32>,
        privileged: bool,
    ) -> Result<Self> {
        if !privileged && real.is_some_and(|id| id != self.real && id != self.effective) {
            return Err(EPERM);
        }
        let mut ids = self.set_three([real, effective, None], privileged)?;
        if real.is_some() || effective.is_some_and(|id| id != self.real) {
            ids.saved = ids.effective;
        }
        Ok(ids)
    }

    /// `setresuid` and `setresgid`.
    pub fn set_three(self, new: [Option<u32>; 3], privileged: bool) -> Result<Self> {
        if !privileged && !new.iter().flatten().all(|&id| self.holds(id)) {
            return Err(EPERM);
        }
        let [real, effective, saved] = new;
        let (real, saved) = (real.unwrap_or(self.real), saved.unwrap_or(self.saved));
        let effective = effective.unwrap_or(self.effective);
        Ok(Self { real, effective, saved, filesystem: effective })
    }

    /// `setfsuid` and `setfsgid`, which ignore what they may not do.
    pub fn set_filesystem(self, id: u32, privileged: bool) -> Self {
        if privileged || self.holds(id) { Self { filesystem: id, ..self } } else { self }
    }
}

impl Identity {
    /// What a command starts as: uid 0, or the user who started usrun.
    pub fn initial(root: bool) -> Self {
        let (uid, gid) = if root { (0, 0) } else { (geteuid().as_raw(), getegid().as_raw()) };
        let groups = match root && !geteuid().is_root() {
            true => Arc::from([0]),
            false => getgroups().unwrap_or_default().iter().map(|gid| gid.as_raw()).collect(),
        };
        let capabilities = Capabilities { bounding: ALL_CAPABILITIES, ..Capabilities::default() };
        let files = Credentials { uid, gid, groups };
        let mut identity = Self { user: Ids::all(uid), group: Ids::all(gid), capabilities, files };
        identity.capabilities.permitted = ALL_CAPABILITIES;
        identity.after_exec()
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.effective >> capability as u32 & 1 != 0
    }

    pub fn with_user(&self, user: Ids) -> Self {
        let mut new = Self { user, ..self.clone() };
        let capabilities = &mut new.capabilities;
        if self.user.holds(0) && !user.holds(0) && !capabilities.kept {
            (capabilities.permitted, capabilities.effective) = (0, 0);
        }
        match (self.user.effective, user.effective) {
            (0, 1..) => capabilities.effective = 0,
            (1.., 0) => capabilities.effective = capabilities.permitted,
            _ => {}
        }
        new.files.uid = user.filesystem;
        new
    }

    pub fn with_group(&self, group: Ids) -> Self {
        let files = Credentials { gid: group.filesystem, ..self.files.clone() };
        Self { group, files, ..self.clone() }
    }

    /// What `su` makes of root's identity.
    pub fn of_user(&self, uid: u32, gid: u32, groups: &[u32]) -> Self {
        let mut new = self.with_group(Ids::all(gid)).with_user(Ids::all(uid));
        new.files.groups = groups.into();
        new
    }

    /// `capset`.
    pub fn with_capabilities(
        &self,
        effective: u64,
        permitted: u64,
        inheritable: u64,
    ) -> Result<Self> {
        let [effective, permitted, inheritable] =
            [effective, permitted, inheritable].map(|set| set & ALL_CAPABILITIES);
        let old = self.capabilities;
        let grantable = if self.can(Capability::SetCapabilities) { !0 } else { old.permitted };
        let may_inherit = old.inheritable | grantable & old.bounding;
        if permitted & !old.permitted | effective & !permitted | inheritable & !may_inherit != 0 {
            return Err(EPERM);
        }
        let capabilities = Capabilities { effective, permitted, inheritable, ..old };
        Ok(Self { capabilities, ..self.clone() })
    }

    /// Under no_new_privs, which every guest has, an exec gains nothing.
    pub fn after_exec(&self) -> Self {
        let settle = |ids: Ids| Ids { saved: ids.effective, filesystem: ids.effective, ..ids };
        let (user, group, old) = (settle(self.user), settle(self.group), self.capabilities);
        let of_root = (old.bounding | old.inheritable) & old.permitted;
        let permitted = if user.holds(0) { of_root } else { 0 };
        let effective = if user.effective == 0 { permitted } else { 0 };
        let capabilities = Capabilities { permitted, effective, kept: false, ..old };
        let files =
            Credentials { uid: user.filesystem, gid: group.filesystem, ..self.files.clone() };
        Self { user, group, capabilities, files }
    }

    /// The credentials that `access` checks with.
    pub fn real_credentials(&self) -> Credentials {
        Credentials { uid: self.user.real, gid: self.group.real, ..self.files.clone() }
    }

    pub fn may_signal(&self, other: &Self) -> bool {
        let theirs = [other.user.real, other.user.saved];
        let same_user = theirs.contains(&self.user.real) || theirs.contains(&self.user.effective);
        same_user || self.can(Capability::Kill)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_that_sets_its_uid_cannot_return() {
        let root = Identity::initial(true);
        let user = root.with_user(root.user.set_one(7, root.can(Capability::SetUid)).unwrap());
        assert_eq!((user.files.uid, user.capabilities.permitted), (7, 0));
        assert_eq!(user.user.set_one(0, user.can(Capability::SetUid)), Err(EPERM));
    }

    #[test]
    fn root_that_sets_only_its_effective_uid_can_return() {
        let root = Identity::initial(true);
        let user = root.with_user(root.user.set_three([None, Some(7), None], true).unwrap());
        assert!(!user.can(Capability::SetUid));
        let back = user.with_user(user.user.set_three([None, Some(0), None], false).unwrap());
        assert_eq!((back.user, back.capabilities), (root.user, root.capabilities));
    }

    #[test]
    fn kept_capabilities_last_until_exec() {
        let mut root = Identity::initial(true);
        root.capabilities.kept = true;
        let user = root.with_user(Ids::all(7));
        let raised = user.with_capabilities(!0, !0, 0).unwrap();
        assert!(raised.can(Capability::SetGid));
        assert_eq!(raised.after_exec().with_capabilities(1, 1, 0).unwrap_err(), EPERM);
    }
}
