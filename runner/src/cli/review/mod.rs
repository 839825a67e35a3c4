//! `usrun review`: a full-screen view for picking what to commit.

mod picker;
mod screen;

use std::io;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::time::Duration;

use crossterm::event::{self, Event};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use ratatui::DefaultTerminal;
use usrun::{Changes, CommitOptions, Context, Error, Overlay, Result, State};

use self::picker::{Decision, Picker};
use super::diagnostics::say;
use super::{commit, describe, prompt, selection};

/// How long a signal to end may wait for the screen to be put back.
const SIGNAL_DELAY: Duration = Duration::from_millis(200);

/// Returns whether all that the user picked, if anything, reached the host.
pub(super) fn review(state: &State, name: Option<&str>, since: Option<&str>) -> Result<bool> {
    if !prompt::is_possible() {
        let advice = "review needs a terminal; use `usrun diff` and `usrun commit -- PATH...`";
        return Err(Error::BadOption(advice.to_owned()));
    }
    let overlay = selection::newest(state, name)?;
    if let Some(point) = since {
        // A commit takes a file's whole change, of which this may have shown a part.
        if pick(&overlay.changes_since(point)?, &overlay)?.is_some() {
            say!("nothing was committed: --since is for reading; review without it to commit");
        }
        return Ok(true);
    } else if overlay.is_busy() {
        return review_running(&overlay);
    }
    // Locked from the start, so that what is committed is what was seen.
    let overlay = overlay.lock()?;
    match pick(&overlay.changes()?, &overlay)? {
        Some(options) => commit::apply(overlay, &options, false),
        None => Ok(true),
    }
}

/// The guest goes on meanwhile, so what was picked is committed only if it has left that alone.
fn review_running(overlay: &Overlay) -> Result<bool> {
    let seen = overlay.pause()?.checkpoint();
    let Some(options) = pick(&overlay.changes()?, overlay)? else { return Ok(true) };
    let paused = overlay.pause()?;
    let later = overlay.changes_since(&seen.to_string())?;
    let is_picked = selection::covered_by(&options.paths);
    let unseen = later.all().iter().filter(|it| !it.path.ends_with(".git/index"));
    let unseen = unseen.filter(|change| options.paths.is_empty() || is_picked(change));
    match describe::some_of(unseen.map(|change| describe::path(&later, &change.path))) {
        unseen if unseen.is_empty() => commit::apply_running(overlay, paused, &options),
        unseen => {
            say!("nothing was committed, since these changed while you read: {unseen}");
            Ok(false)
        }
    }
}

/// Lets the user pick among `changes`, and returns the commit that they asked for, if any.
pub(super) fn pick(changes: &Changes, overlay: &Overlay) -> Result<Option<CommitOptions>> {
    let history =
        overlay.history().inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default();
    let overlay = overlay.name();
    let Some(mut picker) = Picker::new(changes, &history) else {
        say!("no changes in overlay {overlay}");
        return Ok(None);
    };
    let fatal =
        SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]);
    let mask_before = fatal.thread_swap_mask(SigmaskHow::SIG_BLOCK).to("catch signals")?;
    let decision = ratatui::try_init().and_then(|terminal| {
        // Its destructor panics if the terminal has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        let decision = interact(&mut terminal, &mut picker, overlay, &fatal);
        let _ = terminal.show_cursor();
        decision
    });
    let _ = ratatui::try_restore();
    let _ = mask_before.thread_set_mask();
    Ok(match decision.to("use the terminal")? {
        Decision::Commit => picker.picked_paths().map(|paths| {
            let mut options = CommitOptions::default();
            options.paths.extend(paths);
            options
        }),
        Decision::Leave => None,
    })
}

fn interact(
    terminal: &mut DefaultTerminal,
    picker: &mut Picker,
    overlay: &str,
    fatal: &SigSet,
) -> io::Result<Decision> {
    let signals = SignalFd::with_flags(fatal, SfdFlags::SFD_CLOEXEC)?;
    let stdin = io::stdin();
    loop {
        terminal.draw(|frame| screen::draw(frame, picker, overlay))?;
        while !event::poll(SIGNAL_DELAY)? {
            // A signal stays pending, and acts once the screen is restored.
            let signalled = PollFd::new(signals.as_fd(), PollFlags::POLLIN);
            let hung_up = PollFd::new(stdin.as_fd(), PollFlags::empty());
            if poll(&mut [signalled, hung_up], PollTimeout::ZERO)? > 0 {
                return Ok(Decision::Leave);
            }
        }
        if let Event::Key(key) = event::read()?
            && let ControlFlow::Break(decision) = picker.press(key)
        {
            return Ok(decision);
        }
    }
}
