//! `--branch`: the guest's checkout, committed or not, as a new branch and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::{BString, ByteSlice};
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, join};

use super::crossing::Crossing;
use super::import::range;
use super::refs::title;
use super::sandbox::fields;
use super::state::{self, Checkout, Id, Target};
use super::trees::index_line;
use super::{Failure, Outcome, RemarkKind, count};

const MESSAGE: &str = "What the sandbox left uncommitted";

impl Crossing<'_> {
    pub fn plan_branch(&mut self, branch: &str) -> Outcome<()> {
        let name = BString::from(format!("refs/heads/{branch}"));
        let refuse = |reason: String| Err(Failure::Refused(reason));
        if branch.starts_with('-')
            || branch == "HEAD"
            || !self.repository.command(&["check-ref-format"]).arg(&name).succeeds()?
        {
            return refuse(format!("{branch:?} is no valid name for a branch"));
        } else if let Some(other) =
            self.host.refs.contains_key(&name).then(|| name.clone()).or_else(|| self.clash(&name))
        {
            return refuse(format!("{} exists; choose another name", title(&other)));
        } else if self.host.checkouts.values().any(|checkout| checkout.head.name() == Some(&name)) {
            return refuse(format!("{} is checked out; choose another name", title(&name)));
        }
        let project = as_bytes(&self.context.overlay.view.project);
        let worktree = self
            .tops
            .iter()
            .find(|(_, top)| top.as_deref() == Some(project))
            .map(|it| it.0.clone());
        let Some((worktree, guest)) =
            worktree.and_then(|it| self.guest.checkouts.get_key_value(&it))
        else {
            return refuse("the guest has no checkout of the project".to_owned());
        };

        let (tree, taken) = self.uncommitted(worktree, guest)?;
        let tip = match &guest.commit {
            Some(commit) if tree == guest.tree => commit.clone(),
            parent => self.repository.commit(&tree, &parent.iter().collect::<Vec<_>>(), MESSAGE)?,
        };
        self.screen_commits(Some(&tip))?;
        if self.waits(&title(&name), &tip) {
            return Ok(());
        }
        let new = self
            .repository
            .command(&["rev-list", "--stdin"])
            .input(range([&tip], &self.known()), "\n")
            .output()?;
        self.remark(
            RemarkKind::Landed,
            format!("{}: created, with {}", title(&name), count(new.lines().count(), "new commit")),
        );
        self.next.refs.insert(name, Target::Object(tip));
        self.plan.committed_elsewhere = taken;

        let (base, all) = (&self.base, self.guest);
        let is_other =
            |name: &BString| Some(name) != guest.head.name() && !name.starts_with(b"refs/remotes/");
        let has_others = state::differing(&base.refs, &all.refs).any(is_other)
            || state::differing(&base.checkouts, &all.checkouts).any(|name| name != worktree)
            || self.new_stashes().next().is_some()
            || !self.export.operations.is_empty();
        // A version that is only staged is in neither commit.
        let staged = self.repository.diff(&guest.tree, &guest.index.tree)?;
        let replaced = self.repository.diff(&guest.index.tree, &tree)?;
        let is_only_staged = |(path, [_, entry]): (&BString, &[Option<_>; 2])| {
            entry.is_some() && replaced.contains_key(path)
        };
        self.plan.is_partial |= has_others || staged.iter().any(is_only_staged);
        self.plan.is_config_held = self.export.base.settings != self.guest.settings;
        Ok(())
    }

    /// The tree that `git add -A` would give the guest, and the differences that are in it.
    fn uncommitted(&self, worktree: &BString, guest: &Checkout) -> Outcome<(Id, Vec<usize>)> {
        let super::crossing::Context { overlay, differences, is_asked, is_gits, .. } = self.context;
        let top = as_bytes(&overlay.view.project);
        let folder = overlay
            .folder_at(top)
            .ok_or(Failure::Refused("the guest removed the project".to_owned()))?;
        let mut nested: BTreeMap<&Path, bool> = BTreeMap::new();
        let mut paths: BTreeMap<BString, Option<usize>> = BTreeMap::new();
        let mut taken = Vec::new();
        for (index, difference) in
            differences.iter().enumerate().filter(|(at, _)| is_asked(*at) && !is_gits(*at))
        {
            let Some(relative) = below(&difference.path, top) else { continue };
            let mut is_nested = |above| {
                *nested.entry(above).or_insert_with(|| {
                    overlay.item_below(&folder, &join(as_bytes(above), b".git")).is_some()
                })
            };
            let folders =
                as_path(relative).ancestors().skip(1).filter(|it| !it.as_os_str().is_empty());
            let is_file = |kind| matches!(kind, Some(Kind::File | Kind::Symlink));
            if relative == b".git" || folders.into_iter().any(&mut is_nested) {
                continue;
            } else if is_file(difference.old_kind()) || is_file(difference.new_kind()) {
                paths.insert(relative.into(), Some(index));
            } else if difference.new_kind().is_none_or(|kind| kind == Kind::Directory) {
                taken.push(index);
            }
        }
        // The guest may have put a file that it had committed back to what the host has.
        if let Some(base) = self.base.checkouts.get(worktree) {
            for (path, pair) in self.repository.diff(&base.index.tree, &guest.index.tree)? {
                let is_changed = crate::compare::position(differences, &join(top, &path)).is_some();
                let is_present = overlay.item_below(&folder, &path).is_some();
                if !is_changed
                    && !pair.iter().flatten().any(|it| it.is_submodule())
                    && (is_present || pair[0].is_none())
                {
                    paths.insert(path, None);
                }
            }
        }

        let repository = self.repository.worktree(worktree);
        let listed =
            repository.command(&["ls-tree", "-rz", "--name-only", &guest.index.tree]).output()?;
        let tracked: BTreeSet<&[u8]> =
            fields(&listed).chain(guest.index.unmerged_paths()).collect();
        let files = self.work_files(&repository, folder);
        let untracked: Vec<&BString> =
            paths.keys().filter(|path| !tracked.contains(&path[..])).collect();
        let ignored = files.ignored(&untracked)?;
        paths.retain(|path, _| !ignored.contains(path));
        let entries = files.stage(&paths.keys().collect::<Vec<_>>())?;
        let removals =
            paths.keys().filter(|&path| !entries.contains_key(path)).map(|path| (path, None));
        let lines = removals.chain(entries.iter().map(|(path, entry)| (path, Some(entry))));
        let lines: Vec<Vec<u8>> =
            lines.map(|(path, entry)| index_line(path, entry, self.format)).collect();
        taken.extend(paths.values().flatten());
        Ok((repository.edit_tree(self.scratch, &guest.index.tree, &lines)?, taken))
    }
}
