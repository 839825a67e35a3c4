//! The earlier versions of content files, which checkpoints refer to.
//!
//! Each checkpoint begins an *epoch*. Before content file `N` is first changed or removed in epoch
//! `E`, what it holds is saved beside it as `N-E`. So the file as it was when `E` began is the first
//! saved version from `E` on, or else `N` itself. A FIFO stands for one that could not be saved.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{OFlag, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, mkfifoat, unlinkat};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::contents::Contents;
use super::record::Number;
use super::{Context, StoreError};
use crate::{Kind, Result, host};

/// The file in the store that has the present epoch's number. Without it nothing is saved.
const EPOCH_NAME: &str = "epoch";
const DRAFT_NAME: &[u8] = b"version.new";

/// Counts from 1.
pub type Epoch = u64;

/// A content file as it was when an epoch began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub number: Number,
    pub epoch: Epoch,
}

impl Version {
    pub fn name(self) -> Vec<u8> {
        format!("{}-{}", self.number, self.epoch).into_bytes()
    }

    pub fn named(name: &[u8]) -> Option<Version> {
        let (number, epoch) = str::from_utf8(name).ok()?.split_once('-')?;
        Some(Version { number: number.parse().ok()?, epoch: epoch.parse().ok()? })
    }
}

pub(super) struct Versions {
    epoch: AtomicU64,
    /// Files from this number on were made in this epoch, so no checkpoint has them.
    pub(super) first_new: AtomicU64,
    /// Those that have been saved in this epoch. It is held while one is.
    saved: Mutex<FxHashSet<Number>>,
    /// Those that may be open for writing.
    pub(super) written: Mutex<FxHashSet<Number>>,
}

impl Versions {
    pub(super) fn of(store: &Path) -> Versions {
        let (saved, written) = Default::default();
        Versions { epoch: read_epoch(store).into(), first_new: u64::MAX.into(), saved, written }
    }
}

/// The store's present epoch, or 0 if it has had no checkpoint.
pub fn read_epoch(store: &Path) -> Epoch {
    let mut text = [0; 20];
    let file = host::open(crate::bytes_path::as_bytes(&store.join(EPOCH_NAME)), OFlag::O_NONBLOCK);
    let length = file.and_then(|file| nix::unistd::read(file, &mut text)).unwrap_or(0);
    Contents::number(&text[..length]).unwrap_or(0)
}

/// Has whoever opens the store from now on save versions for `epoch`.
pub fn write_epoch(store: &Path, epoch: Epoch) -> std::result::Result<(), StoreError> {
    replace_file(&store.join(EPOCH_NAME), epoch.to_string().as_bytes())
}

/// Replaces a file of the store in one step, without a sync.
pub fn replace_file(path: &Path, bytes: &[u8]) -> std::result::Result<(), StoreError> {
    let draft = path.with_added_extension("new");
    _ = std::fs::remove_file(&draft);
    let written =
        File::create_new(&draft).and_then(|mut it| std::io::Write::write_all(&mut it, bytes));
    written.and_then(|()| std::fs::rename(&draft, path)).context("write", path)
}

impl Contents {
    /// No file may be being opened for writing meanwhile.
    pub fn begin_epoch(&self, epoch: Epoch) {
        let mut saved = self.versions.saved.lock();
        saved.clear();
        self.versions.first_new.store(self.new_number(), Ordering::Relaxed);
        self.versions.epoch.store(epoch, Ordering::Relaxed);
    }

    /// The files that have been opened for writing since this was last called.
    pub fn take_written(&self) -> FxHashSet<Number> {
        std::mem::take(&mut self.versions.written.lock())
    }

    /// Has [`Self::take_written`] give these again.
    pub fn note_written(&self, numbers: impl IntoIterator<Item = Number>) {
        self.versions.written.lock().extend(numbers);
    }

    /// Runs `save` with the version's name, unless no checkpoint can need it or it exists.
    fn save_once(&self, number: Number, save: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let Versions { epoch, first_new, saved, .. } = &self.versions;
        let epoch = epoch.load(Ordering::Relaxed);
        if epoch == 0 || number >= first_new.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (mut saved, name) = (saved.lock(), Version { number, epoch }.name());
        if !saved.contains(&number)
            && host::stat_at(self.folder(), &name).is_err()
            && self.stat(number).is_ok_and(|found| found.kind() == Kind::File)
        {
            save(&name)?;
        }
        saved.insert(number);
        Ok(())
    }

    /// Call it before the file changes. A full disk costs the version, and not the guest's write.
    pub fn save_version(&self, number: Number) -> Result<()> {
        let folder = self.folder();
        let copy = |name: &[u8]| {
            let source = self.open_file(number, OFlag::O_RDONLY)?;
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC;
            let (found, draft) =
                (host::stat(&source)?, host::open_at(folder, DRAFT_NAME, flags)?.into());
            host::copy_content(&source, &found, &draft, found.size)?;
            host::copy_times(&draft, &found)?;
            renameat(folder, DRAFT_NAME, folder, name)
        };
        self.save_once(number, |name| {
            copy(name).or_else(|_| {
                _ = unlinkat(folder, DRAFT_NAME, UnlinkatFlags::NoRemoveDir);
                mkfifoat(folder, name, Mode::S_IRUSR)
            })
        })
    }

    /// Call it before the file is removed, which it may then be already.
    pub(super) fn move_to_version(&self, number: Number) -> Result<()> {
        self.save_once(number, |name| {
            renameat(self.folder(), &*Self::name(number), self.folder(), name)
        })
    }

    /// Opens a version that was saved under this very name, or that is not older than this epoch.
    pub fn open_version(&self, version: Version) -> Result<File> {
        let open = |name: &[u8]| host::open_at(self.folder(), name, OFlag::O_NONBLOCK);
        let saved = version.name();
        let file = open(&saved)
            .or_else(|_| open(&Self::name(version.number)))
            .or_else(|_| open(&saved))?;
        (host::stat(&file)?.kind() == Kind::File).then(|| file.into()).ok_or(Errno::ENODATA)
    }

    /// All saved versions, in order.
    pub fn saved_versions(&self) -> std::result::Result<Vec<Version>, StoreError> {
        let mut all = Vec::new();
        host::open_at(self.folder(), b".", host::FOLDER_READ)
            .and_then(|it| {
                host::read_folder(it.as_fd(), |name, _, _| all.extend(Version::named(name)))
            })
            .context("list", &self.path)?;
        all.sort_unstable();
        Ok(all)
    }

    pub fn remove_version(&self, version: Version) {
        _ = unlinkat(self.folder(), &*version.name(), UnlinkatFlags::NoRemoveDir);
    }
}
