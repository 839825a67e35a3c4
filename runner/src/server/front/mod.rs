//! The process that listens: it authenticates, counts, and passes requests to the workers.
//!
//! ```text
//! STATE/lock            one server at a time
//! STATE/run/NUMBER      each worker's socket, which only the front can reach by name
//! STATE/tenants/NAME/   a tenant's own; the front makes it and never looks inside
//! ```

mod dispatch;
mod listener;
mod metrics;
mod worker;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_all;
use hyper::service::service_fn;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use usrun::{Context, Result};

use self::dispatch::Dispatcher;
pub(crate) use self::listener::Address;
use self::listener::Listener;
use self::worker::{StateDir, Worker};
use super::config::Config;
use super::connection;

/// How the line starts that tells the address.
pub(super) const LISTENING: &str = "listening on ";
const MAX_CONNECTIONS: u32 = 4096;
/// A running sandbox takes about five descriptors, and a command four more.
const WANTED_DESCRIPTORS: u64 = 1 << 16;
/// How long workers get after the drain to stop their sandboxes.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A server's settings, read and checked.
pub(crate) struct Server(Config);

impl Server {
    /// `url` is where clients reach this very server, if there are several.
    pub(crate) fn configure(file: &Path, url: Option<&str>) -> Result<Server> {
        Config::read(file, url).map(Server)
    }

    /// Serves until SIGTERM, SIGINT or `end`, and then drains. `tell` takes lines for the operator.
    pub(crate) fn run(self, address: &Address, tell: fn(&str), end: impl Future) -> Result<()> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).to("read the limits")?;
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(WANTED_DESCRIPTORS).max(soft), hard);
        super::block_on(serve(self.0, address, tell, end))
    }
}

async fn serve(config: Config, address: &Address, tell: fn(&str), end: impl Future) -> Result<()> {
    let catch = |kind| signal(kind).to("catch signals");
    let mut signals = [catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?];
    let mut told_to_end =
        async || _ = select_all(signals.iter_mut().map(|one| Box::pin(one.recv()))).await;

    let mut state_dir = StateDir::lock(&config.state, config.first_uid)?;
    let listener = Listener::bind(address, config.tls.as_ref()).await?;
    let draining = watch::Sender::new(false);
    let mut workers = Vec::new();
    let mut supervisors = Vec::new();
    for account in config.tenants {
        let (worker, supervisor) =
            Worker::start(&mut state_dir, account, draining.subscribe()).await?;
        workers.push(worker);
        supervisors.push(supervisor);
    }
    let dispatcher =
        Arc::new(Dispatcher::new(workers, config.metrics_tokens, draining.subscribe()));
    tell(&format!("{LISTENING}{}", listener.name));

    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let closing = watch::Sender::new(false);
    // Connections are still taken during the drain, so that clients can collect their results.
    let drain = async {
        tokio::select! {
            () = told_to_end() => {}
            _ = end => {}
        }
        draining.send_replace(true);
        tell("draining");
        let ended = async {
            for supervisor in supervisors {
                _ = supervisor.await;
            }
        };
        tokio::select! {
            _ = timeout(config.drain + STOP_TIMEOUT, ended) => {}
            () = told_to_end() => {}
        }
    };
    tokio::select! {
        () = drain => {}
        () = accept(&listener, &dispatcher, &connections, &closing) => {}
    }
    drop(listener);
    closing.send_replace(true);
    _ = timeout(CLOSE_TIMEOUT, connections.acquire_many(MAX_CONNECTIONS)).await;
    Ok(())
}

async fn accept(
    listener: &Listener,
    dispatcher: &Arc<Dispatcher>,
    connections: &Arc<Semaphore>,
    closing: &watch::Sender<bool>,
) {
    while let Ok(permit) = Arc::clone(connections).acquire_owned().await {
        let handshake = listener.accept().await;
        let dispatcher = Arc::clone(dispatcher);
        let mut closing = closing.subscribe();
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = timeout(connection::READ_TIMEOUT, handshake).await {
                let answer = |request| dispatcher.answer(request).map(Ok::<_, Infallible>);
                connection::serve(stream, service_fn(answer), closing.changed()).await;
            }
            drop(permit);
        });
    }
}
