//! Named overlays in the state folder: finding, locking, creating and removing them.

mod identity;
mod metadata;
mod name;
mod rebuild;
mod run;
mod spec;

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

pub use self::metadata::Bytes;
pub(crate) use self::metadata::Metadata;
pub(crate) use self::name::check_name;
pub(crate) use self::run::Run;
use crate::error::{Context, Error, Result};
use crate::lock::Lock;
use crate::state::{self, State};

const LOCK_NAME: &str = "lock";
const STORE_NAME: &str = "store";

/// How long a lock may take to come free: a killed run's sentry holds it while it winds down.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// The changes of earlier runs, kept under a name. It can be read while a sandbox uses it.
#[derive(Clone, Debug)]
pub struct Overlay {
    state: State,
    name: String,
    metadata: Metadata,
}

impl Overlay {
    pub(crate) fn read(state: &State, name: &str) -> Result<Option<Overlay>> {
        check_name(name)?;
        let folder = state.overlays_folder().join(name);
        let metadata = match Metadata::read(&folder) {
            // A power cut can leave the file empty.
            Err(Error::Damaged { path, problem }) => {
                let problem =
                    format!("{problem}; run usrun in the overlay's project, or discard it");
                Some(rebuild::metadata(&folder)?.ok_or(Error::Damaged { path, problem })?)
            }
            metadata => metadata?,
        };
        Ok(metadata.map(|metadata| Overlay { state: state.clone(), name: name.into(), metadata }))
    }

    /// Fails unless an overlay can have this name.
    pub fn check_name(name: &str) -> Result<()> {
        check_name(name)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The folder whose changes a commit applies.
    pub fn project(&self) -> &Path {
        Path::new(&self.metadata.project.0)
    }

    /// The image that it lies over, in place of the host's tree.
    pub fn rootfs(&self) -> Option<&Path> {
        self.metadata.rootfs.as_ref().map(|image| Path::new(&image.0))
    }

    /// Whether it has a copy of the project, so that the host's later edits do not show in it.
    pub fn is_isolated(&self) -> bool {
        self.metadata.run.as_ref().is_some_and(|run| run.is_isolated)
    }

    /// The last command run in it.
    pub fn command(&self) -> impl Iterator<Item = &OsStr> {
        self.metadata.command.iter().map(|word| &*word.0)
    }

    /// Where its last command started.
    pub fn working_folder(&self) -> &Path {
        self.metadata.folder.as_ref().map_or(self.project(), |folder| Path::new(&folder.0))
    }

    /// When it was made.
    pub fn created(&self) -> SystemTime {
        self.metadata.created
    }

    /// When its last run started.
    pub fn last_used(&self) -> SystemTime {
        self.metadata.last_used
    }

    /// Whether a sandbox or another command holds it now.
    pub fn is_busy(&self) -> bool {
        Lock::is_taken(&self.folder().join(LOCK_NAME))
    }

    /// Takes the overlay for changing it.
    pub fn lock(&self) -> Result<LockedOverlay> {
        let claim = Claim::take(&self.state, &self.name)?;
        match Overlay::read(&self.state, &self.name)? {
            Some(overlay) => Ok(LockedOverlay { overlay, lock: claim.lock }),
            None => claim.remove().and(Err(Error::NoSuchOverlay(self.name.clone()))),
        }
    }

    /// The bytes that it takes on disk.
    pub fn size(&self) -> Result<u64> {
        Ok(if self.store().exists() { review::size(&self.store())? } else { 0 })
    }

    /// How many of those bytes are earlier versions of files, for its checkpoints.
    pub fn history_size(&self) -> Result<u64> {
        Ok(if self.store().exists() { review::history::size(&self.store())? } else { 0 })
    }

    /// Nothing may change the store meanwhile. Without a name, one is made up.
    pub(crate) fn copy_to(
        &self,
        name: Option<&str>,
        copy: impl FnOnce(&Path, &vfs::View, &Path) -> Result<(), review::Error>,
    ) -> Result<LockedOverlay> {
        let view = self.view()?;
        let claim = Claim::take_new(&self.state, name, self.project())?;
        if self.store().exists()
            && let Err(error) = copy(&self.store(), &view, &claim.folder.join(STORE_NAME))
        {
            return claim.remove().and(Err(error.into()));
        }
        let mut metadata = Metadata::new(self.project(), self.rootfs());
        metadata.command.clone_from(&self.metadata.command);
        metadata.folder.clone_from(&self.metadata.folder);
        metadata.run.clone_from(&self.metadata.run);
        metadata.branch.clone_from(&self.metadata.branch);
        metadata.spec.clone_from(&self.metadata.spec);
        claim.fill(&self.state, metadata)
    }

    /// What its latest run was given to see, by the runner's own records.
    pub(crate) fn view(&self) -> Result<vfs::View> {
        self.metadata.run.as_ref().map_or_else(|| rebuild::view(self), |run| Ok(run.view.clone()))
    }

    /// Whether it is a service's, so that its project is a client's and not the user's. Earlier
    /// releases did not record that.
    pub(crate) fn is_anonymous(&self) -> Option<bool> {
        let recorded = self.metadata.run.as_ref().map(|run| run.is_anonymous);
        recorded.or(self.state.is_tenants().then_some(true))
    }

    /// The program that served as its latest run's sentry. It may be gone by now.
    pub(crate) fn sentry(&self) -> Option<&Path> {
        self.metadata.run.as_ref()?.sentry()
    }

    /// Makes its records outlast a power cut, without waiting for that.
    pub(crate) fn sync_records(&self) {
        let folder = self.folder();
        _ = crate::threads::spawn("sync", move || Metadata::sync(&folder));
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    pub(crate) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.state.overlays_folder().join(&self.name)
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.folder().join(STORE_NAME)
    }
}

/// An overlay that nothing else runs or changes.
#[derive(Debug)]
pub struct LockedOverlay {
    overlay: Overlay,
    pub(crate) lock: Lock,
}

impl Deref for LockedOverlay {
    type Target = Overlay;

