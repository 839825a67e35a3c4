//! Where files and history must agree after both sides have worked.

use super::Git;
use crate::harness::{Execute, Host};

scenarios!(git:
    a_merge_does_not_bring_back_what_the_user_took_out,
    published_commits_are_merged_and_not_rewritten,
    commits_that_have_landed_from_a_fork_are_skipped,
    files_follow_gits_merge,
    the_guests_reset_does_not_revert_the_users_commit,
    edits_that_build_on_another_branch_wait_for_it,
    the_users_edits_stay_while_the_stash_that_holds_them_does,
    a_followed_branch_brings_its_lfs_files,
    what_only_a_gitlink_or_an_outside_worktree_has_is_not_lost,
    a_moved_submodule_works,
    the_users_own_settings_stand,
);

fn a_merge_does_not_bring_back_what_the_user_took_out(host: &Host) {
    host.init();
    host.user("save secret");
    host.agent(
        "t",
        "git switch -qc side; save a; git switch -q main; git merge -q --no-ff --no-edit side",
    );
    host.user("git reset -q --hard HEAD~; save b");
    host.land("t").exits(1).says(".git/refs/heads/main");
    assert_eq!(host.log("main"), "b first");
}

fn published_commits_are_merged_and_not_rewritten(host: &Host) {
    host.init();
    host.user("git remote add origin /nowhere");
    let pushed = host
        .agent("one", "save a; git update-ref refs/remotes/origin/main HEAD; git rev-parse HEAD");
    host.agent("two", "save b; git tag v1");
    host.user("save c");
    host.land("one").exits(0).says("merged with yours");
    assert_eq!(host.user("git rev-parse main^2"), pushed);
    host.land("two").exits(0).says("stay on the commits from before the replay: tag v1");
}

fn commits_that_have_landed_from_a_fork_are_skipped(host: &Host) {
    host.init();
    host.agent("one", "save file a; save file b");
    host.usrun(&["fork", "one", "two"]).ok();
    host.agent("two", "save c");
    host.user("save mine");
    ["one", "two"].iter().for_each(|name| _ = host.land(name).exits(0));
    assert_eq!((host.log("main"), host.status()), ("c b a mine first".into(), String::new()));
}

fn files_follow_gits_merge(host: &Host) {
    host.init();
    host.user(
        "mkdir old; seq 20 >old/a; seq 21 40 >b; seq 300000 >big; git add .; git commit -qm more",
    );
    let edit = |word: &str, line: u32, files: &str| {
        format!("sed -i '{line}s/.*/{word}/' {files}; git commit -qam {word}")
    };
    host.agent("t", &format!("git mv b c; {}", edit("guest", 1, "old/a c big")));
    host.user(&format!("git mv old new; {}", edit("user", 20, "new/a b big")));
    let before = host.describe();
    host.user("echo unsaved >>new/a");
    host.land("t").exits(1).says("new/a");
    host.user("git checkout -q new/a");
    host.land("t").exits(0);
    assert_eq!(
        host.user("git status -s; ls | xargs; grep -h '[a-z]' new/a c big | xargs"),
        "big c file new\nguest user guest user guest user\n"
    );
    host.usrun(&["undo"]).exits(0);
    assert!(host.describe() == before);
}

fn the_guests_reset_does_not_revert_the_users_commit(host: &Host) {
    host.init();
    for (number, first) in
        ["git update-index --really-refresh --force-write-index", "save a"].iter().enumerate()
    {
        let script = format!("{}{first}; echo ready; for try in $(seq 1000); do grep -q user{number} file && [ -e new{number} ] && break; sleep 0.1; done
            git checkout -q .; git clean -qf; echo x >own{number}", super::SAVE);
        let guest = host.sandboxed_command(&["--name", "t"], &script).start();
        guest.wait_for("ready");
        host.user(&format!("save file user{number}; save new{number}"));
        guest.finish().exits(0);
        host.land("t").exits(0).says(&format!("yours stay: file, new{number}"));
        assert_eq!(host.status(), format!("?? own{number}\n"));
        host.user("git clean -qf");
    }
}

fn edits_that_build_on_another_branch_wait_for_it(host: &Host) {
    host.init();
    host.agent("t", "git switch -qc side; save file committed; save deep/new; echo loose >>file");
    host.user("save mine");
    host.land("t").exits(1).says("uncommitted edits build on branch side");
    assert_eq!(host.user("git status -s; ls | xargs; git switch -q side"), "file mine\n");
    host.land("t").exits(0);
    assert_eq!(host.user("git status -s; xargs <file"), " M file\nfirst committed loose\n");

    host.user("git checkout -q .");
    host.agent("t", "git switch -qc held; save .envrc; save other");
    host.land("t").exits(1).says("branch held waits");
    assert_eq!(host.status(), "");
}

fn the_users_edits_stay_while_the_stash_that_holds_them_does(host: &Host) {
    host.init();
    host.user("save notes; git branch side; save file main; git switch -q side; save file side; echo mine >>notes");
    for work in
        ["git rebase --autostash main >/dev/null 2>&1 || true", "echo x >.envrc; git stash -qu"]
    {
        let before = host.describe();
        host.agent("t", work);
        host.land("t").exits(1);
        assert_eq!(host.describe(), before, "{work}");
        host.usrun(&["discard", "t"]).ok();
    }
}

fn a_followed_branch_brings_its_lfs_files(host: &Host) {
    host.init();
    host.user(
        "git lfs install --local; save .gitattributes '*.bin filter=lfs -text'; git branch side",
    );
    host.agent("t", "git switch -q side; save big.bin; git switch -q main");
    host.user("git switch -q side");
    host.land("t").exits(0);
    assert_eq!(
        host.user("git status -s; cat big.bin; git lfs fsck --objects >/dev/null"),
        "big.bin\n"
    );
}

const SUBMODULE: &str = "git init -qb main ../source; (cd ../source; save lib)
    git -c protocol.file.allow=always submodule -q add ../source lib; git commit -qm module";

fn what_only_a_gitlink_or_an_outside_worktree_has_is_not_lost(host: &Host) {
    host.init();
    host.user(&format!("{SUBMODULE}; git -C lib switch -q --detach"));
    host.agent("t", "git switch -qc side; (cd lib; save more); git commit -qam bump; git switch -q main; git submodule -q update");
    host.land("t").exits(0).says("refs/usrun/kept/");
    assert_eq!(
        host.user(
            "git -C lib gc -q --prune=now; git -C lib log -1 --format=%s $(git rev-parse side:lib)"
        ),
        "more\n"
    );

    host.agent("t", "git worktree add -q --detach /tmp/outside; cd /tmp/outside; save a");
    host.land("t").exits(1).says("lie outside the project");
    assert_eq!(host.agent("t", "git -C /tmp/outside log -1 --format=%s"), "a\n");
}

fn a_moved_submodule_works(host: &Host) {
    host.init();
    host.user(SUBMODULE);
    host.agent("t", "mkdir deps; git mv lib deps; git commit -qm moved");
    host.land("t").exits(0);
    assert_eq!(host.user("git status -s; git -C deps/lib status -s; cat deps/lib/lib"), "lib\n");
}

fn the_users_own_settings_stand(host: &Host) {
    host.init();
    host.user("git config user.email me@example.org");
    host.agent("t", "git config user.email agent@example.org; git config pull.rebase true");
    host.land("t")
        .exits(1)
        .says("settings: pull.rebase")
        .says("wait until you name the config: user.email");
    assert_eq!(host.user("git config user.email"), "me@example.org\n");
}
