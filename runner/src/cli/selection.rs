//! Which overlay, and which of its changes, a command line means.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use usrun::changes::{Entry, renamed_from};
use usrun::host::resolve;
use usrun::policy::Place;
use usrun::text::display;
use usrun::{Change, Changes, Context, Error, Overlay, Result, State};

fn working_folder() -> Result<PathBuf> {
    std::env::current_dir().to("find the working folder")
}

pub(super) fn current_project() -> Result<PathBuf> {
    Ok(Place::at(working_folder()?)?.project().to_owned())
}

/// This project's overlays, the newest first; at least one.
fn of_this_project(state: &State) -> Result<Vec<Overlay>> {
    let project = current_project()?;
    let mut overlays = state.overlays()?;
    let moved = overlays.iter().find(|overlay| overlay.has_moved_to(&project)).cloned();
    overlays.retain(|overlay| overlay.project() == project);
    if overlays.is_empty() {
        moved.map_or(Ok(()), |overlay| overlay.check_project(false))?;
        let project = display(project);
        return Err(Error::BadOption(format!("{project} has no overlay; `usrun list` shows all")));
    }
    Ok(overlays)
}

/// The named overlay, or else this project's newest.
pub(super) fn newest(state: &State, name: Option<&str>) -> Result<Overlay> {
    let newest = || Ok(of_this_project(state)?.remove(0));
    let overlay = name.map_or_else(newest, |name| state.overlay(name))?;
    overlay.check_project(false).unwrap_or_else(|error| super::diagnostics::say!("{error}"));
    Ok(overlay)
}

/// The newest of this project's overlays that are in use.
pub(super) fn newest_running(state: &State) -> Result<Overlay> {
    let none = "nothing is running in this project; `usrun list` shows all overlays";
    let running = of_this_project(state)?.into_iter().find(Overlay::is_busy);
    running.ok_or_else(|| Error::BadOption(none.to_owned()))
}

/// The named overlay, or else the only one of this project's that is in use.
pub(super) fn only_running(state: &State, name: Option<&str>) -> Result<Overlay> {
    if let Some(name) = name {
        return state.overlay(name);
    }
    let mut running = of_this_project(state)?;
    running.retain(Overlay::is_busy);
    match running.len() {
        2.. => Err(several(&running)),
        _ => newest_running(state),
    }
}

/// The named overlay, or else the one of this project's that is in use, or else its only one.
pub(super) fn running_or_only(state: &State, name: Option<&str>) -> Result<Overlay> {
    match name.is_none() && of_this_project(state)?.iter().any(Overlay::is_busy) {
        true => only_running(state, None),
        false => only(state, name, |_| true),
    }
}

fn several(overlays: &[Overlay]) -> Error {
    let names: Vec<&str> = overlays.iter().map(Overlay::name).collect();
    Error::BadOption(format!("this project has several overlays; name one of {}", names.join(", ")))
}

/// What the overlay has changed: since `point`, or else compared with the host.
pub(super) fn changes(overlay: &Overlay, point: Option<&str>) -> Result<Changes> {
    point.map_or_else(|| overlay.changes(), |point| overlay.changes_since(point))
}

/// The named overlay, or else this project's newest if no older one is a `rival`.
pub(super) fn only(
    state: &State,
    name: Option<&str>,
    rival: fn(&Overlay) -> bool,
) -> Result<Overlay> {
    if let Some(name) = name {
        return state.overlay(name);
    }
    let mut overlays = of_this_project(state)?;
    if overlays[1..].iter().any(rival) {
        return Err(several(&overlays));
    }
    Ok(overlays.remove(0))
}

/// The absolute forms of paths that the user typed: from the working folder if that is in the
/// project, and otherwise from the project.
pub(super) fn absolute(paths: &[PathBuf], project: &Path) -> Result<Vec<PathBuf>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let folder = Some(working_folder()?).filter(|folder| folder.starts_with(project));
    let folder = folder.as_deref().unwrap_or(project);
    // Changes are named by the guest's tree, so inside the project the host's symlinks say nothing.
    let step = |mut path: PathBuf, name: &OsStr| {
        if !path.starts_with(project) {
            path = resolve(&path);
        }
        if name == ".." {
            path.pop();
        } else {
            path.push(name);
        }
        path
    };
    Ok(paths.iter().map(|path| folder.join(path).iter().fold(PathBuf::new(), step)).collect())
}

/// A test of whether a change lies at or below one of `paths`.
pub(super) fn covered_by(paths: &[PathBuf]) -> impl Fn(&Change) -> bool {
    let paths: HashSet<&Path> = paths.iter().map(PathBuf::as_path).collect();
    move |change| {
        let is_covered = |changed: &Path| changed.ancestors().any(|above| paths.contains(above));
        is_covered(&change.path) || renamed_from(change).is_some_and(is_covered)
    }
}

/// The entries at and below `paths`, or all if there are none. With `all`, or when a path points
/// into a fold, what it covers comes unfolded.
pub(super) fn entries<'a>(changes: &'a Changes, paths: &[PathBuf], all: bool) -> Vec<Entry<'a>> {
    let mut entries = changes.entries();
    let is_covered = covered_by(paths);
    entries.retain(|entry| paths.is_empty() || is_covered(entry.change));
    for entry in &mut entries {
        let is_named = |path: &PathBuf| {
            entry.change.path.starts_with(path)
                && entry.fold.and_then(|fold| fold.root()).is_none_or(|root| path.starts_with(root))
        };
        if all || paths.iter().any(is_named) {
            entry.fold = None;
        }
    }
    entries
}
