//! Checkpoints of a sandbox's project, and going back to one.

use std::path::{Component, Path, PathBuf};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Object, TheSandbox};
use super::{Shared, timestamp};
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::WORKSPACE;

const MAX_PATHS: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewCheckpoint {
    /// Neither a number nor `start`. Only a checkpoint with a name is never thinned out.
    #[schemars(length(min = 1, max = 200))]
    name: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Checkpoint {
    id: u64,
    name: Option<String>,
    #[schemars(extend("format" = "date-time"))]
    time: String,
    /// This and the next two count files since the checkpoint before, apart from git's own.
    added: u64,
    modified: u64,
    deleted: u64,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct CheckpointList {
    /// The oldest first.
    checkpoints: Vec<Checkpoint>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`to` must be a checkpoint's id or name, or \"start\"")]
enum Point {
    Id(u64),
    Name(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rewind {
    /// A checkpoint's id or name, or `start`.
    to: Point,
    /// Only these files and folders of the project. By default all of it.
    #[serde(default)]
    #[schemars(length(max = 1000))]
    paths: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Rewound {
    /// The checkpoint that it went to, or 0 for the start.
    to: u64,
    /// The checkpoint that undoes this.
    undo: u64,
    /// How many files it changed, apart from git's own.
    files: usize,
}

impl From<usrun::Checkpoint> for Checkpoint {
    fn from(usrun::Checkpoint { id, name, time, counts, .. }: usrun::Checkpoint) -> Checkpoint {
        let [added, modified, deleted] = counts;
        Checkpoint { id, name, time: timestamp(time), added, modified, deleted }
    }
}

pub(super) async fn list(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
) -> Outcome<Json<CheckpointList>> {
    let checkpoints = tenant.history(slot).await?.into_iter().map(Checkpoint::from).collect();
    Ok(Json(CheckpointList { checkpoints }))
}

pub(super) async fn create(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Object(NewCheckpoint { name }): Object<NewCheckpoint>,
) -> Outcome<(StatusCode, Json<Checkpoint>)> {
    Ok((StatusCode::CREATED, Json(tenant.checkpoint(slot, name).await?.into())))
}

/// The absolute form of a path that starts at the project, by either of its names.
fn locate(project: &Path, text: &str) -> Outcome<PathBuf> {
    let path = Path::new(text);
    let rest = path.strip_prefix(WORKSPACE).or(path.strip_prefix(project)).unwrap_or(path);
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if text.is_empty() || text.contains('\0') || !rest.components().all(is_plain) {
        return Err(Problem::invalid(format!(
            "checkpoints hold only the project, so {text:?} must lie in it and have no '..'"
        )));
    }
    Ok(project.join(rest).components().collect())
}

pub(super) async fn rewind(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Object(Rewind { to, paths }): Object<Rewind>,
) -> Outcome<Json<Rewound>> {
    if paths.len() > MAX_PATHS {
        return Err(Problem::invalid(format!("name {MAX_PATHS} paths at most, or their folder")));
    }
    let project = tenant.project_path(&slot);
    let paths = paths.iter().map(|path| locate(&project, path)).collect::<Outcome<_>>()?;
    let to = match to {
        Point::Id(id) => id.to_string(),
        Point::Name(name) => name,
    };
    let usrun::Rewound { to, from, files, .. } = tenant.rewind(slot, to, paths).await?;
    Ok(Json(Rewound { to, undo: from, files }))
}
