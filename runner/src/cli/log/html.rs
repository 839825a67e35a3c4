//! A run's log as one page that needs nothing else: no script, and no request.
//!
//! Markup comes only from literals here. Everything else passes through [`escape`], and the
//! page's content security policy would stop what slipped by.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use usrun::Changes;
use usrun::changes::{Entry, LineKind, Style};
use usrun::record::{Record, Start};
use usrun::text::{display, escape_content, size};

use super::summary::{Summary, Uses};
use super::timeline::{Timeline, command_line, shortened};
use crate::cli::describe;

const STYLE: &str = include_str!("page.css");
/// The most rows of a table, and processes of the tree. The page says how many more there are.
const MAX_ROWS: usize = 20_000;
/// Deeper processes are listed at this depth.
const MAX_DEPTH: usize = 40;
/// The most lines of one file's diff.
const MAX_DIFF_LINES: usize = 2000;
const MAX_PROGRAMS_NAMED: usize = 4;
const MAX_COMMAND_LENGTH: usize = 2000;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// The project's changed files as the overlay has them now, each with its diff, and their number.
pub(super) fn diffs(changes: &Changes, entries: &[Entry]) -> (usize, String) {
    let listed: Vec<_> =
        entries.iter().filter(|entry| entry.fold.is_none()).map(|it| it.change).collect();
    let (mut html, mut room) = (String::new(), MAX_ROWS);
    for change in listed.iter().take(MAX_ROWS) {
        let (mut lines, mut left) = (String::new(), room.min(MAX_DIFF_LINES));
        let mut is_cut = left == 0;
        let mut add = |kind: LineKind, line: &[u8]| {
            let class = match kind {
                LineKind::Added => "added",
                LineKind::Removed => "bad",
                LineKind::Context => "same",
                _ => "dim",
            };
            is_cut = left == 0;
            if !is_cut {
                let text =
                    escape(&shortened(escape_content(line).into_owned(), MAX_COMMAND_LENGTH));
                lines += &format!("<span class={class}>{}{text}</span>\n", kind.prefix());
                (left, room) = (left - 1, room - 1);
            }
            Ok(())
        };
        let failure =
            changes.diff(change, Style::Reading, &mut add).err().map(|error| error.to_string());
        let remarks = [
            describe::warning(change),
            failure,
            is_cut.then(|| "cut short; usrun diff has the rest".to_owned()),
        ];
        let remarks: String = remarks
            .iter()
            .flatten()
            .map(|it| format!(" <small class=bad>{}</small>", escape(it)))
            .collect();
        let (letter, name) =
            (describe::letter(change), escape(&describe::name(changes, change, " => ")));
        html += &format!(
            "<details open><summary>{letter} <code>{name}</code>{remarks}</summary><pre>{lines}</pre></details>\n"
        );
    }
    let folds = describe::groups(changes, entries).into_iter();
    html.extend(folds.map(|group| format!("<p class=dim>{}</p>\n", escape(&group.title))));
    (listed.len(), html + &more(listed.len()))
}

pub(super) fn page(
    start: &Start,
    start_us: u64,
    records: &[Record],
    diffs: Option<(usize, String)>,
) -> String {
    let summary = Summary::of(Timeline::new(Path::new(&start.project.0), start_us), records);
    let overlay = escape(&display(&start.overlay));
    let command = escape(&shortened(command_line(&start.command), MAX_COMMAND_LENGTH));
    let project = escape(&display(&start.project.0));
    let began = humantime::format_rfc3339_seconds(
        // The last second of the year 9999, which is as far as the format goes.
        std::time::UNIX_EPOCH
            + std::time::Duration::from_secs((start_us / 1_000_000).min(253_402_300_799)),
    );
    let lasted =
        summary.duration.as_ref().map(|time| format!(", for {time} s")).unwrap_or_default();
    let warnings: String = summary
        .warnings
        .iter()
        .map(|text| format!("<p class=bad>{}</p>\n", escape(text)))
        .collect();
    let sections = [
        ("changed", "Files changed", summary.changed.len(), files(&summary.changed)),
        ("refusals", "Refusals", summary.refusals.len(), refusals(&summary)),
        ("network", "Destinations", summary.destinations.len(), network(&summary)),
        ("processes", "Processes", summary.processes.len(), tree(&summary)),
        ("read", "Files read", summary.read.len(), files(&summary.read)),
    ];
    let mut links = String::new();
    let mut body = String::new();
    let diffs = diffs.map(|(count, html)| ("diffs", "Changes in the overlay", count, html));
    for (id, title, count, content) in diffs.into_iter().chain(sections) {
        links += &format!("<a href=\"#{id}\"><b>{count}</b>{title}</a>");
        let content = if content.is_empty() { "<p class=dim>None.</p>" } else { &content };
        body += &format!("<h2 id={id}>{title}</h2>\n{content}\n");
    }
    format!(
        "<!DOCTYPE html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; \
         style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'\">\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n\
         <title>usrun log: {overlay}</title>\n<style>\n{STYLE}</style>\n\
         <h1>usrun log: {overlay}</h1>\n<p><code>{command}</code></p>\n\
         <p class=dim>In <code>{project}</code>, from {began}{lasted}</p>\n\
         {warnings}<nav>{links}</nav>\n{body}</html>\n"
    )
}

