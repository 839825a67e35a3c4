//! Tells which of the paths that a view withheld are files of the host, and which rule hid each.
//! The sentry cannot: it may not look outside the view.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::sys::statfs::{AFS_SUPER_MAGIC, AUTOFS_SUPER_MAGIC, fstatfs};
use rustix::fs::{Mode, OFlags};
use vfs::View;
use vfs::view::{Absence, Reasons, resolve};

use super::record::{FileRefusal, FileRule};
use crate::overlay::Bytes;

pub(crate) struct Inspector {
    view: View,
    /// The ranks of the user's rules. Lower ranks belong to the default view, and higher ones hide
    /// usrun's own files.
    users_rules: Range<usize>,
    reasons: OnceLock<Option<Reasons>>,
}

impl Inspector {
    pub(crate) fn new(view: View, users_rules: Range<usize>) -> Inspector {
        Inspector { view, users_rules, reasons: OnceLock::new() }
    }

    /// None if the host has no such file either.
    pub(super) fn inspect(&self, folder: &[u8], rest: &[u8]) -> Option<FileRefusal> {
        let [folder, rest] = [folder, rest].map(|bytes| Path::new(OsStr::from_bytes(bytes)));
        let found = existing(&self.view.on_host(folder), rest)?;
        let path = folder.join(rest);
        let reasons = self.reasons.get_or_init(|| Reasons::new(&self.view).ok()).as_ref()?;
        // A path outside the view may be a symlink to a credential. Report it as one, since showing
        // the path would show the credential.
        let absence = match reasons.absence(&path) {
            None | Some(Absence::NotShown) => reasons.absence(&resolve(&path)),
            hidden => hidden,
        };
        let (rule, pattern) = match absence {
            None | Some(Absence::NotShown) => (FileRule::NotShown, None),
            Some(Absence::EnvFile) => (FileRule::EnvFile, None),
            Some(Absence::Hidden { rank, pattern }) => {
                let rule = match rank {
                    _ if rank < self.users_rules.start => FileRule::Credential,
                    _ if rank < self.users_rules.end => FileRule::Hide,
                    _ => FileRule::Usrun,
                };
                (rule, Some(Bytes::new(pattern)))
            }
        };
        Some(FileRefusal { folder: found.is_dir(), path: Bytes::new(path), rule, pattern })
    }
}

/// The path, if the host has it. An automounter is never asked, since it may send the name that a
/// guest chose over the network.
fn existing(folder: &Path, rest: &Path) -> Option<PathBuf> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let mut at = rustix::fs::open(folder, flags, Mode::empty()).ok()?;
    for name in rest {
        let kind = fstatfs(&at).ok()?.filesystem_type();
        if kind == AUTOFS_SUPER_MAGIC || kind == AFS_SUPER_MAGIC {
            return None;
        }
        at = rustix::fs::openat(&at, name, flags, Mode::empty()).ok()?;
    }
    Some(folder.join(rest))
}
