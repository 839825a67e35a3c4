//! Git crosses as git: a repository's changes reach the host by their meaning, as in a fetch.
//!
//! | Step | Module |
//! |---|---|
//! | Tell git's files from the rest | [`layout`], [`found`] |
//! | Read the guest's repository, in one sandbox | [`export`], [`inspect`] |
//! | Check its objects, in a second one over the host's | [`import`], [`screen`] |
//! | Decide what the host's repository becomes | [`refs`], [`checkouts`], [`settings`], [`branch`] |
//! | Have git make it so in that sandbox | [`apply`] |
//! | Put git's new files in place under its locks | [`install`] |
//!
//! [`land`] and [`undo`] take these steps. No git runs outside a sandbox.

mod apply;
mod branch;
mod checkouts;
mod crossing;
mod export;
mod follow;
pub mod found;
mod host;
mod import;
pub mod inspect;
pub mod install;
pub mod land;
mod layout;
mod lfs;
mod refs;
mod resume;
pub mod sandbox;
mod scratch;
mod screen;
mod settings;
mod state;
mod tree;
mod trees;
pub mod undo;
pub mod usage;
mod work_tree;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use vfs::bytes_path::as_path;
use vfs::store::frozen::{Group, Names};

pub use self::checkouts::note_switch;
use crate::Error;

/// The files of a repository that must agree with each other, for the sentry to freeze together.
pub fn frozen_group() -> Group {
    let others = ["sharedindex.*", "worktrees", "config.worktree", "MERGE_*", "BISECT_*"];
    let operations = layout::OPERATIONS.map(|(file, _)| file);
    Group {
        markers: ["HEAD", "objects", "refs"].map(String::from).into(),
        members: Names::of(&[&layout::STATE[..], &others, &operations].concat()),
        locks: Names::of(&["*.lock"]),
    }
}

/// Something that a commit did, or could not do, in a repository.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remark {
    /// The repository's git folder.
    pub git_dir: PathBuf,
    /// What it means for the user.
    pub kind: RemarkKind,
    /// A sentence. It may hold names that the guest chose, unescaped.
    pub text: String,
}

/// The kinds of [`Remark`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum RemarkKind {
    /// Work reached the host.
    Landed,
    /// Something is worth knowing.
    Notice,
    /// Something that never crosses stays in the overlay.
    Left,
    /// Work stays in the overlay until the user acts.
    Blocked,
}

impl RemarkKind {
    /// A stable name, for JSON.
    pub fn name(self) -> &'static str {
        match self {
            RemarkKind::Landed => "landed",
            RemarkKind::Notice => "notice",
            RemarkKind::Left => "left",
            RemarkKind::Blocked => "blocked",
        }
    }
}

impl Remark {
    fn new(git_dir: &[u8], kind: RemarkKind, text: impl Into<String>) -> Remark {
        Remark { git_dir: as_path(git_dir).to_owned(), kind, text: text.into() }
    }
}

#[derive(Debug)]
pub enum Failure {
    /// This repository cannot cross, for this reason. The files still can.
    Refused(String),
    /// The host is short of something, so the whole commit stops.
    Fatal(Error),
}

type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    /// A guest can cause most errors, as with a name that is too long, and must not block the files.
    fn from(error: Error) -> Failure {
        use libc::{EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC};
        let Error::Io { source, .. } = &error else { return Failure::Fatal(error) };
        match source.raw_os_error() {
            Some(ENOSPC | EDQUOT | EIO | ENOMEM | EMFILE | ENFILE) => Failure::Fatal(error),
            _ => Failure::Refused(error.to_string()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(source: io::Error) -> Failure {
        Error::Io { action: "prepare git's part in", path: std::env::temp_dir(), source }.into()
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Failure {
        io::Error::from(errno).into()
    }
}

impl Failure {
    fn no_sentry() -> Failure {
        Failure::Refused("there is no sentry to run git in".to_owned())
    }

    /// For where a refusal stops everything too.
    fn into_error(self, action: &'static str, git_dir: &[u8]) -> Error {
        match self {
            Failure::Fatal(error) => error,
            Failure::Refused(reason) => Error::Io {
                action,
                path: as_path(git_dir).into(),
                source: io::Error::other(reason),
            },
        }
    }
}

/// Parts the two kinds of failure.
fn unless_fatal<T>(outcome: Outcome<T>) -> crate::Result<Result<T, String>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(Failure::Refused(reason)) => Ok(Err(reason)),
        Err(Failure::Fatal(error)) => Err(error),
    }
}

/// The git folder of a linked worktree, or for the empty name the main one's.
fn worktree_dir(git_dir: &Path, name: &[u8]) -> PathBuf {
    if name.is_empty() { git_dir.to_owned() } else { git_dir.join("worktrees").join(as_path(name)) }
}

/// A path as git reads it in a list of lines.
fn quote(path: &[u8]) -> String {
    let escaped: String = path.iter().map(|byte| format!("\\{byte:03o}")).collect();
    format!("\"{escaped}\"")
}

/// "a, b, c and 5 more".
fn some_of(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let mut items = items.into_iter();
    let named: Vec<String> = items.by_ref().take(4).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// "1 commit", "2 commits".
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
