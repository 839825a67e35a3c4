//! Which `.env` files and settings are shown whole because git tracks them. Hiding one would read as
//! a deletion, and redacting it as an edit.
//!
//! Git is asked only when an index has changed, and `repositories/HASH` in the state folder keeps
//! its answer. Once a commit has reached a repository, its index alone no longer unhides a file:
//! the file must have been shown before, or hold just what the guest can read from git anyway.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use review::repository::{
    bounded_output, common_folder, git_folder, host_git, open_regular, read_small_file,
};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde::{Deserialize, Serialize};
use vfs::view::{LOGIN_FILES, SETTINGS_FILES, has_env_name, has_settings_name};

use super::project::linked_worktrees;
use crate::overlay::Bytes;
use crate::state::{Scratch, State, hashed_name, make_private_folder};

const VERSION: u32 = 2;
/// The most repositories in one project, and the most names in its top that are tried as one.
const MAX_REPOSITORIES: usize = 256;
/// The most `.env` files and submodules that count in one repository.
const MAX_ENTRIES: usize = 1000;
/// The most that is read of git's answer.
const MAX_LISTING: usize = 64 << 20;
const MAX_INDEX: u64 = 1 << 30;
const MAX_PATH: usize = 4096;
const LISTING: [&str; 4] = ["--work-tree=.", "ls-files", "--stage", "-z"];

/// What is kept of a repository. One that cannot be read is made again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u32,
    top: Option<Bytes>,
    /// The inode number, size and change time of the index that git read.
    index: (u64, u64, i64, i64),
    env_files: Vec<EnvFile>,
    submodules: Vec<Bytes>,
}

impl Record {
    fn read(path: &Path) -> Option<Record> {
        let record: Record = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
        (record.version == VERSION).then_some(record)
    }
}

fn records_folder(state: &State) -> PathBuf {
    state.path().join("repositories")
}

