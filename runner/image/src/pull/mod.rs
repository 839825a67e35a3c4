//! Brings an image into the store.
//!
//! Each layer is unpacked by itself into numbered files and an index, so no path of a layer is
//! given to the kernel. The indexes are then applied to a tree in memory, which is written out.

mod compression;
mod layer;
mod local;
mod login;
mod manifest;
mod registry;
mod rootfs;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::{self, File};
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use oci_spec::image::{Config, ImageConfiguration};
use serde::Serialize;

use self::layer::{Budget, Index};
use self::local::Local;
use self::manifest::{Blob, Manifest, digits};
use self::registry::Registry;
use self::tree::Tree;
use crate::error::{Context, Error, Result};
use crate::store::{self, Name, RECORD, ROOTFS, VERSION, Versioned};
use crate::{Image, Progress, PullOptions, Source, Store, User, digest};

/// The most bytes of an image's `/etc/passwd` or `/etc/group` that are read.
const MAX_ACCOUNT_FILE: u64 = 4 << 20;

/// Is told how many bytes are done, and fails if the pull is to end.
type Report<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

enum Origin {
    Registry(Box<Registry>),
    Local(Local),
}

struct Pull<'a> {
    store: &'a Store,
    origin: Origin,
    budget: Budget,
    progress: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
    /// Whether it has added a layer to the store.
    has_added: bool,
}

impl Store {
    /// Asks `source` which image it has now, and fetches what the store lacks of it. It blocks, and
    /// must not run on an async runtime's thread. `progress` can cancel it.
    pub fn pull(
        &self,
        source: &Source,
        options: &PullOptions,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Image> {
        options.check(source)?;
        let mut origin = match source {
            Source::Id(_) => return self.require(source),
            Source::Registry(name) => Origin::Registry(Registry::new(name, &options.login)?.into()),
            Source::Local { format, path, tag } => {
                Origin::Local(Local::open(*format, path, tag.as_deref())?)
            }
        };
        let manifest = match &mut origin {
            Origin::Registry(registry) => registry.manifest()?,
            Origin::Local(local) => local.manifest()?,
        };
        let lock = self.open()?;
        lock.lock_shared().at("lock", self.path("", "lock"))?;
        let budget = Budget::new(options.max_size);
        let mut pull = Pull { store: self, origin, budget, progress, has_added: false };
        let pulled = pull.image(&manifest).and_then(|image| self.name(source, image));
        drop(lock);
        // What a refused image has brought is of no use, but a cut pull goes on from its layers.
        if matches!(pulled, Err(Error::Invalid(_) | Error::TooLarge(_))) && pull.has_added {
            _ = self.lock_alone().and_then(|_lock| self.remove_unused_layers());
        }
        pulled
    }

    fn name(&self, source: &Source, image: Image) -> Result<Image> {
        if self.find(source)?.is_none_or(|named| named.id != image.id) {
            let (_lock, draft) = self.claim("name")?;
            write_record(&draft, &Name { name: source.to_string(), id: image.id.clone() })?;
            publish(&draft, &self.name_path(source))?;
        }
        Ok(image)
    }

    /// Waits until no other pull makes `name`, and returns the lock and a free path for the draft.
    fn claim(&self, name: &str) -> Result<(File, PathBuf)> {
        let path = self.path("partial", &format!("{name}.lock"));
        let lock = File::create(&path).at("create", &path)?;
        lock.lock().at("lock", &path)?;
        let draft = path.with_extension("draft");
        store::remove(&draft).map(|()| (lock, draft))
    }
}

impl Pull<'_> {
    fn image(&mut self, manifest: &Manifest) -> Result<Image> {
        let id = digest::of(&manifest.config);
        let (_lock, draft) = self.store.claim(&format!("tree-{}", digits(&id)?))?;
        if let Some(image) = self.store.image(digits(&id)?)? {
            return Ok(image);
        }
        let configuration = manifest.configuration()?;
        let (mut tree, mut layers) = (Tree::new(), Vec::new());
        let count = manifest.layers.len();
        for (number, (blob, digest)) in
            (1..).zip(manifest.layers.iter().zip(configuration.rootfs().diff_ids()))
        {
            let total = blob.size;
            let at = Progress { layer: number, layers: count, is_unpacking: false, done: 0, total };
            let folder = self.store.path("layers", digits(digest)?);
            let index = self.layer(blob, digest, &folder, at)?;
            layers.push((digest.clone(), index.size()));
            tree.apply(index.entries, &folder, &mut self.budget)?;
        }
        let mut image = describe(id, &configuration, &tree, layers)?;
        image.tree_size += manifest.config.len() as u64;
        let folder = self.store.path("trees", digits(&image.id)?);
        fs::create_dir(&draft)
            .at("create", &draft)
            .and_then(|()| rootfs::write(&tree, &draft.join(ROOTFS), &image.user))
            .and_then(|()| write_record(&draft.join(RECORD), &image))
            .and_then(|()| publish(&draft, &folder))
            .inspect_err(|_| _ = store::remove(&draft))?;
        image.rootfs = folder.join(ROOTFS);
        Ok(image)
    }

