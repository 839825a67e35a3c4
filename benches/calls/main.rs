//! Single calls, natively and in a sandbox.
//!
//! This program is also the worker: one copy runs natively and one in a sandbox for the whole
//! benchmark, and each times its own loops on request, so start-up stays outside the timing.

mod workloads;

use std::error::Error;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::time::Duration;

use criterion::{Criterion, SamplingMode};
use usrun::{Command, Sandbox, State};

const WORKER: &str = "--worker";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    usrun::init();
    if std::env::args().any(|arg| arg == WORKER) {
        return serve();
    }
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let project = scratch.path().join("project");
    workloads::prepare(&project)?;
    let program = std::env::current_exe()?;

    let (mut native, (input, output)) = Worker::new()?;
    let mut child = std::process::Command::new(&program)
        .arg(WORKER)
        .current_dir(&project)
        .stdin(input)
        .stdout(output)
        .spawn()?;

    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let args = [program.as_os_str(), WORKER.as_ref()];
    let builder = Sandbox::builder().state(State::open(scratch.path().join("state"))?);
    let sandbox = runtime.block_on(builder.working_folder(&project).intended_for(args).start())?;
    let (mut sandboxed, (input, output)) = Worker::new()?;
    sandbox.spawn(Command::new(args).stdin(input).stdout(output))?;

    compare(&mut native, &mut sandboxed);
    drop(native);
    child.wait()?;
    Ok(runtime.block_on(sandbox.stop()).overlay.discard()?)
}

/// Measures each workload on both sides, and ends with a table of the medians.
fn compare(native: &mut Worker, sandboxed: &mut Worker) {
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    let mut rows = Vec::new();
    for (name, _) in workloads::ALL {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        let medians =
            [("native", &mut *native), ("usrun", &mut *sandboxed)].map(|(side, worker)| {
                let mut samples = Vec::new();
                group.bench_function(side, |bencher| {
                    bencher.iter_custom(|count| {
                        let elapsed = worker.run(name, count).expect("the worker failed");
                        samples.push((count, elapsed.as_secs_f64() * 1e6 / count as f64));
                        elapsed
                    });
                });
                median(samples)
            });
        if let [Some(native), Some(sandboxed)] = medians {
            rows.push(format!(
                "| {name} | {native:.1} | {sandboxed:.1} | {:.1} |",
                sandboxed / native
            ));
        }
    }
    println!(
        "| Workload | Native, µs | usrun, µs | Ratio |\n|---|--:|--:|--:|\n{}",
        rows.join("\n")
    );
}

/// The median time of the measured samples, which unlike the warm-up's all have the last's count.
fn median(mut samples: Vec<(u64, f64)>) -> Option<f64> {
    let (last_count, _) = *samples.last()?;
    samples.retain(|(count, _)| *count == last_count);
    samples.sort_by(|a, b| a.1.total_cmp(&b.1));
    Some(samples[samples.len() / 2].1)
}

struct Worker {
    requests: PipeWriter,
    replies: BufReader<PipeReader>,
}

impl Worker {
    /// Our ends of the pipes, and the worker's input and output.
    fn new() -> Result<(Worker, (PipeReader, PipeWriter))> {
        let ((input, requests), (replies, output)) = (io::pipe()?, io::pipe()?);
        Ok((Worker { requests, replies: BufReader::new(replies) }, (input, output)))
    }

    fn run(&mut self, workload: &str, count: u64) -> Result<Duration> {
        writeln!(self.requests, "{workload} {count}")?;
        let mut reply = String::new();
        self.replies.read_line(&mut reply)?;
        Ok(Duration::from_nanos(reply.trim_end().parse().map_err(|_| reply)?))
    }
}

/// The worker's side: answers each "WORKLOAD COUNT" with nanoseconds, or with what went wrong.
fn serve() -> Result<()> {
    for line in io::stdin().lines() {
        let line = line?;
        let (name, count) = line.split_once(' ').ok_or("bad request")?;
        let (_, workload) = workloads::ALL.iter().find(|(known, _)| *known == name).ok_or(name)?;
        match workload(count.parse()?) {
            Ok(elapsed) => println!("{}", elapsed.as_nanos()),
            Err(error) => println!("{name}: {error}"),
        }
    }
    Ok(())
}
