//! Shows the settings of the user's tools, with the files that they name and link to.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memchr::memmem::find;
use review::repository::read_small_file;
use vfs::View;

use super::{ViewInputs, links, places};
use crate::state::State;

/// How many names below a shown folder of settings are looked at for symlinks.
const MAX_NAMES: usize = 512;

/// Returns the settings files, without symlinks.
pub(super) fn show(view: &mut View, inputs: &ViewInputs, state: &State) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(places::SYSTEM_SETTINGS.iter().map(PathBuf::from));
    for path in places::HOME_SETTINGS.iter().flat_map(|entry| inputs.locate(entry)) {
        let Some(text) = read_small_file(&path) else { continue };
        for named in authorities_in(&text, inputs.home) {
            if !inputs.leaves_project(&named) {
                view.show(named);
            }
        }
        files.extend(path.canonicalize());
        view.show(path);
    }
    let home = inputs.home.and_then(|home| home.canonicalize().ok());
    for folder in inputs.shown_folders() {
        let is_setting = |home| links::is_setting(state, home, inputs.project, folder);
        if inputs.home.into_iter().chain(home.as_deref()).any(is_setting) {
            show_link_targets(view, inputs, state, folder);
        }
    }
    files
}

/// A manager of dotfiles links a folder's entries one by one, or those of its subfolders.
fn show_link_targets(view: &mut View, inputs: &ViewInputs, state: &State, folder: &Path) {
    let list = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().take(MAX_NAMES);
    // A clone's symlinks are a stranger's.
    let is_own = |entry: &std::fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir()) && !entry.path().join(".git").exists()
    };
    let below = list(folder).filter(is_own).flat_map(|entry| list(&entry.path()));
    for entry in list(folder).chain(below).take(MAX_NAMES) {
        if entry.file_type().is_ok_and(|kind| kind.is_symlink())
            && !inputs.is_too_wide(&entry.path())
            && !state.may_be_a_guests(&entry.path())
        {
            view.show(entry.path());
        }
    }
}

/// The files of certificate authorities that settings name.
fn authorities_in(text: &[u8], home: Option<&Path>) -> Vec<PathBuf> {
    let named = |line: &str| {
        let (name, value) = line.split_once(['=', ':']).or_else(|| line.split_once(' '))?;
        places::CERTIFICATE_SETTINGS.iter().find(|it| name.trim().eq_ignore_ascii_case(it))?;
        let path = Path::new(value.trim().trim_matches(['"', '\'']));
        Some(
            path.strip_prefix("~")
                .ok()
                .zip(home)
                .map_or(path.into(), |(rest, home)| home.join(rest)),
        )
    };
    let is_public = |path: &PathBuf| {
        let text = path.is_absolute().then(|| read_small_file(path)).flatten();
        text.is_some_and(|text| {
            find(&text, b"CERTIFICATE-----").is_some() && find(&text, b"PRIVATE KEY").is_none()
        })
    };
    String::from_utf8_lossy(text).lines().filter_map(named).filter(is_public).collect()
}

/// The files of certificate authorities that the user's settings name.
pub(crate) fn named_authorities(home: Option<&Path>) -> Vec<PathBuf> {
    let variables = std::env::vars_os().collect();
    let entries = places::HOME_SETTINGS.iter().chain(&places::GIT_SETTINGS);
    let files = entries.flat_map(|it| places::locate(it, home, &variables));
    files
        .filter_map(|path| read_small_file(&path))
        .flat_map(|it| authorities_in(&it, home))
        .collect()
}

/// The withheld variables that npm's and Yarn's settings refer to. If one is unset, some clients
/// fail and others ignore the whole file.
pub(crate) fn needed_variables(inputs: &ViewInputs) -> Vec<OsString> {
    if inputs.withheld.is_empty() {
        return Vec::new();
    }
    let places = |name| inputs.locate(name).chain([inputs.project.join(name)]);
    let files = [".npmrc", ".yarnrc.yml"].into_iter().flat_map(places);
    let text = files.filter_map(|path| read_small_file(&path)).collect::<Vec<_>>().concat();
    let is_named =
        |name: &&OsString| find(&text, &[b"${", name.as_bytes(), b"}"].concat()).is_some();
    inputs.withheld.iter().filter(is_named).cloned().collect()
}
