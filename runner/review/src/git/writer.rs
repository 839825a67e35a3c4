//! The sandbox over the host's repositories, in which git prepares their new files.
//!
//! It gets nothing of the guest's git folder but packs to check. What git writes there goes to a scratch
//! overlay, and becomes [`Edit`]s for the installer.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bstr::BString;
use rustc_hash::FxHashMap;
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, join, split};
use vfs::store::record::Identity;

use super::install::{Content, Edit};
use super::layout::{Part, is_state, part_of};
use super::sandbox::{Git, Launcher, Repository};
use super::scratch::Scratch;
use super::state::{self, Format, RefDetails, State, value};
use super::{Failure, Outcome, quote, worktree_dir};
use crate::compare::Difference;
use crate::guest_file::Data;
use crate::{Overlay, files};

/// The versions of a repository's refs, indexes and settings at one moment.
#[derive(Default, PartialEq)]
pub struct Versions(FxHashMap<Vec<u8>, Identity>);

impl Versions {
    pub fn of(git_dir: &[u8]) -> Outcome<Versions> {
        let mut versions = Versions::default();
        for entry in as_path(git_dir).read_dir()? {
            let path = entry?.path();
            let name = split(as_bytes(&path)).1;
            if is_state(name) || name == b"worktrees" {
                files::walk(as_bytes(&path), |path, found| {
                    if found.kind() != Kind::Directory && !path.ends_with(b".lock") {
                        versions.0.insert(path.to_vec(), Identity::of(found));
                    }
                    Ok(())
                })?;
            }
        }
        // Git would write through it, to where no edit is looked for.
        let places = ["objects", "objects/pack", "refs", "refs/heads", "refs/tags", "reftable"];
        let files = ["HEAD", "index", "logs", "logs/refs", "packed-refs", "worktrees"];
        match places.iter().chain(&files).find(|name| as_path(git_dir).join(name).is_symlink()) {
            Some(name) => Err(Failure::Refused(format!("your repository's {name} is a symlink"))),
            None => Ok(versions),
        }
    }

    /// Whether the file at `path` is still the one that was there then, or still missing.
    pub fn holds_for(&self, path: &[u8]) -> bool {
        let now = files::stat(path).ok().flatten().filter(|it| it.kind() != Kind::Directory);
        self.0.get(path) == now.as_ref().map(Identity::of).as_ref()
    }
}

pub struct Writer {
    pub git: Git,
}

/// A repository in the writer, and what it meant at the start.
pub struct Opened<'a> {
    /// New objects go to a folder of their own, so that only those that are needed get installed.
    pub repository: Repository<'a>,
    pub state: State,
    pub details: RefDetails,
    pub format: Format,
}

impl Writer {
    /// It sees `content` only to hash the guest's files as `git add` would.
    pub fn start(
        launcher: &dyn Launcher,
        scratch: &Scratch,
        content: Option<&Path>,
        git_dirs: &[&Path],
    ) -> Outcome<Writer> {
        Ok(Writer { git: scratch.launch(launcher, content, git_dirs)? })
    }

    /// Reads the repository at `git_dir`, with the checkouts of these linked `worktrees`.
    pub fn open<'n>(
        &self,
        scratch: &Scratch,
        git_dir: &Path,
        worktrees: impl IntoIterator<Item = &'n BString>,
    ) -> Outcome<Opened<'_>> {
        let repository = (self.git.repository(git_dir))
            .with("GIT_OBJECT_DIRECTORY", scratch.folder()?)
            .with("GIT_ALTERNATE_OBJECT_DIRECTORIES", quote(as_bytes(&git_dir.join("objects"))));
        let settings = state::read_settings(&self.git, &git_dir.join("config"))?;
        let (format, is_bare) =
            (Format::of(&settings), value(&settings, "core.bare") == Some(b"true"));
        let mut state = State { settings, ..State::default() };
        let details = repository.read_refs(&mut state)?;
        let main = BString::default();
        for name in worktrees.into_iter().cloned().chain([main]).collect::<BTreeSet<_>>() {
            let worktree = repository.worktree(&name);
            let mut checkout = worktree.read_head(&state, format)?;
            if !(is_bare && name.is_empty()) {
                checkout.index =
                    worktree.read_index(&scratch.copy_index(&worktree.git_dir.join("index"))?)?;
            }
            state.checkouts.insert(name, checkout);
        }
        Ok(Opened { repository, state, details, format })
    }

    /// Ends the sandbox, and returns what git has changed at and below `places`.
    pub fn finish(self, places: &[Vec<u8>]) -> Outcome<Written> {
        self.git.stop()?;
        let overlay = Overlay::open(&self.git.store, &self.git.view)?;
        let mut differences = overlay.compare(Some(places))?.differences;
        for file in differences.iter_mut().filter_map(|difference| difference.new.as_mut()) {
            file.data =
                file.data.as_ref().map(|data| Data::Temporary(overlay.path_of(data).into()));
            (file.number, file.pristine) = (None, false);
        }
        Ok(Written { differences })
    }
}

pub struct Written {
    /// In tree order. Their data lies in the scratch folder.
    pub differences: Vec<Difference>,
}

impl Written {
    /// The edits that make `git_dir` what the repository `at` has become.
    pub fn edits(&self, at: &[u8], git_dir: &[u8]) -> Vec<Edit> {
        let edit = |difference: &Difference| {
            let relative = below(&difference.path, at)?;
            // A filter that the repository names may have written anything.
            let is_gits = matches!(part_of(relative, false), Part::Data | Part::Config);
            (is_gits || at != git_dir).then_some(())?;
            let content = match &difference.new {
                // The ref `a` gives way to `a/b`, whose folder comes with it.
                _ if difference.adds_folder() && difference.old.is_some() => None,
                Some(file) if file.kind() == Kind::Directory => Some(Content::Folder),
                Some(file) => match &file.data {
                    Some(Data::Temporary(path)) => {
                        Some(Content::File(PathBuf::from(&**path), file.stat.permissions()))
                    }
                    _ => return None,
                },
                None if difference.removes_folder() => return None,
                None => None,
            };
            let path = if relative.is_empty() { git_dir.to_vec() } else { join(git_dir, relative) };
            Some(Edit { path, content })
        };
        self.differences.iter().filter_map(edit).collect()
    }
}

/// The files that must not change between reading a repository and installing `edits` in it.
pub fn watched<'n>(
    git_dir: &[u8],
    worktrees: impl IntoIterator<Item = &'n BString>,
    edits: &[Edit],
) -> BTreeSet<Vec<u8>> {
    let is_edited_state = |edit: &&Edit| {
        !matches!(edit.content, Some(Content::Folder))
            && below(&edit.path, git_dir).is_some_and(is_state)
    };
    let mut paths: BTreeSet<Vec<u8>> =
        edits.iter().filter(is_edited_state).map(|it| it.path.clone()).collect();
    if !paths.is_empty() {
        // A ref may move into the packed ones, and another branch may be checked out.
        paths.insert(join(git_dir, b"packed-refs"));
        for name in worktrees {
            let own_dir = worktree_dir(as_path(git_dir), name);
            let files = ["HEAD", "reftable/tables.list"].map(|file| own_dir.join(file));
            paths.extend(files.iter().filter(|it| it.exists()).map(|it| as_bytes(it).to_vec()));
        }
    }
    paths
}
