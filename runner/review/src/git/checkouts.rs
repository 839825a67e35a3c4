//! Deciding what each worktree's HEAD and index become.

use std::collections::BTreeSet;

use bstr::BString;
use vfs::bytes_path::{as_bytes, as_path, join};

use super::crossing::Crossing;
use super::export::operation;
use super::found::project_git_dir;
use super::refs::{Joined, replayed, title};
use super::screen::Held;
use super::state::{Checkout, Id, Index, Target, assign};
use super::trees::{Merged, index_line};
use super::{Outcome, Remark, RemarkKind, some_of, worktree_dir};
use crate::{CommitOptions, repository};

/// Whether two HEADs are on the same branch, or both on none.
fn is_same_place(one: &Checkout, other: &Checkout) -> bool {
    one.head.name() == other.head.name()
}

fn place(checkout: &Checkout) -> String {
    place_of(checkout.head.name().map_or(b"HEAD", |name| name))
}

fn place_of(name: &[u8]) -> String {
    if name == b"HEAD" { "a detached HEAD".to_owned() } else { title(name) }
}

/// Says so if the user has checked out another branch since the overlay was made.
pub fn note_switch(view: &vfs::View, options: &CommitOptions) -> Option<Remark> {
    let from = options.started_on.as_ref()?;
    let to = repository::checked_out(&view.project, options.guard.is_users_project)
        .filter(|to| to != from)?;
    let text = format!("you have changed from {} to {}", place_of(from), place_of(&to));
    Some(Remark::new(&project_git_dir(view)?, RemarkKind::Notice, text))
}

