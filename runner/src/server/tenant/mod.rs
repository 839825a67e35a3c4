//! One tenant's sandboxes, in the worker process that serves that tenant alone.
//!
//! ```text
//! lock                  held by the worker
//! sandboxes/NAME.json   a sandbox's record
//! projects/NAME/        what sandboxes start from and commit to
//! state/                the library's state folder: an overlay for each sandbox, images and logs
//! ```
//!
//! Lock order: a sandbox's lock, then the projects' lock; that of pulls, then that of measuring.
//! The other locks are leaves.

mod history;
mod images;
mod job;
mod lifecycle;
mod maintenance;
mod output;
mod process;
mod projects;
mod record;
mod slot;
mod terminal;
mod uploads;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use usrun::host::tree_size;
use usrun::text::size;
use usrun::{Context, Result, State};

pub(super) use self::images::RegistryAuth;
pub(super) use self::job::{Job, Options as JobOptions};
pub(super) use self::output::{Ending, Next, Overflow, Stream};
pub(crate) use self::process::run_worker;
use self::projects::Projects;
use self::record::Records;
pub(super) use self::slot::{CountedProcess, Slot};
pub(super) use self::terminal::TerminalSize;
pub(super) use self::uploads::UploadSpace;
use super::problem::{Outcome, Problem};
use super::tenant_config::{Amounts, TenantConfig};
use crate::folders::{make_private_folder, names_in};
use crate::lock::Lock;

/// Where every sandbox has its project, by a symlink.
pub(super) const WORKSPACE: &str = "/workspace";
/// How many commands that have ended can still be looked up.
const MAX_ENDED_JOBS: usize = 128;

pub(super) struct Tenant {
    pub(super) config: TenantConfig,
    pub(super) state: State,
    pub(super) projects: Projects,
    records: Records,
    slots: Mutex<BTreeMap<String, Arc<Slot>>>,
    /// The oldest first.
    jobs: Mutex<VecDeque<Arc<Job>>>,
    running: Arc<Semaphore>,
    commands: Arc<Semaphore>,
    /// As last measured.
    storage: AtomicU64,
    /// Whether anything has run or been removed since.
    is_storage_stale: AtomicBool,
    /// The bytes of uploads that are under way, which no measurement finds.
    uploading: AtomicU64,
    /// Held while an archive is unpacked to a scratch file, whose size is not known before.
    pub(super) unpacking: tokio::sync::Mutex<()>,
    measuring: tokio::sync::Mutex<()>,
    pulling: tokio::sync::Mutex<()>,
    is_draining: AtomicBool,
    _lock: Lock,
}

/// Runs file work off the event loop.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await?
}

