//! What can go wrong in the runner. Each message names the cause and, where there is one, the
//! way out.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use crate::text::{display, escape};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of usrun itself, as opposed to a command's own.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum Error {
    #[error("cannot {action} {}: {}", display(path), reason(source))]
    File { action: &'static str, path: PathBuf, source: io::Error },

    #[error("cannot {action}: {}", reason(source))]
    System { action: &'static str, source: io::Error },

    #[error(
        "{} cannot hold usrun's state: {problem}; set USRUN_HOME to a folder of your own",
        display(path)
    )]
    UnfitState { path: PathBuf, problem: &'static str },

    #[error(
        "'{}' cannot name an overlay: use up to 64 letters, digits, '.', '_' and '-', starting with a letter or digit",
        display(.0)
    )]
    BadName(String),

    #[error("there is no overlay named {0}; `usrun list` shows those there are")]
    NoSuchOverlay(String),

    #[error("an overlay named {0} exists already; choose another name, or `usrun discard {0}`")]
    NameTaken(String),

    #[error("overlay {0} is in use by another usrun; wait for it to end, or choose another name")]
    Busy(String),

    #[error("cannot join {name}: {problem}")]
    NotJoinable { name: String, problem: String },

    #[error(
        "overlay {name} belongs to the project {}; run it from there, or choose another name",
        display(project)
    )]
    OtherProject { name: String, project: PathBuf },

    #[error(
        "{} was written by a newer usrun (format {version}); upgrade usrun to use it",
        display(path)
    )]
    NewerFormat { path: PathBuf, version: u32 },

    #[error("{} is damaged: {problem}", display(path))]
    Damaged { path: PathBuf, problem: String },

    #[error(
        "an interrupted commit of overlay {overlay} can be neither finished nor rolled back: {cause}. \
         {} may be half changed, and takes no commit meanwhile. Mend the cause, or check its files \
         by hand (what was replaced is in undo/old below, or named .usrun-* beside its place) and \
         then move away or remove {}",
        display(project),
        display(folder)
    )]
    Unsettled { overlay: String, project: PathBuf, folder: PathBuf, cause: Box<Error> },

    #[error("{0}")]
    BadOption(String),

    #[error("{}", escape(.0.as_bytes()))]
    Sandbox(String),

    #[error("{}", escape(.0.to_string().as_bytes()))]
    Review(#[from] review::Error),

    #[error("{}", escape(.0.to_string().as_bytes()))]
    Image(#[from] image::Error),

    #[error("{}: {}", display(program), not_started(source))]
    NotStarted { program: OsString, source: io::Error },
}

/// An error's text without the "(os error N)" that `io::Error` appends.
pub fn reason(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_owned(),
        None => error.to_string(),
    }
}

fn not_started(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => {
            "not found in the sandbox; if it or its interpreter is on the host, add --show PATH"
                .to_owned()
        }
        _ => reason(error),
    }
}

/// Says what was being done when a host call failed.
pub trait Context<T> {
    /// "cannot `action` `path`".
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;

    /// "cannot `action`".
    fn to(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| Error::File {
            action,
            path: path.as_ref().into(),
            source: error.into(),
        })
    }

    fn to(self, action: &'static str) -> Result<T> {
        self.map_err(|error| Error::System { action, source: error.into() })
    }
}
