//! Absolute, normal paths as bytes: no `.`, no `..`, no doubled or trailing slash.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::host::NAME_MAX;

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn as_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    [if folder == b"/" { b"" } else { folder }, b"/", name].concat()
}

/// A path's folder and last name. The root's name is empty.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
        None => (b"/", path),
    }
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// The part of `path` below `folder`, which is empty if they are the same.
pub fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    match path.strip_prefix(folder)? {
        rest if rest.is_empty() || folder == b"/" => Some(rest),
        rest => rest.strip_prefix(b"/"),
    }
}

/// The entry of `folder` that `path` is, or is below.
pub fn first_name_below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    names(below(path, folder)?).next()
}

/// Orders paths so that all below a folder comes straight after it.
pub fn tree_order(one: &[u8], other: &[u8]) -> Ordering {
    const BLOCK: usize = 128;
    let blocks = one.chunks_exact(BLOCK).zip(other.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(one, other)| one == other).count();
    let rest = one[start..].iter().zip(&other[start..]);
    let common = start + rest.take_while(|(one, other)| one == other).count();
    let rank = |path: &[u8]| path.get(common).map(|&byte| if byte == b'/' { 0 } else { byte });
    rank(one).cmp(&rank(other))
}

/// Whether a folder could hold an entry called `name`.
pub fn is_valid_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= NAME_MAX
        && !name.iter().any(|&byte| byte == b'/' || byte == 0)
}

/// Whether `path` has the form that this module expects.
pub fn is_normal(path: &[u8]) -> bool {
    path.strip_prefix(b"/")
        .is_some_and(|rest| rest.is_empty() || rest.split(|&byte| byte == b'/').all(is_valid_name))
}