/// A name that will not come up again, also after a restart.
fn new_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl Tenant {
    /// Finds every sandbox of an earlier server again, stopped.
    fn open(config: TenantConfig) -> Result<Tenant> {
        let folder = &config.folder;
        let reach = "reach the state folder, whose parents every tenant must be able to enter, at";
        folder.metadata().at(reach, folder)?;
        // A killed server's worker may still be on its way out.
        let lock = Lock::take(&folder.join("lock")).at("lock", folder)?;
        let state = State::open(folder.join("state"))?.of_tenant();
        if let Err(error) = state.recover() {
            tracing::warn!("cannot finish an interrupted commit: {error}");
        }
        let records = Records::open(folder.join("sandboxes"))?;
        let projects = Projects::open(folder.join("projects"))?;
        let (found, is_complete) = records.all()?;
        if is_complete {
            projects.remove_unnamed(|name| found.values().any(|record| record.project == name))?;
        }
        let slots = found.into_iter().map(|(name, record)| (name.clone(), Slot::new(name, record)));
        Ok(Tenant {
            slots: Mutex::new(slots.collect()),
            jobs: Mutex::default(),
            running: Arc::new(Semaphore::new(config.quota.running)),
            commands: Arc::new(Semaphore::new(config.quota.commands)),
            storage: AtomicU64::new(0),
            is_storage_stale: AtomicBool::new(true),
            uploading: AtomicU64::new(0),
            unpacking: Default::default(),
            measuring: Default::default(),
            pulling: Default::default(),
            is_draining: AtomicBool::new(false),
            _lock: lock,
            config,
            state,
            projects,
            records,
        })
    }

    pub(super) fn slot(&self, name: &str) -> Outcome<Arc<Slot>> {
        self.slots.lock().get(name).cloned().ok_or_else(|| Slot::missing(name))
    }

    pub(super) fn slots(&self) -> Vec<Arc<Slot>> {
        self.slots.lock().values().cloned().collect()
    }

    pub(super) fn jobs_of(&self, slot: &Arc<Slot>) -> Vec<Arc<Job>> {
        self.jobs.lock().iter().filter(|job| Arc::ptr_eq(&job.slot, slot)).cloned().collect()
    }

    fn add_job(&self, job: Arc<Job>) {
        let mut jobs = self.jobs.lock();
        let ended = jobs.iter().filter(|job| job.output.ending().is_some()).count();
        if ended >= MAX_ENDED_JOBS
            && let Some(oldest) = jobs.iter().position(|job| job.output.ending().is_some())
        {
            jobs.remove(oldest);
        }
        jobs.push_back(job);
    }

    pub(super) fn forget_job(&self, job: &Job) {
        self.jobs.lock().retain(|other| other.id != job.id);
    }

    pub(super) fn usage(&self) -> Amounts {
        let quota = self.config.quota;
        Amounts {
            sandboxes: self.slots.lock().len(),
            running: quota.running - self.running.available_permits(),
            commands: quota.commands - self.commands.available_permits(),
            storage: self.storage.load(Relaxed),
        }
    }

    fn check_not_draining(&self) -> Outcome<()> {
        if self.is_draining.load(Relaxed) { Err(Problem::draining()) } else { Ok(()) }
    }

    /// The right to one more command, file operation or connection.
    pub(super) fn command_permit(&self) -> Outcome<OwnedSemaphorePermit> {
        Arc::clone(&self.commands).try_acquire_owned().map_err(|_| {
            let most = self.config.quota.commands;
            Problem::quota(format!("all {most} of your commands are running; let one end"))
        })
    }

    fn running_permit(&self) -> Outcome<OwnedSemaphorePermit> {
        self.check_not_draining()?;
        Arc::clone(&self.running).try_acquire_owned().map_err(|_| {
            let most = self.config.quota.running;
            Problem::quota(format!("you may run {most} sandboxes at once; stop or delete one"))
        })
    }

    /// The bytes stored, measured again if anything has changed since the last measurement.
    async fn refresh_storage(&self) -> Outcome<u64> {
        let _guard = self.measuring.lock().await;
        if self.is_storage_stale.swap(false, Relaxed) {
            let folder = self.config.folder.clone();
            let state = self.state.clone();
            let size = move || {
                // The files of images are hard links, which a walk would count more than once.
                let names = names_in(state.path())?.into_iter().filter(|name| name != "images");
                let parts = names.map(|name| state.path().join(name));
                let mut parts =
                    parts.chain(["projects", "sandboxes"].map(|name| folder.join(name)));
                parts.try_fold(state.images().size(), |sum, part| Ok(sum + tree_size(&part)?))
            };
            self.storage.store(blocking(size).await?, Relaxed);
        }
        Ok(self.storage.load(Relaxed))
    }

    /// Goes by the last measurement, but refreshes that before it refuses.
    pub(super) async fn check_storage(&self) -> Outcome<()> {
        let most = self.config.quota.storage;
        let mut used = self.storage.load(Relaxed);
        if used > most {
            used = self.refresh_storage().await?;
        }
        if used <= most {
            return Ok(());
        }
        Err(Problem::quota(format!(
            "you store {}, and may store {}; discard changes, or delete sandboxes, projects or images",
            size(used),
            size(most)
        )))
    }

    /// A file with no name, opened to write and to read.
    pub(super) fn scratch_file(&self) -> Result<(File, File)> {
        let folder = self.config.folder.join("uploads");
        make_private_folder(&folder)?;
        let path = folder.join(new_id());
        let ends = File::create_new(&path).and_then(|writer| Ok((writer, File::open(&path)?)));
        _ = std::fs::remove_file(&path);
        ends.at("create", path)
    }
}
