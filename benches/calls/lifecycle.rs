//! What happens once for each sandbox, beside the nearest native thing.

use std::path::Path;
use std::time::Duration;

use usrun::{Command, CommitOptions};

use crate::common::{Result, Scratch, check, timed, write_numbered_files};

const COMMITTED_FILES: u64 = 1000;

type Operation = fn(&Scratch) -> Result<Duration>;

/// Each with its native side first.
pub const ALL: [(&str, [Operation; 2]); 2] =
    [("start-up", [run_true, run_true_in_sandbox]), ("commit-1000", [copy_and_sync, commit])];

fn run_true(_: &Scratch) -> Result<Duration> {
    Ok(timed(|| Ok(check(std::process::Command::new("/bin/true").status()?.success())?))?.1)
}

fn run_true_in_sandbox(scratch: &Scratch) -> Result<Duration> {
    let run = || Ok(scratch.run(scratch.builder()?, Command::new(["/bin/true"]))?.discard()?);
    Ok(timed(run)?.1)
}

/// A new project that holds a folder `source`.
fn project_with_files() -> Result<Scratch> {
    let scratch = Scratch::new()?;
    write_numbered_files(&scratch.project.join("source"), COMMITTED_FILES, &[b'x'; 500])?;
    sync(&scratch.project)?;
    Ok(scratch)
}

fn sync(folder: &Path) -> Result<()> {
    Ok(nix::unistd::syncfs(std::fs::File::open(folder)?)?)
}

/// A commit is durable, so its native twin is too.
fn copy_and_sync(_: &Scratch) -> Result<Duration> {
    let scratch = project_with_files()?;
    let mut copy = std::process::Command::new("cp");
    copy.args(["-a", "source", "copy"]).current_dir(&scratch.project);
    let work = || {
        check(copy.status()?.success())?;
        sync(&scratch.project)
    };
    Ok(timed(work)?.1)
}

fn commit(_: &Scratch) -> Result<Duration> {
    let scratch = project_with_files()?;
    let overlay = scratch.run(scratch.builder()?, Command::new(["cp", "-a", "source", "copy"]))?;
    let (committed, elapsed) = timed(|| Ok(overlay.commit(&CommitOptions::default(), |_| {})?))?;
    check(committed.applied.len() as u64 > COMMITTED_FILES)?;
    Ok(elapsed)
}
