//! What becomes of an overlay when its run is over, and the closing summary.

use super::args::RunOptions;
use super::diagnostics::say;
use super::run::Finished;
use crate::error::Result;

/// Returns whether the overlay went where the options asked.
pub(super) fn settle(finished: Finished, options: &RunOptions) -> Result<bool> {
    let Finished { stopped, is_resumed, succeeded, withheld } = finished;
    let is_discarded = options.afterwards.discard && !is_resumed;
    if !options.messages.quiet {
        for refusal in &stopped.refusals {
            say!("refused: {refusal}");
        }
        if !succeeded && !withheld.is_empty() {
            say!("withheld as credentials: {} (pass one with --env NAME)", withheld.join(", "));
        }
        if !is_discarded {
            say!("kept overlay {}", stopped.overlay.name());
        }
    }
    if is_discarded {
        stopped.overlay.discard()?;
    }
    Ok(true)
}
