//! Opening files. A regular file comes back as a real descriptor: the host's own file,
//! read-only, or its content file in the store.

use std::fs::File;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::inotify::AddWatchFlags;

use super::node::{Content, Place};
use super::permission::{self, READ, WRITE};
use super::walk::{Last, Link, Parent, Walk};
use super::{At, Node, Vfs};
use crate::lower::FRESH_FOR;
use crate::{Caller, CreateMode, FileId, Follow, Kind, Resolve, Result, Stat, host};

/// The flags that belong to the open file, and so are passed to the host.
const STATUS_FLAGS: OFlag = OFlag::O_ACCMODE
    .union(OFlag::O_APPEND)
    .union(OFlag::O_NONBLOCK)
    .union(OFlag::O_SYNC)
    .union(OFlag::O_DSYNC)
    .union(OFlag::O_DIRECT)
    .union(OFlag::O_NOATIME);
/// How often an open starts again because the host has just replaced the file.
const RETRIES: usize = 8;

/// What `open` found.
#[derive(Debug)]
pub enum Opened {
    /// A regular file.
    File {
        /// The file.
        node: Node,
        /// A fresh description with the guest's status flags; read-only unless `stored`.
        fd: OwnedFd,
        /// The real file behind `fd`.
        id: FileId,
        /// Whether that is a content file rather than the host's.
        stored: bool,
    },
    /// A folder, or anything with `O_PATH`.
    Handle(Node),
    /// A FIFO that the caller may open with [`Vfs::open_fifo`].
    Fifo(Node),
    /// One of the sentry's files, other than a folder, that the caller may open.
    Foreign(Node),
}

fn writes(flags: OFlag) -> bool {
    flags & OFlag::O_ACCMODE != OFlag::O_RDONLY || flags.contains(OFlag::O_TRUNC)
}

impl Vfs {
    /// Opens or creates a file as `openat2` does.
    pub fn open(
        &self,
        caller: &Caller,
        at: &At,
        flags: OFlag,
        mode: impl Into<CreateMode>,
    ) -> Result<Opened> {
        let mode = mode.into();
        let follow = if flags.contains(OFlag::O_NOFOLLOW) { Follow::No } else { Follow::Yes };
        if flags.contains(OFlag::O_PATH) {
            let node = self.lookup(caller, at, follow)?;
            self.prefer_name(caller, at, &node);
            return check_is_folder_if_asked(&node, flags).map(|()| Opened::Handle(node));
        }
        let unnamed = flags.intersects(OFlag::O_TMPFILE.difference(OFlag::O_DIRECTORY));
        let creates = flags.contains(OFlag::O_CREAT);
        let read_only = flags & OFlag::O_ACCMODE == OFlag::O_RDONLY;
        if flags.contains(OFlag::O_CREAT | OFlag::O_DIRECTORY)
            || (unnamed && (read_only || !flags.contains(OFlag::O_DIRECTORY)))
        {
            return Err(Errno::EINVAL);
        }
        if at.resolve.contains(Resolve::CACHED)
            && (unnamed || creates || flags.contains(OFlag::O_TRUNC))
        {
            return Err(Errno::EAGAIN);
        }
        if unnamed {
            let opened =
                self.open_unnamed(caller, &self.lookup(caller, at, follow)?, flags, mode)?;
            return self.finish_open(caller, opened, flags);
        }
        for _ in 0..RETRIES {
            let opened = if creates {
                let mut walk = Walk::new(self, caller, at);
                self.open_or_create(caller, &mut walk, &at.start, at.path, flags, mode)
            } else {
                self.open_existing(caller, self.lookup(caller, at, follow)?, flags)
            };
            match opened {
                Err(Errno::ESTALE) => {}
                Ok(opened) => {
                    if let Opened::File { node, .. } = &opened {
                        self.prefer_name(caller, at, node);
                    }
                    return self.finish_open(caller, opened, flags);
                }
                Err(error) => return Err(error),
            }
        }
        Err(Errno::ENOENT)
    }

    fn finish_open(&self, caller: &Caller, opened: Opened, flags: OFlag) -> Result<Opened> {
        // Synchronous writes are durable only if the file's name and copied data are.
        if let Opened::File { node, .. } = &opened
            && writes(flags)
            && flags.contains(OFlag::O_DSYNC)
        {
            self.sync(caller, Some(node))?;
        }
        if let Opened::File { node, .. } | Opened::Handle(node) = &opened {
            self.report(node, AddWatchFlags::IN_OPEN);
        }
        Ok(opened)
    }

