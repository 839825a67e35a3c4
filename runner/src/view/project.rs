//! Finds the project, and shows the parts of its repository that lie outside it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use review::repository::{common_folder, git_folder, linked_worktree, outside_git_folder};
use vfs::View;

/// The most linked worktrees of one repository that are looked at.
const MAX_WORKTREES: usize = 1024;

/// The project of a command started in `folder`, which is absolute and free of symlinks: the git
/// work tree that holds it, or else the folder itself.
pub(crate) fn project_of(folder: &Path, home: Option<&Path>) -> PathBuf {
    folder.ancestors().find(|top| is_work_tree(top, home)).unwrap_or(folder).to_owned()
}

/// Whether `top` is that of a git work tree which claims the folders below it.
///
/// A repository at or above `home`, as dotfiles are kept, does not. Nor does one in a folder where
/// anybody could have planted it.
pub(crate) fn is_work_tree(top: &Path, home: Option<&Path>) -> bool {
    let is_shared = || top.metadata().is_ok_and(|found| found.mode() & 0o1002 == 0o1002);
    let holds_home =
        || home.and_then(|it| it.canonicalize().ok()).is_some_and(|it| it.starts_with(top));
    top.parent().is_some() && git_folder(top).is_some() && !is_shared() && !holds_home()
}

/// Shows the git folder of a linked worktree or a submodule, and the `.git` file of each of the
/// repository's other worktrees, without which git would take them for deleted.
pub(crate) fn show_git_folder(view: &mut View) {
    let outside = outside_git_folder(&view.project);
    if let Some(folder) = &outside {
        view.show(folder).let_reach_host(folder);
    }
    let inside = || Some(view.project.join(".git")).filter(|folder| !folder.is_symlink());
    let Some(repository) = outside.or_else(inside) else { return };
    for top in linked_worktrees(&repository) {
        if !top.starts_with(&view.project) {
            view.show(top.join(".git"));
        }
    }
}

/// The tops of the linked worktrees that share a repository with `git_folder`.
pub(super) fn linked_worktrees(git_folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = common_folder(git_folder).join("worktrees").read_dir().into_iter().flatten();
    entries.flatten().take(MAX_WORKTREES).filter_map(|entry| linked_worktree(&entry.path()))
}
