//! Commits that meet each other, damaged records, full disks and awkward filesystems.

use crate::harness::{Execute, Host, Output, User};

scenarios!(
    commits_from_two_state_folders_take_turns,
    a_commit_waits_for_one_to_a_project_above_it,
    a_damaged_journal_is_reported_and_a_fork_salvages_it,
    a_damaged_log_blocks_only_its_project,
    a_hidden_file_that_stays_behind_is_named,
    holes_are_not_read,
);

const WORK: &[&str] = &["--name", "work"];

fn commits_from_two_state_folders_take_turns(host: &Host) {
    let in_state = |name: &str, mut command: std::process::Command| {
        command.env("USRUN_HOME", host.root.join(name)).start()
    };
    for round in 0..5 {
        host.native("for i in $(seq 40); do echo host > f$i; done").ok();
        let overlay = format!("round-{round}");
        for name in ["a", "b"] {
            let script = format!("for f in f*; do echo {name} > $f; done");
            in_state(name, host.sandboxed_command(&["--name", &overlay], &script)).finish().ok();
        }
        let commits =
            ["a", "b"].map(|name| in_state(name, host.usrun_command(&["commit", &overlay])));
        let winner = match commits.map(|commit| commit.finish().code) {
            [0, 1] => "a\n",
            [1, 0] => "b\n",
            codes => panic!("{codes:?}"),
        };
        assert_eq!(host.native("cat $(ls -A) | sort -u").ok(), winner);
    }
}

fn a_commit_waits_for_one_to_a_project_above_it(host: &Host) {
    host.sandboxed(WORK, "touch file").ok();
    let script = format!(
        "exec 3<..; flock 3; {} commit 3<&- 2>../said &
         until grep -qs waiting ../said; do sleep .05; kill -0 $!; done
         test ! -e file; flock -u 3; wait $!; test -e file",
        host.usrun_binary().display()
    );
    host.native(&script).ok();
}

fn a_damaged_journal_is_reported_and_a_fork_salvages_it(host: &Host) {
    host.sandboxed(WORK, "for i in $(seq 20); do echo data > f$i; done").ok();
    let store = host.state.join("overlays/work/store");
    let mut journal = std::fs::read(store.join("journal")).unwrap();
    let name = journal.windows(4).rposition(|bytes| bytes == b"\x03f10").unwrap();
    journal[name + 1] = b'g';
    std::fs::write(store.join("journal"), journal).unwrap();
    for args in [&["status"][..], &["diff"], &["commit"], &["--name", "work", "--", "true"]] {
        host.usrun(args).exits(125).says("is damaged at byte").says("usrun fork");
    }
    assert_eq!(store.join("content").read_dir().unwrap().count(), 20);
    host.usrun(&["fork", "work", "saved"]).says("lacks some changes").says("/content/").ok();
    host.usrun(&["commit", "saved"]).says("committed 19 changes").ok();
}

fn a_damaged_log_blocks_only_its_project(host: &Host) {
    host.write("file", "old");
    host.sandboxed(&["--commit"], "echo new > file").ok();
    let script = "mkdir ../other; cd ../state/commits; record=$(echo 0*); ln -s $record pending
        mv $record/undo/log.{done,swapping}; truncate -s 30 $record/undo/log.swapping
        echo -n $PWD/$record";
    let record = host.native(script).ok();
    let mut elsewhere = host.sandboxed_command(&["--commit"], "touch new");
    elsewhere.current_dir(host.root.join("other")).run().says(&record).ok();
    assert!(host.root.join("other/new").exists());
    host.usrun(&["gc", "--force", "--older-than", "0s"]).ok();
    assert_eq!(host.read(format!("{record}/undo/old/0")).unwrap(), "old");

    host.sandboxed(WORK, "touch later").ok();
    for command in ["commit", "undo"] {
        host.usrun(&[command]).exits(125).says(&format!("move away or remove {record}"));
    }
    host.native(&format!("rm -r {record}")).ok();
    host.usrun(&["commit"]).says("committed 1 change").ok();
}

fn a_hidden_file_that_stays_behind_is_named(host: &Host) {
    for (folder, script) in [
        ("moved", "mv moved new"),
        ("removed", "rm -r removed"),
        ("refilled", "mv refilled backup; mkdir refilled"),
    ] {
        host.write(format!("{folder}/file"), "");
        host.write(format!("{folder}/deep/.env"), "KEY=dummy");
        let hidden = format!("{folder}/deep/.env");
        host.sandboxed(&["--commit", "--quiet"], script)
            .says(&hidden)
            .says("stays")
            .says("usrun: warning: ")
            .ok();
        assert_eq!(host.read(hidden).unwrap(), "KEY=dummy");
    }
}

