//! Starts a tenant's worker, keeps it alive, and passes requests to it.
//!
//! A worker's standard output is its listening socket, and its standard input a pipe that carries
//! its [`TenantConfig`](crate::server::tenant_config::TenantConfig) and later a line that tells it
//! to drain. When that pipe closes, for whatever reason, it exits.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response};
use hyper_util::rt::TokioIo;
use nix::unistd::geteuid;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinHandle;
use usrun::text::display;
use usrun::{Context, Error, Result};

use super::metrics::RequestStats;
use crate::folders::{make_private_folder, names_in};
use crate::lock::Lock;
use crate::server::api::TenantInfo;
use crate::server::config::Account;
use crate::server::problem::{Outcome, Problem};

const RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_INFO_SIZE: usize = 4 << 20;

/// The server's state folder, locked.
pub(super) struct StateDir {
    _lock: Lock,
    /// Sockets are named through this, since their paths may be too long for an address.
    run: File,
    sockets: usize,
    /// None unless the server is root.
    next_uid: Option<u32>,
}

impl StateDir {
    pub(super) fn lock(state: &Path, first_uid: u32) -> Result<StateDir> {
        let tenants = state.join("tenants");
        let run = state.join("run");
        let is_root = geteuid().is_root();
        let mode = if is_root { 0o711 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(&tenants).at("create", &tenants)?;
        make_private_folder(&run)?;
        for (folder, mode) in [(&tenants, mode), (&run, 0o700)] {
            if folder.symlink_metadata().at("inspect", folder)?.uid() != geteuid().as_raw() {
                let path = display(folder);
                let problem = format!("{path} belongs to another user; start the server as them");
                return Err(Error::BadOption(problem));
            }
            fs::set_permissions(folder, Permissions::from_mode(mode)).at("protect", folder)?;
        }
        let lock = Lock::try_take(&state.join("lock")).at("lock", state)?.ok_or_else(|| {
            Error::BadOption(format!("another server uses {}; give each its own", display(state)))
        })?;
        // Start above every uid in use, also those of removed tenants whose files are still there.
        let mut next_uid = first_uid;
        for name in names_in(&tenants)? {
            next_uid = next_uid.max(owner(&tenants.join(name))?.saturating_add(1));
        }
        let run = File::open(&run).at("open", &run)?;
        Ok(StateDir { _lock: lock, run, sockets: 0, next_uid: is_root.then_some(next_uid) })
    }

    /// Makes a tenant's folder. Under root, its owner is the tenant's uid from then on.
    fn make_tenant_folder(&mut self, folder: &Path) -> Result<Option<u32>> {
        make_private_folder(folder)?;
        let Some(next_uid) = &mut self.next_uid else { return Ok(None) };
        if owner(folder)? == 0 {
            let uid = Some(*next_uid);
            std::os::unix::fs::lchown(folder, uid, uid).map_err(|error| {
                Error::BadOption(format!(
                    "cannot give {} to uid {next_uid}: {error}; set first_uid to one that this \
                     host or container has",
                    display(folder)
                ))
            })?;
            *next_uid = next_uid.saturating_add(1);
        }
        owner(folder).map(Some)
    }

    fn bind(&mut self) -> Result<(UnixListener, PathBuf)> {
        self.sockets += 1;
        let path =
            PathBuf::from(format!("/proc/self/fd/{}/{}", self.run.as_raw_fd(), self.sockets));
        _ = fs::remove_file(&path);
        Ok((UnixListener::bind(&path).to("make a worker's socket")?, path))
    }
}

fn owner(path: &Path) -> Result<u32> {
    Ok(path.symlink_metadata().at("inspect", path)?.uid())
}

pub(super) struct Worker {
    pub(super) account: Account,
    pub(super) requests: Arc<Semaphore>,
    pub(super) stats: RequestStats,
    pub(super) restarts: AtomicU64,
    uid: Option<u32>,
    /// It outlasts the process, so that a connection made during a restart waits.
    listener: UnixListener,
    address: PathBuf,
    is_up: AtomicBool,
}

impl Worker {
    /// Returns once it answers, with a task that ends when it has drained.
    pub(super) async fn start(
        state_dir: &mut StateDir,
        account: Account,
        draining: watch::Receiver<bool>,
    ) -> Result<(Arc<Worker>, JoinHandle<()>)> {
        let (listener, address) = state_dir.bind()?;
        let worker = Arc::new(Worker {
            requests: Arc::new(Semaphore::new(account.max_requests)),
            stats: RequestStats::default(),
            restarts: AtomicU64::new(0),
            uid: state_dir.make_tenant_folder(&account.config.folder)?,
            listener,
            address,
            is_up: AtomicBool::new(true),
            account,
        });
        let (mut child, pipe) = worker.launch().await?;
        let is_ready = tokio::select! {
            info = worker.info() => info.is_some(),
            _ = child.wait() => false,
        };
        if !is_ready {
            return Err(Error::BadOption(format!("the worker of {} did not start", worker.name())));
        }
        Ok((Arc::clone(&worker), tokio::spawn(worker.supervise((child, pipe), draining))))
    }

