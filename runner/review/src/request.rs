//! What the paths that the user named for a commit stand for.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use vfs::bytes_path::{as_bytes, as_path};
use vfs::view;

use crate::guard::{Guard, Inspector};
use crate::{Launcher, Overlay};

/// What to commit.
#[derive(Clone, Debug, Default)]
pub struct CommitOptions {
    /// Absolute paths at or below which changes are taken. With none, the project's are.
    pub paths: Vec<PathBuf>,
    /// Take what is held back too.
    pub all: bool,
    /// In a conflict, take the overlay's side.
    pub force: bool,
    /// Put the work on a new branch of this name, and change nothing else.
    pub branch: Option<String>,
    /// What [`checked_out`](crate::repository::checked_out) gave when the overlay was made.
    pub started_on: Option<Vec<u8>>,
    /// What the guard needs to know.
    pub guard: Guard,
    /// The way to run git. Without one, git's part stays in the overlay.
    pub launcher: Option<Arc<dyn Launcher>>,
}

pub struct Request<'a> {
    pub options: &'a CommitOptions,
    pub inspector: Inspector<'a>,
    overlay: &'a Overlay,
    /// Each spelling of a named path, and the path as it was given.
    named: FxHashMap<PathBuf, &'a Path>,
}

impl<'a> Request<'a> {
    pub fn new(overlay: &'a Overlay, options: &'a CommitOptions) -> Request<'a> {
        // A path is taken as it stands too: the host may have a symlink where the guest has not.
        let spellings = |path: &Path| {
            let resolved = path.parent().zip(path.file_name());
            let resolved = resolved.map(|(parent, name)| view::resolve(parent).join(name));
            [path.components().collect(), resolved.unwrap_or_else(|| view::resolve(path))]
        };
        let named = (options.paths.iter())
            .flat_map(|path| spellings(path).map(|spelling| (spelling, &**path)))
            .collect();
        Request { options, inspector: Inspector::new(overlay, &options.guard), overlay, named }
    }

    /// The named paths at or above `path`: each as it stands there, and as it was given.
    pub fn names<'p>(&self, path: &'p Path) -> impl Iterator<Item = (&'p Path, &'a Path)> {
        let above = path.ancestors().filter(|_| !self.named.is_empty());
        above.filter_map(|at| Some((at, *self.named.get(at)?)))
    }

    pub fn is_named(&self, path: &[u8]) -> bool {
        self.named.contains_key(as_path(path))
    }

    /// Whether a change at `path` is asked for, if it is not held.
    pub fn covers(&self, path: &[u8]) -> bool {
        self.named.is_empty() || self.names(as_path(path)).next().is_some()
    }

    /// Whether a held file at `path` is asked for. Naming the project is not naming a hook in it.
    pub fn releases(&self, path: &[u8]) -> bool {
        let is_held =
            |(name, _): (&Path, _)| self.inspector.hold_of_folder(as_bytes(name)).is_some();
        self.options.all && self.covers(path)
            || self.is_named(path)
            || self.names(as_path(path)).any(is_held)
    }

    /// Whether a named path could be one that a commit in git waits for.
    pub fn names_held_path(&self) -> bool {
        self.named.keys().map(|path| as_bytes(path)).any(|path| {
            self.options.all
                || path.ends_with(b"/HEAD")
                || self.overlay.lower.view.scope_of(path).is_hidden()
                || self.inspector.hold_by_path(path).is_some()
        })
    }
}
