//! The view that a guest gets unless the user says otherwise.
//!
//! It holds the system folders, the project, and of the rest only programs, toolchains and
//! harmless settings. Building it scans no tree. What it reads in the project
//! may come from an earlier guest or a stranger, so that can show only what is recognisably a program,
//! an interpreter, a package store or a git folder.

mod git;
mod links;
mod places;
mod programs;
mod project;
mod secrets;
mod settings;
pub(crate) mod tracked;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use vfs::View;
use vfs::view::resolve;

pub(crate) use self::links::{Access, check_symlinks};
pub(crate) use self::places::is_private_key;
pub(crate) use self::project::{is_work_tree, project_of, show_git_folder};
use self::secrets::Settings;
pub(crate) use self::secrets::tracked_warning;
pub(crate) use self::settings::{named_authorities, needed_variables};
use crate::state::State;

/// What a default view is built from.
#[derive(Clone, Copy)]
pub(crate) struct ViewInputs<'a> {
    /// `None` for a client's project, which is never given to the host's git.
    pub(crate) state: Option<&'a State>,
    /// See [`project_of`].
    pub(crate) project: &'a Path,
    /// The working folder, which is in the project.
    pub(crate) folder: &'a Path,
    /// The user's home folder.
    pub(crate) home: Option<&'a Path>,
    /// The guest's environment, which names toolchains.
    pub(crate) variables: &'a BTreeMap<OsString, OsString>,
    /// The user's variables that the guest does not get, since they look like credentials.
    pub(crate) withheld: &'a [OsString],
    /// Programs that the guest must be able to run wherever they lie.
    pub(crate) programs: &'a [PathBuf],
    /// Paths that the user asked to show. Naming a credential shows it; naming a folder above
    /// one does not.
    pub(crate) shown: &'a [PathBuf],
    /// Those of them that the guest's changes are copied to.
    pub(crate) persisted: &'a [PathBuf],
    /// The `.env` files and settings to show whole because git tracks them.
    pub(crate) tracked: &'a [PathBuf],
    pub(crate) has_ssh_agent: bool,
}

impl<'a> ViewInputs<'a> {
    /// For a view that takes nothing from the user's variables or the project's files.
    pub(crate) fn bare(project: &'a Path, home: Option<&'a Path>, shown: &'a [PathBuf]) -> Self {
        static NO_VARIABLES: BTreeMap<OsString, OsString> = BTreeMap::new();
        ViewInputs {
            state: None,
            project,
            folder: project,
            home,
            variables: &NO_VARIABLES,
            withheld: &[],
            programs: &[],
            shown,
            persisted: &[],
            tracked: &[],
            has_ssh_agent: false,
        }
    }

    /// The value of a variable, if it is an absolute path.
    fn path_in(&self, variable: &str) -> Option<&Path> {
        self.variables.get(OsStr::new(variable)).map(Path::new).filter(|path| path.is_absolute())
    }

    /// A variable of the guest's, or one that was withheld from it.
    fn variable(&self, name: &str) -> Option<OsString> {
        let withheld = || std::env::var_os(self.withheld.iter().find(|it| *it == name)?);
        self.variables.get(OsStr::new(name)).cloned().or_else(withheld)
    }

    fn locate(&self, entry: &str) -> impl Iterator<Item = PathBuf> {
        places::locate(entry, self.home, self.variables)
    }

    /// The working folder, and those above it up to the project's top.
    fn project_folders(&self) -> impl Iterator<Item = &Path> {
        self.folder.ancestors().take_while(|folder| folder.starts_with(self.project))
    }

    /// The folders that are shown by name, and only to be read.
    fn shown_folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.shown.iter().filter(|path| !self.persisted.contains(path) && path.is_dir())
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
pub(crate) fn default_view(inputs: &ViewInputs, state: &State) -> View {
    let mut view = View::new(inputs.project);
    for (folder, mode) in places::PRIVATE {
        view.private(folder, *mode);
    }
    show_system(&mut view, inputs);
    show_home(&mut view, inputs);
    programs::show(&mut view, inputs);
    show_git_folder(&mut view, state);
    project::show_logical_path(&mut view, inputs);
    project::show_package_stores(&mut view, inputs);
    let mut settings =
        Settings { redacted: settings::show(&mut view, inputs, state), public: Vec::new() };
    git::show(&mut view, inputs, state, &mut settings);
    secrets::hide(&mut view, inputs, settings);
    view
}

/// Builds a view with nothing of the user's but the project and the shown paths, and an empty
/// folder at `guest_home`. Neither variables nor programs nor the project's files add to it.
pub(crate) fn anonymous_view(inputs: &ViewInputs, guest_home: &Path) -> View {
    let inputs = &ViewInputs { variables: &BTreeMap::new(), withheld: &[], ..*inputs };
    let mut view = View::new(inputs.project);
    for (folder, mode) in places::PRIVATE {
        view.private(folder, *mode);
    }
    view.private(guest_home, 0o700);
    show_system(&mut view, inputs);
    secrets::hide(&mut view, inputs, Settings::default());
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
    secrets::hide(&mut view, inputs, Settings::default());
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
        let is_in_private = |home: &PathBuf| {
            places::PRIVATE
                .iter()
                .any(|(private, _)| home.parent().is_some_and(|it| it.starts_with(private)))
        };
        if let Some(home) = home.canonicalize().ok().filter(is_in_private) {
            view.make_not_private(&home);
        }
    }
    for path in places::HOME_SHOWN.iter().flat_map(|entry| inputs.locate(entry)) {
        if path.exists() && !inputs.is_too_wide(&path) {
            view.show(path);
        }
    }
}
