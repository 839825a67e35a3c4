//! Having git take a repository from one [`State`] to another, in the writer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::BString;
use vfs::bytes_path::{as_path, join};

use super::crossing::Crossing;
use super::sandbox::Repository;
use super::scratch::Scratch;
use super::state::{self, Checkout, Format, Index, STASH, State, Target};
use super::trees::index_line;
use super::undo::Crossed;
use super::{Failure, Outcome, RemarkKind};

pub struct Transition<'a> {
    pub repository: &'a Repository<'a>,
    pub format: Format,
    pub from: &'a State,
    pub to: &'a State,
    pub tops: &'a BTreeMap<BString, Option<Vec<u8>>>,
    /// The reflogs' message, or `None` in a new repository, which starts without reflogs.
    pub message: Option<&'a str>,
    /// Whether a path will be in its work tree afterwards, or was removed from it on purpose.
    pub is_checked_out: &'a dyn Fn(&[u8]) -> bool,
}

impl Transition<'_> {
    pub fn run(&self, scratch: &Scratch) -> Outcome<()> {
        self.write_refs()?;
        self.write_stashes()?;
        self.write_settings()?;
        for (name, to) in &self.to.checkouts {
            let added = || self.add_worktree(scratch, name, to);
            let from = self.from.checkouts.get(name).cloned().map_or_else(added, Ok)?;
            self.write_head(name, &from, to)?;
            let is_bare =
                name.is_empty() && state::value(&self.to.settings, "core.bare") == Some(b"true");
            if !is_bare && from.index != to.index {
                self.write_index(name, &from.index, &to.index)?;
            }
        }
        Ok(())
    }

    fn reflog_options(&self) -> Vec<&str> {
        self.message.map(|message| vec!["-m", message]).unwrap_or_default()
    }

    fn write_refs(&self) -> Outcome<()> {
        let (mut deletions, mut updates, mut symbolic) = (Vec::new(), Vec::new(), Vec::new());
        for name in state::differing(&self.from.refs, &self.to.refs) {
            match self.to.refs.get(name) {
                None => deletions.push([b"delete ", &name[..], b"\0"].concat()),
                Some(Target::Object(id)) => {
                    updates.push([b"update ", &name[..], b"\0", id.as_bytes(), b"\0"].concat())
                }
                Some(Target::Ref(target)) => symbolic.push([name, target]),
            }
        }
        // Apart, as one transaction cannot turn `a` into `a/b`.
        for lines in [deletions, updates].into_iter().filter(|lines| !lines.is_empty()) {
            let command = self.repository.command(&["update-ref", "-z", "--stdin", "--no-deref"]);
            let command =
                command.args(self.message.map(|_| "--create-reflog")).args(self.reflog_options());
            command.input(lines, "\0").run()?;
        }
        if self.message.is_none() {
            self.repository.command(&["pack-refs", "--all"]).run()?;
        }
        symbolic
            .into_iter()
            .try_for_each(|pair| self.repository.command(&["symbolic-ref"]).args(pair).run())
    }

    fn write_stashes(&self) -> Outcome<()> {
        let (from, to) = (&self.from.stashes, &self.to.stashes);
        // From the oldest, so that the numbers of those yet to go stay the same.
        for (place, _) in from.iter().enumerate().filter(|(_, stash)| !to.contains(stash)) {
            let entry = format!("{STASH}@{{{}}}", from.len() - 1 - place);
            self.repository
                .command(&["reflog", "delete", "--updateref", "--rewrite", &entry])
                .run()?;
        }
        if to.is_empty() && !from.is_empty() {
            self.repository.command(&["update-ref", "-d", STASH]).run()?;
        }
        for stash in to.iter().filter(|stash| !from.contains(stash)) {
            let message = if stash.message.is_empty() { b"usrun" } else { &stash.message[..] };
            let command = self.repository.command(&["update-ref", "--create-reflog", "-m"]);
            command.arg(message).args([STASH, &stash.id]).run()?;
        }
        Ok(())
    }

    fn write_settings(&self) -> Outcome<()> {
        let file = self.repository.git_dir.join("config");
        let config = |action| {
            self.repository.git.command(&["config", "--file"]).path(&file).args([action, "--"])
        };
        for key in state::differing(&self.from.settings, &self.to.settings) {
            if self.from.settings.contains_key(key) {
                config("--unset-all").arg(key).run()?;
            }
            for value in self.to.settings.get(key).into_iter().flatten() {
                config("--add").args([key, value]).run()?;
            }
        }
        Ok(())
    }

    /// Makes a worktree's record, and returns its checkout.
    fn add_worktree(&self, scratch: &Scratch, name: &BString, to: &Checkout) -> Outcome<Checkout> {
        let refused = |problem| Failure::Refused(format!("the worktree {name} {problem}"));
        let commit = to.commit.as_ref().ok_or_else(|| refused("has no commit yet"))?;
        let args = ["worktree", "add", "-q", "--no-checkout", "--detach", "--"];
        self.repository
            .command(&args)
            .path(&scratch.folder()?.join(as_path(name)))
            .arg(commit)
            .run()?;
        let head = self.repository.worktree(name).command(&["rev-parse", "HEAD"]).line();
        head.map_err(|_| refused("has a name that git would not give it"))?;
        let (head, index) = (Target::Object(commit.clone()), Index::of(self.format.empty_tree()));
        Ok(Checkout { head, index, ..to.clone() })
    }

    fn write_head(&self, name: &BString, from: &Checkout, to: &Checkout) -> Outcome<()> {
        let worktree = self.repository.worktree(name);
        match &to.head {
            _ if from.head == to.head => return Ok(()),
            Target::Ref(branch) => worktree
                .command(&["symbolic-ref"])
                .args(self.reflog_options())
                .arg("HEAD")
                .arg(branch),
            Target::Object(id) => worktree
                .command(&["update-ref", "--no-deref"])
                .args(self.reflog_options())
                .args(["HEAD", id]),
        }
        .run()
    }

    /// Changes only the entries that differ, so that the others keep their flags and file status.
    fn write_index(&self, name: &BString, from: &Index, to: &Index) -> Outcome<()> {
        let worktree = self.repository.worktree(name);
        let diff = worktree.diff(&from.tree, &to.tree)?;
        let unmerged: BTreeSet<&[u8]> =
            from.unmerged_paths().into_iter().chain(to.unmerged_paths()).collect();
        let removed =
            diff.iter().filter(|(_, [_, after])| after.is_none()).map(|(path, _)| &path[..]);
        let mut lines: Vec<Vec<u8>> =
            removed.chain(unmerged).map(|path| index_line(path, None, self.format)).collect();
        let written = || diff.iter().filter(|(_, [_, after])| after.is_some());
        lines.extend(
            written().map(|(path, [_, after])| index_line(path, after.as_ref(), self.format)),
        );
        lines.extend(to.unmerged.iter().map(|line| line.to_vec()));

        let top = self.tops.get(name).and_then(Option::as_deref);
        // Git looks at the files that were saved in the same instant as the old index.
        let present =
            top.map(as_path).filter(|top| top.is_dir() && self.from.checkouts.contains_key(name));
        let command = |args| {
            let command = worktree.command(args);
            if let Some(top) = present.filter(|_| self.message.is_some()) {
                command.work_tree(top)
            } else {
                command
            }
        };
        command(&["update-index", "-z", "--index-info"]).input(lines, "\0").run()?;
        if let Some(top) = top.filter(|_| matches!(worktree.is_sparse(), Ok(true))) {
            let absent = written()
                .map(|(path, _)| path)
                .filter(|path| !(self.is_checked_out)(&join(top, path)));
            command(&["update-index", "-z", "--skip-worktree", "--stdin"])
                .input(absent, "\0")
                .run()?;
        }
        Ok(())
    }
}

