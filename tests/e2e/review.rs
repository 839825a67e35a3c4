//! Seeing what a run changed: `status`, `diff` and the closing summary.

use serde_json::{Value, json};

use crate::harness::{Execute, Host};

scenarios!(
    status_has_a_line_for_each_change,
    a_file_left_the_same_is_no_change,
    paths_filter_from_the_working_folder,
    git_ignored_and_outside_files_are_folded,
    ignore_rules_cannot_fold_changes_to_the_users_files,
    risky_files_are_marked_also_in_folds,
    diff_prints_gits_format,
    stat_and_json,
    odd_names_stay_text,
    reviewing_runs_nothing_of_the_guests,
    status_works_while_the_sandbox_runs,
    the_summary_says_what_changed_and_what_to_type,
);

const WORK: &[&str] = &["--name", "work"];

fn status_has_a_line_for_each_change(host: &Host) {
    host.native("for f in changed gone moved edited mode typed; do seq 10 | sed s/^/$f/ > $f; done; mkdir empty").ok();
    let script = "echo >> changed; rm gone typed; mv moved there; mv edited here; echo x >> here
                  chmod +x mode; ln -s x typed; rmdir empty; mkdir -p new/hollow; touch new/file";
    host.sandboxed(WORK, script).ok();
    let expected = "M\tchanged\nD\tempty/\nD\tgone\nR090\tedited\there\nM\tmode\nA\tnew/file\n\
                    A\tnew/hollow/\nR100\tmoved\tthere\nT\ttyped\n";
    assert_eq!(host.usrun(&["status"]).ok(), expected);
}

fn a_file_left_the_same_is_no_change(host: &Host) {
    host.write("file", "same\n");
    host.sandboxed(WORK, "echo same > file; touch /tmp/private; mkdir brief; rmdir brief")
        .says("no changes")
        .ok();
    assert_eq!(host.usrun(&["status"]).ok(), "");
    assert_eq!(host.usrun(&["diff"]).ok(), "");
}

fn paths_filter_from_the_working_folder(host: &Host) {
    host.native("git init -q; mkdir sub").ok();
    host.sandboxed(WORK, "touch top sub/inner sub/other").ok();
    let status = |path| {
        host.usrun_command(&["status", "--", path]).current_dir(host.project.join("sub")).run().ok()
    };
    assert_eq!(status("inner"), "A\tsub/inner\n");
    assert_eq!(status("."), "A\tsub/inner\nA\tsub/other\n");
    assert_eq!(status("../top"), "A\ttop\n");
}

fn git_ignored_and_outside_files_are_folded(host: &Host) {
    host.native("git init -q; echo /build > .gitignore; git add .; git commit -qm First").ok();
    let script = "touch source ~/note; mkdir build; touch build/{a,b}; git add .; git commit -qm 'Add the source'";
    host.sandboxed(WORK, script)
        .says("1 added, 1 git commit, 2 ignored by git, 1 outside the project")
        .ok();

    let status = host.usrun(&["status"]).says(" in .git\n").says("Add the source\n");
    let status =
        status.says("2 changes that git ignores: build\n").says("1 change outside the project");
    assert!(!status.stderr.contains("First"));
    assert_eq!(status.ok(), "A\tsource\n");
    assert_eq!(host.usrun(&["status", "--", "build"]).ok(), "A\tbuild/a\nA\tbuild/b\n");
    let all = host.usrun(&["status", "--all"]).ok();
    for line in ["M\t.git/index\n", "A\tbuild/a\n", &format!("A\t{}/note\n", host.home.display())] {
        assert!(all.contains(line), "{all}");
    }
}

fn ignore_rules_cannot_fold_changes_to_the_users_files(host: &Host) {
    host.native("git init -q; echo '*.log' > .gitignore; touch code kept.log old.log; git add -f code kept.log").ok();
    host.sandboxed(WORK, "echo '*' > .gitignore; echo x | tee code kept.log old.log").ok();
    assert_eq!(
        host.usrun(&["status"]).says("old.log").ok(),
        "M\t.gitignore\nM\tcode\nM\tkept.log\n"
    );
}

fn risky_files_are_marked_also_in_folds(host: &Host) {
    host.native("git init -q; echo deps > .gitignore").ok();
    let script =
        "mkdir deps; touch deps/build.rs; ln -s /etc link; echo true > .git/hooks/pre-commit";
    host.sandboxed(WORK, script)
        .says("worth a look: .git/hooks/pre-commit (held back: a git hook)")
        .ok();
    let status =
        host.usrun(&["status"]).says("! deps/build.rs (").says("! link (a symlink that leaves");
    assert_eq!(status.ok(), "A\t.git/hooks/pre-commit\nA\tlink\n");

    host.write("../patch", host.usrun(&["diff"]).says("name it to see it").ok());
    host.native("git apply --check ../patch").ok();
    assert!(host.usrun(&["diff", "--", ".git/hooks"]).ok().ends_with("+true\n"));
}