    fn deref(&self) -> &Overlay {
        &self.overlay
    }
}

impl LockedOverlay {
    /// Makes an empty overlay, under `name` or under one made up from the project's.
    pub(crate) fn create(
        state: &State,
        name: Option<&str>,
        metadata: Metadata,
    ) -> Result<LockedOverlay> {
        let claim = Claim::take_new(state, name, Path::new(&metadata.project.0))?;
        claim.fill(state, metadata)
    }

    /// Changes what is recorded about the overlay.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut Metadata)) -> Result<()> {
        change(&mut self.overlay.metadata);
        self.overlay.metadata.write(&self.overlay.folder())
    }

    /// Copies the overlay to a new name, sharing disk blocks where the filesystem can.
    pub fn fork(&self, name: &str) -> Result<LockedOverlay> {
        self.copy_to(Some(name), review::fork)
    }

    /// Copies all that can still be read of an overlay whose journal is damaged. Also returns the
    /// content files whose names were lost, which stay in this overlay.
    pub fn salvage(&self, name: &str) -> Result<(LockedOverlay, Vec<PathBuf>)> {
        let mut unnamed = Vec::new();
        let copy = self.copy_to(Some(name), |store, view, new_store| {
            review::salvage(store, view, new_store).map(|files| unnamed = files)
        })?;
        Ok((copy, unnamed))
    }

    /// Shrinks what the overlay stores, if that is worth the time.
    pub fn compact(&self) -> Result<()> {
        if self.store().exists() {
            review::compact(&self.store(), &self.view()?, Some(self.git_launcher()))?;
        }
        Ok(())
    }

    /// Removes the overlay with all its changes.
    pub fn discard(self) -> Result<()> {
        Claim { folder: self.folder(), name: self.overlay.name, lock: self.lock }.remove()
    }
}

/// A name whose lock is held, whether or not an overlay has it.
pub(crate) struct Claim {
    name: String,
    folder: PathBuf,
    lock: Lock,
}

impl Claim {
    pub(crate) fn take(state: &State, name: &str) -> Result<Claim> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match Claim::try_take(state, name)? {
                Some(claim) => return Ok(claim),
                None if Instant::now() >= deadline => return Err(Error::Busy(name.to_owned())),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    pub(crate) fn try_take(state: &State, name: &str) -> Result<Option<Claim>> {
        check_name(name)?;
        crate::reserve::release(state.path());
        let folder = state.overlays_folder().join(name);
        state::make_private_folder(&folder)?;
        match Lock::try_take(&folder.join(LOCK_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            lock => {
                Ok(lock.at("lock", &folder)?.map(|lock| Claim { name: name.into(), folder, lock }))
            }
        }
    }

    fn take_new(state: &State, name: Option<&str>, project: &Path) -> Result<Claim> {
        name.map_or_else(|| Claim::take_any(state, project), |name| Claim::take_unused(state, name))
    }

    fn take_unused(state: &State, name: &str) -> Result<Claim> {
        let is_used = || state.overlays_folder().join(name).join(metadata::FILE_NAME).exists();
        match Claim::take(state, name) {
            Ok(_) | Err(Error::Busy(_)) if is_used() => Err(Error::NameTaken(name.to_owned())),
            claim => claim?.emptied(),
        }
    }

    fn take_any(state: &State, project: &Path) -> Result<Claim> {
        loop {
            let name = name::make_up(project);
            if !state.overlays_folder().join(&name).exists()
                && let Some(claim) = Claim::try_take(state, &name)?
                && !claim.has_overlay()
            {
                return Ok(claim);
            }
        }
    }

    pub(crate) fn has_overlay(&self) -> bool {
        self.folder.join(metadata::FILE_NAME).exists()
    }

    fn fill(self, state: &State, metadata: Metadata) -> Result<LockedOverlay> {
        metadata.write(&self.folder)?;
        let overlay = Overlay { state: state.clone(), name: self.name, metadata };
        Ok(LockedOverlay { overlay, lock: self.lock })
    }

    /// Removes all but the lock. The metadata goes first, so that an interruption leaves debris
    /// and not half an overlay.
    fn emptied(self) -> Result<Claim> {
        Metadata::remove(&self.folder)?;
        for name in state::names_in(&self.folder)?.iter().filter(|name| *name != LOCK_NAME) {
            let path = self.folder.join(name);
            if path.is_dir() {
                review::remove(&path)?;
            } else {
                std::fs::remove_file(&path).at("remove", &path)?;
            }
        }
        Ok(self)
    }

    pub(crate) fn remove(self) -> Result<()> {
        let claim = self.emptied()?;
        std::fs::remove_file(claim.folder.join(LOCK_NAME)).at("remove", &claim.folder)?;
        match std::fs::remove_dir(&claim.folder) {
            // Another run has claimed the name already.
            Err(error)
                if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound) =>
            {
                Ok(())
            }
            result => result.at("remove", &claim.folder),
        }
    }
}
