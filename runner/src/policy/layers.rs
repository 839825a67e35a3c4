//! Stacks a run's layers: profiles, the user's file, the project's if it is trusted, what the user
//! has allowed since, `--policy` files, and flags.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use vfs::view::resolve as real_path;

use super::profile::{self, Profile};
use super::store::{self, Scope};
use super::{Key, Kind, Place, Policy, Reader};
use crate::error::{Error, Result};
use crate::state::State;
use crate::text::display;

const PROJECT_FILES: [&str; 2] = ["usrun.toml", ".usrun.toml"];

/// The sum of a run's layers.
#[derive(Default)]
pub(crate) struct Resolved {
    pub(crate) policy: Policy,
    /// Whether the flags are all that there is.
    pub(crate) is_flags_only: bool,
    /// The policy files that were read.
    pub(crate) files: Vec<PathBuf>,
    /// What a profile puts ahead of the command's own arguments.
    pub(crate) arguments: Vec<OsString>,
    /// The package managers' profiles in use, which may lack hosts.
    pub(crate) registries: Vec<String>,
    /// What the user should know, a line of inert text each.
    pub(crate) notices: Vec<String>,
}

/// The user's own policy file, if there is one.
pub(crate) fn user_file(place: &Place) -> Option<PathBuf> {
    Some(place.settings()?.join("policy.toml")).filter(|path| path.symlink_metadata().is_ok())
}

/// The project's policy file, trusted or not.
pub(crate) fn project_file(place: &Place) -> Option<PathBuf> {
    PROJECT_FILES.iter().map(|name| place.project.join(name)).find(|path| path.is_file())
}

/// The policy for running `program` with these `--policy` files and other flags.
pub(crate) fn resolve(
    state: &State,
    place: &Place,
    named: &[PathBuf],
    flags: Policy,
    program: Option<&OsStr>,
) -> Result<Resolved> {
    let named: Vec<PathBuf> = named.iter().map(|path| place.expand(path, &place.folder)).collect();
    let mut resolved = Resolved::default();
    let mut stated = Policy::default();
    if let Some(path) = user_file(place) {
        stated.extend(resolved.read(place, &path)?);
    }
    stated.extend(resolved.project_layer(state, place, &named)?);
    stated.extend(store::remembered(state, Scope::Project(&place.project))?);
    for path in &named {
        stated.extend(resolved.read(place, path)?);
    }
    check_symlinks(place, &stated)?;
    let has_files = !stated.entries.is_empty();
    stated.extend(flags);

    let program = program.and_then(|program| Path::new(program).file_name()?.to_str());
    let profiles = resolved.choose_profiles(&mut stated, program);
    for name in &profiles {
        let mut reader = Reader::new(place);
        let profile = Profile::load(name, place, &mut reader)?;
        resolved.files.extend(reader.files.into_iter().map(|(path, _)| path));
        resolved.policy.extend(profile.settings(&stated));
        resolved.policy.extend(store::remembered(state, Scope::Profile(name))?);
        if program == Some(name) {
            resolved.arguments.extend(profile.arguments().map(OsString::from));
        }
        if profile.learns_registries() {
            resolved.registries.push(name.clone());
        }
    }
    resolved.policy.extend(stated);
    resolved.is_flags_only = !has_files && profiles.is_empty();
    resolved.check_persisted(place)?;
    Ok(resolved)
}

impl Resolved {
    fn read(&mut self, place: &Place, path: &Path) -> Result<Policy> {
        let mut reader = Reader::new(place);
        let policy = reader.read(path)?;
        self.files.extend(reader.files.into_iter().map(|(path, _)| path));
        Ok(policy)
    }

    /// Once trusted, the file may hold restrictions, so a run never just goes on without it.
    fn project_layer(&mut self, state: &State, place: &Place, named: &[PathBuf]) -> Result<Policy> {
        let file = project_file(place);
        let is_named = |file: &PathBuf| named.iter().any(|path| real_path(path) == real_path(file));
        match (file, store::trusted(state, &place.project)?) {
            (None, None) => {}
            (Some(file), _) if is_named(&file) => {}
            (Some(file), None) => self.notices.push(format!(
                "ignoring {}, which you have not trusted; read it, then `usrun policy trust`",
                display(file)
            )),
            (None, Some(_)) => {
                return Err(Error::BadOption(format!(
                    "the policy file that you trusted in {} is gone; \
                     restore it, or run `usrun policy trust --revoke`",
                    display(&place.project)
                )));
            }
            (Some(file), Some(trusted)) => {
                let mut reader = Reader::new(place);
                let policy = reader.read(&file)?;
                if store::digest(&reader.files).as_bytes() != trusted {
                    return Err(Error::BadOption(format!(
                        "{}, or a file that it extends, has changed since you trusted it; \
                         read it, then `usrun policy trust` (or `usrun policy trust --revoke`)",
                        display(file)
                    )));
                }
                self.files.extend(reader.files.into_iter().map(|(path, _)| path));
                return Ok(policy);
            }
        }
        Ok(Policy::default())
    }

    /// The profiles named since the last `none`, and without one also the program's own.
    fn choose_profiles(&mut self, stated: &mut Policy, program: Option<&str>) -> Vec<String> {
        if let Some(name) = program.filter(|name| profile::is_agent(name))
            && !stated.values(Key::Profiles).any(|named| named == name || named == profile::NONE)
        {
            self.notices.push(format!("using the {name} profile (--profile none goes without)"));
            stated.add(Key::Profiles, name, "the command's name");
        }
        let names: Vec<String> = stated.values(Key::Profiles).map(display).collect();
        let mut chosen =
            names.rsplit(|name| name == profile::NONE).next().unwrap_or_default().to_vec();
        let mut seen = std::collections::HashSet::new();
        chosen.retain(|name| seen.insert(name.clone()));
        chosen
    }

    /// What is persisted reaches the host unreviewed, so it must not hold a policy.
    fn check_persisted(&self, place: &Place) -> Result<()> {
        for entry in self.policy.entries_of(Key::Persist) {
            let persisted = real_path(&place.absolute(&entry.value));
            let guarded = self.files.iter().cloned().chain(place.settings());
            let overlaps =
                |path: &PathBuf| path.starts_with(&persisted) || persisted.starts_with(path);
            if let Some(path) = guarded.map(|path| real_path(&path)).find(overlaps) {
                return Err(Error::BadOption(format!(
                    "persisting {} ({}) would let the command rewrite usrun's policy in {}; \
                     persist narrower paths",
                    display(&persisted),
                    entry.origin,
                    display(path)
                )));
            }
        }
        Ok(())
    }
}

/// A file's rule outlives the run that wrote a symlink, so it does not follow one in the project.
fn check_symlinks(place: &Place, policy: &Policy) -> Result<()> {
    let mut paths = policy.entries.iter().filter(|entry| entry.key.row().kind == Kind::Path);
    match paths.find(|entry| place.is_diverted(&place.absolute(&entry.value))) {
        Some(entry) => Err(Error::BadOption(format!(
            "{}: {} leads through a symlink in the project, to {}; if you mean that, name it",
            entry.origin,
            display(&entry.value),
            display(real_path(&place.absolute(&entry.value)))
        ))),
        None => Ok(()),
    }
}
