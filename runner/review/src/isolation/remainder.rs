//! What a commit leaves of an isolated tree: all of it, so that the guest sees no change.
//!
//! Only the start moves. At each path that was committed it becomes the guest's version, against
//! which both sides' later changes are judged.

use rustc_hash::FxHashSet;
use vfs::Kind;
use vfs::bytes_path::{below, join, split};
use vfs::store::frozen::FrozenFile;
use vfs::store::record::{Attributes, Number, Own};
use vfs::store::snapshot::{SavedEntry, SavedNode, Snapshot};

use crate::guest_file::{Data, GuestFile, changed_xattrs};
use crate::{Overlay, Result};

/// What the caller must add to finish the overlay that remains.
#[derive(Default)]
pub struct Remainder<'a> {
    /// The node that each isolated tree's path stands for.
    pub tops: Vec<(&'a [u8], Option<Number>)>,
    /// Content files to fill. Any other is the old store's of the same number.
    pub to_copy: Vec<(Number, Data)>,
}

struct Builder<'a> {
    overlay: &'a Overlay,
    rest: &'a mut Snapshot,
    to_copy: Vec<(Number, Data)>,
}

impl Overlay {
    /// Adds the isolated trees to `rest`, which has their frozen files and whose numbers continue this overlay's. The changes at
    /// the `committed` paths no longer count as changes there.
    pub(crate) fn keep_isolated<'p>(
        &self,
        rest: &mut Snapshot,
        committed: impl Iterator<Item = &'p [u8]>,
    ) -> Result<Remainder<'_>> {
        if !self.snapshot.frozen.has_trees() {
            return Ok(Remainder::default());
        }
        rest.committed.clone_from(&self.snapshot.committed);
        let mut builder = Builder { overlay: self, rest, to_copy: Vec::new() };
        committed.filter(|path| self.isolates(path)).try_for_each(|path| builder.commit(path))?;
        let mut tops = Vec::new();
        for top in self.snapshot.frozen.trees() {
            if self.guest_file_at(split(top).0)?.is_some_and(|it| it.kind() == Kind::Directory) {
                tops.push((top, builder.keep(top)?));
            }
        }
        Ok(Remainder { tops, to_copy: builder.to_copy })
    }
}

impl Builder<'_> {
    /// Makes the guest's version the start at `path`.
    fn commit(&mut self, path: &[u8]) -> Result<()> {
        let file = self.overlay.guest_file_at(path)?.filter(|file| file.kind() != Kind::Socket);
        let is_folder = |kind| kind == Some(Kind::Directory);
        if is_folder(self.overlay.start_at(path).map(|start| start.stat.kind()))
            && !is_folder(file.as_ref().map(GuestFile::kind))
        {
            self.empty(path);
        }
        let start = file.map(|file| self.freeze(&file));
        self.rest.committed.insert(path.into(), start);
        Ok(())
    }

    /// Takes all below `top` out of the start, also what the host had removed by itself.
    fn empty(&mut self, top: &[u8]) {
        let mut folders = vec![top.to_vec()];
        while let Some(folder) = folders.pop() {
            let frozen = self.overlay.snapshot.frozen.list(&folder).map(|(name, _)| name);
            let committed = self.overlay.committed_names.get(&*folder).into_iter().flatten();
            for path in frozen.chain(committed.map(|name| &**name)).map(|name| join(&folder, name))
            {
                if !matches!(self.rest.committed.insert(path.clone().into(), None), Some(None)) {
                    folders.push(path);
                }
            }
        }
    }

    fn freeze(&mut self, file: &GuestFile) -> FrozenFile {
        let origin = file.origin_path().and_then(|origin| self.overlay.frozen_at(origin));
        let mut xattrs = origin.map(|origin| origin.xattrs.clone()).unwrap_or_default();
        for (name, value) in self.overlay.node(file).into_iter().flat_map(changed_xattrs) {
            match value {
                Some(value) => xattrs.insert(name.into(), value.into()),
                None => xattrs.remove(name),
            };
        }
        let content = file.data.as_ref().map(|data| match origin.and_then(|it| it.content) {
            Some(frozen) if *data == Data::Stored(frozen) => frozen,
            // The guest may write its own file again.
            _ => {
                let number = self.new_number();
                self.to_copy.push((number, data.clone()));
                number
            }
        });
        FrozenFile { stat: file.stat, target: file.target.clone(), content, xattrs }
    }

    fn new_number(&mut self) -> Number {
        self.rest.last_number += 1;
        self.rest.last_number
    }

    /// Carries over the guest's tree at `top`, and returns its node if it has one.
    fn keep(&mut self, top: &[u8]) -> Result<Option<Number>> {
        let overlay = self.overlay;
        let Some(file) = overlay.guest_file_at(top)? else { return Ok(None) };
        let first = self.number_of(&file);
        let mut pending = vec![(first, file)];
        // A changed file with several names need not have an entry under any.
        for &number in overlay.linked.values() {
            let is_inside = |file: &GuestFile| below(file.origin_path()?, top).map(drop);
            let file = overlay.recorded_file(number)?.filter(|file| is_inside(file).is_some());
            pending.extend(file.map(|file| (number, file)));
        }
        let mut seen = FxHashSet::default();
        while let Some((number, file)) = pending.pop() {
            if seen.insert(number) {
                let node = self.node(number, &file, &mut pending)?;
                self.rest.nodes.insert(number, node);
            }
        }
        Ok(Some(first))
    }

    fn number_of(&mut self, file: &GuestFile) -> Number {
        file.number.unwrap_or_else(|| self.new_number())
    }

    fn node(
        &mut self,
        number: Number,
        file: &GuestFile,
        pending: &mut Vec<(Number, GuestFile)>,
    ) -> Result<SavedNode> {
        let overlay = self.overlay;
        let mut node = overlay.node(file).cloned().unwrap_or_else(|| SavedNode {
            origin: file.origin_path().map(Box::from),
            target: file.target.clone(),
            attributes: Attributes { stat: file.stat, ..Attributes::default() },
            ..SavedNode::default()
        });
        for child in node.entries.values().filter_map(|entry| entry.node) {
            pending.extend(overlay.recorded_file(child)?.map(|file| (child, file)));
        }
        // What came from outside is cut loose, since the commit may take it away there.
        let Some(origin) = node.origin.take_if(|origin| !overlay.isolates(origin)) else {
            return Ok(node);
        };
        node.attributes.stat = file.stat;
        node.attributes.own.remove(Own::LINKS);
        node.attributes.own.insert(Own::MODE | Own::OWNER);
        if let Some(data) = &file.data {
            node.attributes.own.insert(Own::CONTENT);
            self.to_copy.extend((*data != Data::Stored(number)).then(|| (number, data.clone())));
        } else if file.kind() == Kind::Directory {
            let folder = overlay.lower.folder_at(&origin);
            for entry in overlay.lower.list(&folder).unwrap_or_default() {
                if !node.entries.contains_key(&entry.name)
                    && let Some(child) = overlay.showing_through(&folder, &entry.name)?
                {
                    let number = self.number_of(&child);
                    node.entries
                        .insert(entry.name, SavedEntry { node: Some(number), covers: false });
                    pending.push((number, child));
                }
            }
        }
        Ok(node)
    }
}
