//! Looking after stores: forking, compacting, measuring and removing them.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::OFlag;

use super::{Launcher, Overlay, Result, files};
use vfs::bytes_path::as_bytes;
use vfs::store::contents::{self, Contents};
use vfs::store::record::{Number, Own, ROOT};
use vfs::store::snapshot::Snapshot;
use vfs::store::{Context, journal};
use vfs::{Kind, host};

/// A journal is rewritten only if that saves this many bytes, and half of its length.
const WORTH_COMPACTING: u64 = 64 * 1024;

/// Copies an overlay to `new_store`, which must not exist. Content is shared by reflink where
/// the filesystem has them.
pub fn fork(store: &Path, view: &vfs::View, new_store: &Path) -> Result<()> {
    let overlay = Overlay::open(store, view)?;
    copy_store(&overlay.snapshot, &overlay.contents, new_store)
}

/// Like [`fork`], but passes over damage in the journal. Returns the content files that were not
/// copied, because no record that can be read names them.
pub fn salvage(store: &Path, view: &vfs::View, new_store: &Path) -> Result<Vec<PathBuf>> {
    let (contents, mut snapshot) = (Contents::open(store)?, Snapshot::salvage(store)?);
    snapshot.tidy(&contents)?;
    snapshot.view = Some(view.clone());
    copy_store(&snapshot, &contents, new_store)?;
    let mut unnamed: Vec<Number> = snapshot.unnamed_content().collect();
    unnamed.retain(|&number| contents.stat(number).is_ok_and(|found| found.size > 0));
    unnamed.sort_unstable();
    Ok(unnamed.iter().map(|number| contents.path.join(number.to_string())).collect())
}

fn copy_store(snapshot: &Snapshot, contents: &Contents, new_store: &Path) -> Result<()> {
    let copy = create_store(new_store)?;
    let filled = (snapshot.content_in_use())
        .try_for_each(|number| copy_content(contents, &copy, number))
        .and_then(|()| Ok(journal::replace(new_store, &snapshot.to_journal())?));
    filled.inspect_err(|_| drop(remove(new_store)))
}

/// Drops what no longer counts: superseded records, unused content files, and the overlay's
/// hold on host files and folders that the guest left as they were, so that the host's later
/// edits to those show when the overlay is resumed.
pub fn compact(store: &Path, view: &vfs::View, launcher: Option<Arc<dyn Launcher>>) -> Result<()> {
    let mut overlay = Overlay::open(store, view)?.with_launcher(launcher);
    let released = overlay.thaw_repositories(store)?
        | overlay.freeze_packed_refs()?
        | release_unchanged(&mut overlay)?;
    let (shorter, length) = (overlay.snapshot.to_journal(), overlay.snapshot.length);
    if released || length.saturating_sub(shorter.len() as u64) >= WORTH_COMPACTING.max(length / 2) {
        journal::replace(store, &shorter)?;
    }
    overlay.snapshot.sweep(&overlay.contents);
    Ok(())
}

/// Returns whether a content file was released.
fn release_unchanged(overlay: &mut Overlay) -> Result<bool> {
    let mut order = Vec::new();
    let mut folders = vec![(ROOT, b"/".to_vec())];
    while let Some((folder, path)) = folders.pop() {
        let Some(node) = overlay.snapshot.nodes.get(&folder) else { continue };
        for (name, child) in node.entries.iter().filter_map(|(name, e)| Some((name, e.node?))) {
            let path = vfs::bytes_path::join(&path, name);
            if overlay.snapshot.nodes[&child].origin.as_deref() == Some(&path) {
                order.push((folder, name.clone(), child));
                folders.push((child, path));
            }
        }
    }
    let mut released = false;
    for (folder, name, number) in order.into_iter().rev() {
        let node = &overlay.snapshot.nodes[&number];
        let Some(origin) = node.origin.clone() else { continue };
        let is_plain = node.entries.is_empty()
            && node.xattrs.is_empty()
            && !node.owns(Own::MODE | Own::OWNER | Own::LINKS)
            && (node.kind() == Kind::Directory || node.attributes.stat.nlink == 1);
        let is_unchanged = is_plain
            && match node.kind() {
                Kind::Directory => true,
                _ if !node.owns(Own::CONTENT) => false,
                _ => overlay.is_as_copied(number, &origin)?,
            };
        if is_unchanged {
            released = true;
            let snapshot = &mut overlay.snapshot;
            snapshot.nodes.remove(&number);
            snapshot.bases.remove(&origin);
            snapshot.nodes.entry(folder).and_modify(|folder| _ = folder.entries.remove(&name));
        }
    }
    Ok(released)
}

