//! Sorts out the changes that a listing sums up in a line.
//!
//! A guest can write ignore rules, so they fold only what it added. A file of the host's folds
//! only if the host's own rules ignore it and git does not track it.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use review::repository::{excludes_file, read_small_file};
use review::{Change, ChangeKind};
use vfs::Kind;

use super::ignored::Rules;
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
    let read_hosts = |path: &Path| read_small_file(path).filter(|_| !path.is_symlink());
    let global = || {
        let is_users = changes.options.guard.is_users_project;
        let read = || read_small_file(&is_users.then(|| excludes_file(&changes.project))??);
        changes.excludes.get_or_init(read).clone()
    };
    let mut guests = Rules::new(&changes.project, &read_guests, &global);
    let mut hosts = Rules::new(&changes.project, &read_hosts, &global);
    let newly_tracked: HashSet<&Path> =
        changes.set.newly_tracked.iter().map(PathBuf::as_path).collect();
    let mut fold_of = |change: &'a Change| {
        let version = change.new.as_ref().or(change.old.as_ref());
        let is_folder = version.is_some_and(|version| version.kind == Kind::Directory);
        if !change.in_project {
            return Some(Fold::Outside);
        } else if change.hold.is_some() || newly_tracked.contains(&*change.path) {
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
    let ask = || changes.store.as_ref()?.tracked_files(|name| candidates.contains(name));
    let tracked = changes.tracked.get_or_init(ask).as_ref();
    let tracked: Option<HashSet<&[u8]>> =
        tracked.map(|all| all.iter().map(Vec::as_slice).collect());
    for entry in entries {
        // Where git cannot say, any of them may be tracked.
        if host_name(entry).is_some_and(|name| tracked.as_ref().is_none_or(|it| it.contains(name)))
        {
            entry.fold = None;
        }
    }
}
