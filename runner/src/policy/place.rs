//! Where a run starts, which gives a policy's paths their meaning.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use vfs::view::defaults::project_of;

use crate::error::{Context, Result};
use crate::state;

/// The working folder, its project and the home folder.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) folder: PathBuf,
    pub(crate) project: PathBuf,
    pub(crate) home: Option<PathBuf>,
}

impl Place {
    pub(crate) fn here() -> Result<Place> {
        let folder = std::env::current_dir().at("enter", ".")?;
        let home = state::home();
        Ok(Place { project: project_of(&folder, home.as_deref()), folder, home })
    }

    /// The folder of the user's own policy and profiles.
    pub(super) fn settings(&self) -> Option<PathBuf> {
        let moved = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let usual = || Some(self.home.as_ref()?.join(".config"));
        Some(moved.filter(|folder| folder.is_absolute()).or_else(usual)?.join("usrun"))
    }

    /// `path` made absolute: from the home folder after a `~`, and otherwise from `start`.
    pub(crate) fn expand(&self, path: impl AsRef<Path>, start: &Path) -> PathBuf {
        match (path.as_ref().strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => start.join(path),
        }
    }

    /// A policy's path made absolute.
    pub(crate) fn absolute(&self, path: impl AsRef<Path>) -> PathBuf {
        self.expand(path, &self.project)
    }

    /// A flag's path, which starts at the working folder, as a policy writes it.
    pub(crate) fn as_policy_path(&self, path: &OsStr, may_be_glob: bool) -> OsString {
        if is_relative(path) && !(may_be_glob && is_bare_glob(path)) {
            self.depth().join(path).into()
        } else {
            path.to_owned()
        }
    }

    /// A policy's pattern as a flag writes it. It stays relative, since the project's own path
    /// may read as a glob.
    pub(crate) fn as_flag_pattern(&self, pattern: &OsStr) -> OsString {
        if is_relative(pattern) && !is_bare_glob(pattern) {
            self.depth().iter().map(|_| "..").collect::<PathBuf>().join(pattern).into()
        } else {
            pattern.to_owned()
        }
    }

    /// Whether `path` is named inside the project but a symlink, which an earlier guest may have
    /// left there, takes it elsewhere.
    pub(super) fn is_diverted(&self, path: &Path) -> bool {
        let is_home = self.home.as_ref() == Some(&self.project);
        let mut steps = path.ancestors().take_while(|step| step.starts_with(&self.project));
        !is_home && steps.any(Path::is_symlink)
    }

    fn depth(&self) -> &Path {
        self.folder.strip_prefix(&self.project).unwrap_or(Path::new(""))
    }
}

fn is_relative(path: &OsStr) -> bool {
    Path::new(path).is_relative() && !Path::new(path).starts_with("~")
}

/// Whether it is a glob without a slash, which applies throughout the project.
fn is_bare_glob(pattern: &OsStr) -> bool {
    Path::new(pattern).iter().count() == 1
        && pattern.as_bytes().iter().any(|byte| b"*?[{".contains(byte))
}
