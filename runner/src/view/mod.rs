//! The view that a guest gets unless the user says otherwise.
//!
//! It holds the system folders, the project, and of the rest only programs, toolchains and
//! harmless settings. Building it scans no tree. What it reads in the project
//! may come from an earlier guest, so that can show a program at most, never a folder of choice.

mod links;
mod places;
mod programs;
mod project;
pub(crate) mod tracked;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use review::repository::read_small_file;
use vfs::View;
use vfs::view::{Reasons, resolve};

pub(crate) use self::links::{Access, check_symlinks};
pub(crate) use self::project::{is_work_tree, project_of, show_git_folder};

/// What a default view is built from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ViewInputs<'a> {
    /// See [`project_of`].
    pub(crate) project: &'a Path,
    /// The user's home folder.
    pub(crate) home: Option<&'a Path>,
    /// The guest's environment, which names toolchains.
    pub(crate) variables: &'a BTreeMap<OsString, OsString>,
    /// Programs that the guest must be able to run wherever they lie.
    pub(crate) programs: &'a [PathBuf],
    /// Paths that the user asked to show. Naming a credential shows it; naming a folder above
    /// one does not.
    pub(crate) shown: &'a [PathBuf],
    /// The `.env` files to show because git tracks them.
    pub(crate) tracked: &'a [PathBuf],
}

impl ViewInputs<'_> {
    /// The value of a variable, if it is an absolute path.
    fn path_in(&self, variable: &str) -> Option<&Path> {
        self.variables.get(OsStr::new(variable)).map(Path::new).filter(|path| path.is_absolute())
    }

    /// Where an entry of a table in [`places`] lies: at its usual place, and wherever a variable
    /// has moved it.
    fn locate(&self, entry: &str) -> impl Iterator<Item = PathBuf> {
        let moved = places::MOVABLE.iter().filter_map(move |(usual, variable)| {
            let rest = entry.strip_prefix(usual)?;
            let rest = if rest.is_empty() { rest } else { rest.strip_prefix('/')? };
            Some(self.path_in(variable)?.join(rest).components().collect())
        });
        self.home.map(|home| home.join(entry)).into_iter().chain(moved)
    }

    /// Whether the way to `path` leads through the project, under whatever name.
    fn is_named_in_project(&self, path: &Path) -> bool {
        let identity = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino())).ok();
        let mut named = PathBuf::new();
        for component in path.components() {
            // Going up from a real folder leaves it behind, but from a symlink it follows that.
            if component == Component::ParentDir && !named.is_symlink() && !named.ends_with("..") {
                named.pop();
            } else {
                named.push(component);
            }
        }
        let project = identity(self.project);
        named.ancestors().any(|folder| identity(folder) == project)
    }

    /// Whether `path` leads out through a symlink in the project, which a guest may have made.
    fn leaves_project(&self, path: &Path) -> bool {
        self.is_named_in_project(path) && !resolve(path).starts_with(self.project)
    }

    /// Whether showing `folder` would show the whole home folder or the host's temporary files.
    fn is_too_wide(&self, folder: &Path) -> bool {
        let Ok(folder) = folder.canonicalize() else { return true };
        let home = self.home.and_then(|home| home.canonicalize().ok());
        home.is_some_and(|home| home.starts_with(&folder))
            || places::PRIVATE.iter().any(|(private, _)| Path::new(private).starts_with(&folder))
    }
}

/// Builds the default view.
pub(crate) fn default_view(inputs: &ViewInputs) -> View {
    let mut view = View::new(inputs.project);
    for (folder, mode) in places::PRIVATE {
        view.private(folder, *mode);
    }
    show_system(&mut view, inputs);
    show_home(&mut view, inputs);
    programs::show(&mut view, inputs);
    show_git_folder(&mut view);
    let secret_settings = show_settings(&mut view, inputs);
    hide_credentials(&mut view, inputs, secret_settings);
    view
}

/// Builds a view with nothing of the user's but the project and the shown paths, and an empty
/// folder at `guest_home`. Neither variables nor programs nor the project's files add to it.
pub(crate) fn anonymous_view(inputs: &ViewInputs, guest_home: &Path) -> View {
    let inputs = &ViewInputs { variables: &BTreeMap::new(), ..*inputs };
    let mut view = View::new(inputs.project);
    for (folder, mode) in places::PRIVATE {
        view.private(folder, *mode);
    }
    view.private(guest_home, 0o700);
    show_system(&mut view, inputs);
    hide_credentials(&mut view, inputs, Vec::new());
    view
}

