//! A work tree whose checkout is not the guest's: its files go by its own branch.

use std::collections::BTreeSet;

use bstr::BString;
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, join};

use super::crossing::{Crossing, Plan};
use super::refs::title;
use super::state::{Checkout, Index, Target};
use super::tree::{Folder, Item};
use super::trees::{Diff, Entry, index_line};
use super::{Outcome, RemarkKind};

impl Crossing<'_> {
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
        // Any other difference brings its file anyway.
        let Plan { committed_elsewhere, withheld, superseded, .. } = &self.plan;
        let left: BTreeSet<&usize> =
            committed_elsewhere.iter().chain(withheld).chain(superseded).collect();
        let mut diff = self.repository.diff(&host.index.tree, &next.index.tree)?;
        diff.retain(|path, _| self.difference_at(name, path).is_none_or(|it| left.contains(&it)));
        let unwritten = self.check_out(name, diff)?;
        self.refuse_unwritten(name, &unwritten);
        self.next.checkouts.insert(name.clone(), next);
        Ok(())
    }

    /// Forced, the user's files stay, as edits that are not staged.
    pub fn refuse_unwritten<'p>(
        &mut self,
        name: &BString,
        paths: impl IntoIterator<Item = &'p BString>,
    ) {
        if let Some(top) = self.tops[name].clone().filter(|_| !self.is_forced()) {
            paths.into_iter().for_each(|path| self.conflict_at(&join(&top, path)));
        }
    }

    /// Has git write the files of `diff`. Returns those that it cannot, as the user has edited them.
    pub fn check_out(&mut self, name: &BString, mut diff: Diff) -> Outcome<BTreeSet<BString>> {
        diff.retain(|_, pair| !pair.iter().flatten().any(Entry::is_submodule));
        let mut unwritten = BTreeSet::new();
        let Some(top) = &self.tops[name].clone().filter(|_| !diff.is_empty()) else {
            return Ok(unwritten);
        };
        let (overlay, worktree) = (self.context.overlay, self.repository.worktree(name));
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
                unwritten.insert(path.clone());
                continue;
            }
            old.extend(before.as_ref().map(|entry| index_line(path, Some(entry), self.format)));
            new.extend(after.as_ref().map(|entry| index_line(path, Some(entry), self.format)));
            self.plan.followed.push(full);
        }
        if old.is_empty() && new.is_empty() || self.context.is_rehearsal {
            return Ok(unwritten);
        }
        let [old, new] = [old, new]
            .map(|lines| worktree.edit_tree(self.scratch, &self.format.empty_tree(), &lines));
        let index = self.scratch.path();
        worktree.plain_command(&["read-tree", &old?], &index).run()?;
        let worktree =
            worktree.with("GIT_ALTERNATE_OBJECT_DIRECTORIES", self.alternates_with_lfs()?);
        let args = ["read-tree", "--reset", "-u", "--no-recurse-submodules", &new?];
        let update =
            worktree.plain_command(&args, &index).settings(&["lfs.skipDownloadErrors=true"]);
        update.work_tree(as_path(top)).run().map(|()| unwritten)
    }
}
