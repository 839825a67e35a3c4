//! The one path walker. It goes a name at a time and follows symlinks itself.
//!
//! It recurses only for a symlink, so its depth is bounded by [`MAX_SYMLINKS`].

use nix::errno::Errno;

use super::audit::Miss;
use super::facts::Publisher;
use super::permission::SEARCH;
use super::{Node, Vfs, publish};
use crate::bytes_path::{names, split};
use crate::host::{self, NAME_MAX, PATH_MAX};
use crate::view::MAX_SYMLINKS;
use crate::{Caller, Follow, Kind, Resolve, Result};

/// A path, with where it starts if it is relative.
#[derive(Clone, Debug)]
pub struct At<'a> {
    /// The working directory, or the folder that a descriptor names.
    pub start: Node,
    /// The path. An empty one gives ENOENT.
    pub path: &'a [u8],
    /// Limits on the walk.
    pub resolve: Resolve,
}

/// A path's last component.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Last<'p> {
    Name(&'p [u8]),
    Dot,
    DotDot,
    /// The path is all slashes.
    Root,
}

impl Last<'_> {
    fn of(name: &[u8]) -> Last<'_> {
        match name {
            b"." => Last::Dot,
            b".." => Last::DotDot,
            name => Last::Name(name),
        }
    }
}

/// A path, walked up to its last component.
pub(super) struct Parent<'p> {
    pub folder: Node,
    pub last: Last<'p>,
    pub trailing_slash: bool,
}

/// Where a symlink leads.
pub(super) enum Link {
    Path(Vec<u8>),
    Magic(Node),
}

pub(super) struct Walk<'a> {
    vfs: &'a Vfs,
    caller: &'a Caller<'a>,
    resolve: Resolve,
    /// The folder that `/` means and `..` cannot leave.
    root: &'a Node,
    links_followed: usize,
    now: i64,
    miss: Option<Miss>,
    /// Is told of each step.
    publisher: Option<&'a dyn Publisher>,
    /// The folder of the last name that was looked up.
    last_folder: Option<Node>,
}

impl Drop for Walk<'_> {
    fn drop(&mut self) {
        if let Some(miss) = &self.miss {
            self.vfs.report_miss(self.caller, miss);
        }
    }
}

impl<'a> Walk<'a> {
    pub fn new(vfs: &'a Vfs, caller: &'a Caller, at: &'a At) -> Walk<'a> {
        let confined = at.resolve.intersects(Resolve::BENEATH | Resolve::IN_ROOT);
        let root = if confined { &at.start } else { &vfs.root };
        Walk {
            vfs,
            caller,
            resolve: at.resolve,
            root,
            links_followed: 0,
            now: host::ticks(),
            miss: None,
            publisher: None,
            last_folder: None,
        }
    }

    /// Walks to the folder of the last component, which the caller is then allowed to search.
    pub fn parent<'p>(&mut self, start: &Node, path: &'p [u8]) -> Result<Parent<'p>> {
        let parent = self.unchecked_parent(start, path)?;
        if parent.last != Last::Root {
            self.check_search(&parent.folder)?;
        }
        Ok(parent)
    }

    fn unchecked_parent<'p>(&mut self, start: &Node, path: &'p [u8]) -> Result<Parent<'p>> {
        let mut folder = match path {
            [] => return Err(Errno::ENOENT),
            _ if path.len() >= PATH_MAX => return Err(Errno::ENAMETOOLONG),
            _ if path.contains(&0) => return Err(Errno::EINVAL),
            [b'/', ..] if self.resolve.contains(Resolve::BENEATH) => return Err(Errno::EXDEV),
            [b'/', ..] if self.links_followed > 0 => self.cross(start, self.root.clone())?,
            [b'/', ..] => self.root.clone(),
            _ => start.clone(),
        };
        let mut names = names(path);
        let last = names.next_back();
        while let Some(name) = names.next() {
            let next = self.step(&folder, Last::of(name));
            folder = next.and_then(|next| self.follow(&folder, next)).inspect_err(|_| {
                if let Some(miss) = &mut self.miss {
                    miss.extend(names.by_ref().chain(last));
                }
            })?;
        }
        let last = last.map_or(Last::Root, Last::of);
        Ok(Parent { folder, last, trailing_slash: path.ends_with(b"/") })
    }

    pub fn node(&mut self, start: &Node, path: &[u8], follow: Follow) -> Result<Node> {
        let Parent { folder, last, trailing_slash } = self.unchecked_parent(start, path)?;
        let mut node = self.step(&folder, last)?;
        if follow == Follow::Yes || trailing_slash {
            node = self.follow(&folder, node)?;
        }
        if trailing_slash && !node.is_folder() { Err(Errno::ENOTDIR) } else { Ok(node) }
    }

    pub fn step(&mut self, folder: &Node, last: Last) -> Result<Node> {
        let next = match (last, folder.foreign()) {
            (Last::Root, _) => folder.clone(),
            (Last::Name(name), None) => {
                let found = self.vfs.find(self.caller.credentials, folder, name, self.now)?;
                if found.is_withheld {
                    self.miss = Miss::new(folder, name);
                } else if let Some(to) = self.publisher {
                    publish::folder(to, self.caller.credentials, folder, self.now);
                    publish::name(to, folder, name, found.node.as_ref(), self.now);
                    self.last_folder = Some(folder.clone());
                }
                found.node.ok_or(Errno::ENOENT)?
            }
            (Last::Name(name), Some(foreign)) => {
                self.check_search(folder)?;
                if name.len() > NAME_MAX {
                    return Err(Errno::ENAMETOOLONG);
                }
                foreign.lookup(self.caller, name)?
            }
            (Last::Dot, _) => self.check_search(folder).map(|()| folder.clone())?,
            (Last::DotDot, _) => {
                self.check_search(folder)?;
                if folder != self.root {
                    self.vfs.folder_above(self.caller, folder)?
                } else if self.resolve.contains(Resolve::BENEATH) {
                    return Err(Errno::EXDEV);
                } else {
                    folder.clone()
                }
            }
        };
        self.cross(folder, next)
    }

    /// Returns what `node`, which is in `folder`, leads to: itself unless it is a symlink.
    fn follow(&mut self, folder: &Node, node: Node) -> Result<Node> {
        if node.kind() != Kind::Symlink {
            return Ok(node);
        }
        match self.link(&node)? {
            Link::Path(target) => self.node(folder, &target, Follow::Yes),
            Link::Magic(node) => Ok(node),
        }
    }

    /// Reads a symlink in order to follow it.
    pub fn link(&mut self, link: &Node) -> Result<Link> {
        self.links_followed += 1;
        if self.links_followed > MAX_SYMLINKS || self.resolve.contains(Resolve::NO_SYMLINKS) {
            return Err(Errno::ELOOP);
        }
        match link.foreign().map(|foreign| foreign.jump(self.caller)).transpose()?.flatten() {
            None => self.vfs.read_link(self.caller, link).map(Link::Path),
            Some(_) if self.resolve.contains(Resolve::NO_MAGICLINKS) => Err(Errno::ELOOP),
            Some(_) if self.resolve.intersects(Resolve::BENEATH | Resolve::IN_ROOT) => {
                Err(Errno::EXDEV)
            }
            Some(node) => self.cross(link, node).map(Link::Magic),
        }
    }

    pub fn cross(&self, from: &Node, to: Node) -> Result<Node> {
        if self.resolve.contains(Resolve::NO_XDEV)
            && self.vfs.access_stat(from)?.dev != self.vfs.access_stat(&to)?.dev
        {
            return Err(Errno::EXDEV);
        }
        Ok(to)
    }

    fn check_search(&self, folder: &Node) -> Result<()> {
        if !folder.is_folder() {
            return Err(Errno::ENOTDIR);
        }
        self.vfs.check_access(
            self.caller.credentials,
            folder,
            &self.vfs.access_stat(folder)?,
            SEARCH,
        )?;
        if let Some(to) = self.publisher {
            publish::folder(to, self.caller.credentials, folder, self.now);
        }
        Ok(())
    }
}

