//! Reads and writes files as a sandbox's commands see them.
//!
//! A guest process does the work, so the view and the limits apply, and no path is walked on the
//! host. It needs no program in the sandbox. A relative path starts at the working folder.
//!
//! [`Sandbox::read_file`] and its neighbours hold the content in memory. To stream it, spawn a
//! [`Command::file_op`].

mod archive;
mod record;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sentry::protocol;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

pub use self::archive::{packed_to_tar, tar_to_packed};
use self::record::Record;
use super::{Command, Exit, Process, Sandbox};
use crate::error::{Context, Error, Result};

/// What a [`Command::file_op`] does with its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileOp {
    /// Copies a regular file to standard output.
    Read,
    /// Copies standard input to a regular file, making the folders above it.
    Write {
        /// Its permissions. Without them a file keeps its own, and a new one gets 644.
        mode: Option<u32>,
    },
    /// Removes a file or an empty folder.
    Remove,
    /// Lists a folder on standard output, for [`Process::read_listing`].
    List,
    /// Writes all that is below a folder to standard output, for [`packed_to_tar`]. ESTALE means
    /// that a file shrank meanwhile, and ELOOP that folders lie more than 256 deep.
    Pack,
    /// Makes in a folder, which is made if need be, the files that [`tar_to_packed`] has put on
    /// standard input. If one fails, its path is written to standard output.
    Unpack,
}

/// The entries of a folder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// Sorted by name, without `.` and `..`.
    pub entries: Vec<Entry>,
    /// Whether the folder has more entries than the limit.
    pub is_cut: bool,
}

/// One entry of a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, which a guest chose.
    pub name: OsString,
    /// What it is.
    pub kind: EntryKind,
    /// Its size in bytes. This and what follows is zero in a folder that cannot be searched.
    pub size: u64,
    /// Its permissions.
    pub mode: u32,
    /// When its content last changed.
    pub modified: SystemTime,
    /// Where it leads, if it is a symlink.
    pub target: Option<PathBuf>,
}

/// What an [`Entry`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    Other,
}

impl Command {
    /// A command that does `op` on `path`, with its standard output piped. Its exit status is 0,
    /// or the errno of its failure: EINVAL if the path is no regular file.
    pub fn file_op(op: FileOp, path: impl AsRef<Path>) -> Command {
        let path = if op == FileOp::Unpack { &path.as_ref().join("") } else { path.as_ref() };
        let mut command = Command::new([path]).pipe_stdout();
        command.settings.file_op = Some(match op {
            FileOp::Read => protocol::FileOp::Read,
            FileOp::Write { mode } => protocol::FileOp::Write { mode },
            FileOp::Remove => protocol::FileOp::Remove,
            FileOp::List => protocol::FileOp::List,
            FileOp::Pack => protocol::FileOp::Pack,
            FileOp::Unpack => protocol::FileOp::Unpack,
        });
        command
    }
}

impl Process {
    /// Reads up to `limit` entries from a [`FileOp::List`], and closes its output. Unless the
    /// listing is cut, it is whole only if the process then exits with 0.
    pub async fn read_listing(&mut self, limit: usize) -> Result<Listing> {
        let mut listing = Listing::default();
        let Some(mut output) = self.stdout.take().map(BufReader::new) else { return Ok(listing) };
        loop {
            let entry = match Record::read_async(&mut output).await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
                record => record.to("read from the sandbox")?.map(Record::into_entry),
            };
            let Some(entry) = entry else { break };
            if listing.entries.len() == limit {
                listing.is_cut = true;
                break;
            }
            listing.entries.push(entry);
        }
        listing.entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(listing)
    }
}

impl Sandbox {
    /// The content of a regular file. One of more than `limit` bytes fails with EFBIG.
    pub async fn read_file(&self, path: impl AsRef<Path>, limit: u64) -> Result<Vec<u8>> {
        let mut process = self.spawn(Command::file_op(FileOp::Read, &path))?;
        let mut content = Vec::new();
        if let Some(output) = process.stdout.take() {
            output
                .take(limit.saturating_add(1))
                .read_to_end(&mut content)
                .await
                .at("read", &path)?;
        }
        if content.len() as u64 > limit {
            return Err(nix::errno::Errno::EFBIG).at("read", path);
        }
        finish(process, "read", path.as_ref()).await.map(|()| content)
    }

    /// Writes a regular file, making the folders above it. See [`FileOp::Write`] for `mode`.
    pub async fn write_file(
        &self,
        path: impl AsRef<Path>,
        content: &[u8],
        mode: Option<u32>,
    ) -> Result<()> {
        let mut process =
            self.spawn(Command::file_op(FileOp::Write { mode }, &path).pipe_stdin())?;
        let mut sent = Ok(());
        if let Some(mut input) = process.stdin.take() {
            sent = input.write_all(content).await;
        }
        // The process's own failure explains a broken pipe, so it comes first.
        finish(process, "write", path.as_ref()).await?;
        sent.at("write", path)
    }

    /// Removes a file or an empty folder.
    pub async fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let process = self.spawn(Command::file_op(FileOp::Remove, &path))?;
        finish(process, "remove", path.as_ref()).await
    }

    /// Lists up to `limit` entries of a folder.
    pub async fn list_folder(&self, path: impl AsRef<Path>, limit: usize) -> Result<Listing> {
        let mut process = self.spawn(Command::file_op(FileOp::List, &path))?;
        let listing = process.read_listing(limit).await?;
        if !listing.is_cut {
            finish(process, "list", path.as_ref()).await?;
        }
        Ok(listing)
    }
}

async fn finish(mut process: Process, action: &'static str, path: &Path) -> Result<()> {
    let source = match process.wait().await? {
        Exit::Code(0) => return Ok(()),
        Exit::Code(errno) => io::Error::from_raw_os_error(errno.into()),
        Exit::Signal(signal) => io::Error::other(format!("signal {signal} ended the operation")),
    };
    Err(Error::File { action, path: path.to_owned(), source })
}
