//! The host's PATH, and which new programs would go before one that is on it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use vfs::bytes_path::{as_bytes, as_path, split};
use vfs::view::Route;

use super::route::passes;

pub struct SearchPath {
    folders: Vec<Folder>,
}

enum Folder {
    Absolute(Route),
    /// It is found from wherever the user is, so any folder whose path ends so is on PATH.
    Relative(PathBuf),
}

impl Folder {
    fn is(&self, folder: &[u8]) -> bool {
        match self {
            Folder::Absolute(route) => as_bytes(&route.end) == folder,
            Folder::Relative(ending) => as_path(folder).ends_with(ending),
        }
    }

    fn program(&self, name: &[u8]) -> Option<PathBuf> {
        let Folder::Absolute(route) = self else { return None };
        let path = route.end.join(as_path(name));
        let found = path.metadata().ok()?;
        (found.is_file() && found.permissions().mode() & 0o111 != 0).then_some(path)
    }
}

impl SearchPath {
    pub fn new(folders: &[PathBuf]) -> SearchPath {
        let folder = |path: &PathBuf| match path.is_absolute() {
            true => Folder::Absolute(Route::to(path)),
            false => Folder::Relative(
                path.components().filter(|it| matches!(it, Component::Normal(_))).collect(),
            ),
        };
        SearchPath { folders: folders.iter().map(folder).collect() }
    }

    pub fn has(&self, folder: &[u8]) -> bool {
        self.folders.iter().any(|each| each.is(folder))
    }

    /// Whether a symlink at `path` would put another folder on PATH.
    pub fn passes(&self, path: &[u8]) -> bool {
        let path = as_path(path);
        self.folders.iter().any(|folder| match folder {
            Folder::Absolute(route) => passes(route, path),
            Folder::Relative(ending) => {
                ending.ancestors().any(|start| start != Path::new("") && path.ends_with(start))
            }
        })
    }

    /// Whether a program at `path` would run in place of one in a later folder.
    pub fn is_shadowed_by(&self, path: &[u8]) -> bool {
        let (folder, name) = split(path);
        let later = self.folders.iter().skip_while(|each| !each.is(folder)).skip(1);
        later.filter_map(|each| each.program(name)).any(|other| as_bytes(&other) != path)
    }

    /// The first program of this name that lies outside `project`, where no commit put it.
    pub fn find_outside(&self, name: &str, project: &Path) -> Option<PathBuf> {
        let mut programs = self.folders.iter().filter_map(|each| each.program(name.as_bytes()));
        programs.find(|path| !passes(&Route::to(path), project))
    }
}
