//! Finds the project and its git folder by reading files; git itself is never run.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const SMALL_FILE_LIMIT: u64 = 1 << 20;

/// The project of a command started in `folder`, which is absolute and free of symlinks: the git
/// work tree that holds it, or else the folder itself.
///
/// A repository at or above `home`, as dotfiles are kept, does not claim the folders below it.
/// Nor does one in a folder where anybody could have planted it.
pub fn project_of(folder: &Path, home: Option<&Path>) -> PathBuf {
    let home = home.and_then(|home| home.canonicalize().ok());
    let is_shared = |top: &Path| top.metadata().is_ok_and(|found| found.mode() & 0o1002 == 0o1002);
    folder
        .ancestors()
        .take_while(|top| top.parent().is_some())
        .take_while(|top| home.as_ref().is_none_or(|home| !home.starts_with(top)))
        .find(|top| git_folder(top).is_some() && !is_shared(top))
        .unwrap_or(folder)
        .to_owned()
}

/// The folder with the HEAD and index of the work tree whose top is `top`.
pub(super) fn git_folder(top: &Path) -> Option<PathBuf> {
    let dot_git = top.join(".git");
    let folder = if dot_git.metadata().ok()?.is_dir() {
        dot_git
    } else {
        let text = read_small_file(&dot_git)?;
        top.join(OsStr::from_bytes(text.strip_prefix(b"gitdir:")?.trim_ascii()))
    };
    folder.join("HEAD").exists().then_some(folder)
}

/// The repository of a linked worktree or a submodule, if it lies outside `project`.
///
/// The `.git` file could name any folder, so that folder must name the project in return.
pub fn outside_git_folder(project: &Path) -> Option<PathBuf> {
    let folder = git_folder(project)?.canonicalize().ok()?;
    if folder.starts_with(project) {
        return None;
    }
    let leads_to = |named: &[u8], expected: &Path| {
        let named = folder.join(OsStr::from_bytes(named.trim_ascii()));
        named.canonicalize().is_ok_and(|named| named == expected)
    };
    if let Some(link) = read_small_file(&folder.join("gitdir")) {
        let worktrees = folder.parent().filter(|parent| parent.ends_with("worktrees"))?;
        let repository = worktrees.parent()?;
        return leads_to(&link, &project.join(".git")).then(|| repository.to_owned());
    }
    let settings = read_small_file(&folder.join("config"))?;
    let work_tree = settings.split(|byte| *byte == b'\n').find_map(|line| {
        line.trim_ascii().strip_prefix(b"worktree")?.trim_ascii().strip_prefix(b"=")
    })?;
    leads_to(work_tree, project).then_some(folder)
}

/// Opens a regular file. A FIFO in its place does not block.
pub(super) fn open_regular(path: &Path) -> Option<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    file.metadata().ok()?.is_file().then_some(file)
}

/// A regular file of the host, if it is smaller than 1 MiB.
pub fn read_small_file(path: &Path) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    let mut file = open_regular(path)?.take(SMALL_FILE_LIMIT);
    file.read_to_end(&mut text).ok()?;
    (file.limit() > 0).then_some(text)
}
