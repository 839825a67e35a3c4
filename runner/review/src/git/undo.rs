//! Taking back git's part of a commit, by its meaning. Objects stay, and reflogs gain a line.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};
use vfs::bytes_path::{as_bytes, as_path, join};
use vfs::store::frames::{Format, Frames, each_value};
use vfs::store::{Context, StoreError};
use vfs::{Kind, Time};

use super::apply::Transition;
use super::crossing::Crossing;
use super::install::{Installation, Installer};
use super::sandbox::Launcher;
use super::scratch::Scratch;
use super::state::{self, Checkout, Index, State, assign};
use super::writer::{Opened, Versions, Writer, watched};
use super::{Failure, Outcome, worktree_dir};
use crate::{Error, Result, files};

const FORMAT: Format = Format { magic: *b"usrungun", version: 1 };
const FILE_NAME: &str = "git";

/// What a commit changed in one repository. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct Crossed {
    pub git_dir: Vec<u8>,
    pub tops: BTreeMap<BString, Option<Vec<u8>>>,
    /// Only what differs between the two, unless the commit made the repository.
    before: State,
    after: State,
    /// The repository or worktree records that it made, each with the folder that it was built in.
    pub created: BTreeMap<Vec<u8>, Vec<u8>>,
    time: Time,
}

fn only_differing<V: Clone + PartialEq>(
    one: &mut BTreeMap<BString, V>,
    other: &mut BTreeMap<BString, V>,
) {
    let keys: BTreeSet<BString> = state::differing(one, other).cloned().collect();
    [one, other].into_iter().for_each(|map| map.retain(|key, _| keys.contains(key)));
}

impl Crossed {
    pub fn new(crossing: &Crossing) -> Crossed {
        let (mut before, mut after) = (crossing.host.clone(), crossing.next.clone());
        if !crossing.is_new() {
            only_differing(&mut before.refs, &mut after.refs);
            only_differing(&mut before.settings, &mut after.settings);
            only_differing(&mut before.checkouts, &mut after.checkouts);
            after.stashes.drain(..before.stashes.len());
            before.stashes.clear();
        }
        let (git_dir, tops) = (crossing.found.git_dir.clone(), crossing.tops.clone());
        Crossed { git_dir, tops, before, after, created: BTreeMap::new(), time: Time::now() }
    }

    fn is_new(&self) -> bool {
        self.created.contains_key(&self.git_dir)
    }

    fn path(&self, relative: impl AsRef<[u8]>) -> PathBuf {
        as_path(&join(&self.git_dir, relative.as_ref())).to_owned()
    }

    fn own_file(&self, worktree: &BString, file: &str) -> PathBuf {
        worktree_dir(as_path(&self.git_dir), worktree).join(file)
    }

    /// The files, other than objects, that stand for what the commit changed.
    fn paths(&self) -> Vec<PathBuf> {
        if self.is_new() {
            return vec![as_path(&self.git_dir).to_owned()];
        }
        let refs =
            state::differing(&self.before.refs, &self.after.refs).map(|name| self.path(name));
        let checkouts = self.after.checkouts.keys().map(|name| self.own_file(name, "index"));
        let stash = (!self.after.stashes.is_empty()).then(|| self.path(state::STASH));
        let config = (self.before.settings != self.after.settings).then(|| self.path("config"));
        refs.chain(checkouts).chain(stash).chain(config).collect()
    }