/// Builds a view of the unpacked `image`, with the project and the shown paths mounted in it.
/// `guest_home` exists there even if the image lacks it.
pub(crate) fn image_view(inputs: &ViewInputs, image: &Path, guest_home: &Path) -> View {
    let mut view = View::over_image(image, inputs.project);
    for (folder, mode) in places::PRIVATE {
        view.private(folder, *mode);
    }
    // The sentry puts files in /etc.
    for folder in [guest_home, Path::new("/etc")] {
        view.show_empty(folder);
    }
    hide_credentials(&mut view, inputs, Vec::new());
    view
}

fn show_existing(view: &mut View, path: impl AsRef<Path>) {
    if path.as_ref().exists() {
        view.show(path);
    }
}

fn show_system(view: &mut View, inputs: &ViewInputs) {
    for folder in places::SYSTEM {
        show_existing(view, folder);
    }
    for link in places::LINKS_INTO_RUN {
        view.show_empty(link);
    }
    for variable in places::CERTIFICATE_VARIABLES {
        if let Some(path) = inputs.path_in(variable)
            && !places::is_in_system(path)
            && !inputs.is_too_wide(path)
            && !inputs.leaves_project(path)
        {
            view.show(path);
        }
    }
}

fn show_home(view: &mut View, inputs: &ViewInputs) {
    if let Some(home) = inputs.home {
        view.show_empty(home);
    }
    for path in places::HOME_SHOWN.iter().flat_map(|entry| inputs.locate(entry)) {
        if path.exists() && !inputs.is_too_wide(&path) {
            view.show(path);
        }
    }
}

/// Shows the user's settings files, and returns those that it left out for a credential in them.
fn show_settings(view: &mut View, inputs: &ViewInputs) -> Vec<PathBuf> {
    let (harmless, secret): (Vec<_>, _) = (places::HOME_SETTINGS.iter())
        .flat_map(|entry| inputs.locate(entry))
        .filter_map(|path| Some((read_small_file(&path)?, path)))
        .partition(|(text, _)| !places::mentions_credential(text));
    for (_, path) in harmless {
        view.show(path);
    }
    secret.into_iter().map(|(_, path)| path).collect()
}

/// Adds the rules that hide, and those that show what the user chose, the narrowest last.
fn hide_credentials(view: &mut View, inputs: &ViewInputs, secret_settings: Vec<PathBuf>) {
    let home = inputs.home.and_then(|home| home.canonicalize().ok());
    let resolved = ViewInputs { home: home.as_deref(), ..*inputs };
    let mut secrets: Vec<PathBuf> = (places::SYSTEM_SECRETS.iter().map(PathBuf::from))
        .chain(places::HOME_SECRETS.iter().flat_map(|entry| resolved.locate(entry)))
        .chain(places::SECRET_VARIABLES.iter().filter_map(|v| Some(resolved.path_in(v)?.into())))
        .chain(secret_settings)
        .collect();
    secrets.retain(|secret| secret.as_os_str() != "/dev/null");
    // A secret may be a symlink, and its target is as secret.
    let targets: Vec<PathBuf> = (secrets.iter())
        .filter(|secret| secret.exists())
        .filter_map(|secret| secret.canonicalize().ok().filter(|target| target != secret))
        .collect();
    secrets.extend(targets);

    let project = view.project.clone();
    let chosen: Vec<PathBuf> =
        (inputs.shown.iter().chain([&project])).map(|path| resolve(path)).collect();
    if view.image().is_some() {
        // What the image has at such a path is no secret of the host's.
        secrets.retain(|secret| chosen.iter().any(|shown| secret.starts_with(shown)));
    }
    let mut rules: Vec<(&Path, bool)> = (secrets.iter().map(|path| (&**path, false)))
        .chain(chosen.iter().map(|path| (&**path, true)))
        .collect();
    rules.sort_by_cached_key(|&(path, is_chosen)| (path.components().count(), is_chosen));
    for (path, is_chosen) in rules {
        view.add_rule(path, !is_chosen);
    }

    hide_env_files(view, inputs.tracked);
    for path in inputs.shown {
        if path.is_dir() {
            view.show(path)
        } else {
            view.exempt(path)
        };
    }
}

/// Hides the project's `.env` files but the `tracked` ones. What is hidden already stays so.
fn hide_env_files(view: &mut View, tracked: &[PathBuf]) {
    let earlier = (!tracked.is_empty()).then(|| Reasons::new(view).ok()).flatten();
    view.hide_env_files(view.project.clone());
    let is_visible =
        |path: &&PathBuf| earlier.as_ref().is_some_and(|it| it.absence(path).is_none());
    for path in tracked.iter().filter(is_visible) {
        view.add_rule(path, false);
    }
}