/// Reading a terabyte would outlast the deadline.
fn holes_are_not_read(host: &Host) {
    host.native("truncate -s 1T same grown; truncate -s 1M small; cp small ../small").ok();
    host.sandboxed(WORK, ": >> same; printf x | tee -a grown >> small").ok();
    assert_eq!(host.usrun(&["status"]).ok(), "M\tgrown\nM\tsmall\n");
    let patch = host.usrun(&["diff"]).says("lacks the content of grown").ok();
    assert!(patch.contains("Binary files a/grown and b/grown differ\n"), "{patch}");
    host.write("../patch", patch);
    host.native("git apply --check --exclude=grown ../patch; ! git apply --check ../patch").ok();
    host.usrun(&["commit"]).ok();
    assert_eq!(host.native("tail -c1 grown").ok(), "x");
}

/// Looking at every folder above each file anew would outlast the deadline.
#[test]
fn a_deep_tree_is_reviewed() {
    let host = Host::new(User::Invoking);
    let script = "deep=$(printf 'd/%.0s' {1..1900}); mkdir -p $deep; cd $deep; touch {1..2000}";
    host.sandboxed(&["--name", "work", "--quiet"], script).ok();
    assert_eq!(host.usrun(&["status"]).ok().lines().count(), 2000);
}

/// Runs a script that may mount, in namespaces of its own. `usrun` is on its PATH.
pub fn with_mounts(script: &str) -> Output {
    let host = Host::new(User::Invoking);
    let script = format!("usrun() {{ {} \"$@\"; }}\n{script}", host.usrun_binary().display());
    let mut command = host.command("unshare");
    command.args([
        "--map-root-user",
        "--mount",
        "bash",
        "--norc",
        "-exo",
        "pipefail",
        "-c",
        &script,
    ]);
    command.run()
}

#[test]
fn a_full_disk_still_allows_a_look_a_partial_commit_and_a_resume() {
    // On tmpfs a hard link takes an inode, and a partial commit links each file that remains.
    for (options, runaway, before_commit) in [
        ("size=16m", "cat /dev/zero > junk/log", "fill"),
        ("size=16m,nr_inodes=400", "for i in $(seq 500); do echo > junk/$i || break; done", "true"),
    ] {
        let script = format!(
            "mkdir ../disk; mount -t tmpfs -o {options} none ../disk; export USRUN_HOME=$PWD/../disk/state
            mkdir ../disk/project; cd ../disk/project
            usrun --name work -- sh -c 'mkdir junk; echo work | tee one > two'
            fill() {{ usrun --name work -- sh -c '{runaway}' || true; }}
            fill; usrun status | grep two; usrun diff -- one | grep '^+work'
            usrun --name work -- sh -c 'rm -f junk/*'
            {before_commit}; usrun commit work -- one; grep work one
            usrun --name work -- cat two | grep work"
        );
        with_mounts(&script).ok();
    }
}

#[test]
fn checkpoints_do_not_fill_a_small_disk() {
    let script = "mkdir ../disk; mount -t tmpfs -o size=16m none ../disk; export USRUN_HOME=$PWD/../disk/state
        for n in $(seq 8); do usrun --name work -- sh -c \"rm -f *; head -c 3M /dev/zero > $n\"; done
        usrun status";
    assert_eq!(with_mounts(script).ok(), "A\t8\n");
}

/// As in a container's build: the project, and then the state too, lie in a lower layer.
#[test]
fn commit_and_undo_work_on_overlayfs() {
    let script = r#"
        mkdir -p ../base/project ../top; cd ../base/project
        mkdir -p gone/deep moved/deep retyped; touch {gone,moved}/deep/file retyped/file
        echo old > changed; ln changed linked; chmod 555 gone/deep
        picture() { find . -printf '%p %y %m\n' | sort; cat changed; }
        before=$(picture); root=$(realpath ../..); lower=$root/base; cd $root
        export USRUN_HOME=$root/top/state
        next_layer() {
            cd $root; [ $1 = 1 ] || umount top; mkdir upper$1 work$1
            mount -t overlay -o userxattr,lowerdir=$lower,upperdir=upper$1,workdir=work$1 none top
            lower=$root/upper$1:$lower; cd top/project
        }
        next_layer 1
        usrun --name work -- sh -c 'chmod 755 gone/deep; rm -r gone retyped; mv moved there
            touch retyped; rm changed; echo new > changed; mv linked renamed'
        after=$(usrun --name work -- bash -c "$(declare -f picture); picture")
        usrun commit; [ "$(picture)" = "$after" ]
        usrun undo; [ "$(picture)" = "$before" ]
        next_layer 2; usrun commit; [ "$(picture)" = "$after" ]
        next_layer 3; usrun undo; [ "$(picture)" = "$before" ]
        usrun commit; [ "$(picture)" = "$after" ]"#;
    with_mounts(script).ok();
}
