//! The user's policy: the files and profiles that the `usrun` command reads, as a [`Spec`].
//!
//! [`Policy::load`] stacks the layers as the command does, and
//! [`Builder::policy`](crate::Builder::policy) applies them.
//!
//! ```no_run
//! use usrun::policy::Place;
//! use usrun::{Policy, Sandbox, Spec, State};
//!
//! # async fn example() -> usrun::Result<()> {
//! let state = State::from_env()?;
//! let policy = Policy::load(&state, &Place::here()?, &[], Spec::default(), None)?;
//! let sandbox = Sandbox::builder().state(state).policy(&policy).start().await?;
//! # Ok(())
//! # }
//! ```

mod env_file;
mod field;
mod file;
mod layers;
mod learn;
mod place;
mod presets;
mod profile;
mod registry;
mod store;
mod syntax;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use self::env_file::read_env_file;
use self::file::Reader;
pub use self::layers::{Policy, project_file, user_file};
pub use self::place::Place;
pub use self::presets::Preset;
use self::profile::Profile;
use self::store::Scope;
pub(crate) use self::store::{files_in_use, note_in_use};
pub use self::syntax::toml_text;
use crate::audit::Log;
use crate::error::{Error, Result};
use crate::spec::{NetRule, Setting, Spec};
use crate::state::State;
use crate::text::display;

/// One policy file, on top of those that it extends.
#[derive(Debug)]
#[non_exhaustive]
pub struct PolicyFile {
    /// Its settings. The profiles that it names have not been applied.
    pub spec: Spec,
    /// The files that were read, each with the very bytes that were parsed.
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl PolicyFile {
    /// Reads the file at `path`. The error names every fault, a line each.
    pub fn read(place: &Place, path: &Path) -> Result<PolicyFile> {
        let mut reader = Reader::new(place);
        let spec = reader.read(path)?.spec;
        Ok(PolicyFile { spec, files: reader.files })
    }

    /// Reads the file at `path`, and checks that the profiles which it names exist.
    pub fn check(place: &Place, path: &Path) -> Result<PolicyFile> {
        let file = PolicyFile::read(place, path)?;
        for entry in file.spec.entries() {
            if let Setting::Profiles(name) = &entry.setting
                && name != profile::NONE
            {
                Profile::load(name, place, &mut Reader::new(place))
                    .map_err(|error| Error::BadOption(format!("{}: {error}", entry.origin)))?;
            }
        }
        Ok(file)
    }

    /// Its path, and then those of the files that it extends.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }
}

/// Lets the project's policy file count until it changes. Returns its path and its settings.
pub fn trust(state: &State, place: &Place) -> Result<(PathBuf, Spec)> {
    let path = project_file(place).ok_or_else(|| {
        Error::BadOption(format!("{} has no usrun.toml to trust", display(&place.project)))
    })?;
    let file = PolicyFile::check(place, &path)?;
    store::set_trust(state, &place.project, &file.files)?;
    Ok((path, file.spec))
}

/// Has later runs ignore the project's policy file.
pub fn revoke_trust(state: &State, place: &Place) -> Result<()> {
    store::set_trust(state, &place.project, &[])
}

/// Allows `rule` in later runs of the project, or with `profile` in all that use that profile.
/// Returns the file that keeps the rule.
pub fn allow(
    state: &State,
    place: &Place,
    profile: Option<&str>,
    rule: NetRule,
) -> Result<PathBuf> {
    if let Some(name) = profile {
        Profile::load(name, place, &mut Reader::new(place))?;
    }
    let scope = profile.map_or(Scope::Project(&place.project), Scope::Profile);
    store::remember_for(state, scope, Setting::AllowNet(rule))
}

/// The least policy file that would have let the run of `log` through, with the reason for each
/// rule as its comment. The guest chose every name in it, so the user should read it before use.
pub fn learn(log: &Log, place: &Place) -> Result<String> {
    let mut reader = log.read()?;
    let records = reader.records()?;
    Ok(learn::learn(&reader.start, &records, place.home.as_deref()))
}