impl Vfs {
    /// Finds the file that a path names.
    pub fn lookup(&self, caller: &Caller, at: &At, follow: Follow) -> Result<Node> {
        Walk::new(self, caller, at).node(&at.start, at.path, follow)
    }

    /// As [`Self::lookup`], and publishes each step. With the file comes the folder of the last name.
    pub fn lookup_and_publish(
        &self,
        to: &dyn Publisher,
        caller: &Caller,
        at: &At,
        follow: Follow,
    ) -> Result<(Node, Option<Node>)> {
        let mut walk = Walk::new(self, caller, at);
        walk.publisher = Some(to);
        Ok((walk.node(&at.start, at.path, follow)?, walk.last_folder.take()))
    }

    /// Publishes the steps of a walk that has just been made, and so has been reported if withheld.
    pub fn publish_again(&self, to: &dyn Publisher, caller: &Caller, at: &At, follow: Follow) {
        let mut walk = Walk::new(self, caller, at);
        walk.publisher = Some(to);
        _ = walk.node(&at.start, at.path, follow);
        walk.miss = None;
    }

    /// A symlink's target.
    pub fn read_link(&self, caller: &Caller, node: &Node) -> Result<Vec<u8>> {
        match node.foreign() {
            _ if node.kind() != Kind::Symlink => Err(Errno::EINVAL),
            Some(foreign) => foreign.read_link(caller),
            None => node.read().target.as_deref().map(Vec::from).ok_or(Errno::EINVAL),
        }
    }

    pub(super) fn parent<'p>(&self, caller: &Caller, at: &At<'p>) -> Result<Parent<'p>> {
        Walk::new(self, caller, at).parent(&at.start, at.path)
    }

    /// What `..` means in `folder`.
    pub(super) fn folder_above(&self, caller: &Caller, folder: &Node) -> Result<Node> {
        let Some(foreign) = folder.foreign() else {
            return Ok(folder.place().map_or_else(|| folder.clone(), |place| place.folder));
        };
        let path = foreign.path();
        // Without symlinks, a guest cannot make this walk come back here.
        let at = At { start: self.root(), path: split(&path).0, resolve: Resolve::NO_SYMLINKS };
        self.lookup(caller, &at, Follow::Yes)
    }
}
