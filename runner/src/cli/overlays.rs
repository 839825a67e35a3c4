//! `usrun list`, `discard`, `fork` and `gc`: whole overlays.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use usrun::text::{self, Bytes, count, display, shell_quote};
use usrun::{Error, Overlay, Result, ReviewError, State, StoreError};

use super::args::GcOptions;
use super::diagnostics::say;
use super::output::Output;
use super::{describe, selection};

const MAX_COMMAND_WIDTH: usize = 50;

#[derive(Serialize)]
struct OverlayJson<'a> {
    name: &'a str,
    project: Bytes,
    command: Vec<Bytes>,
    /// Seconds since 1970.
    created: u64,
    last_used: u64,
    size: Option<u64>,
    /// The part of it that checkpoints take.
    history_size: Option<u64>,
    running: bool,
}

pub(super) fn list(state: &State, json: bool) -> Result<()> {
    let overlays = state.overlays()?;
    let mut output = Output::short();
    if json {
        return output.json(&overlays.iter().map(as_json).collect::<Vec<_>>());
    } else if overlays.is_empty() {
        say!("there are no overlays");
        tell_usage(state);
        return Ok(());
    }
    let headings = ["NAME", "AGE", "SIZE", "HISTORY", "PROJECT", "COMMAND"].map(str::to_owned);
    output.table(&[headings].into_iter().chain(overlays.iter().map(as_row)).collect::<Vec<_>>())?;
    output.finish().inspect(|()| tell_usage(state))
}

fn tell_usage(state: &State) {
    let usage = state.usage();
    let parts = [
        (usage.overlays, "overlays"),
        (usage.undo, "what undoes commits"),
        (usage.logs, "logs"),
        (usage.caches, "kept downloads"),
        (usage.images, "images"),
    ];
    let parts: Vec<String> = parts
        .iter()
        .filter(|it| it.0 > 0)
        .map(|(bytes, what)| format!("{what} {}", text::size(*bytes)))
        .collect();
    if !parts.is_empty() {
        say!("on disk: {}", parts.join(", "));
    }
}

fn as_json(overlay: &Overlay) -> OverlayJson<'_> {
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    OverlayJson {
        name: overlay.name(),
        project: Bytes::new(overlay.project()),
        command: overlay.command().map(Bytes::new).collect(),
        created: seconds(overlay.created()),
        last_used: seconds(overlay.last_used()),
        size: overlay.size().ok(),
        history_size: overlay.history_size().ok(),
        running: overlay.is_busy(),
    }
}

fn as_row(overlay: &Overlay) -> [String; 6] {
    let mut command = overlay.command().map(shell_quote).collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = command.char_indices().nth(MAX_COMMAND_WIDTH) {
        command.replace_range(end.., "...");
    }
    let age = text::age(overlay.last_used().elapsed().unwrap_or_default());
    [
        overlay.name().to_owned(),
        if overlay.is_busy() { "running".to_owned() } else { age },
        overlay.size().map_or("?".to_owned(), text::size),
        overlay.history_size().map_or("?".to_owned(), text::size),
        display(overlay.project()),
        command,
    ]
}

pub(super) fn discard(state: &State, name: Option<&str>) -> Result<()> {
    let name = match (selection::only(state, name, |_| true), name) {
        (Err(Error::Damaged { .. }), Some(name)) => name.to_owned(),
        (overlay, _) => overlay?.name().to_owned(),
    };
    state.remove_overlay(&name)?;
    say!("discarded overlay {name}");
    Ok(())
}

pub(super) fn fork(state: &State, name: &str, new: &str) -> Result<()> {
    let overlay = state.overlay(name)?;
    let forked = if overlay.is_busy() {
        super::running::without_suspending(|| overlay.pause()?.fork(new))
    } else {
        overlay.lock()?.fork(new)
    };
    match forked {
        Err(Error::Review(ReviewError::Store(StoreError::JournalDamaged { .. }))) => {
            let (_, unnamed) = overlay.lock()?.salvage(new)?;
            say!("overlay {name} is damaged, so {new} lacks some changes: read `usrun diff {new}`");
            if !unnamed.is_empty() {
                say!(
                    "content whose name was lost: {}",
                    describe::some_of(unnamed.iter().map(text::display))
                );
            }
        }
        forked => drop(forked?),
    }
    say!("forked overlay {name}; `usrun --name {new} -- CMD` goes on from here");
    Ok(())
}

pub(super) fn gc(state: &State, options: &GcOptions) -> Result<()> {
    let collected = state.collect_garbage(options.older_than, options.force)?;
    for name in &collected.removed {
        say!("removed overlay {name}");
    }
    for name in &collected.spared {
        say!("kept overlay {name}, which may hold uncommitted work; --force removes it too");
    }
    if collected.removed_logs > 0 {
        say!("removed {}", count(collected.removed_logs, "audit log"));
    }
    if collected.removed_images > 0 {
        say!("removed {} without a name", count(collected.removed_images, "image"));
    }
    if collected.forgotten_commits > 0 {
        say!("{} can no longer be undone", count(collected.forgotten_commits, "old commit"));
    } else if collected.removed.is_empty()
        && collected.spared.is_empty()
        && collected.removed_logs + collected.removed_images == 0
    {
        say!("nothing is older than {}; --older-than sets the age", text::age(options.older_than));
    }
    tell_usage(state);
    Ok(())
}
