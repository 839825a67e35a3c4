//! Calls that add a name: `mkdir`, `mknod`, `symlink` and `link`.

use std::fs::File;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::edit::Slot;
use super::node::{Content, Folder, State};
use super::permission::{self, SEARCH, WRITE};
use super::walk::Last;
use super::{At, Node, Vfs};
use crate::host::{self, PATH_MAX};
use crate::store::record::{Attributes, Own};
use crate::{Caller, CreateMode, Kind, Result, Stat};

/// The inode number of a new file is this plus its number. Real filesystems stay far below it,
/// and the sum stays below 2^53, which JavaScript can represent.
pub(super) const FIRST_NEW_INO: u64 = 1 << 52;
/// The most names that one file can have, as on ext4.
const MAX_LINKS: u64 = 65_000;

impl Vfs {
    /// Makes a folder.
    pub fn mkdir(&self, caller: &Caller, at: &At, mode: impl Into<CreateMode>) -> Result<()> {
        let mode = mode.into();
        self.add_name(caller, at, Kind::Directory, |folder| {
            let mut state = self.new_state(caller, folder, Kind::Directory, mode)?;
            state.folder = Some(Folder::over(None));
            (state.attributes.stat.size, state.attributes.stat.blocks) = (4096, 8);
            Ok(Node::new(state))
        })
        .map(drop)
    }

    /// Makes an empty file, a FIFO, a socket's name or, for root, a device that cannot be opened.
    pub fn mknod(
        &self,
        caller: &Caller,
        at: &At,
        kind: Kind,
        mode: impl Into<CreateMode>,
        rdev: u64,
    ) -> Result<Node> {
        let mode = mode.into();
        match kind {
            Kind::Directory => return Err(Errno::EPERM),
            Kind::Symlink => return Err(Errno::EINVAL),
            _ => {}
        }
        self.add_name(caller, at, kind, |folder| {
            if kind == Kind::File {
                return Ok(self.new_file(caller, folder, mode, OFlag::O_RDONLY)?.0);
            }
            let mut state = self.new_state(caller, folder, kind, mode)?;
            if matches!(kind, Kind::CharDevice | Kind::BlockDevice) {
                // Anyone may make the character device 0:0, which stands for no device.
                if !caller.credentials.is_root() && (kind, rdev) != (Kind::CharDevice, 0) {
                    return Err(Errno::EPERM);
                }
                state.attributes.stat.rdev = rdev;
            }
            Ok(Node::new(state))
        })
    }

    /// Makes a symlink.
    pub fn symlink(&self, caller: &Caller, target: &[u8], at: &At) -> Result<()> {
        match target.len() {
            0 => return Err(Errno::ENOENT),
            PATH_MAX.. => return Err(Errno::ENAMETOOLONG),
            _ if target.contains(&0) => return Err(Errno::EINVAL),
            _ => {}
        }
        self.add_name(caller, at, Kind::Symlink, |folder| {
            let mut state = self.new_state(caller, folder, Kind::Symlink, 0o777.into())?;
            state.attributes.stat.size = target.len() as u64;
            state.target = Some(target.into());
            Ok(Node::new(state))
        })
        .map(drop)
    }

    /// Gives a file another name.
    pub fn link(&self, caller: &Caller, node: &Node, at: &At) -> Result<()> {
        self.add_name(caller, at, Kind::File, |folder| {
            if node.foreign().is_some() {
                return Err(Errno::EXDEV);
            }
            self.check_create(caller, folder)?;
            if node.is_folder() {
                return Err(Errno::EPERM);
            }
            // The new name must keep the data if the host removes the old one.
            self.keep_content(caller, node).map(|()| node.clone())
        })
        .map(drop)
    }

