//! `spec.json`: the settings that an overlay was made with, and the restrictions that its later
//! runs added. It is a serialised [`Spec`], so it holds no variable's value.

use super::{LockedOverlay, Overlay};
use crate::error::{Context, Error, Result};
use crate::policy::{Place, Policy};
use crate::spec::{Setting, Spec, newer_version};
use crate::state;

pub(super) const FILE_NAME: &str = "spec.json";

impl Overlay {
    /// The settings that it was made with, less the values of variables, and
    /// [narrowed](Spec::narrow) by its [restrictions](Self::restrictions) and today's policy.
    /// Where an earlier release recorded none, they are today's policy with its name and image.
    ///
    /// The user's policy does not apply to an [anonymous](crate::Builder::anonymous) overlay.
    pub fn spec(&self) -> Result<Spec> {
        let policy = match self.is_anonymous() {
            Some(true) => Spec::default(),
            _ => self.todays_policy()?,
        };
        let mut spec = match self.recorded_spec()? {
            Some(mut recorded) => {
                recorded.narrow(&policy);
                recorded
            }
            None => policy,
        };
        let origin = format!("overlay {}", self.name);
        // A fork's record has the name of its source, and a policy may name another image.
        spec.retain(|setting| {
            !matches!(setting, Setting::Name(_) | Setting::Rootfs(_) | Setting::Image(_))
        });
        spec.add(Setting::Name(self.name.clone()), &origin);
        if let Some(image) = self.rootfs() {
            spec.add(Setting::Rootfs(image.into()), origin);
        }
        Ok(spec)
    }

    /// The hidden paths, denied hosts and requirements of its earlier runs. They apply to every
    /// later run too, unless that is [anonymous](crate::Builder::anonymous).
    pub fn restrictions(&self) -> Result<Spec> {
        let mut kept = Spec::default();
        for entry in restrictions(self.recorded_spec()?.unwrap_or_default()).entries() {
            kept.push(entry.setting.clone(), format!("overlay {}: {}", self.name, entry.origin));
        }
        Ok(kept)
    }

    pub(crate) fn keeps_caches(&self) -> bool {
        self.recorded_spec()
            .is_ok_and(|spec| spec.is_some_and(|it| it.is_on(crate::spec::Key::KeepCaches)))
    }

    /// Whether the user chose its name.
    pub fn is_named(&self) -> bool {
        self.recorded_spec().map_or(true, |spec| spec.is_none_or(|it| it.name().is_some()))
    }

    /// The policy that a new run of its last command would get at the project's top.
    pub(super) fn todays_policy(&self) -> Result<Spec> {
        let program = self.command().next();
        Ok(Policy::load(&self.state, &self.place(), &[], Spec::default(), program)?.spec)
    }

    pub(super) fn place(&self) -> Place {
        let project = self.project().to_owned();
        Place { folder: project.clone(), project, home: state::home() }
    }

    fn recorded_spec(&self) -> Result<Option<Spec>> {
        let Some(text) = &self.metadata.spec else { return Ok(None) };
        let path = self.folder().join(FILE_NAME);
        if let Some(version) = newer_version(text) {
            return Err(Error::NewerFormat { path, version });
        }
        serde_json::from_slice(text).map(Some).map_err(|error| Error::Damaged {
            path,
            problem: format!(
                "{error}; remove this file to resume the overlay without what its earlier runs \
                 hid and denied"
            ),
        })
    }
}

impl LockedOverlay {
    /// Records the settings of a run that has started: all of them if it is the first to be
    /// recorded, and otherwise its restrictions.
    pub(crate) fn record_spec(&mut self, run: &Spec) -> Result<()> {
        let spec = match self.recorded_spec()? {
            Some(mut recorded) => {
                recorded.narrow(&restrictions(run.clone()));
                recorded
            }
            None => run.clone(),
        };
        let text = serde_json::to_vec(&spec).at("write", self.folder().join(FILE_NAME))?;
        self.update(|metadata| metadata.spec = Some(text.into()))
    }
}

/// Limits are left out, since a run that a limit ended is usually resumed with a higher one.
fn restrictions(mut spec: Spec) -> Spec {
    spec.retain(|setting| {
        matches!(
            setting,
            Setting::Hide(_)
                | Setting::DenyNet(_)
                | Setting::RequireLandlock(true)
                | Setting::RequireCgroups(true)
        )
    });
    spec
}