    pub(super) fn name(&self) -> &str {
        &self.account.config.tenant
    }

    async fn launch(&self) -> Result<(Child, ChildStdin)> {
        let socket = OwnedFd::from(self.listener.try_clone().to("pass a worker its socket")?);
        let mut command = Command::new("/proc/self/exe");
        command.arg0("usrun").args(["serve", "--worker", self.name()]);
        command.env_clear().envs(&self.account.variables);
        // In a group of its own, so that only the front hears a terminal's Ctrl-C.
        command.current_dir("/").process_group(0).stdin(Stdio::piped()).stdout(socket);
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        let mut child =
            command.spawn().to("start a worker, whose uid must be able to run usrun")?;
        let mut pipe = child.stdin.take().expect("it was piped");
        let mut config =
            serde_json::to_vec(&self.account.config).to("write a tenant's configuration")?;
        config.push(b'\n');
        pipe.write_all(&config).await.to("tell a worker its configuration")?;
        Ok((child, pipe))
    }

    async fn supervise(
        self: Arc<Self>,
        (mut child, mut pipe): (Child, ChildStdin),
        mut draining: watch::Receiver<bool>,
    ) {
        while !*draining.borrow() {
            let status = tokio::select! {
                status = child.wait() => status,
                _ = draining.changed() => break,
            };
            self.is_up.store(false, Relaxed);
            tracing::warn!(tenant = self.name(), ?status, "a worker ended, and is started again");
            tokio::time::sleep(RESTART_DELAY).await;
            match self.launch().await {
                Ok(launched) => (child, pipe) = launched,
                Err(error) => tracing::warn!(tenant = self.name(), "{error}"),
            }
            self.restarts.fetch_add(1, Relaxed);
            self.is_up.store(true, Relaxed);
        }
        _ = pipe.write_all(b"drain\n").await;
        _ = child.wait().await;
        self.is_up.store(false, Relaxed);
    }

    /// `permit` is held until the response has been passed on or abandoned.
    pub(super) async fn send(
        &self,
        request: Request<Body>,
        permit: Option<Arc<OwnedSemaphorePermit>>,
    ) -> Outcome<Response<Body>> {
        let gone = || Problem::unavailable("the tenant's worker is not running; try again");
        if !self.is_up.load(Relaxed) {
            return Err(gone());
        }
        let stream = UnixStream::connect(&self.address).await.map_err(|_| gone())?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(|_| gone())?;
        tokio::spawn(async move {
            _ = connection.with_upgrades().await;
            drop(permit);
        });
        match sender.send_request(request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) if error.is_user() => Err(Problem::invalid("the request's body broke off")),
            Err(_) => Err(gone()),
        }
    }

    pub(super) async fn info(&self) -> Option<TenantInfo> {
        let request = Request::get("/v1/tenant").body(Body::empty()).ok()?;
        let body = self.send(request, None).await.ok()?.into_body();
        serde_json::from_slice(&axum::body::to_bytes(body, MAX_INFO_SIZE).await.ok()?).ok()
    }
}