    /// Puts the node that `make` returns for the path's folder under the path's last name.
    fn add_name(
        &self,
        caller: &Caller,
        at: &At,
        kind: Kind,
        make: impl Fn(&Node) -> Result<Node>,
    ) -> Result<Node> {
        let parent = self.parent(caller, at)?;
        let Last::Name(name) = parent.last else { return Err(Errno::EEXIST) };
        loop {
            let mut slot = self.slot(caller, &parent.folder, name)?;
            if slot.node.is_some() {
                return Err(Errno::EEXIST);
            }
            if parent.trailing_slash && kind != Kind::Directory {
                return Err(Errno::ENOENT);
            }
            let node = make(&slot.folder)?;
            if self.attach(caller, &mut slot, &node)? {
                return Ok(node);
            }
        }
    }

    /// Fills an empty slot. Returns false if another call has filled it first.
    pub(super) fn attach(&self, caller: &Caller, slot: &mut Slot, node: &Node) -> Result<bool> {
        self.budget.check_room()?;
        self.freeze_around(caller, slot)?;
        self.save_base_under(slot, node);
        let mut edit = self.edit()?;
        if !slot.is_current() {
            return Ok(false);
        }
        edit.open_folder(&slot.folder)?;
        edit.record(node);
        let is_new = {
            let state = node.read();
            match state.stat().nlink {
                MAX_LINKS.. => return Err(Errno::EMLINK),
                _ if !state.recorded && !state.linkable => return Err(Errno::ENOENT),
                _ => state.linkable,
            }
        };
        let now = edit.now;
        edit.update_quietly(node, |state| {
            let stat = &mut state.attributes.stat;
            stat.nlink += if node.is_folder() { 2 } else { 1 };
            stat.ctime = now;
            if is_new && node.kind() != Kind::File {
                (stat.atime, stat.mtime) = (now, now);
            }
            state.linkable = false;
            state.add_place(slot.place());
        });
        if is_new {
            edit.introduce(node);
        }
        edit.set_entry(slot, Some(node));
        drop(edit);
        self.notify(|watches| watches.created(node, &slot.place()));
        Ok(true)
    }

    /// Makes a regular file that has no name yet, and opens it.
    pub(super) fn new_file(
        &self,
        caller: &Caller,
        folder: &Node,
        mode: CreateMode,
        flags: OFlag,
    ) -> Result<(Node, File)> {
        let mut state = self.new_state(caller, folder, Kind::File, mode)?;
        let (number, file) = self.contents.take_empty(flags)?;
        (state.number, state.attributes.stat.ino) = (number, FIRST_NEW_INO + number);
        state.attributes.own.insert(Own::CONTENT);
        state.content = Some(Content::new(&self.contents));
        Ok((Node::new(state), file))
    }

    fn new_state(
        &self,
        caller: &Caller,
        folder: &Node,
        kind: Kind,
        mode: CreateMode,
    ) -> Result<State> {
        let (mode, acls) = self.inherit_acls(folder, kind, mode);
        let folder = self.check_create(caller, folder)?;
        let (mode, gid) = permission::inherit(caller.credentials, &folder, kind, mode);
        let (number, now) = (self.contents.new_number(), host::file_clock());
        let stat = Stat {
            dev: folder.dev,
            ino: FIRST_NEW_INO + number,
            mode,
            uid: caller.credentials.uid,
            gid,
            block_size: 4096,
            ctime: now,
            btime: Some(now),
            ..Stat::default()
        };
        let attributes = Attributes { stat, own: Own::MODE | Own::OWNER, subfolders: 0 };
        let xattrs =
            acls.iter().map(|(name, acl)| ((*name).into(), Some(acl.encode().into()))).collect();
        Ok(State { attributes, xattrs, number, linkable: true, unlinked: true, ..State::default() })
    }

    /// Checks that a name may be added to `folder`, and returns the folder's status.
    pub(super) fn check_create(&self, caller: &Caller, folder: &Node) -> Result<Stat> {
        if folder.foreign().is_some() || folder.read().unlinked {
            return Err(Errno::ENOENT);
        }
        let stat = self.access_stat(folder)?;
        self.check_access(caller.credentials, folder, &stat, WRITE | SEARCH)?;
        Ok(stat)
    }
}
