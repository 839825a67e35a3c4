//! The repositories that a guest has touched, and how each stands to the host. No git runs here.

use std::collections::BTreeMap;

use bstr::BString;
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, join, names, split};
use vfs::store::snapshot::Base;

pub use super::layout::Part;
use super::layout::{self, Layout, in_worktree, is_dot_git, is_on_host, is_state, pointer_target};
use super::scratch::read_list;
use super::state::{Settings, value};
use super::tree::{Folder, Item};
use super::worktree_dir;
use crate::compare::{Difference, position};
use crate::{Change, Hold, Overlay, files, repository};

/// More linked worktrees of one repository than this do not cross.
const MOST_WORKTREES: usize = 128;
const LONGEST_POINTER: u64 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Both sides have it.
    Shared,
    /// The guest made it.
    New,
    /// The guest removed it.
    Removed,
    /// It is no whole repository, or the host has other files in its place.
    Unfit,
}

/// A linked worktree whose checkout crosses.
pub struct Worktree {
    pub top: Vec<u8>,
    /// If the guest made it, the difference of its `.git` file.
    pub pointer: Option<usize>,
}

pub struct Found {
    pub git_dir: Vec<u8>,
    pub members: Vec<(usize, Part)>,
    pub presence: Presence,
    /// The guest's git folder, if it holds a repository.
    pub folder: Option<Folder>,
    pub worktrees: BTreeMap<BString, Worktree>,
    /// The worktrees that the guest made where no commit reaches, or did not finish.
    pub stray_worktrees: Vec<BString>,
    /// The difference of a `.git` file that names it, as a submodule's does.
    pub pointer: Option<usize>,
    /// The same where the host has the repository, as when the guest has moved a submodule.
    pub moved_pointer: Option<usize>,
    /// Whether it is the project's own repository.
    pub is_projects: bool,
}

#[derive(Default)]
pub struct Repositories {
    /// In the order of their paths' bytes, so each comes before those inside it.
    pub all: Vec<Found>,
    /// The `.git` files that lead to no repository that usrun knows to be sound.
    stray_pointers: Vec<usize>,
    /// For each difference in a git folder, its repository and its part.
    parts: BTreeMap<usize, (usize, Part)>,
}

impl Repositories {
    /// With `wants_projects`, the project's repository is among them even if it is untouched.
    pub fn of(overlay: &Overlay, differences: &[Difference], wants_projects: bool) -> Repositories {
        let Layout { repositories: mut members, pointers } = Layout::of(overlay, differences);
        let projects = project_git_dir(&overlay.view);
        // A ref that the guest deleted is no difference once the host has packed it.
        let frozen = overlay.snapshot.frozen.groups().map(|(folder, _)| folder);
        let asked = projects.as_deref().filter(|_| wants_projects);
        for git_dir in frozen.chain(asked).filter(|&folder| is_on_host(folder)) {
            let is_in_place = overlay.folder_at(git_dir).is_some_and(|it| it.is_at(git_dir));
            if is_in_place && overlay.view.is_visible(as_path(git_dir)) {
                members.entry(git_dir.to_vec()).or_default();
            }
        }
        let target_of = |&index: &usize| {
            let Difference { path, new, .. } = &differences[index];
            let text = overlay.read_data(new.as_ref()?.data.as_ref()?, LONGEST_POINTER).ok()??;
            Some((pointer_target(split(path).0, &text)?, index))
        };
        let mut targets: BTreeMap<Vec<u8>, usize> = pointers.iter().filter_map(target_of).collect();

        let mut found = Repositories::default();
        let mut sound = Vec::new();
        for (git_dir, members) in members {
            let mut repository = Found::new(overlay, git_dir, members);
            repository.is_projects = projects.as_ref() == Some(&repository.git_dir);
            if repository.can_cross() {
                repository.find_worktrees(overlay, differences, &mut targets);
            }
            if repository.presence == Presence::New {
                // Its settings are read along with the others.
                let own = position(differences, &join(&repository.git_dir, b"config.worktree"));
                for (_, part) in repository.members.iter_mut().filter(|it| Some(it.0) == own) {
                    *part = Part::Data;
                }
                repository.pointer = targets.remove(&repository.git_dir);
            }
            repository.moved_pointer = targets.get(&repository.git_dir).copied();
            sound.extend(repository.pointers());
            let number = found.all.len();
            found.parts.extend(repository.members.iter().map(|&(at, part)| (at, (number, part))));
            found.all.push(repository);
        }
        sound.extend(targets.iter().filter(|(to, _)| is_hosts_own(to)).map(|(_, &index)| index));
        sound.sort_unstable();
        found.stray_pointers = pointers;
        found.stray_pointers.retain(|index| sound.binary_search(index).is_err());
        found
    }

    /// The repository that a difference belongs to, and its part there.
    pub fn owner(&self, difference: usize) -> Option<(&Found, Part)> {
        self.parts.get(&difference).map(|&(number, part)| (&self.all[number], part))
    }

