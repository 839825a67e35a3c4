//! `--isolate`: the guest has the project as it was at the start, whatever the user does.

use crate::harness::{Execute, Host};

scenarios!(
    nothing_that_the_user_does_shows,
    a_running_guest_hears_of_no_edit,
    the_copy_looks_like_the_project,
    a_partial_commit_a_fork_and_an_undo_keep_the_copy,
    commits_land_on_what_the_user_did_meanwhile,
    a_policy_can_isolate,
    hidden_files_are_treated_as_without_it,
    what_cannot_be_isolated_is_refused,
);

const START: &[&str] = &["--isolate", "--name", "work"];
const RESUME: &[&str] = &["--name", "work"];

const HISTORY: &str = "mkdir src; seq 9 | tee src/a src/b > c; git add .; git commit -qm one
    git tag first; git branch side; echo two >> c; git commit -qam two; echo staged >> c; git add c";
const LOOK: &str = "find . -name .git -prune -o -type f -print | sort | xargs sha1sum
    git fsck --strict; git show-ref --head; git log -p --all; git status -sb; git diff HEAD";

fn nothing_that_the_user_does_shows(host: &Host) {
    let layouts = [
        "git init -qb main".to_owned(),
        "git init -qb main --object-format=sha256; git config core.splitIndex true".to_owned(),
        "git init -qb base ../main; git -C ../main commit -qm zero --allow-empty
         git -C ../main worktree add -qb main ../project"
            .to_owned(),
    ];
    for layout in layouts {
        let host = Host::new(host.user);
        let first = host.native(&format!("({layout}; {HISTORY}) >&2; {LOOK}")).ok();
        assert_eq!(host.sandboxed(START, LOOK).ok(), first, "{layout}");
        host.native(
            "git checkout -qf --orphan other; git rm -qrf .; echo new > new; git add new
             git commit -qm other; git branch -qD main side; git tag -d first
             git reflog expire --expire=now --all; git gc -q --prune=now",
        )
        .ok();
        assert_eq!(host.sandboxed(RESUME, LOOK).ok(), first, "{layout}");
        assert_eq!(host.usrun(&["status", "work"]).ok(), "", "{layout}");
    }
}

fn a_running_guest_hears_of_no_edit(host: &Host) {
    host.native("echo old | tee open changed > removed; mkdir ../shown").ok();
    // The shown folder follows the host, and its event comes after any of the project's.
    let watcher = r#"
import ctypes, os
libc = ctypes.CDLL(None)
events, file = libc.inotify_init(), open("open")
MODIFY_CREATE_DELETE = 0x302
for path in b".", b"../shown":
    assert libc.inotify_add_watch(events, path, MODIFY_CREATE_DELETE) > 0
print("ready", flush=True)
print(os.read(events, 4096)[16:].split(b"\0")[0].decode())
print(sorted(os.listdir()), file.read().strip(), open("changed").read().strip())
"#;
    let mut command = host.usrun_command(&["--isolate", "--show", "../shown", "--", "python3"]);
    let running = command.args(["-c", watcher]).start();
    running.wait_for("ready");
    host.native("echo new | tee open changed > added; rm removed; touch ../shown/done").ok();
    let output = running.finish().says("no changes").ok();
    assert_eq!(output, "ready\ndone\n['changed', 'open', 'removed'] old old\n");
    assert!(!host.usrun(&["list", "--json"]).ok().contains("name"));
}

fn the_copy_looks_like_the_project(host: &Host) {
    host.native(
        "mkdir -p d/empty; cp /bin/cat d/cat; echo x > d/a; ln d/a b; ln -s d/a link; mkfifo fifo
         truncate -s 1T sparse; touch $'odd\\xff'; chmod 500 d",
    )
    .ok();
    let look = "find . -printf '%p %y %m %n %i %s %T@ %C@ %l\\n' | sort | cat -v; stat -c %i - < b
                d/cat /proc/self/maps | grep -o \"$PWD.*\" | uniq; echo y >> b; cat d/a";
    let isolated = host.sandboxed(&["--isolate", "--discard"], look).ok();
    assert_eq!(isolated, host.native(look).ok());
}

