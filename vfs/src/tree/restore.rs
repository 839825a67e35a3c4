//! Changes that the runner makes to the tree, with ordinary calls where there are any, so that
//! watchers hear of them. No symlink is followed.

use std::fs::File;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::cache::has_other_names;
use super::edit::Slot;
use super::{At, Node, Opened, Vfs};
use crate::bytes_path::{join, split};
use crate::store::record::{Identity, Number, Record};
use crate::store::versions::Version;
use crate::{Caller, Credentials, Follow, Kind, Resolve, Result, SetTime, Stat, host};

/// One change, at an absolute path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Removes what is there, if anything, with all below it.
    Remove,
    /// Puts this there. A folder that is there stays, with what it holds.
    Put(Box<Restored>),
    /// Puts a new file there, with the owner of its folder. A folder that is there stays as it is.
    Make {
        /// Its type and permissions.
        mode: u32,
        /// A regular file's first bytes, or a symlink's target.
        data: Vec<u8>,
    },
    /// Adds to the file that [`Step::Make`] has made.
    Append(Vec<u8>),
    /// What is there started from this version of the host's file, with its text if that was saved.
    Base(Identity, Option<Number>),
    /// Makes what is there independent of the host's file that it was moved from.
    Detach,
    /// A commit has given the host what is there, so later changes start from that.
    Adopt,
}

impl Step {
    /// About the bytes that it takes in a message.
    pub fn size(&self) -> usize {
        let length = |bytes: &Option<Box<[u8]>>| bytes.as_deref().map_or(0, <[u8]>::len);
        64 + match self {
            Step::Put(file) => length(&file.origin) + length(&file.target),
            Step::Make { data, .. } | Step::Append(data) => data.len(),
            _ => 0,
        }
    }
}

/// A file to put in place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    /// Its type and permissions.
    pub mode: u32,
    /// Its real user and group.
    pub owner: (u32, u32),
    /// The host's file that it is, or the host's folder that shows through it.
    pub origin: Option<Box<[u8]>>,
    /// A symlink's target.
    pub target: Option<Box<[u8]>>,
    /// A regular file's data, if it has no origin.
    pub version: Option<Version>,
    /// Whether a regular file gets the present time in place of the one that it had.
    pub is_touched: bool,
}

impl Restored {
    /// Its type.
    pub fn kind(&self) -> Option<Kind> {
        Kind::of_mode(self.mode)
    }
}

impl Vfs {
    /// Makes a change, whatever the files' permissions.
    pub fn take_step(&self, path: &[u8], step: &Step) -> Result<()> {
        let credentials = Credentials { uid: 0, gid: 0, groups: Arc::new([]) };
        let caller = Caller { credentials: &credentials, pid: 0, tid: 0, before_slow_work: &|| {} };
        match step {
            Step::Remove => self.clear(&caller, path),
            Step::Put(file) => self.put(&caller, path, file),
            Step::Make { mode, data } => self.make_new(&caller, path, *mode, data),
            Step::Append(data) => self.write_end(&caller, path, OFlag::empty(), data),
            &Step::Base(identity, saved) => {
                let mut edit = self.edit()?;
                edit.log(&Record::Base { path, identity });
                saved.inspect(|&content| edit.log(&Record::Saved { path, identity, content }));
                Ok(())
            }
            Step::Detach => self.detach_tree(&caller, path),
            Step::Adopt => self.adopt(&caller, path),
        }
    }

