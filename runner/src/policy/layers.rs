//! Stacks a run's layers: profiles, the user's file, the project's if it is trusted, what the user
//! has allowed since, `--policy` files, and flags.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use vfs::view::resolve as real_path;

use super::profile::{self, Profile};
use super::store::{self, Scope};
use super::{Place, Preset, Reader};
use crate::error::{Error, Result};
use crate::spec::{Setting, Spec};
use crate::state::State;
use crate::text::display;
use crate::view::is_work_tree;

const PROJECT_FILES: [&str; 2] = ["usrun.toml", ".usrun.toml"];

/// The sum of a run's layers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// The settings.
    pub spec: Spec,
    /// Where the run starts.
    pub place: Place,
    /// The policy files that were read.
    pub files: Vec<PathBuf>,
    /// What the program's profile puts ahead of its own arguments.
    pub arguments: Vec<OsString>,
    /// What it adds to the program's files, with [`Preset::apply`].
    pub presets: Vec<Preset>,
    /// The package managers' profiles in use, which may lack hosts.
    pub registries: Vec<String>,
    /// What the user should know, a line of inert text each.
    pub notices: Vec<String>,
}

/// The user's own policy file, if there is one.
pub fn user_file(place: &Place) -> Option<PathBuf> {
    Some(place.settings()?.join("policy.toml")).filter(|path| path.symlink_metadata().is_ok())
}

/// The project's policy file, trusted or not.
pub fn project_file(place: &Place) -> Option<PathBuf> {
    PROJECT_FILES.iter().map(|name| place.project.join(name)).find(|path| path.is_file())
}

impl Policy {
    /// The policy for running `program` at `place`. The layers are, from the lowest: profiles, the
    /// user's file, the project's if it is trusted, what the user has [allowed](super::allow),
    /// `files`, and `overrides`. Relative paths in those last two arguments start at the working
    /// folder, as a flag's do.
    ///
    /// A package manager's profile runs the user's own client, to learn its registries.
    pub fn load(
        state: &State,
        place: &Place,
        files: &[PathBuf],
        overrides: Spec,
        program: Option<&OsStr>,
    ) -> Result<Policy> {
        let named: Vec<PathBuf> =
            files.iter().map(|path| place.expand(path, &place.folder)).collect();
        let mut policy = Policy {
            spec: Spec::default(),
            place: place.clone(),
            files: Vec::new(),
            arguments: Vec::new(),
            presets: Vec::new(),
            registries: Vec::new(),
            notices: Vec::new(),
        };
        let mut stated = Spec::default();
        if let Some(path) = user_file(place) {
            stated.extend(policy.read(place, &path)?);
        }
        policy.add_displaced_layer(&mut stated, state, place, &named)?;
        stated.extend(policy.project_layer(state, place, &named)?);
        stated.extend(store::remembered(state, Scope::Project(&place.project))?);
        for path in &named {
            stated.extend(policy.read(place, path)?);
        }
        check_symlinks(place, &stated)?;
        policy.notices.extend(stray_spaces(place, &stated));
        stated.extend(overrides.written_in(place.depth()));

        let program = program.and_then(|program| Path::new(program).file_name()?.to_str());
        for name in policy.choose_profiles(&mut stated, program) {
            let mut reader = Reader::new(place);
            let profile = Profile::load(&name, place, &mut reader)?;
            policy.files.extend(reader.files.into_iter().map(|(path, _)| path));
            policy.spec.extend(profile.settings(&stated));
            policy.spec.extend(store::remembered(state, Scope::Profile(&name))?);
            if program == Some(&name) {
                policy.arguments.extend(profile.arguments().iter().map(OsString::from));
                policy.presets.extend(profile.presets(&policy.spec));
            }
            if profile.learns_registries() {
                policy.registries.push(name);
            }
        }
        policy.spec.extend(stated);
        policy.check_persisted(place)?;
        Ok(policy)
    }

    fn read(&mut self, place: &Place, path: &Path) -> Result<Spec> {
        let mut reader = Reader::new(place);
        let spec = reader.read(path)?.spec;
        self.files.extend(reader.files.into_iter().map(|(path, _)| path));
        Ok(spec)
    }

