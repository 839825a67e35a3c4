//! One repository on its way to the host: the three states, and the one that is being decided.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use bstr::BString;
use vfs::bytes_path::{as_bytes, as_path, below, join};

use super::export::Export;
use super::found::{Found, Presence};
use super::install::Edit;
use super::sandbox::Repository;
use super::scratch::Scratch;
use super::screen::Screen;
use super::state::{Checkout, Format, Id, State, Target, value};
use super::undo::Crossed;
use super::writer::{Opened, Writer};
use super::{Failure, Outcome, Remark, RemarkKind};
use crate::compare::Difference;
use crate::request::Request;
use crate::{Conflict, ConflictReason, Overlay};

/// What all the repositories of one commit share.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub overlay: &'a Overlay,
    pub differences: &'a [Difference],
    pub request: &'a Request<'a>,
    /// Whether the user asked for a difference, and it is not held.
    pub is_asked: &'a dyn Fn(usize) -> bool,
    pub is_gits: &'a dyn Fn(usize) -> bool,
    /// Only conflicts and remarks are wanted.
    pub is_rehearsal: bool,
}

/// What a crossing has decided.
#[derive(Default)]
pub struct Plan {
    /// Where the repository lies in the writer.
    pub at: Vec<u8>,
    pub remarks: Vec<Remark>,
    pub conflicts: Vec<Conflict>,
    /// The guest's state, but for what stays behind, which is as it was in the base.
    pub note: State,
    pub base_checkouts: BTreeMap<BString, Checkout>,
    /// Differences in work trees whose content is safe on a branch that is not checked out.
    pub committed_elsewhere: Vec<usize>,
    /// Those that belong to work that stays behind.
    pub withheld: Vec<usize>,
    /// Those that git's merge has settled.
    pub superseded: Vec<usize>,
    /// Those that are no conflict, as the host's file is what the guest had committed there.
    pub ahead: Vec<usize>,
    /// The submodules' commits that the guest's commits and indexes name.
    pub gitlinks: BTreeSet<Id>,
    /// Removals of the files of an operation that the guest finished for the user.
    pub finished: Vec<usize>,
    /// The files that git has checked out in the writer.
    pub followed: Vec<Vec<u8>>,
    /// The linked worktrees that it makes.
    pub new_worktrees: Vec<BString>,
    /// Named paths that let a ref or an index cross.
    pub released: Vec<PathBuf>,
    /// Edits that git does not make itself.
    pub edits: Vec<Edit>,
    pub is_config_held: bool,
    /// Whether anything but settings stays behind.
    pub is_partial: bool,
    pub crossed: Crossed,
}

pub struct Crossing<'a> {
    pub context: Context<'a>,
    pub found: &'a Found,
    pub scratch: &'a Scratch,
    pub repository: Repository<'a>,
    pub format: Format,
    pub export: &'a Export<'a>,
    pub base: State,
    pub guest: &'a State,
    pub host: State,
    /// What the host's repository is to become.
    pub next: State,
    /// The worktrees whose checkouts may cross, and their tops where those are known.
    pub tops: BTreeMap<BString, Option<Vec<u8>>>,
    /// Branches that must not move, and why.
    pub busy: BTreeMap<BString, String>,
    pub screen: Screen,
    /// The user's commits that need a ref if no other reaches them afterwards, and their old names.
    pub displaced: Vec<(BString, Id)>,
    /// The guest's new shallow boundaries.
    pub boundaries: BTreeSet<Id>,
    /// The commits of this repository that those crossed before it name as a submodule's.
    pub linked: BTreeSet<Id>,
    pub plan: Plan,
}

impl<'a> Crossing<'a> {
    pub fn open(
        context: Context<'a>,
        found: &'a Found,
        export: &'a Export<'a>,
        scratch: &'a Scratch,
        writer: &'a Writer,
        gitlinks: &BTreeSet<Id>,
    ) -> Outcome<Crossing<'a>> {
        let is_new = found.presence == Presence::New;
        let at = if is_new { scratch.path() } else { as_path(&found.git_dir).to_owned() };
        if is_new {
            let storage = if export.format.is_reftable { "reftable" } else { "files" };
            (writer.git.command(&[
                "init",
                "-q",
                "--bare",
                "--object-format",
                export.format.hash(),
            ]))
            .variable("GIT_DEFAULT_REF_FORMAT", storage)
            .path(&at)
            .run()?;
        }
        let hosts = found.worktrees.iter().filter(|(_, it)| it.pointer.is_none());
        let Opened { repository, state: host, details, format } =
            writer.open(scratch, &at, hosts.map(|(name, _)| name))?;
        if format.is_sha256 != export.format.is_sha256 {
            return Err(Failure::Refused("it names objects by another hash than yours".to_owned()));
        }

