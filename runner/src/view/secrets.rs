//! Adds the rules that hide and redact credentials, under every name that can be found for them.

use std::collections::VecDeque;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use review::repository::read_small_file;
use vfs::View;
use vfs::view::credentials::holds_credential;
use vfs::view::{Reasons, has_env_name, has_settings_name, resolve};

use super::{ViewInputs, places, tracked};
use crate::text::display;

/// How many names in one folder of credentials are looked at for links.
const MAX_NAMES: usize = 128;
/// How many names in a folder of the project are.
const MAX_PROJECT_NAMES: usize = 4096;

/// Files that the user's settings have brought into view.
#[derive(Default)]
pub(super) struct Settings {
    /// Those that may hold a credential, without symlinks.
    pub(super) redacted: Vec<PathBuf>,
    /// Public keys, which are shown even in a hidden folder.
    pub(super) public: Vec<PathBuf>,
}

/// Adds the rules that hide, and those that show what the user chose, the narrowest last.
pub(super) fn hide(view: &mut View, inputs: &ViewInputs, settings: Settings) {
    let chosen: Vec<PathBuf> =
        (inputs.shown.iter().chain([&view.project])).map(|path| resolve(path)).collect();
    let mut found = Credentials::of(inputs, &chosen);
    let Settings { mut redacted, public } = settings;
    let mut suspects = variables_files(inputs);
    follow_project_links(inputs, &mut suspects, &mut redacted);
    leave_tracked_whole(inputs, [&mut suspects, &mut redacted]);
    suspects.into_iter().for_each(|path| found.add_file(path));
    if view.image().is_some() {
        // What the image has at such a path is no secret of the host's.
        found.paths.retain(|secret| chosen.iter().any(|shown| secret.starts_with(shown)));
    }

    let mut rules: Vec<(&Path, bool)> = (found.paths.iter().map(|path| (&**path, false)))
        .chain(chosen.iter().map(|path| (&**path, true)))
        .collect();
    rules.sort_by_cached_key(|&(path, is_chosen)| (path.components().count(), is_chosen));
    for (path, is_chosen) in rules {
        view.add_rule(path, !is_chosen);
    }
    for (path, metadata) in &found.linked {
        view.hide_hard_links(path, metadata);
    }
    for path in &redacted {
        view.redact(path);
    }
    hide_env_files(view, inputs);
    for path in &public {
        view.exempt(path);
    }
    for path in inputs.shown {
        if path.is_dir() {
            view.show(path)
        } else {
            view.exempt(path)
        };
    }
}

#[derive(Default)]
struct Credentials {
    paths: Vec<PathBuf>,
    /// The files that have other names too.
    linked: Vec<(PathBuf, Metadata)>,
}

impl Credentials {
    /// The well-known ones. Those that the user has `chosen` are not looked into.
    fn of(inputs: &ViewInputs, chosen: &[PathBuf]) -> Credentials {
        let home = inputs.home.and_then(|home| home.canonicalize().ok());
        let resolved = ViewInputs { home: home.as_deref(), ..*inputs };
        let in_home = |entries: &'static [&str]| entries.iter().flat_map(|it| resolved.locate(it));
        let named = places::SECRET_VARIABLES.iter().filter_map(|name| inputs.variable(name));
        let named = named.flat_map(|paths| std::env::split_paths(&paths).collect::<Vec<_>>());
        let named = named.filter(|path| path.is_absolute() && *path != Path::new("/dev/null"));
        let secrets = in_home(places::HOME_SECRETS).chain(named).map(|path| (path, true));
        let others = places::SYSTEM_SECRETS.iter().map(PathBuf::from);
        let others = others.chain(in_home(places::HOME_DATA)).map(|path| (path, false));

        let mut found = Credentials::default();
        for (path, is_searched) in secrets.chain(others) {
            // A secret may be a symlink, and its target is as secret.
            if let Some(real) = path.exists().then(|| path.canonicalize().ok()).flatten() {
                if is_searched && !chosen.contains(&real) {
                    found.search(&real, inputs);
                }
                found.paths.extend((real != path).then_some(real));
            }
            found.paths.push(path);
        }
        found
    }

    fn add_file(&mut self, path: PathBuf) {
        self.linked.extend(path.metadata().ok().map(|metadata| (path.clone(), metadata)));
        self.paths.push(path);
    }

