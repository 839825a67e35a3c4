//! The folder where usrun keeps overlays between runs.
//!
//! ```text
//! overlays/NAME/lock           held by whoever runs or changes the overlay
//! overlays/NAME/overlay.json   its project and last command; without it the folder is debris
//! overlays/NAME/run            the view that its latest run was given
//! overlays/NAME/spec.json      the settings that it was made with
//! overlays/NAME/store/         the changes, in vfs's format
//! commits/                     what `undo` needs
//! images/                      the store of usrun-image
//! repositories/HASH            what git last said of a repository's `.env` files
//! touched-v1/                  the folders that commits have reached
//! scratch/                     folders for a moment's use
//! logs/TIME-NAME.jsonl         the audit log of each run, locked while it lasts
//! persisting/NAME              an overlay that may owe the host a `--persist` copy
//! reserve/                     space that is given up when the disk is full
//! ```

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::unistd::geteuid;

use crate::error::{Context, Error, Result};
pub(crate) use crate::folders::{make_private_folder, names_in};
use crate::overlay::{self, Overlay};
use crate::text::display;
use crate::{commits, persist};

/// No scratch folder is in use for longer.
const SCRATCH_LIFE: Duration = Duration::from_secs(3600);

/// A state folder: private to the user, and never visible to a guest.
#[derive(Clone, Debug)]
pub struct State {
    root: PathBuf,
    is_tenants: bool,
}

impl State {
    /// Opens `$USRUN_HOME`, by default `$XDG_STATE_HOME/usrun`, or a private temporary folder
    /// where that cannot be written.
    pub fn from_env() -> Result<State> {
        State::find().inspect(|state| crate::reserve::fill(&state.root))
    }

    fn find() -> Result<State> {
        if let Some(folder) = std::env::var_os("USRUN_HOME").filter(|value| !value.is_empty()) {
            return State::open(folder);
        }
        let usual = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(home()?.join(".local/state")));
        match usual.map(|folder| State::open(folder.join("usrun"))) {
            Some(Ok(state)) => return Ok(state),
            Some(Err(error)) => tracing::debug!(%error, "keeping state in a temporary folder"),
            None => {}
        }
        let folder = std::env::temp_dir().join(format!("usrun-{}", geteuid()));
        if folder.is_symlink() {
            return Err(Error::UnfitState { path: folder, problem: "it is a symlink" });
        }
        State::open(folder)
    }

    /// Opens the state folder at `path`, making it if need be.
    pub fn open(path: impl AsRef<Path>) -> Result<State> {
        let path = path.as_ref();
        make_private_folder(path)?;
        let root = path.canonicalize().at("open", path)?;
        let metadata = root.metadata().at("open", path)?;
        let unfit = |problem| Err(Error::UnfitState { path: path.to_owned(), problem });
        if metadata.uid() != geteuid().as_raw() {
            return unfit("it belongs to another user");
        } else if metadata.mode() & 0o002 != 0 {
            return unfit("other users can write to it");
        }
        let state = State { root, is_tenants: false };
        make_private_folder(&state.overlays_folder())?;
        Ok(state)
    }

    /// Marks the folder as that of a server's tenant, all of whose overlays are anonymous.
    pub fn of_tenant(self) -> State {
        State { is_tenants: true, ..self }
    }

    pub(crate) fn is_tenants(&self) -> bool {
        self.is_tenants
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Finishes what a killed usrun left undone: a commit or an undo, and the last copy of
    /// persisted paths. Returns a line of inert text for each thing that it did.
    pub fn recover(&self) -> Result<Vec<String>> {
        let commit = commits::recover(self)?;
        crate::sandbox::remove_copies(self)?;
        let describe = |path| format!("persisted {} for a run that was killed", display(path));
        Ok(commit.into_iter().chain(persist::recover(self)?.into_iter().map(describe)).collect())
    }

    /// The overlay of this name.
    pub fn overlay(&self, name: &str) -> Result<Overlay> {
        Overlay::read(self, name)?.ok_or_else(|| Error::NoSuchOverlay(name.to_owned()))
    }

    /// Removes the overlay of this name with all its changes, even if it is too damaged to open.
    pub fn remove_overlay(&self, name: &str) -> Result<()> {
        overlay::Claim::take(self, name)?.remove()
    }

    /// Forgets how to undo the commits made before `time`, and returns their number.
    pub fn forget_commits_before(&self, time: SystemTime) -> Result<usize> {
        commits::forget_before(self, time)
    }

    /// All overlays, the most recently used first. One that cannot be read is logged and left out.
    pub fn overlays(&self) -> Result<Vec<Overlay>> {
        let mut overlays = Vec::new();
        for name in self.overlay_names()? {
            match Overlay::read(self, &name) {
                Ok(overlay) => overlays.extend(overlay),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        overlays.sort_by_key(|overlay| std::cmp::Reverse(overlay.last_used()));
        Ok(overlays)
    }

    /// The names of the overlays' folders, debris included.
    pub(crate) fn overlay_names(&self) -> Result<Vec<String>> {
        let mut names = names_in(&self.overlays_folder())?;
        names.retain(|name| overlay::check_name(name).is_ok());
        Ok(names)
    }

    /// Removes the scratch folders that killed processes left.
    pub(crate) fn remove_scratch_before(&self, limit: SystemTime) -> Result<()> {
        let (folder, limit) =
            (self.root.join("scratch"), limit.min(SystemTime::now() - SCRATCH_LIFE));
        for path in names_in(&folder)?.into_iter().map(|name| folder.join(name)) {
            if path.metadata().and_then(|found| found.modified()).is_ok_and(|time| time < limit) {
                review::remove(&path)?;
            }
        }
        Ok(())
    }

    pub(crate) fn overlays_folder(&self) -> PathBuf {
        self.root.join("overlays")
    }
}

/// A folder in the state folder, which is removed when this is dropped.
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub(crate) fn new(state: &State) -> std::io::Result<Scratch> {
        let path = state.root.join("scratch").join(fastrand::u64(..).to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map(|()| Scratch(path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = review::remove(&self.0);
    }
}

/// A file name that stands for `path`.
pub(crate) fn hashed_name(path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes();
    crate::text::hex(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

/// The user's home folder.
pub(crate) fn home() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute())
}
