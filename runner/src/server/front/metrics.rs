//! Counts requests, and writes the counts and the workers' gauges in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;

use super::worker::Worker;
use crate::server::charter::Amounts;

const BUCKETS: [f64; 7] = [0.005, 0.025, 0.1, 0.5, 2.5, 30.0, f64::INFINITY];
/// A worker that takes longer to give its figures counts as down.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Tally(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    by_status: BTreeMap<u16, u64>,
    /// How many took no longer than each of [`BUCKETS`].
    within: [u64; BUCKETS.len()],
    seconds: f64,
}

impl Tally {
    pub(super) fn count(&self, status: StatusCode, time: Duration) {
        let (mut counts, seconds) = (self.0.lock(), time.as_secs_f64());
        *counts.by_status.entry(status.as_u16()).or_default() += 1;
        counts.seconds += seconds;
        for (count, bound) in counts.within.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
    }
}

/// A metric's name, type and help text.
type Family = (&'static str, &'static str, &'static str);

const REQUESTS: Family = ("usrun_requests_total", "counter", "Requests, by status.");
const LATENCY: Family = ("usrun_request_seconds", "histogram", "Time until a response's head.");
const UP: Family = ("usrun_worker_up", "gauge", "Whether the tenant's worker answers.");
const RESTARTS: Family = ("usrun_worker_restarts_total", "counter", "Workers that ended unasked.");
const USAGE: Family = ("usrun_usage", "gauge", "What the tenant holds; storage is in bytes.");
const QUOTA: Family = ("usrun_quota", "gauge", "What the tenant may hold.");

/// The samples of each family, which must stand together.
#[derive(Default)]
struct Page(BTreeMap<Family, String>);

impl Page {
    /// A tenant's name needs no escaping.
    fn add(&mut self, family: Family, suffix: &str, labels: &str, value: impl std::fmt::Display) {
        _ = writeln!(self.0.entry(family).or_default(), "{}{suffix}{{{labels}}} {value}", family.0);
    }

    fn add_tally(&mut self, tenant: &str, tally: &Tally) {
        let counts = tally.0.lock();
        for (status, count) in &counts.by_status {
            self.add(REQUESTS, "", &format!("{tenant},status=\"{status}\""), count);
        }
        for (bound, count) in BUCKETS.iter().zip(counts.within) {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".to_owned() };
            self.add(LATENCY, "_bucket", &format!("{tenant},le=\"{bound}\""), count);
        }
        self.add(LATENCY, "_sum", tenant, counts.seconds);
        self.add(LATENCY, "_count", tenant, counts.within[BUCKETS.len() - 1]);
    }

    fn add_amounts(&mut self, family: Family, tenant: &str, amounts: Amounts, requests: usize) {
        let Amounts { sandboxes, running, commands, storage } = amounts;
        let labels = |resource| format!("{tenant},resource=\"{resource}\"");
        let counts = [sandboxes, running, commands, requests];
        for (resource, count) in ["sandboxes", "running", "commands", "requests"].iter().zip(counts)
        {
            self.add(family, "", &labels(resource), count);
        }
        self.add(family, "", &labels(&"storage"), storage);
    }
}

pub(super) async fn page(workers: &[Arc<Worker>], others: Option<&Tally>) -> Response {
    let ask = |worker: &Arc<Worker>| {
        let worker = Arc::clone(worker);
        tokio::spawn(async move { tokio::time::timeout(PATIENCE, worker.info()).await.ok()? })
    };
    let (answers, mut page) = (workers.iter().map(ask).collect::<Vec<_>>(), Page::default());
    for (worker, answer) in workers.iter().zip(answers) {
        let (tenant, info) = (format!("tenant=\"{}\"", worker.name()), answer.await.ok().flatten());
        let most = worker.account.max_requests;
        page.add_tally(&tenant, &worker.tally);
        page.add(UP, "", &tenant, u8::from(info.is_some()));
        page.add(RESTARTS, "", &tenant, worker.restarts.load(Relaxed));
        page.add_amounts(QUOTA, &tenant, worker.account.charter.quota, most);
        if let Some(info) = info {
            page.add_amounts(
                USAGE,
                &tenant,
                info.usage,
                most - worker.requests.available_permits(),
            );
        }
    }
    others.inspect(|tally| page.add_tally("tenant=\"\"", tally));
    let text = page.0.iter().fold(String::new(), |text, ((name, kind, help), samples)| {
        format!("{text}# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}