impl Overlay {
    /// Whether a stored file has the data and the mtime that it was copied up with.
    fn is_as_copied(&self, number: Number, origin: &[u8]) -> Result<bool> {
        let content = self.contents.stat(number).context("inspect", &self.contents.path)?;
        let base = self.snapshot.bases.get(origin);
        Ok(base.is_some_and(|base| base.identity.mtime == content.mtime)
            && self.recorded_file(number)?.is_some_and(|file| file.pristine))
    }
}

/// The bytes on disk that a store or an undo folder takes.
pub fn size(store: &Path) -> Result<u64> {
    let mut bytes = 0;
    files::walk(as_bytes(&real_path(store)?), |_, found| {
        bytes += found.blocks * 512;
        Ok(())
    })?;
    Ok(bytes)
}

/// Removes a store or an undo folder, if it exists.
pub fn remove(folder: &Path) -> Result<()> {
    if folder.symlink_metadata().is_err() {
        return Ok(());
    }
    files::remove_tree(as_bytes(&real_path(folder)?))
}

/// `path`, which need not exist, with the symlinks above it resolved.
pub(super) fn real_path(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).context("find", path)?;
    match path.parent().zip(path.file_name()) {
        Some((parent, name)) => Ok(parent.canonicalize().context("find", parent)?.join(name)),
        None => Ok(path.canonicalize().context("find", &path)?),
    }
}

pub(super) fn create_store(store: &Path) -> Result<Contents> {
    for folder in [store, &store.join(contents::FOLDER_NAME)] {
        DirBuilder::new().mode(0o700).create(folder).context("create", folder)?;
    }
    Ok(Contents::open(store)?)
}

pub(super) fn copy_content(from: &Contents, to: &Contents, number: Number) -> Result<()> {
    let source = from.open_file(number, OFlag::O_NONBLOCK).context("read from", &from.path)?;
    fill_content(&source, to, number)
}

/// Makes a content file with the data and times of `source`.
pub(super) fn fill_content(source: &File, to: &Contents, number: Number) -> Result<()> {
    let copied = host::stat(source).and_then(|found| {
        let copy = to.create(number, OFlag::O_WRONLY)?;
        host::copy_content(source, &found, &copy, found.size)?;
        host::copy_times(&copy, &found)
    });
    Ok(copied.context("copy into", &to.path)?)
}

/// Gives a store its own copy of each content file that it shares with another by a hard link.
pub(super) fn unshare(store: &Path) -> Result<()> {
    let contents = Contents::open(store)?;
    let snapshot = Snapshot::read(store, &contents)?;
    let spare = snapshot.last_number + 1;
    for number in snapshot.content_in_use() {
        let shared = contents.open_file(number, OFlag::O_NONBLOCK).context("read from", store)?;
        if host::stat(&shared).context("inspect", store)?.nlink > 1 {
            fill_content(&shared, &contents, spare)?;
            let (from, to) = (Contents::name(spare), Contents::name(number));
            nix::fcntl::renameat(contents.folder(), &*from, contents.folder(), &*to)
                .context("write to", store)?;
        }
    }
    Ok(())
}
