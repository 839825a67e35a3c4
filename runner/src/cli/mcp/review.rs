//! The tools that show the project's changes, and take and go back to checkpoints.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use usrun::changes::{Entry, Style};
use usrun::text::{clock_time, count};
use usrun::{Context, Overlay, Result, Sandbox};

use super::answer::{Answer, Excerpt};
use crate::cli::{describe, history, selection};

/// Show the sandbox's changes to the project as a patch, less what git ignores. The middle of a
/// long one is left out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Diff {
    /// Compare with this checkpoint, by id or label, and not with the user's files.
    since: Option<String>,
    /// Only these files and folders, from the project's top.
    #[serde(default)]
    paths: Vec<PathBuf>,
}

/// Take a checkpoint of the project's files, to rewind to later.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Checkpoint {
    /// A name for it.
    label: Option<String>,
}

/// List the checkpoints. One is also taken after each command that changes the project.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct History {}

/// Put the project's files in the sandbox back as they were at a checkpoint. Processes and other
/// files stay. It can itself be rewound.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rewind {
    /// A checkpoint's id or label, a time ago such as `5m`, or `start`.
    to: String,
    /// Only these files and folders, from the project's top.
    #[serde(default)]
    paths: Vec<PathBuf>,
}

impl Diff {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        on_overlay(sandbox, move |overlay| {
            let changes = selection::changes(overlay, self.since.as_deref())?;
            let paths = in_project(overlay, &self.paths);
            let mut patch = Excerpt::default();
            let mut entries = selection::entries(&changes, &paths, false);
            entries.retain(|entry| entry.fold.is_none() && entry.change.in_project);
            for Entry { change, .. } in entries {
                if changes.reveals_hidden(change) {
                    let name = describe::path(&changes, &change.path);
                    patch.push(format!("# {name}: only the user can see this change\n").as_bytes());
                    continue;
                }
                changes.diff(change, Style::Reading, &mut |kind, line| {
                    kind.write(line, &mut patch).to("hold the patch")
                })?;
            }
            Ok(Some(patch.into_text()).filter(|it| !it.is_empty()).unwrap_or("no changes".into()))
        })
        .await
    }
}

impl Checkpoint {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        on_overlay(sandbox, move |overlay| {
            Ok(format!("took checkpoint {}", overlay.checkpoint(self.label.as_deref())?))
        })
        .await
    }
}

impl History {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        on_overlay(sandbox, |overlay| {
            let mut table = Excerpt::default();
            table.push(b"ID\tTIME\tCHANGES\tLABEL\n");
            for it in overlay.history()? {
                let (time, changes) = (clock_time(it.time), history::changes(&it));
                table.push(
                    format!("{}\t{time}\t{changes}\t{}\n", it.id, history::title(&it)).as_bytes(),
                );
            }
            Ok(table.into_text())
        })
        .await
    }
}

impl Rewind {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        on_overlay(sandbox, move |overlay| {
            let rewound = overlay.rewind(&self.to, &in_project(overlay, &self.paths))?;
            let (files, from) = (count(rewound.files, "file"), history::point(rewound.from));
            Ok(format!("rewound {files}; a rewind to {from} takes that back"))
        })
        .await
    }
}

/// Unlike the command line's paths, these never follow the host's symlinks.
fn in_project(overlay: &Overlay, paths: &[PathBuf]) -> Vec<PathBuf> {
    paths.iter().map(|path| overlay.project().join(path).components().collect()).collect()
}

/// Runs `work` on a thread, since it waits for the sandbox that this one serves.
async fn on_overlay(
    sandbox: &Sandbox,
    work: impl FnOnce(&Overlay) -> Result<String> + Send + 'static,
) -> Answer {
    let overlay = sandbox.overlay().clone();
    Ok(tokio::task::spawn_blocking(move || work(&overlay)).await.to("read the overlay")??)
}
