//! Finds the project, and shows the parts of it that lie elsewhere: git folders and packages.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use review::repository::{
    common_folder, git_folder, linked_worktree, outside_git_folder, read_small_file,
    separate_git_folder,
};
use vfs::View;
use vfs::view::Route;

use super::ViewInputs;
use crate::state::State;

/// The most linked worktrees of one repository that are looked at.
const MAX_WORKTREES: usize = 1024;
/// The most folders that a repository borrows objects from, and the most packages looked at.
const MAX_LENDERS: usize = 32;
const MAX_PACKAGES: usize = 64;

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

/// Shows the git folder if that lies elsewhere, the objects that it borrows, and the `.git` file of
/// each of the repository's other worktrees, without which git would take them for deleted.
pub(crate) fn show_git_folder(view: &mut View, state: &State) {
    let dot_git = view.project.join(".git");
    let separate = || separate_git_folder(&view.project).filter(|_| is_users(state, &dot_git));
    let outside = outside_git_folder(&view.project).or_else(separate);
    if let Some(folder) = &outside {
        view.show(folder).let_reach_host(folder);
        if dot_git.is_symlink() && dot_git.is_dir() {
            view.show(&dot_git);
        }
    }
    let Some(repository) = outside.or(Some(dot_git).filter(|it| !it.is_symlink())) else { return };
    show_borrowed_objects(view, state, &repository.join("objects"));
    for top in linked_worktrees(&repository) {
        if !top.starts_with(&view.project) {
            view.show(top.join(".git"));
        }
    }
}

/// Whether no commit can have brought `pointer`, nor a symlink on the way from it.
pub(super) fn is_users(state: &State, pointer: &Path) -> bool {
    let Route { links, .. } = Route::to(pointer);
    !links.iter().map(PathBuf::as_path).chain([pointer]).any(|it| state.may_be_a_guests(it))
}

fn show_borrowed_objects(view: &mut View, state: &State, objects: &Path) {
    let is_store = |folder: &Path| {
        folder.canonicalize().is_ok_and(|it| it.ends_with("objects") && it.join("info").is_dir())
    };
    if objects.is_symlink() && is_store(objects) && is_users(state, objects) {
        view.show(objects);
    }
    let mut pending = vec![objects.to_owned()];
    for _ in 0..MAX_LENDERS {
        let Some(objects) = pending.pop() else { return };
        let list = objects.join("info/alternates");
        let text = read_small_file(&list).filter(|_| is_users(state, &list)).unwrap_or_default();
        let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        for lender in lines.take(MAX_LENDERS).map(|line| objects.join(OsStr::from_bytes(line))) {
            if is_store(&lender) {
                view.show(&lender);
                pending.push(lender);
            }
        }
    }
}

/// Shows the symlinks by which the user's shell has entered the working folder.
pub(super) fn show_logical_path(view: &mut View, inputs: &ViewInputs) {
    let is_same = |path: &&Path| path.canonicalize().is_ok_and(|real| real == inputs.folder);
    if let Some(path) = inputs.path_in("PWD").filter(|it| *it != inputs.folder).filter(is_same) {
        view.show_empty(path);
    }
}

/// Shows the stores that `node_modules` is a link to, or has links into.
pub(super) fn show_package_stores(view: &mut View, inputs: &ViewInputs) {
    // pnpm's store has a folder for each version of its layout.
    let is_store = |folder: &&Path| {
        let name = folder.file_name().unwrap_or_default().as_bytes();
        name == b"node_modules"
            || matches!(name, [b'v', b'1'..=b'9'] | [b'v', b'1'..=b'9', b'0'..=b'9'])
                && ["files", "links"].iter().all(|it| folder.join(it).is_dir())
    };
    for packages in inputs.project_folders().map(|folder| folder.join("node_modules")) {
        let Ok(entries) = packages.read_dir() else { continue };
        let entries = entries.flatten().take(MAX_PACKAGES);
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        // One is enough, since a manager has one store.
        let mut links =
            [packages.clone()].into_iter().chain(links.map(|entry| entry.path()).take(4));
        links.find_map(|link| {
            let target = link.canonicalize().ok().filter(|it| !it.starts_with(inputs.project))?;
            let outside = target.ancestors().take_while(|folder| !inputs.is_too_wide(folder));
            let store = outside.filter(is_store).last()?;
            view.show(store).show(link).hide_env_files(store);
            Some(())
        });
    }
}

/// The tops of the linked worktrees that share a repository with `git_folder`.
pub(super) fn linked_worktrees(git_folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = common_folder(git_folder).join("worktrees").read_dir().into_iter().flatten();
    entries.flatten().take(MAX_WORKTREES).filter_map(|entry| linked_worktree(&entry.path()))
}
