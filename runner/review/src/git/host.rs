//! Questions about the project's repository as the host has it.

use std::path::Path;

use super::sandbox::{Repository, fields};
use super::scratch::Scratch;
use super::{Failure, Outcome};
use crate::{Overlay, repository};

impl Overlay {
    /// Those of the paths that git tracks in the project that are `wanted`. `None` if git cannot say.
    pub fn tracked_files(&self, wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<Vec<u8>>> {
        let list = |repository: Repository| {
            let output = repository.command(&["ls-files", "-z"]).output()?;
            Ok(fields(&output).filter(|path| wanted(path)).map(Vec::from).collect())
        };
        self.ask_git(list)
    }

    /// Whether the project's repository names its objects by SHA-256.
    pub fn is_sha256(&self) -> bool {
        let ask = |it: Repository| it.command(&["rev-parse", "--show-object-format"]).line();
        self.ask_git(ask).as_deref() == Some("sha256")
    }

    /// A project without a repository gets the default answer.
    fn ask_git<T: Default>(&self, ask: impl FnOnce(Repository) -> Outcome<T>) -> Option<T> {
        let Some(own) = repository::git_folder(&self.view.project) else {
            return Some(T::default());
        };
        let run = |own: &Path| {
            let (launcher, scratch) =
                (self.launcher.as_deref().ok_or_else(Failure::no_sentry)?, Scratch::new()?);
            let shown = super::found::project_git_dir(&self.view);
            let shown: Vec<&Path> = shown.iter().map(|it| vfs::bytes_path::as_path(it)).collect();
            ask(scratch.launch(launcher, None, &shown)?.repository(own))
        };
        run(&own).inspect_err(|error| tracing::debug!(?error, "git gives no answer")).ok()
    }
}
