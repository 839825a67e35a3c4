//! Creating, starting, stopping, forking, committing and removing a tenant's sandboxes.
//!
//! Each public step runs as a task of its own, so a client that leaves cannot cut one in half.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;
use usrun::image::Image;
use usrun::spec::Key;
use usrun::{Changes, Command, CommitOptions, Error, Overlay, Report};

use super::record::Record;
use super::slot::{Activity, CountedProcess, Running, Slot, SlotGuard};
use super::{RegistryAuth, Tenant, WORKSPACE, blocking, new_id, projects};
use crate::server::config::NAME_RULE;
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant_config::{PulledImage, SandboxRequest};

pub(super) async fn uncancellable<T: Send + 'static>(
    step: impl Future<Output = Outcome<T>> + Send + 'static,
) -> Outcome<T> {
    tokio::spawn(step).await?
}

fn valid(name: String) -> Outcome<String> {
    Overlay::check_name(&name)
        .map_err(|_| Problem::invalid(format!("{name:?} is no name: {NAME_RULE}")))?;
    Ok(name)
}

impl Tenant {
    pub(in crate::server) fn project_path(&self, slot: &Slot) -> PathBuf {
        self.projects.path(&slot.record.project)
    }

    /// None until it first starts, and after a discard.
    pub(super) fn overlay(&self, slot: &Slot) -> Outcome<Option<Overlay>> {
        match self.state.overlay(&slot.name) {
            Err(Error::NoSuchOverlay(_)) => Ok(None),
            overlay => Ok(Some(overlay?)),
        }
    }

    pub(in crate::server) async fn create(
        self: Arc<Self>,
        name: Option<String>,
        project: Option<String>,
        template: Option<String>,
        request: SandboxRequest,
        auth: Option<RegistryAuth>,
    ) -> Outcome<Arc<Slot>> {
        let project = project.map(valid).transpose()?.unwrap_or_else(projects::unnamed);
        let template = template.map(|name| self.config.template(&name).map(PathBuf::from));
        let template = template.transpose()?;
        let name = valid(name.unwrap_or_else(new_id))?;
        let mut request = self.config.admit(request)?;
        if let Some(reference) =
            request.image.as_ref().filter(|it| !self.config.images.contains_key(*it))
        {
            let Image { id, working_folder, .. } = self.image(reference, auth).await?;
            request.pulled = Some(PulledImage { id, has_workdir: working_folder.is_some() });
        }
        let slot = Slot::new(name, Record::new(project, request));
        uncancellable(async move {
            self.check_storage().await?;
            let mut guard = slot.lock().await?;
            self.register(&slot)?;
            let made = async {
                let permit = self.running_permit()?;
                self.make_project(&slot, template).await?;
                self.records.write(&slot.name, &slot.record)?;
                self.start(&slot, &guard, permit).await
            };
            let made = made.await;
            self.keep_or_remove(made, &slot, &mut guard).await.map(|()| Arc::clone(&slot))
        })
        .await
    }

    /// Reserves the name, and counts the sandbox against the quota.
    fn register(&self, slot: &Arc<Slot>) -> Outcome<()> {
        self.check_not_draining()?;
        let mut slots = self.slots.lock();
        let name = &slot.name;
        let most = self.config.quota.sandboxes;
        if slots.contains_key(name) || self.records.has(name) || self.overlay(slot)?.is_some() {
            return Err(Problem::conflict(format!("the name {name} is taken; choose another")));
        } else if slots.len() >= most {
            return Err(Problem::quota(format!("you may have {most} sandboxes; delete one")));
        }
        slots.insert(name.clone(), Arc::clone(slot));
        Ok(())
    }

    async fn keep_or_remove(
        self: &Arc<Self>,
        made: Outcome<()>,
        slot: &Arc<Slot>,
        guard: &mut SlotGuard<'_>,
    ) -> Outcome<()> {
        match made {
            Ok(()) => self.records.sync_later(&slot.name),
            Err(_) => _ = self.remove(slot, guard).await,
        }
        self.is_storage_stale.store(true, Relaxed);
        made
    }

    async fn make_project(self: &Arc<Self>, slot: &Slot, template: Option<PathBuf>) -> Outcome<()> {
        let mut _guard = None;
        if slot.project().is_some() {
            _guard = Some(self.projects.mutex.lock().await);
            let most = self.config.quota.sandboxes;
            if self.project_path(slot).exists() {
                return Ok(());
            } else if self.projects.named()?.len() >= most {
                return Err(Problem::quota(format!("you may have {most} projects; delete one")));
            }
        }
        let tenant = Arc::clone(self);
        let project = slot.record.project.clone();
        blocking(move || Ok(tenant.projects.make(&project, template.as_deref())?)).await
    }