    pub fn contains(&self, path: &[u8]) -> bool {
        self.all.iter().any(|found| below(path, &found.git_dir).is_some())
    }

    /// Corrects the guard's verdict on a change that is git's.
    pub fn judge(&self, change: &mut Change) {
        if self.stray_pointers.binary_search(&change.difference).is_ok() {
            change.hold.get_or_insert(Hold::GitCommandSetting);
        }
        let Some((found, part)) = self.owner(change.difference) else { return };
        change.git_dir.get_or_insert_with(|| as_path(&found.git_dir).into());
        if change.hold.is_some_and(|hold| hold == Hold::OutsideProject || !hold.can_be_released()) {
            return;
        }
        let is_plain = change.new.as_ref().is_some_and(|new| new.kind == Kind::File);
        let relative = below(as_bytes(&change.path), &found.git_dir).unwrap_or_default();
        change.hold = match part {
            _ if found.presence == Presence::Removed && change.new.is_none() => None,
            Part::Hook => Some(Hold::GitHook),
            Part::Setting
                if found.presence == Presence::New && is_plain && runs_nothing(relative) =>
            {
                change.hold
            }
            Part::Config if !found.can_cross() => Some(Hold::GitCommandSetting),
            Part::Setting | Part::Unknown => Some(Hold::GitCommandSetting),
            _ if found.presence == Presence::Shared => None,
            _ => change.hold,
        };
    }
}

/// The files besides the config that `git init` and a sparse `git clone` write.
fn runs_nothing(relative: &[u8]) -> bool {
    matches!(relative, b"description" | b"info/exclude" | b"info/sparse-checkout")
}

/// Whether the host has `git_dir` as a submodule's or a worktree's, which only git puts there.
fn is_hosts_own(git_dir: &[u8]) -> bool {
    let mut inside = names(git_dir).skip_while(|&name| name != b".git").skip(1);
    matches!(inside.next(), Some(b"worktrees" | b"modules"))
        && matches!(files::exists(&join(git_dir, b"HEAD")), Ok(true))
}

/// The folder with the objects and refs of the project on the host.
pub fn project_git_dir(view: &vfs::View) -> Option<Vec<u8>> {
    let project = &view.project;
    let folder =
        repository::common_folder(&repository::git_folder(project)?).canonicalize().ok()?;
    let is_own = folder.starts_with(project)
        || repository::outside_repository(view).is_some_and(|outside| outside == folder);
    is_own.then(|| as_bytes(&folder).to_vec())
}

/// Whether the worktree with this record still exists for the guest.
fn has_folder(overlay: &Overlay, record: &Folder) -> bool {
    let data = overlay.item_below(record, b"gitdir").and_then(Item::data);
    let text = data.and_then(|data| overlay.read_data(&data, LONGEST_POINTER).ok()?);
    text.is_some_and(|text| !text.starts_with(b"/") || overlay.item_at(text.trim_ascii()).is_some())
}

impl Found {
    fn new(overlay: &Overlay, git_dir: Vec<u8>, members: Vec<(usize, Part)>) -> Found {
        let folder = overlay.folder_at(&git_dir).filter(|folder| {
            let has = |name: &&str| overlay.item_below(folder, name.as_bytes()).is_some();
            ["HEAD", "objects", "refs"].iter().all(has)
        });
        let is_hidden = overlay.lower.view.scope_of(&git_dir).is_hidden();
        let presence = match (folder.is_some(), is_on_host(&git_dir)) {
            (true, true) if !is_hidden => Presence::Shared,
            (false, true) if !is_hidden => Presence::Removed,
            (true, false) if matches!(files::exists(&git_dir), Ok(false)) => Presence::New,
            _ => Presence::Unfit,
        };
        let (worktrees, stray_worktrees) = Default::default();
        Found {
            git_dir,
            members,
            presence,
            folder,
            worktrees,
            stray_worktrees,
            pointer: None,
            moved_pointer: None,
            is_projects: false,
        }
    }

    pub fn can_cross(&self) -> bool {
        matches!(self.presence, Presence::Shared | Presence::New)
    }

    /// The differences of the `.git` files that lead to what the guest made in it.
    pub fn pointers(&self) -> impl Iterator<Item = usize> {
        self.worktrees.values().filter_map(|worktree| worktree.pointer).chain(self.pointer)
    }

    /// Whether git must be asked what the guest did. Objects alone mean nothing.
    pub fn may_have_news(&self, overlay: &Overlay, differences: &[Difference]) -> bool {
        let is_telling = |&(index, part): &(usize, Part)| {
            let relative = below(&differences[index].path, &self.git_dir).unwrap_or_default();
            part == Part::Operation || is_state(relative)
        };
        self.members.iter().any(is_telling)
            || overlay.snapshot.frozen.covers(&self.git_dir, b"HEAD") && !self.is_isolated(overlay)
    }

