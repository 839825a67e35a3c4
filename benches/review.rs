//! Finding and committing many changed files, beside `cp -a` of the same files.
//!
//! `cargo bench --bench review -- 1000000` takes another number of files. A sample takes seconds
//! and uses up its overlay, so this times a few of them rather than using criterion.

mod common;

use std::fs::{self, File};
use std::path::Path;

use nix::sys::resource::{UsageWho, getrusage};
use usrun::{Command, CommitOptions};

use self::common::{Result, Scratch, check, timed, write_numbered_files};

const DEFAULT_FILES: u64 = 100_000;
/// There are as many samples as make this many files, but at least one.
const FILES_IN_ALL: u64 = 300_000;

fn main() -> Result<()> {
    usrun::init();
    let files = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(DEFAULT_FILES);
    let originals = Scratch::new()?;
    let source = originals.project.join("source");
    write_numbered_files(&source, files, "a line\n".repeat(80).as_bytes())?;
    println!("| Files | cp -a, s | and sync, s | Changes, s | Commit, s | Peak memory, MiB |");
    println!("|--:|--:|--:|--:|--:|--:|");
    // They go only at the end, since ext4 is slow to reuse what was just freed.
    let mut used = Vec::new();
    for _ in 0..(FILES_IN_ALL / files).clamp(1, 3) {
        used.push(sample(&source, files)?);
    }
    Ok(())
}

fn sample(source: &Path, files: u64) -> Result<Scratch> {
    let scratch = Scratch::new()?;
    let sync = || Ok(nix::unistd::syncfs(File::open(&scratch.project)?)?);
    timed(sync)?;
    let mut copy = std::process::Command::new("cp");
    copy.arg("-a").arg(source).arg(scratch.folder.path());
    let ((), copying) = timed(|| Ok(check(copy.status()?.success())?))?;
    let ((), syncing) = timed(sync)?;

    let copy = Command::new([Path::new("cp"), Path::new("-a"), source, &scratch.project]);
    let overlay = scratch.run(scratch.builder()?.show(source), copy)?;
    timed(sync)?;
    let (found, finding) = timed(|| Ok(overlay.changes()?.all().len()))?;
    let (committed, committing) = timed(|| Ok(overlay.commit(&CommitOptions::default(), |_| {})?))?;
    check(found as u64 > files && committed.applied.len() == found)?;
    check(fs::exists(common::numbered_file(&scratch.project.join("source"), files - 1))?)?;
    let peak = getrusage(UsageWho::RUSAGE_SELF)?.max_rss() >> 10;
    let times = [copying, copying + syncing, finding, committing];
    let times = times.map(|time| format!("{:.2}", time.as_secs_f64())).join(" | ");
    println!("| {files} | {times} | {peak} |");
    Ok(scratch)
}
