//! What is to change in one git folder, and in which order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, names, tree_order};

use super::log::Rank;
use crate::files;
use crate::git::layout::{in_worktree, is_state};
use crate::git::writer::Versions;

pub enum Content {
    /// A file to copy, and the permissions to give it.
    File(PathBuf, u32),
    Text(Vec<u8>),
    Symlink(Vec<u8>),
    Folder,
}

pub struct Edit {
    pub path: Vec<u8>,
    /// Missing for a removal.
    pub content: Option<Content>,
}

/// The edits of one repository.
pub struct Installation {
    pub(super) git_dir: Vec<u8>,
    /// In tree order.
    pub(super) edits: Vec<(Vec<u8>, Option<Content>)>,
    /// Folders that come or go whole, each with the existing folder that it is built in.
    pub(super) trees: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(super) watched: BTreeSet<Vec<u8>>,
    pub(super) versions: Versions,
}

/// The nearest folder above `path` that exists.
pub(super) fn home_of(path: &[u8]) -> Vec<u8> {
    let is_folder =
        |at: &&[u8]| matches!(files::stat(at), Ok(Some(it)) if it.kind() == Kind::Directory);
    let above = as_path(path).ancestors().skip(1).map(as_bytes);
    above.into_iter().find(is_folder).unwrap_or(b"/").to_vec()
}

impl Installation {
    /// Of two edits of one path the later counts.
    pub fn new(
        git_dir: &[u8],
        edits: Vec<Edit>,
        trees: Vec<Vec<u8>>,
        watched: BTreeSet<Vec<u8>>,
        versions: Versions,
    ) -> Installation {
        let edits: BTreeMap<_, _> =
            edits.into_iter().map(|edit| (edit.path, edit.content)).collect();
        let mut edits: Vec<_> = edits.into_iter().collect();
        edits.sort_by(|one, other| tree_order(&one.0, &other.0));
        let trees = trees.into_iter().map(|tree| (tree.clone(), home_of(&tree))).collect();
        Installation { git_dir: git_dir.to_vec(), edits, trees, watched, versions }
    }

    /// Also removes the folder `tree`, by way of `home`.
    pub fn remove_tree(&mut self, tree: &[u8], home: &[u8]) {
        let home = if as_path(home).is_dir() { home.to_vec() } else { home_of(tree) };
        self.trees.insert(tree.to_vec(), home);
        self.edits.push((tree.to_vec(), None));
    }

    pub fn homes(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        self.trees.clone()
    }

    pub fn is_empty(&self) -> bool {
        !self.edits.iter().any(|(_, content)| !matches!(content, Some(Content::Folder)))
    }

    /// Whether git takes a lock to write the file. The others go by a lock of these, or never change.
    pub(super) fn has_lock(&self, path: &[u8]) -> bool {
        let relative = in_worktree(below(path, &self.git_dir).unwrap_or_default()).1;
        match names(relative).next().unwrap_or_default() {
            b"reftable" => relative == b"reftable/tables.list",
            first => first != b"logs" && !first.starts_with(b"sharedindex.") && is_state(relative),
        }
    }

    /// The order in which readers never miss anything: what is named comes before what names it.
    pub(super) fn rank(&self, path: &[u8], is_removal: bool) -> Rank {
        let relative = in_worktree(below(path, &self.git_dir).unwrap_or_default()).1;
        match relative {
            _ if self.trees.contains_key(path) => Rank::Tree,
            _ if is_removal => Rank::Removal,
            b"packed-refs" | b"reftable/tables.list" => Rank::List,
            _ if relative != b"shallow"
                && (self.has_lock(path) || relative.starts_with(b"logs/")) =>
            {
                Rank::State
            }
            _ => Rank::Store,
        }
    }
}
