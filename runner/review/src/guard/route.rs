//! Questions about the way that a path of the host takes through symlinks.

use std::path::{Path, PathBuf};

use vfs::view::Route;

/// The symlinks that it follows, and its end.
pub fn stops(route: &Route) -> impl Iterator<Item = &Path> {
    route.links.iter().chain([&route.end]).map(PathBuf::as_path)
}

/// Whether it goes through `path`, so that what is there decides where it ends.
pub fn passes(route: &Route, path: &Path) -> bool {
    stops(route).any(|stop| stop.starts_with(path))
}
