//! Building a commit's new files under temporary names, beside their places.
//!
//! Built there, they are on the right filesystem and inherit from the right folder.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::stat::Mode;
use rustc_hash::FxHashMap;

use super::Meter;
use super::log::{Fingerprint, Placed};
use super::plan::{Build, Source};
use crate::guest_file::{
    Data, GuestFile, SETID_BITS, changed_xattrs, may_give_away, value_to_land,
};
use crate::{Overlay, Result, files};
use vfs::bytes_path::{as_path, split};
use vfs::store::Context;
use vfs::store::record::Number;
use vfs::{FileId, Kind, Stat, host};

/// Tells which names are hard links of one file.
#[derive(PartialEq, Eq, Hash)]
enum Inode {
    Node(Number),
    Host(FileId),
}

struct Stager<'a> {
    overlay: &'a Overlay,
    sync_each: bool,
    may_give_away: bool,
    first_names: FxHashMap<Inode, &'a [u8]>,
    /// The folder that the last file was made in.
    folder: Option<(&'a [u8], OwnedFd)>,
}

pub fn stage(
    overlay: &Overlay,
    builds: Vec<Build>,
    sync_each: bool,
    meter: &mut Meter,
) -> Result<Placed> {
    let mut stager = Stager {
        overlay,
        sync_each,
        may_give_away: may_give_away(),
        first_names: FxHashMap::default(),
        folder: None,
    };
    let mut fingerprints = Vec::with_capacity(builds.len());
    for build in &builds {
        fingerprints.push(Fingerprint::of(&build.path, &build.staged_at, &stager.make(build)?));
        meter.step();
    }
    // Last, and from the bottom up: a folder may be read-only, and filling it moves its mtime.
    for (build, _) in
        builds.iter().zip(&fingerprints).rev().filter(|(_, f)| **f == Fingerprint::Folder)
    {
        stager.finish_folder(build).context("create", as_path(&build.path))?;
    }
    drop(stager);
    Ok(builds.into_iter().map(|build| build.path).zip(fingerprints).collect())
}

impl<'a> Stager<'a> {
    fn make(&mut self, build: &'a Build) -> Result<Stat> {
        let (path, (above, name)) = (as_path(&build.path), split(&build.staged_at));
        let folder = match self.folder.take().filter(|(known, _)| *known == above) {
            Some((_, folder)) => folder,
            None => host::open(above, host::FOLDER_HANDLE).context("create", path)?,
        };
        if !self.link(build) {
            let source = build
                .source
                .file
                .data
                .as_ref()
                .map(|data| self.overlay.open_with_stat(data))
                .transpose()?;
            self.create(build, &folder, source).context("create", path)?;
        }
        let made = host::stat_at(&folder, name).context("create", path)?;
        self.folder = Some((above, folder));
        Ok(made)
    }

    /// Makes the file as a hard link if it is one. Where links are refused, a copy will do.
    fn link(&mut self, build: &'a Build) -> bool {
        let Source { file, is_moved, merged: None, .. } = &build.source else {
            return false;
        };
        let mut existing = file.origin_path().filter(|_| *is_moved);
        if file.stat.nlink > 1 && file.kind() != Kind::Directory {
            let inode = file.number.map_or(Inode::Host(file.stat.id()), Inode::Node);
            let first = *self.first_names.entry(inode).or_insert(&build.staged_at);
            existing = Some(first).filter(|&first| first != build.staged_at).or(existing);
        }
        existing.is_some_and(|existing| files::link(existing, &build.staged_at).is_ok())
    }

    fn create(
        &self,
        build: &Build,
        folder: &OwnedFd,
        source: Option<(File, Stat)>,
    ) -> vfs::Result<()> {
        let name = split(&build.staged_at).1;
        let create = || host::open_at(folder, name, files::CREATE).map(File::from);
        let write =
            |mut file: &File, text| file.write_all(text).map_err(|error| host::errno(&error));
        let Source { file, replaces, merged, .. } = build.source;
        let stat = Stat { mode: file.stat.mode & !SETID_BITS, ..file.stat };
        match (file.kind(), source) {
            (Kind::Directory, _) => nix::sys::stat::mkdirat(folder, name, Mode::S_IRWXU),
            (Kind::File, Some((source, found))) => {
                let made = create()?;
                match merged {
                    Some(text) => write(&made, text)?,
                    None => host::copy_content(&source, &found, &made, found.size)?,
                }
                // An ordinary user's file keeps its group, where the user may set it.
                if self.may_give_away || (replaces.is_some() && file.origin.is_some()) {
                    files::set_owner(&made, b"", (stat.uid, stat.gid))?;
                }
                self.set_xattrs(file, &made)?;
                nix::sys::stat::fchmod(&made, Mode::from_bits_truncate(stat.mode))?;
                if merged.is_none() {
                    host::copy_times(&made, &stat)?;
                }
                if self.sync_each { nix::unistd::fsync(made) } else { Ok(()) }
            }
            (Kind::Symlink, _) => {
                nix::unistd::symlinkat(file.target.as_deref().unwrap_or_default(), folder, name)?;
                files::copy_status(&build.staged_at, &stat)
            }
            (Kind::Fifo, _) => {
                nix::unistd::mkfifoat(folder, name, Mode::S_IRUSR)?;
                files::copy_status(&build.staged_at, &stat)
            }
            _ => Err(Errno::EPERM),
        }
    }

    /// Gives a file its origin's ACLs and `user.*` attributes, and then the guest's changes.
    fn set_xattrs(&self, file: &GuestFile, made: &File) -> vfs::Result<()> {
        let origin = file.origin.as_ref().and_then(|(path, _)| match file.kind() {
            Kind::Directory => {
                host::open(&self.overlay.lower.locate(path), host::FOLDER_READ).ok().map(File::from)
            }
            _ => self.overlay.open_data(&Data::Host(path.clone())).ok(),
        });
        if let Some(origin) = origin {
            files::copy_xattrs(&origin, made, vfs::shows_through)?;
        }
        for (name, value) in self.overlay.node(file).into_iter().flat_map(changed_xattrs) {
            let hosts = host::get_xattr(made.as_fd(), name).ok();
            let value = value_to_land(name, value, hosts.as_deref(), file.stat.mode);
            files::set_xattr(made, name, value.as_deref())?;
        }
        Ok(())
    }

    fn finish_folder(&self, build: &Build) -> vfs::Result<()> {
        let made = File::from(host::open(&build.staged_at, host::FOLDER_READ)?);
        let file = build.source.file;
        files::set_owner(&made, b"", (file.stat.uid, file.stat.gid))?;
        self.set_xattrs(file, &made)?;
        nix::sys::stat::fchmod(&made, Mode::from_bits_truncate(file.stat.mode))?;
        host::copy_times(&made, &file.stat)?;
        if self.sync_each { nix::unistd::fsync(made) } else { Ok(()) }
    }
}
