//! The runner's half of the usrun sandbox's network. The [`Gateway`] applies the [`Policy`], looks
//! names up, dials, and hands connected sockets to the stack in the sentry.
//!
//! Owns one thread with a tokio runtime, started by the first request or by a published port.
//! Each request is a task of its own, so a slow host delays no other. Its locks are leaves.

mod capture;
mod dial;
mod dns;
mod hosts;
mod intercept;
mod listeners;
mod names;
mod observer;
mod policy;
mod proxy;
mod refusals;
mod resolver;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use tokio::runtime;
use tokio::sync::{RwLock, oneshot};

use self::capture::Capture;
pub use self::intercept::{Flow, Interceptor, RefusalSink};
pub use self::observer::{Activity, Observer, Verdict};
pub use self::policy::{HostEntry, Policy, Publication, Rule, RuleError, is_public};
pub use self::proxy::{Proxies, ProxyError};
pub use self::refusals::{Reason, Refusal, Refusals, authority};
use netstack::{Config, DRAIN_TIMEOUT, FromGateway, ToGateway};

/// The most lookups that run at once, each on a thread of its own.
const MAX_LOOKUPS: usize = 32;
/// From this many tasks on, descriptors could run short.
const MANY_TASKS: usize = 128;

/// Why the gateway could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GatewayError {
    /// A port of the host could not be bound.
    #[error("cannot publish {0}: {1}; choose another port of the host")]
    Publish(SocketAddr, io::Error),
    /// The capture file could not be written.
    #[error("cannot write the packet capture {path}: {1}", path = .0.display())]
    Capture(PathBuf, io::Error),
    /// The host has no room for the thread or its descriptors.
    #[error("cannot start the gateway: {0}")]
    Start(io::Error),
}

/// A gateway's settings. The default lets nothing out and nothing in.
#[derive(Debug, Default)]
pub struct Settings {
    /// What may pass.
    pub policy: Policy,
    /// Where the guest's packets are written.
    pub capture: Option<PathBuf>,
    /// The name server to ask in place of the host's resolver.
    pub name_server: Option<SocketAddr>,
    /// Who relays the connections to some hosts.
    pub interceptor: Option<Arc<dyn Interceptor>>,
    /// The host's proxies.
    pub proxies: Proxies,
    /// Whether the addresses that stand for names look public.
    pub public_addresses: bool,
}

/// What the tasks share.
struct Shared {
    policy: Mutex<Arc<Policy>>,
    interceptor: Option<Arc<dyn Interceptor>>,
    proxies: Proxies,
    /// The host's name, which inside stands for the guest.
    own_name: String,
    names: Mutex<names::Names>,
    listeners: Mutex<listeners::Listeners>,
    resolver: resolver::Resolver,
    refusals: Mutex<Refusals>,
    observer: OnceLock<Box<dyn Observer>>,
    /// Read-locked by each relay while the guest's stream has not ended, so that the end of the
    /// run can wait for their last bytes.
    relaying: Arc<RwLock<()>>,
    sender: Box<dyn Fn(FromGateway, Option<OwnedFd>) + Send + Sync>,
}

impl Shared {
    fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.lock())
    }

    fn answer(&self, id: u64, outcome: io::Result<(Option<OwnedFd>, Option<String>)>) {
        match outcome {
            Ok((fd, site)) => (self.sender)(FromGateway::Connected { id, site }, fd),
            Err(error) => self.fail(id, &error),
        }
    }

    fn fail(&self, id: u64, error: &io::Error) {
        let errno = error.raw_os_error().unwrap_or(Errno::EHOSTUNREACH as i32);
        (self.sender)(FromGateway::Failed { id, errno }, None);
    }

    /// Records a refusal, and gives the error that the guest sees for it.
    fn refuse(&self, host: &str, port: Option<u16>, reason: Reason) -> io::Error {
        tracing::debug!(host, port, ?reason, "refused");
        let refusal = Refusal { host: host.to_owned(), port, reason };
        self.note(Activity::Refused(&refusal));
        self.refusals.lock().add(refusal);
        Errno::ECONNREFUSED.into()
    }
}

struct Worker {
    runtime: runtime::Handle,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

/// The gateway of one sandbox. Dropping it closes its ports and ends its work.
pub struct Gateway {
    shared: Arc<Shared>,
    capture: Option<Mutex<Capture>>,
    worker: Mutex<Option<Worker>>,
}

impl Gateway {
    /// Opens the published ports and the capture file. Answers go to the stack through `sender`.
    pub fn start(
        settings: Settings,
        sender: impl Fn(FromGateway, Option<OwnedFd>) + Send + Sync + 'static,
    ) -> Result<Gateway, GatewayError> {
        let Settings { policy, capture, name_server, interceptor, proxies, public_addresses } =
            settings;
        let mut listeners = Vec::new();
        for publication in &policy.published {
            let failed = |error| GatewayError::Publish(publication.host, error);
            let listener = TcpListener::bind(publication.host).map_err(failed)?;
            listener.set_nonblocking(true).map_err(failed)?;
            listeners.push((listener, publication.port));
        }
        let capture = capture.as_deref().map(Capture::create).transpose()?.map(Mutex::new);
        let shared = Arc::new(Shared {
            resolver: resolver::Resolver::new(name_server),
            policy: Mutex::new(policy.into()),
            interceptor,
            proxies,
            own_name: nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .to_ascii_lowercase(),
            names: Mutex::new(names::Names::new(public_addresses)),
            listeners: Mutex::default(),
            refusals: Mutex::default(),
            observer: OnceLock::new(),
            relaying: Arc::default(),
            sender: Box::new(sender),
        });
        let gateway = Gateway { shared, capture, worker: Mutex::new(None) };
        for (listener, port) in listeners {
            gateway
                .spawn(publish(gateway.shared.clone(), listener, port))
                .map_err(GatewayError::Start)?;
        }
        Ok(gateway)
    }

