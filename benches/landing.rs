//! Landing one commit of a guest's in a large repository.
//!
//! `cargo bench --bench landing -- 10000` takes another number of files and of commits.

mod common;

use std::fmt::Write;
use std::fs::{self, File};
use std::process;

use usrun::{Command, CommitOptions};

use self::common::{Result, Scratch, check, timed};

const DEFAULT_SIZE: u64 = 100_000;
const SAMPLES: usize = 5;
const SETTINGS: &str = "git config user.name Bench; git config user.email bench@example.org
    git config maintenance.auto false";

fn main() -> Result<()> {
    usrun::init();
    let size = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(DEFAULT_SIZE);
    let scratch = Scratch::new()?;
    fs::remove_dir_all(scratch.project.join(".git"))?;
    fs::write(scratch.folder.path().join("history"), history(size)?)?;
    let make = "git fast-import --quiet <../history; git reset -q --hard; sleep 1; git status -s";
    shell(&scratch, &format!("git init -qb main; {SETTINGS}; {make}"))?;

    println!("| Files and commits | The user has | Status, s | Commit, s |");
    println!("|--:|---|--:|--:|");
    for (case, user) in [
        ("done nothing", "true"),
        ("committed", "echo user >>0/0/1; git commit -qm user 0/0/1"),
        (
            "committed and staged",
            "echo user >>0/0/1; git commit -qm user 0/0/1; echo user >>0/0/2; git add 0/0/2",
        ),
    ] {
        let samples: Vec<[f64; 2]> =
            (0..SAMPLES).map(|_| sample(&scratch, user)).collect::<Result<_>>()?;
        let [status, commit] = [0, 1].map(|column| {
            let mut times: Vec<f64> = samples.iter().map(|sample| sample[column]).collect();
            times.sort_by(f64::total_cmp);
            times[SAMPLES / 2]
        });
        println!("| {size} | {case} | {status:.2} | {commit:.2} |");
    }
    Ok(())
}

/// A stream for `git fast-import` in which each commit adds one file.
fn history(size: u64) -> Result<String> {
    let mut stream = String::new();
    for number in 0..size {
        let (path, text) =
            (format!("{}/{}/{number}", number / 2500, number / 50 % 50), format!("{number}\n"));
        writeln!(
            stream,
            "commit refs/heads/main\ncommitter A <a@example.org> {number} +0000\ndata 0"
        )?;
        writeln!(stream, "M 644 inline {path}\ndata {}\n{text}", text.len())?;
    }
    Ok(stream)
}

fn shell(scratch: &Scratch, script: &str) -> Result<()> {
    let mut shell = process::Command::new("sh");
    Ok(check(shell.args(["-ec", script]).current_dir(&scratch.project).status()?.success())?)
}

fn sample(scratch: &Scratch, user: &str) -> Result<[f64; 2]> {
    let guest = Command::new(["sh", "-ec", "echo guest >>0/0/0; git commit -qm guest 0/0/0"]);
    let overlay = scratch.run(scratch.builder()?, guest)?;
    shell(scratch, user)?;
    nix::unistd::syncfs(File::open(&scratch.project)?)?;
    let (forecast, status) = timed(|| Ok(overlay.changes()?.forecast()?))?;
    let (committed, commit) = timed(|| Ok(overlay.commit(&CommitOptions::default(), |_| {})?))?;
    check(forecast.conflicts.is_empty() && committed.remaining.is_empty())?;
    shell(scratch, "test $(git log -1 --format=%s) = guest; git diff --quiet HEAD -- 0/0/0")?;
    overlay.discard()?;
    Ok([status, commit].map(|time| time.as_secs_f64()))
}
