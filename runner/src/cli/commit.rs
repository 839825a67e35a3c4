//! `usrun commit` and `usrun undo`: the two commands that write to the host.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use usrun::changes::is_disposable;
use usrun::text::{count, display};
use usrun::{
    Change, CommitOptions, Committed, Error, Hold, LockedOverlay, Overlay, Paused, Progress,
    Remark, RemarkKind, Report, Result, State,
};

use super::args::CommitArguments;
use super::diagnostics::say;
use super::running::without_suspending;
use super::{describe, selection};

/// How many files a message lists, a line each.
const LISTED: usize = 20;

/// Returns whether all that was asked for reached the host.
pub(super) fn commit(state: &State, arguments: &CommitArguments) -> Result<bool> {
    let has_work =
        |overlay: &Overlay| overlay.changes().map_or(true, |changes| changes.touch_project());
    let overlay = selection::only(state, arguments.name.as_deref(), has_work)?;
    let paths = selection::absolute(&arguments.paths, overlay.project())?;
    let mut options = CommitOptions::default();
    (options.paths, options.all, options.force) = (paths, arguments.all, arguments.force);
    options.branch.clone_from(&arguments.branch);
    match overlay.is_busy() {
        true => apply_running(&overlay, overlay.pause()?, &options),
        false => apply(overlay.lock()?, &options, false),
    }
}

/// As [`apply`], for an overlay whose guest goes on afterwards.
pub(super) fn apply_running(
    overlay: &Overlay,
    paused: Paused,
    options: &CommitOptions,
) -> Result<bool> {
    let labels = labels(overlay);
    let outcome = without_suspending(|| {
        let paused = paused;
        paused.commit(options, Meter::new("committing", false).into_callback())
    });
    let outcome = tell(outcome, overlay, options, false)?;
    tell_of_lost_labels(labels, overlay);
    Ok(outcome.is_complete)
}

fn labels(overlay: &Overlay) -> Vec<String> {
    overlay.history().unwrap_or_default().into_iter().filter_map(|it| it.name).collect()
}

fn tell_of_lost_labels(before: Vec<String>, overlay: &Overlay) {
    if !before.is_empty() && labels(overlay).is_empty() {
        say!(
            "the commit has ended the history, and with it {}",
            describe::some_of(before.iter().map(display))
        );
    }
}

/// How a commit left things.
#[derive(Default)]
struct Outcome {
    is_complete: bool,
    is_overlay_empty: bool,
}

/// Commits and tells the user, and removes an overlay that is left empty. Returns whether all
/// that was asked for reached the host; if not, it says why even when `is_quiet`.
pub(super) fn apply(
    overlay: LockedOverlay,
    options: &CommitOptions,
    is_quiet: bool,
) -> Result<bool> {
    let labels = labels(&overlay);
    let outcome =
        overlay.commit_with_report(options, Meter::new("committing", is_quiet).into_callback());
    let Outcome { is_complete, is_overlay_empty } = tell(outcome, &overlay, options, is_quiet)?;
    if is_overlay_empty && !overlay.has_valued_history() {
        overlay.discard()?;
    } else {
        tell_of_lost_labels(labels, &overlay);
    }
    Ok(is_complete)
}

fn tell(
    outcome: Result<Report>,
    overlay: &Overlay,
    options: &CommitOptions,
    is_quiet: bool,
) -> Result<Outcome> {
    let (name, project) = (overlay.name(), overlay.project());
    let Report { committed, remarks, .. } = match outcome {
        Err(Error::Review(usrun::ReviewError::Conflicts(conflicts))) => {
            say!("nothing was committed, because of {}:", count(conflicts.len(), "conflict"));
            list(conflicts.iter().map(|c| format!("{}: {}", relative(&c.path, project), c.reason)));
            if project.join(".git").exists() {
                say!(
                    "`usrun commit {name} --branch NAME` puts the work on a new branch, for git to merge"
                );
            }
            say!(
                "`usrun commit {name} --force` takes the overlay's side; `usrun commit {name} -- PATH...` takes a part"
            );
            return Ok(Outcome::default());
        }
        outcome => outcome?,
    };
    let is_named = selection::covered_by(&options.paths);
    let is_asked_for = |change: &&Change| match &options.paths[..] {
        [] => change.in_project || options.all,
        _ => is_named(change),
    };
    let held: Vec<(&Change, Hold)> = (committed.remaining.iter().filter(is_asked_for))
        .filter_map(|change| Some((change, change.hold.filter(|_| !change.implied)?)))
        .collect();
    if !is_quiet {
        report(&committed, &remarks, overlay, held.len());
    }
    let is_left = |remark: &&Remark| remark.kind >= RemarkKind::Left;
    let left: Vec<&Remark> = remarks.iter().filter(is_left).collect();
    if !left.is_empty() {
        say!("left in overlay {name}:");
        list(left.iter().map(|remark| describe::remark(remark, project)));
    }
    if !held.is_empty() {
        say!("held back in overlay {name}:");
        list(
            held.iter()
                .map(|(change, hold)| format!("{}: {hold}", relative(&change.path, project))),
        );
    }
    if held.iter().any(|(_, hold)| hold.can_be_released()) {
        say!("read them with `usrun diff {name}`; `usrun commit {name} -- PATH...` takes them");
    }
    Ok(Outcome {
        is_complete: held.is_empty() && left.is_empty(),
        is_overlay_empty: left.is_empty() && is_spent(overlay, &committed),
    })
}

