//! A worker process's main function: it reads its configuration, serves, and drains.

use std::io::{BufRead, stdin, stdout};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};
use usrun::{Context, Result};

use super::{Tenant, maintenance};
use crate::server::{api, block_on, connection};
use crate::threads;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long unfinished responses get after the drain's time is up.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves the tenant whose configuration comes on standard input, on the socket that is standard
/// output.
pub(crate) fn run_worker() -> Result<()> {
    let mut line = String::new();
    stdin().read_line(&mut line).to("read the tenant's configuration")?;
    let config = serde_json::from_str(&line).to("read the tenant's configuration")?;
    let (order_drain, drain_ordered) = oneshot::channel();
    // Exit when the front closes the pipe, upon which each sentry ends its guests. This runs on its
    // own thread so that nothing can delay it.
    let follow_front = move || {
        let mut lines = stdin().lock().lines().map_while(Result::ok);
        if lines.next().is_some() {
            _ = order_drain.send(());
            lines.for_each(drop);
        }
        std::process::exit(1)
    };
    threads::spawn::<()>("watch front", follow_front).to("start a thread")?;

    let tenant = Arc::new(Tenant::open(config)?);
    block_on(async {
        let listener = inherited_listener().to("take over the worker's socket")?;
        let connections = watch::Sender::new(());
        tokio::spawn(maintenance::run(Arc::clone(&tenant)));
        tokio::spawn(accept(listener, Arc::clone(&tenant), connections.clone()));
        _ = drain_ordered.await;
        let deadline = Instant::now() + tenant.config.drain;
        drain(&tenant, deadline).await;
        _ = timeout_at(deadline.max(Instant::now() + RESPONSE_TIMEOUT), connections.closed()).await;
        Ok(())
    })
}

fn inherited_listener() -> std::io::Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::from(stdout().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Each connection subscribes to `connections` while it lasts.
async fn accept(listener: UnixListener, tenant: Arc<Tenant>, connections: watch::Sender<()>) {
    let service = TowerToHyperService::new(api::router(tenant));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(POLL_INTERVAL).await;
            continue;
        };
        let service = service.clone();
        let mut open = connections.subscribe();
        tokio::spawn(async move { connection::serve(stream, service, open.changed()).await });
    }
}

/// Lets commands finish until `deadline`, and then stops every sandbox.
async fn drain(tenant: &Arc<Tenant>, deadline: Instant) {
    tenant.is_draining.store(true, Relaxed);
    while tenant.usage().commands > 0 && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
    }
    join_all(tenant.slots().into_iter().map(|slot| Arc::clone(tenant).stop(slot))).await;
}
