//! Whole overlays: which one a command means, `list`, `discard`, `fork` and `gc`.

use serde_json::Value;

use crate::harness::{Execute, Host};

scenarios!(
    only_work_is_kept_unasked,
    without_a_name_the_newest_or_the_only_one_is_meant,
    list_shows_project_and_command,
    a_fork_goes_its_own_way,
    gc_spares_uncommitted_work,
    unreadable_overlays_do_not_block_the_others,
);

fn names(host: &Host) -> Vec<String> {
    let listed: Vec<Value> = serde_json::from_str(&host.usrun(&["list", "--json"]).ok()).unwrap();
    listed.iter().map(|overlay| overlay["name"].as_str().unwrap().to_owned()).collect()
}

fn only_work_is_kept_unasked(host: &Host) {
    host.sandboxed(&[], "touch /tmp/file").ok();
    host.sandboxed(&["--discard"], "touch file").ok();
    assert_eq!(host.state.join("overlays").read_dir().unwrap().count(), 0);
    let run = host.sandboxed(&[], "touch file; false").exits(1);
    run.says(&format!("usrun commit {}", names(host)[0]));
    host.usrun(&["discard"]).ok();
    host.usrun(&["status"]).exits(125).says("has no overlay");
}

fn without_a_name_the_newest_or_the_only_one_is_meant(host: &Host) {
    host.sandboxed(&["--name", "older"], "touch a").ok();
    host.sandboxed(&["--name", "newer"], "touch b").ok();
    host.sandboxed_command(&["--name", "elsewhere"], "touch c").current_dir(&host.home).run().ok();
    assert_eq!(host.usrun(&["status"]).ok(), "A\tb\n");
    assert_eq!(host.usrun(&["status", "elsewhere"]).ok(), "A\tc\n");
    for command in ["commit", "discard"] {
        host.usrun(&[command]).exits(125).says("name one of newer, older");
    }
    host.usrun(&["discard", "newer"]).ok();
    host.usrun(&["commit"]).ok();
    assert_eq!(host.native("ls").ok(), "a\n");
}

fn list_shows_project_and_command(host: &Host) {
    host.usrun(&["--name", "work", "--", "sh", "-c", "seq 200000 > file"]).ok();
    let listing = host.usrun(&["list"]).ok();
    let row = listing.lines().nth(1).unwrap();
    assert!(row.starts_with("work ") && row.contains(" 1.2 MiB "), "{row}");
    assert!(row.ends_with(&format!("{}  sh -c 'seq 200000 > file'", host.project.display())));
}

fn a_fork_goes_its_own_way(host: &Host) {
    host.sandboxed(&["--name", "trunk"], "echo shared > file").ok();
    host.usrun(&["fork", "trunk", "branch"]).ok();
    host.usrun(&["fork", "trunk", "branch"]).exits(125).says("exists already");
    host.sandboxed(&["--name", "branch"], "echo more >> file").ok();
    assert_eq!(host.sandboxed(&["--name", "trunk"], "cat file").ok(), "shared\n");
    host.usrun(&["discard", "trunk"]).ok();
    host.usrun(&["commit"]).ok();
    assert_eq!(host.read("file").unwrap(), "shared\nmore\n");
}

fn gc_spares_uncommitted_work(host: &Host) {
    host.sandboxed(&["--commit"], "touch committed").ok();
    host.sandboxed(&["--name", "cache"], "touch ~/file").ok();
    host.sandboxed(&["--name", "work"], "touch file").ok();
    let running = host.sandboxed_command(&["--name", "busy"], "echo ready; sleep 1000").start();
    running.wait_for("ready");
    host.write(host.state.join("overlays/debris/store/file"), "");

    host.usrun(&["gc", "--force"]).says("--older-than").ok();
    assert_eq!(names(host), ["busy", "work", "cache"]);
    assert!(!host.state.join("overlays/debris").exists());
    host.usrun(&["gc", "--older-than", "0s"]).says("kept overlay work").ok();
    assert_eq!(names(host), ["busy", "work"]);
    host.usrun(&["undo"]).exits(1);
    host.usrun(&["gc", "--older-than", "0s", "--force"]).ok();
    assert_eq!(names(host), ["busy"]);
}

fn unreadable_overlays_do_not_block_the_others(host: &Host) {
    host.sandboxed(&["--name", "work"], "touch file").ok();
    host.write(host.state.join("overlays/newer/overlay.json"), r#"{"version": 99}"#);
    host.write(host.state.join("overlays/broken/overlay.json"), "{");
    host.write(host.state.join("overlays/work/overlay.json"), "");
    assert_eq!(host.usrun(&["status"]).ok(), "A\tfile\n");
    host.sandboxed(&["--name", "newer"], "true").exits(125).says("upgrade usrun");
    host.usrun(&["status", "broken"]).exits(125).says("damaged");
    host.usrun(&["discard", "broken"]).ok();
}
