//! Taking persisted files out of the overlay, so that the host's later versions show.

use std::path::Path;

use super::Memory;
use crate::{Overlay, Result, files};
use vfs::bytes_path::{below, join};
use vfs::store::journal;
use vfs::store::record::{Attributes, Identity, Number, Own, ROOT};
use vfs::store::snapshot::{Base, SavedEntry, SavedNode, Snapshot};
use vfs::{Kind, Stat};

/// No sandbox may be using the store.
pub fn release(store: &Path, view: &vfs::View, paths: &[Vec<u8>], memory: &Memory) -> Result<()> {
    let Overlay { mut snapshot, contents, .. } = Overlay::open(store, view)?;
    let mut is_changed = false;
    let mut folders = vec![(ROOT, b"/".to_vec())];
    while let Some((folder, above)) = folders.pop() {
        let Some(node) = snapshot.nodes.get(&folder) else { continue };
        let is_in_place = node.origin.as_deref() == Some(&above);
        for (name, entry) in node.entries.clone() {
            let (Some(number), path) = (entry.node, join(&above, &name)) else { continue };
            let is_persisted = paths.iter().any(|wanted| below(&path, wanted).is_some());
            let is_settled = is_persisted && !memory.unsettled.contains(&*path);
            let node = &snapshot.nodes[&number];
            let replacement = match node.kind() {
                Kind::File if is_settled => {
                    let found = files::stat(&path)?.filter(|_| !is_in_place);
                    release_file(&mut snapshot, number, &path, found)
                }
                Kind::Directory => {
                    let is_copied = node.origin.is_none()
                        && !entry.covers
                        && (is_settled || (is_persisted && memory.folders.contains(&*path)));
                    if is_persisted || paths.iter().any(|wanted| below(wanted, &path).is_some()) {
                        folders.push((number, path.clone()));
                    }
                    if !is_copied {
                        continue;
                    }
                    lay_over_host(&mut snapshot, number, &path)?;
                    Some(number)
                }
                _ => continue,
            };
            is_changed = true;
            snapshot.nodes.entry(folder).and_modify(|folder| match replacement {
                None => _ = folder.entries.remove(&name),
                node => _ = folder.entries.insert(name, SavedEntry { node, covers: true }),
            });
        }
    }
    if is_changed {
        snapshot.drop_unreachable();
        journal::replace(store, &snapshot.to_journal())?;
        snapshot.sweep(&contents);
    }
    Ok(())
}

/// Takes a name from a file. In a folder that the host's does not show through, `found` is the
/// host's file, and a node that follows it is returned to take the name.
fn release_file(
    snapshot: &mut Snapshot,
    number: Number,
    path: &[u8],
    found: Option<Stat>,
) -> Option<Number> {
    snapshot.nodes.entry(number).and_modify(|node| {
        node.attributes.stat.nlink = node.attributes.stat.nlink.saturating_sub(1).max(1);
    });
    snapshot.bases.remove(path);
    let stat = Stat { nlink: 1, ..found.filter(|found| found.kind() == Kind::File)? };
    let attributes = Attributes { stat, ..Attributes::default() };
    snapshot.last_number += 1;
    let node = SavedNode { origin: Some(path.into()), attributes, ..SavedNode::default() };
    snapshot.nodes.insert(snapshot.last_number, node);
    snapshot.bases.insert(path.into(), Base { identity: Identity::of(&stat), saved: None });
    Some(snapshot.last_number)
}

/// Makes a folder of the guest's stand for its copy on the host.
fn lay_over_host(snapshot: &mut Snapshot, number: Number, path: &[u8]) -> Result<()> {
    let Some(node) = snapshot.nodes.get_mut(&number) else { return Ok(()) };
    node.origin = Some(path.into());
    node.attributes.subfolders = 0;
    if files::stat(path)?.is_none_or(|found| found.mode == node.attributes.stat.mode) {
        node.attributes.own.remove(Own::MODE | Own::OWNER);
    }
    let identity = Identity::of(&node.attributes.stat).as_base();
    snapshot.bases.insert(path.into(), Base { identity, saved: None });
    Ok(())
}