fn more(count: usize) -> String {
    match count.saturating_sub(MAX_ROWS) {
        0 => String::new(),
        rest => {
            format!("<p class=bad>And {rest} more, which <code>usrun log --all</code> lists.</p>")
        }
    }
}

/// Nothing if there are no rows. The first column is set as code.
fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() {
        return String::new();
    }
    let mut html = format!("<table>\n<tr><th>{}\n", headings.join("<th>"));
    for row in rows.iter().take(MAX_ROWS) {
        html += &format!("<tr><td><code>{}</code>", escape(&row[0]));
        html.extend(row[1..].iter().map(|cell| format!("<td>{}", escape(cell))));
        html.push('\n');
    }
    html + "</table>" + &more(rows.len())
}

fn some_of(items: &BTreeSet<String>) -> String {
    let mut named: Vec<String> = items.iter().take(MAX_PROGRAMS_NAMED).cloned().collect();
    if items.len() > named.len() {
        named.push(format!("{} more", items.len() - named.len()));
    }
    named.join(", ")
}

fn refusals(summary: &Summary) -> String {
    let rows = summary.refusals.iter().map(|((kind, text), refusal)| {
        [text.clone(), (*kind).to_owned(), refusal.count.to_string(), some_of(&refusal.programs)]
    });
    table(["What, and why", "Kind", "Times", "By"], rows)
}

fn network(summary: &Summary) -> String {
    let rows = summary.destinations.iter().map(|(place, to)| {
        let connections = to.connections.to_string();
        [place.clone(), connections, size(to.sent), size(to.received), some_of(&to.remarks)]
    });
    let lookups = table(["Name"], summary.lookups.iter().map(|name| [name.clone()]));
    table(["Destination", "Connections", "Sent", "Received", "Remarks"], rows)
        + &folded("Names looked up", summary.lookups.len(), &lookups)
}

/// The project's files, and then git's and the others, folded.
fn files(files: &BTreeMap<String, Uses>) -> String {
    let (outside, inside): (Vec<_>, Vec<_>) =
        files.iter().partition(|(path, _)| path.starts_with('/'));
    let list = |files: &[(&String, &Uses)]| {
        let row = |&(path, uses): &(&String, &Uses)| {
            [path.clone(), uses.verbs.join(", "), some_of(&uses.programs)]
        };
        table(["File", "What", "By"], files.iter().map(row))
    };
    let (gits, inside): (Vec<_>, Vec<_>) =
        inside.into_iter().partition(|(path, _)| path.split('/').any(|name| name == ".git"));
    list(&inside)
        + &folded("Git's own files", gits.len(), &list(&gits))
        + &folded("Outside the project", outside.len(), &list(&outside))
}

fn folded(title: &str, count: usize, content: &str) -> String {
    match count {
        0 => String::new(),
        _ => format!("<details><summary>{title} ({count})</summary>{content}</details>"),
    }
}

fn tree(summary: &Summary) -> String {
    let mut html = String::new();
    // `None` closes a parent's list.
    let mut stack: Vec<_> = summary.roots.iter().rev().map(|&index| Some((index, 0))).collect();
    while let Some(next) = stack.pop() {
        let Some((index, depth)) = next else {
            html += "</ul></details>";
            continue;
        };
        if index >= MAX_ROWS {
            continue;
        }
        let process = &summary.processes[index];
        let commands = process.commands.iter().map(|command| {
            format!("<code>{}</code>", escape(&shortened(command.clone(), MAX_COMMAND_LENGTH)))
        });
        let mut label = commands.collect::<Vec<_>>().join(" <span class=dim>then</span> ");
        if label.is_empty() {
            label += "<span class=dim>a copy of its parent</span>";
        }
        label += &format!(" <small class=dim>pid {}, at {} s</small>", process.pid, process.time);
        if let Some((ending, false)) = &process.ending {
            label += &format!(" <small class=bad>{}</small>", escape(ending));
        }
        if process.children.is_empty() || depth >= MAX_DEPTH {
            html += &format!("<li>{label}\n");
        } else {
            html += &format!("<li><details open><summary>{label}</summary><ul>\n");
            stack.push(None);
        }
        stack.extend(process.children.iter().rev().map(|&child| Some((child, depth + 1))));
    }
    if html.is_empty() { html } else { format!("<ul>{html}</ul>{}", more(summary.processes.len())) }
}
