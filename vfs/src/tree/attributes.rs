//! Reading and changing a node's status: `stat`, `access`, `chmod`, `chown`, times and size.

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::inotify::AddWatchFlags;
use nix::unistd::AccessFlags;

use super::node::State;
use super::permission::{self, WRITE};
use super::{Node, Vfs};
use crate::bytes_path::below;
use crate::store::contents::Contents;
use crate::store::record::Own;
use crate::{Caller, Kind, Result, SetTime, Stat, host};

impl Vfs {
    /// A node's status. It costs one host call for a stored file, and mostly none otherwise.
    pub fn stat(&self, node: &Node) -> Result<Stat> {
        let stat = self.access_stat(node)?;
        let state = node.read();
        if !state.is_stored() {
            return Ok(stat);
        }
        let (attributes, number) = (state.attributes, state.number);
        drop(state);
        Ok(attributes.with_content(&self.contents.stat(number)?))
    }

    /// The status of an open file, given the kernel's for the guest's descriptor.
    pub fn stat_open(&self, node: &Node, real: &Stat) -> Stat {
        if let Some(foreign) = node.foreign() {
            return foreign.stat().unwrap_or(*real);
        }
        let state = node.read();
        let mut attributes = state.attributes;
        if state.is_stored() {
            return attributes.with_content(real);
        }
        let is_redacted = real.nlink == 0 && real.dev != attributes.stat.dev;
        let is_copy = is_redacted || state.frozen_copy.as_deref() == Some(&real.id());
        if node.kind() == Kind::File && real.kind() == Kind::File && !is_copy {
            let origin = state.origin.as_ref();
            let real =
                origin.map_or(*real, |at| self.lower.overridden(&at.folder, &at.name, *real));
            attributes.follow_origin(&self.lower.owners.to_guest(real), state.recorded);
        }
        attributes.stat
    }

    /// A status that is good for permission checks: a stored file's size and times are stale.
    pub(super) fn access_stat(&self, node: &Node) -> Result<Stat> {
        if let Some(foreign) = node.foreign() {
            return foreign.stat();
        }
        let now = host::ticks();
        let state = node.read();
        if state.stale_origin(now).is_none() {
            return Ok(*state.stat());
        }
        drop(state);
        self.refresh(node, now)?;
        Ok(*node.read().stat())
    }

    /// The status of the store's filesystem, which is where every write goes.
    pub fn statfs(&self, node: &Node) -> Result<libc::statfs64> {
        let mut status = host::statfs(self.contents.folder())?;
        if let Some(path) = node.foreign().map(|foreign| foreign.path()) {
            let is_in = |folder: &[u8]| below(&path, folder).is_some();
            status.f_type = match () {
                () if is_in(b"/proc") => libc::PROC_SUPER_MAGIC,
                () if is_in(b"/sys") => libc::SYSFS_MAGIC,
                () if is_in(b"/dev/pts") => libc::DEVPTS_SUPER_MAGIC,
                () => libc::TMPFS_MAGIC,
            };
            (status.f_blocks, status.f_bfree, status.f_bavail) = (0, 0, 0);
            (status.f_files, status.f_ffree) = (0, 0);
        }
        Ok(status)
    }

    /// Checks permissions as `faccessat` does.
    pub fn access(&self, caller: &Caller, node: &Node, mode: AccessFlags) -> Result<()> {
        self.check_access(
            caller.credentials,
            node,
            &self.access_stat(node)?,
            mode.bits().cast_unsigned(),
        )
    }

    /// Sets the permission bits. It copies no data.
    pub fn chmod(&self, caller: &Caller, node: &Node, mode: u32) -> Result<()> {
        if node.kind() == Kind::Symlink {
            return Err(Errno::EOPNOTSUPP);
        }
        let stat = self.changeable_stat(node)?;
        permission::check_owner(caller.credentials, &stat)?;
        let mut mode = node.kind().mode_bits() | mode & 0o7777;
        if !permission::may_set_gid(caller.credentials, stat.gid) {
            mode &= !libc::S_ISGID;
        }
        self.edit()?.update(node, |State { attributes, .. }| {
            attributes.stat.mode = mode;
            attributes.own.insert(Own::MODE);
        });
        self.report(node, AddWatchFlags::IN_ATTRIB);
        Ok(())
    }

