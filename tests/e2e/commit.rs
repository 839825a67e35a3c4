//! Bringing changes to the host and back: `commit`, `--commit`, `undo` and `--persist`.

use nix::sys::signal::Signal;

use crate::harness::{Execute, Host, eventually};
use crate::running::Shell;

scenarios!(
    the_flag_commits_only_after_success,
    paths_take_a_part,
    what_the_host_would_run_is_held_back,
    outside_changes_need_naming,
    clean_edits_merge_and_others_conflict,
    hidden_files_survive,
    an_acl_lets_nobody_new_in,
    acls_land_and_outlast_earlier_commits,
    the_project_is_not_replaced_by_a_symlink_unasked,
    a_new_symlink_on_the_host_redirects_nothing,
    a_linked_worktree_commits_into_its_repository,
    undo_walks_back_and_spares_later_edits,
    undo_finds_a_free_name,
    persisted_files_reach_the_host_as_they_change,
    persisted_files_survive_a_crash,
    a_resumed_run_sees_a_rotated_token,
    a_persisted_file_comes_back_from_its_backup,
    moving_to_tmp_takes_no_later_work_along,
    a_local_clone_outlives_the_hosts_gc,
);

const WORK: &[&str] = &["--name", "work"];

fn the_flag_commits_only_after_success(host: &Host) {
    host.sandboxed(&["--commit", "--name", "work"], "echo one > file; exit 3")
        .exits(3)
        .says("nothing was committed");
    assert_eq!(host.read("file"), None);
    host.sandboxed(&["--commit", "--name", "work"], "echo two >> file")
        .says("committed 1 change")
        .ok();
    assert_eq!(host.read("file").unwrap(), "one\ntwo\n");
    assert_eq!(host.usrun(&["list", "--json"]).ok(), "[]\n");
}

fn paths_take_a_part(host: &Host) {
    host.sandboxed(WORK, "mkdir sub; touch sub/a sub/b c").ok();
    host.usrun(&["commit", "--", "typo"]).exits(125).says("no change");
    host.usrun(&["commit", "--", "sub/a"]).says("keeps 2 changes").ok();
    assert_eq!(host.native("find . -type f").ok(), "./sub/a\n");
    assert_eq!(host.usrun(&["status"]).ok(), "A\tc\nA\tsub/b\n");
}

fn what_the_host_would_run_is_held_back(host: &Host) {
    let script = "git init -q; touch file .envrc .git/hooks/pre-commit";
    host.sandboxed(&["--commit", "--quiet", "--name", "work"], script).exits(125).says(".envrc");
    assert!(host.read("file").is_some() && host.read(".git/HEAD").is_some());
    assert_eq!(host.usrun(&["status"]).ok(), "A\t.envrc\nA\t.git/hooks/pre-commit\n");
    host.usrun(&["commit"]).exits(1).says(".git/hooks/pre-commit: a git hook");
    host.usrun(&["commit", "--", ".envrc"]).ok();
    assert!(host.read(".envrc").is_some() && host.read(".git/hooks/pre-commit").is_none());
    host.usrun(&["commit", "--all"]).ok();
    assert!(host.read(".git/hooks/pre-commit").is_some());
}

fn outside_changes_need_naming(host: &Host) {
    host.sandboxed(WORK, "touch file ~/one ~/two").ok();
    host.usrun(&["commit"]).says("keeps 2 changes outside the project").ok();
    host.usrun(&["commit", "--", "../home/one"]).ok();
    assert_eq!(host.native("ls . ~ | grep -v :").ok(), "file\n\none\n");
}

fn clean_edits_merge_and_others_conflict(host: &Host) {
    host.native("seq 9 | tee merged > fought").ok();
    host.sandboxed(WORK, "sed -i s/1/guest/ merged fought; touch new").ok();
    host.native("sed -i s/9/host/ merged; sed -i s/1/host/ fought").ok();
    let before = host.snapshot();
    host.usrun(&["commit"]).exits(1).says("fought: changed on the host");
    host.sandboxed(&["--commit", "--name", "work"], "true").exits(125).says("--force");
    host.snapshot().assert_equals(&before);

    host.usrun(&["commit", "--", "merged"]).says("merged with your own edits").ok();
    assert_eq!(host.read("merged").unwrap(), "guest\n2\n3\n4\n5\n6\n7\n8\nhost\n");
    host.usrun(&["commit", "--force"]).ok();
    assert!(host.read("fought").unwrap().starts_with("guest\n"));
}

fn the_project_is_not_replaced_by_a_symlink_unasked(host: &Host) {
    host.sandboxed(&["--commit"], "top=$PWD; cd /; rmdir $top; ln -s ~ $top").exits(125);
    assert!(!host.project.is_symlink());
}

