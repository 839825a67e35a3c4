//! What each file costs in a small tree and in one ten times as large: for the host's files, and
//! for files that the guest made.

mod common;

use std::fs;
use std::io;
use std::path::Path;
use std::time::Duration;

use self::common::{
    Result, Scratch, Worker, Workload, check, numbered_file, time, write_numbered_files,
};

const SIZES: [u64; 2] = [20_000, 200_000];
const PASSES: usize = 5;
/// Longer than the sentry trusts what the host has said, so that each pass asks it anew.
const PAUSE: Duration = Duration::from_millis(1200);
const TREE: &str = "tree";

const WORKLOADS: [(&str, Workload); 3] = [
    ("create", |count| time(1, || write_numbered_files(TREE.as_ref(), count, b""))),
    ("look-up", look_up),
    ("list", list),
];

fn main() -> Result<()> {
    common::serve_if_worker(WORKLOADS.into_iter())?;
    println!("| Whose | Files | Lookup, µs | Listing, µs | Sentry's memory, bytes |");
    println!("|---|--:|--:|--:|--:|");
    for (whose, is_guests) in [("The host's", false), ("The guest's", true)] {
        for files in SIZES {
            let [lookup, listing, memory] =
                measure(files, is_guests)?.map(|total| total / files as f64);
            println!("| {whose} | {files} | {lookup:.2} | {listing:.2} | {memory:.0} |");
        }
    }
    Ok(())
}

/// Microseconds to look all files up and to list them, and the bytes that the sentry grew by.
fn measure(files: u64, is_guests: bool) -> Result<[f64; 3]> {
    let scratch = Scratch::new()?;
    if !is_guests {
        write_numbered_files(&scratch.project.join(TREE), files, b"")?;
    }
    let (sandbox, mut worker) = scratch.sandboxed_worker(scratch.builder()?)?;
    worker.run("look-up", 0)?;
    let before = sentrys_memory()?;
    if is_guests {
        worker.run("create", files)?;
    }
    nix::unistd::syncfs(fs::File::open(&scratch.project)?)?;
    let (lookup, listing) =
        (median(&mut worker, "look-up", files)?, median(&mut worker, "list", files)?);
    let growth = sentrys_memory()? - before;
    scratch.finish(sandbox)?;
    Ok([lookup, listing, growth])
}

fn median(worker: &mut Worker, workload: &str, files: u64) -> Result<f64> {
    let pass = |_| {
        std::thread::sleep(PAUSE);
        worker.run(workload, files)
    };
    let mut times = (0..PASSES).map(pass).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[PASSES / 2].as_secs_f64() * 1e6)
}

/// The sentry is this process's only child.
fn sentrys_memory() -> Result<f64> {
    let threads = fs::read_dir("/proc/self/task")?.flatten();
    let children: String = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let status = fs::read_to_string(format!("/proc/{}/status", children.trim()))?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).ok_or("no RssAnon")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

fn look_up(count: u64) -> io::Result<Duration> {
    let mut paths = (0..count).map(|number| numbered_file(TREE.as_ref(), number));
    time(count, || check(fs::metadata(paths.next().unwrap_or_default())?.is_file()))
}

fn list(count: u64) -> io::Result<Duration> {
    let entries = |folder: &Path| Ok(fs::read_dir(folder)?.count() as u64);
    time(1, || {
        let listed = fs::read_dir(TREE)?.map(|folder| entries(&folder?.path()));
        check(listed.sum::<io::Result<u64>>()? == count)
    })
}
