//! What becomes of an overlay when its run is over, and the closing summary.

use usrun::changes::{Fold, is_disposable};
use usrun::spec::{Afterwards, Key};
use usrun::text::count;
use usrun::{Changes, CommitOptions, LockedOverlay, Policy, Result};

use super::args::DisplayOptions;
use super::diagnostics::say;
use super::output::Output;
use super::prompt::{self, Answer};
use super::run::Finished;
use super::{commit, describe, diff, is_broken_pipe, review};

/// Returns false if `--commit` left some of the project's changes behind.
pub(super) fn finish(finished: Finished, policy: &Policy) -> Result<bool> {
    let afterwards = policy.spec.afterwards().copied();
    let afterwards = if finished.stopped.was_stopped { Some(Afterwards::Keep) } else { afterwards };
    let is_quiet = policy.spec.is_on(Key::Quiet);
    if !is_quiet {
        tell_refusals(&finished);
        super::run::offer_hosts(policy, &finished.stopped);
    }
    let Finished { mut stopped, is_resumed, succeeded, .. } = finished;
    let is_spent = afterwards == Some(Afterwards::Discard)
        || afterwards == Some(Afterwards::Commit) && succeeded;
    if !is_spent {
        stopped
            .checkpoint()
            .unwrap_or_else(|error| tracing::warn!("no checkpoint was taken: {error}"));
    }
    let overlay = stopped.overlay;
    if afterwards == Some(Afterwards::Discard) && !is_resumed {
        if !is_quiet && let Some(summary) = overlay.changes().ok().as_ref().and_then(summary) {
            say!("discarded: {summary}");
        }
        return overlay.discard().map(|()| true);
    } else if afterwards == Some(Afterwards::Commit) && succeeded {
        return commit::apply(overlay, &CommitOptions::default(), is_quiet);
    }

    let changes = overlay.changes()?;
    if changes.all().iter().all(is_disposable)
        && policy.spec.name().is_none()
        && afterwards != Some(Afterwards::Keep)
        && !overlay.has_valued_history()
    {
        if !is_quiet {
            say!(
                "no changes{}",
                if changes.all().is_empty() { "" } else { " but to caches, which are dropped" }
            );
        }
        return overlay.discard().map(|()| true);
    }
    let is_asked = !matches!(afterwards, Some(Afterwards::Keep | Afterwards::Commit))
        && changes.touch_project()
        && prompt::is_possible();
    if is_asked || !is_quiet {
        tell_changes(&changes, overlay.name());
    }
    if is_asked {
        return ask(overlay, &changes).map(|()| true);
    } else if afterwards == Some(Afterwards::Commit) {
        say!("the command failed, so nothing was committed from overlay {}", overlay.name());
    }
    keep(&overlay, &changes, is_quiet);
    Ok(true)
}

fn tell_refusals(Finished { stopped, succeeded, withheld, .. }: &Finished) {
    for refusal in &stopped.refusals {
        say!("refused: {refusal}");
    }
    // Most programs look for settings that they do well without.
    for file in stopped.unseen.iter().filter(|_| !succeeded) {
        say!("refused: {file}");
    }
    if !succeeded && !withheld.is_empty() {
        say!(
            "withheld as credentials: {} (--env NAME passes one)",
            describe::some_of(withheld.iter().cloned())
        );
    }
}

/// "2 added, 1 deleted, 1 git commit, 310 ignored by git", unless nothing changed.
fn summary(changes: &Changes) -> Option<String> {
    let entries = changes.entries();
    let mut parts = describe::totals(&entries);
    for group in describe::groups(changes, &entries) {
        let number = group.changes.len();
        parts.push(match (group.fold, describe::git_commits(changes, &group).len()) {
            (Fold::Git(folder), commits @ 1..) => match describe::path(changes, folder) {
                name if name == ".git" => count(commits, "git commit"),
                name => format!("{} in {name}", count(commits, "git commit")),
            },
            (Fold::Git(folder), _) => format!("{number} in {}", describe::path(changes, folder)),
            (Fold::Ignored(_), _) => format!("{number} ignored by git"),
            (Fold::Outside, _) => format!("{number} outside the project"),
        });
    }
    const MOST_PARTS: usize = 10;
    if parts.len() > MOST_PARTS {
        parts.splice(MOST_PARTS.., ["and more".to_owned()]);
    }
    (!parts.is_empty()).then(|| parts.join(", "))
}

fn tell_changes(changes: &Changes, overlay: &str) {
    say!("overlay {overlay}: {}", summary(changes).as_deref().unwrap_or("no changes"));
    let warnings = changes.all().iter().filter(|change| !change.implied).filter_map(|change| {
        let warning = describe::warning(change)?;
        Some(format!("{} ({warning})", describe::path(changes, &change.path)))
    });
    match describe::some_of(warnings) {
        warnings if warnings.is_empty() => {}
        warnings => say!("worth a look: {warnings}"),
    }
}

fn keep(overlay: &LockedOverlay, changes: &Changes, is_quiet: bool) {
    overlay.compact().unwrap_or_else(|error| tracing::warn!("{error}"));
    let name = overlay.name();
    if !is_quiet && changes.touch_project() {
        say!("next: `usrun diff {name}`, then `usrun commit {name}` or `usrun discard {name}`");
    } else if !is_quiet && !changes.all().is_empty() {
        say!("next: `usrun status {name} --all` or `usrun discard {name}`");
    }
}

fn ask(overlay: LockedOverlay, changes: &Changes) -> Result<()> {
    let options = loop {
        match prompt::ask() {
            Answer::Diff => {
                let output = Output::open(DisplayOptions::default(), overlay.project());
                diff::write_patch(output, changes, &changes.entries())
                    .or_else(|error| if is_broken_pipe(&error) { Ok(()) } else { Err(error) })?;
            }
            Answer::Review => match review::pick(changes, &overlay)? {
                Some(options) => break options,
                None => continue,
            },
            Answer::Commit => break CommitOptions::default(),
            Answer::Keep => {
                keep(&overlay, changes, false);
                return Ok(());
            }
            Answer::Discard => return overlay.discard().inspect(|()| say!("discarded")),
        }
    };
    commit::apply(overlay, &options, false).map(drop)
}
