//! What happens with time: sandboxes expire, storage is measured, and old logs go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use super::{Slot, Tenant, blocking};
use crate::server::problem::Outcome;

const TICK: Duration = Duration::from_millis(500);
/// Measuring takes at most one part in this many of the time.
const MEASURING_SHARE: u32 = 50;
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// How long the audit log of a deleted sandbox stays, for the operator.
const LOG_LIFE: Duration = Duration::from_secs(7 * 86_400);

pub(super) async fn run(tenant: Arc<Tenant>) {
    let report = |outcome: Outcome<()>| {
        outcome
            .unwrap_or_else(|problem| tracing::warn!(tenant = tenant.charter.tenant, "{problem}"))
    };
    let started = Instant::now();
    let (mut measure_at, mut sweep_at) = (started, started);
    loop {
        for slot in tenant.slots() {
            report(expire(&tenant, &slot, started).await);
        }
        let now = Instant::now();
        if now >= sweep_at {
            let state = tenant.state.clone();
            let sweep =
                move || Ok(state.forget_logs_before(SystemTime::now() - LOG_LIFE).map(drop)?);
            report(blocking(sweep).await);
            tenant.is_storage_stale.store(true, Relaxed);
            sweep_at = now + SWEEP_INTERVAL;
        }
        tenant.is_storage_stale.fetch_or(tenant.usage().running > 0, Relaxed);
        if now >= measure_at {
            report(tenant.refresh_storage().await.map(drop));
            measure_at = now + now.elapsed() * MEASURING_SHARE;
        }
        tokio::time::sleep(TICK).await;
    }
}

async fn expire(tenant: &Arc<Tenant>, slot: &Arc<Slot>, started: Instant) -> Outcome<()> {
    // Whoever has the turn is using it.
    let Some(mut turn) = slot.turn.try_lock().ok().filter(|is_removed| !**is_removed) else {
        return Ok(());
    };
    let (charter, unused) = (&tenant.charter, slot.last_used().elapsed().unwrap_or_default());
    let is_idle = unused >= charter.idle && !slot.is_attended();
    match slot.uptime() {
        Some(uptime) if charter.grant.timeout().is_some_and(|&most| uptime >= most) => {}
        Some(_) if is_idle || slot.has_failed() => {}
        // A worker that was killed had no chance to record its sandboxes' last use.
        None if charter.keep.is_some_and(|keep| unused.min(started.elapsed()) >= keep) => {
            return tenant.remove(slot, &mut turn).await;
        }
        _ => return Ok(()),
    }
    tenant.halt(slot, &turn).await;
    Ok(())
}
