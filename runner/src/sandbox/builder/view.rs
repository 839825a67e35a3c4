//! How a sandbox's settings become what its commands see: files and variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use review::repository::read_small_file;
use vfs::View;
use vfs::view::credentials::holds_credential;
use vfs::view::resolve;

use super::Builder;
use crate::error::{Context, Error, Result};
use crate::overlay::Overlay;
use crate::policy::Place;
use crate::sandbox::environment::Environment;
use crate::spec::{Key, Setting};
use crate::state::{self, State};
use crate::text::display;
use crate::view::tracked::tracked_env_files;
use crate::view::{self as defaults, Access, ViewInputs, check_symlinks, tracked_warning};

const ANONYMOUS_HOME: &str = "/home/sandbox";

/// The user's variables that mean the same in any image. Others may name the host's paths.
const PORTABLE_VARIABLES: [&str; 5] = ["CI", "COLORTERM", "NO_COLOR", "TERM", "TZ"];

/// How many tracked files are read for a warning.
const MAX_WARNED: usize = 32;

/// A view, and what was found on the way to it.
pub(super) struct Built {
    pub(super) view: View,
    /// The ranks of the user's own rules.
    pub(super) users_rules: std::ops::Range<usize>,
    /// The withheld variables that settings in the view cannot do without.
    pub(super) needed: Vec<OsString>,
    pub(super) warnings: Vec<String>,
}

impl Builder {
    /// The persisted paths, without symlinks.
    pub(super) fn persisted(&self, place: &Place) -> Vec<PathBuf> {
        self.spec.persisted().map(|path| resolve(&place.absolute(path))).collect()
    }

    /// Makes `rootfs` absolute, or takes it from the overlay that is resumed.
    pub(super) fn settle_rootfs(&mut self, resumed: Option<&Overlay>, place: &Place) -> Result<()> {
        let remembered = resumed.and_then(Overlay::rootfs);
        let named = self.spec.rootfs().map(PathBuf::as_path);
        if let Some(image) = named.or(remembered).map(|path| place.absolute(path)) {
            if image.is_file() {
                return Err(unfit(&image, "it is a file; unpack it into a folder first"));
            }
            image.read_dir().at("read the root image", &image)?;
            let entry = self.spec.entries().iter().find(|entry| entry.setting.key() == Key::Rootfs);
            let origin = entry.map_or("the overlay", |entry| &entry.origin).to_owned();
            self.spec.add(Setting::Rootfs(resolve(&image)), origin);
        }
        Ok(())
    }

    pub(super) fn environment(&self) -> Environment {
        let inherited = std::env::vars_os();
        let named = &self.variables();
        let home = self.guest_home();
        let mut environment = match (self.is_anonymous, self.spec.rootfs()) {
            (true, _) => Environment::fresh(&home, &[], inherited, named),
            (false, Some(_)) => Environment::fresh(&home, &PORTABLE_VARIABLES, inherited, named),
            (false, None) => Environment::new(inherited, named),
        };
        // They are no secrets of the host's, so none is withheld.
        let is_unnamed = |(name, _): &_| named.iter().all(|(wanted, _)| wanted != name);
        environment.variables.extend(self.image_variables().filter(is_unnamed));
        environment
    }

    /// The guest's home folder. Unless the sandbox is anonymous it is the user's. A stored image
    /// has its own, but that gives way so that shown and persisted settings are found.
    fn guest_home(&self) -> PathBuf {
        let own = (!self.is_anonymous).then(state::home).flatten();
        let mut shown = self.spec.shown().chain(self.spec.persisted());
        let is_in_own = |path: &PathBuf| {
            path.starts_with("~") || own.as_ref().is_some_and(|own| path.starts_with(own))
        };
        if let Some(home) = self.image_home().filter(|_| !shown.any(is_in_own)) {
            return home.to_owned();
        }
        own.map_or(ANONYMOUS_HOME.into(), |home| resolve(&home))
    }

    /// The view that these settings give of `project`, whatever is there now.
    pub(crate) fn view_of(
        mut self,
        state: &State,
        project: &Path,
        persisted: &[PathBuf],
    ) -> Result<View> {
        let place = Place { folder: project.into(), project: project.into(), home: state::home() };
        self.merge_overrides(&place)?;
        let mut view = self.view(state, &place, &self.environment(), persisted)?.view;
        // A symlink in its place must not make another folder the project.
        view.project = project.into();
        Ok(view)
    }

    /// Refuses a path of the settings that a guest's symlink may have redirected.
    pub(super) fn check_named_paths(&self, state: &State, place: &Place) -> Result<()> {
        let usual = || {
            let mut spec = self.spec.clone();
            spec.retain(|setting| setting.key() == Key::Hide);
            let plain = Builder { spec, is_anonymous: self.is_anonymous, ..Builder::default() };
            Ok(plain.view(state, place, &plain.environment(), &[])?.view)
        };
        for setting in self.spec.settings() {
            let Some(path) = setting.path().filter(|_| setting.key() != Key::Screen) else {
                continue;
            };
            let access = if setting.key() == Key::Show { Access::Read } else { Access::Write };
            check_symlinks(state, &place.project, (&place.absolute(path), access), usual)?;
        }
        Ok(())
    }