    fn open_or_create(
        &self,
        caller: &Caller,
        walk: &mut Walk,
        start: &Node,
        path: &[u8],
        flags: OFlag,
        mode: CreateMode,
    ) -> Result<Opened> {
        let Parent { folder, last, trailing_slash } = walk.parent(start, path)?;
        let node = loop {
            let Last::Name(name) = last else { break walk.step(&folder, last)? };
            if trailing_slash {
                return Err(Errno::EISDIR);
            }
            let mut slot = self.slot(caller, &folder, name)?;
            if let Some(node) = slot.node {
                break walk.cross(&folder, node)?;
            }
            let (node, file) = self.new_file(caller, &folder, mode, flags & STATUS_FLAGS)?;
            if self.attach(caller, &mut slot, &node)? {
                return self.opened_stored(node, file);
            }
        };
        if flags.contains(OFlag::O_EXCL) {
            return Err(Errno::EEXIST);
        }
        if node.kind() != Kind::Symlink || flags.contains(OFlag::O_NOFOLLOW) {
            return self.open_existing(caller, node, flags);
        }
        match walk.link(&node)? {
            Link::Path(target) => self.open_or_create(caller, walk, &folder, &target, flags, mode),
            Link::Magic(node) => self.open_existing(caller, node, flags),
        }
    }

    fn open_unnamed(
        &self,
        caller: &Caller,
        folder: &Node,
        flags: OFlag,
        mode: CreateMode,
    ) -> Result<Opened> {
        check_is_folder_if_asked(folder, flags)?;
        if folder.foreign().is_some() {
            return Err(Errno::EOPNOTSUPP);
        }
        self.budget.check_disk()?;
        let (node, file) = self.new_file(caller, folder, mode, flags & STATUS_FLAGS)?;
        // What the making of the file caused is no event of the guest's.
        self.deliver_real_events();
        {
            let mut state = node.write();
            let name = format!("#{}", state.stat().ino).into_bytes().into();
            state.places.push(Place { folder: folder.clone(), name });
            state.linkable = !flags.contains(OFlag::O_EXCL);
        }
        self.opened_stored(node, file)
    }

    fn open_existing(&self, caller: &Caller, node: Node, flags: OFlag) -> Result<Opened> {
        check_is_folder_if_asked(&node, flags)?;
        match node.kind() {
            Kind::Symlink => return Err(Errno::ELOOP),
            Kind::Directory if writes(flags) || flags.contains(OFlag::O_CREAT) => {
                return Err(Errno::EISDIR);
            }
            _ => {}
        }
        let stat = self.access_stat(&node)?;
        let reads = flags & OFlag::O_ACCMODE != OFlag::O_WRONLY;
        let wanted = if reads { READ } else { 0 } | if writes(flags) { WRITE } else { 0 };
        self.check_access(caller.credentials, &node, &stat, wanted)?;
        if flags.contains(OFlag::O_NOATIME) {
            permission::check_owner(caller.credentials, &stat)?;
        }
        match node.kind() {
            Kind::Directory => Ok(Opened::Handle(node)),
            _ if node.foreign().is_some() => Ok(Opened::Foreign(node)),
            Kind::Fifo => Ok(Opened::Fifo(node)),
            Kind::Socket => Err(Errno::ENXIO),
            Kind::File if writes(flags) => {
                self.admit_writer(&node, flags)?;
                let keep = if flags.contains(OFlag::O_TRUNC) { 0 } else { u64::MAX };
                self.prepare_write(caller, &node, keep)?;
                self.open_stored(node, flags & (STATUS_FLAGS | OFlag::O_TRUNC))
            }
            Kind::File => self.open_for_reading(node, flags & STATUS_FLAGS),
            // As on a filesystem mounted `nodev`.
            _ => Err(Errno::EACCES),
        }
    }

