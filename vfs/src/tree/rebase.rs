//! Carrying a live tree over a commit of its changes. The guest's files stay the same nodes, and
//! only what the journal says they started from moves.

use std::fs::File;
use std::io::{BufReader, Read};

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::node::Cover;
use super::{Node, Opened, Vfs, shows_through};
use crate::store::frozen::FrozenFile;
use crate::store::record::{Identity, Own, Record};
use crate::{Caller, Kind, Result, Stat, host};

impl Vfs {
    /// Takes into the store all that the tree at `path` has from the host.
    pub(super) fn detach_tree(&self, caller: &Caller, path: &[u8]) -> Result<()> {
        for (_, node) in self.tree_at(caller, path)?.into_iter().rev() {
            self.copy_up(caller, &node)?;
            let mut edit = self.edit()?;
            edit.record(&node);
            edit.update_quietly(&node, |state| {
                state.attributes.own.insert(Own::MODE | Own::OWNER);
                if let Some(folder) = &mut state.folder {
                    (folder.lower, state.origin) = (None, None);
                    folder.cache.clear();
                    folder.entries_changed();
                }
            });
            if node.is_folder() {
                edit.log_with_origin(&node, None);
            }
        }
        Ok(())
    }

    pub(super) fn adopt(&self, caller: &Caller, path: &[u8]) -> Result<()> {
        let slot = self.slot_at(caller, path)?;
        let node = slot.as_ref().and_then(|slot| slot.node.clone());
        if self.lower.is_in_frozen_tree(path) {
            let file = node.map(|node| self.frozen_copy_of(&node)).transpose()?;
            self.edit()?.log(&Record::Committed { path, file });
            return Ok(());
        }
        let origin = self.lower.origin_at(path);
        self.lower.distrust(&origin.folder);
        match (slot, node, self.lower.stat(&origin.folder, &origin.name)?) {
            (slot, None, None) => {
                let mut edit = self.edit()?;
                edit.log(&Record::NoBase { path });
                slot.iter().for_each(|slot| edit.drop_entry(&slot.place()));
            }
            (Some(slot), Some(node), Some(mut start)) if start.kind() == node.kind() => {
                let mut saved = None;
                if node.is_stored() {
                    let own = self.open_stored_content(&node)?;
                    let hosts = self.lower.open(&origin, OFlag::O_NONBLOCK);
                    if !hosts.is_ok_and(|(hosts, _)| are_equal(&own, &hosts.into())) {
                        // It was merged. No file is this one, so the host's counts as changed.
                        start = Stat { ino: 0, size: host::stat(&own)?.size, ..start };
                    }
                    saved = self.save_base(path, &own, &start);
                }
                let mut edit = self.edit()?;
                edit.record(&node);
                edit.log(&Record::Base { path, identity: Identity::of(&start).as_base() });
                saved.iter().for_each(|saved| edit.log(&saved.record()));
                edit.cover(&slot.place(), Cover::Saved);
                let has_one_name = node.is_folder() || node.read().stat().nlink == 1;
                if start.ino != 0 && has_one_name {
                    edit.log_with_origin(&node, Some(path));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn frozen_copy_of(&self, node: &Node) -> Result<FrozenFile> {
        let mut file = FrozenFile::of(self.lower.owners.to_host(self.stat(node)?));
        file.target = node.read().target.as_deref().map(Box::from);
        for name in self.xattr_names(node)?.into_iter().filter(|name| shows_through(name)) {
            let value = self.xattr_value(node, &name)?;
            file.xattrs.extend(value.map(|value| (name.into(), value.into())));
        }
        if node.kind() == Kind::File {
            let Opened::File { fd, .. } = self.open_content(node, OFlag::O_RDONLY)? else {
                return Err(Errno::EINVAL);
            };
            let (found, number) = (host::stat(&fd)?, self.contents.new_number());
            let copy = self.contents.create(number, OFlag::O_WRONLY)?;
            host::copy_content(&fd.into(), &found, &copy, found.size)?;
            file.content = Some(number);
        }
        Ok(file)
    }
}

fn are_equal(one: &File, other: &File) -> bool {
    let bytes = |file| BufReader::new(file).bytes().map(std::result::Result::ok);
    host::stat(one).map(|it| it.size) == host::stat(other).map(|it| it.size)
        && bytes(one).zip(bytes(other)).all(|(one, other)| one.is_some() && one == other)
}
