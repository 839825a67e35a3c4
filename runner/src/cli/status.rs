//! `usrun status`: a line for each change.

use std::path::Path;

use serde::Serialize;
use usrun::changes::{Entry, Fold, GitCommit, renamed_from};
use usrun::text::Bytes;
use usrun::{Change, Changes, Conflict, Forecast, Kind, RemarkKind, Result, State, Version};

use super::args::ListingOptions;
use super::output::{BOLD, CYAN, DIM, GREEN, Output, PLAIN, RED, YELLOW};
use super::{describe, selection};

/// How many marked files, and how many commits, are named under a fold's line.
const NAMED_UNDER_A_FOLD: usize = 10;

pub(super) fn status(state: &State, options: &ListingOptions) -> Result<()> {
    let overlay = selection::newest(state, options.name.as_deref())?;
    let changes = selection::changes(&overlay, options.since.as_deref())?;
    let paths = selection::absolute(&options.paths, overlay.project())?;
    let entries = selection::entries(&changes, &paths, options.all && !options.json);
    let mut forecast = changes.forecast().unwrap_or_else(|error| {
        tracing::warn!("cannot tell what would conflict: {error}");
        Forecast::default()
    });
    let is_shown =
        |path: &Path| paths.is_empty() || paths.iter().any(|named| path.starts_with(named));
    forecast.conflicts.retain(|conflict| is_shown(&conflict.path));
    forecast.remarks.retain(|remark| is_shown(&remark.git_dir));
    if options.json {
        let name = |path: &Path| Bytes::new(changes.name(path));
        let is_listed = |commit: &&GitCommit| is_shown(&commit.git_dir);
        return Output::short().json(&StatusJson {
            name: overlay.name(),
            project: Bytes::new(overlay.project()),
            changes: entries.iter().map(|entry| ChangeJson::new(&changes, entry)).collect(),
            git_commits: (changes.git_commits().iter().filter(is_listed))
                .map(|it| CommitJson { id: &it.id, subject: &it.subject })
                .collect(),
            conflicts: (forecast.conflicts.iter())
                .map(|it| ConflictJson { path: name(&it.path), reason: it.reason.to_string() })
                .collect(),
            git_remarks: (forecast.remarks.iter())
                .map(|it| RemarkJson {
                    git_dir: name(&it.git_dir),
                    kind: it.kind.name(),
                    text: &it.text,
                })
                .collect(),
        });
    }
    let mut output = Output::open(options.display, overlay.project());
    if entries.is_empty() && output.is_terminal {
        output.note(DIM, &format!("no changes in overlay {}", overlay.name()))?;
    }
    for entry in entries.iter().filter(|entry| entry.fold.is_none()) {
        write_change(&mut output, &changes, entry.change)?;
    }
    write_folds(&mut output, &changes, &entries)?;
    write_forecast(&mut output, &changes, &forecast, overlay.project())?;
    output.finish()
}

fn write_forecast(
    output: &mut Output,
    changes: &Changes,
    forecast: &Forecast,
    project: &Path,
) -> Result<()> {
    for remark in forecast.remarks.iter().filter(|remark| remark.kind != RemarkKind::Landed) {
        output.note(YELLOW, &format!("on commit: {}", describe::remark(remark, project)))?;
    }
    for Conflict { path, reason } in &forecast.conflicts {
        output
            .note(RED, &format!("would conflict: {} ({reason})", describe::path(changes, path)))?;
    }
    Ok(())
}

fn write_change(output: &mut Output, changes: &Changes, change: &Change) -> Result<()> {
    let (style, letter) = match describe::letter(change) {
        "R" if change.content_changed => {
            (CYAN, &*format!("R{:03}", changes.tally(change)?.similarity()))
        }
        "R" => (CYAN, "R100"),
        "A" => (GREEN, "A"),
        "D" => (RED, "D"),
        letter => (YELLOW, letter),
    };
    let name = describe::name(changes, change, "\t");
    match describe::warning(change) {
        Some(warning) if output.is_terminal => output.line(&[
            (style, letter),
            (PLAIN, "\t"),
            (BOLD, &name),
            (RED, &format!("  ({warning})")),
        ]),
        _ => {
            output.line(&[(style, letter), (PLAIN, "\t"), (PLAIN, &name)])?;
            write_warning(output, changes, change)
        }
    }
}

