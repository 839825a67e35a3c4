//! Counts requests, and answers `/metrics` with those counts and the workers' gauges.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::worker::Worker;
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant_config::Amounts;

const BUCKETS: [f64; 6] = [0.005, 0.025, 0.1, 0.5, 2.5, 30.0];
/// A worker that takes longer to give its figures counts as down.
const WORKER_TIMEOUT: Duration = Duration::from_secs(3);

/// The requests of one tenant.
pub(super) struct RequestStats {
    by_status: Mutex<BTreeMap<u16, u64>>,
    latency: Histogram,
}

impl Default for RequestStats {
    fn default() -> RequestStats {
        RequestStats { by_status: Mutex::default(), latency: Histogram::new(BUCKETS) }
    }
}

impl RequestStats {
    pub(super) fn count(&self, status: StatusCode, time: Duration) {
        *self.by_status.lock().entry(status.as_u16()).or_default() += 1;
        self.latency.observe(time.as_secs_f64());
    }
}

/// A metric's samples, each with its labels.
type Samples<M> = Vec<(Vec<(&'static str, String)>, M)>;

/// The samples that one caller may see.
#[derive(Debug, Default)]
struct Page {
    requests: Samples<ConstCounter>,
    latency: Samples<Histogram>,
    up: Samples<ConstGauge>,
    restarts: Samples<ConstCounter>,
    usage: Samples<ConstGauge>,
    quota: Samples<ConstGauge>,
}

impl Page {
    fn add_requests(&mut self, tenant: &str, stats: &RequestStats) {
        let tenant = ("tenant", tenant.to_owned());
        for (status, &count) in stats.by_status.lock().iter() {
            let labels = vec![tenant.clone(), ("status", status.to_string())];
            self.requests.push((labels, ConstCounter::new(count)));
        }
        self.latency.push((vec![tenant], stats.latency.clone()));
    }

    /// `usage` is `None` if the worker did not answer.
    fn add_worker(&mut self, worker: &Worker, usage: Option<Amounts>) {
        let tenant = worker.name();
        let most = worker.account.max_requests;
        let labels = vec![("tenant", tenant.to_owned())];
        self.add_requests(tenant, &worker.stats);
        self.up.push((labels.clone(), ConstGauge::new(usage.is_some().into())));
        self.restarts.push((labels, ConstCounter::new(worker.restarts.load(Relaxed))));
        self.quota.extend(resources(tenant, worker.account.config.quota, most));
        if let Some(usage) = usage {
            self.usage.extend(resources(tenant, usage, most - worker.requests.available_permits()));
        }
    }
}

fn resources(tenant: &str, amounts: Amounts, requests: usize) -> Samples<ConstGauge> {
    let Amounts { sandboxes, running, commands, storage } = amounts;
    let values = [
        ("sandboxes", sandboxes as u64),
        ("running", running as u64),
        ("commands", commands as u64),
        ("requests", requests as u64),
        ("storage", storage),
    ];
    let sample = |(resource, value): (&str, u64)| {
        let labels = vec![("tenant", tenant.to_owned()), ("resource", resource.to_owned())];
        (labels, ConstGauge::new(value.try_into().unwrap_or(i64::MAX)))
    };
    values.map(sample).into()
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let to = &mut encoder;
        family(to, "usrun_requests", "Requests, by status.", &self.requests)?;
        family(to, "usrun_request_seconds", "Time until a response's head.", &self.latency)?;
        family(to, "usrun_worker_up", "Whether the tenant's worker answers.", &self.up)?;
        family(to, "usrun_worker_restarts", "Workers that ended unasked.", &self.restarts)?;
        family(to, "usrun_usage", "What the tenant holds; storage is in bytes.", &self.usage)?;
        family(to, "usrun_quota", "What the tenant may hold.", &self.quota)
    }
}

fn family<M: EncodeMetric>(
    to: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    samples: &Samples<M>,
) -> fmt::Result {
    let Some((_, first)) = samples.first() else { return Ok(()) };
    let mut family = to.encode_descriptor(name, help, None, first.metric_type())?;
    samples.iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))
}

/// The metrics of `workers`, and of the requests that belong to no tenant.
pub(super) async fn page(
    workers: &[Arc<Worker>],
    others: Option<&RequestStats>,
) -> Outcome<Response> {
    let asked = workers.iter().map(|worker| tokio::time::timeout(WORKER_TIMEOUT, worker.info()));
    let answers = join_all(asked.collect::<Vec<_>>()).await;
    let mut page = Page::default();
    for (worker, answer) in workers.iter().zip(answers) {
        page.add_worker(worker, answer.ok().flatten().map(|info| info.usage));
    }
    others.inspect(|stats| page.add_requests("", stats));

    let mut registry = Registry::default();
    registry.register_collector(Box::new(page));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map_err(Problem::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}
