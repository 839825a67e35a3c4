//! Files as the guest sees them. A guest process does the work, so no path is walked on the host.

use std::fs::File;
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
use tokio::sync::OwnedSemaphorePermit;
use usrun::files::{EntryKind, FileOp};
use usrun::{Command, Context, Error, Exit};

use super::extract::{Query, TheSandbox, Upload};
use super::route::BYTES;
use super::streams::{PIECE_SIZE, Source, respond_when_ready};
use super::users::as_user;
use super::{Shared, timestamp};
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::{CountedProcess, Slot, Tenant, UploadSpace};

const MAX_FILE: u64 = 256 << 20;
const MAX_PATH: usize = 4095;
const MAX_ENTRIES: usize = 100_000;

#[derive(Deserialize, JsonSchema)]
pub(super) struct PathQuery {
    /// A path inside the sandbox. A relative one starts where commands do.
    #[schemars(length(min = 1, max = 4095))]
    path: String,
    /// Who does it, as for a command.
    user: Option<String>,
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
    /// In bytes.
    size: u64,
    /// Permissions in octal.
    mode: String,
    /// When its content last changed, within the years 1970 to 9999.
    #[schemars(extend("format" = "date-time"))]
    modified: String,
    /// Where a symlink leads.
    target: Option<String>,
}

/// A running file operation. As a [`Source`] it yields the operation's output, and then its failure
/// if it has one.
pub(super) struct RunningFileOp {
    pub(super) counted: CountedProcess,
    path: String,
}

impl PathQuery {
    pub(super) async fn file_op(
        &self,
        tenant: &Arc<Tenant>,
        slot: &Arc<Slot>,
        file_op: FileOp,
    ) -> Outcome<Command> {
        if !(1..=MAX_PATH).contains(&self.path.len()) || self.path.contains('\0') {
            return Err(Problem::invalid(format!("a path has 1 to {MAX_PATH} bytes, and no NUL")));
        }
        as_user(tenant, slot, Command::file_op(file_op, &self.path), self.user.as_deref()).await
    }

    pub(super) async fn start(
        self,
        tenant: Arc<Tenant>,
        slot: Arc<Slot>,
        file_op: FileOp,
    ) -> Outcome<RunningFileOp> {
        let command = self.file_op(&tenant, &slot, file_op).await?;
        let permit = tenant.command_permit()?;
        Ok(RunningFileOp { counted: tenant.spawn(slot, command, permit).await?, path: self.path })
    }

    /// Runs a write as its own task, so that a client that disconnects cannot cut it short.
    pub(super) async fn run_to_end(
        self,
        tenant: Arc<Tenant>,
        slot: Arc<Slot>,
        command: Command,
        permit: OwnedSemaphorePermit,
    ) -> Outcome<StatusCode> {
        let written = tokio::spawn(async move {
            let counted = tenant.spawn(slot, command, permit).await?;
            let mut running = RunningFileOp { counted, path: self.path };
            if let Some(failed) = running.next().await? {
                running.name_file(&usrun::text::escape(&failed[..failed.len().min(MAX_PATH)]));
            }
            running.finish().await
        });
        written.await?.map(|()| StatusCode::NO_CONTENT)
    }
}

/// Up to about `limit` bytes of a file, or nothing if it cannot be read.
pub(super) async fn read_text(
    tenant: &Arc<Tenant>,
    slot: &Arc<Slot>,
    path: &str,
    limit: usize,
) -> Outcome<String> {
    let command = Command::file_op(FileOp::Read, path);
    let counted = Arc::clone(tenant).spawn(Arc::clone(slot), command, tenant.command_permit()?);
    let mut running = RunningFileOp { counted: counted.await?, path: path.to_owned() };
    let mut text = Vec::new();
    while text.len() < limit
        && let Ok(Some(piece)) = running.next().await
    {
        text.extend(piece);
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// The lower of `most` and the sandbox's disk limit.
pub(super) fn upload_limit(tenant: &Tenant, slot: &Slot, most: u64) -> u64 {
    tenant.config.limits(&slot.record.request).disk.map_or(most, |disk| disk.min(most))
}

/// Stores a whole body, so that one that is cut off or too long changes nothing. It counts as a
/// file operation from the start.
pub(super) async fn store_upload(
    tenant: &Tenant,
    space: &mut UploadSpace,
    body: Body,
    limit: u64,
) -> Outcome<(File, OwnedSemaphorePermit)> {
    tenant.check_storage().await?;
    let permit = tenant.command_permit()?;
    let (mut writer, reader) = tenant.scratch_file()?;
    let mut upload = Upload::new(body, limit);
    while let Some(bytes) = upload.next().await? {
        space.add(bytes.len() as u64)?;
        writer.write_all(&bytes).to("store the upload")?;
    }
    Ok((reader, permit))
}

impl RunningFileOp {
    /// Has a failure name this file below the operation's folder.
    pub(super) fn name_file(&mut self, below: &str) {
        if !below.is_empty() {
            self.path = format!("{}/{below}", self.path.trim_end_matches('/'));
        }
    }

    pub(super) async fn finish(&mut self) -> Outcome<()> {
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
        let cause = match errno {
            Errno::EINVAL => "Not a regular file",
            Errno::ESTALE => "It shrank while it was read; try again",
            Errno::ELOOP => "Too many levels of symbolic links or folders",
            _ => errno.desc(),
        };
        let message = format!("{:?}: {cause}", self.path);
        let problem = match errno {
            Errno::ENOENT => Problem::not_found(message),
            Errno::EACCES | Errno::EPERM | Errno::EROFS => Problem::forbidden(message),
            _ => Problem::conflict(message),
        };
        Err(problem.with_errno(errno))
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
    let command = target.file_op(&tenant, &slot, FileOp::Write { mode: parsed }).await?;
    let mut space = UploadSpace::new(&tenant);
    let (content, permit) =
        store_upload(&tenant, &mut space, body, upload_limit(&tenant, &slot, MAX_FILE)).await?;
    target.run_to_end(tenant, slot, command.stdin(content), permit).await
}

pub(super) async fn list(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
) -> Outcome<Json<Listing>> {
    let mut running = target.start(tenant, slot, FileOp::List).await?;
    let listing = running.counted.process.read_listing(MAX_ENTRIES).await;
    let listing = listing.map_err(Problem::conflict)?;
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
        Entry {
            name: entry.name.to_string_lossy().into_owned(),
            kind,
            size: entry.size,
            mode: format!("{:03o}", entry.mode),
            modified: timestamp(entry.modified),
            target: entry.target.as_ref().map(|target| target.to_string_lossy().into_owned()),
        }
    }
}