    pub(super) fn view(
        &self,
        state: &State,
        place: &Place,
        environment: &Environment,
        persisted: &[PathBuf],
    ) -> Result<Built> {
        let Place { folder, project, home } = place;
        if project.starts_with(state.path()) {
            let path = state.path().to_owned();
            return Err(Error::UnfitState { path, problem: "the project lies inside it" });
        }
        let shown = self.spec.shown().chain(self.spec.sockets());
        let mut shown: Vec<PathBuf> = shown.map(|path| place.absolute(path)).collect();
        for path in &shown {
            path.metadata().at("show", path)?;
        }
        shown.extend_from_slice(persisted);
        let search_path = environment.variables.get(OsStr::new("PATH"));
        let program = self.command.first().and_then(|name| find_program(name, search_path, folder));
        let is_other_work_tree =
            |path: &&PathBuf| path.join(".git").exists() && !resolve(path).starts_with(project);
        let tops = [project].into_iter().chain(shown.iter().filter(is_other_work_tree));
        let tracked: Vec<PathBuf> = tops
            .flat_map(|top| tracked_env_files(state, &resolve(top), !self.is_anonymous))
            .collect();
        let inputs = ViewInputs {
            state: (!self.is_anonymous).then_some(state),
            project,
            folder,
            home: home.as_deref(),
            variables: &environment.variables,
            withheld: &environment.withheld,
            programs: program.as_slice(),
            shown: &shown,
            persisted,
            tracked: &tracked,
            has_ssh_agent: self.spec.is_on(Key::SshAgent),
        };
        let mut view = match self.spec.rootfs() {
            Some(image) => self.image_view(image, inputs, state, persisted)?,
            None if self.is_anonymous => defaults::anonymous_view(&inputs, &self.guest_home()),
            None => defaults::default_view(&inputs, state),
        };
        let default_rules = view.rule_count();
        for pattern in self.spec.hidden() {
            let path = place.absolute_pattern(pattern);
            view.hide(&path);
            if let Some((base, glob)) = split_glob(&pattern.text, &path, project)? {
                view.hide_glob(base, &glob).map_err(|error| Error::BadOption(error.to_string()))?;
            }
        }
        let users_rules = default_rules..view.rule_count();
        view.hide(state.path());
        // Hide the image at its host path. If that lay in the project, a commit could write to it.
        if let Some(image) = self.spec.rootfs() {
            view.hide(image);
        }
        let is_exposed = |path: &&PathBuf| {
            read_small_file(path).is_some_and(|text| holds_credential(&text))
                && view.is_visible(path)
        };
        let exposed =
            tracked.iter().take(MAX_WARNED).filter(|_| !self.is_anonymous).find(is_exposed);
        let warnings = Vec::from_iter(exposed.map(|path| tracked_warning(path)));
        Ok(Built { view, users_rules, needed: defaults::needed_variables(&inputs), warnings })
    }

    fn image_view(
        &self,
        image: &Path,
        inputs: ViewInputs,
        state: &State,
        persisted: &[PathBuf],
    ) -> Result<View> {
        let mut mounted = inputs.shown.iter().map(|path| resolve(path));
        let is_root = |path: &Path| path.parent().is_none();
        if inputs.project.starts_with(image) {
            return Err(unfit(image, "the project lies inside it; start from a folder outside it"));
        } else if state.path().starts_with(image) {
            return Err(unfit(image, "usrun's state lies inside it; set USRUN_HOME"));
        } else if is_root(inputs.project) || mounted.any(|path| is_root(&path)) {
            return Err(unfit(image, "the host's / would cover it; use or show a narrower folder"));
        }
        // The host's variables say where the host's credentials are.
        let variables = &std::env::vars_os().collect();
        let inputs = ViewInputs { variables, ..inputs };
        let mut view = defaults::image_view(&inputs, image, &self.guest_home());
        if let Some(folder) = self.image_folder() {
            view.show_empty(folder);
        }
        if !self.is_anonymous {
            defaults::show_git_folder(&mut view, state);
        }
        for path in persisted {
            view.let_reach_host(path);
        }
        Ok(view)
    }
}

fn unfit(image: &Path, problem: &str) -> Error {
    Error::BadOption(format!("{} cannot be the root image: {problem}", display(image)))
}

/// Where the host would find the program `name`.
fn find_program(name: &OsStr, search_path: Option<&OsString>, folder: &Path) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(folder.join(name));
    }
    std::env::split_paths(search_path?)
        .map(|entry| folder.join(entry).join(name))
        .find(|path| access(path, AccessFlags::X_OK).is_ok() && path.is_file())
}

/// If `pattern`, whose absolute form is `path`, is a glob: the folder it starts from and the rest.
fn split_glob(pattern: &OsStr, path: &Path, project: &Path) -> Result<Option<(PathBuf, String)>> {
    let is_glob = |name: &OsStr| name.as_bytes().iter().any(|byte| b"*?[{".contains(byte));
    // The working folder's own name may hold brackets, so count from the pattern's end.
    let names = Path::new(pattern).iter().skip_while(|name| !is_glob(name)).count();
    let Some(base) = path.ancestors().nth(names).filter(|_| names > 0) else { return Ok(None) };
    let glob = path.strip_prefix(base).ok().and_then(Path::to_str).ok_or_else(|| {
        Error::BadOption(format!("the glob {} is not UTF-8; name the paths", display(pattern)))
    })?;
    Ok(Some(if Path::new(pattern).iter().count() == 1 {
        (project.to_owned(), format!("**/{glob}"))
    } else {
        (base.to_owned(), glob.to_owned())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_start_at_their_last_plain_folder() {
        let split = |pattern: &str| {
            let path = Path::new("/p/[id]").join(pattern);
            split_glob(pattern.as_ref(), &path, Path::new("/p")).unwrap()
        };
        assert_eq!(split("notes.txt"), None);
        assert_eq!(split("*.pem"), Some(("/p".into(), "**/*.pem".into())));
        assert_eq!(split("./*.pem"), Some(("/p/[id]".into(), "*.pem".into())));
        assert_eq!(split("/srv/*/keys/"), Some(("/srv".into(), "*/keys".into())));
    }
}
