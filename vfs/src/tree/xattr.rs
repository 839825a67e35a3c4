//! Extended attributes.
//!
//! A host file's `user.*` attributes and ACLs show through. `security.*` and `trusted.*` exist
//! only in the overlay.

use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::inotify::AddWatchFlags;

use super::permission::{self, READ, WRITE};
use super::{Node, Vfs, acl};
use crate::host::{self, NAME_MAX, XATTR_SIZE_MAX};
use crate::store::frozen::FrozenFile;
use crate::store::record::Record;
use crate::view::compiled::Appearance;
use crate::{Caller, Kind, Result, XattrMode};

/// The most bytes of names and values that the overlay keeps for one file.
const MAX_XATTR_BYTES: usize = 2 * XATTR_SIZE_MAX;

/// Where the attributes that show through are read.
enum LowerXattrs {
    Host(OwnedFd),
    Frozen(FrozenFile),
}

fn is_acl(name: &[u8]) -> bool {
    name == acl::ACCESS || name == acl::DEFAULT
}

/// Whether a host file's attribute of this name is the guest's too, and a commit carries it back.
pub fn shows_through(name: &[u8]) -> bool {
    name.starts_with(b"user.") || is_acl(name)
}

impl Vfs {
    /// One attribute's value.
    pub fn get_xattr(&self, caller: &Caller, node: &Node, name: &[u8]) -> Result<Vec<u8>> {
        self.check_xattr(caller, node, name, READ)?;
        if name == acl::ACCESS {
            return self.access_acl(node);
        }
        self.xattr_value(node, name)?.ok_or(Errno::ENODATA)
    }

    /// The attributes' names, each followed by a NUL.
    pub fn list_xattrs(&self, caller: &Caller, node: &Node) -> Result<Vec<u8>> {
        let mut names = self.xattr_names(node)?;
        names.retain(|name| caller.credentials.is_root() || !name.starts_with(b"trusted."));
        Ok(names.into_iter().flat_map(|name| name.into_iter().chain([0])).collect())
    }

    pub(super) fn xattr_names(&self, node: &Node) -> Result<Vec<Vec<u8>>> {
        let mut names = match self.lower_xattrs(node) {
            Some(LowerXattrs::Host(file)) => host::xattr_names(file.as_fd())?,
            Some(LowerXattrs::Frozen(file)) => file.xattrs.into_keys().map(Vec::from).collect(),
            None => Vec::new(),
        };
        let state = node.read();
        names.retain(|name| shows_through(name) && !state.xattrs.contains_key(&**name));
        let own = state.xattrs.iter().filter(|(_, value)| value.is_some());
        names.extend(own.map(|(name, _)| name.to_vec()));
        Ok(names)
    }

    /// Sets an attribute.
    pub fn set_xattr(
        &self,
        caller: &Caller,
        node: &Node,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        if value.len() > XATTR_SIZE_MAX {
            return Err(Errno::E2BIG);
        }
        self.change_xattr(caller, node, name, Some(value), mode)
    }

    /// Removes an attribute.
    pub fn remove_xattr(&self, caller: &Caller, node: &Node, name: &[u8]) -> Result<()> {
        self.change_xattr(caller, node, name, None, XattrMode::Replace)
    }

    fn change_xattr(
        &self,
        caller: &Caller,
        node: &Node,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        if is_acl(name) {
            return self.set_acl(caller, node, name, value.unwrap_or_default());
        }
        self.check_xattr(caller, node, name, WRITE)?;
        self.store_xattr(node, name, value, mode)
    }

