//! Where a run starts, which gives a policy's paths their meaning.

use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::spec::Pattern;
use crate::state;
use crate::view::project_of;

/// The working folder, its project and the home folder.
#[derive(Clone, Debug)]
pub struct Place {
    pub(crate) folder: PathBuf,
    pub(crate) project: PathBuf,
    pub(crate) home: Option<PathBuf>,
}

impl Place {
    /// This process's working folder.
    pub fn here() -> Result<Place> {
        Place::at(".")
    }

    /// Another working folder.
    pub fn at(folder: impl AsRef<Path>) -> Result<Place> {
        let folder = folder.as_ref().canonicalize().at("enter", folder)?;
        let home = state::home();
        Ok(Place { project: project_of(&folder, home.as_deref()), folder, home })
    }

    /// The git work tree that holds the working folder, or else that folder.
    pub fn project(&self) -> &Path {
        &self.project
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

    /// A pattern made absolute, with any glob still in it.
    pub(crate) fn absolute_pattern(&self, pattern: &Pattern) -> PathBuf {
        self.expand(&pattern.text, &self.project.join(&pattern.folder))
    }

    /// Whether `path` is named inside the project but a symlink, which an earlier guest may have
    /// left there, takes it elsewhere.
    pub(super) fn is_diverted(&self, path: &Path) -> bool {
        let is_home = self.home.as_ref() == Some(&self.project);
        let mut steps = path.ancestors().take_while(|step| step.starts_with(&self.project));
        !is_home && steps.any(Path::is_symlink)
    }

    /// The working folder, relative to the project's top.
    pub(crate) fn depth(&self) -> &Path {
        self.folder.strip_prefix(&self.project).unwrap_or(Path::new(""))
    }
}
