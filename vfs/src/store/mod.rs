//! An overlay on disk: a folder that holds a journal and flat, numbered content files.
//!
//! No name or symlink that a guest chose exists in it.

pub mod contents;
pub mod copier;
mod damage;
pub mod frames;
pub mod frozen;
pub mod journal;
mod older;
pub mod record;
pub mod snapshot;
pub mod versions;

use std::io;
use std::path::{Path, PathBuf};

use crate::ViewError;

/// An overlay's files cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// A host call failed.
    #[error("cannot {action} {path:?}: {source}")]
    Io {
        /// What was being done, as a verb.
        action: &'static str,
        /// The file that it was being done to.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The file is from a later release.
    #[error("{path:?} has format {found}, and this usrun reads up to {known}: upgrade usrun")]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// Its version.
        found: u32,
        /// The newest version that this release reads.
        known: u32,
    },
    /// The file is not what its name says.
    #[error("{path:?} is damaged or was not written by usrun; it has been left as it is")]
    Damaged {
        /// The file.
        path: PathBuf,
    },
    /// Some of a journal's records cannot be read, and it does not merely end early.
    #[error(
        "{path:?} is damaged at byte {offset}; the overlay has been left as it is, and \
         `usrun fork NAME NEW` copies all that can still be read"
    )]
    JournalDamaged {
        /// The journal.
        path: PathBuf,
        /// Where the first bad frame starts.
        offset: u64,
    },
    /// An undo needs a file that its folder no longer holds.
    #[error(
        "nothing was undone, because {saved:?}, the saved version of {path:?}, is missing or \
         incomplete; put it back from a backup, or revert the commit by hand"
    )]
    SavedFileLost {
        /// What an undo would restore.
        path: PathBuf,
        /// Where it was saved.
        saved: PathBuf,
    },
    /// The overlay's changes were made to another tree.
    #[error("the overlay in {path:?} was made over another root image")]
    OtherImage {
        /// The overlay's folder.
        path: PathBuf,
    },
    /// The view is invalid.
    #[error(transparent)]
    View(#[from] ViewError),
}

/// Adds what was being done, and to which file, to a failed host call.
pub trait Context<T> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, StoreError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, StoreError> {
        self.map_err(|source| StoreError::Io {
            action,
            path: path.as_ref().to_owned(),
            source: source.into(),
        })
    }
}
