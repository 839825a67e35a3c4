//! The folder that holds one user's images.
//!
//! ```text
//! lock                        shared by pulls, and exclusive for a removal
//! names/HASH                  a name, and the id that it stands for
//! trees/ID/image.json         an image's settings and layers
//! trees/ID/rootfs/            its files, as hard links into its layers
//! trees/ID/rootfs.usrun-overrides     their owners and modes, in vfs's format
//! layers/DIGEST/index         a layer's entries
//! layers/DIGEST/NUMBER        the content of each of its regular files
//! partial/                    downloads, locks, and what is being unpacked or removed
//! ```
//!
//! A layer or tree gets its name once it is whole and on disk, and never changes.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest;
use crate::error::{Context, Error, Result};
use crate::source::Source;
use crate::user::User;

pub(crate) const VERSION: u32 = 1;
pub(crate) const RECORD: &str = "image.json";
pub(crate) const ROOTFS: &str = "rootfs";

/// An image that is ready to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// The digest of its configuration, which Docker calls its id too.
    pub id: String,
    /// Its `ENV`.
    pub variables: Vec<(String, String)>,
    /// Its `WORKDIR`, unless that is `/`.
    pub working_folder: Option<String>,
    /// Its `USER`, or else root.
    pub user: User,
    /// The bytes of its layers, some of which other images may share.
    pub size: u64,
    /// When it was unpacked.
    pub pulled: SystemTime,
    /// The digest and size of each layer, from the lowest.
    pub(crate) layers: Vec<(String, u64)>,
    /// About the bytes that it takes beside its layers.
    #[serde(default)]
    pub(crate) tree_size: u64,
    /// The folder with its files.
    #[serde(skip)]
    pub rootfs: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Name {
    pub(crate) name: String,
    pub(crate) id: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Versioned<T> {
    pub(crate) version: u32,
    #[serde(flatten)]
    pub(crate) record: T,
}

/// One user's images. Two stores share nothing.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// The store in `folder`, which the first pull makes.
    pub fn new(folder: impl Into<PathBuf>) -> Store {
        Store { root: folder.into() }
    }

    /// The image that `source` was last pulled as, or that has this id.
    pub fn find(&self, source: &Source) -> Result<Option<Image>> {
        let Source::Id(start) = source else {
            let name: Option<Name> = read_record(&self.name_path(source))?;
            let id = name.as_ref().and_then(|name| digest::digits(&name.id));
            return id.map_or(Ok(None), |id| self.image(id));
        };
        let mut ids = self.names_in("trees")?;
        ids.retain(|id| id.starts_with(start));
        match &ids[..] {
            [] => Ok(None),
            [id] => self.image(id),
            _ => Err(Error::BadReference(format!(
                "several ids start with {start}; give more digits"
            ))),
        }
    }

    /// Like [`Self::find`], but an image that is not stored is an error.
    pub fn require(&self, source: &Source) -> Result<Image> {
        let problem = || format!("no image {source} is stored; pull it first");
        self.find(source)?.ok_or_else(|| Error::NotFound(problem()))
    }

    /// The image whose files are in `rootfs`, if that is a folder of this store.
    pub fn image_in(&self, rootfs: &Path) -> Result<Option<Image>> {
        let id = rootfs.parent().and_then(|tree| tree.file_name()?.to_str());
        let id = id.filter(|id| self.path("trees", id).join(ROOTFS) == rootfs);
        id.map_or(Ok(None), |id| self.image(id))
    }

    /// Every image with its names, the newest first.
    pub fn list(&self) -> Result<Vec<(Image, Vec<String>)>> {
        let names = self.names()?;
        let mut images = Vec::new();
        for id in self.names_in("trees")? {
            let Some(image) = self.image(&id)? else { continue };
            let own = names.iter().filter(|it| it.1.id == image.id).map(|it| it.1.name.clone());
            let own: BTreeSet<String> = own.collect();
            images.push((image, Vec::from_iter(own)));
        }
        images.sort_by_key(|(image, _)| std::cmp::Reverse(image.pulled));
        Ok(images)
    }

    /// The bytes that it takes on disk. What cannot be read counts as nothing.
    pub fn size(&self) -> u64 {
        let images = self.list().unwrap_or_default();
        let layers: BTreeSet<_> = images.iter().flat_map(|(image, _)| &image.layers).collect();
        let mut size = images.iter().map(|(image, _)| image.tree_size).sum::<u64>()
            + layers.iter().map(|(_, size)| size).sum::<u64>();
        // What cut pulls have left has no record, and is measured.
        let mut pending = self.unused_layers(&images).unwrap_or_default();
        pending.push(self.root.join("partial"));
        while let Some(folder) = pending.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let Ok(found) = entry.metadata() else { continue };
                size += found.blocks() * 512;
                pending.extend(found.is_dir().then(|| entry.path()));
            }
        }
        size
    }

    /// Takes the name `source` away, or with an id all its names. An image that is left without one
    /// is removed, unless `check` refuses.
    pub fn remove(&self, source: &Source, check: impl Fn(&Image) -> Result<()>) -> Result<()> {
        let _lock = self.lock_alone()?;
        let image = self.require(source)?;
        let mut names = self.names()?;
        names.retain(|(_, name)| name.id == image.id);
        if names.len() > 1 && !matches!(source, Source::Id(_)) {
            return remove(&self.name_path(source));
        }
        check(&image)?;
        names.iter().try_for_each(|(path, _)| remove(path))?;
        self.discard(image.rootfs.parent().unwrap_or(&image.rootfs))?;
        self.remove_unused_layers()
    }

    /// Removes cut downloads, and the images without a name that `may_go`. Returns how many images
    /// those were.
    pub fn prune(&self, may_go: impl Fn(&Image) -> bool) -> Result<usize> {
        if !self.root.exists() {
            return Ok(0);
        }
        let _lock = self.lock_alone()?;
        let mut images = self.list()?;
        images.retain(|(image, names)| names.is_empty() && may_go(image));
        for tree in images.iter().filter_map(|(image, _)| image.rootfs.parent()) {
            self.discard(tree)?;
        }
        self.remove_unused_layers()?;
        for name in self.names_in("partial")? {
            remove(&self.path("partial", &name))?;
        }
        Ok(images.len())
    }

    fn unused_layers(&self, images: &[(Image, Vec<String>)]) -> Result<Vec<PathBuf>> {
        let layers = images.iter().flat_map(|(image, _)| &image.layers);
        let used: BTreeSet<&str> = layers.filter_map(|layer| digest::digits(&layer.0)).collect();
        let unused = self.names_in("layers")?.into_iter().filter(|it| !used.contains(it.as_str()));
        Ok(unused.map(|name| self.path("layers", &name)).collect())
    }

    pub(crate) fn remove_unused_layers(&self) -> Result<()> {
        self.unused_layers(&self.list()?)?.iter().try_for_each(|layer| self.discard(layer))
    }

    /// Moves a folder away first, so that no half of it is ever found.
    fn discard(&self, folder: &Path) -> Result<()> {
        let name = folder.file_name().unwrap_or_default();
        let aside = self.root.join("partial").join(name).with_extension("removed");
        remove(&aside)?;
        fs::rename(folder, &aside).at("remove", folder)?;
        remove(&aside)
    }

    pub(crate) fn image(&self, digits: &str) -> Result<Option<Image>> {
        let tree = self.path("trees", digits);
        let image: Option<Image> = read_record(&tree.join(RECORD))?;
        Ok(image.map(|image| Image { rootfs: tree.join(ROOTFS), ..image }))
    }

    fn names(&self) -> Result<Vec<(PathBuf, Name)>> {
        let mut names = Vec::new();
        for path in self.names_in("names")?.iter().map(|file| self.path("names", file)) {
            names.extend(read_record(&path)?.map(|name| (path, name)));
        }
        Ok(names)
    }

    pub(crate) fn name_path(&self, source: &Source) -> PathBuf {
        let digest = digest::of(source.to_string().as_bytes());
        self.path("names", digest::digits(&digest).unwrap_or_default())
    }

    pub(crate) fn path(&self, folder: &str, name: &str) -> PathBuf {
        self.root.join(folder).join(name)
    }

    fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        let folder = self.root.join(folder);
        match folder.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => {
                let entries = entries.at("list", &folder)?.flatten();
                Ok(entries.flat_map(|entry| entry.file_name().into_string()).collect())
            }
        }
    }

    /// Makes the store's folders, and opens its lock.
    pub(crate) fn open(&self) -> Result<File> {
        for folder in ["layers", "names", "partial", "trees"].map(|name| self.root.join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).at("create", &folder)?;
        }
        let path = self.root.join("lock");
        File::create(&path).at("create", path)
    }

    pub(crate) fn lock_alone(&self) -> Result<File> {
        let lock = self.open()?;
        match lock.try_lock() {
            Ok(()) => Ok(lock),
            Err(TryLockError::Error(error)) => Err(error).at("lock", &self.root),
            Err(TryLockError::WouldBlock) => {
                Err(Error::InUse("an image is being pulled; try again when it is done".to_owned()))
            }
        }
    }
}

/// Removes a file or a tree, which need not exist.
pub(crate) fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.at("remove", path),
    }
}

fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Any {}

    let text = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.at("read", path)?,
    };
    match serde_json::from_slice::<Versioned<Any>>(&text) {
        Ok(Versioned { version, .. }) if version > VERSION => {
            Err(Error::NewerFormat { path: path.into(), version })
        }
        _ => serde_json::from_slice(&text).map(Some).map_err(|_| damaged(path)),
    }
}

pub(crate) fn damaged(path: &Path) -> Error {
    let source =
        std::io::Error::other("it is damaged; remove the store, and pull the images again");
    Error::File { action: "read", path: path.into(), source }
}