        let Context { overlay, differences, .. } = context;
        let project = as_bytes(&overlay.view.project);
        let mut tops: BTreeMap<BString, _> =
            found.worktrees.iter().map(|(name, it)| (name.clone(), Some(it.top.clone()))).collect();
        let settings = if is_new { &export.guest.settings } else { &host.settings };
        let main = found.main_top(overlay, differences, &host.settings);
        let main = main.filter(|_| value(settings, "core.bare") != Some(b"true"));
        // The main checkout of a project that is a linked worktree is not the guest's.
        let is_beside =
            |top: &Vec<u8>| below(top, project).is_none() && overlay.is_in_project(found);
        if !main.as_ref().is_some_and(is_beside) {
            tops.insert(BString::default(), main);
        }

        let mut busy = BTreeMap::new();
        for (branch, top) in details.checked_out {
            let is_ours =
                |name| host.checkouts.get(name).and_then(|it| it.head.name()) == Some(&branch);
            let dot_git = join(&top, b".git");
            let is_gone = match below(&top, project) {
                Some(_) => overlay.item_at(&dot_git).is_none(),
                None => !as_path(&top).exists(),
            };
            if !tops.keys().any(is_ours) && !is_gone {
                busy.insert(branch, format!("it is checked out in {top}"));
            }
        }
        let base = if is_new { host.clone() } else { export.base.clone() };
        let plan = Plan {
            at: as_bytes(&at).to_vec(),
            note: export.guest.clone(),
            base_checkouts: base.checkouts.clone(),
            ..Plan::default()
        };
        let linked = export.repository.resolve(gitlinks)?.into_iter().flatten();
        let linked = linked.filter(|(_, kind)| kind == "commit").map(|(id, _)| id).collect();
        let (guest, next) = (&export.guest, host.clone());
        let (screen, displaced, boundaries) = Default::default();
        Ok(Crossing {
            context,
            found,
            scratch,
            repository,
            format,
            export,
            base,
            guest,
            host,
            next,
            tops,
            busy,
            screen,
            displaced,
            boundaries,
            linked,
            plan,
        })
    }

    /// Decides what crosses, and has git write it in the writer.
    pub fn run(mut self) -> Outcome<Plan> {
        self.import()?;
        if let Some(branch) = &self.context.request.options.branch {
            self.plan_branch(branch)?;
        } else {
            self.screen_commits(None)?;
            self.find_rebases();
            self.plan_refs()?;
            self.plan_stashes()?;
            self.plan_checkouts()?;
            self.keep_displaced()?;
            self.keep_linked()?;
            self.plan_settings()?;
        }
        if self.plan.conflicts.is_empty() && !self.context.is_rehearsal {
            self.write()?;
        }
        Ok(self.plan)
    }

    pub fn is_new(&self) -> bool {
        self.found.presence == Presence::New
    }

    pub fn is_forced(&self) -> bool {
        self.context.request.options.force
    }

    pub fn remark(&mut self, kind: RemarkKind, text: impl Into<String>) {
        self.plan.is_partial |= kind >= RemarkKind::Left;
        self.plan.remarks.push(Remark::new(&self.found.git_dir, kind, text));
    }

    /// Notes a conflict at a path in the git folder.
    pub fn conflict(&mut self, relative: &[u8]) {
        self.conflict_at(&join(&self.found.git_dir, relative));
    }

    pub fn conflict_at(&mut self, path: &[u8]) {
        let conflict = Conflict { path: as_path(path).to_owned(), reason: ConflictReason::Changed };
        self.plan.conflicts.push(conflict);
    }

    /// The objects that the host's refs and HEADs name. It has all that they lead to.
    pub fn known(&self) -> BTreeSet<Id> {
        let heads = self.host.checkouts.values().flat_map(|checkout| &checkout.commit);
        let stashes = self.host.stashes.iter().map(|stash| &stash.id);
        self.host
            .refs
            .values()
            .filter_map(Target::id)
            .chain(heads)
            .chain(stashes)
            .cloned()
            .collect()
    }

    /// A path as a remark names it.
    pub fn display(&self, path: &[u8]) -> String {
        let relative = below(path, as_bytes(&self.context.overlay.view.project));
        super::state::text(relative.filter(|rest| !rest.is_empty()).unwrap_or(path))
    }
}
