//! `usrun review`: a full-screen view for picking what to commit.

mod picker;
mod screen;

use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

use self::picker::{Decision, Picker};
use super::diagnostics::say;
use super::{commit, prompt, selection};
use crate::changes::Changes;
use crate::commits::CommitOptions;
use crate::error::{Context, Error, Result};
use crate::state::State;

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
    let decision =
        ratatui::try_init().and_then(|terminal| interact(terminal, &mut picker, overlay, &fatal));
    let _ = ratatui::try_restore();
    let _ = mask_before.thread_set_mask();
    Ok(match decision.to("use the terminal")? {
        Decision::Commit => {
            picker.picked_paths().map(|paths| CommitOptions { paths, ..CommitOptions::default() })
        }
        Decision::Leave => None,
    })
}

fn interact(
    mut terminal: DefaultTerminal,
    picker: &mut Picker,
    overlay: &str,
    fatal: &SigSet,
) -> io::Result<Decision> {
    let signals = SignalFd::with_flags(fatal, SfdFlags::SFD_CLOEXEC)?;
    loop {
        terminal.draw(|frame| screen::draw(frame, picker, overlay))?;
        while !event::poll(SIGNAL_DELAY)? {
            // The signal stays pending, and acts once the screen is restored.
            if poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)
                == Ok(1)
            {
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
