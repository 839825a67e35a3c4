//! `usrun diff`: a patch for `git apply` in a pipe, and one to read on a terminal.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::Serialize;
use usrun::changes::{Entry, LineKind, Style, Tally};
use usrun::text::{Bytes, count, escape_content};
use usrun::{Changes, Context, Result, State};

use super::args::DiffOptions;
use super::output::{BOLD, CYAN, GREEN, Output, PLAIN, RED, pad};
use super::status::{ChangeJson, write_folds, write_warning};
use super::{describe, selection};

const WIDEST_BAR: usize = 30;
const WIDEST_PADDED_NAME: usize = 60;

pub(super) fn diff(state: &State, DiffOptions { listing, stat }: &DiffOptions) -> Result<()> {
    let overlay = selection::newest(state, listing.name.as_deref())?;
    let changes = selection::changes(&overlay, listing.since.as_deref())?;
    let paths = selection::absolute(&listing.paths, overlay.project())?;
    let mut entries = selection::entries(&changes, &paths, listing.all);
    if listing.json {
        let listed = entries.iter().filter(|entry| entry.fold.is_none());
        let diffs = listed.map(|entry| DiffJson::new(&changes, entry, !stat));
        return Output::short().json(&diffs.collect::<Result<Vec<_>>>()?);
    }
    let mut output = Output::open(listing.display, overlay.project());
    if !*stat && !output.is_for_reading() && !listing.all && paths.is_empty() {
        for entry in
            entries.extract_if(.., |entry| entry.fold.is_none() && !changes.suits_git(entry.change))
        {
            let path = describe::path(&changes, &entry.change.path);
            output.note(RED, &format!("! {path} is no file for `git apply`; name it to see it"))?;
        }
    }
    if *stat {
        write_stat(output, &changes, &entries)
    } else {
        write_patch(output, &changes, &entries)
    }
}

pub(super) fn write_patch(mut output: Output, changes: &Changes, entries: &[Entry]) -> Result<()> {
    for entry in entries.iter().filter(|entry| entry.fold.is_none()) {
        write_warning(&mut output, changes, entry.change)?;
        if !output.is_for_reading() {
            changes.diff(entry.change, Style::Patch, &mut |kind, line| {
                output.raw(|to| kind.write(line, to))
            })?;
            continue;
        }
        changes.diff(entry.change, Style::Reading, &mut |kind, line| {
            let style = match kind {
                LineKind::Header => BOLD,
                LineKind::Hunk => CYAN,
                LineKind::Removed => RED,
                LineKind::Added => GREEN,
                LineKind::Context | LineKind::Other => PLAIN,
            };
            output.line(&[(style, &(kind.prefix().to_owned() + &escape_content(line)))])
        })?;
    }
    write_folds(&mut output, changes, entries)?;
    output.finish()
}

fn write_stat(mut output: Output, changes: &Changes, entries: &[Entry]) -> Result<()> {
    let listed = || entries.iter().filter(|entry| entry.fold.is_none()).map(|entry| entry.change);
    let rows = listed()
        .map(|change| Ok((describe::name(changes, change, " => "), changes.tally(change)?)));
    let rows: Vec<(String, Tally)> = rows.collect::<Result<_>>()?;
    let widths = rows.iter().map(|(name, _)| name.chars().count());
    let width = widths.max().unwrap_or(0).min(WIDEST_PADDED_NAME);
    let most =
        rows.iter().map(|(_, tally)| tally.added + tally.removed).fold(WIDEST_BAR, usize::max);
    let bar = |sign: &str, lines: usize| sign.repeat((lines * WIDEST_BAR).div_ceil(most));
    for (name, Tally { added, removed, binary, .. }) in &rows {
        let number = if *binary { "Bin".to_owned() } else { (added + removed).to_string() };
        let gap = if added + removed > 0 { " " } else { "" };
        let start = format!(" {} | {number:>5}{gap}", pad(name, width));
        output.line(&[(PLAIN, &start), (GREEN, &bar("+", *added)), (RED, &bar("-", *removed))])?;
    }
    let total = |lines: fn(&Tally) -> usize| rows.iter().map(|(_, tally)| lines(tally)).sum();
    let files = count(rows.len(), "file");
    let added = count(total(|tally| tally.added), "insertion");
    let removed = count(total(|tally| tally.removed), "deletion");
    output.line(&[(PLAIN, &format!(" {files} changed, {added}(+), {removed}(-)"))])?;
    listed().try_for_each(|change| write_warning(&mut output, changes, change))?;
    write_folds(&mut output, changes, entries)?;
    output.finish()
}

#[derive(Serialize)]
struct DiffJson {
    #[serde(flatten)]
    change: ChangeJson,
    #[serde(flatten)]
    tally: Tally,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<Bytes>,
}

impl DiffJson {
    fn new(changes: &Changes, entry: &Entry, with_patch: bool) -> Result<DiffJson> {
        let mut patch = Vec::new();
        let tally = if with_patch {
            changes.diff(entry.change, Style::Patch, &mut |kind, line| {
                kind.write(line, &mut patch).to("hold the patch")
            })?
        } else {
            changes.tally(entry.change)?
        };
        let patch = with_patch.then(|| Bytes(OsString::from_vec(patch)));
        Ok(DiffJson { change: ChangeJson::new(changes, entry), tally, patch })
    }
}
