//! `--isolate`: deciding whether a run gets a copy of the project, and making that copy.

use std::path::PathBuf;

use vfs::View;

use super::Builder;
use crate::error::{Context, Error, Result};
use crate::overlay::{LockedOverlay, Overlay};
use crate::spec::Key;
use crate::text::display;

impl Builder {
    /// Whether the run is isolated. A `resumed` overlay stays what it is.
    pub(super) fn is_isolated(
        &self,
        resumed: Option<&Overlay>,
        view: &View,
        persisted: &[PathBuf],
    ) -> Result<bool> {
        let was_isolated = resumed.is_some_and(Overlay::is_isolated);
        if !was_isolated && !self.spec.is_on(Key::Isolate) {
            return Ok(false);
        }
        let folders = review::isolated_folders(view);
        let overlaps = |path: &&PathBuf| {
            folders.iter().any(|folder| path.starts_with(folder) || folder.starts_with(path))
        };
        let problem = if let Some(overlay) = resumed.filter(|_| !was_isolated) {
            format!(
                "overlay {} was started without --isolate, and follows the project; \
                 leave --isolate out, or choose another name",
                overlay.name()
            )
        } else if view.project.parent().is_none() {
            "--isolate would copy all of /; start in a project's folder".to_owned()
        } else if let Some(path) = persisted.iter().find(overlaps) {
            format!(
                "{} cannot be persisted, because --isolate keeps the project apart from the \
                 host's; commit it instead",
                display(path)
            )
        } else {
            return Ok(true);
        };
        Err(Error::BadOption(problem))
    }
}

/// Gives an isolated overlay its copy, unless it has one. If that fails, a new overlay is removed.
pub(super) async fn copy_project(
    overlay: LockedOverlay,
    is_resumed: bool,
) -> Result<LockedOverlay> {
    if !overlay.is_isolated() || overlay.store().exists() {
        return Ok(overlay);
    }
    let copy = move || match review::isolate(&overlay.store(), &overlay.view()?) {
        Ok(()) => Ok(overlay),
        Err(error) if is_resumed => Err(error.into()),
        Err(error) => overlay.discard().and(Err(error.into())),
    };
    tokio::task::spawn_blocking(copy).await.to("copy the project")?
}
