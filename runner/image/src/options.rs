//! What a pull may do, and what it tells of itself.

use std::fmt;

use crate::error::{Error, Result};
use crate::source::{Source, registry_name};

/// What a pull may read, with whose login, and how much.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PullOptions {
    /// Who asks the registry.
    pub login: Login,
    /// The only registries that may be named, each as `HOST` or `HOST:PORT`. With a list, no path
    /// of the host may be named either.
    pub registries: Option<Vec<String>>,
    /// The most bytes that the image's layers may take once they are unpacked, 32 GiB by default.
    /// It also bounds each download.
    pub max_size: u64,
}

impl Default for PullOptions {
    /// Those of the user who runs this process: any source, and Docker's logins.
    fn default() -> PullOptions {
        PullOptions { login: Login::Docker, registries: None, max_size: 32 << 30 }
    }
}

impl PullOptions {
    /// Those of a service's client: only these registries, and nothing of the user who runs this
    /// process.
    pub fn only_from(registries: impl IntoIterator<Item = impl Into<String>>) -> PullOptions {
        let registries = Some(registries.into_iter().map(Into::into).collect());
        PullOptions { login: Login::Anonymous, registries, ..PullOptions::default() }
    }

    /// Refuses a source that these options rule out.
    pub fn check(&self, source: &Source) -> Result<()> {
        let Some(listed) = &self.registries else { return Ok(()) };
        let is_permitted = match source.registry() {
            Some(named) => listed.iter().any(|it| registry_name(it) == named),
            None => matches!(source, Source::Id(_)),
        };
        if is_permitted {
            return Ok(());
        }
        let listed = if listed.is_empty() { "none".to_owned() } else { listed.join(", ") };
        Err(Error::NotPermitted(format!("{source} is not in a permitted registry ({listed})")))
    }
}

/// Who asks a registry for an image.
#[derive(Clone)]
#[non_exhaustive]
pub enum Login {
    /// Nobody.
    Anonymous,
    /// Whoever `docker login` or `podman login` has stored. This may run a credential helper.
    Docker,
    /// This user.
    Password {
        /// The user's name.
        user: String,
        /// A password or an access token.
        password: String,
    },
}

impl fmt::Debug for Login {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(match self {
            Login::Anonymous => "Anonymous",
            Login::Docker => "Docker",
            Login::Password { .. } => "Password",
        })
    }
}

/// How far a pull has come with a layer that the store lacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The layer's number, from 1.
    pub layer: usize,
    /// How many the image has.
    pub layers: usize,
    /// Whether it is being unpacked. Until then it is downloaded.
    pub is_unpacking: bool,
    /// The bytes that are done.
    pub done: u64,
    /// Its size as the source has it.
    pub total: u64,
}