    /// What the stack is to be made with.
    pub fn config(&self) -> Config {
        let (policy, own_name) = (&*self.shared.policy(), &self.shared.own_name);
        let paths = policy.host_sockets.iter();
        let hosts_file = std::fs::read("/etc/hosts").unwrap_or_default();
        Config {
            hosts_file: hosts::adapt(&String::from_utf8_lossy(&hosts_file), policy, own_name),
            capture: self.capture.is_some(),
            trust_files: Vec::new(),
            host_sockets: paths.map(|path| path.as_os_str().as_bytes().to_vec()).collect(),
        }
    }

    /// Allows what `rule` covers from now on.
    pub fn allow(&self, rule: Rule) {
        Arc::make_mut(&mut self.shared.policy.lock()).allow.push(rule);
    }

    /// Takes in a message from the stack. It never waits for the network.
    pub fn handle(&self, message: ToGateway, fd: Option<OwnedFd>) {
        let shared = self.shared.clone();
        let (id, spawned) = match message {
            ToGateway::Dial { id, transport, address, pid } => {
                let task = async move {
                    let dialled = dial::dial(&shared, id, transport, address).await;
                    shared.answer(id, dialled.map(|(fd, site)| (Some(fd), site)));
                };
                (id, self.spawn(observer::on_behalf_of(Some(pid), task)))
            }
            ToGateway::Bridge { id, index } => {
                let task = async move {
                    shared
                        .answer(id, dial::bridge(&shared, index, fd).await.map(|()| (None, None)));
                };
                (id, self.spawn(task))
            }
            ToGateway::WrongSite { site, port, named } => {
                return drop(shared.refuse(&site, Some(port), Reason::WrongSite(named)));
            }
            ToGateway::Ended(traffic) => return shared.note(Activity::Ended(traffic)),
            ToGateway::Packet(packet) => {
                return self.capture.iter().for_each(|capture| capture.lock().write(&packet));
            }
        };
        if let Err(error) = spawned {
            self.shared.fail(id, &error);
        }
    }

    /// Reports to `observer` from now on. Only the first one counts.
    pub fn set_observer(&self, observer: impl Observer + 'static) {
        self.shared.observer.get_or_init(|| Box::new(observer));
    }

    /// What has been refused so far.
    pub fn refusals(&self) -> Refusals {
        self.shared.refusals.lock().clone()
    }

    /// Why the capture file is incomplete, if it is.
    pub fn capture_failure(&self) -> Option<GatewayError> {
        self.capture.as_ref()?.lock().take_failure()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
        let mut slot = self.worker.lock();
        let worker = match &mut *slot {
            Some(worker) => worker,
            empty => empty.insert(Worker::start(self.shared.relaying.clone())?),
        };
        if worker.runtime.metrics().num_alive_tasks() >= MANY_TASKS {
            raise_file_limit();
        }
        worker.runtime.spawn(task);
        Ok(())
    }
}

/// Each task holds a descriptor or two, and the usual soft limit is 1,024. It is left alone until
/// that matters, since whatever this process starts later inherits it.
fn raise_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < hard
    {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

impl Worker {
    fn start(relaying: Arc<RwLock<()>>) -> io::Result<Worker> {
        let (report, started) = std::sync::mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("gateway".into()).spawn(move || {
            // Signals are for the threads of the program that asked for a sandbox.
            let _ = nix::sys::signal::SigSet::all().thread_block();
            let mut builder = runtime::Builder::new_current_thread();
            match builder.enable_all().max_blocking_threads(MAX_LOOKUPS).build() {
                Ok(runtime) => {
                    let _ = report.send(Ok(runtime.handle().clone()));
                    runtime.block_on(async {
                        let _ = stopped.await;
                        let _ = tokio::time::timeout(DRAIN_TIMEOUT, relaying.write()).await;
                    });
                    // A lookup cannot be cancelled, and is not worth waiting for.
                    runtime.shutdown_background();
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        Ok(Worker { runtime: started.recv().map_err(io::Error::other)??, stop, thread })
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if let Some(Worker { stop, thread, .. }) = self.worker.get_mut().take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Hands each connection to a published port over to the stack.
async fn publish(shared: Arc<Shared>, listener: TcpListener, port: u16) {
    let Ok(listener) = tokio::net::TcpListener::from_std(listener) else { return };
    loop {
        match listener.accept().await.and_then(|(stream, _)| dial::hand_over(stream)) {
            Ok(fd) => (shared.sender)(FromGateway::Inbound { port }, Some(fd)),
            // Out of descriptors, most likely: give others time to close.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Property tests use a fixed seed, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 1024,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x7573_7275),
        failure_persistence: None,
        ..Default::default()
    }
}
