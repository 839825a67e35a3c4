//! `usrun allow`, `stop` and `mirror`: acting on a run from another terminal.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use usrun::text::display;
use usrun::{Result, State};

use super::diagnostics::say;
use super::selection;

/// The least time between two looks of a mirror.
const MIRROR_INTERVAL: Duration = Duration::from_millis(150);

/// Puts off Ctrl-Z during `work`, which pauses a guest.
pub(super) fn without_suspending<T>(work: impl FnOnce() -> T) -> T {
    let before = SigSet::from(Signal::SIGTSTP).thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = work();
    _ = before.and_then(|mask| mask.thread_set_mask());
    result
}

pub(super) fn allow(state: &State, words: &[String]) -> Result<()> {
    // An overlay's name could be a host's too, so it counts only if rules follow.
    let (name, rules) = match words {
        [name, rules @ ..] if !rules.is_empty() && state.overlay(name).is_ok() => {
            (Some(&**name), rules)
        }
        _ => (None, words),
    };
    let overlay = selection::only_running(state, name)?;
    overlay.allow(rules)?;
    let rules = display(rules.join(" "));
    say!(
        "overlay {} may reach {rules} until its run ends; `usrun policy allow` lasts",
        overlay.name()
    );
    Ok(())
}

pub(super) fn stop(state: &State, name: Option<&str>) -> Result<()> {
    let overlay = selection::only_running(state, name)?;
    overlay.stop()?;
    say!("stopped overlay {0}; `usrun resume {0}` runs its command again", overlay.name());
    Ok(())
}

pub(super) fn mirror(state: &State, words: &[PathBuf]) -> Result<()> {
    let Some((folder, name)) = words.split_last() else { return Ok(()) };
    let overlay =
        selection::running_or_only(state, name.first().map(|it| it.to_string_lossy()).as_deref())?;
    let mut mirror = overlay.mirror(folder)?;
    say!(
        "a language server or a build in {} may run the guest's code on this machine; open it as an \
         untrusted folder",
        display(folder)
    );
    mirror.sync()?;
    say!("mirroring overlay {}; Ctrl-C ends that", overlay.name());
    let mut failure = None;
    while mirror.is_alive() {
        let started = Instant::now();
        let outcome = without_suspending(|| mirror.sync()).map_err(|error| error.to_string());
        outcome.iter().flatten().for_each(|notice| say!("{notice}"));
        // Once may be a race with the guest or a commit.
        failure = outcome.err().map(|error| match failure.take() {
            Some((known, times)) if known == error => (error, times + 1u64),
            _ => (error, 1),
        });
        failure.iter().filter(|(_, times)| *times == 3).for_each(|(error, _)| say!("{error}"));
        std::thread::sleep(MIRROR_INTERVAL.max(started.elapsed().min(Duration::from_secs(1))));
    }
    say!("the mirror has ended, since overlay {} or the folder is gone", overlay.name());
    Ok(())
}
