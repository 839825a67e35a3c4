//! What a guest has done in its repositories, read without looking at the host's state.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use vfs::bytes_path::{as_bytes, as_path, below};

use super::export::{Export, Source};
use super::found::{Found, Part, Presence, Repositories};
use super::sandbox::{Git, Launcher, fields};
use super::scratch::Scratch;
use super::state::{self, Target, text};
use super::{Failure, Outcome, settings, unless_fatal};
use crate::compare::Difference;
use crate::{ChangeSet, Hold, Overlay, Result};

/// How many of one repository's new commits are listed. They are the newest.
const MOST_COMMITS: &str = "--max-count=1000";
/// How many repositories one command reads. The rest wait for the next.
const MOST_REPOSITORIES: usize = 256;

/// A commit that the guest made or fetched, and that a branch, a tag or a HEAD of its leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GitCommit {
    /// The repository's git folder.
    pub git_dir: PathBuf,
    /// Its name, in hexadecimal.
    pub id: String,
    /// The first line of its message, unescaped.
    pub subject: String,
}

/// The sandbox in which git reads what a guest wrote. It starts when it is first needed.
pub struct Reader<'a> {
    overlay: &'a Overlay,
    differences: &'a [Difference],
    repositories: &'a Repositories,
    git: OnceCell<std::result::Result<Git, String>>,
    scratch: OnceCell<Scratch>,
    count: std::cell::Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(
        overlay: &'a Overlay,
        differences: &'a [Difference],
        repositories: &'a Repositories,
    ) -> Reader<'a> {
        let (git, scratch, count) = Default::default();
        Reader { overlay, differences, repositories, git, scratch, count }
    }

    pub fn launcher(&self) -> Outcome<&'a dyn Launcher> {
        self.overlay.launcher.as_deref().ok_or_else(Failure::no_sentry)
    }

    pub fn scratch(&self) -> Outcome<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let scratch = Scratch::new()?;
        Ok(self.scratch.get_or_init(|| scratch))
    }

    /// Ends the sandbox, and keeps the files that were made for the commit.
    pub fn into_scratch(self) -> Option<Scratch> {
        self.scratch.into_inner()
    }

    pub fn read(&self, found: &Found) -> Outcome<Export<'_>> {
        if self.count.replace(self.count.get() + 1) >= MOST_REPOSITORIES {
            let reason = format!("one commit takes {MOST_REPOSITORIES} repositories; commit again");
            return Err(Failure::Refused(reason));
        }
        let (launcher, scratch) = (self.launcher()?, self.scratch()?);
        if self.git.get().is_none() {
            let shared = self.repositories.all.iter().filter(|it| it.presence == Presence::Shared);
            let shared: Vec<&Path> = shared.map(|found| as_path(&found.git_dir)).collect();
            let git = scratch.launch(launcher, Some(&self.overlay.contents.path), &shared);
            let git = unless_fatal(git).map_err(Failure::Fatal)?;
            self.git.get_or_init(|| git);
        }
        let git = self.git.get().expect("it was set above").as_ref();
        let git = git.map_err(|reason| Failure::Refused(reason.clone()))?;
        Source::new(self.overlay, self.differences, found)?.read(git, scratch)
    }
}

impl Export<'_> {
    /// The commits that the guest's refs reach and its first ones did not, the oldest first.
    fn new_commits(&self, found: &Found) -> Outcome<Vec<GitCommit>> {
        let is_listed =
            |name: &[u8]| name.starts_with(b"refs/heads/") || name.starts_with(b"refs/tags/");
        let changed =
            state::differing(&self.base.refs, &self.guest.refs).filter(|it| is_listed(it));
        let tips = changed.filter_map(|name| self.guest.refs.get(name)?.id());
        let tips = tips.chain(self.guest.checkouts.values().flat_map(|it| &it.commit));
        // A clone's history is not the guest's work.
        let fetched = (self.guest.refs.iter()).filter(|(name, _)| {
            found.presence == Presence::New && name.starts_with(b"refs/remotes/")
        });
        let old = self.base.refs.iter().chain(fetched).filter_map(|(_, target)| Target::id(target));
        let old = old.chain(self.base.checkouts.values().flat_map(|it| &it.commit));
        let revisions: Vec<String> = tips.cloned().chain(old.map(|id| format!("^{id}"))).collect();
        let args = ["rev-list", "--ignore-missing", "--topo-order", "--reverse", MOST_COMMITS];
        let format = ["--no-commit-header", "--format=%H %<(400,trunc)%s%x00", "--stdin"];
        let output = self.repository.command(&args).args(format).input(revisions, "\n").output()?;
        let commit = |line: &[u8]| {
            let (id, subject) = line.trim_ascii_start().split_once_str(" ")?;
            let git_dir = as_path(&found.git_dir).to_owned();
            Some(GitCommit {
                git_dir,
                id: state::id(id).ok()?,
                subject: text(subject.trim_ascii_end()),
            })
        };
        Ok(fields(&output).filter_map(commit).collect())
    }
}

