//! The periodic work: stopping idle sandboxes, measuring storage, and removing old logs and images.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use super::{Slot, Tenant, blocking};
use crate::server::problem::Outcome;

const TICK: Duration = Duration::from_millis(500);
/// Storage is measured again only after this many times as long as the last measurement took.
const MEASURING_SHARE: u32 = 50;
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// How long the audit log of a deleted sandbox stays, for the operator.
const LOG_RETENTION: Duration = Duration::from_secs(7 * 86_400);

pub(super) async fn run(tenant: Arc<Tenant>) {
    let report = |outcome: Outcome<()>| {
        outcome.unwrap_or_else(|problem| tracing::warn!(tenant = tenant.config.tenant, "{problem}"))
    };
    let started = Instant::now();
    let mut measure_at = started;
    let mut sweep_at = started;
    loop {
        for slot in tenant.slots() {
            report(expire(&tenant, &slot, started).await);
        }
        let now = Instant::now();
        if now >= sweep_at {
            let swept = Arc::clone(&tenant);
            let sweep = move || {
                swept.state.forget_logs_before(SystemTime::now() - LOG_RETENTION)?;
                swept.prune_images()
            };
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
    // A sandbox that is locked is in use.
    let Some(mut guard) = slot.mutex.try_lock().ok().filter(|is_removed| !**is_removed) else {
        return Ok(());
    };
    let config = &tenant.config;
    let unused = slot.last_used().elapsed().unwrap_or_default();
    let is_idle = unused >= config.idle && !slot.has_commands();
    match slot.uptime() {
        Some(uptime) if config.policy.timeout().is_some_and(|&most| uptime >= most) => {}
        Some(_) if is_idle || slot.has_failed() => {}
        // A worker that was killed had no chance to record its sandboxes' last use.
        None if config.keep.is_some_and(|keep| unused.min(started.elapsed()) >= keep) => {
            return tenant.remove(slot, &mut guard).await;
        }
        _ => return Ok(()),
    }
    tenant.stop_locked(slot, &guard).await;
    Ok(())
}
