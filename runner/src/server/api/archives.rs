//! Whole folders as tar archives. As with files, a guest process does the work.

use std::fs::File;
use std::io::BufWriter;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use usrun::files::{FileOp, packed_to_tar, tar_to_packed};
use usrun::text::{display, size};
use usrun::{Context, Error};

use super::Shared;
use super::extract::{Query, TheSandbox};
use super::files::{PathQuery, RunningFileOp, store_upload, upload_limit};
use super::route::TAR;
use super::streams::{Source, Written, respond_when_ready};
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::{UploadSpace, blocking};

const MAX_ARCHIVE: u64 = 1 << 30;

struct Download {
    running: RunningFileOp,
    tar: Written,
}

impl Source for Download {
    async fn next(&mut self) -> Outcome<Option<Bytes>> {
        match self.tar.next().await {
            // The process knows why the archive broke off, and the archive where.
            Err(broken) => {
                self.running.name_file(&broken.to_string());
                self.running.finish().await?;
                Err(Problem::conflict("a process in the sandbox has garbled the archive"))
            }
            piece => piece,
        }
    }
}

pub(super) async fn download(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
) -> Outcome<Response> {
    let mut running = target.start(tenant, slot, FileOp::Pack).await?;
    let pipe = running.counted.process.stdout.take().expect("a file operation has a pipe");
    let packed = File::from(pipe.into_blocking_fd().to("read from the sandbox")?);
    let tar = Written::by(move |to| match packed_to_tar(packed, to) {
        Err(Error::File { path, .. }) => Err(Problem::conflict(display(path))),
        written => written.map_err(|_| Problem::conflict("")),
    });
    respond_when_ready(TAR, Download { running, tar }).await
}

pub(super) async fn upload(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(target): Query<PathQuery>,
    body: Body,
) -> Outcome<StatusCode> {
    let command = target.file_op(&tenant, &slot, FileOp::Unpack).await?;
    let limit = upload_limit(&tenant, &slot, MAX_ARCHIVE);
    let mut space = UploadSpace::new(&tenant);
    let (tar, permit) = store_upload(&tenant, &mut space, body, limit).await?;
    // All of it is checked first, so that a faulty archive changes nothing.
    let (writer, packed) = tenant.scratch_file()?;
    let convert = move || match tar_to_packed(tar, BufWriter::new(writer), limit) {
        Err(Error::System { source, .. }) if source.raw_os_error() == Some(libc::EFBIG) => {
            Err(Problem::too_large(format!("an archive may unpack to {}", size(limit))))
        }
        converted => Ok(converted.map(|()| permit)?),
    };
    let turn = tenant.unpacking.lock().await;
    space.add(0)?;
    let permit = blocking(convert).await?;
    space.add(packed.metadata().to("store the archive")?.len())?;
    drop(turn);
    target.run_to_end(tenant, slot, command.stdin(packed), permit).await
}
