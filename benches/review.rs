//! Finding and committing many changed files, beside `cp -a` of the same files.
//!
//! `cargo bench --bench review -- 1000000` takes another number of files. A sample takes seconds
//! and uses up its overlay, so this times three of them rather than using criterion.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::time::Instant;

use usrun::{Command, CommitOptions, Sandbox, State};

const DEFAULT_FILES: usize = 100_000;
const FILES_IN_A_FOLDER: usize = 100;
const SAMPLES: usize = 3;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    usrun::init();
    let files = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(DEFAULT_FILES);
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let source = scratch.path().join("source");
    for number in 0..files {
        let folder = source.join((number / FILES_IN_A_FOLDER).to_string());
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(number.to_string()), format!("{number}\n").repeat(100))?;
    }
    println!(
        "| Files | cp -a, s | cp -a and sync, s | Changes, s | Commit, s |\n|--:|--:|--:|--:|--:|"
    );
    for number in 0..SAMPLES {
        sample(&source, &scratch.path().join(number.to_string()), files)?;
    }
    Ok(())
}

fn sample(source: &Path, folder: &Path, files: usize) -> Result<()> {
    let project = folder.join("project");
    fs::create_dir_all(project.join(".git"))?;
    fs::write(project.join(".git/HEAD"), "")?;
    let sync = || Ok(nix::unistd::syncfs(fs::File::open(folder)?)?);
    timed(sync)?;
    let mut copy = std::process::Command::new("cp");
    let (status, copying) = timed(|| Ok(copy.arg("-a").arg(source).arg(folder).status()?))?;
    let ((), syncing) = timed(sync)?;

    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let builder = Sandbox::builder().state(State::open(folder.join("state"))?);
    let sandbox = runtime.block_on(builder.working_folder(&project).show(source).start())?;
    let mut process =
        sandbox.spawn(Command::new([Path::new("cp"), Path::new("-a"), source, &project]))?;
    assert!(status.success() && runtime.block_on(process.wait())?.is_success());
    let overlay = runtime.block_on(sandbox.stop()).overlay;
    timed(sync)?;

    let (changes, finding) = timed(|| Ok(overlay.changes()?))?;
    let (committed, committing) = timed(|| Ok(overlay.commit(&CommitOptions::default(), |_| {})?))?;
    assert!(changes.all().len() > files && committed.applied.len() == changes.all().len());
    println!(
        "| {files} | {copying:.2} | {:.2} | {finding:.2} | {committing:.2} |",
        copying + syncing
    );
    Ok(())
}

/// The result of `work`, and the seconds that it took.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}