    async fn start(
        &self,
        slot: &Slot,
        _: &SlotGuard<'_>,
        permit: OwnedSemaphorePermit,
    ) -> Outcome<()> {
        let request = &slot.record.request;
        let mut builder = self.config.builder(request)?.state(self.state.clone()).name(&slot.name);
        let project = self.project_path(slot);
        // A second line of defence, since no commit can replace the project's folder. A symlink
        // here would make any folder of the host the project.
        if !project.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            return Err(Problem::conflict("its project is no longer a folder; delete the project"));
        }
        // Checkpoints and pauses reach it as a joining process would.
        builder = builder.working_folder(project).link_project(WORKSPACE).joinable();
        if request.ask && self.config.policy.is_on(Key::Ask) {
            let questions = Arc::clone(&slot.questions);
            builder = builder.ask(move |question| questions.add(question));
        }
        // Resuming a large overlay blocks on file I/O.
        let runtime = tokio::runtime::Handle::current();
        let sandbox = blocking(move || match runtime.block_on(builder.start()) {
            Err(error @ Error::BadOption(_)) => Err(Problem::conflict(error)),
            Err(error @ Error::Sandbox(_)) => Err(Problem::internal(error)),
            started => Ok(started?),
        });
        slot.set_running(Running { sandbox: sandbox.await?, since: Instant::now(), permit });
        Ok(())
    }

    /// Starts a command, and first the sandbox if that is stopped or its sentry has died.
    pub(in crate::server) async fn spawn(
        self: Arc<Self>,
        slot: Arc<Slot>,
        command: Command,
        permit: OwnedSemaphorePermit,
    ) -> Outcome<CountedProcess> {
        uncancellable(async move {
            let guard = slot.lock().await?;
            if slot.has_failed() {
                self.stop_locked(&slot, &guard).await;
            }
            if slot.uptime().is_none() {
                self.start(&slot, &guard, self.running_permit()?).await?;
            }
            self.is_storage_stale.store(true, Relaxed);
            let spawn = |running: &Running| Ok((running.kills(), running.sandbox.spawn(command)?));
            let ((kills, process), _activity) = slot.begin(permit, spawn)?;
            Ok(CountedProcess { process, kills, _activity })
        })
        .await
    }

    /// Connects to a TCP port inside.
    pub(in crate::server) async fn connect(
        &self,
        slot: &Arc<Slot>,
        port: u16,
    ) -> Outcome<(UnixStream, Activity)> {
        let (connecting, activity) =
            slot.begin(self.command_permit()?, |running| Ok(running.sandbox.connect(port)))?;
        let stream = connecting.await.map_err(|error| {
            Problem::conflict(format!("{error}; start a command that listens on port {port}"))
        })?;
        Ok((stream, activity))
    }

    /// Kills its processes and keeps its overlay.
    pub(super) async fn stop_locked(&self, slot: &Slot, _: &SlotGuard<'_>) {
        let Some(Running { sandbox, permit, .. }) = slot.take_running() else { return };
        let failure = sandbox.stop().await.failure;
        drop(permit);
        self.is_storage_stale.store(true, Relaxed);
        let record = Record { last_used: slot.last_used(), ..slot.record.clone() };
        for error in failure.into_iter().chain(self.records.write(&slot.name, &record).err()) {
            tracing::warn!(tenant = self.config.tenant, sandbox = slot.name, "{error}");
        }
    }

    pub(in crate::server) async fn stop(self: Arc<Self>, slot: Arc<Slot>) -> Outcome<()> {
        uncancellable(async move {
            self.stop_locked(&slot, &slot.lock().await?).await;
            Ok(())
        })
        .await
    }

    /// Locks a sandbox and stops it. Fails if a command is running.
    async fn lock_and_stop<'a>(&self, slot: &'a Slot) -> Outcome<SlotGuard<'a>> {
        let guard = slot.lock().await?;
        if slot.has_commands() {
            return Err(Problem::conflict(
                "commands are running; wait for them, or stop it first. A commit or a fork can \
                 also set keep_running",
            ));
        }
        slot.touch();
        self.stop_locked(slot, &guard).await;
        Ok(guard)
    }

    /// Locks a sandbox for work on its overlay, and stops it unless it `keeps_running`.
    pub(super) async fn lock_overlay<'a>(
        &self,
        slot: &'a Slot,
        keeps_running: bool,
    ) -> Outcome<SlotGuard<'a>> {
        if !keeps_running {
            return self.lock_and_stop(slot).await;
        }
        let guard = slot.lock().await?;
        slot.touch();
        if slot.has_failed() {
            self.stop_locked(slot, &guard).await;
        }
        Ok(guard)
    }

    pub(in crate::server) async fn changes(&self, slot: &Slot) -> Outcome<Changes> {
        let _guard = slot.lock().await?;
        slot.touch();
        match self.overlay(slot)? {
            Some(overlay) => blocking(move || Ok(overlay.changes()?)).await,
            None => Ok(Changes::none(self.project_path(slot))),
        }
    }

    /// With `held`, it also takes the project's files that a host would run unasked.
    pub(in crate::server) async fn commit(
        self: Arc<Self>,
        slot: Arc<Slot>,
        held: bool,
        force: bool,
        keeps_running: bool,
    ) -> Outcome<Report> {
        uncancellable(async move {
            let _guard = self.lock_overlay(&slot, keeps_running).await?;
            let Some(overlay) = self.overlay(&slot)? else { return Ok(Report::default()) };
            let is_running = slot.uptime().is_some();
            if is_running {
                // It commits a copy of the overlay.
                self.check_storage().await?;
            }
            // No other commit may change the project between the check and this one.
            let _projects = self.projects.mutex.lock().await;
            let state = self.state.clone();
            let committed = blocking(move || {
                let options = || {
                    let mut options = CommitOptions::default();
                    let changes = overlay.changes()?;
                    projects::check_committable(overlay.project(), changes.all())?;
                    (options.all, options.force) = (held && changes.touch_project(), force);
                    options.paths.extend(options.all.then(|| overlay.project().to_owned()));
                    Outcome::Ok(options)
                };
                let committed = match is_running {
                    true => overlay.pause()?.commit(&options()?, |_| {})?,
                    false => overlay.lock()?.commit_with_report(&options()?, |_| {})?,
                };
                // No route undoes a commit, and the replaced files would count as storage.
                _ = state.forget_commits_before(SystemTime::now());
                Ok(committed)
            });
            committed.await.inspect(|_| self.is_storage_stale.store(true, Relaxed))
        })
        .await
    }

    pub(in crate::server) async fn fork(
        self: Arc<Self>,
        slot: Arc<Slot>,
        name: Option<String>,
        keeps_running: bool,
    ) -> Outcome<Arc<Slot>> {
        let record = Record::new(slot.record.project.clone(), slot.record.request.clone());
        let copy = Slot::new(valid(name.unwrap_or_else(new_id))?, record);
        uncancellable(async move {
            self.is_storage_stale.store(true, Relaxed);
            self.refresh_storage().await?;
            self.check_storage().await?;
            // The newer sandbox is always locked before the older, so two forks cannot deadlock.
            let mut copy_guard = copy.lock().await?;
            self.register(&copy)?;
            let made = async {
                let _guard = self.lock_overlay(&slot, keeps_running).await?;
                self.records.write(&copy.name, &copy.record)?;
                let overlay = self.overlay(&slot)?;
                let name = copy.name.clone();
                let is_running = slot.uptime().is_some();
                let fork = move |overlay: Overlay| match is_running {
                    true => overlay.pause()?.fork(&name),
                    false => overlay.lock()?.fork(&name),
                };
                blocking(move || Ok(overlay.map(fork).transpose().map(drop)?)).await
            };
            let made = made.await;
            self.keep_or_remove(made, &copy, &mut copy_guard).await.map(|()| Arc::clone(&copy))
        })
        .await
    }

    async fn drop_overlay(&self, slot: &Slot, guard: &SlotGuard<'_>) -> Outcome<()> {
        self.stop_locked(slot, guard).await;
        let Some(overlay) = self.overlay(slot)? else { return Ok(()) };
        let dropped = blocking(move || Ok(overlay.lock()?.discard()?)).await;
        self.is_storage_stale.store(true, Relaxed);
        dropped
    }

    pub(in crate::server) async fn discard(self: Arc<Self>, slot: Arc<Slot>) -> Outcome<()> {
        uncancellable(
            async move { self.drop_overlay(&slot, &self.lock_and_stop(&slot).await?).await },
        )
        .await
    }

    pub(in crate::server) async fn delete(self: Arc<Self>, slot: Arc<Slot>) -> Outcome<()> {
        uncancellable(async move { self.remove(&slot, &mut slot.lock().await?).await }).await
    }

    pub(super) async fn remove(
        self: &Arc<Self>,
        slot: &Arc<Slot>,
        guard: &mut SlotGuard<'_>,
    ) -> Outcome<()> {
        self.drop_overlay(slot, guard).await?;
        self.records.remove(&slot.name)?;
        **guard = true;
        self.slots.lock().remove(&slot.name);
        self.jobs.lock().retain(|job| !Arc::ptr_eq(&job.slot, slot));
        if slot.project().is_none() && !self.uses(&slot.record.project) {
            self.remove_project(slot.record.project.clone()).await?;
        }
        Ok(())
    }

    fn uses(&self, project: &str) -> bool {
        self.slots.lock().values().any(|slot| slot.record.project == project)
    }

    async fn remove_project(self: &Arc<Self>, project: String) -> Outcome<()> {
        let tenant = Arc::clone(self);
        let removed = blocking(move || {
            tenant.projects.remove(&project)?;
            _ = tenant.state.forget_removed_projects(SystemTime::now());
            Ok(())
        });
        let removed = removed.await;
        self.is_storage_stale.store(true, Relaxed);
        removed
    }

    pub(in crate::server) async fn delete_project(self: Arc<Self>, name: String) -> Outcome<()> {
        uncancellable(async move {
            let _guard = self.projects.mutex.lock().await;
            if !self.projects.named()?.contains(&name) {
                return Err(Problem::not_found(format!("you have no project {name:?}")));
            } else if self.uses(&name) {
                return Err(Problem::conflict("sandboxes use this project; delete them first"));
            }
            self.remove_project(name).await
        })
        .await
    }
}
