//! Files as the guest sees them. A guest process does the work, so no path is walked on the host.

use std::io::Write;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use nix::errno::Errno;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use usrun::files::{EntryKind, FileOp};
use usrun::{Command, Context, Error, Exit};

use super::Shared;
use super::extract::{Query, TheSandbox, Upload};
use super::route::BYTES;
use super::streams::{PIECE_SIZE, Source, respond_when_ready};
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::{CountedProcess, Slot, Tenant};

const MAX_FILE: u64 = 256 << 20;
const MAX_PATH: usize = 4095;
const MAX_ENTRIES: usize = 100_000;

#[derive(Deserialize, JsonSchema)]
pub(super) struct PathQuery {
    /// A path inside the sandbox. A relative one starts at the project.
    #[schemars(length(min = 1, max = 4095))]
    path: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Mode {
    /// Permissions in octal. By default a file keeps its own, and a new one gets 644.
    #[serde(default)]
    #[schemars(pattern("^(0?[0-7]{3})?$"))]
    mode: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Listing {
    /// Sorted by name.
    entries: Vec<Entry>,
    /// Whether there are more than these 100,000.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Entry {
    name: String,
    /// `file`, `directory`, `symlink` or `other`.
    kind: &'static str,
}

/// A running file operation. As a [`Source`] it yields the operation's output, and then its failure
/// if it has one.
struct RunningFileOp {
    counted: CountedProcess,
    path: String,
}

impl PathQuery {
    fn file_op(&self, file_op: FileOp) -> Outcome<Command> {
        if !(1..=MAX_PATH).contains(&self.path.len()) || self.path.contains('\0') {
            return Err(Problem::invalid(format!("a path has 1 to {MAX_PATH} bytes, and no NUL")));
        }
        Ok(Command::file_op(file_op, &self.path))
    }

    async fn start(
        self,
        tenant: Arc<Tenant>,
        slot: Arc<Slot>,
        file_op: FileOp,
    ) -> Outcome<RunningFileOp> {
        let command = self.file_op(file_op)?;
        let permit = tenant.command_permit()?;
        Ok(RunningFileOp { counted: tenant.spawn(slot, command, permit).await?, path: self.path })
    }
}

impl RunningFileOp {
    async fn finish(&mut self) -> Outcome<()> {
        let errno = match self.counted.process.wait().await {
            Ok(Exit::Code(0)) => return Ok(()),
            Ok(Exit::Code(errno)) => Errno::from_raw(errno.into()),
            Ok(Exit::Signal(signal)) => {
                return Err(Problem::conflict(format!(
                    "signal {signal} ended it, as a limit does"
                )));
            }
            Err(Error::System { source, .. }) if source.raw_os_error() == Some(libc::EAGAIN) => {
                return Err(Problem::quota("the sandbox is at its limit of processes"));
            }
            Err(error) => return Err(Problem::conflict(error)),
        };
        let cause = if errno == Errno::EINVAL { "Not a regular file" } else { errno.desc() };
        let message = format!("{:?}: {cause}", self.path);
        Err(match errno {
            Errno::ENOENT => Problem::not_found(message),
            Errno::EACCES | Errno::EPERM | Errno::EROFS => Problem::forbidden(message),
            _ => Problem::conflict(message),
        })
    }
}

impl Source for RunningFileOp {
    async fn next(&mut self) -> Outcome<Option<Bytes>> {
        let mut piece = Vec::with_capacity(PIECE_SIZE);
        if let Some(pipe) = &mut self.counted.process.stdout
            && pipe.read_buf(&mut piece).await.to("read from the sandbox")? > 0
        {
            return Ok(Some(piece.into()));
        }
        self.finish().await.map(|()| None)
    }
}

pub(super) async fn read(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
) -> Outcome<Response> {
    respond_when_ready(BYTES, target.start(tenant, slot, FileOp::Read).await?).await
}

pub(super) async fn remove(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
) -> Outcome<StatusCode> {
    target
        .start(tenant, slot, FileOp::Remove)
        .await?
        .finish()
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn write(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
    Query(Mode { mode }): Query<Mode>,
    body: Body,
) -> Outcome<StatusCode> {
    let parsed = u32::from_str_radix(&mode, 8).ok().filter(|&bits| bits <= 0o777);
    if parsed.is_none() && !mode.is_empty() {
        return Err(Problem::invalid("mode must be octal, such as 644 or 755"));
    }
    let command = target.file_op(FileOp::Write { mode: parsed })?;
    tenant.check_storage().await?;
    let permit = tenant.command_permit()?;
    // The whole body is stored first, so that a body that is cut off or too long changes nothing.
    let (mut writer, reader) = tenant.scratch_file()?;
    let disk = tenant.config.limits(&slot.record.request).disk;
    let mut upload = Upload::new(body, disk.map_or(MAX_FILE, |disk| disk.min(MAX_FILE)));
    while let Some(bytes) = upload.next().await? {
        writer.write_all(&bytes).to("store the upload")?;
    }
    // The write runs as its own task, so a client that disconnects cannot cut it short.
    let written = tokio::spawn(async move {
        let counted = tenant.spawn(slot, command.stdin(reader), permit).await?;
        RunningFileOp { counted, path: target.path }.finish().await
    });
    written.await?.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn list(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
) -> Outcome<Json<Listing>> {
    let mut running = target.start(tenant, slot, FileOp::List).await?;
    let listing = running.counted.process.read_listing(MAX_ENTRIES).await?;
    if !listing.is_cut {
        running.finish().await?;
    }
    let mut entries: Vec<Entry> = listing.entries.iter().map(Entry::new).collect();
    // Replacing bytes that are not UTF-8 can change the order.
    entries.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Json(Listing { entries, truncated: listing.is_cut }))
}

impl Entry {
    fn new(entry: &usrun::files::Entry) -> Entry {
        let kind = match entry.kind {
            EntryKind::File => "file",
            EntryKind::Directory => "directory",
            EntryKind::Symlink => "symlink",
            EntryKind::Other => "other",
        };
        Entry { name: entry.name.to_string_lossy().into_owned(), kind }
    }
}
