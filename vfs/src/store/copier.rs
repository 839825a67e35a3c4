//! Copying a host tree that may be changing into frozen files.
//!
//! Each pass copies what the one before did not find. After a pass that finds nothing new, the
//! copies are the tree as it was at one moment.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use rustc_hash::FxHashMap;

use super::contents::Contents;
use super::frozen::{Frozen, FrozenFile};
use crate::bytes_path::join;
use crate::host::{self, if_present};
use crate::lower::{HostFolder, Lower, Origin};
use crate::{FileId, Kind, Result, Stat, Time, shows_through};

/// The longest that the clock which stamps files stands still.
const TICK: Duration = Duration::from_millis(10);

/// One state of one file, under any of its names.
type Version = (FileId, u64, Time);

fn version(stat: &Stat) -> Version {
    (stat.id(), stat.size, stat.ctime)
}

/// Why a pass stopped, and at which host path.
pub type Failure = (Errno, Vec<u8>);

/// Dropping it removes the copies that it still has.
pub struct Copier<'a> {
    lower: &'a Lower,
    contents: &'a Contents,
    /// What the last pass found.
    paths: FxHashMap<Vec<u8>, Version>,
    copies: FxHashMap<Version, FrozenFile>,
}

impl<'a> Copier<'a> {
    pub fn new(lower: &'a Lower, contents: &'a Contents) -> Copier<'a> {
        Copier { lower, contents, paths: FxHashMap::default(), copies: FxHashMap::default() }
    }

    /// Copies the visible files at and below `tops` whose paths are `wanted`, as are those of
    /// their folders. Returns a path that has changed since the last pass, if one has.
    pub fn pass(
        &mut self,
        tops: &[Vec<u8>],
        wanted: impl Fn(&[u8]) -> bool,
    ) -> std::result::Result<Option<Vec<u8>>, Failure> {
        let mut earlier = std::mem::take(&mut self.paths);
        let mut changed = None;
        let mut pending: Vec<Origin> = tops.iter().map(|top| self.lower.origin_at(top)).collect();
        pending.iter().for_each(|top| self.lower.distrust(&top.folder));
        while let Some(origin) = pending.pop() {
            let path = origin.path();
            let failed = |error| (error, path.clone());
            let Some(stat) = if_present(self.copy(&origin)).map_err(failed)? else { continue };
            if stat.kind() == Kind::Directory {
                let folder = self.lower.enter(&origin);
                let entries = self.lower.list(&folder).map_err(failed)?.into_iter();
                let entries = entries.filter(|entry| wanted(&join(&path, &entry.name)));
                pending.extend(
                    entries.map(|entry| Origin { folder: folder.clone(), name: entry.name.into() }),
                );
            }
            if earlier.remove(&path) != Some(version(&stat)) {
                changed = Some(path.clone());
            }
            self.paths.insert(path, version(&stat));
        }
        self.remove_outdated();
        Ok(changed.or(earlier.into_keys().next()))
    }

    /// The files that the last pass found. Their content is now the caller's.
    pub fn finish(mut self) -> Frozen {
        let (copies, mut frozen) = (std::mem::take(&mut self.copies), Frozen::default());
        for (path, version) in &self.paths {
            frozen.insert(path, copies[version].clone());
        }
        frozen
    }

    fn remove_outdated(&mut self) {
        let current = self.paths.values().filter_map(|it| self.copies.remove_entry(it)).collect();
        let outdated = std::mem::replace(&mut self.copies, current);
        outdated
            .into_values()
            .filter_map(|file| file.content)
            .for_each(|n| self.contents.remove(n));
    }

    /// Copies a file unless that version of it has been, and returns its status.
    fn copy(&mut self, origin: &Origin) -> Result<Stat> {
        let Origin { folder, name } = origin;
        let stat = self.lower.stat(folder, name)?.ok_or(Errno::ENOENT)?;
        let stat = self.lower.owners.to_host(stat);
        if self.copies.contains_key(&version(&stat)) {
            return Ok(stat);
        }
        let mut file = FrozenFile::of(stat);
        match stat.kind() {
            Kind::Symlink => file.target = Some(self.target(folder, name)?),
            Kind::File | Kind::Directory => self.read(origin, &mut file)?,
            _ => {}
        }
        self.copies.insert(version(&stat), file);
        Ok(stat)
    }

    fn target(&self, folder: &HostFolder, name: &[u8]) -> Result<Box<[u8]>> {
        match self.lower.read_link(folder, name) {
            // Something else has taken its name, which the next pass finds.
            Err(Errno::EINVAL) => Err(Errno::ENOENT),
            target => target.map(Box::from),
        }
    }

    /// Fills in the attributes and the data, if the real user can read them.
    fn read(&self, origin: &Origin, file: &mut FrozenFile) -> Result<()> {
        let is_folder = file.stat.kind() == Kind::Directory;
        if !is_folder {
            wait_for_tick_after(file.stat.ctime);
        }
        let (source, now) = match self.lower.open(origin, OFlag::O_NONBLOCK) {
            // The second is a file of settings that is too large to redact.
            Err(Errno::EACCES | Errno::EFBIG) => return Ok(()),
            // The view invents some folders.
            Err(Errno::ENOENT) if is_folder => return Ok(()),
            opened => opened?,
        };
        if now.kind() != file.stat.kind() {
            return Err(Errno::ENOENT);
        }
        for name in host::xattr_names(source.as_fd())? {
            if shows_through(&name)
                && let Ok(value) = host::get_xattr(source.as_fd(), &name)
            {
                file.xattrs.insert(name.into(), value.into());
            }
        }
        if !is_folder {
            let number = self.contents.new_number();
            let copied = self.contents.create(number, OFlag::O_WRONLY).and_then(|copy| {
                host::copy_content(&File::from(source), &now, &copy, now.size)?;
                host::stat(&copy)
            });
            // Even of a file that is being written, the size must be the copy's.
            file.stat.size = copied.inspect_err(|_| self.contents.remove(number))?.size;
            file.content = Some(number);
        }
        Ok(())
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        self.paths.clear();
        self.remove_outdated();
    }
}

/// A write within the tick of the last one may leave a file's status the same.
fn wait_for_tick_after(ctime: Time) {
    let now = host::file_clock();
    let nanos = |time: Time| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
    if u128::try_from(nanos(ctime) - nanos(now)).is_ok_and(|ahead| ahead <= TICK.as_nanos()) {
        std::thread::sleep(TICK);
    }
}
