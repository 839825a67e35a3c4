//! The temporary folder of one crossing, and the sandboxes that work in it.
//!
//! It is not in the state folder, whose disk may be full just when a commit is needed most.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use tempfile::TempDir;
use vfs::View;
use vfs::bytes_path::as_path;

use super::sandbox::{Git, Launcher};
use super::{Failure, Outcome};
use crate::Overlay;
use crate::guest_file::Data;

/// The longest file that is read for its lines, or copied for git to read.
pub const LARGEST_LIST: u64 = 1 << 20;
/// As deep as git follows borrowed object folders.
const MOST_ALTERNATES: usize = 5;

pub struct Scratch {
    _folder: TempDir,
    top: PathBuf,
    last: Cell<u32>,
}

impl Scratch {
    pub fn new() -> Outcome<Scratch> {
        let folder = tempfile::Builder::new().prefix("usrun-git-").tempdir()?;
        let top = folder.path().canonicalize()?;
        fs::create_dir_all(top.join("shown/empty"))?;
        Ok(Scratch { _folder: folder, top, last: Cell::new(0) })
    }

    /// A path that sandboxes can see. None has looked for it yet, so none remembers it as missing.
    pub fn path(&self) -> PathBuf {
        self.last.set(self.last.get() + 1);
        self.top.join(format!("shown/{}", self.last.get()))
    }

    pub fn folder(&self) -> Outcome<PathBuf> {
        let path = self.path();
        Ok(fs::create_dir(&path).map(|()| path)?)
    }

    /// Starts a sandbox that sees this folder, `content` and the host's `repositories`.
    pub fn launch(
        &self,
        launcher: &dyn Launcher,
        content: Option<&Path>,
        repositories: &[&Path],
    ) -> Outcome<Git> {
        let shown = self.top.join("shown");
        let mut seen = None;
        let mut adjust = |view: &mut View| {
            for path in content.into_iter().chain([&*shown]) {
                view.exempt(path);
            }
            for git_dir in repositories {
                view.show(git_dir);
                // The user's locks are waited for later, when the files are put in place.
                view.hide_glob(git_dir, "**/*.lock").expect("the glob is valid");
                if launcher.trusts_repositories() {
                    show_alternates(view, &git_dir.join("objects"), MOST_ALTERNATES);
                }
            }
            seen = Some(view.clone());
        };
        self.last.set(self.last.get() + 1);
        let store = self.top.join(format!("store-{}", self.last.get()));
        match launcher.launch(&store, &mut adjust) {
            Ok(sandbox) => {
                let view = seen.expect("a sandbox has a view");
                Ok(Git::new(sandbox, shown.join("empty"), store, view))
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Err(Failure::Refused(error.to_string()))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// A copy of one of the host's indexes, which git would otherwise rewrite as it reads.
    pub fn copy_index(&self, index: &Path) -> Outcome<PathBuf> {
        let copy = self.path();
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
        match File::options().read(true).custom_flags(flags).open(index) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            source => {
                let source = source?;
                let stat = vfs::host::stat(&source)?;
                vfs::host::copy_content(&source, &stat, &File::create(&copy)?, stat.size)?;
            }
        }
        Ok(copy)
    }
}

fn show_alternates(view: &mut View, objects: &Path, depth: usize) {
    let listed = read_list(&objects.join("info/alternates"));
    for line in listed.lines().filter(|line| depth > 0 && !line.is_empty() && line[0] != b'#') {
        let other = objects.join(as_path(line));
        if other.join("pack").is_dir() {
            show_alternates(view.show(&other), &other, depth - 1);
        }
    }
}

/// A small file of the host's, or nothing.
pub fn read_list(path: &Path) -> Vec<u8> {
    let is_fit = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= LARGEST_LIST);
    is_fit.then(|| fs::read(path).ok()).flatten().unwrap_or_default()
}

pub fn write(path: &Path, text: impl AsRef<[u8]>) -> Outcome<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(fs::write(path, text)?)
}

impl Overlay {
    /// Makes `data` readable at `path`, by a symlink.
    pub(crate) fn link_data(&self, data: &Data, path: &Path) -> Outcome<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(symlink(self.path_of(data), path)?)
    }

    /// The same by a copy, for the small files that git will not read through a symlink.
    pub(crate) fn copy_data(&self, data: &Data, path: &Path) -> Outcome<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let too_long = || Failure::Refused(format!("its file {name} is longer than 1 MiB"));
        write(path, self.read_data(data, LARGEST_LIST)?.ok_or_else(too_long)?)
    }
}