fn hidden_files_survive(host: &Host) {
    for (number, script) in [
        "rm -rf app",
        "echo mine > app/.env",
        "echo mine > x; mv x app/.env",
        "mkdir app/.env",
        "mv app moved",
        "mv app moved; mkdir app; echo mine > app/.env",
        "rm -rf app; echo file > app",
        "rm -rf app; ln -s /etc app",
    ]
    .into_iter()
    .enumerate()
    {
        host.native("rm -rf app moved x; mkdir app; echo dummy > app/.env; touch app/code").ok();
        let name = format!("try{number}");
        host.sandboxed(&["--name", &name], script).ok();
        for force in [&[][..], &["--force"]] {
            host.usrun(&[&["commit", &name, "--all"], force].concat());
            assert_eq!(host.read("app/.env").as_deref(), Some("dummy\n"), "after {script}");
            assert_eq!(host.native("grep -rl dummy .").ok(), "./app/.env\n", "after {script}");
        }
    }
}

/// `acl PATH RIGHTS` gives user 5 those rights, and `rights PATH...` prints them.
const ACL_TOOLS: &str = r#"acl() { python3 -c 'import os, struct, sys
owner = 7 if os.path.isdir(sys.argv[1]) else 6
entries = [(1, owner, -1), (2, int(sys.argv[2]), 5), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
packed = b"\2\0\0\0" + b"".join(struct.pack("<HHi", *it) for it in entries)
if sys.argv[3:]: print(os.getxattr(sys.argv[1], "system.posix_acl_access") == packed)
else: os.setxattr(sys.argv[1], "system.posix_acl_access", packed)' "$@"; }
rights() { python3 -c 'import os, sys
print(*(os.getxattr(path, "system.posix_acl_access")[14] for path in sys.argv[1:]))' "$@"; }"#;

fn an_acl_lets_nobody_new_in(host: &Host) {
    let acl = ACL_TOOLS;
    host.native(&format!("{acl}; touch old; acl old 6")).ok();
    host.sandboxed(&["--commit"], &format!("{acl}; echo a | tee old new; acl old 4; acl new 6"))
        .ok();
    assert_eq!(host.native(&format!("{acl}; acl old 4 is; acl new 0 is")).ok(), "True\nTrue\n");
}

fn acls_land_and_outlast_earlier_commits(host: &Host) {
    let attribute = |call| format!("python3 -c 'import os; print(os.{call})'");
    for (options, is_running) in [(&[][..], true), (&["--isolate"], true), (&["--isolate"], false)]
    {
        let host = Host::new(host.user);
        let native = |script: &str| host.native(&format!("{ACL_TOOLS}; {script}")).ok();
        native("mkdir folder; touch edited bare; acl edited 6; acl bare 7; acl folder 6");
        native(&attribute(r#"setxattr("edited", "user.a", b"")"#));
        let mut shell = is_running.then(|| Shell::start(&host, options));
        let mut guest = |script: &str| {
            let script = format!("{ACL_TOOLS}; {script}");
            match &mut shell {
                Some(shell) => shell.run(&script),
                None => host.sandboxed(&[options, &["--name", "job"]].concat(), &script).ok(),
            }
        };
        let look = "rights edited bare folder";
        // This one stays behind, and keeps the overlay.
        guest("touch ~/note; echo a > edited; acl bare 6; acl folder 4");
        host.usrun(&["commit", "job"]).ok();
        assert_eq!([native(look), guest(look)], ["6 6 4\n"; 2], "{options:?}");
        assert!(!host.usrun(&["status", "job"]).ok().contains("M\t"), "{options:?}");

        guest(&format!("acl bare 2; {}", attribute(r#"removexattr("edited", "user.a")"#)));
        host.usrun(&["commit", "job"]).ok();
        assert_eq!([native(look), guest(look)], ["6 2 4\n"; 2], "{options:?}");
        assert!(!native(&attribute(r#"listxattr("edited")"#)).contains("user.a"), "{options:?}");
    }
}

fn a_new_symlink_on_the_host_redirects_nothing(host: &Host) {
    host.native("mkdir sub ~/decoy; echo old | tee sub/file > ~/decoy/file").ok();
    host.sandboxed(WORK, "echo new | tee sub/file > sub/added").ok();
    host.native("rm -r sub; ln -s ~/decoy sub").ok();
    host.usrun(&["commit", "--all"]).exits(1);
    host.usrun(&["commit", "--all", "--force"]);
    assert_eq!(host.native("cd ~/decoy; grep -r '' .").ok(), "./file:old\n");
}

fn a_linked_worktree_commits_into_its_repository(host: &Host) {
    host.native("git init -q ../main; cd ../main; git commit -q --allow-empty -m first; git worktree add -q ../project").ok();
    host.sandboxed(WORK, "touch file; git add .; git commit -qm second").says("1 git commit").ok();
    host.usrun(&["commit"]).ok();
    assert_eq!(host.native("git status --short; git log --format=%s").ok(), "second\nfirst\n");
}

fn undo_walks_back_and_spares_later_edits(host: &Host) {
    host.write("file", "0\n");
    host.sandboxed(&["--commit", "--name", "first"], "echo 1 > file").ok();
    host.sandboxed(&["--commit", "--name", "second"], "echo 2 > file").ok();
    host.usrun(&["undo"]).says("back in overlay second").ok();
    assert_eq!(host.read("file").unwrap(), "1\n");
    assert!(host.usrun(&["diff", "second"]).ok().ends_with("-1\n+2\n"));
    host.usrun(&["undo"]).ok();
    assert_eq!(host.read("file").unwrap(), "0\n");
    host.usrun(&["undo"]).exits(1).says("no commit");

    host.usrun(&["commit", "first"]).ok();
    host.write("file", "edited since\n");
    host.usrun(&["undo"]).exits(1).says("  file\n");
    assert_eq!(host.read("file").unwrap(), "edited since\n");
    host.usrun(&["status", "first"]).exits(125).says("no overlay named");
}

fn undo_finds_a_free_name(host: &Host) {
    host.sandboxed(&["--commit", "--name", "work"], "touch first").ok();
    host.sandboxed(WORK, "touch second").ok();
    let message = host.usrun(&["undo"]).exits(0).stderr;
    assert_eq!(
        host.usrun(&["status", message.split_whitespace().last().unwrap()]).ok(),
        "A\tfirst\n"
    );
    assert_eq!(host.usrun(&["status", "work"]).ok(), "A\tsecond\n");
}

fn persisted_files_reach_the_host_as_they_change(host: &Host) {
    let login = host.write(host.home.join(".codex/auth.json"), "old\n");
    let options = ["--discard", "--persist", "~/.codex/auth.json", "--persist", "~/new/history"];
    let script = "cd; cat .codex/auth.json; echo first > .codex/t; mv .codex/t .codex/auth.json; read
                  echo last > .codex/auth.json; mkdir -p new; echo line > new/history; touch new/other";
    let mut running =
        host.sandboxed_command(&options, script).stdin(std::process::Stdio::piped()).start();
    eventually("the file is copied out", || host.read(&login).unwrap() == "first\n");
    std::io::Write::write_all(&mut running.take_stdin(), b"\n").unwrap();
    assert_eq!(running.finish().ok(), "old\n");
    assert_eq!(host.native("cd; cat .codex/* new/*; ls new").ok(), "last\nline\nhistory\n");
}

fn persisted_files_survive_a_crash(host: &Host) {
    let login = host.write(host.home.join(".netrc"), "old\n");
    let script = "echo new > ~/.netrc; sync ~/.netrc; echo ready; sleep 1000";
    let running = host.sandboxed_command(&["--persist", "~/.netrc"], script).start();
    running.wait_for("ready");
    running.signal(Signal::SIGKILL);
    running.finish();
    eventually("the sentry is gone", || !host.usrun(&["list"]).ok().contains("running"));
    host.usrun(&["list"]).ok();
    assert_eq!(host.read(&login).unwrap(), "new\n");
}

fn a_resumed_run_sees_a_rotated_token(host: &Host) {
    let token = host.write(host.home.join("token"), "A\n");
    let options = ["--name", "work", "--persist", "~/token"];
    host.sandboxed(&options, "echo B > ~/token; touch file").ok();
    host.write(&token, "C\n");
    host.sandboxed(&options, "echo more >> ~/token").ok();
    assert_eq!(host.read(&token).unwrap(), "C\nmore\n");
}

fn a_persisted_file_comes_back_from_its_backup(host: &Host) {
    let token = host.write("token", "A\n");
    let script = "mv token backup; echo B > token; read; mv backup token";
    let mut command = host.sandboxed_command(&["--discard", "--persist", "token"], script);
    let mut running = command.stdin(std::process::Stdio::piped()).start();
    eventually("the file is copied out", || host.read(&token).unwrap() == "B\n");
    std::io::Write::write_all(&mut running.take_stdin(), b"\n").unwrap();
    running.finish().ok();
    assert_eq!(host.read(&token).unwrap(), "A\n");
}

fn moving_to_tmp_takes_no_later_work_along(host: &Host) {
    host.native("mkdir d calm; seq 20 | tee f g d/x d/y calm/x").ok();
    let script = "mv d calm g /tmp; mv f /tmp/f.orig; sed s/^1$/guest/ /tmp/f.orig > f";
    host.sandboxed(WORK, script).ok();
    host.native("sleep 0.03; sed -i s/^20$/user/ f; echo user | tee -a d/x d/new g").ok();
    host.usrun(&["commit"]).exits(1).says("3 conflicts").says("d/new").says("d/x").says("g: ");
    host.usrun(&["commit", "--", "f", "calm"]).ok();
    assert_eq!(host.native("grep '[a-z]' f; ls").ok(), "guest\nuser\nd\nf\ng\n");
    host.usrun(&["commit"]).exits(1).says("3 conflicts");
}

fn a_local_clone_outlives_the_hosts_gc(host: &Host) {
    let commit = "git -c user.name=Test -c user.email=a@b.test commit -qam";
    host.native(&format!("git init -q; echo one > f; git add f; {commit} first")).ok();
    host.sandboxed(WORK, &format!("git clone -q . sub; cd sub; echo two > f; {commit} second"))
        .ok();
    host.native("git gc -q").ok();
    host.usrun(&["commit"]).ok();
    let log = host.native("git fsck && cd sub && git fsck && git log --format=%s");
    assert_eq!(log.ok(), "second\nfirst\n");
}