    /// The index of the layer whose tar has `digest`, which is unpacked to `folder` if need be.
    fn layer(&mut self, blob: &Blob, digest: &str, folder: &Path, at: Progress) -> Result<Index> {
        let (_lock, draft) = self.store.claim(&format!("layer-{}", digits(digest)?))?;
        if folder.exists() {
            let index = Index::read(folder)?;
            index.entries.iter().try_for_each(|entry| self.budget.take_entry(entry))?;
            return Ok(index);
        }
        self.budget.check_download(blob.size)?;
        let mut report = |is_unpacking, done| {
            let flow = (self.progress)(Progress { is_unpacking, done, ..at });
            flow.continue_value().ok_or(Error::Cancelled)
        };
        let download = draft.with_extension(digits(blob.digest.as_deref().unwrap_or(digest))?);
        let bytes: Box<dyn Read> = match &self.origin {
            Origin::Local(local) => local.read(&blob.name)?,
            Origin::Registry(registry) => {
                registry.download(blob, &download, &mut |done| report(false, done))?;
                Box::new(File::open(&download).at("read", &download)?)
            }
        };
        let digests = (blob.digest.as_deref(), digest);
        let unpacked =
            layer::unpack(bytes, digests, &draft, &mut self.budget, &mut |done| report(true, done));
        let index = unpacked.and_then(|index| publish(&draft, folder).map(|()| index));
        if !matches!(index, Err(Error::Cancelled)) {
            store::remove(&download)?;
        }
        store::remove(&draft)?;
        index.inspect(|_| self.has_added = true)
    }
}

fn describe(
    id: String,
    configuration: &ImageConfiguration,
    tree: &Tree,
    layers: Vec<(String, u64)>,
) -> Result<Image> {
    let config: Config = configuration.config().clone().unwrap_or_default();
    let assignments = config.env().iter().flatten().filter(|text| !text.contains('\0'));
    let variables =
        assignments.filter_map(|text| text.split_once('=')).filter(|it| !it.0.is_empty());
    Ok(Image {
        id,
        variables: variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
        working_folder: config.working_dir().as_deref().and_then(folder_below_root),
        user: find_user(config.user().as_deref().unwrap_or_default(), tree)?,
        size: layers.iter().map(|(_, size)| size).sum(),
        pulled: SystemTime::now(),
        layers,
        tree_size: tree.size(),
        rootfs: PathBuf::new(),
    })
}

/// The user that an image's `USER` names. Without one that is root.
fn find_user(named: &str, tree: &Tree) -> Result<User> {
    let read = |path: &str| {
        let mut bytes = Vec::new();
        if let Some(file) = tree.file_at(path.as_bytes()) {
            let opened = File::open(&file).map(|it| it.take(MAX_ACCOUNT_FILE));
            opened.and_then(|mut it| it.read_to_end(&mut bytes)).at("read", &file)?;
        }
        Ok::<_, Error>(String::from_utf8_lossy(&bytes).into_owned())
    };
    let wanted =
        if named.is_empty() || named.starts_with(':') { &format!("0{named}") } else { named };
    // Root needs no account.
    let root = "\nroot:x:0:0";
    let user = User::find(wanted, &(read("/etc/passwd")? + root), &(read("/etc/group")? + root))
        .map_err(|problem| {
            Error::Invalid(format!("the image's USER is {named}, and its {problem}"))
        })?;
    Ok(User { home: user.home.as_deref().and_then(folder_below_root), ..user })
}

/// An image's folder as an absolute path, unless it is the root or no path at all.
fn folder_below_root(text: &str) -> Option<String> {
    let path = Path::new("/").join(text);
    let has_name = path.components().any(|part| matches!(part, Component::Normal(_)));
    let is_path = text.len() < layer::MAX_PATH && !text.contains('\0');
    path.to_str().filter(|_| has_name && is_path).map(str::to_owned)
}

fn write_record(path: &Path, record: &impl Serialize) -> Result<()> {
    let text = serde_json::to_vec(&Versioned { version: VERSION, record });
    text.map_err(Into::into).and_then(|text| fs::write(path, text)).at("write", path)
}

/// Gives a draft its name once it is on disk, so that a power cut leaves no hollow files there.
fn publish(draft: &Path, path: &Path) -> Result<()> {
    let sync = |file: File| match draft.is_dir() {
        true => Ok(nix::unistd::syncfs(file)?),
        false => file.sync_all(),
    };
    File::open(draft).and_then(sync).and_then(|()| fs::rename(draft, path)).at("write", path)
}
