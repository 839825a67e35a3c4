//! What the state folder keeps about policies, out of every guest's sight.
//!
//! ```text
//! policies/projects/HASH.toml    a policy file: what the user has allowed for one project
//! policies/profiles/NAME.toml    the same for a profile
//! policies/trusted-v1/HASH       the digest of a project's policy files, as they were trusted
//! policies/in-use-v1/HASH        a symlink to each policy file that a run has used
//! ```

use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ring::digest::{Context as Digest, SHA256};

use super::file;
use crate::error::{Context, Result};
use crate::spec::{Setting, Spec};
use crate::state::{State, hashed_name, make_private_folder};
use crate::text::display;

/// The runs that something is remembered for.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    Project(&'a Path),
    Profile(&'a str),
}

fn folder(state: &State, name: &str) -> PathBuf {
    state.path().join("policies").join(name)
}

pub(super) fn sha256<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut digest = Digest::new(&SHA256);
    parts.into_iter().for_each(|part| digest.update(part));
    crate::text::hex(digest.finish().as_ref())
}

fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).at("read", path),
    }
}

/// Replaces a file in one step with what `content` makes, while no other usrun does.
fn replace(path: &Path, content: impl FnOnce() -> Result<String>) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    make_private_folder(folder)?;
    let lock = File::open(folder).at("open", folder)?;
    lock.lock().at("lock", folder)?;
    let draft = path.with_extension("new");
    std::fs::write(&draft, content()?).at("write", &draft)?;
    std::fs::rename(&draft, path).at("write", path)
}

fn remembered_file(state: &State, scope: Scope) -> PathBuf {
    match scope {
        Scope::Project(project) => folder(state, "projects").join(hashed_name(project) + ".toml"),
        Scope::Profile(name) => folder(state, "profiles").join(format!("{name}.toml")),
    }
}

pub(super) fn remembered(state: &State, scope: Scope) -> Result<Spec> {
    let path = remembered_file(state, scope);
    Ok(file::parse(&read_if_present(&path)?.unwrap_or_default(), &display(&path), false)?.spec)
}

/// Adds a setting to later runs, and returns the file that keeps it.
pub(crate) fn remember_for(state: &State, scope: Scope, setting: Setting) -> Result<PathBuf> {
    let path = remembered_file(state, scope);
    replace(&path, || {
        // Built anew, so that the file has no comments that name its own lines.
        let mut spec = Spec::default();
        let earlier = remembered(state, scope)?;
        earlier.settings().cloned().chain([setting]).for_each(|setting| spec.add(setting, ""));
        let name = match scope {
            Scope::Project(project) => project.as_os_str(),
            Scope::Profile(name) => OsStr::new(name),
        };
        Ok(format!("# What you have allowed for {}\n{}", display(name), spec.to_toml()))
    })?;
    Ok(path)
}

/// Identifies the content of a policy's files.
pub(super) fn digest(files: &[(PathBuf, Vec<u8>)]) -> String {
    let each: Vec<String> = files.iter().map(|(_, bytes)| sha256([&**bytes])).collect();
    sha256(each.iter().map(String::as_bytes))
}

/// The digest of what the user has trusted in this project.
pub(super) fn trusted(state: &State, project: &Path) -> Result<Option<Vec<u8>>> {
    read_if_present(&folder(state, "trusted-v1").join(hashed_name(project)))
}

/// Trusts these files as they are, or with none withdraws the trust.
pub(crate) fn set_trust(state: &State, project: &Path, files: &[(PathBuf, Vec<u8>)]) -> Result<()> {
    let path = folder(state, "trusted-v1").join(hashed_name(project));
    if !files.is_empty() {
        return replace(&path, || Ok(digest(files)));
    }
    match std::fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.at("remove", &path),
    }
}

/// Records that these are policy files, whatever their names, so that commit holds them back.
pub(crate) fn note_in_use(state: &State, files: &[PathBuf]) -> Result<()> {
    let folder = folder(state, "in-use-v1");
    // Skip a policy that came through a pipe: no later run can read it again.
    for file in files.iter().filter(|file| file.is_file()) {
        make_private_folder(&folder)?;
        match std::os::unix::fs::symlink(file, folder.join(hashed_name(file))) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => result.at("write in", &folder)?,
        }
    }
    Ok(())
}

/// Every file that a run has used as a policy.
pub(crate) fn files_in_use(state: &State) -> Result<Vec<PathBuf>> {
    let folder = folder(state, "in-use-v1");
    let target = |name| folder.join(name).read_link().at("read", &folder);
    crate::state::names_in(&folder)?.into_iter().map(target).collect()
}
