//! What review knows about git. It reads git's files as data and never runs git.

mod config;
pub mod index;
pub mod objects;
pub mod refs;

use std::path::Path;

use super::guest_file::Data;
use super::{Change, Hold, Overlay};
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, is_git_index, join, names, split};
use vfs::store::record::MAX_GIT_INDEX_SIZE;

const LARGEST_CONFIG: u64 = 1 << 20;

impl Overlay {
    pub(super) fn read_index(&self, data: &Data) -> Option<Vec<u8>> {
        self.read_data(data, MAX_GIT_INDEX_SIZE).ok().flatten()
    }

    fn guest_has(&self, folder: &[u8], name: &str) -> bool {
        self.guest_file_at(&join(folder, name.as_bytes())).is_ok_and(|file| file.is_some())
    }

    /// Git takes a folder by what it holds, under any name: a `.git` file can point at it. One
    /// that `commondir` points at needs no HEAD.
    fn is_git_dir(&self, folder: &[u8]) -> bool {
        split(folder).1.eq_ignore_ascii_case(b".git")
            || (self.guest_has(folder, "objects") && self.guest_has(folder, "refs"))
            || (self.guest_has(folder, "HEAD") && self.guest_has(folder, "commondir"))
    }
}

/// Why a file other than a folder is held back on git's account.
pub fn hold(overlay: &Overlay, change: &Change) -> Option<Hold> {
    let (folder, name) = split(as_bytes(&change.path));
    let is_file = change.new.as_ref().is_some_and(|new| new.kind == Kind::File);
    let is = |name: &[u8], known: &str| name.eq_ignore_ascii_case(known.as_bytes());
    let (above, folder_name) = split(folder);

    // `git init` makes the samples, and git never runs them.
    if is(folder_name, "hooks") && !name.ends_with(b".sample") && overlay.is_git_dir(above)
        || is(name, "hooks") && overlay.is_git_dir(folder)
    {
        return Some(Hold::GitHook);
    }
    let read = |data: &Data| overlay.read_data(data, LARGEST_CONFIG).ok().flatten();
    let new = || change.new_data.as_ref().filter(|_| is_file).and_then(read);
    let is_risky = if is(name, "config") || is(name, "config.worktree") {
        // What a renamed file said elsewhere was not in force here.
        let old = change.old_data.as_ref().filter(|_| change.renamed_from.is_none());
        overlay.is_git_dir(folder)
            && new().is_none_or(|new| {
                config::adds_risk(&old.and_then(read).unwrap_or_default(), &new, folder)
            })
    } else if is(name, "commondir") {
        // It says where the settings and hooks are. `git worktree add` writes this value.
        overlay.guest_has(folder, "HEAD")
            && (new().is_none_or(|new| new.trim_ascii() != b"../..")
                || !overlay.is_git_dir(split(above).0))
    } else if is(name, ".git") {
        new().is_none_or(|new| !points_into_git_dir(folder, &new))
    } else {
        false
    };
    is_risky.then_some(Hold::GitCommandSetting)
}

/// Whether a `.git` file is one that `git worktree` or `git submodule` would write.
fn points_into_git_dir(folder: &[u8], text: &[u8]) -> bool {
    let Some(target) = text.strip_prefix(b"gitdir:") else { return false };
    let target = as_path(folder).join(as_path(target.trim_ascii()));
    let mut inside = names(as_bytes(&target)).skip_while(|&name| name != b".git").skip(1);
    matches!(inside.next(), Some(b"worktrees" | b"modules")) && inside.all(|name| name != b"..")
}

/// Whether a new index tracks a hidden file, which the next run would then show.
pub fn exposes_hidden_file(overlay: &Overlay, change: &Change) -> bool {
    let path = as_bytes(&change.path);
    let Some(data) = change.new_data.as_ref().filter(|_| is_git_index(path)) else { return false };
    let top = change.path.ancestors().find(|above| above.ends_with(".git")).and_then(Path::parent);
    let top = top.filter(|top| top.starts_with(&overlay.view.project));
    let top = as_bytes(top.unwrap_or(&overlay.view.project));
    let tracked = |data| overlay.read_index(data).map_or(Vec::new(), |all| index::env_files(&all));
    let old = change.old_data.as_ref().map_or(Vec::new(), tracked);
    tracked(data).into_iter().filter(|name| !old.contains(name)).any(|name| {
        let file = join(top, &name);
        overlay.lower.view.scope_of(&file).is_hidden() && as_path(&file).symlink_metadata().is_ok()
    })
}