    pub(super) fn store_xattr(
        &self,
        node: &Node,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        let existed = mode != XattrMode::Any && self.xattr_value(node, name)?.is_some();
        let mut edit = self.edit()?;
        let others: usize = {
            let state = node.read();
            match (mode, state.xattrs.get(name).map_or(existed, Option::is_some)) {
                (XattrMode::Create, true) => return Err(Errno::EEXIST),
                (XattrMode::Replace, false) => return Err(Errno::ENODATA),
                _ => {}
            }
            let others = state.xattrs.iter().filter(|(other, _)| ***other != *name);
            others.map(|(name, value)| name.len() + value.as_ref().map_or(0, |v| v.len())).sum()
        };
        if value.is_some_and(|value| others + name.len() + value.len() > MAX_XATTR_BYTES) {
            return Err(Errno::ENOSPC);
        }
        value.map_or(Ok(()), |_| self.budget.check_room())?;
        let mut recorded_as = None;
        edit.update(node, |state| {
            if value.is_some() || state.origin.is_some() {
                state.xattrs.insert(name.into(), value.map(Box::from));
            } else {
                state.xattrs.remove(name);
            }
            self.budget.charge_node(state);
            recorded_as = state.recorded.then_some(state.number);
        });
        if let Some(node) = recorded_as {
            edit.log(&Record::Xattr { node, name, value });
        }
        drop(edit);
        self.report(node, AddWatchFlags::IN_ATTRIB);
        Ok(())
    }

    pub(super) fn xattr_value(&self, node: &Node, name: &[u8]) -> Result<Option<Vec<u8>>> {
        if let Some(value) = node.read().xattrs.get(name) {
            return Ok(value.as_deref().map(Vec::from));
        }
        match shows_through(name).then(|| self.lower_xattrs(node)).flatten() {
            Some(LowerXattrs::Host(file)) => match host::get_xattr(file.as_fd(), name) {
                Err(Errno::ENODATA | Errno::EOPNOTSUPP) => Ok(None),
                value => value.map(Some),
            },
            Some(LowerXattrs::Frozen(mut file)) => Ok(file.xattrs.remove(name).map(Vec::from)),
            None => Ok(None),
        }
    }

    /// The node's origin, if it can have `user.*` attributes and the real user can read them.
    fn lower_xattrs(&self, node: &Node) -> Option<LowerXattrs> {
        let origin = node.read().origin.clone()?;
        if !matches!(node.kind(), Kind::File | Kind::Directory)
            || self.lower.appearance(&origin.folder, &origin.name) != Appearance::Shown
        {
            return None;
        }
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        match self.lower.frozen_file(&origin.folder, &origin.name) {
            Some(file) => file.ok().map(LowerXattrs::Frozen),
            None => {
                host::open(&self.lower.locate_origin(&origin), flags).ok().map(LowerXattrs::Host)
            }
        }
    }

    fn check_xattr(&self, caller: &Caller, node: &Node, name: &[u8], wanted: u32) -> Result<()> {
        if name.is_empty() || name.len() > NAME_MAX {
            return Err(Errno::ERANGE);
        }
        if node.foreign().is_some() {
            return Err(Errno::EOPNOTSUPP);
        }
        let (credentials, stat) = (caller.credentials, self.access_stat(node)?);
        let refusal = if wanted == WRITE { Errno::EPERM } else { Errno::ENODATA };
        let dot = name.iter().position(|&byte| byte == b'.').map_or(0, |dot| dot + 1);
        match &name[..dot] {
            b"trusted." if !credentials.is_root() => return Err(refusal),
            b"security." if !credentials.is_root() && wanted == WRITE => return Err(refusal),
            b"trusted." | b"security." => {}
            _ if is_acl(name) && node.kind() != Kind::Symlink => {}
            b"user." if !matches!(node.kind(), Kind::File | Kind::Directory) => {
                return Err(refusal);
            }
            b"user." => {
                if node.is_folder() && stat.mode & libc::S_ISVTX != 0 && wanted == WRITE {
                    permission::check_owner(credentials, &stat)?;
                }
                self.check_access(credentials, node, &stat, wanted)?;
            }
            _ => return Err(Errno::EOPNOTSUPP),
        }
        if dot == name.len() { Err(Errno::EINVAL) } else { Ok(()) }
    }
}
