//! Settling, between two runs, which repositories follow the host and which stay the guest's.

use std::path::Path;

use vfs::Time;
use vfs::bytes_path::{as_bytes, as_path, below, first_name_below, join, names};
use vfs::store::Context;
use vfs::store::copier::Copier;

use super::export::Export;
use super::found::{Part, Presence, Repositories, project_git_dir};
use super::frozen_group;
use super::inspect::Reader;
use super::tree::Item;
use crate::guest_file::Data;
use crate::history::RecordedState;
use crate::{Overlay, Result, files};

impl Overlay {
    /// When the guest packed the refs of a repository that is not frozen, as the first release let
    /// it. A loose ref that the user has written since would cover the guest's packed one.
    pub(super) fn packed_unfrozen_at(&self, git_dir: &[u8]) -> Option<Time> {
        let packed = self.item_at(&join(git_dir, b"packed-refs")).and_then(Item::data);
        let Data::Stored(number) =
            packed.filter(|_| !self.snapshot.frozen.covers(git_dir, b"HEAD"))?
        else {
            return None;
        };
        Some(self.contents.stat(number).ok()?.mtime)
    }

    /// Freezes the project's repository without such refs, and returns whether it had to.
    pub(crate) fn freeze_packed_refs(&mut self) -> Result<bool> {
        let Some(git_dir) = project_git_dir(&self.view) else { return Ok(false) };
        let is_in_place = self.folder_at(&git_dir).is_some_and(|folder| folder.is_at(&git_dir));
        let Some(time) = self.packed_unfrozen_at(&git_dir).filter(|_| is_in_place) else {
            return Ok(false);
        };
        let group = frozen_group();
        let is_wanted = |path: &[u8]| {
            let relative = below(path, &git_dir).unwrap_or_default();
            names(relative).next().is_none_or(|name| group.members.contains(name))
                && !group.locks.contains(path)
                && !is_later_ref(&git_dir, relative, time)
        };
        self.contents.number_from(self.snapshot.last_number + 1);
        let mut copier = Copier::new(&self.lower, &self.contents);
        (copier.pass(std::slice::from_ref(&git_dir), is_wanted))
            .or_else(|(error, path)| Err(error).context("keep a copy of", as_path(&path)))?;
        let mut frozen = copier.finish();
        frozen.add_group(&git_dir, group.frozen_names());
        nix::unistd::syncfs(self.contents.folder()).context("sync", &self.contents.path)?;
        self.snapshot.frozen.extend(frozen);
        Ok(true)
    }

    /// Makes each repository in which the guest has changed nothing follow the host's again, and
    /// returns whether there was one.
    pub(crate) fn thaw_repositories(&mut self, store: &Path) -> Result<bool> {
        let members = frozen_group().members;
        let frozen = self.snapshot.frozen.groups();
        let mut candidates: Vec<Vec<u8>> = frozen.map(|(folder, _)| folder.to_vec()).collect();
        // An earlier release froze nothing, and its guests refreshed the index all the same.
        let dot_git = join(as_bytes(&self.view.project), b".git");
        candidates.extend(self.folder_at(&dot_git).and_then(|it| it.node).map(|_| dot_git));
        if candidates.is_empty() {
            return Ok(false);
        }
        let differences = self.compare(Some(&candidates))?.differences;
        let repositories = Repositories::of(self, &differences, false);
        let reader = Reader::new(self, &differences, &repositories);
        let mut idle = Vec::new();
        for found in repositories.all.iter().filter(|found| found.presence == Presence::Shared) {
            let first_name =
                |index: usize| first_name_below(&differences[index].path, &found.git_dir);
            let is_state = |part| matches!(part, Part::Data | Part::Config | Part::Operation);
            let inside = (0..differences.len()).filter(|&index| first_name(index).is_some());
            let kept: Vec<Box<[u8]>> = inside
                .filter(|&at| {
                    repositories.owner(at).is_none_or(|(owner, part)| {
                        owner.git_dir != found.git_dir || !is_state(part)
                    })
                })
                .filter_map(|index| first_name(index).map(Box::from))
                .collect();
            let is_idle = |export: Export| {
                !export.has_news() && export.base.settings == export.guest.settings
            };
            // A commit that no ref leads to any more can still be found through these.
            let has_leftovers = !self.snapshot.notes.contains_key(&found.git_dir[..])
                && found
                    .members
                    .iter()
                    .any(|&(at, _)| matches!(first_name(at), Some(b"objects" | b"logs")));
            if !found.is_isolated(self)
                && !has_leftovers
                && !found.may_have_reverted(self)
                && found.may_have_news(self, &differences)
                && !kept.iter().any(|name| members.contains(name) || **name == *b"objects")
                && reader.read(found).is_ok_and(is_idle)
                && let Some(folder) = found.folder.as_ref().filter(|it| it.is_at(&found.git_dir))
            {
                let recorded = RecordedState::read(store, &self.view, &found.git_dir)?;
                if !recorded.has_work() {
                    recorded.remove()?;
                    idle.push((found.git_dir.clone(), folder.node, kept));
                }
            }
        }
        drop(reader);
        let snapshot = &mut self.snapshot;
        for (git_dir, node, kept) in &idle {
            // A submodule is thawed by itself.
            let stays = |name: &[u8]| name == b"modules" || kept.iter().any(|it| **it == *name);
            if let Some(node) = node.and_then(|number| snapshot.nodes.get_mut(&number)) {
                node.entries.retain(|name, _| stays(name));
            }
            let is_gone =
                |path: &[u8]| first_name_below(path, git_dir).is_some_and(|it| !stays(it));
            snapshot.bases.retain(|path, _| !is_gone(path));
            snapshot.frozen.thaw(git_dir);
            snapshot.notes.remove(&git_dir[..]);
        }
        snapshot.drop_unreachable();
        Ok(!idle.is_empty())
    }
}

/// Whether the host has a loose ref at this path in `git_dir` that it wrote after `time`.
pub fn is_later_ref(git_dir: &[u8], relative: &[u8], time: Time) -> bool {
    let stat = || files::stat(&join(git_dir, relative)).ok().flatten();
    below(relative, b"refs").is_some()
        && stat().is_some_and(|it| it.kind() == vfs::Kind::File && it.mtime > time)
}