pub(super) fn write_warning(output: &mut Output, changes: &Changes, change: &Change) -> Result<()> {
    let Some(warning) = describe::warning(change) else { return Ok(()) };
    output.note(RED, &format!("! {} ({warning})", describe::path(changes, &change.path)))
}

/// A line for each fold, with what in it deserves a look.
pub(super) fn write_folds(output: &mut Output, changes: &Changes, entries: &[Entry]) -> Result<()> {
    let groups = describe::groups(changes, entries);
    for group in &groups {
        output.note(DIM, &group.title)?;
        let warning = |change: &&Change| {
            Some(format!(
                "! {} ({})",
                describe::path(changes, &change.path),
                describe::warning(change)?
            ))
        };
        let warnings: Vec<String> = group.changes.iter().filter_map(warning).collect();
        let commits = describe::git_commits(changes, group).into_iter();
        let commits =
            commits.map(|it| format!("new commit {}", describe::git_commit(it))).collect();
        for (style, lines) in [(PLAIN, commits), (RED, warnings)] {
            for line in lines.iter().take(NAMED_UNDER_A_FOLD) {
                output.note(style, &format!("  {line}"))?;
            }
            if lines.len() > NAMED_UNDER_A_FOLD {
                output.note(style, &format!("  and {} more", lines.len() - NAMED_UNDER_A_FOLD))?;
            }
        }
    }
    if groups.is_empty() { Ok(()) } else { output.note(DIM, "--all lists these too") }
}

#[derive(Serialize)]
struct StatusJson<'a> {
    name: &'a str,
    project: Bytes,
    changes: Vec<ChangeJson>,
    git_commits: Vec<CommitJson<'a>>,
    conflicts: Vec<ConflictJson>,
    git_remarks: Vec<RemarkJson<'a>>,
}

#[derive(Serialize)]
struct CommitJson<'a> {
    id: &'a str,
    subject: &'a str,
}

#[derive(Serialize)]
struct ConflictJson {
    path: Bytes,
    reason: String,
}

#[derive(Serialize)]
struct RemarkJson<'a> {
    git_dir: Bytes,
    kind: &'static str,
    text: &'a str,
}

#[derive(Serialize)]
pub(super) struct ChangeJson {
    status: &'static str,
    path: Bytes,
    from: Option<Bytes>,
    old: Option<VersionJson>,
    new: Option<VersionJson>,
    fold: Option<&'static str>,
    hold: Option<&'static str>,
    mark: Option<&'static str>,
}

impl ChangeJson {
    pub(super) fn new(changes: &Changes, &Entry { change, fold }: &Entry) -> ChangeJson {
        let name = |path: &Path| Bytes::new(changes.name(path));
        ChangeJson {
            status: describe::letter(change),
            path: name(&change.path),
            from: renamed_from(change).map(name),
            old: change.old.as_ref().map(VersionJson::new),
            new: change.new.as_ref().map(VersionJson::new),
            fold: fold.map(Fold::name),
            hold: change.hold.map(|hold| hold.name()),
            mark: change.mark.map(|mark| mark.name()),
        }
    }
}

#[derive(Serialize)]
struct VersionJson {
    kind: &'static str,
    mode: String,
    size: u64,
    target: Option<Bytes>,
}

impl VersionJson {
    fn new(version: &Version) -> VersionJson {
        let kind = match version.kind {
            Kind::File => "file",
            Kind::Directory => "directory",
            Kind::Symlink => "symlink",
            Kind::Fifo => "fifo",
            Kind::Socket => "socket",
            Kind::CharDevice | Kind::BlockDevice => "device",
        };
        let target = version.target.as_ref().map(Bytes::new);
        VersionJson { kind, mode: format!("{:04o}", version.mode), size: version.size, target }
    }
}
