//! Applies access control lists: to permission checks, to new files, and when they are set.
//!
//! A list is kept as an extended attribute. The mode alone has the rights of the owner, the mask and
//! the others, so `chmod` need not know of lists.

use nix::errno::Errno;

use super::acl::{self, Acl};
use super::node::State;
use super::{Node, Vfs, permission};
use crate::lower::FRESH_FOR;
use crate::{Caller, CreateMode, Credentials, Kind, Result, Stat, XattrMode, host};

/// Whether the mode alone grants `wanted`. A list of the host's is asked only about a refusal.
pub(super) fn is_plainly_allowed(who: &Credentials, state: &State, wanted: u32) -> bool {
    permission::check(who, state.stat(), wanted).is_ok() && !state.xattrs.contains_key(acl::ACCESS)
}

impl Vfs {
    /// As `generic_permission`. `stat` is the node's.
    pub(super) fn check_access(
        &self,
        who: &Credentials,
        node: &Node,
        stat: &Stat,
        wanted: u32,
    ) -> Result<()> {
        let by_mode = permission::check(who, stat, wanted);
        if permission::check_owner(who, stat).is_ok()
            || by_mode.is_ok() && !node.read().xattrs.contains_key(acl::ACCESS)
        {
            return by_mode;
        }
        match self.acl(node, acl::ACCESS) {
            Some(acl) => acl.allows(who, stat, wanted).then_some(()).ok_or(Errno::EACCES),
            None => by_mode,
        }
    }

    fn acl(&self, node: &Node, name: &[u8]) -> Option<Acl> {
        Acl::decode(&self.xattr_value(node, name).ok()??).ok()?
    }

    /// What `getxattr` gives for the access list.
    pub(super) fn access_acl(&self, node: &Node) -> Result<Vec<u8>> {
        let acl = self.acl(node, acl::ACCESS).ok_or(Errno::ENODATA)?;
        Ok(acl.with_mode(self.access_stat(node)?.mode).encode())
    }

    /// Every new file asks, and few folders have one. So the host's "none" is remembered.
    fn default_acl(&self, folder: &Node) -> Option<Acl> {
        let now = host::ticks();
        let state = folder.read();
        let host_has_none =
            state.origin.is_none() || now < state.folder().ok()?.no_default_acl_until;
        if host_has_none && !state.xattrs.contains_key(acl::DEFAULT) {
            return None;
        }
        drop(state);
        let acl = self.acl(folder, acl::DEFAULT);
        if acl.is_none() {
            folder.write().folder_mut().ok()?.no_default_acl_until = now + FRESH_FOR;
        }
        acl
    }

    /// As `posix_acl_create`: the permission bits and the lists of a file that is made in `folder`.
    pub(super) fn inherit_acls(
        &self,
        folder: &Node,
        kind: Kind,
        CreateMode { mode, umask }: CreateMode,
    ) -> (u32, Vec<(&'static [u8], Acl)>) {
        let Some(default) = (kind != Kind::Symlink).then(|| self.default_acl(folder)).flatten()
        else {
            return (mode & !umask, Vec::new());
        };
        let mode = mode & (default.mode() | !0o777);
        let access = default.is_extended().then(|| (acl::ACCESS, default.with_mode(mode)));
        let default = (kind == Kind::Directory).then_some((acl::DEFAULT, default));
        (mode, access.into_iter().chain(default).collect())
    }

    /// Sets or removes one of the two lists.
    pub(super) fn set_acl(
        &self,
        caller: &Caller,
        node: &Node,
        name: &[u8],
        value: &[u8],
    ) -> Result<()> {
        let mut acl = Acl::decode(value)?;
        if node.foreign().is_some() || node.kind() == Kind::Symlink {
            return Err(Errno::EOPNOTSUPP);
        } else if name == acl::DEFAULT && !node.is_folder() {
            return if acl.is_some() { Err(Errno::EACCES) } else { Ok(()) };
        }
        let stat = self.access_stat(node)?;
        permission::check_owner(caller.credentials, &stat)?;
        if name == acl::ACCESS
            && let Some(new) = acl.take()
        {
            // A list that does not fit must leave the mode as it was.
            new.is_extended().then(|| self.budget.check_room()).transpose()?;
            self.chmod(caller, node, stat.mode & !0o777 | new.mode())?;
            acl = new.is_extended().then_some(new);
        }
        if acl.is_none() && self.acl(node, name).is_none() {
            return Ok(());
        }
        self.store_xattr(node, name, acl.map(|acl| acl.encode()).as_deref(), XattrMode::Any)
    }
}
