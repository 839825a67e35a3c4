//! What stands in for an overlay's records where an earlier release wrote none, or a power cut
//! took them. The journal's view is only a claim, which may hide more and never show more.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vfs::View;

use super::{Metadata, Overlay, Run, STORE_NAME};
use crate::error::Result;
use crate::policy::Place;
use crate::sandbox::Builder;
use crate::spec::{Key, Spec};

/// The metadata of the overlay in `folder`, whose `overlay.json` is damaged.
pub(super) fn metadata(folder: &Path) -> Result<Option<Metadata>> {
    if let Some(run) = Run::read(folder)? {
        let metadata = Metadata::new(&run.view.project, run.view.image());
        return metadata.with_run(run).with_spec_in(folder).map(Some);
    }
    // The user confirms the journal's claim by working in that project.
    let claimed = review::claimed_view(&folder.join(STORE_NAME)).ok().flatten();
    let here = Place::here().ok().map(|place| place.project);
    here.filter(|here| claimed.is_some_and(|view| view.project == *here))
        .map(|project| Metadata::new(&project, None).with_spec_in(folder))
        .transpose()
}

/// The view that a run of the overlay would get today.
pub(super) fn view(overlay: &Overlay) -> Result<View> {
    let mut builder = Builder::default().intended_for(overlay.command());
    builder = overlay.rootfs().into_iter().fold(builder, Builder::rootfs);
    let mut shown = shown_before(overlay);
    if overlay.is_anonymous() == Some(true) {
        builder = builder.anonymous();
    } else {
        let place = overlay.place();
        let mut policy = todays_policy(overlay);
        policy.narrow(&overlay.restrictions().unwrap_or_default());
        let paths = policy.shown().chain(policy.persisted());
        shown.extend(paths.map(|path| vfs::view::resolve(&place.absolute(path))));
        policy.retain(|setting| setting.key() == Key::Hide);
        builder = builder.spec(policy);
    }
    let persisted: Vec<PathBuf> =
        overlay.metadata.persisted.iter().map(|path| (&path.0).into()).collect();
    // A path that was recorded without symlinks and has one now is another path.
    shown.retain(|path| path.canonicalize().is_ok_and(|real| real == *path));
    builder = shown.into_iter().fold(builder, Builder::show);
    let mut view = builder.view_of(&overlay.state, overlay.project(), &persisted)?;
    if let Some(claimed) = review::claimed_view(&overlay.store())? {
        view.narrow(&claimed);
    }
    Ok(view)
}

/// A faulty policy stops new runs, but must not keep the user from earlier work.
fn todays_policy(overlay: &Overlay) -> Spec {
    overlay
        .todays_policy()
        .inspect_err(|error| tracing::debug!(%error, "reviewing without today's policy"))
        .unwrap_or_default()
}

/// What the audit logs say the user has shown in this project. A fork has no log of its own.
fn shown_before(overlay: &Overlay) -> BTreeSet<PathBuf> {
    let logs = overlay.state.logs().unwrap_or_default();
    let starts = logs.iter().filter_map(|log| Some(log.read().ok()?.start));
    let of_project = starts.filter(|start| start.project.0 == overlay.project());
    of_project.flat_map(|start| start.show).map(|path| path.0.into()).collect()
}