/// Drops the records of work trees that are gone.
pub(crate) fn forget_removed(state: &State) {
    for entry in records_folder(state).read_dir().into_iter().flatten().flatten() {
        let top = Record::read(&entry.path()).and_then(|record| record.top);
        if top.is_some_and(|top| !Path::new(&top.0).exists()) {
            _ = std::fs::remove_file(entry.path());
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct EnvFile {
    path: Bytes,
    /// The name of its staged content.
    object: String,
    is_shown: bool,
}

/// A work tree in a project.
#[derive(Clone)]
pub(crate) struct Repository {
    pub(crate) top: PathBuf,
    git_folder: PathBuf,
    index: (u64, u64, i64, i64),
    record_file: PathBuf,
    record: Record,
}

/// The tracked `.env` files of `project` to show. A client's repository is never given to the
/// host's git, so unless `may_run_git`, only earlier answers count.
pub(crate) fn tracked_env_files(state: &State, project: &Path, may_run_git: bool) -> Vec<PathBuf> {
    let mut shown = Vec::new();
    each_repository(state, project, |repository| {
        if may_run_git && repository.is_stale() && repository.ask_git(state, project).is_none() {
            tracing::debug!(top = ?repository.top, "git does not say which files it tracks");
        }
        shown.extend(repository.shown_files(state));
    });
    shown
}

/// Those of `paths` that the project's own repository tracks.
pub(super) fn among(state: &State, project: &Path, paths: &[PathBuf]) -> Vec<PathBuf> {
    let Some(repository) = Repository::at(state, project) else { return Vec::new() };
    let literal = |path: &PathBuf| [":(literal)".as_ref(), path.as_os_str()].join(OsStr::new(""));
    let listing = repository.list(state, project, &paths.iter().map(literal).collect::<Vec<_>>());
    let is_users = !repository.is_touched(state);
    let listing = listing.unwrap_or_default();
    let files = entries(&listing).map(|(_, object, path)| (project.join(path), object));
    files.filter(|(path, object)| is_users || holds(path, object)).map(|(path, _)| path).collect()
}

/// The mode, object and path of each entry, which is `MODE OBJECT STAGE`, a tab and a path.
fn entries(listing: &[u8]) -> impl Iterator<Item = (&str, &str, &Path)> {
    listing.split(|byte| *byte == 0).filter(|entry| entry.len() <= MAX_PATH).filter_map(|entry| {
        let tab = entry.iter().position(|byte| *byte == b'\t')?;
        let mut head = str::from_utf8(&entry[..tab]).ok()?.split(' ');
        let path = Path::new(OsStr::from_bytes(&entry[tab + 1..]));
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        is_plain.then_some((head.next()?, head.next()?, path))
    })
}

/// Keeps an answer of git's in `file`. One that cannot be written costs the next start a question.
pub(super) fn keep_answer(file: &Path, answer: &impl Serialize) {
    let draft = file.with_extension(fastrand::u64(..).to_string());
    _ = file.parent().map(make_private_folder);
    let saved = (serde_json::to_vec(answer).map_err(io::Error::from))
        .and_then(|text| std::fs::write(&draft, text))
        .and_then(|()| std::fs::rename(&draft, file));
    if saved.is_err() {
        _ = std::fs::remove_file(draft);
    }
}

/// Visits the project's own repository, its submodules and worktrees, and clones in its top folder.
pub(crate) fn each_repository(
    state: &State,
    project: &Path,
    mut visit: impl FnMut(&mut Repository),
) {
    let entries = project.read_dir().into_iter().flatten().flatten();
    let folders = entries.take(16 * MAX_REPOSITORIES).filter(|entry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.file_name() != ".git"
    });
    let mut pending: Vec<PathBuf> = folders.take(MAX_REPOSITORIES).map(|at| at.path()).collect();
    pending.extend(git_folder(project).iter().flat_map(|folder| linked_worktrees(folder)));
    pending.push(project.to_owned());
    let mut seen = Vec::new();
    while let Some(top) = pending.pop().filter(|_| seen.len() < MAX_REPOSITORIES) {
        if top.starts_with(project)
            && !seen.contains(&top)
            && let Some(mut repository) = Repository::at(state, &top)
        {
            visit(&mut repository);
            pending.extend(repository.record.submodules.iter().map(|path| top.join(&path.0)));
            seen.push(top);
        }
    }
}

impl Repository {
    fn at(state: &State, top: &Path) -> Option<Repository> {
        let git_folder = git_folder(top)?.canonicalize().ok()?;
        let index = git_folder.join("index").metadata().ok().filter(|found| found.is_file())?;
        top.canonicalize().ok().filter(|real| real == top)?;
        let record_file = records_folder(state).join(hashed_name(top));
        Some(Repository {
            top: top.to_owned(),
            git_folder,
            index: (index.ino(), index.size(), index.ctime(), index.ctime_nsec()),
            record: Record::read(&record_file).unwrap_or_default(),
            record_file,
        })
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.record.index != self.index
    }

    /// The arguments with which git, started in the top, gives what [`Self::take_listing`] takes.
    pub(crate) fn listing_arguments(&self) -> Vec<OsString> {
        LISTING.iter().chain(&["--"]).map(Into::into).chain(self.patterns()).collect()
    }

    fn patterns(&self) -> Vec<OsString> {
        // No pattern picks out submodules.
        if self.top.join(".gitmodules").exists() {
            return Vec::new();
        }
        let names = [".env*", ".dev.vars*"].iter().chain(LOGIN_FILES).chain(SETTINGS_FILES);
        names.map(|name| format!("*{name}").into()).collect()
    }

    fn ask_git(&mut self, state: &State, project: &Path) -> Option<()> {
        self.take_listing(&self.list(state, project, &self.patterns())?);
        Some(())
    }

    /// Git sets the times of a split index's shared part when it reads it, and those of trees when
    /// it expands a sparse index. The host must stay as it is, so git gets stand-ins for them.
    fn list(&self, state: &State, project: &Path, patterns: &[OsString]) -> Option<Vec<u8>> {
        let copy = self.copy_split_index(state).ok()?;
        let is_sparse = self.git_folder.join("info/sparse-checkout").exists();
        let objects = is_sparse.then(|| Scratch::new(state)).transpose().ok()?;
        let ask = |option: Option<&str>| {
            let mut git = host_git(project)?;
            git.current_dir(&self.top).env("GIT_DIR", &self.git_folder);
            if let Some(copy) = &copy {
                git.env("GIT_DIR", copy.path());
                git.env("GIT_COMMON_DIR", common_folder(&self.git_folder));
            }
            git.envs(objects.iter().map(|empty| ("GIT_OBJECT_DIRECTORY", empty.path())));
            git.args(["-c", "sparse.expectFilesOutsideOfPatterns=true"]);
            let git = git.args(LISTING).args(option).arg("--").args(patterns);
            let (succeeded, listing) = bounded_output(git, MAX_LISTING).ok()?;
            succeeded.then_some(listing)
        };
        // Git has this option since 2.35.
        is_sparse.then(|| ask(Some("--sparse"))).flatten().or_else(|| ask(None))
    }

    fn copy_split_index(&self, state: &State) -> io::Result<Option<Scratch>> {
        let names = self.git_folder.read_dir()?.flatten().map(|entry| entry.file_name());
        let shared: Vec<_> =
            names.filter(|name| name.as_bytes().starts_with(b"sharedindex.")).collect();
        if shared.is_empty() {
            return Ok(None);
        }
        let scratch = Scratch::new(state)?;
        for name in shared.into_iter().chain(["index".into()]) {
            let Some(file) = open_regular(&self.git_folder.join(&name)) else { continue };
            io::copy(&mut file.take(MAX_INDEX), &mut File::create(scratch.path().join(&name))?)?;
        }
        std::fs::write(scratch.path().join("HEAD"), "ref: refs/heads/none\n")?;
        Ok(Some(scratch))
    }

    pub(crate) fn take_listing(&mut self, listing: &[u8]) {
        let top = Some(Bytes::new(&self.top));
        let mut record = Record { version: VERSION, top, index: self.index, ..Record::default() };
        for (mode, object, path) in entries(listing) {
            let (is_submodule, name) = (mode == "160000", path.as_os_str().as_bytes());
            if !(is_submodule || has_env_name(name) || has_settings_name(&[b"/", name].concat()))
                || record.env_files.len() + record.submodules.len() >= MAX_ENTRIES
            {
                continue;
            }
            let path = Bytes::new(path);
            if is_submodule {
                record.submodules.push(path);
                continue;
            }
            let is_shown = self.record.env_files.iter().any(|old| old.is_shown && old.path == path);
            record.env_files.push(EnvFile { path, object: object.to_owned(), is_shown });
        }
        self.save(record);
    }

    fn is_touched(&self, state: &State) -> bool {
        state.is_within_touched(&self.top) || state.is_within_touched(&self.git_folder)
    }

    fn shown_files(&mut self, state: &State) -> Vec<PathBuf> {
        let mut record = self.record.clone();
        if record.env_files.iter().any(|file| !file.is_shown) && !self.is_stale() {
            let is_users = !self.is_touched(state);
            for file in record.env_files.iter_mut().filter(|file| !file.is_shown) {
                file.is_shown = is_users || holds(&self.top.join(&file.path.0), &file.object);
            }
            self.save(record);
        }
        let shown = self.record.env_files.iter().filter(|file| file.is_shown);
        shown.map(|file| self.top.join(&file.path.0)).filter(|path| !path.is_dir()).collect()
    }

    fn save(&mut self, record: Record) {
        if record != self.record {
            self.record = record;
            keep_answer(&self.record_file, &self.record);
        }
    }
}

/// Whether the file or symlink at `path` has the content that git names `object`.
fn holds(path: &Path, object: &str) -> bool {
    let target = path.read_link().ok().map(|target| target.into_os_string().into_vec());
    let Some(content) = target.or_else(|| read_small_file(path)) else { return false };
    let algorithm = if object.len() == 40 { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 };
    let blob = [format!("blob {}\0", content.len()).as_bytes(), &content].concat();
    // Anybody can guess an empty file, and the user may fill it later.
    !content.is_empty() && crate::text::hex(digest(algorithm, &blob).as_ref()) == object
}