impl Crossing<'_> {
    fn hosts_operation(&self, name: &BString) -> Option<&'static str> {
        let own_dir = worktree_dir(as_path(&self.found.git_dir), name);
        operation(|file| own_dir.join(file).exists())
    }

    /// A rebase fails at its end if its branch has moved, unless it is the guest that ends it.
    pub fn find_rebases(&mut self) {
        for name in self.tops.keys() {
            let is_finished = self.host.checkouts.get(name) == self.base.checkouts.get(name)
                && !self.export.operations.contains_key(name)
                && !self.found.operation_files(self.context.differences, name).is_empty();
            if let Some(branch) = self.found.branch_being_rebased(name).filter(|_| !is_finished) {
                self.busy.insert(branch, "you are rebasing it".to_owned());
            }
        }
    }

    pub fn plan_checkouts(&mut self) -> Outcome<()> {
        for name in self.tops.keys().cloned().collect::<Vec<_>>() {
            match (self.guest.checkouts.get(&name), self.host.checkouts.get(&name).cloned()) {
                (Some(guest), Some(host)) if !self.is_new() => {
                    self.plan_shared(&name, guest, &host)?
                }
                (Some(guest), _) => self.plan_new(&name, guest)?,
                (None, Some(host)) => self.follow(&name, &host)?,
                (None, None) => {}
            }
        }
        if !self.found.stray_worktrees.is_empty() {
            let names = some_of(&self.found.stray_worktrees);
            let text = format!(
                "these worktrees lie outside the project, so only their branches cross: {names}"
            );
            self.remark(RemarkKind::Left, text);
        }
        Ok(())
    }

    /// " in lib/", unless the worktree is the project.
    pub fn location(&self, name: &BString) -> String {
        let project = as_bytes(&self.context.overlay.view.project);
        let top = self.tops.get(name).and_then(Option::as_deref).filter(|&top| top != project);
        top.map(|top| format!(" in {}", self.display(top))).unwrap_or_default()
    }

    fn leave_checkout(&mut self, name: &BString) {
        assign(&mut self.plan.note.checkouts, name, self.base.checkouts.get(name));
    }

    /// Says so if the guest is in the middle of something that the host's worktree is not.
    fn is_half_done(&mut self, name: &BString, guest: &Checkout, host: Option<&Checkout>) -> bool {
        let is_written = |&index: &usize| self.context.differences[index].new.is_some();
        let is_own = self.hosts_operation(name).is_none()
            || self.found.operation_files(self.context.differences, name).iter().any(is_written);
        let is_inherited = |line| host.is_some_and(|host| host.index.unmerged.contains(line));
        let operation = self.export.operations.get(name).copied().filter(|_| is_own);
        let operation =
            operation.or((!guest.index.unmerged.iter().all(is_inherited)).then_some("merge"));
        let Some(operation) = operation else { return false };
        let text = format!(
            "a half-done {operation}{} stays behind; resume the overlay to finish it",
            self.location(name)
        );
        self.remark(RemarkKind::Left, text);
        true
    }

    /// Whether the commit that the guest has checked out is not crossing.
    fn is_waiting(&mut self, name: &BString, guest: &Checkout) -> bool {
        match (&guest.head, &guest.commit) {
            (Target::Ref(branch), _) if !branch.starts_with(b"refs/heads/") => {
                self.remark(
                    RemarkKind::Left,
                    format!("HEAD{} names no branch, and stays behind", self.location(name)),
                );
                true
            }
            (Target::Ref(branch), _) => {
                self.plan.note.refs.get(branch) != self.guest.refs.get(branch)
            }
            (_, commit) => commit
                .as_ref()
                .is_some_and(|it| self.waits(&format!("HEAD{}", self.location(name)), it)),
        }
    }

    /// The guest's checkout, with nothing staged if that holds a path that has not been named.
    fn screened(
        &mut self,
        name: &BString,
        guest: &Checkout,
        base: Option<&Checkout>,
    ) -> Outcome<Checkout> {
        let inherited =
            base.map(|base| self.repository.diff(&base.tree, &base.index.tree)).transpose()?;
        let staged = self.repository.diff(&guest.tree, &guest.index.tree)?.into_iter();
        let own = staged
            .filter(|(path, pair)| inherited.as_ref().and_then(|it| it.get(path)) != Some(pair));
        let entries: Vec<_> = own.map(|(path, [_, entry])| (path, entry)).collect();
        let held: Held =
            self.held_among(&entries)?.into_iter().map(|(_, path, hold)| (path, hold)).collect();
        let what = format!("what is staged{}", self.location(name));
        if held.is_empty() {
            return Ok(guest.clone());
        } else if self.is_new() && !held.values().any(|hold| !hold.can_be_released()) {
            self.remark(
                RemarkKind::Notice,
                format!("worth a look: {what} changes {}", self.describe(&held)),
            );
            return Ok(guest.clone());
        }
        let text = format!("{what} waits until you name what it changes: {}", self.describe(&held));
        self.remark(RemarkKind::Blocked, text);
        let unmoved = base.filter(|base| base.tree == guest.tree);
        let index =
            unmoved.map_or_else(|| Index::of(guest.tree.clone()), |base| base.index.clone());
        let checkout = Checkout { index, ..guest.clone() };
        self.plan.note.checkouts.insert(name.clone(), checkout.clone());
        Ok(checkout)
    }

    /// A checkout that the guest made. Its files are the guest's, so it starts as the guest's.
    fn plan_new(&mut self, name: &BString, guest: &Checkout) -> Outcome<()> {
        let pointer = self.found.worktrees.get(name).and_then(|worktree| worktree.pointer);
        if pointer.is_some_and(|pointer| !(self.context.is_asked)(pointer)) {
            let text = format!(
                "the worktree{} stays behind until you name its folder",
                self.location(name)
            );
            self.remark(RemarkKind::Left, text);
            self.leave_checkout(name);
            return Ok(());
        } else if self.is_waiting(name, guest) {
            self.leave_checkout(name);
            return Ok(());
        }
        let mut next = self.screened(name, guest, None)?;
        if self.is_half_done(name, guest, None) {
            next.index = Index::of(next.tree.clone());
            self.plan.note.checkouts.insert(name.clone(), next.clone());
        }
        if let (Some(branch), Some(commit)) =
            (guest.head.name().filter(|_| pointer.is_some()), &guest.commit)
        {
            let is_taken = self.busy.contains_key(branch)
                || self.next.checkouts.values().any(|it| it.head == guest.head);
            if is_taken || self.next.refs.get(branch).and_then(Target::id) != Some(commit) {
                let text = format!(
                    "HEAD{} is detached, as you have used {} too",
                    self.location(name),
                    title(branch)
                );
                self.remark(RemarkKind::Notice, text);
                next.head = Target::Object(commit.clone());
            }
        }
        if pointer.is_some() {
            self.remark(RemarkKind::Landed, format!("a new worktree{}", self.location(name)));
            self.plan.new_worktrees.push(name.clone());
        }
        self.next.checkouts.insert(name.clone(), next);
        Ok(())
    }

    fn plan_shared(&mut self, name: &BString, guest: &Checkout, host: &Checkout) -> Outcome<()> {
        // Without a base, the guest counts as having started on the branch that it is on.
        let unknown =
            || Checkout { commit: None, index: Index::of(guest.tree.clone()), ..guest.clone() };
        let base = self.base.checkouts.get(name).cloned().unwrap_or_else(unknown);
        if !is_same_place(host, &base) {
            let (from, to) = (place(&base), place(host));
            self.remark(
                RemarkKind::Notice,
                format!("you have changed from {from} to {to}{}", self.location(name)),
            );
        }
        let is_half_done = self.is_half_done(name, guest, Some(host));
        if is_half_done || *guest != base && self.is_waiting(name, guest) {
            self.leave_checkout(name);
            if is_half_done {
                self.withhold_tracked(name, &base, guest)?;
            } else if !is_same_place(guest, host) {
                self.withhold(name, &base.tree, &guest.tree)?;
            }
            return self.follow(name, host);
        }
        let operation_files = self.found.operation_files(self.context.differences, name);
        if *host == base && !self.export.operations.contains_key(name) {
            let is_removal = |&index: &usize| self.context.differences[index].new.is_none();
            self.plan.finished.extend(operation_files.into_iter().filter(is_removal));
        }
        if *guest == base {
            self.take_merged(name, [&base, guest, host], &host.index.tree)?;
            return self.follow(name, host);
        }
        let Some((head, commit)) = self.next_head(name, &base, guest, host)? else {
            return self.plan_elsewhere(name, &base, guest, host);
        };
        let guest = self.screened(name, guest, Some(&base))?;
        let mut next = match commit == guest.commit {
            true => Checkout { head, ..guest.clone() },
            false => self.repository.clean_checkout(head, commit, self.format)?,
        };
        if *host != base || next.tree != guest.tree {
            let is_busy = self.hosts_operation(name).is_some() || !host.index.unmerged.is_empty();
            if is_busy && !self.is_forced() {
                self.conflict(as_bytes(&worktree_dir("".as_ref(), name).join("index")));
            } else if let Some(operation) = self.hosts_operation(name) {
                let text = format!(
                    "your {operation}{} is still open, over the guest's work",
                    self.location(name)
                );
                self.remark(RemarkKind::Notice, text);
            }
            self.find_edits_ahead(name, &base, &guest)?;
            let merged = self.merge_indexes(&base, &guest, host, &next.tree)?;
            if let Ok(tree) = &merged {
                self.take_merged(name, [&base, &guest, host], tree)?;
            }
            next.index = Index::of(self.settle_index(name, merged, host, &next.tree)?);
        }
        if !is_same_place(&next, host) {
            self.remark(
                RemarkKind::Landed,
                format!("{} is checked out{}", place(&next), self.location(name)),
            );
        }
        self.displaced.extend(host.head.id().map(|id| ("HEAD".into(), id.clone())));
        self.next.checkouts.insert(name.clone(), next);
        Ok(())
    }

    /// The host's next HEAD and its commit, if that carries the guest's checkout.
    fn next_head(
        &mut self,
        name: &BString,
        base: &Checkout,
        guest: &Checkout,
        host: &Checkout,
    ) -> Outcome<Option<(Target, Option<Id>)>> {
        let is_unmoved = (&host.head, &host.commit) == (&base.head, &base.commit);
        let Target::Ref(branch) = &guest.head else {
            let joined = match (&base.head, &host.head, &guest.commit) {
                _ if is_unmoved || host.head == guest.head => {
                    return Ok(Some((guest.head.clone(), guest.commit.clone())));
                }
                (Target::Object(base), Target::Object(host), Some(guest))
                    if self.repository.is_ancestor(base, host)?
                        && self.repository.is_ancestor(base, guest)? =>
                {
                    self.join(Some(base), host, guest)?
                }
                _ => Joined::Conflict(Vec::new()),
            };
            return Ok(match joined {
                Joined::Same => Some((host.head.clone(), host.commit.clone())),
                Joined::Moved(tip, replay) => {
                    let text =
                        replay.map(|it| format!("HEAD{}: {}", self.location(name), replayed(&it)));
                    text.into_iter().for_each(|text| self.remark(RemarkKind::Landed, text));
                    Some((Target::Object(tip.clone()), Some(tip)))
                }
                Joined::Conflict(_) => None,
            });
        };
        let commit = self.next.refs.get(branch).and_then(Target::id).cloned();
        let is_taken = self.busy.contains_key(branch)
            || self.next.checkouts.values().any(|it| it.head == guest.head);
        let may_switch = is_unmoved && commit == guest.commit && !is_taken;
        Ok((host.head == guest.head || may_switch).then(|| (guest.head.clone(), commit)))
    }

    /// The host's index with both sides' staged edits, over the new commit's tree `onto`.
    fn merge_indexes(
        &self,
        base: &Checkout,
        guest: &Checkout,
        host: &Checkout,
        onto: &Id,
    ) -> Outcome<Merged<Id>> {
        let repository = &self.repository;
        let [inherited, guests, hosts] =
            [base, guest, host].map(|it| repository.diff(&it.tree, &it.index.tree));
        let (inherited, guests, hosts) = (inherited?, guests?, hosts?);
        // What was staged before the guest started belongs to the side that has touched it since.
        let (mut not_guests, mut not_hosts) = (Vec::new(), Vec::new());
        for (path, pair) in &inherited {
            let unstage = index_line(path, pair[0].as_ref(), self.format);
            if guests.get(path) == Some(pair) {
                not_guests.push(unstage);
            } else if hosts.get(path) == Some(pair) {
                not_hosts.push(unstage);
            }
        }
        let hosts = repository.edit_tree(self.scratch, &host.index.tree, &not_hosts)?;
        let guests = repository.edit_tree(self.scratch, &guest.index.tree, &not_guests)?;
        let merged = match repository.merge_trees(&host.tree, &hosts, onto)? {
            Ok(carried) => repository.merge_trees(&guest.tree, &carried, &guests)?,
            conflict => conflict,
        };
        // Where both have taken an inherited edit further, it is no conflict of theirs.
        if merged.is_err() && !inherited.is_empty() && host.tree != guest.tree {
            let direct =
                repository.merge_trees(&base.index.tree, &host.index.tree, &guest.index.tree)?;
            return Ok(direct.or(merged));
        }
        Ok(merged)
    }

    /// The merged index. In a conflict that is forced, nothing is staged and a ref keeps what was.
    pub fn settle_index(
        &mut self,
        name: &BString,
        merged: Merged<Id>,
        host: &Checkout,
        onto: &Id,
    ) -> Outcome<Id> {
        match merged {
            Ok(tree) => return Ok(tree),
            Err(_) if self.is_forced() && host.index.tree == host.tree => {}
            Err(_) if self.is_forced() => {
                let parents: Vec<&Id> = host.commit.iter().collect();
                let commit = self.repository.commit(
                    &host.index.tree,
                    &parents,
                    "What was staged before a forced commit",
                )?;
                let text = format!(
                    "what you had staged{} is kept as {}",
                    self.location(name),
                    self.keep(b"index", &commit)
                );
                self.remark(RemarkKind::Notice, text);
            }
            Err(paths) => match self.tops[name].clone().filter(|_| !paths.is_empty()) {
                Some(top) => paths.iter().for_each(|path| self.conflict_at(&join(&top, path))),
                None => self.conflict(as_bytes(&worktree_dir("".as_ref(), name).join("index"))),
            },
        }
        Ok(onto.clone())
    }

    /// The user's checkout stays where it is, so the guest's commits reach only their branch.
    fn plan_elsewhere(
        &mut self,
        name: &BString,
        base: &Checkout,
        guest: &Checkout,
        host: &Checkout,
    ) -> Outcome<()> {
        let holder = match &guest.head {
            Target::Ref(branch) => title(branch),
            Target::Object(commit) => self.keep(b"HEAD", commit).to_string(),
        };
        let text = format!(
            "the guest worked on {holder}, and {} stays checked out{}",
            place(host),
            self.location(name)
        );
        self.remark(RemarkKind::Notice, text);
        let edited = some_of(self.leave_committed(name, [base, guest, host])?);
        if !edited.is_empty() {
            let text = format!(
                "these uncommitted edits build on {holder}; check that out and commit again: {edited}"
            );
            self.remark(RemarkKind::Left, text);
            self.leave_checkout(name);
        }

        let inherited = self.repository.diff(&base.tree, &base.index.tree)?;
        let staged = self.repository.diff(&guest.tree, &guest.index.tree)?;
        let own: BTreeSet<&BString> = staged
            .iter()
            .filter(|(path, pair)| inherited.get(*path) != Some(pair))
            .map(|it| it.0)
            .collect();
        if !self.are_in_work_tree(name, &own, &staged)? {
            self.remark(
                RemarkKind::Left,
                format!("what the guest staged{} stays behind", self.location(name)),
            );
            self.leave_checkout(name);
        }
        self.follow(name, host)
    }
}
