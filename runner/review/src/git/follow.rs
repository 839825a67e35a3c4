//! A work tree whose checkout is not the guest's: its files go by its own branch.

use std::collections::BTreeSet;

use bstr::BString;
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, join};

use super::crossing::Crossing;
use super::refs::title;
use super::state::{Checkout, Id, Index, Target};
use super::tree::{Folder, Item};
use super::trees::{Diff, Entry, WorkFiles, index_line};
use super::{Outcome, RemarkKind};
use crate::compare::{descendants, position};

impl Crossing<'_> {
    pub fn work_files<'s>(
        &'s self,
        repository: &'s super::sandbox::Repository,
        top: Folder,
    ) -> WorkFiles<'s> {
        WorkFiles { repository, overlay: self.context.overlay, scratch: self.scratch, top }
    }

    fn guests_top(&self, name: &BString) -> Option<(&[u8], Folder)> {
        let top = self.tops[name].as_deref()?;
        Some((top, self.context.overlay.folder_at(top)?))
    }

    /// The differences that only bring the files of the tree `guests` into a checkout of `hosts`.
    pub fn committed_files(&self, name: &BString, hosts: &Id, guests: &Id) -> Outcome<Vec<usize>> {
        let Some((top, folder)) = self.guests_top(name) else { return Ok(Vec::new()) };
        let differences = self.context.differences;
        let diff = self.repository.diff(hosts, guests)?;
        let changed =
            diff.keys().filter_map(|path| Some((path, position(differences, &join(top, path))?)));
        let changed: Vec<(&BString, usize)> = changed.collect();
        let paths: Vec<&BString> = changed.iter().map(|&(path, _)| path).collect();
        let files = self.work_files(&self.repository.worktree(name), folder).stage(&paths)?;
        let is_committed =
            |&(path, _): &(&BString, usize)| files.get(path) == diff[path][1].as_ref();
        let mut committed: BTreeSet<usize> =
            changed.into_iter().filter(is_committed).map(|it| it.1).collect();
        // So do the folders that came with those files alone.
        for index in (0..differences.len()).rev().filter(|&index| differences[index].adds_folder())
        {
            let below = descendants(differences, index);
            if !below.is_empty() && committed.range(below.clone()).count() == below.len() {
                committed.extend(differences[index].old.is_none().then_some(index));
            } else {
                committed.remove(&index);
            }
        }
        Ok(committed.into_iter().collect())
    }

    /// Whether the guest's files at `paths` are what it has `staged`.
    pub fn are_in_work_tree(
        &self,
        name: &BString,
        paths: &BTreeSet<&BString>,
        staged: &Diff,
    ) -> Outcome<bool> {
        let Some((_, folder)) = self.guests_top(name) else { return Ok(paths.is_empty()) };
        let paths: Vec<&BString> = paths.iter().copied().collect();
        let files = self.work_files(&self.repository.worktree(name), folder).stage(&paths)?;
        Ok(paths
            .iter()
            .all(|&path| staged[path][1].is_none() || files.get(path) == staged[path][1].as_ref()))
    }

    /// Keeps the host's checkout on its branch, and brings it along if that has moved.
    pub fn follow(&mut self, name: &BString, host: &Checkout) -> Outcome<()> {
        let Target::Ref(branch) = &host.head else { return Ok(()) };
        let commit = self.next.refs.get(branch).and_then(Target::id).cloned();
        if commit == host.commit {
            return Ok(());
        } else if let (None, Some(commit)) = (&commit, &host.commit) {
            let title = title(branch);
            if self.clash(branch).is_some() {
                self.conflict(branch);
            }
            self.next.refs.insert(branch.clone(), Target::Object(commit.clone()));
            self.plan.remarks.retain(|remark| remark.text != format!("{title}: deleted"));
            self.remark(
                RemarkKind::Notice,
                format!("{title} is not deleted, as you have it checked out"),
            );
            return Ok(());
        }
        let mut next = self.repository.clean_checkout(host.head.clone(), commit, self.format)?;
        if !host.index.unmerged.is_empty() && !self.is_forced() {
            self.conflict(branch);
        }
        let merged = self.repository.merge_trees(&host.tree, &host.index.tree, &next.tree)?;
        next.index = Index::of(self.settle_index(name, merged, host, &next.tree)?);
        if let Some(top) = self.tops[name].clone() {
            self.check_out(name, &top, self.repository.diff(&host.index.tree, &next.index.tree)?)?;
        }
        self.next.checkouts.insert(name.clone(), next);
        Ok(())
    }

    /// Has git write the files of `diff` that the commit does not bring anyway.
    fn check_out(&mut self, name: &BString, top: &[u8], mut diff: Diff) -> Outcome<()> {
        let (overlay, differences) = (self.context.overlay, self.context.differences);
        let worktree = self.repository.worktree(name);
        let elsewhere: BTreeSet<usize> = self.plan.committed_elsewhere.iter().copied().collect();
        diff.retain(|path, pair| {
            let difference = position(differences, &join(top, path));
            !pair.iter().flatten().any(Entry::is_submodule)
                && difference.is_none_or(|it| elsewhere.contains(&it))
        });
        let paths: Vec<&BString> = diff.keys().collect();
        let present = self.work_files(&worktree, Folder::host(top)).stage(&paths)?;
        let is_sparse = worktree.is_sparse()?;
        let host_item = |path: &[u8]| overlay.item_below(&Folder::host(top), path);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for (path, [before, after]) in &diff {
            let (now, full) = (present.get(path), join(top, path));
            if now == after.as_ref() || is_sparse && now.is_none() && before.is_some() {
                continue;
            }
            let is_in_the_way = |above: &std::path::Path| {
                !diff.contains_key(as_bytes(above))
                    && !matches!(host_item(as_bytes(above)), None | Some(Item::Folder(_)))
            };
            let is_edited = now != before.as_ref()
                || crate::files::stat(&full)?
                    .is_some_and(|it| now.is_none() || it.kind() == Kind::Directory)
                || as_path(path).ancestors().skip(1).any(is_in_the_way);
            if is_edited {
                // Forced, the user's file stays as an edit that is not staged.
                if !self.is_forced() {
                    self.conflict_at(&full);
                }
                continue;
            }
            old.extend(before.as_ref().map(|entry| index_line(path, Some(entry), self.format)));
            new.extend(after.as_ref().map(|entry| index_line(path, Some(entry), self.format)));
            self.plan.followed.push(full);
        }
        if old.is_empty() && new.is_empty() || self.context.is_rehearsal {
            return Ok(());
        }
        let [old, new] = [old, new]
            .map(|lines| worktree.edit_tree(self.scratch, &self.format.empty_tree(), &lines));
        let index = self.scratch.path();
        worktree.plain_command(&["read-tree", &old?], &index).run()?;
        let update = worktree.plain_command(
            &["read-tree", "--reset", "-u", "--no-recurse-submodules", &new?],
            &index,
        );
        update.variable("GIT_LFS_SKIP_SMUDGE", "1").work_tree(as_path(top)).run()
    }
}
