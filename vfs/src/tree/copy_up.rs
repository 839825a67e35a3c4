//! Bringing a host file's content into the store, and saving text as the base for a merge.
//!
//! A copy is complete before its record is logged. It holds only its own node's `copying` lock.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::edit::Slot;
use super::node::{Content, Cover};
use super::{Node, Vfs, permission};
use crate::bytes_path::{below, names, split};
use crate::store::record::{Identity, MAX_MERGE_SIZE, Number, Own, Record};
use crate::{Caller, Kind, Result, Stat, host};

/// Copying more than this counts as slow work.
const QUICK_COPY: u64 = 256 * 1024;

/// A host file's text, kept in a content file.
pub(super) struct SavedBase {
    path: Vec<u8>,
    identity: Identity,
    content: Number,
}

impl SavedBase {
    pub fn record(&self) -> Record<'_> {
        Record::Saved { path: &self.path, identity: self.identity, content: self.content }
    }
}

impl Vfs {
    /// Brings a regular file's content into the overlay, so that it can be locked. This needs
    /// no write permission and is no change by itself. It does nothing to other types.
    pub fn copy_up(&self, caller: &Caller, node: &Node) -> Result<()> {
        if node.kind() != Kind::File || node.foreign().is_some() {
            return Ok(());
        }
        self.store_content(caller.before_slow_work, node, u64::MAX)
    }

    /// Copies a file up if there is anything to copy: the host's may be unreadable, or gone.
    pub(super) fn keep_content(&self, caller: &Caller, node: &Node) -> Result<()> {
        match self.copy_up(caller, node) {
            Err(Errno::EACCES | Errno::ESTALE) => Ok(()),
            other => other,
        }
    }

    /// A persisted file that moves cannot follow the host's, which its successor will overwrite.
    pub(super) fn keep_if_persisted(&self, caller: &Caller, node: &Node) -> Result<()> {
        let is_from = |top: &Vec<u8>| {
            node.read().origin.as_ref().is_some_and(|origin| below(&origin.path(), top).is_some())
        };
        if self.persisted.iter().any(is_from) { self.keep_content(caller, node) } else { Ok(()) }
    }

    /// Readies a regular file to be written, keeping at most its first `keep` bytes.
    pub(super) fn prepare_write(&self, caller: &Caller, node: &Node, keep: u64) -> Result<()> {
        node.check_not_running()?;
        self.freeze_with(caller, node)?;
        self.store_content(caller.before_slow_work, node, keep)?;
        // Linux drops these bits at the first write, which the sentry never sees.
        let stat = *node.read().stat();
        let mode = permission::without_privileges(caller.credentials, &stat);
        if mode != stat.mode && !caller.credentials.is_root() {
            self.edit()?.update(node, |state| {
                state.attributes.stat.mode &= mode | !(libc::S_ISUID | libc::S_ISGID);
                state.attributes.own.insert(Own::MODE);
            });
        }
        Ok(())
    }

    pub(super) fn store_content(&self, slow: &dyn Fn(), node: &Node, keep: u64) -> Result<()> {
        let size = {
            let state = node.read();
            if state.is_stored() {
                return Ok(());
            }
            state.stat().size
        };
        if size.min(keep) > 0 {
            self.budget.check_disk()?;
        }
        // Before the lock, since waiting for another thread's copy is slow work too.
        if size > QUICK_COPY {
            slow();
        }
        let _copying = node.lock_copying();
        if node.is_stored() {
            return Ok(());
        }
        let source = match self.open_origin(node, OFlag::O_RDONLY) {
            Ok((file, stat)) => Some((File::from(file), stat)),
            // A file that the real user cannot read can still be replaced whole.
            Err(Errno::EACCES) if size.min(keep) == 0 => None,
            Err(Errno::ESTALE) if keep == 0 && node.read().recorded => None,
            Err(error) => return Err(error),
        };
        let number = self.number_of(node);
        let copy = self.contents.create(number, OFlag::O_WRONLY)?;
        let stored = self.fill_and_record(node, &copy, source, keep);
        // The events of the copying are read, and so dropped, before the file counts as used.
        drop(copy);
        self.deliver_real_events();
        stored.inspect_err(|_| self.contents.remove(number))
    }

