//! `--persist`: copying chosen files out to the host while the sandbox runs.
//!
//! Only regular files and the folders that lead to them are copied. Removals, symlinks and the
//! rest stay in the overlay as ordinary changes.

mod release;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use rustc_hash::{FxHashMap, FxHashSet};

use super::compare::Difference;
use super::guest_file::{Data, SETID_BITS};
use super::{ConflictReason, Hold, Overlay, Result, files};
use vfs::bytes_path::{as_bytes, as_path, below, split};
use vfs::store::contents::Contents;
use vfs::store::snapshot::Snapshot;
use vfs::store::{Context, journal};
use vfs::{Kind, Stat, Time, host};

/// What becomes of one version of a persisted file.
pub enum Screening {
    /// It is copied.
    Copy,
    /// The host gets this text in its place.
    Replace(Vec<u8>),
    /// It stays in the overlay.
    Leave,
}

/// Judges a guest's file by its path and content.
pub type Screen = Box<dyn Fn(&Path, &File) -> io::Result<Screening> + Send>;

/// Keeps the host's copy of some paths up to date with an overlay.
pub struct Persister {
    store: PathBuf,
    view: vfs::View,
    paths: Vec<Vec<u8>>,
    /// The journal as far as it has been read, and its inode number.
    known: Option<(Overlay, u64)>,
    memory: Memory,
}

/// What has been done so far. The host cannot show it: the user may have put back what was there.
#[derive(Default)]
struct Memory {
    files: FxHashMap<Box<[u8]>, Settled>,
    folders: FxHashSet<Box<[u8]>>,
    /// The paths at which the last pass left a change that the host has not got.
    unsettled: FxHashSet<Box<[u8]>>,
    /// Those of them that the user has been told of.
    warned: FxHashSet<Box<[u8]>>,
    screen: Option<Screen>,
    /// The versions that the screen has kept from the host.
    left: FxHashMap<Box<[u8]>, GuestVersion>,
}

/// A version of a guest's file that was copied, or that lost to a newer one of the host's.
struct Settled {
    source: GuestVersion,
    copy: Option<HostVersion>,
    /// The copy differs, as the screen wanted.
    is_rewritten: bool,
}

type GuestVersion = (Data, u64, Time, u32);
type HostVersion = (u64, u64, Time);

fn host_version(stat: &Stat) -> HostVersion {
    (stat.ino, stat.size, stat.mtime)
}

impl Persister {
    /// Watches `paths`, which have no symlinks and which `view` shows.
    pub fn new(store: &Path, view: vfs::View, paths: &[PathBuf]) -> Persister {
        let paths = paths.iter().map(|path| as_bytes(path).to_vec()).collect();
        Persister { store: store.to_owned(), view, paths, known: None, memory: Memory::default() }
    }

    /// Has `screen` judge each version of a file before it is copied.
    pub fn with_screen(mut self, screen: Screen) -> Persister {
        self.memory.screen = Some(screen);
        self
    }

    /// Copies out what has changed, each file atomically and never over a newer one, and returns
    /// the files written. It reads only the part of the journal that is new.
    pub fn sync(&mut self) -> Result<Vec<PathBuf>> {
        let Some((overlay, journal)) = self.catch_up()? else { return Ok(Vec::new()) };
        let overlay = &self.known.insert((overlay, journal)).0;
        let differences = overlay.compare(Some(&self.paths))?.differences;
        let (memory, mut written) = (&mut self.memory, Vec::new());
        memory.unsettled = differences.iter().map(|each| each.path.clone()).collect();
        for lost in differences.iter().filter(|each| each.barred == Some(Hold::Hidden)) {
            if memory.warned.insert(lost.path.clone()) {
                tracing::warn!("{:?} is not persisted: it {}", as_path(&lost.path), Hold::Hidden);
            }
        }
        // Folders that the user has removed, which come back only for a file that is new.
        let mut removed = Vec::new();
        for difference in differences.iter().filter(|each| each.barred.is_none() && !each.private) {
            let path = as_path(&difference.path);
            let above = split(&difference.path).0;
            if self.paths.iter().any(|at| **at == *difference.path)
                && overlay.lower.view.scope_of(above).is_private()
            {
                // The folders above it are an image's or private, and the host may lack them.
                let above = as_path(above);
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(above)
                    .context("create", above)?;
            }
            if difference.adds_folder() && difference.old.is_none() {
                let node = difference.new.as_ref().and_then(|new| overlay.node(new));
                if memory.folders.contains(&difference.path)
                    || node.is_some_and(|node| node.origin.as_ref() == Some(&difference.path))
                {
                    removed.push(difference);
                } else if make_folder(difference, &removed)? {
                    memory.folders.insert(difference.path.clone());
                }
            } else if self.paths.iter().any(|wanted| below(&difference.path, wanted).is_some())
                && memory.settle(overlay, difference, &removed)?
            {
                written.push(path.to_owned());
            }
        }
        Ok(written)
    }

