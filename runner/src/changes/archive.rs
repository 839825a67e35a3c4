//! The project's changes as a tar archive, in the form of an OCI image layer.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use review::{Change, Version};
use tar::{Builder, EntryType, Header};
use vfs::Kind;

use super::{Changes, renamed_from};
use crate::error::{Context, Result};

const ACTION: &str = "write the archive";

impl Changes {
    /// Writes each changed file whole. A removed `NAME` is an empty file `.wh.NAME`.
    pub fn write_tar(&self, to: impl Write) -> Result<()> {
        let mut archive = Builder::new(to);
        let inside = |path: &'_ Path| path != self.project && path.starts_with(&self.project);
        for change in self.all() {
            let removed = renamed_from(change).or(change.new.is_none().then_some(&change.path));
            if let Some(path) = removed.filter(|path| inside(path) && !self.lost_its_folder(path)) {
                let mut name = OsString::from(".wh.");
                name.extend(path.file_name());
                let (mut header, path) = (header(EntryType::Regular, 0o644), self.name(path));
                archive
                    .append_data(&mut header, path.with_file_name(name), io::empty())
                    .to(ACTION)?;
            }
            if let Some(new) = change.new.as_ref().filter(|_| inside(&change.path)) {
                self.append(&mut archive, change, new)?;
            }
        }
        archive.into_inner().and_then(|mut to| to.flush()).to(ACTION)
    }

    /// Whether the entry for the folder above says it all.
    fn lost_its_folder(&self, path: &Path) -> bool {
        let found = self.all().binary_search_by(|change| Some(&*change.path).cmp(&path.parent()));
        let is_folder = |new: &Version| new.kind == Kind::Directory;
        found.is_ok_and(|index| !self.all()[index].new.as_ref().is_some_and(is_folder))
    }

    fn append(
        &self,
        archive: &mut Builder<impl Write>,
        change: &Change,
        new: &Version,
    ) -> Result<()> {
        let (name, header) = (self.name(&change.path), |kind| header(kind, new.mode));
        let content =
            self.store.as_ref().map(|store| store.open_new(change)).transpose()?.flatten();
        match (new.kind, content, &new.target) {
            (Kind::File, Some(file), _) => {
                let mut header = header(EntryType::Regular);
                let modified = file.metadata().and_then(|found| found.modified()).to(ACTION)?;
                header.set_mtime(modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
                header.set_size(new.size);
                // A running guest may change the length that the header has promised.
                archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(new.size))
            }
            (Kind::Symlink, _, Some(target)) => {
                archive.append_link(&mut header(EntryType::Symlink), name, target)
            }
            (Kind::Directory, ..) => {
                archive.append_data(&mut header(EntryType::Directory), name, io::empty())
            }
            _ => Ok(()),
        }
        .to(ACTION)
    }
}

fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}