    fn fill_and_record(
        &self,
        node: &Node,
        copy: &File,
        source: Option<(File, Stat)>,
        keep: u64,
    ) -> Result<()> {
        let (times, origin) = {
            let state = node.read();
            (*state.stat(), state.origin.as_ref().ok_or(Errno::ENOENT)?.path())
        };
        // The base at that path belongs to the file that has the name now.
        let keeps_base = self.is_superseded(node, &origin);
        let mut saved = None;
        if let Some((file, stat)) = &source {
            host::copy_content(file, stat, copy, stat.size.min(keep))?;
            saved = (!keeps_base).then(|| self.save_base(&origin, file, stat)).flatten();
        }
        if keep > 0 {
            host::copy_times(copy, &times)?;
        }

        let mut edit = self.edit()?;
        edit.record(node);
        if let Some((_, stat)) = source.filter(|_| node.read().recorded && !keeps_base) {
            edit.log(&Record::Base { path: &origin, identity: Identity::of(&stat) });
            saved.iter().for_each(|saved| edit.log(&saved.record()));
        }
        edit.update_quietly(node, |state| {
            state.attributes.own.insert(Own::CONTENT);
            state.content = Some(Content::new(&self.contents));
            state.may_have_host_readers = true;
        });
        Ok(())
    }

    /// Whether the guest has put another file over the host's at `origin`, where `node` came from.
    fn is_superseded(&self, node: &Node, origin: &[u8]) -> bool {
        let (above, name) = split(origin);
        let child =
            |folder: Node, name| folder.read().folder().ok()?.entries.get(name)?.node.clone();
        let Some(folder) = names(above).try_fold(self.root.clone(), child) else { return false };
        folder.read().folder().is_ok_and(|folder| {
            folder.lower.as_ref().is_some_and(|lower| *lower.path == *above)
                && folder.entries.get(name).is_some_and(|entry| {
                    entry.cover != Cover::Nothing && entry.node.as_ref().is_some_and(|n| n != node)
                })
        })
    }

    /// Saves the host's text under a name that `replacement` is about to take. Waiting until
    /// then, rather than saving at every removal, keeps `rm -r` cheap.
    pub(super) fn save_base_under(&self, slot: &mut Slot, replacement: &Node) {
        if replacement.kind() != Kind::File
            || slot.node.as_ref().is_some_and(|old| old.kind() != Kind::File || old.is_stored())
        {
            return;
        }
        let Some(origin) = slot.unsaved_origin() else { return };
        let path = origin.path();
        let stat = self.lower.stat(&origin.folder, &origin.name).ok().flatten();
        if stat.is_some_and(|stat| self.is_worth_saving(&path, &stat))
            && let Ok((file, stat)) = self.lower.open(&origin, OFlag::O_NONBLOCK)
        {
            slot.saved = self.save_base(&path, &file.into(), &stat);
        }
    }

    fn is_worth_saving(&self, path: &[u8], stat: &Stat) -> bool {
        stat.kind() == Kind::File
            && stat.size <= MAX_MERGE_SIZE
            && below(path, &self.project).is_some()
            // There, the frozen file is the base.
            && !self.lower.is_in_frozen_tree(path)
    }

    /// A base that cannot be saved costs only the merge: commit then reports a conflict.
    pub(super) fn save_base(&self, path: &[u8], file: &File, stat: &Stat) -> Option<SavedBase> {
        if !self.is_worth_saving(path, stat) {
            return None;
        }
        let size = usize::try_from(stat.size).ok()?;
        let mut text = Vec::new();
        // Most binary files show themselves in their first page.
        for end in [size.min(4096), size] {
            let start = text.len();
            text.resize(end, 0);
            file.read_exact_at(&mut text[start..], start as u64).ok()?;
            if text[start..].contains(&0) {
                return None;
            }
        }
        let content = self.contents.save(&text).ok()?;
        Some(SavedBase { path: path.to_vec(), identity: Identity::of(stat), content })
    }

    pub(super) fn number_of(&self, node: &Node) -> Number {
        let mut state = node.write();
        if state.number == 0 {
            state.number = self.contents.new_number();
        }
        state.number
    }
}
