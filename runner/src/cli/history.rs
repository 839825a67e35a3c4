//! `usrun history`, `checkpoint` and `rewind`.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use clap::Args;
use serde::Serialize;
use usrun::text::{Bytes, clock_time, count, display, shell_quote};
use usrun::{Checkpoint, Result, State};

use super::diagnostics::say;
use super::output::Output;
use super::{describe, selection};

const MAX_LABEL_WIDTH: usize = 100;
const MAX_LABEL_COMMANDS: usize = 5;

#[derive(Args)]
pub(super) struct HistoryOptions {
    /// The overlay (default: this project's newest)
    name: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(super) struct CheckpointOptions {
    /// The overlay (default: this project's newest)
    name: Option<String>,

    /// Its name; a named checkpoint is never thinned out
    #[arg(long, short, value_name = "LABEL")]
    message: Option<String>,
}

#[derive(Args)]
pub(super) struct RewindOptions {
    /// The overlay (default: this project's only one, or the one that runs)
    name: Option<String>,

    /// A checkpoint's id or label, a time ago such as 5m, or `start`
    #[arg(long, value_name = "POINT")]
    to: String,

    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Serialize)]
struct CheckpointJson<'a> {
    id: u64,
    /// Seconds since 1970.
    time: u64,
    label: String,
    named: bool,
    commands: &'a [String],
    /// How many files were added, modified or deleted.
    changes: u64,
    added: u64,
    modified: u64,
    deleted: u64,
    /// The first of them.
    paths: Vec<Bytes>,
}

pub(super) fn history(state: &State, options: &HistoryOptions) -> Result<()> {
    let overlay = selection::newest(state, options.name.as_deref())?;
    let (checkpoints, mut output) = (overlay.history()?, Output::short());
    if options.json {
        return output.json(&checkpoints.iter().map(as_json).collect::<Vec<_>>());
    } else if checkpoints.is_empty() {
        say!("overlay {} has no checkpoint; `usrun checkpoint` takes one", overlay.name());
        return Ok(());
    }
    let headings = ["ID", "TIME", "CHANGES", "LABEL"].map(str::to_owned);
    let row = |it: &Checkpoint| [it.id.to_string(), clock_time(it.time), changes(it), title(it)];
    output.table(&[headings].into_iter().chain(checkpoints.iter().map(row)).collect::<Vec<_>>())?;
    output.finish()
}

fn as_json(checkpoint: &Checkpoint) -> CheckpointJson<'_> {
    use std::os::unix::ffi::OsStrExt;
    let [added, modified, deleted] = checkpoint.counts;
    CheckpointJson {
        id: checkpoint.id,
        time: checkpoint.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        label: label(checkpoint),
        named: checkpoint.name.is_some(),
        commands: &checkpoint.commands,
        changes: added.saturating_add(modified).saturating_add(deleted),
        added,
        modified,
        deleted,
        paths: checkpoint
            .paths
            .iter()
            .map(|path| Bytes::new(std::ffi::OsStr::from_bytes(path)))
            .collect(),
    }
}

fn label(checkpoint: &Checkpoint) -> String {
    let last = &checkpoint.commands[checkpoint.commands.len().saturating_sub(MAX_LABEL_COMMANDS)..];
    checkpoint.name.clone().unwrap_or_else(|| last.join("; "))
}

/// Its label as one inert line. The last commands matter most.
pub(super) fn title(checkpoint: &Checkpoint) -> String {
    let text = display(label(checkpoint));
    match text.chars().count().saturating_sub(MAX_LABEL_WIDTH) {
        _ if checkpoint.name.is_some() => format!("[{text}]"),
        0 => text,
        excess => std::iter::once('…').chain(text.chars().skip(excess + 1)).collect(),
    }
}

/// "+2 ~1 -0".
pub(super) fn changes(checkpoint: &Checkpoint) -> String {
    let [added, modified, deleted] = checkpoint.counts;
    format!("+{added} ~{modified} -{deleted}")
}

pub(super) fn checkpoint(state: &State, options: &CheckpointOptions) -> Result<()> {
    let overlay = selection::newest(state, options.name.as_deref())?;
    let id = overlay.checkpoint(options.message.as_deref())?;
    let point = options.message.as_ref().map_or(id.to_string(), shell_quote);
    say!("took checkpoint {id}; `usrun rewind {} --to {point}` comes back to it", overlay.name());
    Ok(())
}

/// How `--to` names the checkpoint `id`.
pub(super) fn point(id: u64) -> String {
    if id == 0 { "start".to_owned() } else { id.to_string() }
}

pub(super) fn rewind(state: &State, options: &RewindOptions) -> Result<()> {
    let overlay = selection::running_or_only(state, options.name.as_deref())?;
    let paths = selection::absolute(&options.paths, overlay.project())?;
    let rewound = overlay.rewind(&options.to, &paths)?;
    let within = match describe::some_of(options.paths.iter().map(display)) {
        named if named.is_empty() => named,
        named => format!(" in {named}"),
    };
    say!(
        "rewound {}{within} to {}; `usrun rewind {} --to {}` takes that back",
        count(rewound.files, "file"),
        point(rewound.to),
        overlay.name(),
        point(rewound.from)
    );
    Ok(())
}
