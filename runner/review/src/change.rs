//! Differences as a person reviews them: paired into renames, and judged by the guard.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::compare::{Difference, descendants, position};
use super::git::found::Repositories;
use super::guard::Inspector;
use super::guest_file::{Data, SETID_BITS};
use super::moved::followed;
use super::{GitCommit, Hold, Mark, Overlay};
use vfs::bytes_path::as_path;
use vfs::store::record::Identity;
use vfs::{Kind, Stat};

/// All that an overlay would change on the host.
#[derive(Clone, Debug, Default)]
pub struct ChangeSet {
    /// In the order of their paths. Private folders never appear.
    pub changes: Vec<Change>,
    /// The guest's commits, the oldest of each repository first.
    pub commits: Vec<GitCommit>,
    /// The project's files that the guest has added to git, whatever git would ignore.
    pub newly_tracked: Vec<PathBuf>,
    /// Unless this is set, [`Overlay::forecast`] finds no conflict and no news in git.
    pub may_conflict: bool,
}

/// What happens to one path.
#[derive(Clone, Debug)]
pub struct Change {
    /// The absolute path; for a rename, the new one.
    pub path: PathBuf,
    /// What happens.
    pub kind: ChangeKind,
    /// The file before.
    pub old: Option<Version>,
    /// The file after.
    pub new: Option<Version>,
    /// Whether the data or the symlink's target changes, and not only the mode or the name.
    pub content_changed: bool,
    /// Whether it lies in the project or in the project's git folder.
    pub in_project: bool,
    /// The git folder that it belongs to.
    pub git_dir: Option<Arc<Path>>,
    /// A folder that is added or deleted along with other changes below it.
    pub implied: bool,
    /// Why a plain commit leaves it in the overlay.
    pub hold: Option<Hold>,
    /// Why it deserves a look.
    pub mark: Option<Mark>,
    pub(super) old_data: Option<Data>,
    pub(super) new_data: Option<Data>,
    /// Its difference, and for a rename that of the old path.
    pub(super) difference: usize,
    pub(super) renamed_from: Option<usize>,
}

/// The kinds of [`Change`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// The path is new.
    Added,
    /// Its content, mode, extended attributes or hard links change.
    Modified,
    /// The path goes.
    Deleted,
    /// It becomes another type of file.
    TypeChanged,
    /// A file other than a folder moves here, and may change too.
    Renamed {
        /// Its old path, which has no change of its own.
        from: PathBuf,
    },
}

/// A file on one side of a [`Change`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// Its type.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u32,
    /// Its length in bytes.
    pub size: u64,
    /// A symlink's target.
    pub target: Option<PathBuf>,
}

impl Version {
    fn of(stat: &Stat, target: Option<&[u8]>) -> Version {
        let target = target.map(|target| as_path(target).to_owned());
        Version { kind: stat.kind(), mode: stat.permissions(), size: stat.size, target }
    }
}

/// A path that both the guest and the host have changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// The absolute path.
    pub path: PathBuf,
    /// What the host did.
    pub reason: ConflictReason,
}

/// What happened on the host after the guest had made its change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictReason {
    /// The file was changed, and the two changes do not merge.
    Changed,
    /// The file was removed.
    Removed,
    /// A file was created there.
    Created,
}

impl fmt::Display for ConflictReason {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(match self {
            ConflictReason::Changed => "changed on the host",
            ConflictReason::Removed => "removed on the host",
            ConflictReason::Created => "created on the host",
        })
    }
}

impl Overlay {
    pub(super) fn describe(
        &self,
        differences: &[Difference],
        repositories: &Repositories,
        inspector: &Inspector,
    ) -> Vec<Change> {
        let mut renamed_from = vec![None; differences.len()];
        let mut is_source = vec![false; differences.len()];
        for (index, difference) in differences.iter().enumerate() {
            if let Some(source) = rename_source(differences, difference)
                && [index, source].iter().all(|&it| repositories.owner(it).is_none())
                && !std::mem::replace(&mut is_source[source], true)
            {
                renamed_from[index] = Some(source);
            }
        }
        let listed =
            (0..differences.len()).filter(|&at| !is_source[at] && !differences[at].private);
        let judged = |index: usize| {
            let mut change = self.change(differences, index, renamed_from[index]);
            inspector.judge(&mut change);
            repositories.judge(&mut change);
            change
        };
        listed.map(judged).collect()
    }

    fn change(
        &self,
        differences: &[Difference],
        index: usize,
        renamed_from: Option<usize>,
    ) -> Change {
        let difference = &differences[index];
        let before = renamed_from.map_or(difference, |source| &differences[source]);
        let kind = match (before.old_kind(), difference.new_kind()) {
            _ if renamed_from.is_some() => {
                ChangeKind::Renamed { from: as_path(&before.path).into() }
            }
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            (old, new) if old == new => ChangeKind::Modified,
            _ => ChangeKind::TypeChanged,
        };
        let mut old = before.old.as_ref().map(|old| Version::of(&old.stat, old.target.as_deref()));
        let mut old_data =
            (before.old_kind() == Some(Kind::File)).then(|| Data::Host(before.path.clone().into()));
        if let Some((old, host)) = old.as_mut().zip(before.old.as_ref())
            && let Some(base) = self.base(&before.path)
            && let Some(saved) = base.saved.filter(|_| before.conflict.is_some())
            && old.kind == Kind::File
            && difference.new.as_ref().and_then(followed) != Some(&before.path)
            && base.identity != Identity::of(&host.stat)
        {
            (old.size, old_data) = (base.identity.size, Some(Data::Stored(saved)));
        }
        let new = difference.new.as_ref().map(|new| {
            let version = Version::of(&new.stat, new.target.as_deref());
            let dropped = if new.kind() == Kind::Directory { 0 } else { SETID_BITS };
            Version { mode: version.mode & !dropped, ..version }
        });
        let new_data = difference.new.as_ref().and_then(|new| new.data.clone());
        let is_whole = matches!(kind, ChangeKind::Added | ChangeKind::Deleted);
        Change {
            path: as_path(&difference.path).to_owned(),
            content_changed: match renamed_from {
                Some(_) => matches!(new_data, Some(Data::Stored(_))) && new_data != old_data,
                None => difference.content_changed,
            },
            implied: is_whole && !descendants(differences, index).is_empty(),
            kind,
            old,
            new,
            old_data,
            new_data,
            difference: index,
            renamed_from,
            in_project: false,
            git_dir: None,
            hold: difference.barred,
            mark: None,
        }
    }
}

/// The deleted path that an added file came from.
fn rename_source(differences: &[Difference], added: &Difference) -> Option<usize> {
    let is_plain = added.old.is_none() && !added.private && !added.adds_folder();
    let source = position(differences, added.new.as_ref().filter(|_| is_plain)?.origin_path()?)?;
    (differences[source].new.is_none() && !differences[source].private).then_some(source)
}
