//! Says why a sandbox would or would not see a path or a variable, without starting one.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use review::repository::read_small_file;
use vfs::view::credentials::holds_credential;
use vfs::view::{Absence, Reasons, resolve};

use super::Builder;
use crate::error::{Error, Result};
use crate::policy::Place;
use crate::sandbox::environment::{self, Environment};
use crate::spec::{Entry, Setting, Spec};
use crate::state::State;
use crate::text::{display, shell_quote};
use crate::view::is_private_key;

/// What a sandbox with some settings would see. Each answer is a sentence of inert text.
pub struct Explanation {
    spec: Spec,
    place: Place,
    environment: Environment,
    reasons: Reasons,
    users_rules: Range<usize>,
}

impl Builder {
    /// Works out what the sandbox would see, and starts nothing.
    pub fn explain(mut self) -> Result<Explanation> {
        let place = self.place()?;
        self.merge_overrides(&place)?;
        let state = self.state.take().map_or_else(State::from_env, Ok)?;
        self.settle_image(&state, None, &place)?;
        let environment = self.environment();
        let built = self.view(&state, &place, &environment, &self.persisted(&place))?;
        let reasons = Reasons::new(&built.view).map_err(|it| Error::BadOption(it.to_string()))?;
        let users_rules = built.users_rules;
        Ok(Explanation { spec: self.spec, place, environment, reasons, users_rules })
    }
}

impl Explanation {
    /// Whether commands see the host's `path`, why not, and how they could.
    pub fn path(&self, path: &Path) -> String {
        let named = self.place.expand(path, &self.place.folder);
        let own = named.parent().zip(named.file_name()).map(|(it, name)| resolve(it).join(name));
        let real = resolve(&named);
        let is_hidden = |path: &PathBuf| {
            self.reasons.absence(path).is_some_and(|absence| absence != Absence::NotShown)
        };
        let judged = own.filter(is_hidden).unwrap_or(real);
        let way_out = match is_private_key(&judged) {
            true => "--ssh-agent pushes and signs without the key".to_owned(),
            false => format!("--show {} shows it", shell_quote(&named)),
        };
        match self.reasons.absence(&judged) {
            Some(Absence::NotShown) => format!(
                "not shown: the default view has only the system, the project and your tools; {way_out}"
            ),
            Some(Absence::EnvFile) => format!(
                "hidden: it is named like a .env file or a login, and git does not track it; {way_out}"
            ),
            Some(Absence::Hidden { rank, pattern }) if rank < self.users_rules.start => {
                let place = match judged.starts_with(&pattern) {
                    true => format!("{} is a credential, or where one leads", display(&pattern)),
                    false => format!("it is a hard link of the credential {}", display(&pattern)),
                };
                format!("hidden: {place}; {way_out}")
            }
            Some(Absence::Hidden { rank, pattern }) if rank < self.users_rules.end => {
                format!("hidden: {} is named by {}", display(&pattern), self.origin_of(&pattern))
            }
            Some(Absence::Hidden { .. }) => "hidden: it is usrun's own".to_owned(),
            None if self.reasons.is_redacted(&judged)
                && read_small_file(&judged).is_some_and(|text| holds_credential(&text)) =>
            {
                format!("shown without the credentials in it; {way_out} whole")
            }
            None => "shown".to_owned(),
        }
    }

    fn origin_of(&self, hidden: &Path) -> String {
        let is_it = |entry: &&Entry| match &entry.setting {
            Setting::Hide(pattern) => {
                hidden.ends_with(&pattern.text)
                    || resolve(&self.place.absolute_pattern(pattern)) == hidden
            }
            _ => false,
        };
        self.spec.entries().iter().find(is_it).map_or("--hide".to_owned(), |it| display(&it.origin))
    }

    /// Whether commands get the variable `name`, why not, and how they could.
    pub fn variable(&self, name: &OsStr) -> String {
        let secrets = self.spec.secrets().filter(|binding| name == binding.variable());
        let secrets: Vec<String> = secrets.map(|binding| binding.site.to_string()).collect();
        let own = std::env::var_os(name);
        let passing = format!("--env {} passes it", shell_quote(name));
        if !secrets.is_empty() {
            format!("a placeholder, whose value only {} gets", secrets.join(", "))
        } else if self.spec.git_credentials().any(|binding| name == binding.variable()) {
            "withheld: usrun adds it to git's requests".to_owned()
        } else if let Some(passed) = self.environment.variables.get(name) {
            let cause = own
                .filter(|own| own != passed)
                .and_then(|own| environment::why_left_out(name, &own));
            match cause {
                Some(cause @ environment::Cause::Login) => {
                    format!("passed {}; {passing} whole", cause.text())
                }
                _ => "passed".to_owned(),
            }
        } else if let Some(value) = own {
            let cause = environment::why_left_out(name, &value);
            let is_withheld = self.withheld().any(|withheld| withheld == name);
            let other =
                if is_withheld { "it goes with a credential" } else { "an image starts afresh" };
            format!("withheld: {}; {passing}", cause.map_or(other, environment::Cause::text))
        } else {
            "not set".to_owned()
        }
    }

    /// The variables that are withheld as credentials.
    pub fn withheld(&self) -> impl Iterator<Item = &OsStr> {
        self.environment.withheld.iter().map(|name| &**name)
    }
}
