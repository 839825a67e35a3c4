//! Keeping the user's commits reachable when a forced commit overwrites git's refs.

use std::collections::BTreeSet;

use super::objects::is_repository;
use crate::Overlay;
use vfs::bytes_path::{as_path, below, join, split};

const LARGEST_LIST: u64 = 64 << 20;

/// Files that git rewrites for each command, so that either side's will do.
pub fn is_scratch(relative: &[u8]) -> bool {
    matches!(relative, b"COMMIT_EDITMSG" | b"FETCH_HEAD" | b"ORIG_HEAD" | b"AUTO_MERGE" | b"gc.pid")
}

/// Whether the file is named after its content, so that two versions mean the same.
pub fn is_object(relative: &[u8]) -> bool {
    below(relative, b"objects").is_some_and(|rest| below(rest, b"info").is_none())
}

/// The repository on the host that a file in `git_dir` belongs to, which may be a submodule's,
/// and the file's path in it.
pub fn repository_of<'a>(path: &'a [u8], git_dir: &'a [u8]) -> (&'a [u8], &'a [u8]) {
    let above = std::iter::successors(Some(split(path).0), |at| Some(split(at).0));
    let found = above.take_while(|at| at.len() > git_dir.len()).find(|at| is_repository(at));
    let repository = found.unwrap_or(git_dir);
    (repository, below(path, repository).unwrap_or_default())
}

/// The objects that the host's version of `relative`, in `git_dir`, keeps reachable and the
/// guest's does not name.
pub fn host_tips(overlay: &Overlay, git_dir: &[u8], relative: &[u8]) -> BTreeSet<Vec<u8>> {
    let on_host = |relative| overlay.read_host_file(&join(git_dir, relative), LARGEST_LIST);
    let is_ref = relative.ends_with(b"HEAD") || relative.windows(5).any(|part| part == b"refs/");
    let text = match on_host(relative) {
        Some(text) if is_ref || relative.ends_with(b"packed-refs") => text,
        // The host has packed the ref, and the guest's loose one will shadow it.
        None if is_ref => {
            (on_host(b"packed-refs").unwrap_or_default().split(|&byte| byte == b'\n'))
                .find(|line| line.strip_suffix(relative).is_some_and(|rest| rest.ends_with(b" ")))
                .map(Vec::from)
                .unwrap_or_default()
        }
        _ => return BTreeSet::new(),
    };
    let path = join(git_dir, relative);
    let guests = overlay.read_file(as_path(&path), LARGEST_LIST).ok().flatten();
    &object_names(&text) - &object_names(&guests.unwrap_or_default())
}

/// The names that start the lines of a ref, a list of packed refs or a reflog.
fn object_names(text: &[u8]) -> BTreeSet<Vec<u8>> {
    let is_name = |word: &&[u8]| {
        matches!(word.len(), 40 | 64)
            && word.iter().all(u8::is_ascii_hexdigit)
            && word.iter().any(|&digit| digit != b'0')
    };
    let lines = text.split(|&byte| byte == b'\n');
    let words = lines.flat_map(|line| line.split(u8::is_ascii_whitespace).take(2));
    words.filter(is_name).map(Vec::from).collect()
}
