//! Single operations, natively and in a sandbox, as criterion groups and then as a table of ratios.
//!
//! This program is also the worker: one copy runs natively and one in a sandbox for the whole
//! benchmark, and each times its own loops on request, so start-up stays outside the timing.

#[path = "../common.rs"]
mod common;
mod files;
mod lifecycle;
mod report;
mod sockets;

use std::time::Duration;

use criterion::{Criterion, SamplingMode};

use self::common::{Result, Scratch, Workload};
use self::report::Row;

const SIDES: [&str; 2] = ["native", "usrun"];

fn workloads() -> impl Iterator<Item = (&'static str, Workload)> {
    files::ALL.into_iter().chain(sockets::ALL)
}

fn main() -> Result<()> {
    common::serve_if_worker(workloads().chain([files::APPEND_TO_ORIGINALS]))?;
    let scratch = Scratch::new()?;
    files::prepare(&scratch.project)?;
    let port = sockets::start_host_server(&scratch.project)?;
    let network = usrun::Network::default().allow(format!("localhost:{port}"));
    let (sandbox, sandboxed) = scratch.sandboxed_worker(scratch.builder()?.network(network))?;
    let mut workers = [scratch.native_worker()?, sandboxed];

    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let mut rows = Vec::new();
    for (name, _) in workloads() {
        rows.extend(compare(&mut criterion, name, |side, count| workers[side].run(name, count)));
    }
    rows.extend(compare(&mut criterion, "copy-up-64k", |side, count| {
        files::replace_originals(&scratch.project, count)?;
        workers[side].run(files::APPEND_TO_ORIGINALS.0, count)
    }));
    drop(workers);
    scratch.finish(sandbox)?;
    for (name, sides) in lifecycle::ALL {
        rows.extend(compare(&mut criterion, name, |side, count| {
            (0..count).map(|_| sides[side](&scratch)).sum()
        }));
    }
    report::deliver(&rows)
}

/// Measures both sides, unless a filter leaves one out. `time` takes a side's index and a count.
fn compare(
    criterion: &mut Criterion,
    name: &'static str,
    mut time: impl FnMut(usize, u64) -> Result<Duration>,
) -> Option<Row> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    let [native, sandboxed] = [0, 1].map(|side| {
        let mut samples = Vec::new();
        group.bench_function(SIDES[side], |bencher| {
            bencher.iter_custom(|count| {
                let elapsed = time(side, count).expect("the workload failed");
                samples.push((count, elapsed.as_secs_f64() * 1e6 / count as f64));
                elapsed
            });
        });
        median(samples)
    });
    Some(Row { name, native: native?, sandboxed: sandboxed? })
}

/// The median time of the measured samples, which unlike the warm-up's all have the last's count.
fn median(mut samples: Vec<(u64, f64)>) -> Option<f64> {
    let (last_count, _) = *samples.last()?;
    samples.retain(|(count, _)| *count == last_count);
    samples.sort_by(|a, b| a.1.total_cmp(&b.1));
    Some(samples[samples.len() / 2].1)
}
