//! Decides which `.env` files are private. It is asked as each is met, so nothing is scanned.
//!
//! Owns a small cache of what git indexes say. Its lock is a leaf, not held across I/O.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{git_index, project};

/// `.env.example` and its kin document the variables and hold no values.
const EXAMPLE_WORDS: &[&str] = &["defaults", "dist", "example", "sample", "schema", "template"];

const CACHED_INDEXES: usize = 16;

/// An index's path, and its change time, which git's every write of it moves.
type IndexVersion = (PathBuf, i64, i64);
type TrackedPaths = Arc<[Vec<u8>]>;

static TRACKED: Mutex<Vec<(IndexVersion, TrackedPaths)>> = Mutex::new(Vec::new());

/// Whether the host's `path` is a `.env` file to hide: not an example, not a folder (Python
/// environments go by that name), and not tracked by git, where hiding would read as a deletion.
pub fn is_private_env_file(path: &Path) -> bool {
    has_env_name(path.as_os_str().as_bytes())
        && path.symlink_metadata().is_ok_and(|found| !found.is_dir())
        && !is_tracked(path)
}

fn has_env_name(path: &[u8]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
    let Some(suffix) = name.strip_prefix(b".env") else { return false };
    matches!(suffix.first(), None | Some(b'.' | b'-' | b'_'))
        && !suffix.split(|byte| !byte.is_ascii_alphabetic()).any(|word| {
            EXAMPLE_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
        })
}

fn is_tracked(path: &Path) -> bool {
    let repository =
        path.ancestors().skip(1).find_map(|top| Some((top, project::git_folder(top)?)));
    let Some((top, git_folder)) = repository else { return false };
    let Ok(relative) = path.strip_prefix(top) else { return false };
    tracked_env_files(top, &git_folder)
        .is_some_and(|tracked| tracked.iter().any(|name| name == relative.as_os_str().as_bytes()))
}

fn tracked_env_files(top: &Path, git_folder: &Path) -> Option<TrackedPaths> {
    let path = git_folder.join("index");
    let metadata = path.metadata().ok()?;
    let version = (path, metadata.ctime(), metadata.ctime_nsec());
    if let Some((_, tracked)) = TRACKED.lock().iter().find(|(known, _)| *known == version) {
        return Some(Arc::clone(tracked));
    }
    let tracked: TrackedPaths = git_index::tracked_by_git(top, has_env_name).into();
    let mut cache = TRACKED.lock();
    cache.truncate(CACHED_INDEXES - 1);
    cache.insert(0, (version, Arc::clone(&tracked)));
    Some(tracked)
}
