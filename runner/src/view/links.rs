//! Keeps a symlink that a guest may have planted from redirecting a path that the user names.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use vfs::View;
use vfs::view::{Absence, Reasons, Route, resolve};

use crate::error::{Error, Result};
use crate::state::{self, State};
use crate::text::display;

/// What a named path is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Refuses `path` if such a symlink makes it reach more than the `usual` view has anyway.
///
/// A symlink in the project that is older than the first commit is the user's, or came with a
/// clone. It is followed, but not to a hidden file.
pub(crate) fn check_symlinks(
    state: &State,
    project: &Path,
    (path, access): (&Path, Access),
    usual: impl FnOnce() -> Result<View>,
) -> Result<()> {
    let Route { mut links, end, .. } = Route::to(path);
    let home = state::home().map(|home| resolve(&home));
    links.retain(|link| !home.as_ref().is_some_and(|home| is_setting(state, home, project, link)));
    let planted = links.iter().find(|link| state.may_be_a_guests(link));
    let Some(link) = planted.or_else(|| links.iter().find(|link| link.starts_with(project))) else {
        return Ok(());
    };
    let reasons = Reasons::new(&usual()?).map_err(|error| Error::BadOption(error.to_string()))?;
    let is_allowed = match reasons.absence(&end) {
        None => planted.is_none() || access == Access::Read && !end.is_dir(),
        Some(Absence::NotShown) => planted.is_none(),
        Some(_) => false,
    };
    if is_allowed {
        return Ok(());
    }
    Err(Error::BadOption(format!(
        "{} leads to {} through the symlink {}, which a command may have left there; \
         if you mean that, name it",
        display(path),
        display(&end),
        display(link)
    )))
}

/// Whether `link` is among the home folder's settings, which a commit holds back, and not in a
/// project of its own there.
pub(super) fn is_setting(state: &State, home: &Path, project: &Path, link: &Path) -> bool {
    let mut folders = link.ancestors().skip(1).take_while(|folder| *folder != home);
    link.strip_prefix(home).is_ok_and(|rest| rest.as_os_str().as_bytes().starts_with(b"."))
        && !folders.any(|folder| folder == project || state.is_touched(folder))
}
