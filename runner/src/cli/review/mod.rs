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
use usrun::{Changes, CommitOptions, Context, Error, Result, State};

use self::picker::{Decision, Picker};
use super::diagnostics::say;
use super::{commit, prompt, selection};

/// How long a signal to end may wait for the screen to be put back.
const SIGNAL_DELAY: Duration = Duration::from_millis(200);

/// Returns whether all that the user picked, if anything, reached the host.
pub(super) fn review(state: &State, name: Option<&str>) -> Result<bool> {
    if !prompt::is_possible() {
        let advice = "review needs a terminal; use `usrun diff` and `usrun commit -- PATH...`";
        return Err(Error::BadOption(advice.to_owned()));
    }
    // Locked from the start, so that what is committed is what was seen.
    let overlay = selection::newest(state, name)?.lock()?;
    match pick(&overlay.changes()?, overlay.name())? {
        Some(options) => commit::apply(overlay, &options, false),
        None => Ok(true),
    }
}

/// Lets the user pick among `changes`, and returns the commit that they asked for, if any.
pub(super) fn pick(changes: &Changes, overlay: &str) -> Result<Option<CommitOptions>> {
    let Some(mut picker) = Picker::new(changes) else {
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