    /// Makes the last copy, once the sandbox has stopped, and hands the files back to the host:
    /// a resumed guest sees them as they are there. Returns the files written.
    pub fn finish(mut self) -> Result<Vec<PathBuf>> {
        self.known = None;
        let written = self.sync()?;
        if self.known.take().is_some() {
            release::release(&self.store, &self.view, &self.paths, &self.memory)?;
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
        let overlay = Overlay::of(self.view.clone(), snapshot, Contents::open(&self.store)?)?;
        Ok(Some((Overlay { counts_reverts: true, ..overlay }, journal)))
    }
}

impl Memory {
    /// Copies a file out if the guest's version is the later one, and returns whether it did.
    fn settle(
        &mut self,
        overlay: &Overlay,
        difference: &Difference,
        removed: &[&Difference],
    ) -> Result<bool> {
        let Some(new) = &difference.new else { return Ok(false) };
        let old = difference.old.as_ref().map(|old| &old.stat);
        let Some(data) = new.data.as_ref().filter(|_| old.is_none_or(|o| o.kind() == Kind::File))
        else {
            return Ok(false);
        };
        let source = (data.clone(), new.stat.size, new.stat.mtime, new.stat.mode);
        let last = self.files.get(&difference.path);
        let is_own_copy =
            old.is_some_and(|old| last.and_then(|l| l.copy) == Some(host_version(old)));
        // Two writes in one tick of the clock differ only in their bytes.
        if last.is_some_and(|last| last.source == source)
            && !(is_own_copy
                && difference.content_changed
                && last.is_some_and(|it| !it.is_rewritten))
        {
            self.unsettled.remove(&difference.path);
            return Ok(false);
        }
        if self.left.get(&difference.path) == Some(&source) {
            return Ok(false);
        }
        let base = overlay.snapshot.bases.get(&difference.path).map(|base| base.identity);
        let is_unwritten = last.is_none()
            && base.is_some_and(|base| (base.size, base.mtime) == (source.1, source.2));
        let host_wins = match (old, last) {
            _ if is_own_copy => false,
            (Some(old), Some(_)) => old.mtime.max(old.ctime) > new.stat.ctime,
            (None, Some(_)) => false,
            _ if difference.conflict.is_none() => false,
            _ if is_unwritten => true,
            (Some(old), None) => old.mtime > new.stat.mtime,
            (None, None) => {
                let folder = files::stat(split(&difference.path).0)?;
                difference.conflict == Some(ConflictReason::Removed)
                    && folder.is_none_or(|folder| folder.mtime > new.stat.mtime)
            }
        };
        let (mut copy, mut is_rewritten) = (None, false);
        if !host_wins {
            // The guest may have removed the file since the comparison.
            let Ok(opened) = overlay.open_with_stat(data) else { return Ok(false) };
            // It may also be writing it, so what is judged is a copy.
            let path = as_path(&difference.path);
            let mut is_left = false;
            let mut judge = |draft: &File| {
                match self.screen.as_ref().map_or(Ok(Screening::Copy), |it| it(path, draft))? {
                    Screening::Copy => {}
                    Screening::Leave => is_left = true,
                    Screening::Replace(text) => {
                        is_rewritten = true;
                        draft.set_len(0)?;
                        draft.write_all_at(&text, 0)?;
                    }
                }
                Ok(!is_left)
            };
            restore_folders(&difference.path, removed)?;
            copy = copy_out(difference, &new.stat, &opened, &mut judge)?;
            if is_left {
                self.left.insert(difference.path.clone(), source.clone());
            }
            if copy.is_none() {
                return Ok(false);
            }
        } else if !is_unwritten && difference.content_changed {
            let path = as_path(&difference.path);
            tracing::warn!("{path:?} is newer on the host, so the sandbox's version is dropped");
        }
        self.files.insert(difference.path.clone(), Settled { source, copy, is_rewritten });
        self.unsettled.remove(&difference.path);
        Ok(!host_wins)
    }
}

fn restore_folders(path: &[u8], removed: &[&Difference]) -> Result<()> {
    for folder in removed.iter().filter(|folder| below(path, &folder.path).is_some()) {
        if !files::exists(&folder.path)? {
            make_folder(folder, &[])?;
        }
    }
    Ok(())
}

/// Returns false if the folder above it is missing.
fn make_folder(folder: &Difference, removed: &[&Difference]) -> Result<bool> {
    restore_folders(&folder.path, removed)?;
    let mode = folder.new.as_ref().map_or(0, |new| new.stat.mode & 0o777) | 0o700;
    let made = host::if_present(files::make_folder(&folder.path, mode));
    Ok(made.context("create", as_path(&folder.path))?.is_some())
}

/// Returns `None` if `judge` refuses the copy, or either side is being written so that it has to wait.
fn copy_out(
    difference: &Difference,
    status: &Stat,
    (source, before): &(File, Stat),
    judge: &mut dyn FnMut(&File) -> io::Result<bool>,
) -> Result<Option<HostVersion>> {
    let draft = format!(".usrun-persist-{}", std::process::id()).into_bytes();
    let copied = files::at(&difference.path, |folder, name| {
        let remove_draft =
            || nix::unistd::unlinkat(folder, &*draft, nix::unistd::UnlinkatFlags::NoRemoveDir);
        host::if_present(remove_draft())?;
        let copy = File::from(host::open_at(
            folder,
            &draft,
            (files::CREATE - OFlag::O_WRONLY) | OFlag::O_RDWR,
        )?);
        let placed = (|| {
            host::copy_content(source, before, &copy, before.size)?;
            if !judge(&copy).map_err(|error| host::errno(&error))? {
                return Ok(None);
            }
            files::set_owner(&copy, b"", (status.uid, status.gid))?;
            nix::sys::stat::fchmod(&copy, Mode::from_bits_truncate(status.mode & !SETID_BITS))?;
            host::copy_times(&copy, before)?;
            nix::unistd::fdatasync(&copy)?;
            let host_now = host::if_present(host::stat_at(folder, name))?.map(|now| now.ctime);
            let is_steady = host::stat(source)?.ctime == before.ctime
                && host_now == difference.old.as_ref().map(|old| old.stat.ctime);
            let version = host_version(&host::stat(&copy)?);
            let place = || nix::fcntl::renameat(folder, &*draft, folder, name).map(|()| version);
            is_steady.then(place).transpose()
        })();
        if !matches!(placed, Ok(Some(_))) {
            remove_draft()?;
        }
        placed
    });
    Ok(host::if_present(copied).context("write", as_path(&difference.path))?.flatten())
}
