//! Appending to the journal file, and keeping it short. The caller keeps a `Journal` behind a lock.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::unistd::UnlinkatFlags;

use super::contents::Contents;
use super::record::JOURNAL_FORMAT;
use super::snapshot::Snapshot;
use super::{Context, StoreError};
use crate::{Result, host};

const NAME: &str = "journal";
const DRAFT_NAME: &str = "journal.new";
/// During a run, a journal is rewritten when it has grown by this much and also doubled.
const GROWTH_TO_COMPACT: u64 = 32 << 20;

pub fn path_in(store: &Path) -> PathBuf {
    store.join(NAME)
}

/// Replaces a store's journal in one step.
pub fn replace(store: &Path, bytes: &[u8]) -> std::result::Result<(), StoreError> {
    let folder = File::open(store).context("open", store)?.into();
    swap_in(&folder, bytes)
        .and_then(|_| nix::unistd::fsync(&folder))
        .context("write", path_in(store))
}

fn swap_in(store: &OwnedFd, bytes: &[u8]) -> Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC | OFlag::O_NONBLOCK;
    let draft = File::from(host::open_at(store, DRAFT_NAME.as_bytes(), flags)?);
    (draft.write_all_at(bytes, 0).map_err(|error| host::errno(&error)))
        .and_then(|()| nix::unistd::fdatasync(&draft))
        .and_then(|()| nix::fcntl::renameat(store, DRAFT_NAME, store, NAME))
        .inspect_err(|_| {
            _ = nix::unistd::unlinkat(store, DRAFT_NAME, UnlinkatFlags::NoRemoveDir)
        })?;
    Ok(draft)
}

/// Where a journal ended at one moment.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct JournalEnd {
    /// The file's inode number, which a compaction changes.
    pub file: u64,
    pub length: u64,
}

pub struct Journal {
    store_path: PathBuf,
    store: OwnedFd,
    is_name_synced: bool,
    file: File,
    length: u64,
    synced_length: u64,
    compact_at: u64,
    /// Frames that a failed write left over. They go first the next time.
    unwritten: Vec<u8>,
}

impl Journal {
    /// Opens the journal to append after its first `good_length` bytes, and drops the rest.
    pub fn open(store_path: &Path, good_length: u64) -> std::result::Result<Journal, StoreError> {
        let path = path_in(store_path);
        let store = OwnedFd::from(File::open(store_path).context("open", store_path)?);
        let file = host::open_at(&store, NAME.as_bytes(), OFlag::O_WRONLY | OFlag::O_CREAT);
        let file = File::from(file.context("open", &path)?);
        file.set_len(good_length).context("write", &path)?;
        if good_length > 0 {
            // What is appended is of this version, whichever began the file.
            file.write_all_at(&JOURNAL_FORMAT.header(), 0).context("write", &path)?;
        }
        Ok(Journal {
            store_path: store_path.canonicalize().context("open", store_path)?,
            store,
            is_name_synced: false,
            file,
            length: good_length,
            synced_length: 0,
            compact_at: next_compaction(good_length),
            unwritten: if good_length == 0 { JOURNAL_FORMAT.header() } else { Vec::new() },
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

    pub fn end(&self) -> Result<JournalEnd> {
        Ok(JournalEnd { file: host::stat(&self.file)?.ino, length: self.length })
    }

    pub fn sync(&mut self) -> Result<()> {
        if self.synced_length < self.length {
            nix::unistd::fdatasync(&self.file)?;
            self.synced_length = self.length;
        }
        if !self.is_name_synced {
            nix::unistd::fsync(&self.store)?;
            self.is_name_synced = true;
        }
        Ok(())
    }

    /// Keeps the journal's length in proportion to the tree's size, however long a run lasts.
    /// It replays the file and not the live tree, which goes on changing meanwhile.
    pub fn compact_if_due(&mut self, contents: &Contents) {
        if self.length < self.compact_at {
            return;
        }
        let mut snapshot = Snapshot::default();
        let compacted = snapshot.catch_up(&self.store_path).and_then(|()| {
            let bytes = snapshot.to_journal();
            let file = contents.sync_names().and_then(|()| swap_in(&self.store, &bytes));
            Ok((file.context("rewrite", path_in(&self.store_path))?, bytes.len() as u64))
        });
        match compacted {
            Ok((file, length)) => {
                (self.file, self.length, self.synced_length) = (file, length, length);
                self.is_name_synced = false;
            }
            Err(error) => tracing::warn!(%error, "the overlay's journal was not compacted"),
        }
        self.compact_at = next_compaction(self.length);
    }
}

fn next_compaction(length: u64) -> u64 {
    length + length.max(GROWTH_TO_COMPACT)
}
