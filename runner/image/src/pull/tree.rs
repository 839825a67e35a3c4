//! Applies layers to a tree in memory. Every path, and every symlink on its way, resolves inside it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use vfs::bytes_path::names;

use super::layer::{BLOCK, Budget, Entry, Kind, Status};
use crate::error::{Error, Result};

pub(super) const ROOT: usize = 0;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_SYMLINKS: usize = 40;
const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 128;
/// The most names in one path with the targets of its symlinks.
const MAX_STEPS: usize = 512;
/// About the bytes of a name in a folder.
const LINK: u64 = 64;
/// That of a folder which no entry names.
const IMPLIED: Status = Status { owner: (0, 0), permissions: 0o755, modified: Duration::ZERO };

pub(super) struct Node {
    pub(super) status: Status,
    pub(super) content: Content,
}

pub(super) enum Content {
    Folder(BTreeMap<Box<[u8]>, Link>),
    /// A layer's folder, and the number of the file in it.
    File(Rc<Path>, usize),
    Symlink(Vec<u8>),
    Fifo,
}

/// A name in a folder. Hard links share a node.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) node: usize,
    /// The last layer that wrote at or below it. A whiteout spares the work of its own layer.
    layer: usize,
}

pub(super) struct Tree {
    pub(super) nodes: Vec<Node>,
    /// The layer that is being applied.
    layer: usize,
    /// The folders that it has made opaque.
    opaque: BTreeSet<usize>,
}

/// Where a path has led.
struct Walk {
    /// Each name below the root, with its node if it exists.
    steps: Vec<(Box<[u8]>, Option<usize>)>,
}

impl Walk {
    fn end(&self) -> Option<usize> {
        self.steps.last().map_or(Some(ROOT), |(_, node)| *node)
    }
}

impl Node {
    fn folder(status: Status) -> Node {
        Node { status, content: Content::Folder(BTreeMap::new()) }
    }

    pub(super) fn file(&self) -> Option<PathBuf> {
        let Content::File(layer, number) = &self.content else { return None };
        Some(layer.join(number.to_string()))
    }
}

impl Tree {
    pub(super) fn new() -> Tree {
        Tree { nodes: vec![Node::folder(IMPLIED)], layer: 0, opaque: BTreeSet::new() }
    }

    /// About the bytes that it takes on disk, where its regular files are only links.
    pub(super) fn size(&self) -> u64 {
        let size = |node: &Node| if let Content::File(..) = node.content { LINK } else { BLOCK };
        self.nodes.iter().map(size).sum()
    }

    /// The content of the regular file at `path`.
    pub(super) fn file_at(&self, path: &[u8]) -> Option<PathBuf> {
        self.nodes[self.walk(path).ok()?.end()?].file()
    }

    /// Applies the entries of the layer that is stored in `folder`.
    pub(super) fn apply(
        &mut self,
        entries: Vec<Entry>,
        folder: &Path,
        budget: &mut Budget,
    ) -> Result<()> {
        self.layer += 1;
        self.opaque.clear();
        let folder = Rc::from(folder);
        for (number, Entry { path, kind, status }) in entries.into_iter().enumerate() {
            let mut node = |content| {
                self.nodes.push(Node { status, content });
                Some(self.nodes.len() - 1)
            };
            let node = match kind {
                Kind::Comment => continue,
                Kind::Folder => node(Content::Folder(BTreeMap::new())),
                Kind::File { .. } => node(Content::File(Rc::clone(&folder), number)),
                Kind::Symlink(target) => node(Content::Symlink(target)),
                Kind::Fifo => node(Content::Fifo),
                Kind::Device => None,
                Kind::HardLink(target) => Some(self.link_target(&path, &target)?),
            };
            self.put(&path, node, budget)?;
        }
        Ok(())
    }

    fn link_target(&self, path: &[u8], target: &[u8]) -> Result<usize> {
        let (folder, name) = split(target);
        let node = self.walk(folder)?.end().and_then(|folder| self.child(folder, name));
        node.filter(|&node| self.children(node).is_none())
            .ok_or_else(|| invalid(path, "is a hard link to no file of the image"))
    }

