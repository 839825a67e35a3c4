//! What the benchmarks share: a scratch project, and workers that time their own loops.

#![allow(dead_code, reason = "each benchmark uses a part of it")]

use std::error::Error;
use std::fs;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use usrun::{Builder, Command, Sandbox, State};

const WORKER: &str = "--worker";

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// Does its operation so many times, and returns how long that took. It checks every result, so
/// that a call that fails fast is not taken for a fast call.
pub type Workload = fn(u64) -> io::Result<Duration>;

pub fn time(count: u64, mut operation: impl FnMut() -> io::Result<()>) -> io::Result<Duration> {
    let start = Instant::now();
    (0..count).try_for_each(|_| operation())?;
    Ok(start.elapsed())
}

/// The result of `work`, and how long it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed()))
}

pub fn check(holds: bool) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other("wrong result")) }
}

/// The path of a file below `folder`, a hundred to a subfolder.
pub fn numbered_file(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{}/{number}", number / 100))
}

pub fn write_numbered_files(folder: &Path, count: u64, content: &[u8]) -> io::Result<()> {
    (0..count).map(|number| numbered_file(folder, number)).try_for_each(|path| {
        fs::write(&path, content).or_else(|_| {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(&path, content)
        })
    })
}

/// An empty project and a state folder, removed when this is dropped.
pub struct Scratch {
    pub folder: tempfile::TempDir,
    pub project: PathBuf,
    pub runtime: tokio::runtime::Runtime,
}

impl Scratch {
    pub fn new() -> Result<Scratch> {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let project = folder.path().join("project");
        // Its own repository, or the project would be the checkout that holds the folder.
        fs::create_dir_all(project.join(".git"))?;
        fs::write(project.join(".git/HEAD"), "")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Scratch { folder, project, runtime })
    }

    pub fn builder(&self) -> Result<Builder> {
        let state = State::open(self.folder.path().join("state"))?;
        Ok(Sandbox::builder().state(state).working_folder(&self.project))
    }

    /// Runs one command in a new sandbox, and returns the overlay.
    pub fn run(&self, builder: Builder, command: Command) -> Result<usrun::LockedOverlay> {
        self.runtime.block_on(async {
            let sandbox = builder.start().await?;
            check(sandbox.spawn(command)?.wait().await?.is_success())?;
            Ok(sandbox.stop().await.overlay)
        })
    }

    pub fn finish(&self, sandbox: Sandbox) -> Result<()> {
        Ok(self.runtime.block_on(sandbox.stop()).overlay.discard()?)
    }

    /// It ends when its pipes are dropped.
    pub fn native_worker(&self) -> Result<Worker> {
        let (worker, (input, output)) = Worker::new()?;
        let mut command = std::process::Command::new(std::env::current_exe()?);
        command.arg(WORKER).current_dir(&self.project).stdin(input).stdout(output).spawn()?;
        Ok(worker)
    }

    pub fn sandboxed_worker(&self, builder: Builder) -> Result<(Sandbox, Worker)> {
        let args = [std::env::current_exe()?.into_os_string(), WORKER.into()];
        let sandbox = self.runtime.block_on(builder.intended_for(&args).start())?;
        let (worker, (input, output)) = Worker::new()?;
        sandbox.spawn(Command::new(args).stdin(input).stdout(output))?;
        Ok((sandbox, worker))
    }
}

/// Another copy of this program, which runs workloads on request.
pub struct Worker {
    requests: PipeWriter,
    replies: BufReader<PipeReader>,
}

impl Worker {
    /// Our ends of the pipes, and the worker's input and output.
    fn new() -> Result<(Worker, (PipeReader, PipeWriter))> {
        let ((input, requests), (replies, output)) = (io::pipe()?, io::pipe()?);
        Ok((Worker { requests, replies: BufReader::new(replies) }, (input, output)))
    }

    pub fn run(&mut self, workload: &str, count: u64) -> Result<Duration> {
        writeln!(self.requests, "{workload} {count}")?;
        let mut reply = String::new();
        self.replies.read_line(&mut reply)?;
        Ok(Duration::from_nanos(reply.trim_end().parse().map_err(|_| reply)?))
    }
}

/// Call it first in `main`. In a sentry or a worker it never returns: a worker answers each
/// "WORKLOAD COUNT" with nanoseconds, or with what went wrong.
pub fn serve_if_worker(workloads: impl Iterator<Item = (&'static str, Workload)>) -> Result<()> {
    usrun::init();
    if !std::env::args().any(|arg| arg == WORKER) {
        return Ok(());
    }
    let workloads: Vec<_> = workloads.collect();
    for line in io::stdin().lines() {
        let line = line?;
        let (name, count) = line.split_once(' ').ok_or("bad request")?;
        let (_, workload) = workloads.iter().find(|(known, _)| *known == name).ok_or(name)?;
        match workload(count.parse()?) {
            Ok(elapsed) => println!("{}", elapsed.as_nanos()),
            Err(error) => println!("{name}: {error}"),
        }
    }
    std::process::exit(0)
}