    /// Finds the other names of what is at or below `top`: links' targets, and hard links.
    fn search(&mut self, top: &Path, inputs: &ViewInputs) {
        let (mut pending, mut room) = (VecDeque::from([top.to_owned()]), MAX_NAMES);
        while let Some(path) = pending.pop_front() {
            let Ok(metadata) = path.symlink_metadata() else { continue };
            if metadata.is_dir() {
                let entries = path.read_dir().into_iter().flatten().flatten().take(room);
                let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
                room -= paths.len();
                pending.extend(paths.into_iter().filter(|path| !places::is_public_in_ssh(path)));
            } else if !metadata.is_symlink() {
                self.linked.push((path, metadata));
            } else if let Ok(target) = path.canonicalize()
                && !places::is_in_system(&target)
                && !inputs.is_too_wide(&target)
                && !inputs.project.starts_with(&target)
            {
                self.add_file(target);
            }
        }
    }
}

/// The files that withheld variables name, such as `GOOGLE_APPLICATION_CREDENTIALS`.
fn variables_files(inputs: &ViewInputs) -> Vec<PathBuf> {
    let paths = inputs.withheld.iter().filter_map(|name| {
        let path = Some(inputs.folder.join(std::env::var_os(name)?)).filter(|it| it.is_file())?;
        let may_be_harmless =
            ["CONFIG", "PUBLIC"].iter().any(|it| name.to_string_lossy().contains(it));
        (!may_be_harmless || has_credential(&path)).then_some(path)
    });
    // A helper that fetches the credential holds none.
    let paths = paths.filter_map(|path| path.canonicalize().ok());
    paths.filter(|path| !path.starts_with("/usr") && !path.starts_with("/dev")).collect()
}

/// Adds the `.env` files that have a second name, and the targets of settings that are symlinks, in
/// the working folder and in those above it in the project.
fn follow_project_links(
    inputs: &ViewInputs,
    hidden: &mut Vec<PathBuf>,
    redacted: &mut Vec<PathBuf>,
) {
    for folder in inputs.project_folders() {
        let entries = folder.read_dir().into_iter().flatten().flatten().take(MAX_PROJECT_NAMES);
        let links = entries.filter(|entry| {
            entry.file_type().is_ok_and(|kind| kind.is_symlink())
                || has_env_name(entry.file_name().as_bytes())
                    && entry.metadata().is_ok_and(|it| it.nlink() > 1)
        });
        for link in links.map(|entry| entry.path()) {
            let target = || link.canonicalize().ok().filter(|target| target.is_file());
            if has_env_name(link.as_os_str().as_bytes()) && !inputs.tracked.contains(&link) {
                hidden.extend(target().filter(|target| target.starts_with(inputs.project)));
            } else if has_settings_name(link.as_os_str().as_bytes()) {
                redacted.extend(target());
            }
        }
    }
}

/// Takes out the files that git tracks. The guest could read them from git, and would take any
/// other text for an edit.
fn leave_tracked_whole(inputs: &ViewInputs, [hidden, redacted]: [&mut Vec<PathBuf>; 2]) {
    let is_in_work_tree =
        |path: &&PathBuf| path.starts_with(inputs.project) && !path.iter().any(|it| it == ".git");
    let suspects = redacted.iter().filter(is_in_work_tree).filter(|path| has_credential(path));
    let asked: Vec<_> = hidden.iter().filter(is_in_work_tree).chain(suspects).cloned().collect();
    let Some(state) = inputs.state.filter(|_| !asked.is_empty()) else { return };
    let tracked = tracked::among(state, inputs.project, &asked);
    for path in tracked.iter().filter(|path| has_credential(path)) {
        tracing::warn!("{}", tracked_warning(path));
    }
    for paths in [hidden, redacted] {
        paths.retain(|path| !tracked.contains(path));
    }
}

fn has_credential(path: &Path) -> bool {
    read_small_file(path).is_some_and(|it| holds_credential(&it))
}

pub(crate) fn tracked_warning(path: &Path) -> String {
    format!(
        "{} seems to hold a credential, and is shown whole because git tracks it",
        display(path)
    )
}

/// Hides the `.env` files in the project and in shown folders, but the tracked ones. What is hidden
/// already stays so.
fn hide_env_files(view: &mut View, inputs: &ViewInputs) {
    let earlier = (!inputs.tracked.is_empty()).then(|| Reasons::new(view).ok()).flatten();
    view.hide_env_files(view.project.clone());
    for folder in
        inputs.shown_folders().filter(|folder| !resolve(folder).starts_with(inputs.project))
    {
        view.hide_env_files(folder);
    }
    let is_visible =
        |path: &&PathBuf| earlier.as_ref().is_some_and(|it| it.absence(path).is_none());
    for path in inputs.tracked.iter().filter(is_visible) {
        view.add_rule(path, false);
    }
}