    /// Puts `node` at `path`, or obeys the whiteout that `path` is. Without a node, the name goes.
    fn put(&mut self, path: &[u8], node: Option<usize>, budget: &mut Budget) -> Result<()> {
        let (folder, name) = split(path);
        if matches!(name, b"" | b"." | b"..") {
            let folder = self.make_folders(path, budget)?;
            let node = node.filter(|&node| self.children(node).is_some());
            let node = node.ok_or_else(|| invalid(path, "must be a folder"))?;
            self.nodes[folder].status = self.nodes[node].status;
        } else if name == OPAQUE {
            let folder = self.make_folders(folder, budget)?;
            self.make_opaque(folder);
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            self.walk(folder)?.end().into_iter().for_each(|it| self.white_out(it, hidden));
        } else if name.len() > MAX_NAME {
            return Err(invalid(path, "has too long a name"));
        } else {
            let folder = self.make_folders(folder, budget)?;
            let is_folder = |node| self.children(node).is_some();
            match (self.child(folder, name), node) {
                (Some(old), Some(new)) if is_folder(old) && is_folder(new) => {
                    self.nodes[old].status = self.nodes[new].status;
                    self.set(folder, name, Some(old));
                }
                _ => self.set(folder, name, node),
            }
        }
        Ok(())
    }

    /// Removes what lower layers put at and below `name` in `folder`.
    fn white_out(&mut self, folder: usize, name: &[u8]) {
        match self.children(folder).and_then(|children| children.get(name)) {
            Some(&Link { node, layer }) if layer == self.layer => self.make_opaque(node),
            _ => self.set(folder, name, None),
        }
    }

    /// Removes what lower layers put below `folder`.
    fn make_opaque(&mut self, folder: usize) {
        let Content::Folder(children) = &mut self.nodes[folder].content else { return };
        // Once is enough, and a layer that asks a million times must not cost more.
        if self.opaque.insert(folder) {
            children.retain(|_, link| link.layer == self.layer);
            let spared: Vec<usize> = children.values().map(|link| link.node).collect();
            spared.into_iter().for_each(|node| self.make_opaque(node));
        }
    }

    /// The folder at `path`, which is made if need be.
    fn make_folders(&mut self, path: &[u8], budget: &mut Budget) -> Result<usize> {
        let mut folder = ROOT;
        for (name, node) in self.walk(path)?.steps {
            let node = match node {
                Some(node) if self.children(node).is_some() => node,
                Some(_) => return Err(invalid(path, "leads through a file")),
                None => {
                    budget.take_folder(&name)?;
                    self.nodes.push(Node::folder(IMPLIED));
                    self.nodes.len() - 1
                }
            };
            self.set(folder, &name, Some(node));
            folder = node;
        }
        Ok(folder)
    }

    /// Follows `path` with all its symlinks, as if the tree's top were the root.
    fn walk(&self, path: &[u8]) -> Result<Walk> {
        let mut pending: Vec<&[u8]> = names(path).rev().collect();
        let (mut walk, mut symlinks, mut steps) = (Walk { steps: Vec::new() }, 0, 0);
        while let Some(name) = pending.pop() {
            let node = walk.end().and_then(|folder| self.child(folder, name));
            match (name, node.map(|node| &self.nodes[node].content)) {
                (b".", _) => {}
                (b"..", _) => _ = walk.steps.pop(),
                (_, Some(Content::Symlink(target))) => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        walk.steps.clear();
                    }
                    pending.extend(names(target).rev());
                }
                _ => walk.steps.push((name.into(), node)),
            }
            steps += 1;
            if symlinks > MAX_SYMLINKS || steps > MAX_STEPS {
                return Err(invalid(path, "leads through too many symlinks"));
            } else if walk.steps.len() > MAX_DEPTH || name.len() > MAX_NAME {
                return Err(invalid(path, "lies too deep, or has too long a name"));
            }
        }
        Ok(walk)
    }

    pub(super) fn children(&self, node: usize) -> Option<&BTreeMap<Box<[u8]>, Link>> {
        let Content::Folder(children) = &self.nodes[node].content else { return None };
        Some(children)
    }

    fn child(&self, folder: usize, name: &[u8]) -> Option<usize> {
        Some(self.children(folder)?.get(name)?.node)
    }

    fn set(&mut self, folder: usize, name: &[u8], node: Option<usize>) {
        let Content::Folder(children) = &mut self.nodes[folder].content else { return };
        match node {
            Some(node) => children.insert(name.into(), Link { node, layer: self.layer }),
            None => children.remove(name),
        };
    }
}

/// The folder and the last name of a path in a tar, where a folder's ends with a slash.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
    vfs::bytes_path::split(&path[..end])
}

pub(super) fn invalid(path: &[u8], problem: &str) -> Error {
    Error::Invalid(format!("in a layer of the image, {} {problem}", String::from_utf8_lossy(path)))
}
