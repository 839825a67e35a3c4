//! What can go wrong with an image. A message may quote a registry or a layer, so it must be
//! escaped before it is shown.

use std::io;
use std::path::{Path, PathBuf};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image cannot be had, by who can mend it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text names no image.
    #[error("{0}")]
    BadReference(String),

    /// The [options](crate::PullOptions) rule its source out.
    #[error("{0}")]
    NotPermitted(String),

    /// The store or the source has no such image.
    #[error("{0}")]
    NotFound(String),

    /// The registry wants a login, or another one.
    #[error("{0}")]
    Unauthorized(String),

    /// The registry cannot be reached, or has failed.
    #[error("{0}")]
    Registry(String),

    /// The image is damaged, or is of a kind that cannot be run.
    #[error("{0}")]
    Invalid(String),

    /// The image passes a limit.
    #[error("{0}")]
    TooLarge(String),

    /// An overlay lies over the image, or a pull is under way.
    #[error("{0}")]
    InUse(String),

    /// The caller has ended the pull.
    #[error("the pull was cancelled")]
    Cancelled,

    /// A file of the store has a format that this release does not know.
    #[error("{} was written by a newer usrun (format {version}); upgrade usrun to use it", path.display())]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// Its format.
        version: u32,
    },

    /// A call on the host has failed.
    #[error("cannot {action} {}: {source}", path.display())]
    File {
        /// What was being done.
        action: &'static str,
        /// To which file.
        path: PathBuf,
        /// The host's answer.
        source: io::Error,
    },
}

pub(crate) trait Context<T> {
    /// "cannot `action` `path`".
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::File { action, path: path.as_ref().into(), source })
    }
}