impl Repository<'_> {
    pub fn is_sparse(&self) -> Outcome<bool> {
        Ok(self
            .command(&["config", "--bool", "core.sparseCheckout"])
            .attempt()?
            .stdout
            .trim_ascii()
            == b"true")
    }
}

impl Crossing<'_> {
    /// Has git write the next state, and adds the files that it does not write itself.
    pub fn write(&mut self) -> Outcome<()> {
        self.pack_for_host()?;
        self.add_lfs_objects()?;
        let (overlay, differences) = (self.context.overlay, self.context.differences);
        let followed: BTreeSet<&[u8]> = self.plan.followed.iter().map(Vec::as_slice).collect();
        let is_checked_out = |path: &[u8]| {
            overlay.item_at(path).is_some()
                || followed.contains(path)
                || crate::compare::position(differences, path).is_some()
        };
        let (from, to, tops) = (&self.host, &self.next, &self.tops);
        let message = (!self.is_new()).then_some("usrun: commit");
        let (repository, format) = (&self.repository, self.format);
        Transition { repository, format, from, to, tops, message, is_checked_out: &is_checked_out }
            .run(self.scratch)?;
        for name in self.plan.new_worktrees.clone() {
            let top = self.tops[&name].clone().unwrap_or_default();
            let file = super::worktree_dir(Path::new(""), &name).join("gitdir");
            self.write_file(vfs::bytes_path::as_bytes(&file), [&top[..], b"/.git\n"].concat());
        }
        if self.is_new() {
            self.remark(RemarkKind::Landed, "a new repository");
        }
        self.plan.crossed = Crossed::new(self);
        Ok(())
    }
}
