//! Kills at random moments: what the guest synced is kept, and a commit is all or nothing.

use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};

use crate::harness::{Execute, Host, effort};

scenarios!(a_killed_sentry_loses_nothing_synced, a_killed_commit_is_all_or_nothing);

/// For each of the two users.
const SENTRY_KILLS: u32 = 100;
const COMMIT_KILLS: u32 = 20;

/// Changes files in every way that the journal records, and prints each round once it is synced.
const WRITER: &str = r#"
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
int main(int argc, char **argv) {
    char name[64];
    assert(mkdir(argv[1], 0777) == 0 && chdir(argv[1]) == 0);
    for (int round = 0;; round++) {
        int file = open("draft", O_CREAT | O_WRONLY | O_TRUNC, 0600), log = open("../log", O_WRONLY | O_APPEND);
        sprintf(name, "%d", round);
        assert(dprintf(file, "%s/%d\n", argv[1], round) > 0 && dprintf(log, "%s/%d\n", argv[1], round) > 0);
        assert(link("draft", "link") == 0 && rename("draft", name) == 0 && unlink("link") == 0);
        assert(fchmod(file, 0644) == 0 && fsync(file) == 0 && fsync(log) == 0);
        dprintf(1, "%s/%d\n", argv[1], round);
        close(file), close(log);
    }
}
"#;

fn a_killed_sentry_loses_nothing_synced(host: &Host) {
    host.write("../writer.c", WRITER);
    host.native("cc -o writer ../writer.c; echo start > log").ok();
    let (mut random, mut synced) = (Rng::with_seed(1), String::new());
    for run in 0..SENTRY_KILLS / effort(2, 1) {
        let running =
            host.usrun_command(&["--name", "work", "--", "./writer", &format!("run{run}")]).start();
        // One kill in ten lands while the overlay is being opened.
        if run % 10 != 9 {
            running.wait_for("\n");
        }
        let sentry = running.sentry();
        std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        kill(sentry, Signal::SIGKILL).unwrap();
        let output = running.finish().exits(125);
        let status = host.usrun(&["status"]).ok();
        for file in output.stdout.lines() {
            assert!(status.contains(&format!("A\t{file}\n")), "{file} is lost");
        }
        synced += &output.stdout;
    }
    host.usrun(&["commit"]).ok();
    let log = host.read("log").unwrap();
    for file in synced.lines() {
        assert_eq!(host.read(file), Some(format!("{file}\n")));
        assert!(log.starts_with("start\n") && log.contains(&format!("\n{file}\n")));
    }
}

fn a_killed_commit_is_all_or_nothing(host: &Host) {
    host.native("mkdir old; for n in {1..150}; do echo $n | tee $n > old/$n; done").ok();
    host.sandboxed(&["--name", "work"], "mv old new; for n in {1..150}; do echo more >> $n; done")
        .ok();
    let tree = || host.snapshot().without_times();
    let before = tree();
    let start = Instant::now();
    host.usrun(&["commit"]).ok();
    let (duration, after) = (start.elapsed(), tree());

    let mut random = Rng::with_seed(2);
    for _ in 0..COMMIT_KILLS / effort(2, 1) {
        let command = if host.read("new/1").is_some() { "undo" } else { "commit" };
        let running = host.usrun_command(&[command]).start();
        std::thread::sleep(duration.mul_f64(random.f64()));
        running.signal(Signal::SIGKILL);
        running.finish();
        host.usrun(&["list"]).ok();
        tree().assert_equals(if host.read("new/1").is_some() { &after } else { &before });
    }
}