    /// Opens a regular file with no permission check. If the host has just replaced the file,
    /// the result is the new one, with its own node.
    pub fn open_content(&self, node: &Node, flags: OFlag) -> Result<Opened> {
        let flags = flags & STATUS_FLAGS;
        let mut node = node.clone();
        for _ in 0..RETRIES {
            if node.kind() != Kind::File || node.foreign().is_some() {
                return Err(Errno::EACCES);
            }
            if writes(flags) {
                self.store_content(&|| {}, &node, u64::MAX)?;
                return self.open_stored(node, flags);
            }
            match self.open_for_reading(node.clone(), flags) {
                Err(Errno::ESTALE) => node = self.successor(&node)?,
                other => return other,
            }
        }
        Err(Errno::ENOENT)
    }

    /// Opens a stored file's content for the sentry itself.
    pub fn open_stored_content(&self, node: &Node) -> Result<File> {
        let number = node.read().number;
        self.contents.open_file(number, OFlag::O_RDONLY)
    }

    /// Opens what is now at the place on the host that a stored file was copied from.
    pub fn open_former_origin(&self, node: &Node) -> Result<OwnedFd> {
        let origin = node.read().origin.clone().ok_or(Errno::ENOENT)?;
        self.lower.open(&origin, OFlag::O_NONBLOCK).map(|(file, _)| file)
    }

    /// Opens the real FIFO that stands for `node`. It blocks as `open` does, and returns EINTR.
    pub fn open_fifo(&self, node: &Node, flags: OFlag) -> Result<OwnedFd> {
        if node.kind() != Kind::Fifo || node.foreign().is_some() {
            return Err(Errno::EINVAL);
        }
        let number = {
            let _copying = node.lock_copying();
            let number = self.number_of(node);
            if node.read().content.is_none() {
                self.contents.create_fifo(number)?;
                node.write().content = Some(Content::new(&self.contents));
            }
            number
        };
        self.contents.open_fifo(number, flags & STATUS_FLAGS)
    }

    fn open_for_reading(&self, node: Node, flags: OFlag) -> Result<Opened> {
        if node.is_stored() {
            return self.open_stored(node, flags);
        }
        let (fd, stat) = match self.open_origin(&node, flags) {
            // The guest may own the file only in the overlay.
            Err(Errno::EPERM) => self.open_origin(&node, flags - OFlag::O_NOATIME)?,
            other => other?,
        };
        let origin = node.read().origin.clone();
        let is_redacted = origin.as_ref().is_some_and(|at| self.lower.may_redact(at));
        let frozen = origin.and_then(|at| self.lower.frozen_file(&at.folder, &at.name)?.ok());
        let id = match frozen.and_then(|file| file.content) {
            Some(number) => {
                let id = host::stat(&fd)?.id();
                node.write().frozen_copy.get_or_insert_with(|| id.into());
                self.opened.lock().insert(number, node.downgrade());
                id
            }
            None if is_redacted => host::stat(&fd)?.id(),
            None => stat.id(),
        };
        Ok(Opened::File { node, fd, id, stored: false })
    }

    /// Opens the host file behind a node. ESTALE means that its name must be looked up again.
    pub(super) fn open_origin(&self, node: &Node, flags: OFlag) -> Result<(OwnedFd, Stat)> {
        let origin = node.read().origin.clone().ok_or(Errno::ENOENT)?;
        let expires = host::ticks() + FRESH_FOR;
        match host::if_present(self.lower.open(&origin, flags))? {
            Some((fd, stat)) if node.follow(&self.lower.owners.to_guest(stat), expires) => {
                Ok((fd, stat))
            }
            _ => {
                self.distrust(node);
                Err(Errno::ESTALE)
            }
        }
    }

    fn open_stored(&self, node: Node, flags: OFlag) -> Result<Opened> {
        let file = self.contents.open_file(self.content_number(&node), flags)?;
        self.opened_stored(node, file)
    }

    fn opened_stored(&self, node: Node, file: File) -> Result<Opened> {
        let known = node.read().content.as_ref().and_then(|content| content.id);
        let id = match known {
            Some(id) => id,
            None => {
                let id = host::stat(&file)?.id();
                node.write().content.iter_mut().for_each(|content| content.id = Some(id));
                self.content_number(&node);
                id
            }
        };
        Ok(Opened::File { node, fd: file.into(), id, stored: true })
    }
}

fn check_is_folder_if_asked(node: &Node, flags: OFlag) -> Result<()> {
    if flags.contains(OFlag::O_DIRECTORY) && !node.is_folder() {
        Err(Errno::ENOTDIR)
    } else {
        Ok(())
    }
}
