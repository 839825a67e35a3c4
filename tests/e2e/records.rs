//! The runner trusts only its own records: not the journal, and nothing that a guest committed.

use crate::harness::{Execute, Host};

scenarios!(
    the_journal_does_not_name_the_project,
    the_journal_does_not_unhide_a_file,
    an_overlay_without_a_recorded_view_is_whole,
    lost_records_are_rebuilt_only_in_the_project,
    a_renamed_project_is_named,
    a_replaced_project_is_named,
    a_project_restored_with_its_state_is_the_same,
);

/// Stands in for a sentry that was taken over, and wrote what it liked.
fn swap_store(host: &Host, from: &str, to: &str) {
    host.native(&format!("cd $USRUN_HOME/overlays; rm -r {to}/store; cp -a {from}/store {to}/"))
        .ok();
}

/// Leaves the overlay as releases did that kept the view only in the journal.
fn forget_view(host: &Host, name: &str) {
    std::fs::remove_file(host.state.join("overlays").join(name).join("run")).unwrap();
}

fn the_journal_does_not_name_the_project(host: &Host) {
    host.native("mkdir inner; echo old > decoy").ok();
    host.sandboxed(&["--name", "wide"], "echo new > decoy; touch planted inner/file").ok();
    for name in ["recorded", "older"] {
        let mut run = host.sandboxed_command(&["--name", name], "touch file");
        run.current_dir(host.project.join("inner")).run().ok();
        swap_store(host, "wide", name);
        if name == "older" {
            forget_view(host, name);
        }
        host.usrun(&["fork", name, "fork"]).ok();
        for name in [name, "fork"] {
            host.usrun(&["commit", name]);
            assert_eq!(
                host.native("cat decoy; ls . inner").ok(),
                "old\n.:\ndecoy\ninner\n\ninner:\nfile\n"
            );
            host.usrun_command(&["undo"]).current_dir(host.project.join("inner")).run().ok();
            host.usrun(&["discard", name]).ok();
        }
    }
}

fn the_journal_does_not_unhide_a_file(host: &Host) {
    let key = host.write(host.home.join(".ssh/key"), "dummy key");
    host.write(".env", "KEY=dummy");
    let options = ["--name", "wide", "--show", "~/.ssh/key", "--show", ".env"];
    host.sandboxed(&options, "mv ~/.ssh/key stolen; echo planted > .env").ok();
    host.native("rm -r $USRUN_HOME/logs").ok();
    for name in ["recorded", "older"] {
        host.sandboxed(&["--name", name], "touch file").ok();
        swap_store(host, "wide", name);
        if name == "older" {
            forget_view(host, name);
        }
        host.usrun(&["commit", name, "--all", "--force"]);
        assert_eq!(host.read("stolen"), None);
        assert_eq!(host.read(".env").unwrap(), "KEY=dummy");
        assert!(key.exists());
    }
}

fn an_overlay_without_a_recorded_view_is_whole(host: &Host) {
    host.native("git init -q; mkdir ../data; touch ../data/a .env.test key.pem; git add .env.test")
        .ok();
    let options = ["--name", "work", "--show", "../data", "--hide", "*.pem"];
    host.sandboxed(&options, "for f in ../data/a .env.test key.pem new; do echo x > $f; done").ok();
    let status = host.usrun(&["status", "--all", "--json"]).ok();
    forget_view(host, "work");
    assert_eq!(host.usrun(&["status", "--all", "--json"]).ok(), status);

    host.usrun(&["commit", "--all"]).exits(1).says("key.pem");
    assert_eq!(host.native("cat ../data/a .env.test key.pem new").ok(), "x\nx\nx\n");
    host.usrun(&["undo"]).ok();
    assert_eq!(host.sandboxed(&options, "cat ../data/a .env.test new").ok(), "x\nx\nx\n");
}

fn lost_records_are_rebuilt_only_in_the_project(host: &Host) {
    host.sandboxed(&["--name", "work"], "touch file").ok();
    let elsewhere = || host.usrun_command(&["status", "work"]).current_dir(&host.home).run();
    host.write(host.state.join("overlays/work/overlay.json"), "");
    assert_eq!(elsewhere().ok(), "A\tfile\n");
    host.write(host.state.join("overlays/work/run"), "");
    elsewhere().exits(125).says("in the overlay's project");
    host.usrun(&["commit", "work"]).ok();
    assert!(host.read("file").is_some());
}

fn a_renamed_project_is_named(host: &Host) {
    host.sandboxed(&["--name", "work"], "touch file").ok();
    let renamed = host.root.join("renamed");
    std::fs::rename(&host.project, &renamed).unwrap();
    let usrun = |args: &[&str]| host.usrun_command(args).current_dir(&renamed).run();
    for args in [&["commit", "work", "--force"][..], &["status"], &["--name", "work", "--", "true"]]
    {
        usrun(args).exits(125).says("has been renamed or removed");
    }
    assert!(usrun(&["diff", "work"]).says("has been renamed").ok().contains("b/file"));
    assert!(!host.project.exists());

    std::os::unix::fs::symlink(&renamed, &host.project).unwrap();
    usrun(&["commit", "work"]).exits(125).says("has been renamed or removed");
    std::fs::remove_file(&host.project).unwrap();
    std::fs::rename(&renamed, &host.project).unwrap();
    host.usrun(&["commit"]).ok();
}

fn a_replaced_project_is_named(host: &Host) {
    let replace = "cd ..; mkdir other; rm -r project; mv other project";
    host.sandboxed(&["--name", "forced"], "touch forced").ok();
    host.sandboxed(&["--name", "resumed"], "touch resumed").ok();
    let running = host.sandboxed_command(&["--discard"], "echo ready; sleep 1000").start();
    running.wait_for("ready");
    host.native(replace).ok();
    running.signal(nix::sys::signal::Signal::SIGTERM);
    running.finish().says("has been replaced");

    host.usrun(&["commit", "forced"]).exits(125).says("has been replaced");
    assert_eq!(host.native("ls").ok(), "");
    host.usrun(&["commit", "forced", "--force"]).ok();
    host.sandboxed(&["--name", "resumed", "--commit"], "true").says("has been replaced").ok();
    assert_eq!(host.native("ls").ok(), "forced\nresumed\n");
}

fn a_project_restored_with_its_state_is_the_same(host: &Host) {
    host.sandboxed(&["--name", "work"], "touch file").ok();
    host.native(
        "cd ..; mkdir backup; cp -a project state backup; rm -r project state; mv backup/* .",
    )
    .ok();
    host.usrun(&["commit"]).ok();
    assert!(host.read("file").is_some());
}