    /// A commit that adds or removes a `.git` moves the project's top, so the policy that was
    /// trusted nearest to the working folder still counts wherever commits have been.
    fn add_displaced_layer(
        &mut self,
        stated: &mut Spec,
        state: &State,
        place: &Place,
        named: &[PathBuf],
    ) -> Result<()> {
        let is_trusted = |top: &&Path| !matches!(store::trusted(state, top), Ok(None));
        let top = place.folder.ancestors().find(is_trusted);
        let Some(top) = top.filter(|top| *top != place.project && state.is_within_touched(top))
        else {
            return Ok(());
        };
        let there = Place { project: top.to_owned(), ..place.clone() };
        let layer = self.project_layer(state, &there, named)?;
        check_symlinks(&there, &layer)?;
        let layer = layer.written_in(top);
        // Only a work tree's policy was ever meant for the folders below it.
        if top == place.folder || is_work_tree(top, place.home.as_deref()) {
            stated.extend(layer);
        } else {
            stated.narrow(&layer);
        }
        Ok(())
    }

    /// The project's policy file, if it is trusted. A trusted file that has changed or gone is an
    /// error, since ignoring it could drop its restrictions.
    fn project_layer(&mut self, state: &State, place: &Place, named: &[PathBuf]) -> Result<Spec> {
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
                let spec = reader.read(&file)?.spec;
                if store::digest(&reader.files).as_bytes() != trusted {
                    return Err(Error::BadOption(format!(
                        "{}, or a file that it extends, has changed since you trusted it; \
                         read it, then `usrun policy trust` (or `usrun policy trust --revoke`)",
                        display(file)
                    )));
                }
                self.files.extend(reader.files.into_iter().map(|(path, _)| path));
                return Ok(spec);
            }
        }
        Ok(Spec::default())
    }

    /// The profiles named since the last `none`, and without one also the program's own.
    fn choose_profiles(&mut self, stated: &mut Spec, program: Option<&str>) -> Vec<String> {
        if let Some(name) = program.filter(|name| profile::is_agent(name))
            && !stated.profiles().any(|named| named == name || named == profile::NONE)
        {
            self.notices.push(format!("using the {name} profile (--profile none goes without)"));
            stated.add(Setting::Profiles(name.to_owned()), "the command's name");
        }
        let names: Vec<String> = stated.profiles().map(display).collect();
        let mut chosen =
            names.rsplit(|name| name == profile::NONE).next().unwrap_or_default().to_vec();
        let mut seen = std::collections::HashSet::new();
        chosen.retain(|name| seen.insert(name.clone()));
        chosen
    }

    /// What is persisted reaches the host unreviewed, so it must not hold a policy.
    fn check_persisted(&self, place: &Place) -> Result<()> {
        for entry in self.spec.entries() {
            let Setting::Persist(path) = &entry.setting else { continue };
            let persisted = real_path(&place.absolute(path));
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

/// Refuses a policy file's path that leads through a symlink in the project, which an earlier run
/// may have planted.
fn check_symlinks(place: &Place, spec: &Spec) -> Result<()> {
    let mut paths = spec.entries().iter().filter_map(|entry| Some((entry, entry.setting.path()?)));
    match paths.find(|(_, path)| place.is_diverted(&place.absolute(path))) {
        Some((entry, path)) => Err(Error::BadOption(format!(
            "{}: {} leads through a symlink in the project, to {}; if you mean that, name it",
            entry.origin,
            display(path),
            display(real_path(&place.absolute(path)))
        ))),
        None => Ok(()),
    }
}

/// A file's name may have a space anywhere, but one at the edge of a hidden path or after a comma
/// is more likely a slip, which would leave the intended file visible.
fn stray_spaces(place: &Place, spec: &Spec) -> impl Iterator<Item = String> {
    spec.entries().iter().filter_map(|entry| {
        let Setting::Hide(pattern) = &entry.setting else { return None };
        let text = pattern.text.to_str()?;
        let is_suspect = text.trim() != text || text.contains(", ");
        (is_suspect && place.absolute_pattern(pattern).symlink_metadata().is_err()).then(|| {
            format!(
                "{}: files.hide takes \"{}\" as one name, spaces included, and there is no such \
                 file; remove the spaces, or quote each name by itself",
                entry.origin,
                display(text)
            )
        })
    })
}
