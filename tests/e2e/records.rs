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
    moving_the_top_drops_no_trusted_policy,
    a_policy_above_a_plain_folder_only_restricts,
    no_index_of_a_guests_unhides_an_env_file,
    a_tracked_env_file_stays_in_view_after_commits,
    a_planted_symlink_redirects_no_named_path,
    the_users_own_symlinks_are_followed,
);

/// Stands in for a sentry that was taken over, and wrote what it liked.
fn swap_store(host: &Host, from: &str, to: &str) {
    host.native(&format!("cd $USRUN_HOME/overlays; rm -r {to}/store; cp -a {from}/store {to}/"))
        .ok();
}

/// Leaves the overlay as releases did that kept the view only in the journal.
fn forget_view(host: &Host, name: &str) {
    for record in ["run", "spec.json"] {
        std::fs::remove_file(host.state.join("overlays").join(name).join(record)).unwrap();
    }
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

/// Runs `script` as a guest's committed work, whatever a commit would have held back of it.
fn as_if_committed(host: &Host, script: &str) {
    host.sandboxed(&["--commit"], "echo x >> committed").ok();
    host.native(script).ok();
}

fn moving_the_top_drops_no_trusted_policy(host: &Host) {
    let policy = "files.hide = ['*.pem', 'api/notes']\nenv.set.TRUSTED = 'yes'\n";
    let moves = [
        (".", "git init -q api", "yes"),
        (".", "git init -q --separate-git-dir other api", "yes"),
        (".", "rm -r .git", ""),
        ("inner", "rm -r inner/.git", "yes"),
    ];
    for (top, script, allowance) in moves {
        let host = Host::new(host.user);
        host.native(&format!(
            "git init -q; git init -q {top}; cd {top}; mkdir api; touch api/{{key.pem,notes,code}}"
        ))
        .ok();
        let top = host.project.join(top);
        host.write(top.join("usrun.toml"), policy);
        host.usrun_command(&["policy", "trust"]).current_dir(&top).run().ok();
        as_if_committed(&host, script);
        let folder = top.join(if script.contains("inner") { "." } else { "api" });
        let look = format!("ls '{}/api'; echo $TRUSTED", top.display());
        let run = || host.sandboxed_command(&["--discard"], &look).current_dir(&folder).run();
        assert_eq!(run().ok(), format!("code\n{allowance}\n"), "{script}");
        host.write(top.join("usrun.toml"), "");
        run().exits(125).says("has changed since you trusted it");
    }
}

fn a_policy_above_a_plain_folder_only_restricts(host: &Host) {
    host.native("git init -q clone; touch clone/key.pem").ok();
    host.write("usrun.toml", "files.hide = ['*.pem']\nenv.set.TRUSTED = 'yes'\n");
    host.usrun(&["policy", "trust"]).ok();
    let run = || {
        let mut command = host.sandboxed_command(&["--discard"], "ls; echo $TRUSTED");
        command.current_dir(host.project.join("clone")).run().ok()
    };
    assert_eq!(run(), "key.pem\n\n");
    as_if_committed(host, "true");
    assert_eq!(run(), "\n");
}

fn no_index_of_a_guests_unhides_an_env_file(host: &Host) {
    let track =
        "git update-index --add --cacheinfo 100644,$(echo x | git hash-object -w --stdin),.env";
    let scripts = [
        track.to_owned(),
        format!("{track}; mv .git/index .git/other; ln -s other .git/index"),
        format!("{track}; git update-index --split-index"),
        format!("cd api; git init -q; {track}"),
        format!("cd api; git init -q --separate-git-dir ../.git/api; {track}"),
        "git add -N .env api/.env".to_owned(),
    ];
    for script in scripts {
        let host = Host::new(host.user);
        host.native("git init -q; mkdir api; echo KEY=dummy | tee .env api/.env").ok();
        host.sandboxed(&["--commit"], &script);
        as_if_committed(&host, &format!("rm -rf .git api/.git; git init -q; {script}"));
        for folder in [".", "api"] {
            let mut command = host.sandboxed_command(&["--discard"], "find . -name .env");
            assert_eq!(command.current_dir(host.project.join(folder)).run().ok(), "", "{script}");
        }
    }
}

fn a_tracked_env_file_stays_in_view_after_commits(host: &Host) {
    host.native("git init -q; echo A=1 > .env; git add .env").ok();
    as_if_committed(host, "echo A=2 > .env; echo B=1 > .env.test; git add .env.test");
    assert_eq!(host.sandboxed(&["--discard"], "cat .env .env.test").ok(), "A=2\nB=1\n");
    host.native("git rm -qf --cached .env").ok();
    assert_eq!(host.sandboxed(&["--discard"], "ls -d .env*").ok(), ".env.test\n");
}

fn a_planted_symlink_redirects_no_named_path(host: &Host) {
    host.native(
        "mkdir -p data cache ../shared ~/private; echo KEY=dummy | tee .env ~/private/diary",
    )
    .ok();
    let plant = "rmdir data cache; ln -s ~/private data; ln -s .git/hooks cache; ln -s .env notes
                 ln -s ~/private/diary log; ln -s ~/private ../shared/link";
    host.sandboxed(&["--name", "work", "--show", "../shared"], plant).ok();
    host.usrun(&["commit", "work", "--all"]).ok();
    let named = [
        ["--show", "data"],
        ["--show", "data/diary"],
        ["--show", "notes"],
        ["--show", "../shared/link"],
        ["--persist", "data"],
        ["--persist", "cache"],
        ["--allow-socket", "data/diary"],
        ["--rootfs", "data"],
        ["--audit", "log"],
        ["--pcap", "log"],
    ];
    for options in named {
        host.sandboxed(&options, "true").exits(125).says("through the symlink");
    }
    // Nor does the project's new name, or another project, clear it.
    host.native("mkdir ../other; cd ..; mv project renamed").ok();
    let mut elsewhere = host.sandboxed_command(&["--show", "../renamed/data"], "true");
    elsewhere.current_dir(host.root.join("other")).run().exits(125).says("through the symlink");
    std::fs::rename(host.root.join("renamed"), &host.project).unwrap();
    assert_eq!(host.read("log").unwrap(), "KEY=dummy\n");
    assert_eq!(host.sandboxed(&["--show", "~/private"], "cat data/diary").ok(), "KEY=dummy\n");
}

fn the_users_own_symlinks_are_followed(host: &Host) {
    host.native(
        "mkdir ~/sets; echo rows > ~/sets/a; ln -s ~/sets data; ln -s ~/sets ../link; sleep .02",
    )
    .ok();
    as_if_committed(host, "true");
    for path in ["data", "../link"] {
        assert_eq!(host.sandboxed(&["--show", path], &format!("cat {path}/a")).ok(), "rows\n");
    }
}
