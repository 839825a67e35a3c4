//! `--persist`: copying chosen files out to the host while the sandbox runs.
//!
//! Only regular files and the folders that lead to them are copied. Removals, symlinks and the
//! rest stay in the overlay as ordinary changes.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode;

use super::compare::Difference;
use super::guest_file::SETID_BITS;
use super::{ConflictReason, Overlay, Result, files};
use crate::bytes_path::{as_bytes, as_path, below, split};
use crate::store::contents::Contents;
use crate::store::snapshot::Snapshot;
use crate::store::{Doing, journal};
use crate::view::resolve;
use crate::{Kind, host};

/// Keeps the host's copy of some paths up to date with an overlay.
pub struct Persister {
    store: PathBuf,
    paths: Vec<Vec<u8>>,
    /// The journal as far as it has been read, and its inode number.
    known: Option<(Overlay, u64)>,
}

impl Persister {
    /// Watches `paths`, which the overlay's view must show.
    pub fn new(store: &Path, paths: &[PathBuf]) -> Persister {
        let paths = paths.iter().map(|path| as_bytes(&resolve(path)).to_vec()).collect();
        Persister { store: store.to_owned(), paths, known: None }
    }

    /// Copies out what has changed, each file atomically and never over a newer one, and returns
    /// the files written. It reads only the part of the journal that is new.
    pub fn sync(&mut self) -> Result<Vec<PathBuf>> {
        let Some((overlay, journal)) = self.catch_up()? else { return Ok(Vec::new()) };
        let overlay = &self.known.insert((overlay, journal)).0;
        let differences = overlay.compare(Some(&self.paths))?.differences;
        let mut written = Vec::new();
        for difference in differences.iter().filter(|each| each.barred.is_none() && !each.private) {
            let path = as_path(&difference.path);
            if overlay.view.image.is_some() && self.paths.iter().any(|at| **at == *difference.path)
            {
                // The folders above it are the image's for the guest, and the host may lack them.
                let above = as_path(split(&difference.path).0);
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(above)
                    .doing("create", above)?;
            }
            if difference.adds_folder() && difference.old.is_none() {
                let mode = difference.new.as_ref().map_or(0, |new| new.stat.mode & 0o777) | 0o700;
                host::if_present(files::make_folder(&difference.path, mode))
                    .doing("create", path)?;
            } else if self.paths.iter().any(|wanted| below(&difference.path, wanted).is_some())
                && copy_out(overlay, difference)?
            {
                written.push(path.to_owned());
            }
        }
        Ok(written)
    }

    /// Returns `None` until the sentry has started the journal.
    fn catch_up(&mut self) -> Result<Option<(Overlay, u64)>> {
        let found =
            journal::path_in(&self.store).metadata().ok().filter(|_| !self.paths.is_empty());
        let Some(journal) = found.map(|found| found.ino()) else { return Ok(None) };
        let known = self.known.take().filter(|(_, known)| *known == journal);
        let mut snapshot = known.map_or_else(Snapshot::default, |(overlay, _)| overlay.snapshot);
        snapshot.catch_up(&self.store)?;
        if snapshot.view.is_none() {
            return Ok(None);
        }
        Ok(Some((Overlay::of(&self.store, snapshot, Contents::open(&self.store)?)?, journal)))
    }
}

/// Returns false if the host's file is to stay, for good or until the guest has finished writing.
fn copy_out(overlay: &Overlay, difference: &Difference) -> Result<bool> {
    let Some((new, data)) = difference.new.as_ref().and_then(|new| Some((new, new.data.as_ref()?)))
    else {
        return Ok(false);
    };
    let host_wins = match (&difference.old, difference.conflict) {
        (Some(old), _) if old.stat.kind() != Kind::File => true,
        (Some(old), Some(_)) => old.stat.mtime > new.stat.mtime,
        (None, Some(ConflictReason::Removed)) => {
            let folder = files::stat(split(&difference.path).0)?;
            folder.is_none_or(|folder| folder.mtime > new.stat.mtime)
        }
        _ => false,
    };
    // The guest may have removed the file since the comparison.
    let Some((source, before)) = overlay.open_with_stat(data).ok().filter(|_| !host_wins) else {
        return Ok(false);
    };
    let draft = format!(".usrun-persist-{}", std::process::id()).into_bytes();
    let copied = files::at(&difference.path, |folder, name| {
        let remove_draft =
            || nix::unistd::unlinkat(folder, &*draft, nix::unistd::UnlinkatFlags::NoRemoveDir);
        host::if_present(remove_draft())?;
        let copy = File::from(host::open_at(folder, &draft, files::CREATE)?);
        let placed = (|| {
            host::copy_content(&source, &before, &copy, before.size)?;
            files::set_owner(&copy, b"", (new.stat.uid, new.stat.gid))?;
            nix::sys::stat::fchmod(&copy, Mode::from_bits_truncate(new.stat.mode & !SETID_BITS))?;
            host::copy_times(&copy, &before)?;
            nix::unistd::fdatasync(&copy)?;
            let host_now = host::if_present(host::stat_at(folder, name))?.map(|now| now.ctime);
            let is_steady = host::stat(&source)?.ctime == before.ctime
                && host_now == difference.old.as_ref().map(|old| old.stat.ctime);
            is_steady.then(|| nix::fcntl::renameat(folder, &*draft, folder, name)).transpose()
        })();
        if placed != Ok(Some(())) {
            remove_draft()?;
        }
        placed
    });
    Ok(host::if_present(copied).doing("write", as_path(&difference.path))?.flatten().is_some())
}
