//! Writes to the mirror's folder, and never over what an editor has just saved there.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use vfs::Kind;

use super::scan::{OWN, Stamp};

pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    fn draft(&self) -> PathBuf {
        self.0.join(format!("{OWN}.new"))
    }

    /// Where `path` is, unless something above it is no real folder.
    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        let is_folder =
            |above: &Path| self.0.join(above).symlink_metadata().is_ok_and(|it| it.is_dir());
        path.ancestors()
            .skip(1)
            .all(is_folder)
            .then(|| self.0.join(path))
            .ok_or(ErrorKind::NotADirectory.into())
    }

    /// Makes the next file that [`Self::place`] puts in place.
    pub(super) fn prepare(&self, wanted: &Stamp, data: Option<&File>) -> io::Result<()> {
        let draft = self.draft();
        _ = fs::remove_file(&draft).or_else(|_| fs::remove_dir(&draft));
        match (data, &wanted.target) {
            (Some(data), _) => {
                let (found, copy) = (vfs::host::stat(data)?, File::create_new(&draft)?);
                vfs::host::copy_content(data, &found, &copy, found.size)?;
                copy.set_permissions(Permissions::from_mode(wanted.mode & 0o755 | 0o600))
            }
            (None, Some(target)) => symlink(target, &draft),
            (None, None) => fs::create_dir(&draft),
        }
    }

    /// Puts the prepared file in place of `known`. Returns its stamp, and where the user's file
    /// went if another was there by now.
    pub(super) fn place(
        &self,
        path: &Path,
        known: Option<&Stamp>,
    ) -> io::Result<(Option<Stamp>, Option<PathBuf>)> {
        let (draft, place) = (self.draft(), self.locate(path)?);
        let stamp = Stamp::at(&draft);
        if known.is_none() {
            renameat_with(CWD, &draft, CWD, &place, RenameFlags::NOREPLACE)?;
            return Ok((stamp, None));
        }
        renameat_with(CWD, &draft, CWD, &place, RenameFlags::EXCHANGE)?;
        let is_known = Stamp::at(&draft).as_ref() == known;
        let kept =
            match is_known && fs::remove_file(&draft).or_else(|_| fs::remove_dir(&draft)).is_ok() {
                true => None,
                false => Some(self.keep(&draft, path)?),
            };
        Ok((stamp, kept))
    }

    /// Removes `known`. A folder that is not empty stays, and so does another file.
    pub(super) fn remove(&self, path: &Path, known: &Stamp) -> io::Result<()> {
        let (draft, place) = (self.draft(), self.locate(path)?);
        if known.kind == Kind::Directory {
            return fs::remove_dir(place);
        }
        _ = fs::remove_dir(&draft);
        fs::rename(&place, &draft)?;
        match Stamp::at(&draft).as_ref() == Some(known) {
            true => fs::remove_file(draft),
            false => self.keep(&draft, path).map(drop),
        }
    }

    /// Moves the user's file at `path` out of the way, and returns its new name.
    pub(super) fn set_aside(&self, path: &Path) -> io::Result<PathBuf> {
        self.keep(&self.locate(path)?, path)
    }

    fn keep(&self, file: &Path, beside: &Path) -> io::Result<PathBuf> {
        for number in 1.. {
            let name = beside.with_added_extension(format!("conflict-{number}"));
            match renameat_with(CWD, file, CWD, self.0.join(&name), RenameFlags::NOREPLACE) {
                Err(rustix::io::Errno::EXIST) => {}
                moved => return Ok(moved.map(|()| name)?),
            }
        }
        Err(ErrorKind::AlreadyExists.into())
    }
}