fn a_partial_commit_a_fork_and_an_undo_keep_the_copy(host: &Host) {
    host.native("seq 9 | tee a b > c").ok();
    host.sandboxed(START, "true").ok();
    host.native("sed -i s/9/user/ a b c; touch new").ok();
    host.sandboxed(RESUME, "sed -i s/1/guest/ a; sed -i s/9/guest/ b").ok();
    let look = |name| host.sandboxed(&["--name", name], "ls; cat *").ok();
    let first = look("work");
    assert!(!first.contains("user"));
    host.usrun(&["commit", "work"]).exits(1).says("b: changed on the host");
    host.usrun(&["commit", "work", "--", "a"]).says("merged with your own edits: a").ok();
    assert_eq!(host.native("grep -v '[0-9]' a").ok(), "guest\nuser\n");
    host.usrun(&["fork", "work", "fork"]).ok();
    assert_eq!(look("fork"), first);
    assert_eq!(host.usrun(&["status", "fork"]).ok(), "M\tb\n");
    host.usrun(&["undo"]).ok();
    assert_eq!(look("work"), first);
    assert_eq!(host.usrun(&["status", "work"]).ok(), "M\ta\nM\tb\n");
}

fn commits_land_on_what_the_user_did_meanwhile(host: &Host) {
    host.native(&format!("git init -qb main; {HISTORY}; git commit -qm three")).ok();
    host.sandboxed(START, "true").ok();
    host.native("sed -i s/9/user/ src/a; git commit -qam user; git gc -q --prune=now").ok();
    // The file in the home folder stays behind, and keeps the overlay.
    host.sandboxed(RESUME, "touch ~/note; sed -i s/1/first/ src/a; git commit -qam first").ok();
    host.usrun(&["commit", "work"]).ok();
    let second = "sed -i s/first/second/ src/a; git commit -qam second; git log -3 --format=%s";
    assert_eq!(host.sandboxed(RESUME, second).ok(), "second\nfirst\nthree\n");
    host.usrun(&["commit", "work"]).ok();
    let look = "git fsck --strict --no-dangling; git status -s; git log -4 --format=%s; grep -v '[0-9]' src/a";
    assert_eq!(host.native(look).ok(), "second\nfirst\nuser\nthree\nsecond\nuser\n");
    host.sandboxed(RESUME, "git branch -qD side").ok();
    host.usrun(&["commit", "work"]).ok();
    assert_eq!(host.native("git branch").ok(), "* main\n");
}

fn a_policy_can_isolate(host: &Host) {
    host.write("../apart.toml", "files.isolate = true");
    host.write(".env", "KEY=dummy");
    host.sandboxed(&["--policy", "../apart.toml", "--name", "work"], "true").ok();
    host.write("later", "");
    assert_eq!(host.sandboxed(RESUME, "ls -A").ok(), "");
    host.native("! grep -r KEY=dummy $USRUN_HOME").ok();
}

fn hidden_files_are_treated_as_without_it(host: &Host) {
    host.native("mkdir -p old node_modules/a; echo KEY=dummy | tee .env {old,node_modules/a}/.env")
        .ok();
    let script = "mv old new; rm -r node_modules; mkdir -p node_modules/a
                  echo guest | tee .env node_modules/a/.env";
    host.sandboxed(START, script).ok();
    host.usrun(&["commit", "--all"]).exits(1).says("old/.env").says(".env: would overwrite");
    assert_eq!(
        host.native("cat .env {old,node_modules/a}/.env").ok(),
        "KEY=dummy\nKEY=dummy\nguest\n"
    );
}

fn what_cannot_be_isolated_is_refused(host: &Host) {
    host.sandboxed(RESUME, "touch file").ok();
    host.sandboxed(START, "true").exits(125).says("was started without --isolate");
    host.sandboxed(&["--isolate", "--persist", "cache"], "true")
        .exits(125)
        .says("commit it instead");
    assert_eq!(host.usrun(&["status"]).ok(), "A\tfile\n");
}

#[test]
fn a_copy_that_does_not_fit_leaves_nothing() {
    let script = "mkdir ../disk; mount -t tmpfs -o size=4m none ../disk; export USRUN_HOME=$PWD/../disk/state
        head -c 8M /dev/zero > large; usrun --isolate -- touch ran || ls -A $USRUN_HOME/overlays
        usrun --isolate --hide large -- echo fits";
    let output = crate::nothing_lost::with_mounts(script).says("cannot keep a copy of");
    assert_eq!(output.says("No space left").ok(), "fits\n");
}