    /// Sets the owner, the group or both.
    pub fn chown(
        &self,
        caller: &Caller,
        node: &Node,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<()> {
        let credentials = caller.credentials;
        let stat = self.changeable_stat(node)?;
        let mode = match node.kind() {
            Kind::Directory => stat.mode,
            _ => permission::without_privileges(credentials, &stat),
        };
        if uid.is_some() || gid.is_some() || mode != stat.mode {
            permission::check_owner(credentials, &stat)?;
        }
        if (uid.is_some_and(|uid| uid != stat.uid) && !credentials.is_root())
            || gid.is_some_and(|gid| gid != stat.gid && !permission::may_set_gid(credentials, gid))
        {
            return Err(Errno::EPERM);
        }
        self.edit()?.update(node, |State { attributes, .. }| {
            let now = &mut attributes.stat;
            (now.uid, now.gid) = (uid.unwrap_or(now.uid), gid.unwrap_or(now.gid));
            if (now.uid, now.gid) != (stat.uid, stat.gid) {
                attributes.own.insert(Own::OWNER);
            }
            if mode != stat.mode {
                now.mode = mode;
                attributes.own.insert(Own::MODE);
            }
        });
        self.report(node, AddWatchFlags::IN_ATTRIB);
        Ok(())
    }

    /// Sets the access and modification times.
    pub fn set_times(
        &self,
        caller: &Caller,
        node: &Node,
        atime: SetTime,
        mtime: SetTime,
    ) -> Result<()> {
        if (atime, mtime) == (SetTime::Keep, SetTime::Keep) {
            return Ok(());
        }
        let stat = self.access_stat(node)?;
        let is_touch = (atime, mtime) == (SetTime::Now, SetTime::Now);
        match permission::check_owner(caller.credentials, &stat) {
            Err(_) if is_touch => self.check_access(caller.credentials, node, &stat, WRITE)?,
            other => other?,
        }
        if node.foreign().is_some() {
            // `touch /dev/null` is common, and a device's times promise nothing.
            return if is_touch { Ok(()) } else { Err(Errno::EPERM) };
        }
        let _copying = node.lock_copying();
        if node.is_stored() {
            let name = Contents::name(self.content_number(node));
            host::set_times_at(self.contents.folder(), &name, atime, mtime)?;
            node.note_content_used();
            return Ok(());
        }
        // Not the edit's coarse stamp: a touched file must be newer than one just written.
        let now = crate::Time::now();
        self.edit()?.update(node, |State { attributes, .. }| {
            let stat = &mut attributes.stat;
            stat.ctime = now;
            for (wanted, field, own) in
                [(atime, &mut stat.atime, Own::ATIME), (mtime, &mut stat.mtime, Own::MTIME)]
            {
                *field = match wanted {
                    SetTime::Keep => continue,
                    SetTime::Now => now,
                    SetTime::To(time) => time,
                };
                attributes.own.insert(own);
            }
        });
        let event = match (atime, mtime) {
            (SetTime::Keep, _) => AddWatchFlags::IN_MODIFY,
            (_, SetTime::Keep) => AddWatchFlags::IN_ACCESS,
            _ => AddWatchFlags::IN_ATTRIB,
        };
        self.report(node, event);
        Ok(())
    }

    /// Sets a regular file's length.
    pub fn truncate(&self, caller: &Caller, node: &Node, size: u64) -> Result<()> {
        let length = i64::try_from(size).map_err(|_| Errno::EINVAL)?;
        match node.kind() {
            Kind::File => {}
            Kind::Directory => return Err(Errno::EISDIR),
            _ => return Err(Errno::EINVAL),
        }
        self.check_access(caller.credentials, node, &self.access_stat(node)?, WRITE)?;
        self.changeable_stat(node)?;
        self.prepare_write(caller, node, size)?;
        let number = self.content_number(node);
        nix::unistd::ftruncate(self.contents.open_file(number, OFlag::O_WRONLY)?, length)?;
        node.note_content_used();
        Ok(())
    }

    fn changeable_stat(&self, node: &Node) -> Result<Stat> {
        if node.foreign().is_some() { Err(Errno::EPERM) } else { self.access_stat(node) }
    }
}
