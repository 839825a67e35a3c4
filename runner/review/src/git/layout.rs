//! Which paths are git's own, and what each of them is to its repository.

use std::collections::BTreeMap;

use vfs::Kind;
use vfs::bytes_path::{as_bytes, below, first_name_below, join, names, split};

use crate::compare::{Difference, position};
use crate::{Overlay, files};

/// The files that say an operation is half done, and its name.
pub const OPERATIONS: [(&str, &str); 7] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("sequencer", "cherry-pick"),
    ("BISECT_START", "bisect"),
];

/// Where git keeps refs, the index and settings.
pub const STATE: [&str; 8] =
    ["HEAD", "config", "index", "logs", "packed-refs", "refs", "reftable", "shallow"];

/// What git writes for its own use, and can do without or make again.
const BYPRODUCTS: &[&str] = &[
    "AUTO_MERGE",
    "FETCH_HEAD",
    "MERGE_RR",
    "ORIG_HEAD",
    "REBASE_HEAD",
    "SQUASH_MSG",
    "branches",
    "commondir",
    "gc.log",
    "gc.pid",
    "gitdir",
    "lfs",
    "locked",
    "logs",
    "objects",
    // OpenCode's cache of the first commit's name.
    "opencode",
    "rr-cache",
];

/// What a path is to its repository.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Objects, refs and indexes, which cross by their meaning, and byproducts, which do not.
    Data,
    Config,
    Hook,
    /// Another file of settings, such as `info/attributes`.
    Setting,
    /// It belongs to a half-done operation.
    Operation,
    /// Nothing that crosses.
    Unknown,
}

/// A path in a git folder as a worktree's name, empty for the main one, and the path in that.
pub fn in_worktree(relative: &[u8]) -> (&[u8], &[u8]) {
    let linked = below(relative, b"worktrees").and_then(|rest| {
        let name = names(rest).next()?;
        Some((name, below(rest, name)?))
    });
    linked.unwrap_or((b"", relative))
}

/// Whether a path in a git folder holds refs, an index or settings.
pub fn is_state(relative: &[u8]) -> bool {
    let first = names(in_worktree(relative).1).next().unwrap_or_default();
    let is = |name: &&str| first == name.as_bytes();
    !relative.ends_with(b".lock") && STATE.iter().any(is) || first.starts_with(b"sharedindex.")
}

pub fn part_of(relative: &[u8], is_folder: bool) -> Part {
    let (worktree, rest) = in_worktree(relative);
    let first = names(rest).next().unwrap_or_default();
    let is = |name: &str| first == name.as_bytes();
    match rest {
        _ if OPERATIONS.iter().any(|(name, _)| is(name)) || first.starts_with(b"BISECT_") => {
            Part::Operation
        }
        _ if is_folder || rest.ends_with(b".lock") => Part::Data,
        b"config" if worktree.is_empty() => Part::Config,
        b"config.worktree" | b"description" => Part::Setting,
        b"info/refs" => Part::Data,
        b"objects/info/alternates" | b"objects/info/http-alternates" | b"info/grafts" => {
            Part::Unknown
        }
        // `git init` makes the samples, and git never runs them.
        _ if is("hooks") && rest.ends_with(b".sample") => Part::Data,
        _ if is("hooks") => Part::Hook,
        b"" | b"worktrees" => Part::Data,
        _ if is("info") => Part::Setting,
        b"MERGE_MSG" | b"MERGE_MODE" | b"MERGE_AUTOSTASH" => Part::Operation,
        _ if is_state(rest)
            || first.ends_with(b"_EDITMSG")
            || BYPRODUCTS.iter().any(|it| is(it)) =>
        {
            Part::Data
        }
        _ => Part::Unknown,
    }
}

/// The differences that belong to git.
#[derive(Default)]
pub struct Layout {
    /// For each git folder, its differences and their parts. A submodule's folder is one too.
    pub repositories: BTreeMap<Vec<u8>, Vec<(usize, Part)>>,
    /// The new files named `.git` that are not folders, which tell git where a repository is.
    pub pointers: Vec<usize>,
}

