//! Appending to the journal file. The caller keeps a `Journal` behind a lock.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::record::JOURNAL_FORMAT;
use super::{Doing, StoreError};
use crate::{Result, host};

pub fn path_in(store: &Path) -> PathBuf {
    store.join("journal")
}

pub struct Journal {
    file: File,
    length: u64,
    synced_length: u64,
    /// Frames that a failed write left over. They go first the next time.
    unwritten: Vec<u8>,
    /// The store's folder, until its entries have been synced once.
    unsynced_store: Option<File>,
}

impl Journal {
    /// Opens the journal to append after its first `good_length` bytes, and drops the rest.
    pub fn open(store: &Path, good_length: u64) -> std::result::Result<Journal, StoreError> {
        let path = path_in(store);
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&path)
            .doing("open", &path)?;
        file.set_len(good_length).doing("write", &path)?;
        Ok(Journal {
            file,
            length: good_length,
            synced_length: 0,
            unwritten: if good_length == 0 { JOURNAL_FORMAT.header() } else { Vec::new() },
            unsynced_store: Some(File::open(store).doing("open", store)?),
        })
    }

    pub fn append(&mut self, mut frames: Vec<u8>) -> Result<()> {
        if !self.unwritten.is_empty() {
            self.unwritten.append(&mut frames);
            frames = std::mem::take(&mut self.unwritten);
        }
        if let Err(error) = self.file.write_all_at(&frames, self.length) {
            self.unwritten = frames;
            return Err(host::errno(&error));
        }
        self.length += frames.len() as u64;
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        if self.synced_length < self.length {
            nix::unistd::fdatasync(&self.file)?;
            self.synced_length = self.length;
        }
        if let Some(store) = &self.unsynced_store {
            nix::unistd::fsync(store)?;
            self.unsynced_store = None;
        }
        Ok(())
    }
}