    /// Whether the guest has changed a file that the user changed after the guest's index was frozen.
    /// Its git may then have taken the user's commit for an edit, and reset it.
    pub fn may_have_reverted(&self, overlay: &Overlay) -> bool {
        let is_stale = |name: &[u8]| {
            let own_dir = worktree_dir(as_path(&self.git_dir), name);
            let frozen = overlay.snapshot.frozen.get(as_bytes(&own_dir), b"index")?.stat;
            let now = files::stat(as_bytes(&own_dir.join("index"))).ok()??;
            let mut bases = overlay
                .snapshot
                .bases
                .iter()
                .filter(|(path, _)| below(path, &self.git_dir).is_none());
            let is_later = |base: &Base| {
                Kind::of_mode(base.identity.mode) != Some(Kind::Directory)
                    && base.identity.ctime >= frozen.mtime
            };
            (now.ctime != frozen.ctime && bases.any(|(_, base)| is_later(base))).then_some(())
        };
        let mut names = self.worktrees.keys().map(|name| &name[..]).chain([&b""[..]]);
        !self.is_isolated(overlay) && names.any(|name| is_stale(name).is_some())
    }

    /// Whether it is a submodule's with new objects, which a gitlink alone may name.
    pub fn may_be_linked(&self, differences: &[Difference]) -> bool {
        let objects = join(&self.git_dir, b"objects");
        let is_object =
            |&(index, _): &(usize, Part)| below(&differences[index].path, &objects).is_some();
        names(&self.git_dir).any(|name| name == b"modules") && self.members.iter().any(is_object)
    }

    /// Whether the guest has a frozen copy of all of it.
    pub fn is_isolated(&self, overlay: &Overlay) -> bool {
        overlay.isolates(&self.git_dir)
    }

    /// The differences in the files of a half-done operation of the worktree `name`.
    pub fn operation_files(&self, differences: &[Difference], name: &[u8]) -> Vec<usize> {
        let worktree_of = |index: usize| {
            below(&differences[index].path, &self.git_dir).map(|it| in_worktree(it).0)
        };
        let files = self.members.iter().filter(|(_, part)| *part == Part::Operation);
        files.map(|&(index, _)| index).filter(|&index| worktree_of(index) == Some(name)).collect()
    }

    fn find_worktrees(
        &mut self,
        overlay: &Overlay,
        differences: &[Difference],
        targets: &mut BTreeMap<Vec<u8>, usize>,
    ) {
        let records = (self.folder.as_ref())
            .and_then(|folder| overlay.item_below(folder, b"worktrees")?.folder())
            .map(|records| overlay.children(&records, false));
        for (name, record) in records.into_iter().flatten() {
            let Item::Folder(record) = record else { continue };
            let own_dir = worktree_dir(as_path(&self.git_dir), &name);
            let has_room = self.worktrees.len() < MOST_WORKTREES;
            if own_dir.symlink_metadata().is_ok() {
                let top = repository::linked_worktree(&own_dir)
                    .filter(|top| has_room && top.starts_with(&overlay.view.project));
                let worktree =
                    top.map(|top| Worktree { top: as_bytes(&top).into(), pointer: None });
                self.worktrees.extend(worktree.map(|worktree| (name.to_vec().into(), worktree)));
            } else if let Some(index) = targets.remove(as_bytes(&own_dir)).filter(|_| has_room) {
                let top = split(&differences[index].path).0.to_vec();
                self.worktrees.insert(name.to_vec().into(), Worktree { top, pointer: Some(index) });
            } else if record.origin.is_none() && has_folder(overlay, &record) {
                self.stray_worktrees.push(name.to_vec().into());
            }
        }
    }

    /// The top of the main work tree, if there is one that can be told. `settings` are the host's.
    pub fn main_top(
        &self,
        overlay: &Overlay,
        differences: &[Difference],
        settings: &Settings,
    ) -> Option<Vec<u8>> {
        let project = &overlay.view.project;
        let is_projects_main = || {
            let own = repository::git_folder(project).and_then(|it| it.canonicalize().ok());
            self.is_projects && own.as_deref() == Some(as_path(&self.git_dir))
        };
        if let Some(pointer) = self.pointer {
            Some(split(&differences[pointer].path).0.to_vec())
        } else if let Some(named) = value(settings, "core.worktree") {
            layout::follow(&self.git_dir, named)
        } else if is_projects_main() {
            Some(as_bytes(project).to_vec())
        } else {
            is_dot_git(&self.git_dir).then(|| split(&self.git_dir).0.to_vec())
        }
    }

    /// The branch that a rebase in the host's worktree `name` will move when it ends.
    pub fn branch_being_rebased(&self, name: &[u8]) -> Option<BString> {
        let own_dir = worktree_dir(as_path(&self.git_dir), name);
        let texts = ["rebase-merge", "rebase-apply"]
            .map(|it| read_list(&own_dir.join(it).join("head-name")));
        texts.iter().find(|text| !text.is_empty()).map(|text| text.trim_ascii().into())
    }
}