impl Layout {
    pub fn of(overlay: &Overlay, differences: &[Difference]) -> Layout {
        let mut layout = Layout::default();
        let project = as_bytes(&overlay.view.project);
        // Git prefers it to the folder that it lies in.
        let has_dot_git = crate::repository::git_folder(&overlay.view.project).is_some();
        // The folders above the last path, each with the git folder that it is or lies in.
        let mut above: Vec<(&[u8], Option<&[u8]>)> = vec![(b"/", None)];
        for (index, difference) in differences.iter().enumerate().filter(|(_, it)| !it.private) {
            let path = &*difference.path;
            let kinds = [difference.old_kind(), difference.new_kind()];
            let deepest = if kinds.contains(&Some(Kind::Directory)) { path } else { split(path).0 };
            while above.pop_if(|(folder, _)| below(deepest, folder).is_none()).is_some() {}
            let (mut folder, mut git_dir) = above[above.len() - 1];
            while let Some(name) = first_name_below(deepest, folder) {
                folder = &deepest[..folder.len() + usize::from(folder != b"/") + name.len()];
                let may_be_one = git_dir.and_then(|outer| below(folder, outer)).map_or_else(
                    || below(project, folder).is_none() || folder == project && !has_dot_git,
                    |relative| in_worktree(relative).1.starts_with(b"modules/"),
                );
                if may_be_one && is_git_dir(differences, folder) {
                    git_dir = Some(folder);
                }
                above.push((folder, git_dir));
            }
            if let Some((git_dir, relative)) = git_dir.and_then(|at| Some((at, below(path, at)?))) {
                let is_folder = difference.new_kind().or(kinds[0]) == Some(Kind::Directory);
                let members = layout.repositories.entry(git_dir.to_vec()).or_default();
                members.push((index, part_of(relative, is_folder)));
            } else if is_dot_git(path) && difference.new.is_some() {
                layout.pointers.push(index);
            }
        }
        layout
    }
}

pub fn is_dot_git(path: &[u8]) -> bool {
    split(path).1.eq_ignore_ascii_case(b".git")
}

/// Git takes a folder by what it holds, under any name. The host's files count along with the
/// guest's, or a repository could be put together over several commits.
pub fn is_git_dir(differences: &[Difference], folder: &[u8]) -> bool {
    let has = |name: &str| {
        let path = join(folder, name.as_bytes());
        position(differences, &path).is_some() || matches!(files::exists(&path), Ok(true))
    };
    is_dot_git(folder) || has("HEAD") && (has("commondir") || has("objects") && has("refs"))
}

/// Whether the host has a repository in `folder`.
pub fn is_on_host(folder: &[u8]) -> bool {
    let has = |name: &&str| matches!(files::exists(&join(folder, name.as_bytes())), Ok(true));
    ["HEAD", "objects", "refs"].iter().all(has)
}

/// The folder that a `.git` file in `folder` names, if its text is plain.
pub fn pointer_target(folder: &[u8], text: &[u8]) -> Option<Vec<u8>> {
    let named = text.strip_prefix(b"gitdir: ")?;
    follow(folder, named.strip_suffix(b"\n").unwrap_or(named))
}

/// Where `path` leads from `folder`. A `..` may only come first, since later it could climb out
/// of a symlink.
pub fn follow(folder: &[u8], path: &[u8]) -> Option<Vec<u8>> {
    let mut at = if path.starts_with(b"/") { b"/" } else { folder }.to_vec();
    let mut has_descended = false;
    for name in names(path) {
        match name {
            _ if name.iter().any(u8::is_ascii_control) => return None,
            b"." => {}
            b".." if has_descended => return None,
            b".." => at = split(&at).0.to_vec(),
            name => (at, has_descended) = (join(&at, name), true),
        }
    }
    Some(at)
}

/// The relative path from the folder `from` to `to`.
pub fn relative_path(from: &[u8], to: &[u8]) -> Vec<u8> {
    let shared = names(from).zip(names(to)).take_while(|(one, other)| one == other).count();
    let up = names(from).skip(shared).map(|_| &b".."[..]);
    up.chain(names(to).skip(shared)).collect::<Vec<_>>().join(&b'/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointer_is_followed_only_where_its_text_says_all() {
        let target = |text: &str| pointer_target(b"/p/lib", text.as_bytes());
        assert_eq!(target("gitdir: ../.git/modules/lib\n").unwrap(), b"/p/.git/modules/lib");
        assert_eq!(target("gitdir: /p/.git/worktrees/a").unwrap(), b"/p/.git/worktrees/a");
        for text in ["gitdir: link/../../.git", "gitdir: ../.git\r\n", "gitdir: a\nb", "../.git"] {
            assert_eq!(target(text), None, "{text}");
        }
        assert_eq!(relative_path(b"/p/.git/modules/lib", b"/p/lib"), b"../../../lib");
    }
}
