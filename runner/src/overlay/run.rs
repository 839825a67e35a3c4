//! The file `run`: what the runner gave an overlay's latest run.
//!
//! It lies beside the store, where the sentry cannot write. Review takes the view from here and
//! never from the journal. The types are the stored format: changing one needs a new version.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vfs::View;
use vfs::store::frames::{Format, Frames, each_value};

use super::identity::ProjectIdentity;
use crate::error::{Context, Error, Result};
use crate::state::State;

pub(super) const FILE_NAME: &str = "run";
const FORMAT: Format = Format { magic: *b"usrunrun", version: 1 };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) view: View,
    pub(crate) is_anonymous: bool,
    /// Whether the guest has a frozen copy of the project.
    pub(crate) is_isolated: bool,
    sentry: Option<Vec<u8>>,
    pub(super) project: Option<ProjectIdentity>,
}

impl Run {
    /// `sentry` is `None` if this program serves as it.
    pub(crate) fn new(state: &State, view: View, is_anonymous: bool, sentry: Option<&Path>) -> Run {
        let sentry: Option<PathBuf> = match sentry {
            // A bare name is looked up on PATH.
            Some(name) if name.components().count() == 1 => Some(name.into()),
            Some(path) => std::path::absolute(path).ok(),
            None => std::env::current_exe().ok(),
        };
        Run {
            project: ProjectIdentity::of(state, &view.project),
            view,
            is_anonymous,
            is_isolated: false,
            sentry: sentry.map(|path| path.as_os_str().as_bytes().to_vec()),
        }
    }

    pub(crate) fn isolated_if(self, is_isolated: bool) -> Run {
        Run { is_isolated, ..self }
    }

    pub(super) fn sentry(&self) -> Option<&Path> {
        self.sentry.as_deref().map(|path| Path::new(OsStr::from_bytes(path)))
    }

    /// Returns `None` if an earlier release ran the overlay, or a power cut took the file.
    pub(super) fn read(folder: &Path) -> Result<Option<Run>> {
        let (path, mut run) = (folder.join(FILE_NAME), None);
        if !path.exists() {
            return Ok(None);
        }
        let mut keep = |read| {
            run = Some(read);
            Some(())
        };
        match FORMAT.read(&path, 0, |payload| each_value(payload, &mut keep)) {
            Err(vfs::StoreError::NewerFormat { found, .. }) => {
                Err(Error::NewerFormat { path, version: found })
            }
            Err(vfs::StoreError::Io { source, .. }) => Err(source).at("read", path),
            _ => Ok(run),
        }
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut frames = Frames::default();
        frames.push(self);
        [FORMAT.header(), frames.take()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = include_bytes!("run-version-1");

    fn read(bytes: &[u8]) -> Result<Option<Run>> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE_NAME), bytes).unwrap();
        Run::read(folder.path())
    }

    #[test]
    fn version_1_reads_and_writes_back_the_same() {
        let run = read(VERSION_1).unwrap().unwrap();
        assert_eq!(run.view.project, Path::new("/tmp/usrun-run-1/project"));
        assert!(!run.view.is_visible("/tmp/usrun-run-1/project/key.pem"));
        assert_eq!(run.sentry(), Some(Path::new("/tmp/usrun-run-1/usrun")));
        assert_eq!(run.to_bytes(), VERSION_1);
    }

    #[test]
    fn a_newer_file_is_refused_and_a_cut_one_is_missing() {
        let newer = [&VERSION_1[..8], &[2, 0, 0, 0], &VERSION_1[12..]].concat();
        assert!(matches!(read(&newer), Err(Error::NewerFormat { version: 2, .. })));
        for length in [0, 5, 40] {
            assert_eq!(read(&VERSION_1[..length]).unwrap(), None);
        }
    }
}