    fn at<'p>(&self, path: &'p [u8]) -> At<'p> {
        At { start: self.root(), path, resolve: Resolve::NO_SYMLINKS }
    }

    /// `None` if what is above `path` is no folder.
    pub(super) fn slot_at(&self, caller: &Caller, path: &[u8]) -> Result<Option<Slot>> {
        let (above, name) = split(path);
        match self.lookup(caller, &self.at(above), Follow::No) {
            Ok(folder) if folder.is_folder() => self.slot(caller, &folder, name).map(Some),
            Ok(_) | Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// The nodes at and below `path`, each folder before what it holds.
    pub(super) fn tree_at(&self, caller: &Caller, path: &[u8]) -> Result<Vec<(Vec<u8>, Node)>> {
        let top = self.slot_at(caller, path)?.and_then(|slot| slot.node);
        let mut all = Vec::from_iter(top.map(|node| (path.to_vec(), node)));
        let mut next = 0;
        while let Some((path, node)) = all.get(next).cloned() {
            next += 1;
            let listing = node.is_folder().then(|| self.list(caller, &node)).transpose()?;
            let names = listing.iter().flat_map(|listing| listing.iter()).map(|entry| &*entry.name);
            for name in names.filter(|name| !matches!(*name, b"." | b"..")) {
                all.extend(
                    self.slot(caller, &node, name)?.node.map(|node| (join(&path, name), node)),
                );
            }
        }
        Ok(all)
    }

    fn clear(&self, caller: &Caller, path: &[u8]) -> Result<()> {
        self.tree_at(caller, path)?.iter().rev().try_for_each(|(path, node)| {
            match node.is_folder() {
                true => self.rmdir(caller, &self.at(path)),
                false => self.unlink(caller, &self.at(path)).map(drop),
            }
        })
    }

    fn put(&self, caller: &Caller, path: &[u8], file: &Restored) -> Result<()> {
        let kind = file.kind().ok_or(Errno::EINVAL)?;
        let slot = self.slot_at(caller, path)?.ok_or(Errno::ENOENT)?;
        let (host_path, has_entry) = {
            let state = slot.folder.read();
            let folder = state.folder()?;
            let host_path = folder.lower.as_ref().map(|lower| join(&lower.path, &slot.name));
            (host_path, folder.entries.contains_key(&slot.name))
        };
        // The host's file with several names may have been changed under any of them.
        let is_hosts = file.origin.as_deref().is_some_and(|origin| {
            let at = self.lower.origin_at(origin);
            let found = self.lower.stat(&at.folder, &at.name).ok().flatten();
            host_path.as_deref() == Some(origin) && found.is_some_and(|it| !has_other_names(&it))
        });
        let stays = kind == Kind::Directory && slot.node.as_ref().is_some_and(Node::is_folder);
        if stays || is_hosts && !has_entry {
        } else if is_hosts {
            self.clear(caller, path)?;
            self.reveal(caller, &slot)?;
        } else {
            self.make(caller, path, kind, file)?;
        }

        let node = self.lookup(caller, &self.at(path), Follow::No)?;
        let (now, (uid, gid)) = (self.stat(&node)?, file.owner);
        let Stat { uid, gid, .. } = self.lower.owners.to_guest(Stat { uid, gid, ..now });
        let is_given_away = (now.uid, now.gid) != (uid, gid);
        if is_given_away {
            self.chown(caller, &node, Some(uid), Some(gid))?;
        }
        if kind != Kind::Symlink && self.stat(&node)?.mode != file.mode {
            self.chmod(caller, &node, file.mode & !libc::S_IFMT)?;
        }
        if kind == Kind::File && file.is_touched {
            self.set_times(caller, &node, SetTime::Keep, SetTime::Now)?;
        }
        Ok(())
    }

    fn make(&self, caller: &Caller, path: &[u8], kind: Kind, file: &Restored) -> Result<()> {
        // Opened first, so that nothing is removed for data that is lost.
        let source = match (&file.origin, file.version) {
            _ if kind != Kind::File => None,
            (_, Some(version)) => Some(self.contents.open_version(version)?),
            (Some(origin), None) => Some(File::from(
                self.lower.open(&self.lower.origin_at(origin), OFlag::O_NONBLOCK)?.0,
            )),
            (None, None) => return Err(Errno::EINVAL),
        };
        self.clear(caller, path)?;
        let (at, mode) = (self.at(path), file.mode & 0o777);
        match (kind, source) {
            (Kind::Directory, _) => self.mkdir(caller, &at, mode),
            (Kind::Symlink, _) => {
                self.symlink(caller, file.target.as_deref().unwrap_or_default(), &at)
            }
            (_, None) => self.mknod(caller, &at, kind, mode, 0).map(drop),
            (_, Some(source)) => {
                let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
                self.write_file(caller, &at, flags, mode, |made| {
                    let found = host::stat(&source)?;
                    host::copy_content(&source, &found, made, found.size)?;
                    host::copy_times(made, &found)
                })
            }
        }
    }

    fn make_new(&self, caller: &Caller, path: &[u8], mode: u32, data: &[u8]) -> Result<()> {
        let (slot, at) = (self.slot_at(caller, path)?.ok_or(Errno::ENOENT)?, self.at(path));
        let kind = Kind::of_mode(mode);
        if kind == Some(Kind::Directory) && slot.node.as_ref().is_some_and(Node::is_folder) {
            return Ok(());
        }
        self.clear(caller, path)?;
        match kind {
            Some(Kind::Directory) => self.mkdir(caller, &at, mode & 0o777)?,
            Some(Kind::Symlink) => self.symlink(caller, data, &at)?,
            _ => self.write_end(caller, path, OFlag::O_CREAT | OFlag::O_EXCL, data)?,
        }
        let (node, Stat { uid, gid, .. }) =
            (self.lookup(caller, &at, Follow::No)?, self.stat(&slot.folder)?);
        self.chown(caller, &node, Some(uid), Some(gid))?;
        if kind == Some(Kind::File) { self.chmod(caller, &node, mode & 0o777) } else { Ok(()) }
    }

    fn write_end(&self, caller: &Caller, path: &[u8], flags: OFlag, data: &[u8]) -> Result<()> {
        let flags = flags | OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_NOFOLLOW;
        self.write_file(caller, &self.at(path), flags, 0o600, |mut file| {
            std::io::Write::write_all(&mut file, data).map_err(|error| host::errno(&error))
        })
    }

    fn write_file(
        &self,
        caller: &Caller,
        at: &At,
        flags: OFlag,
        mode: u32,
        write: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let Opened::File { node, fd, .. } = self.open(caller, at, flags, mode)? else {
            return Err(Errno::EINVAL);
        };
        let written = write(&fd.into());
        node.note_content_used();
        written
    }

    /// Lets the host's file show again under a name that was removed.
    fn reveal(&self, caller: &Caller, slot: &Slot) -> Result<()> {
        self.edit()?.drop_entry(&slot.place());
        let Some(node) = self.slot(caller, &slot.folder, &slot.name)?.node else { return Ok(()) };
        self.edit()?.update(&slot.folder, |state| {
            let (attributes, gained) = (&mut state.attributes, node.is_folder());
            attributes.subfolders += i64::from(gained);
            attributes.stat.nlink += u64::from(gained && attributes.stat.nlink >= 2);
        });
        self.notify(|watches| watches.created(&node, &slot.place()));
        if node.kind() == Kind::File {
            use nix::sys::inotify::AddWatchFlags as Mask;
            [Mask::IN_MODIFY, Mask::IN_CLOSE_WRITE]
                .into_iter()
                .for_each(|it| self.report(&node, it));
        }
        Ok(())
    }
}
