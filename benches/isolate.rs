//! What `--isolate` costs, beside `cp -a` of the same project.
//!
//! It works in `target/tmp`: mount another filesystem there to measure that one.

mod common;

use std::fs::File;

use usrun::Command;

use self::common::{Result, Scratch, check, numbered_file, timed, write_numbered_files};

/// How many files, and the bytes in each.
const PROJECTS: [(u64, usize); 3] = [(2_000, 8 << 10), (100_000, 8 << 10), (8, 128 << 20)];

fn main() -> Result<()> {
    usrun::init();
    println!(
        "| Files | MiB | cp -a and sync, s | First run, s | Resumed, s | Changes, s | Disk, MiB |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    // They go only at the end, since ext4 is slow to reuse what was just freed.
    let used: Result<Vec<_>> = PROJECTS.iter().map(|&(files, size)| sample(files, size)).collect();
    used.map(drop)
}

fn sample(files: u64, size: usize) -> Result<Scratch> {
    let scratch = Scratch::new()?;
    write_numbered_files(&scratch.project, files, &vec![b'x'; size])?;
    let free_after_sync = || -> Result<u64> {
        nix::unistd::syncfs(File::open(&scratch.project)?)?;
        let status = nix::sys::statvfs::statvfs(&scratch.project)?;
        Ok(status.blocks_free() * status.fragment_size())
    };
    free_after_sync()?;
    let mut copy = std::process::Command::new("cp");
    copy.arg("-a").arg(&scratch.project).arg(scratch.folder.path().join("copy"));
    let (free, copying) = timed(|| check(copy.status()?.success()).map(|()| free_after_sync())?)?;

    let last = numbered_file(&scratch.project, files - 1);
    let run = || {
        let command = Command::new(["test".as_ref(), "-s".as_ref(), last.as_os_str()]);
        scratch.run(scratch.builder()?.name("bench").isolate(), command)
    };
    let ((), starting) = timed(|| run().map(drop))?;
    let disk = free.saturating_sub(free_after_sync()?);
    // The run fails unless it has its own copy.
    std::fs::remove_file(&last)?;
    let (overlay, resuming) = timed(run)?;
    let ((), finding) = timed(|| Ok(check(overlay.changes()?.all().is_empty())?))?;
    let times = [copying, starting, resuming, finding];
    let times = times.map(|time| format!("{:.2}", time.as_secs_f64())).join(" | ");
    println!("| {files} | {} | {times} | {} |", (files * size as u64) >> 20, disk >> 20);
    Ok(scratch)
}
