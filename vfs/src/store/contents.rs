//! The store's numbered files: file data, saved merge bases and the real FIFOs.
//!
//! It owns the folder's descriptor, the next free number, and the files that wait to be used or
//! removed. Its locks are leaves.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::UnlinkatFlags;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::record::Number;
use super::versions::Versions;
use super::{Context, StoreError};
use crate::bytes_path::as_bytes;
use crate::pool::Pool;
use crate::{Result, Stat, host};

pub const FOLDER_NAME: &str = "content";

/// Files that no node needs any more.
#[derive(Default)]
pub struct Trash {
    pub numbers: Vec<Number>,
    /// Whether a synced journal may still name one of them.
    pub was_durable: bool,
}

pub struct Contents {
    /// Absolute and without symlinks, as the kernel reports it.
    pub path: PathBuf,
    folder: OwnedFd,
    next_number: AtomicU64,
    has_unsynced_names: AtomicBool,
    trash: Mutex<Trash>,
    /// Empty files that no record names yet.
    pub spares: Pool<Number>,
    pub(super) versions: Versions,
}

impl Contents {
    pub fn open(store: &Path) -> std::result::Result<Contents, StoreError> {
        let path = store.canonicalize().context("open", store)?.join(FOLDER_NAME);
        Ok(Contents {
            folder: host::open(as_bytes(&path), host::FOLDER_READ).context("open", &path)?,
            path,
            next_number: AtomicU64::new(0),
            has_unsynced_names: AtomicBool::new(true),
            trash: Mutex::default(),
            spares: Pool::default(),
            versions: Versions::of(store),
        })
    }

    pub fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    pub fn name(number: Number) -> Vec<u8> {
        number.to_string().into_bytes()
    }

    pub fn number(name: &[u8]) -> Option<Number> {
        std::str::from_utf8(name).ok()?.parse().ok()
    }

    /// The numbers of all files that exist.
    pub fn present(&self) -> std::result::Result<FxHashSet<Number>, StoreError> {
        let mut present = FxHashSet::default();
        host::open_at(&self.folder, b".", host::FOLDER_READ)
            .and_then(|folder| {
                host::read_folder(folder, |name, _, _| present.extend(Self::number(name)))
            })
            .context("list", &self.path)?;
        Ok(present)
    }

    pub fn number_from(&self, first: Number) {
        self.next_number.store(first, Ordering::Relaxed);
        self.versions.first_new.store(first, Ordering::Relaxed);
    }

    pub fn new_number(&self) -> Number {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub fn create(&self, number: Number, flags: OFlag) -> Result<File> {
        let file = self.open_file(number, flags | OFlag::O_CREAT | OFlag::O_EXCL);
        self.has_unsynced_names.store(true, Ordering::Release);
        file
    }

    /// An empty file that is as new, and its number.
    pub fn take_empty(&self, flags: OFlag) -> Result<(Number, File)> {
        let spare = self.spares.take();
        let number = spare.unwrap_or_else(|| self.new_number());
        let file = match spare {
            Some(_) => {
                self.open_file(number, flags).and_then(|file| host::touch(&file).and(Ok(file)))
            }
            None => self.create(number, flags),
        };
        // O_DIRECT is refused only after the file has been made.
        file.map(|file| (number, file)).inspect_err(|_| self.remove(number))
    }

    pub fn make_spares(&self) {
        self.spares.refill(|| {
            let number = self.new_number();
            self.create(number, OFlag::O_WRONLY).ok().and(Some(number))
        });
    }

    /// Stores `bytes` under a new number.
    pub fn save(&self, bytes: &[u8]) -> Result<Number> {
        let number = self.new_number();
        if let Err(error) = self.create(number, OFlag::O_WRONLY)?.write_all(bytes) {
            self.remove(number);
            return Err(host::errno(&error));
        }
        Ok(number)
    }

    pub fn create_fifo(&self, number: Number) -> Result<()> {
        nix::unistd::mkfifoat(&self.folder, &*Self::name(number), Mode::S_IRUSR | Mode::S_IWUSR)
    }

    /// A checkpoint must not hear of it: looking for its writers would let one of them go on.
    pub fn open_fifo(&self, number: Number, flags: OFlag) -> Result<OwnedFd> {
        host::open_at(&self.folder, &Self::name(number), flags)
    }

    pub fn open_file(&self, number: Number, flags: OFlag) -> Result<File> {
        if flags.intersects(OFlag::O_ACCMODE | OFlag::O_TRUNC) {
            if !flags.contains(OFlag::O_EXCL) {
                self.save_version(number)?;
            }
            self.note_written([number]);
        }
        host::open_at(&self.folder, &Self::name(number), flags).map(File::from)
    }

    pub fn stat(&self, number: Number) -> Result<Stat> {
        host::stat_at(&self.folder, &Self::name(number))
    }

    /// Removes a file now. One that stays behind is swept up when the store is next loaded.
    pub fn remove(&self, number: Number) {
        self.versions.written.lock().remove(&number);
        let unlink = |()| {
            nix::unistd::unlinkat(&self.folder, &*Self::name(number), UnlinkatFlags::NoRemoveDir)
        };
        match self.move_to_version(number).and_then(unlink) {
            Ok(()) | Err(Errno::ENOENT) => {}
            Err(error) => tracing::warn!(number, %error, "cannot remove a content file"),
        }
    }

    /// Marks a file for removal once the journal no longer names it.
    pub fn discard(&self, number: Number, was_durable: bool) {
        let mut trash = self.trash.lock();
        trash.numbers.push(number);
        trash.was_durable |= was_durable;
    }

    pub fn take_trash(&self) -> Trash {
        std::mem::take(&mut self.trash.lock())
    }

    /// Makes the names of all files created so far durable. Callers take turns.
    pub fn sync_names(&self) -> Result<()> {
        if !self.has_unsynced_names.swap(false, Ordering::AcqRel) {
            return Ok(());
        }
        nix::unistd::fsync(&self.folder)
            .inspect_err(|_| self.has_unsynced_names.store(true, Ordering::Release))
    }
}
