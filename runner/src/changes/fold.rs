//! Sorts out the changes that a listing sums up in a line.
//!
//! A guest can write ignore rules, so they fold only what it added. A file of the host's folds
//! only if the host's own rules ignore it and git does not track it.

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use review::repository::read_small_file;
use review::tracked_by_git;
use review::{Change, ChangeKind};
use vfs::Kind;

use super::{Changes, Entry, renamed_from};

const LARGEST_RULES: u64 = 1 << 18;

/// Why a change is folded, and with which others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fold<'a> {
    /// It belongs to this git folder.
    Git(&'a Path),
    /// Git ignores this path, its own or a folder above it.
    Ignored(&'a Path),
    /// It lies outside the project.
    Outside,
}

impl<'a> Fold<'a> {
    /// The path that stands for the changes below it, if one does.
    pub fn root(self) -> Option<&'a Path> {
        match self {
            Fold::Git(root) | Fold::Ignored(root) => Some(root),
            Fold::Outside => None,
        }
    }

    /// The name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Fold::Git(_) => "git",
            Fold::Ignored(_) => "ignored",
            Fold::Outside => "outside",
        }
    }
}

pub(super) fn classify<'a>(
    changes: &'a Changes,
    listed: impl Iterator<Item = &'a Change>,
) -> Vec<Entry<'a>> {
    let read_guests = |path: &Path| changes.read_guest_file(path, LARGEST_RULES);
    let mut guests = Rules::new(&changes.project, &read_guests);
    let mut hosts = Rules::new(&changes.project, &read_small_file);
    let mut fold_of = |change: &'a Change| {
        let version = change.new.as_ref().or(change.old.as_ref());
        let is_folder = version.is_some_and(|version| version.kind == Kind::Directory);
        if !change.in_project {
            return Some(Fold::Outside);
        } else if change.hold.is_some() {
            return None;
        } else if let Some(git_dir) = &change.git_dir {
            return Some(Fold::Git(git_dir));
        } else if let Some(from) = renamed_from(change) {
            hosts.ignored_part(from, false)?;
        }
        let rules = if change.kind == ChangeKind::Added { &mut guests } else { &mut hosts };
        rules.ignored_part(&change.path, is_folder).map(Fold::Ignored)
    };
    let mut entries: Vec<Entry> =
        listed.map(|change| Entry { change, fold: fold_of(change) }).collect();
    unfold_tracked(changes, &mut entries);
    entries
}

/// Git does not ignore what it tracks, whatever the rules say.
fn unfold_tracked<'a>(changes: &Changes, entries: &mut [Entry<'a>]) {
    let host_name = |entry: &Entry<'a>| {
        let is_candidate =
            matches!(entry.fold, Some(Fold::Ignored(_))) && entry.change.old.is_some();
        let path = renamed_from(entry.change).unwrap_or(&entry.change.path);
        is_candidate.then(|| changes.name(path).as_os_str().as_bytes())
    };
    let candidates: HashSet<&[u8]> = entries.iter().filter_map(host_name).collect();
    if candidates.is_empty() {
        return;
    }
    let tracked = tracked_by_git(&changes.project, |name| candidates.contains(name));
    let tracked: HashSet<&[u8]> = tracked.iter().map(Vec::as_slice).collect();
    for entry in entries {
        if host_name(entry).is_some_and(|name| tracked.contains(name)) {
            entry.fold = None;
        }
    }
}

/// The `.gitignore` files of one side, read as they are needed.
struct Rules<'a, 'r> {
    project: &'a Path,
    read: &'r dyn Fn(&Path) -> Option<Vec<u8>>,
    by_folder: HashMap<&'a Path, Option<Gitignore>>,
    ignored_folders: HashMap<&'a Path, Option<&'a Path>>,
}

impl<'a, 'r> Rules<'a, 'r> {
    fn new(project: &'a Path, read: &'r dyn Fn(&Path) -> Option<Vec<u8>>) -> Self {
        Rules { project, read, by_folder: HashMap::new(), ignored_folders: HashMap::new() }
    }

    /// The topmost of `path` and its folders that is ignored.
    fn ignored_part(&mut self, path: &'a Path, is_folder: bool) -> Option<&'a Path> {
        let project = self.project;
        let is_below = |folder: &&Path| folder.as_os_str().len() > project.as_os_str().len();
        let folders = path.ancestors().skip(1).take_while(is_below);
        let unknown: Vec<&Path> =
            folders.take_while(|folder| !self.ignored_folders.contains_key(folder)).collect();
        for folder in unknown.into_iter().rev() {
            let verdict = self.judge(folder, true);
            self.ignored_folders.insert(folder, verdict);
        }
        Some(path).filter(is_below).and_then(|path| self.judge(path, is_folder))
    }

    /// The verdict on a path whose folders have had theirs.
    fn judge(&mut self, path: &'a Path, is_folder: bool) -> Option<&'a Path> {
        if let Some(Some(above)) = self.ignored_folders.get(path.parent()?) {
            return Some(above);
        } else if path.ends_with(".gitignore") {
            return None;
        }
        let (project, read) = (self.project, self.read);
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(project)) {
            let rules = self.by_folder.entry(folder).or_insert_with(|| load(folder, read));
            match rules.as_ref().map(|rules| rules.matched(path, is_folder)) {
                Some(verdict) if verdict.is_ignore() => return Some(path),
                Some(verdict) if verdict.is_whitelist() => return None,
                _ => {}
            }
        }
        None
    }
}

fn load(folder: &Path, read: &dyn Fn(&Path) -> Option<Vec<u8>>) -> Option<Gitignore> {
    let texts = [".git/info/exclude", ".gitignore"].map(|name| read(&folder.join(name)));
    texts.iter().flatten().next()?;
    let mut builder = GitignoreBuilder::new(folder);
    for text in texts.iter().flatten() {
        for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
            // Git, too, skips a pattern that it cannot read.
            let _ = builder.add_line(None, line);
        }
    }
    builder.build().ok()
}
