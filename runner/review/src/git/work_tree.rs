//! The guest's changed files, where git knows more about them than their bytes say.
//!
//! They may be committed on a branch that is not checked out, belong to work that stays behind, or
//! have been merged by git along with the index.

use std::collections::{BTreeMap, BTreeSet};

use bstr::BString;
use vfs::bytes_path::join;

use super::crossing::Crossing;
use super::sandbox::{Repository, fields};
use super::state::{Checkout, Id, Stash};
use super::tree::Folder;
use super::trees::{Diff, Entry, WorkFiles};
use super::{Outcome, RemarkKind, some_of};
use crate::compare::{descendants, position};

impl Crossing<'_> {
    pub fn work_files<'s>(&'s self, repository: &'s Repository, top: Folder) -> WorkFiles<'s> {
        WorkFiles { repository, overlay: self.context.overlay, scratch: self.scratch, top }
    }

    /// The difference at a path in the worktree `name`.
    pub fn difference_at(&self, name: &BString, path: &[u8]) -> Option<usize> {
        position(self.context.differences, &join(self.tops[name].as_deref()?, path))
    }

    /// Those of the paths at which the guest's file is the entry that is given.
    fn matching<'p>(
        &self,
        name: &BString,
        entries: impl IntoIterator<Item = (&'p BString, Option<&'p Entry>)>,
    ) -> Outcome<BTreeSet<&'p BString>> {
        let top = self.tops[name].as_deref().and_then(|top| self.context.overlay.folder_at(top));
        let entries: BTreeMap<_, _> = entries.into_iter().collect();
        let Some(top) = top.filter(|_| !entries.is_empty()) else { return Ok(BTreeSet::new()) };
        let paths: Vec<&BString> = entries.keys().copied().collect();
        let files = self.work_files(&self.repository.worktree(name), top).stage(&paths)?;
        Ok(paths.into_iter().filter(|&path| files.get(path) == entries[path]).collect())
    }

    /// The differences at `paths`, and the new folders that hold nothing else.
    fn with_folders(
        &self,
        name: &BString,
        paths: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> BTreeSet<usize> {
        let differences = self.context.differences;
        let mut all: BTreeSet<usize> =
            paths.into_iter().filter_map(|path| self.difference_at(name, path.as_ref())).collect();
        for index in (0..differences.len()).rev().filter(|&index| differences[index].adds_folder())
        {
            let below = descendants(differences, index);
            if !below.is_empty() && all.range(below.clone()).count() == below.len() {
                all.extend(differences[index].old.is_none().then_some(index));
            } else {
                all.remove(&index);
            }
        }
        all
    }

    /// Keeps the files of the guest's commits out of a checkout of another branch. One that the
    /// guest has edited further stays in the overlay, and is returned.
    pub fn leave_committed(
        &mut self,
        name: &BString,
        [base, guest, host]: [&Checkout; 3],
    ) -> Outcome<Vec<BString>> {
        let mut diff = self.repository.diff(&host.tree, &guest.tree)?;
        diff.retain(|path, _| self.difference_at(name, path).is_some());
        let committed =
            self.matching(name, diff.iter().map(|(path, [_, after])| (path, after.as_ref())))?;
        let own = self.repository.diff(&base.tree, &guest.tree)?;
        let edited =
            diff.keys().filter(|&path| own.contains_key(path) && !committed.contains(path));
        let edited: Vec<BString> = edited.cloned().collect();
        self.plan.committed_elsewhere.extend(self.with_folders(name, committed));
        self.plan.withheld.extend(self.with_folders(name, &edited));
        Ok(edited)
    }

    /// Keeps in the overlay the files at which two trees differ.
    pub fn withhold(&mut self, name: &BString, old: &Id, new: &Id) -> Outcome<()> {
        let diff = self.repository.diff(old, new)?;
        self.plan.withheld.extend(self.with_folders(name, diff.keys()));
        Ok(())
    }

    /// The same for all that git tracks. In the middle of an operation these may hold conflict
    /// markers, or lack edits that git has put aside.
    pub fn withhold_tracked(
        &mut self,
        name: &BString,
        base: &Checkout,
        guest: &Checkout,
    ) -> Outcome<()> {
        let args = ["ls-tree", "-r", "-z", "--name-only", &base.index.tree];
        let listed = self.repository.command(&args).output()?;
        let added = self.repository.diff(&base.index.tree, &guest.index.tree)?;
        let tracked = fields(&listed)
            .chain(guest.index.unmerged_paths())
            .chain(added.keys().map(|it| &it[..]));
        self.plan.withheld.extend(self.with_folders(name, tracked));
        Ok(())
    }

    /// A stash that stays behind may hold edits of the user's, which their files must then keep.
    pub fn withhold_stashed(&mut self, stash: &Stash) -> Outcome<()> {
        for name in self.tops.keys().cloned().collect::<Vec<_>>() {
            self.withhold(&name, &format!("{}^", stash.id), &stash.id)?;
        }
        Ok(())
    }

    /// Whether the guest's files at `paths` are what it has `staged`.
    pub fn are_in_work_tree(
        &self,
        name: &BString,
        paths: &BTreeSet<&BString>,
        staged: &Diff,
    ) -> Outcome<bool> {
        let entries = paths.iter().map(|&path| (path, staged[path][1].as_ref()));
        let entries: Vec<_> = entries.filter(|(_, entry)| entry.is_some()).collect();
        Ok(self.matching(name, entries.iter().copied())?.len() == entries.len())
    }

    /// Finds the guest's uncommitted edits to files of its commits, where the host has just those
    /// files by now.
    pub fn find_edits_ahead(
        &mut self,
        name: &BString,
        base: &Checkout,
        guest: &Checkout,
    ) -> Outcome<()> {
        let differences = self.context.differences;
        let Some(top) = self.tops[name].as_deref() else { return Ok(()) };
        if differences.iter().all(|difference| difference.conflict.is_none()) {
            return Ok(());
        }
        let mut own = self.repository.diff(&base.tree, &guest.tree)?;
        own.retain(|path, _| {
            self.difference_at(name, path).is_some_and(|at| differences[at].conflict.is_some())
        });
        let paths: Vec<&BString> = own.keys().collect();
        let hosts =
            self.work_files(&self.repository.worktree(name), Folder::host(top)).stage(&paths)?;
        let same = own
            .iter()
            .filter(|(path, [_, entry])| entry.is_some() && hosts.get(*path) == entry.as_ref());
        let ahead: Vec<usize> =
            same.filter_map(|(path, _)| self.difference_at(name, path)).collect();
        self.plan.ahead.extend(ahead);
        Ok(())
    }

    /// Where git has merged the indexes into `next` and neither side has unstaged edits, the file
    /// follows the index. Git knows of renames, and of commits that the guest's index is older than.
    pub fn take_merged(
        &mut self,
        name: &BString,
        [base, guest, host]: [&Checkout; 3],
        next: &Id,
    ) -> Outcome<()> {
        let (differences, is_asked) = (self.context.differences, self.context.is_asked);
        let from_guest = self.repository.diff(&guest.index.tree, next)?;
        let mut from_host = self.repository.diff(&host.index.tree, next)?;
        let asked =
            |path: &BString| self.difference_at(name, path).filter(|&index| is_asked(index));
        let differing = from_guest.iter().filter(|(path, _)| asked(path).is_some());
        let conflicting = from_host.iter().filter(|(path, _)| {
            !from_guest.contains_key(*path)
                && asked(path).is_some_and(|index| differences[index].conflict.is_some())
        });
        let entries = differing.map(|(path, [guests, _])| (path, guests.as_ref()));
        let entries = entries.chain(conflicting.map(|(path, [_, guests])| (path, guests.as_ref())));
        let clean: BTreeSet<BString> = self.matching(name, entries)?.into_iter().cloned().collect();

        let (merged, mut settled): (Vec<_>, Vec<_>) =
            clean.into_iter().partition(|path| from_host.contains_key(path));
        if !settled.is_empty() {
            let own = self.repository.diff(&base.index.tree, &guest.index.tree)?;
            let reverted = some_of(settled.iter().filter(|&path| !own.contains_key(path)));
            if !reverted.is_empty() {
                let place = self.location(name);
                let text = format!(
                    "the guest had reset files{place} that you changed in git since; yours stay: {reverted}"
                );
                self.remark(RemarkKind::Notice, text);
            }
        }
        // The user has renamed a file that the guest changed.
        let is_renamed = |path: &BString| {
            matches!(from_guest.get(path), Some([None, _]))
                && self.difference_at(name, path).is_none()
        };
        let renamed: BTreeSet<BString> =
            from_host.keys().filter(|path| is_renamed(path)).cloned().collect();
        from_host.retain(|path, _| merged.binary_search(path).is_ok() || renamed.contains(path));
        let unwritten = self.check_out(name, from_host)?;
        self.refuse_unwritten(name, unwritten.intersection(&renamed));
        settled.extend(merged.into_iter().filter(|path| !unwritten.contains(path)));
        self.plan.superseded.extend(self.with_folders(name, settled));
        Ok(())
    }
}
