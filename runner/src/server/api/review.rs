//! A sandbox's changes to its project. Those outside it last as long as the sandbox, and are
//! never listed: their old side would describe the host.

use std::path::Path;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use usrun::changes::renamed_from;
use usrun::{Change, ChangeKind, Remark, Report};

use super::Shared;
use super::extract::{Object, TheSandbox};
use super::route::{PATCH, TAR};
use super::streams::{Written, respond_when_ready};
use crate::server::problem::Outcome;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ChangeStatus {
    Added,
    Modified,
    Deleted,
    TypeChanged,
    Renamed,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Change")]
struct ChangeInfo {
    /// From the project's top. Bytes that are not UTF-8 are exact only in the patch and the tar.
    path: String,
    status: ChangeStatus,
    /// A renamed file's old path.
    from: Option<String>,
    /// Why a plain commit leaves it, such as `git-hook`.
    hold: Option<&'static str>,
    /// Why it deserves a look.
    mark: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ChangeList {
    changes: Vec<ChangeInfo>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Commit {
    /// Also take the files that are held back, such as git hooks.
    held: bool,
    /// Where another commit has changed the same file, take this sandbox's side.
    force: bool,
    /// Only pause it meanwhile, so that its processes live on.
    keep_running: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Committed {
    applied: Vec<ChangeInfo>,
    /// What was held back.
    remaining: Vec<ChangeInfo>,
    /// What happened in the project's git repositories.
    git_remarks: Vec<GitRemark>,
}

#[derive(Serialize, JsonSchema)]
struct GitRemark {
    /// The repository's git folder, from the project's top.
    git_dir: String,
    /// `landed`, `notice`, `left` or `blocked`. With the last two, work stays in the sandbox.
    kind: &'static str,
    text: String,
}

fn describe(project: &Path, changes: &[Change]) -> Vec<ChangeInfo> {
    let inside = |path: &Path| {
        let rest = path.strip_prefix(project).ok()?.to_string_lossy();
        Some(if rest.is_empty() { ".".to_owned() } else { rest.into_owned() })
    };
    let one = |change: &Change| {
        let (path, from) = (inside(&change.path), renamed_from(change).and_then(inside));
        let (status, path, from) = match (&change.kind, path, from) {
            (_, None, from) => (ChangeStatus::Deleted, from?, None),
            (_, Some(path), from @ Some(_)) => (ChangeStatus::Renamed, path, from),
            (ChangeKind::Modified, Some(path), _) => (ChangeStatus::Modified, path, None),
            (ChangeKind::Deleted, Some(path), _) => (ChangeStatus::Deleted, path, None),
            (ChangeKind::TypeChanged, Some(path), _) => (ChangeStatus::TypeChanged, path, None),
            (_, Some(path), _) => (ChangeStatus::Added, path, None),
        };
        let (hold, mark) = (change.hold.map(|one| one.name()), change.mark.map(|one| one.name()));
        Some(ChangeInfo { path, status, from, hold, mark })
    };
    changes.iter().filter(|change| !change.implied).filter_map(one).collect()
}

pub(super) async fn list(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
) -> Outcome<Json<ChangeList>> {
    let changes = tenant.changes(&slot).await?;
    Ok(Json(ChangeList { changes: describe(&tenant.project_path(&slot), changes.all()) }))
}

pub(super) async fn patch(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
) -> Outcome<Response> {
    let changes = tenant.changes(&slot).await?;
    respond_when_ready(PATCH, Written::by(move |to| changes.without_hidden().write_patch(to))).await
}

pub(super) async fn tar(State(tenant): Shared, TheSandbox(slot): TheSandbox) -> Outcome<Response> {
    let changes = tenant.changes(&slot).await?;
    respond_when_ready(TAR, Written::by(move |to| changes.without_hidden().write_tar(to))).await
}

pub(super) async fn commit(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Object(Commit { held, force, keep_running }): Object<Commit>,
) -> Outcome<Json<Committed>> {
    let project = tenant.project_path(&slot);
    let Report { committed, remarks, .. } =
        Arc::clone(&tenant).commit(slot, held, force, keep_running).await?;
    let top = format!("{}/", project.display());
    let remark = |remark: Remark| {
        let git_dir = remark.git_dir.strip_prefix(&project).ok()?.to_string_lossy().into_owned();
        Some(GitRemark { git_dir, kind: remark.kind.name(), text: remark.text.replace(&top, "") })
    };
    Ok(Json(Committed {
        applied: describe(&project, &committed.applied),
        remaining: describe(&project, &committed.remaining),
        git_remarks: remarks.into_iter().filter_map(remark).collect(),
    }))
}

pub(super) async fn discard(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
) -> Outcome<StatusCode> {
    tenant.discard(slot).await.map(|()| StatusCode::NO_CONTENT)
}
