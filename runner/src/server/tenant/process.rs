//! The life of a worker process, from its charter to its drain.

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

use super::{Tenant, upkeep};
use crate::server::{api, block_on, connection};
use crate::threads;

const PAUSE: Duration = Duration::from_millis(20);
/// What responses under way get after the drain's time is up.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Serves the tenant whose charter comes on standard input, on the socket that is standard output.
pub(crate) fn run_worker() -> Result<()> {
    let mut line = String::new();
    stdin().read_line(&mut line).to("read the charter")?;
    let charter = serde_json::from_str(&line).to("read the charter")?;
    let (order_drain, drain_ordered) = oneshot::channel();
    // On a thread, so that nothing can delay it. Each sentry then ends its guests.
    let follow_front = move || {
        let mut lines = stdin().lock().lines().map_while(Result::ok);
        if lines.next().is_some() {
            _ = order_drain.send(());
            lines.for_each(drop);
        }
        std::process::exit(1)
    };
    threads::spawn::<()>("lifeline", follow_front).to("start a thread")?;

    let tenant = Arc::new(Tenant::open(charter)?);
    block_on(async {
        let listener = inherited_listener().to("take over the worker's socket")?;
        let connections = watch::Sender::new(());
        tokio::spawn(upkeep::run(Arc::clone(&tenant)));
        tokio::spawn(accept(listener, Arc::clone(&tenant), connections.clone()));
        _ = drain_ordered.await;
        let deadline = Instant::now() + tenant.charter.drain;
        drain(&tenant, deadline).await;
        _ = timeout_at(deadline.max(Instant::now() + LAST_WORDS), connections.closed()).await;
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
            sleep(PAUSE).await;
            continue;
        };
        let (service, mut open) = (service.clone(), connections.subscribe());
        tokio::spawn(async move { connection::serve(stream, service, open.changed()).await });
    }
}

/// Lets commands finish until `deadline`, and then stops every sandbox.
async fn drain(tenant: &Arc<Tenant>, deadline: Instant) {
    tenant.is_draining.store(true, Relaxed);
    while tenant.usage().commands > 0 && Instant::now() < deadline {
        sleep(PAUSE).await;
    }
    join_all(tenant.slots().into_iter().map(|slot| Arc::clone(tenant).stop(slot))).await;
}