    /// The state that `now` goes back to. What the user has built on is added to `edited`.
    fn reverse(&self, now: &Opened, edited: &mut Vec<PathBuf>) -> Outcome<State> {
        let (before, after, mut to) = (&self.before, &self.after, now.state.clone());
        for name in state::differing(&before.refs, &after.refs) {
            let is_ours = |checkout: &Checkout| checkout.head.name() == Some(name);
            let is_in_use = now.details.checked_out.contains_key(name)
                && !after.checkouts.values().any(is_ours);
            if to.refs.get(name) == after.refs.get(name) && !is_in_use {
                assign(&mut to.refs, name, before.refs.get(name));
            } else if to.refs.get(name) != before.refs.get(name)
                && !name.starts_with(b"refs/remotes/")
            {
                edited.push(self.path(name));
            }
        }
        to.stashes.retain(|stash| !after.stashes.contains(stash));
        for key in state::differing(&before.settings, &after.settings) {
            if to.settings.get(key) == after.settings.get(key) {
                assign(&mut to.settings, key, before.settings.get(key));
            }
        }
        for (name, after) in &after.checkouts {
            let Some(checkout) = to.checkouts.remove(name) else { continue };
            if checkout.head != after.head {
                edited.push(self.own_file(name, "HEAD"));
            }
            let index = match before.checkouts.get(name) {
                Some(before) if checkout.index == after.index => Some(before.index.clone()),
                Some(before) if checkout.index.unmerged.is_empty() => {
                    let merged = now.repository.merge_trees(
                        &after.index.tree,
                        &checkout.index.tree,
                        &before.index.tree,
                    )?;
                    merged.ok().map(Index::of)
                }
                None if checkout.index == after.index => continue,
                _ => None,
            };
            match index.zip(before.checkouts.get(name)) {
                Some((index, before)) => {
                    _ = to.checkouts.insert(name.clone(), Checkout { index, ..before.clone() })
                }
                None => edited.push(self.own_file(name, "index")),
            }
        }
        Ok(to)
    }

    /// Whether a repository that the commit made holds nothing of the user's.
    fn is_untouched(&self, now: &State) -> Outcome<bool> {
        let mut has_own_files = false;
        for name in ["hooks", "info", "modules", "worktrees"] {
            let is_ours =
                |path: &[u8]| path.ends_with(b"/index") || name == "modules" || name == "worktrees";
            files::walk(as_bytes(&self.path(name)), |path, found| {
                has_own_files |=
                    found.kind() != Kind::Directory && found.mtime > self.time && !is_ours(path);
                Ok(())
            })?;
        }
        let checkouts = |state: &State| {
            state
                .checkouts
                .values()
                .map(|it| (it.head.clone(), it.index.clone()))
                .collect::<Vec<_>>()
        };
        let after = &self.after;
        Ok(!has_own_files
            && (&now.refs, &now.stashes, &now.settings)
                == (&after.refs, &after.stashes, &after.settings)
            && checkouts(now) == checkouts(after))
    }
}

/// Writes what an undo needs to know into the undo folder.
pub fn write_record(undo: &Path, crossed: &[Crossed]) -> Result<()> {
    if crossed.is_empty() {
        return Ok(());
    }
    let path = undo.join(FILE_NAME);
    let mut frames = Frames::default();
    crossed.iter().for_each(|crossed| frames.push_alone(crossed));
    let mut write = |mut file: File| {
        file.write_all(&[FORMAT.header(), frames.take()].concat()).and_then(|()| file.sync_data())
    };
    Ok(File::create(&path).and_then(&mut write).context("write", &path)?)
}

fn read_record(undo: &Path) -> Result<Vec<Crossed>> {
    let (path, mut all) = (undo.join(FILE_NAME), Vec::new());
    if path.exists() {
        let extent = FORMAT.read(&path, 0, |payload| {
            each_value(payload, |crossed| {
                all.push(crossed);
                Some(())
            })
        })?;
        if all.is_empty() || path.metadata().context("read", &path)?.len() != extent.good {
            return Err(StoreError::Damaged { path }.into());
        }
    }
    Ok(all)
}

/// Git's part of an undo, ready to be installed.
#[derive(Default)]
pub struct Reversal {
    pub installations: Vec<Installation>,
    /// What has changed since the commit, and would be lost.
    pub edited: Vec<PathBuf>,
    pub restored: Vec<PathBuf>,
    /// The folders that go whole.
    pub removed: Vec<PathBuf>,
    _scratch: Option<Scratch>,
}

/// Prepares all, and takes git's locks through `installer`.
pub fn prepare(
    undo: &Path,
    launcher: Option<&dyn Launcher>,
    installer: &mut Installer,
) -> Result<Reversal> {
    let mut all = read_record(undo)?;
    // The user may have removed one.
    all.retain(|crossed| super::layout::is_on_host(&crossed.git_dir));
    let Some(first) = all.first() else { return Ok(Reversal::default()) };
    let fail =
        |failure: Failure| -> Error { failure.into_error("undo git's part in", &first.git_dir) };
    let launcher = launcher.ok_or_else(|| fail(Failure::no_sentry()))?;
    let scratch = Scratch::new().map_err(fail)?;
    let edited = installer.retry(|| reverse_all(&all, launcher, &scratch).map_err(fail))?;
    let removed =
        all.iter().flat_map(|it| it.created.keys()).map(|path| as_path(path).to_owned()).collect();
    let restored = all.iter().flat_map(Crossed::paths).collect();
    Ok(Reversal {
        installations: installer.take_prepared(),
        edited,
        restored,
        removed,
        _scratch: Some(scratch),
    })
}