impl Overlay {
    /// Takes out of the changes what means nothing to git, such as a refreshed index, holds the
    /// configs that may name a command, and adds the guest's commits.
    pub(crate) fn inspect_git(
        &self,
        differences: &[Difference],
        repositories: &Repositories,
        all: &mut ChangeSet,
    ) {
        let reader = Reader::new(self, differences, repositories);
        let mut is_void = vec![false; differences.len()];
        let mut is_held = vec![false; differences.len()];
        all.may_conflict |= repositories.all.iter().any(|found| !found.can_cross());
        for found in repositories.all.iter().filter(|found| found.can_cross()) {
            let (mut has_news, mut has_settings, mut is_risky) = (false, false, false);
            if found.may_have_news(self, differences) {
                if !self.is_in_project(found) {
                    continue;
                }
                let read = reader
                    .read(found)
                    .and_then(|it| {
                        Ok((it.new_commits(found)?, self.newly_tracked(found, &it)?, it))
                    })
                    .inspect_err(|error| tracing::debug!(?error));
                let Ok((commits, tracked, export)) = read else {
                    all.may_conflict = true;
                    continue;
                };
                all.commits.extend(commits);
                all.newly_tracked.extend(tracked);
                has_news = export.has_news();
                has_settings = export.base.settings != export.guest.settings;
                is_risky = settings::any_held(&export, found, differences);
            }
            all.may_conflict |= (has_news || has_settings || found.may_have_reverted(self))
                && found.presence == Presence::Shared;
            for &(index, part) in &found.members {
                is_held[index] = part == Part::Config && is_risky;
                is_void[index] = match part {
                    Part::Data | Part::Operation => !has_news,
                    Part::Config => !has_settings,
                    _ => false,
                };
            }
        }
        all.changes.retain(|change| !is_void[change.difference]);
        for change in all.changes.iter_mut().filter(|change| is_held[change.difference]) {
            change.hold.get_or_insert(Hold::GitCommandSetting);
        }
    }

    fn newly_tracked(&self, found: &Found, export: &Export) -> Outcome<Vec<PathBuf>> {
        let project = &self.view.project;
        let linked = found.worktrees.iter().find(|(_, worktree)| worktree.top == as_bytes(project));
        let name = linked.map_or(&b""[..], |(name, _)| name);
        let [base, guest] = [&export.base, &export.guest].map(|it| it.checkouts.get(name));
        let Some((base, guest)) = base.zip(guest).filter(|_| found.is_projects) else {
            return Ok(Vec::new());
        };
        let diff = export.repository.diff(&base.index.tree, &guest.index.tree)?.into_iter();
        Ok(diff
            .filter(|(_, [before, _])| before.is_none())
            .map(|(path, _)| project.join(as_path(&path)))
            .collect())
    }

    pub(super) fn is_in_project(&self, found: &Found) -> bool {
        let project = as_bytes(&self.view.project);
        found.is_projects
            || below(&found.git_dir, project).is_some()
            || crate::repository::outside_repository(&self.view)
                .is_some_and(|outside| as_path(&found.git_dir).starts_with(outside))
    }

    /// A commit's message and patch, as `git show` prints them.
    pub fn show_commit(&self, commit: &GitCommit) -> Result<Vec<u8>> {
        let git_dir = as_bytes(&commit.git_dir);
        let differences = self.compare(Some(&[git_dir.to_vec()]))?.differences;
        let repositories = Repositories::of(self, &differences, false);
        let reader = Reader::new(self, &differences, &repositories);
        let show = || {
            let found = repositories.all.iter().find(|it| it.git_dir == git_dir && it.can_cross());
            let export = reader.read(found.ok_or(Failure::Refused("it is gone".to_owned()))?)?;
            let args = ["show", "--no-notes", "--stat", "--patch", "--diff-merges=remerge"];
            export
                .repository
                .command(&args)
                .args([&state::id(commit.id.as_bytes())?, "--"])
                .output()
        };
        show().map_err(|failure| failure.into_error("show a commit of", git_dir))
    }
}