fn diff_prints_gits_format(host: &Host) {
    host.native("seq 20 > file; printf end > short; git init -q; git add .").ok();
    let script = "sed -i -e 2d -e 's/^15$/x/' file; chmod +x file; printf 'end\\nmore' > short";
    host.sandboxed(WORK, script).ok();
    let ours = host.usrun(&["diff"]).ok();
    assert_eq!(ours, host.native(&format!("{script}; git diff | grep -v ^index")).ok());
}

fn stat_and_json(host: &Host) {
    host.write("text", "one\ntwo\n");
    host.sandboxed(WORK, "printf 'one\\n2\\n3\\n' > text; printf '\\0' > blob").ok();
    let expected =
        " blob |   Bin\n text |     3 ++-\n 2 files changed, 2 insertions(+), 1 deletion(-)\n";
    assert_eq!(host.usrun(&["diff", "--stat"]).ok(), expected);

    let parse = |args| serde_json::from_str::<Value>(&host.usrun(args).ok()).unwrap();
    let version = |size| json!({"kind": "file", "mode": "0644", "size": size, "target": null});
    let expected = json!({
        "name": "work", "project": host.project, "git_commits": [], "conflicts": [], "git_remarks": [],
        "changes": [{
            "status": "M", "path": "text", "from": null, "old": version(8), "new": version(8),
            "fold": null, "hold": null, "mark": null,
        }],
    });
    assert_eq!(parse(&["status", "--json", "--", "text"]), expected);
    let diff = parse(&["diff", "--json"]);
    assert_eq!(
        (&diff[0]["binary"], &diff[1]["added"], &diff[1]["removed"]),
        (&json!(true), &json!(2), &json!(1))
    );
    assert_eq!(diff[1]["patch"], host.usrun(&["diff", "--", "text"]).ok());

    let rows = parse(&["syscalls", "--json"]);
    assert_eq!(
        (&rows[1]["name"], &rows[1]["number"], &rows[1]["route"]),
        (&json!("write"), &json!(1), &json!("pass"))
    );
    assert!(rows.as_array().unwrap().iter().all(|row| row["reason"].is_string()));
}

fn odd_names_stay_text(host: &Host) {
    let script = r#"mkdir $'\e[2J'; printf '\e]0;title\a\r\302\233\n' > $'\e[2J/a\n\302\233\xff'; ln -s / $'\e[1m'
                    git init -q; git commit -q --allow-empty -m $'\e[2J'; touch ~/$'\e[2J'"#;
    let run = host.sandboxed(WORK, script).exits(0);
    assert!(host.usrun(&["status"]).ok().contains("A\t\"\\033[2J/a\\n\\302\\233\\377\"\n"));
    let commands = [
        &["status", "--all"][..],
        &["status"],
        &["status", "--json"],
        &["diff", "--json"],
        &["diff", "--stat"],
        &["list"],
        &["commit"],
    ];
    for output in commands.iter().map(|args| host.usrun(args).exits(0)).chain([run]) {
        let text = output.stdout + &output.stderr;
        assert!(!text.contains(|c: char| c.is_control() && !"\n\t".contains(c)), "{text:?}");
    }
}

fn reviewing_runs_nothing_of_the_guests(host: &Host) {
    host.native("git init -q; touch file; git add .; git commit -qm first").ok();
    let trap =
        host.write_program("trap", format!("#!/bin/sh\ntouch '{}/sprung'\n", host.root.display()));
    let script = format!(
        "echo x > file; git commit -qam second; echo '* diff=t filter=t' > .gitattributes
         for key in core.fsmonitor core.pager diff.external diff.t.textconv filter.t.clean; do git config $key '{}'; done
         cp trap .git/hooks/post-index-change",
        trap.display()
    );
    host.sandboxed(WORK, &script).ok();
    for args in [
        &["status"][..],
        &["diff"],
        &["commit", "--all"],
        &["--name", "next", "--", "touch", "new"],
        &["status"],
        &["diff"],
    ] {
        host.usrun(args).ok();
    }
    assert_eq!(host.read("../sprung"), None);
    host.native("git status").ok();
    assert!(host.read("../sprung").is_some());
}

fn status_works_while_the_sandbox_runs(host: &Host) {
    let running =
        host.sandboxed_command(WORK, "touch file; sync file; echo ready; sleep 1000").start();
    running.wait_for("ready");
    assert_eq!(host.usrun(&["status"]).ok(), "A\tfile\n");
    assert!(host.usrun(&["list"]).ok().contains("running"));
    host.usrun(&["discard"]).exits(125).says("is in use");
}

fn the_summary_says_what_changed_and_what_to_type(host: &Host) {
    host.write("old", "");
    let expected = "usrun: overlay work: 1 added, 1 deleted\n\
                    usrun: next: `usrun diff work`, then `usrun commit work` or `usrun discard work`\n";
    assert_eq!(host.sandboxed(WORK, "rm old; echo > new").exits(0).stderr, expected);
    assert_eq!(host.sandboxed(&["--discard"], "rm old").stderr, "usrun: discarded: 1 deleted\n");
    assert_eq!(host.sandboxed(&["--quiet"], "rm old").stderr, "");
}
