//! The guest's tree exactly as the guest sees it, frozen files included.
//!
//! The rest of review looks at what differs from the host. Git needs a whole repository.

use std::collections::BTreeMap;

use vfs::bytes_path::{join, names, split};
use vfs::store::record::{Number, Own, ROOT};
use vfs::{Kind, Stat};

use crate::Overlay;
use crate::guest_file::Data;

#[derive(Clone, Debug)]
pub enum Item {
    Folder(Folder),
    /// With its permissions.
    File(Data, u32),
    Symlink(Box<[u8]>),
}

#[derive(Clone, Debug)]
pub struct Folder {
    pub node: Option<Number>,
    /// The host folder that shows through it.
    pub origin: Option<Box<[u8]>>,
    /// Whether that is read as it is now, even where it is frozen.
    is_live: bool,
}

impl Folder {
    /// A host folder as the guest found it.
    pub fn lower(path: &[u8]) -> Folder {
        Folder { node: None, origin: Some(path.into()), is_live: false }
    }

    /// A host folder as it is now.
    pub fn host(path: &[u8]) -> Folder {
        Folder { is_live: true, ..Folder::lower(path) }
    }

    /// Whether it is the host's folder at `path`, and not one that the guest made or moved there.
    pub fn is_at(&self, path: &[u8]) -> bool {
        self.origin.as_deref() == Some(path)
    }
}

impl Item {
    pub fn folder(self) -> Option<Folder> {
        if let Item::Folder(folder) = self { Some(folder) } else { None }
    }

    pub fn data(self) -> Option<Data> {
        if let Item::File(data, _) = self { Some(data) } else { None }
    }
}

impl Overlay {
    /// What the guest has at an absolute path, following no symlink.
    pub(crate) fn item_at(&self, path: &[u8]) -> Option<Item> {
        self.item_below(&Folder { node: Some(ROOT), ..Folder::lower(b"/") }, path)
    }

    pub(crate) fn folder_at(&self, path: &[u8]) -> Option<Folder> {
        self.item_at(path)?.folder()
    }

    pub(crate) fn item_below(&self, top: &Folder, path: &[u8]) -> Option<Item> {
        names(path).try_fold(Item::Folder(top.clone()), |at, name| self.child(&at.folder()?, name))
    }

    fn child(&self, folder: &Folder, name: &[u8]) -> Option<Item> {
        let node = folder.node.and_then(|number| self.snapshot.nodes.get(&number));
        match node.and_then(|node| node.entries.get(name)) {
            _ if matches!(name, b"." | b"..") => None,
            Some(entry) => self.own_item(entry.node?),
            None => self.lower_item(folder.origin.as_deref()?, name, folder.is_live),
        }
    }

    pub(crate) fn own_item(&self, number: Number) -> Option<Item> {
        let node = self.snapshot.nodes.get(&number)?;
        let mode = node.attributes.stat.permissions();
        match node.kind() {
            Kind::Directory => {
                let origin = node.origin.clone();
                Some(Item::Folder(Folder { node: Some(number), origin, is_live: false }))
            }
            Kind::File if node.owns(Own::CONTENT) => Some(Item::File(Data::Stored(number), mode)),
            Kind::File => {
                let (folder, name) = split(node.origin.as_deref()?);
                Some(Item::File(self.lower_item(folder, name, false)?.data()?, mode))
            }
            _ => node.target.clone().map(Item::Symlink),
        }
    }

    fn lower_item(&self, folder: &[u8], name: &[u8], is_live: bool) -> Option<Item> {
        let path = join(folder, name);
        let item =
            |stat: Stat, data: Option<Data>, target: &dyn Fn() -> Option<Box<[u8]>>| match stat
                .kind()
            {
                Kind::Directory => Some(Item::Folder(Folder { is_live, ..Folder::lower(&path) })),
                Kind::File => Some(Item::File(data?, stat.permissions())),
                _ => target().map(Item::Symlink),
            };
        if !is_live && self.snapshot.frozen.covers(folder, name) {
            let file = self.snapshot.frozen.get(folder, name)?;
            return item(file.stat, file.content.map(Data::Stored), &|| file.target.clone());
        }
        let folder = self.lower.folder_at(folder);
        let target = || self.lower.read_link(&folder, name).ok().map(Box::from);
        item(self.lower.stat(&folder, name).ok()??, Some(Data::Host((*path).into())), &target)
    }

    /// A folder's items. Where only `own` are wanted, the host's that show through are left out.
    pub(crate) fn children(&self, folder: &Folder, own: bool) -> BTreeMap<Box<[u8]>, Item> {
        let node = folder.node.and_then(|number| self.snapshot.nodes.get(&number));
        let mut all: Vec<Box<[u8]>> =
            node.into_iter().flat_map(|node| node.entries.keys().cloned()).collect();
        if let Some(origin) = folder.origin.as_deref() {
            all.extend(self.snapshot.frozen.list(origin).map(|(name, _)| name.into()));
            if !own {
                let listed = self.lower.list(&self.lower.folder_at(origin)).unwrap_or_default();
                all.extend(listed.into_iter().map(|entry| entry.name));
            }
        }
        all.into_iter()
            .filter_map(|name| Some((name.clone(), self.child(folder, &name)?)))
            .collect()
    }

    /// The items below `top` whose relative paths are `wanted`, as are those of their folders.
    /// What the host has at the same place below `except_at` may be left out.
    pub(crate) fn items_below(
        &self,
        top: &Folder,
        except_at: Option<&[u8]>,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Vec<(Vec<u8>, Item)> {
        let mut found = Vec::new();
        let mut pending = vec![(Vec::new(), top.clone())];
        while let Some((path, folder)) = pending.pop() {
            let place =
                except_at.map(|at| if path.is_empty() { at.to_vec() } else { join(at, &path) });
            let own = place.is_some() && place.as_deref() == folder.origin.as_deref();
            for (name, item) in self.children(&folder, own) {
                let path = if path.is_empty() { name.into() } else { join(&path, &name) };
                if path.len() < vfs::host::PATH_MAX && wanted(&path) {
                    pending.extend(item.clone().folder().map(|folder| (path.clone(), folder)));
                    found.push((path, item));
                }
            }
        }
        found
    }
}
