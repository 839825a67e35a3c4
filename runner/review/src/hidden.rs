//! Hidden files in folders that the guest moved, removed or made anew.
//!
//! The guest never saw them, so they stay where they are and the user is told. A `.env` file that
//! came with an installed package is the package's, and goes when the package does.

use vfs::bytes_path::{as_bytes, as_path, below, join, names, split};
use vfs::view::{Absence, Reasons};
use vfs::{Kind, Stat};

use crate::compare::{Comparison, Difference};
use crate::guest_file::{Data, GuestFile};
use crate::{Change, Overlay};

/// Folders that only a package manager fills.
const PACKAGE_FOLDERS: &[&str] =
    &["node_modules", "bower_components", "site-packages", "dist-packages"];
/// Folders of packages in which people also keep checkouts of their own.
const MIXED_FOLDERS: &[&str] = &["vendor", "deps", "Pods"];
/// How many stranded files are named.
const LISTED: usize = 20;

impl Overlay {
    /// Whether a side of `change` is a host file that the guest cannot read whole.
    pub fn reads_hidden(&self, change: &Change) -> bool {
        [&change.old_data, &change.new_data].into_iter().any(|data| {
            matches!(data, Some(Data::Host(path)) if self.lower.hides(path) || self.lower.redacts(path))
        })
    }

    /// Whether a difference would replace or remove a file that the guest read without its
    /// credentials, or give that a name under which it reads whole. A config is no such file while its
    /// settings cross one by one, or when it goes with its repository.
    pub(crate) fn meets_redaction(&self, difference: &Difference) -> bool {
        let Difference { path, old, new, .. } = difference;
        let (folder, name) = split(path);
        let has =
            |name: &&str| matches!(self.guest_file_at(&join(folder, name.as_bytes())), Ok(Some(_)));
        let is_config =
            || name == b"config" && (new.is_none() || ["HEAD", "objects", "refs"].iter().all(has));
        let origin = new.as_ref().filter(|new| matches!(new.data, Some(Data::Host(_))));
        let origin = origin.and_then(GuestFile::origin_path).filter(|origin| *origin != &**path);
        let is_lost = old.is_some() && self.lower.redacts(path) && !is_config();
        is_lost || origin.is_some_and(|origin| self.lower.redacts(origin))
    }

    /// Whether the host's hidden file at `path` is a package's, so that `new` may replace it.
    pub(crate) fn is_shipped(&self, path: &[u8], old: &Stat, new: Option<&GuestFile>) -> bool {
        let package = split(path).0;
        let Some(above) = below(split(package).0, as_bytes(&self.view.project)) else {
            return false;
        };
        let is_in = |folders: &[&str]| {
            names(above).any(|name| folders.iter().any(|folder| folder.as_bytes() == name))
        };
        let is_same = |data| self.same_bytes(data, &Data::Host(path.into()));
        let is_packages = is_in(PACKAGE_FOLDERS)
            || is_in(MIXED_FOLDERS) && new.and_then(|new| new.data.as_ref()).is_some_and(is_same);
        // What a rule of the user's hides is never touched.
        let absence = || Reasons::new(&self.view).ok()?.absence(as_path(path));
        old.kind() == Kind::File && is_packages && absence() == Some(Absence::EnvFile)
    }
}

impl Comparison {
    /// Tells the user of the hidden files that a commit leaves behind, unless it takes none of the
    /// changes around them.
    pub(crate) fn warn_of_stranded_files(&self, is_taken: impl Fn(usize) -> bool) {
        let is_due = |path: &&Vec<u8>| {
            let around = self.at_or_below(split(path).0);
            around.is_empty() || around.into_iter().any(&is_taken)
        };
        let mut due = self.stranded.iter().filter(is_due);
        for path in due.by_ref().take(LISTED) {
            tracing::warn!(
                "{:?} is hidden from the sandbox, so it stays although its folder was moved or \
                 removed; git may no longer ignore it",
                as_path(path)
            );
        }
        if let more @ 1.. = due.count() {
            tracing::warn!("{more} more hidden files stay too");
        }
    }
}