/// An overlay that the user has named may be resumed for its caches.
fn is_spent(overlay: &Overlay, Committed { remaining, .. }: &Committed) -> bool {
    remaining.is_empty() || !overlay.is_named() && remaining.iter().all(is_disposable)
}

fn report(committed: &Committed, remarks: &[Remark], overlay: &Overlay, held: usize) {
    let number = |changes: &[Change]| changes.iter().filter(|change| !change.implied).count();
    let (name, project) = (overlay.name(), overlay.project());
    let is_file =
        |change: &&Change| !change.implied && (change.git_dir.is_none() || change.hold.is_some());
    match committed.applied.iter().filter(is_file).count() {
        0 if number(&committed.applied) > 0
            || remarks.iter().any(|it| it.kind == RemarkKind::Landed) =>
        {
            say!("committed in git; `usrun undo` reverts that")
        }
        0 => say!("nothing to commit"),
        applied => say!("committed {}; `usrun undo` reverts that", count(applied, "change")),
    }
    // A notice may name the ref that keeps the user's commits, so none is left out.
    let told = |kind| {
        remarks.iter().filter(move |it| it.kind == kind).map(|it| describe::remark(it, project))
    };
    list(told(RemarkKind::Landed));
    told(RemarkKind::Notice).for_each(|line| say!("{line}"));
    if !committed.merged.is_empty() {
        let merged = describe::some_of(committed.merged.iter().map(|path| relative(path, project)));
        say!("merged with your own edits: {merged}");
    }
    let marked = |change: &Change| {
        Some(format!("{} ({})", relative(&change.path, project), describe::mark(change)?))
    };
    match describe::some_of(committed.applied.iter().filter_map(marked)) {
        marked if marked.is_empty() => {}
        marked => say!("worth a look before you run it: {marked}"),
    }
    let left = if is_spent(overlay, committed) { 0 } else { number(&committed.remaining) - held };
    if left > 0 {
        let is_outside = committed
            .remaining
            .iter()
            .filter(|change| change.in_project && !change.implied)
            .count()
            <= held;
        let place = if is_outside { " outside the project" } else { "" };
        say!("overlay {name} keeps {}{place}", count(left, "change"));
    }
}

/// Returns whether the commit was reverted.
pub(super) fn undo(state: &State) -> Result<bool> {
    let project = selection::current_project()?;
    let outcome = state.undo(&project, Meter::new("undoing", false).into_callback());
    match outcome {
        Ok(undone) => {
            let restored = count(undone.paths.len(), "path");
            say!("restored {restored}; the changes are back in overlay {}", undone.overlay.name());
            Ok(true)
        }
        Err(Error::Review(usrun::ReviewError::EditedSince(paths))) => {
            say!("nothing was undone, since that would lose your later edits to:");
            list(paths.iter().map(|path: &PathBuf| relative(path, &project)));
            Ok(false)
        }
        Err(Error::Review(usrun::ReviewError::NothingToUndo)) => {
            say!("there is no commit to {} to undo", display(project));
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

fn relative(path: &Path, project: &Path) -> String {
    display(path.strip_prefix(project).ok().filter(|rest| rest != &Path::new("")).unwrap_or(path))
}

fn list(mut lines: impl Iterator<Item = String>) {
    lines.by_ref().take(LISTED).for_each(|line| say!("  {line}"));
    if let more @ 1.. = lines.count() {
        say!("  and {more} more");
    }
}

/// A line of progress on the terminal, for work that takes a while. Dropping it clears the line.
struct Meter {
    verb: &'static str,
    /// When to draw next; never if there is no terminal.
    due: Option<Instant>,
    is_drawn: bool,
}

impl Meter {
    const FIRST_DELAY: Duration = Duration::from_millis(400);
    const INTERVAL: Duration = Duration::from_millis(100);

    fn new(verb: &'static str, is_quiet: bool) -> Meter {
        let is_wanted = !is_quiet && io::stderr().is_terminal();
        Meter { verb, due: is_wanted.then(|| Instant::now() + Self::FIRST_DELAY), is_drawn: false }
    }

    fn into_callback(mut self) -> impl FnMut(Progress) {
        move |progress| self.show(&progress)
    }

    fn show(&mut self, Progress { done, total }: &Progress) {
        if self.due.is_some_and(|due| Instant::now() >= due) {
            let percent = (done * 100).checked_div(*total).unwrap_or(100);
            let _ = write!(io::stderr(), "\rusrun: {} {percent}%\x1b[K", self.verb);
            (self.due, self.is_drawn) = (Some(Instant::now() + Self::INTERVAL), true);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_drawn {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
