//! Asks git which files a client's repository tracks, in a sandbox of its own.

use std::path::Path;
use std::time::Duration;

use super::Builder;
use crate::error::{Context, Result};
use crate::limits::Limits;
use crate::sandbox::{Command, Sandbox};
use crate::state::{Scratch, State};
use crate::view::tracked::each_repository;

const MEMORY: u64 = 512 << 20;
const MAX_LISTING: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);
/// How deep submodules are followed in one start.
const DEPTH: usize = 3;

/// Brings the records of the repositories in `project` up to date. It starts nothing if they are.
pub(super) async fn refresh(state: &State, project: &Path, sentry: Option<&Path>) -> Result<()> {
    for _ in 0..DEPTH {
        let mut stale = Vec::new();
        each_repository(state, project, |repository| {
            stale.extend(repository.is_stale().then(|| repository.clone()));
        });
        if stale.is_empty() {
            break;
        }
        let scratch = Scratch::new(state).at("write in", state.path())?;
        let limits = Limits { memory: Some(MEMORY), timeout: Some(TIMEOUT), ..Limits::default() };
        let builder = Sandbox::builder().anonymous().working_folder(project).limits(limits);
        let builder = sentry.into_iter().fold(builder, Builder::sentry);
        let sandbox = builder.state(State::open(scratch.path())?).launch().await?;
        for repository in &mut stale {
            let git = ["git", "-c", "core.fsmonitor=", "--git-dir=.git"];
            let git =
                Command::new(git.map(Into::into).into_iter().chain(repository.listing_arguments()));
            let listing = ask(&sandbox, git.working_folder(&repository.top)).await;
            // A repository that git refuses tracks nothing, and is not asked about again.
            repository.take_listing(&listing.unwrap_or_default());
        }
        sandbox.stop().await;
    }
    Ok(())
}

async fn ask(sandbox: &Sandbox, git: Command) -> Option<Vec<u8>> {
    let output = sandbox.spawn(git.pipe_stdout()).ok()?.output(MAX_LISTING).await.ok()?;
    output.exit.is_success().then_some(output.stdout)
}
