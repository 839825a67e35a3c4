//! Telling from file times whether the user has worked in a repository.

use crate::files;
use vfs::bytes_path::{as_path, below, join, split};
use vfs::host::{self, FOLDER_READ};
use vfs::{Kind, Stat, Time};

/// The repository on the host in whose object store `path` lies.
pub fn repository_storing(path: &[u8]) -> Option<&[u8]> {
    let is_repository = |at| ["objects", "refs"].iter().all(|it| as_path(at).join(it).is_dir());
    let ancestors = std::iter::successors(Some(path), |&at| (at != b"/").then(|| split(at).0));
    ancestors.map(split).find_map(|(above, name)| {
        let is_stored = match name {
            b"objects" => below(path, &join(above, b"objects/info")).is_none(),
            name => name == b"lfs",
        };
        (is_stored && is_repository(above)).then_some(above)
    })
}

/// Whether a file outside the object store, other than those that `is_known`, was written after
/// `time`. What cannot be read may have been.
pub fn is_used_since(
    repository: &[u8],
    time: Time,
    is_known: impl Fn(&[u8], &Stat) -> bool,
) -> bool {
    let mut tops = Vec::new();
    let listed = host::open(repository, FOLDER_READ).and_then(|folder| {
        host::read_folder(folder, |name, _, _| {
            tops.extend((!matches!(name, b"objects" | b"lfs")).then(|| join(repository, name)));
        })
    });
    let mut is_used = listed.is_err();
    for top in tops {
        let walked = files::walk(&top, |path, found| {
            is_used |=
                found.kind() != Kind::Directory && found.mtime > time && !is_known(path, found);
            Ok(())
        });
        is_used |= walked.is_err();
    }
    is_used
}