fn reverse_all(
    all: &[Crossed],
    launcher: &dyn Launcher,
    scratch: &Scratch,
) -> Outcome<(Vec<PathBuf>, Vec<Installation>)> {
    let versions: Vec<Versions> =
        all.iter().map(|it| Versions::of(&it.git_dir)).collect::<Outcome<_>>()?;
    let git_dirs: Vec<&Path> = all.iter().map(|crossed| as_path(&crossed.git_dir)).collect();
    let writer = Writer::start(launcher, scratch, None, &git_dirs)?;
    let mut edited = Vec::new();
    for (crossed, git_dir) in all.iter().zip(&git_dirs) {
        let worktrees =
            crossed.after.checkouts.keys().filter(|name| crossed.own_file(name, "HEAD").exists());
        let now = writer.open(scratch, git_dir, worktrees)?;
        if crossed.is_new() {
            edited.extend((!crossed.is_untouched(&now.state)?).then(|| git_dir.to_path_buf()));
            continue;
        }
        let to = crossed.reverse(&now, &mut edited)?;
        let trees = state::differing(&now.state.checkouts, &to.checkouts)
            .filter_map(|name| to.checkouts.get(name));
        let known = now.state.checkouts.values().flat_map(|checkout| &checkout.commit);
        // An index that was merged may name new blobs.
        now.repository
            .pack_into_store(&super::import::range(trees.map(|it| &it.index.tree), known), true)?;
        let is_checked_out = |path: &[u8]| {
            matches!(files::exists(path), Ok(true))
                || as_path(path).parent().is_some_and(Path::exists)
        };
        let (repository, format, tops, message) =
            (&now.repository, now.format, &crossed.tops, Some("usrun: undo"));
        Transition {
            repository,
            format,
            from: &now.state,
            to: &to,
            tops,
            message,
            is_checked_out: &is_checked_out,
        }
        .run(scratch)?;
    }
    if !edited.is_empty() {
        return Ok((edited, Vec::new()));
    }
    let written =
        writer.finish(&all.iter().map(|crossed| crossed.git_dir.clone()).collect::<Vec<_>>())?;
    let installation = |(crossed, versions): (&Crossed, Versions)| {
        let git_dir = &crossed.git_dir;
        let edits = if crossed.is_new() { Vec::new() } else { written.edits(git_dir, git_dir) };
        let lasting = crossed.before.checkouts.keys();
        let watched = watched(git_dir, lasting, &edits);
        let mut installation = Installation::new(git_dir, edits, Vec::new(), watched, versions);
        for (tree, home) in crossed.created.iter().filter(|(tree, _)| as_path(tree).exists()) {
            installation.remove_tree(tree, home);
        }
        installation
    };
    Ok((edited, all.iter().zip(versions).map(installation).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_a_newer_or_cut_one_is_refused() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/git-1/undo");
        let [crossed] = &read_record(&fixture).unwrap()[..] else {
            panic!("one repository crossed")
        };
        let names: Vec<PathBuf> = crossed
            .paths()
            .iter()
            .map(|it| it.strip_prefix(as_path(&crossed.git_dir)).unwrap().into())
            .collect();
        assert_eq!(names, ["refs/heads/main", "index", "refs/stash", "config"].map(PathBuf::from));

        let (folder, whole) =
            (tempfile::tempdir().unwrap(), std::fs::read(fixture.join(FILE_NAME)).unwrap());
        let newer = Format { version: 2, ..FORMAT }.header();
        for (bytes, problem) in
            [(&newer[..], "upgrade usrun"), (&whole[..whole.len() - 1], "damaged")]
        {
            std::fs::write(folder.path().join(FILE_NAME), bytes).unwrap();
            assert!(read_record(folder.path()).err().unwrap().to_string().contains(problem));
        }
    }
}
