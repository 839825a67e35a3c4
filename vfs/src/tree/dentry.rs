//! A file together with the name that it was found by, which matters if it has several.

use super::node::Place;
use super::walk::{Last, Link, Walk};
use super::{At, Node, Opened, Vfs};
use crate::{Caller, Kind, NodePath};

/// A node, and perhaps which of its names is meant.
#[derive(Clone)]
pub struct Dentry {
    /// The file.
    pub node: Node,
    place: Option<Place>,
    /// That name was the host's, with no entry of the overlay's.
    is_host_name: bool,
}

impl From<Node> for Dentry {
    fn from(node: Node) -> Dentry {
        Dentry { node, place: None, is_host_name: false }
    }
}

impl Dentry {
    /// Whether it says which name is meant.
    pub fn has_name(&self) -> bool {
        self.place.is_some()
    }
}

/// What the overlay's own entry of that name stands for, if there is one.
#[expect(clippy::option_option, reason = "an entry can stand for nothing")]
fn entry_at(Place { folder, name }: &Place) -> Option<Option<Node>> {
    folder.read().folder().ok()?.entries.get(name).map(|entry| entry.node.clone())
}

impl Vfs {
    /// `node`, which `at` has just led to, with the name at the end of any symlinks.
    pub fn dentry(&self, caller: &Caller, at: &At, node: Node) -> Dentry {
        let place = self.last_place(caller, at, &node);
        let is_host_name = place.as_ref().is_some_and(|place| entry_at(place).is_none());
        Dentry { node, place, is_host_name }
    }

    /// The name by which `at` has just opened an executable file that has several.
    pub fn name_of_program(&self, caller: &Caller, at: &At, opened: &Opened) -> Option<Dentry> {
        let (Opened::File { node, .. } | Opened::Handle(node)) = opened else { return None };
        let is_program = node.kind() == Kind::File && node.read().stat().mode & 0o111 != 0;
        is_program.then(|| self.dentry(caller, at, node.clone())).filter(Dentry::has_name)
    }

    /// `None` also if it has only one name.
    fn last_place(&self, caller: &Caller, at: &At, node: &Node) -> Option<Place> {
        if node.is_folder() || node.read().stat().nlink < 2 {
            return None;
        }
        let mut walk = Walk::new(self, caller, at);
        let (mut start, mut path) = (at.start.clone(), at.path.to_vec());
        loop {
            let parent = walk.parent(&start, &path).ok()?;
            let Last::Name(name) = parent.last else { return None };
            let found = walk.step(&parent.folder, parent.last).ok()?;
            if found.kind() != Kind::Symlink {
                return (found == *node)
                    .then(|| Place { folder: parent.folder, name: name.into() });
            }
            let target = match walk.link(&found).ok()? {
                Link::Path(target) => target,
                // Its text is the name that the descriptor or the program has.
                Link::Magic(_) => self.read_link(caller, &found).ok()?,
            };
            (start, path) = (parent.folder, target);
        }
    }

    /// Has [`Self::path_of`] and watchers name a file as it was last opened.
    pub(super) fn prefer_name(&self, caller: &Caller, at: &At, node: &Node) {
        // A clean node already has the name that it was last found by.
        if !node.read().recorded {
            return;
        }
        let Some(place) = self.last_place(caller, at, node) else { return };
        let _no_renames = self.edits.lock();
        if entry_at(&place).is_none_or(|entry| entry.as_ref() == Some(node)) {
            let mut state = node.write();
            state.remove_place(&place.folder, &place.name);
            state.add_place(place);
        }
    }

    /// Its path by that name, unless the guest has since given the name to another file or none.
    pub fn path_of_dentry(&self, dentry: &Dentry) -> NodePath {
        let still_names_it = |place: &&Place| {
            entry_at(place)
                .map_or(dentry.is_host_name, |entry| entry.as_ref() == Some(&dentry.node))
        };
        let Some(place) = dentry.place.as_ref().filter(still_names_it) else {
            return self.path_of(&dentry.node);
        };
        let bytes = crate::bytes_path::join(&self.path_of(&place.folder).bytes, &place.name);
        NodePath { bytes, deleted: false }
    }
}
