//! What crosses into a repository that the host has, and what stays behind.

use super::Git;
use crate::harness::{Execute, Host};

scenarios!(git:
    commits_tags_notes_and_stashes_cross,
    both_sides_edits_stay_as_they_were_staged,
    a_resumed_overlay_does_not_revert_the_users_commit,
    a_refreshed_index_is_no_change_and_follows_the_host_again,
    a_true_conflict_changes_nothing,
    commits_made_under_root_cross,
    force_names_the_refs_that_keep_the_users_work,
    the_guests_checkout_crosses_unless_the_user_has_moved,
    a_branch_that_the_user_has_switched_to_brings_its_files,
    merges_and_rewritten_history_cross,
    a_half_done_rebase_stays_and_can_be_finished,
    nothing_of_the_hosts_is_pruned,
    a_part_lands_without_git_and_git_without_the_files,
    the_users_lock_is_respected,
    a_removed_repository_stays_until_it_is_named,
    files_land_on_a_host_without_git,
);

fn commits_tags_notes_and_stashes_cross(host: &Host) {
    host.init();
    host.user("git branch old; git remote add origin /nowhere");
    let work = "save a; git tag light; git tag -am note heavy; git notes add -m remark
        git branch -D old >/dev/null; git branch old/new; git update-ref refs/remotes/origin/main HEAD
        git branch -qu origin/main; echo draft >>file; git stash -q; git gc -q
        echo staged >b; git add b; echo loose >>a";
    let seen = host.agent("t", &format!("{work}\n{}", super::DESCRIBE));
    host.land("t").exits(0).says("branch main: moved");
    assert_eq!(host.describe(), seen);
    assert_eq!(host.user("git status -sb"), "## main...origin/main\n M a\nA  b\n");
    assert_eq!(host.user("git reflog -1 --format=%gs main"), "usrun: commit\n");
    assert!(!host.has_overlay("t"));
}

fn both_sides_edits_stay_as_they_were_staged(host: &Host) {
    host.init();
    host.user("seq 20 >long; git add long; git commit -qm long; echo early >early; git add early");
    host.agent(
        "t",
        "sed -i 1s/.*/guest/ long; git commit -qm guest long; echo x >theirs; git add theirs",
    );
    host.user(
        "save mine; sed -i 10s/.*/staged/ long; git add long; sed -i 20s/.*/unstaged/ long
         echo more >>file",
    );
    host.land("t").exits(0).says("1 commit replayed on yours");
    assert_eq!(host.log("main"), "guest mine long first");
    assert_eq!(host.status(), "A  early\n M file\nMM long\nA  theirs\n");
    let words = "git show HEAD:long :long | grep '[a-z]' | xargs; grep '[a-z]' long | xargs";
    assert_eq!(host.user(words), "guest guest staged\nguest staged unstaged\n");
}

fn a_resumed_overlay_does_not_revert_the_users_commit(host: &Host) {
    host.init();
    host.agent("t", "echo a >a; git add a");
    host.user("save file second; save new");
    assert_eq!(
        host.agent("t", "git commit -qm guest; git log --format=%s | xargs"),
        "guest first\n"
    );
    host.land("t").exits(0);
    assert_eq!(host.log("main"), "guest new second first");
    assert_eq!(
        (host.status().as_str(), host.user("git ls-files | xargs").as_str()),
        ("", "a file new\n")
    );
}

fn a_refreshed_index_is_no_change_and_follows_the_host_again(host: &Host) {
    host.init();
    host.user("touch -d 2001-01-01 file");
    host.agent("t", "git status -s; echo a >a");
    assert_eq!(host.usrun(&["status", "t", "--all"]).ok(), "A\ta\n");
    host.user("save file second");
    assert_eq!(
        host.agent("t", "git log --format=%s | xargs; git status -s"),
        "second first\n?? a\n"
    );
    let before = host.user("cksum .git/index");
    host.land("t").exits(0);
    assert_eq!(host.user("cksum .git/index"), before);

    host.agent("t", "save b; git reset -q --hard HEAD~");
    assert_eq!(host.agent("t", "git log -1 --format=%s HEAD@{1}"), "b\n");
}

fn a_true_conflict_changes_nothing(host: &Host) {
    host.init();
    let cases = [
        ("save file guest", "save file user", "file"),
        ("git tag v1; save a", "save b; git tag v1", ".git/refs/tags/v1"),
        ("git branch x/y", "git branch x", ".git/refs/heads/x/y"),
        // The files are the same again, so only git can tell.
        ("save file one; git revert --no-edit HEAD", "save file two", ".git/refs/heads/main"),
    ];
    for (guest, user, path) in cases {
        host.agent("t", guest);
        host.user(user);
        let before = host.project_snapshot().without_times();
        host.usrun(&["status", "t"]).exits(0).says(&format!("would conflict: {path} "));
        host.land("t").exits(1).says(&format!("  {path}: ")).says("--branch");
        host.project_snapshot().without_times().assert_equals(&before);
        host.usrun(&["discard", "t"]).ok();
    }
}

fn force_names_the_refs_that_keep_the_users_work(host: &Host) {
    host.init();
    host.agent("t", "save file guest; git gc -q");
    host.user("save file user; echo staged >>file; git add file; git gc -q");
    let said = host.usrun(&["commit", "t", "--force"]).exits(0).stderr;
    assert_eq!(host.log("main"), "guest first");
    let kept = host.user("git for-each-ref --format='%(refname)' refs/usrun");
    assert!(kept.lines().all(|name| said.contains(name)), "{said}");
    host.user("git reflog expire --expire=now --all; git gc -q --prune=now");
    let texts = format!(
        "for ref in {}; do git show $ref:file | xargs; done | sort",
        kept.replace('\n', " ")
    );
    assert_eq!(host.user(&texts), "first user\nfirst user staged\n");
}

fn the_guests_checkout_crosses_unless_the_user_has_moved(host: &Host) {
    host.init();
    host.agent("one", "git switch -qc one; save a");
    host.agent("two", "git switch -qc two; save deep/b; echo loose >c");
    host.land("one").exits(0).says("branch one is checked out");
    host.usrun(&["status", "two"]).says("you have changed from branch main to branch one");
    host.land("two").exits(0).says("the guest worked on branch two");
    assert_eq!((host.log("one"), host.log("two")), ("a first".into(), "deep/b first".into()));
    assert_eq!(host.user("git status -sb; ls | xargs"), "## one\n?? c\na c file\n");

    host.agent("three", "git switch -q --detach; save d");
    host.land("three").exits(0).says("a detached HEAD is checked out");
    assert_eq!(host.log("HEAD"), "d a first");
}

fn a_branch_that_the_user_has_switched_to_brings_its_files(host: &Host) {
    host.init();
    host.user("git branch side");
    host.agent(
        "t",
        "git switch -q side; save deep/a; git rm -q file; git commit -qm gone; git switch -q main",
    );
    host.user("git switch -q side");
    let before = host.describe();
    host.land("t").exits(0);
    assert_eq!(host.log("side"), "gone deep/a first");
    assert_eq!(host.user("git status -sb; ls deep ."), "## side\n.:\ndeep\n\ndeep:\na\n");
    host.usrun(&["undo"]).exits(0);
    assert_eq!(host.describe(), before);
}

fn merges_and_rewritten_history_cross(host: &Host) {
    host.init();
    host.agent(
        "t",
        "git switch -qc side; save a; git switch -q main; save b; git merge -q --no-edit side",
    );
    host.user("save c");
    host.land("t").exits(0).says("merged with yours");
    assert_eq!(host.user("git status -s; git ls-files | xargs"), "a b c file\n");

    host.user("save d");
    host.agent("t", "git commit -q --amend -m amended");
    host.land("t").exits(0).says("are kept as refs/usrun/kept/");
    assert!(host.log("main").starts_with("amended Merge"));
}

fn a_half_done_rebase_stays_and_can_be_finished(host: &Host) {
    host.init();
    host.agent(
        "t",
        "git switch -qc side; save file side; git switch -q main; save file main
         git rebase main side 2>/dev/null || true",
    );
    host.land("t").exits(1).says("a half-done rebase stays behind");
    assert_eq!((host.log("main"), host.log("side")), ("main first".into(), "side first".into()));
    assert_eq!(
        host.user("git branch --show-current; ls .git | grep -c rebase || true"),
        "main\n0\n"
    );
    host.agent("t", "echo both >file; git add file; GIT_EDITOR=true git rebase --continue");
    host.land("t").exits(0);
    assert_eq!(host.log("side"), "side main first");
    assert!(!host.has_overlay("t"));
}

fn nothing_of_the_hosts_is_pruned(host: &Host) {
    host.init();
    host.user("git worktree add -q ../side; echo draft >../side/staged; git -C ../side add staged");
    let dangling = host.user("git commit-tree -m old HEAD^{tree}");
    host.agent("t", "git worktree prune; rm -rf .git/worktrees; git gc -q --prune=now; git branch -f side $(git commit-tree -m x HEAD^{tree}); save a");
    host.land("t").exits(1).says("branch side stays behind, as it is checked out");
    assert_eq!(host.user("git -C ../side status --short"), "A  staged\n");
    assert_eq!((host.log(dangling.trim()), host.log("main")), ("old".into(), "a first".into()));
}

fn a_part_lands_without_git_and_git_without_the_files(host: &Host) {
    host.init();
    host.agent("t", "save a; save b");
    host.usrun(&["commit", "t", "--", "a"]).exits(0);
    assert_eq!((host.log("main"), host.status()), ("first".into(), "?? a\n".into()));
    host.user("save c");
    assert_eq!(
        host.agent("t", "git fsck --no-dangling; git log --format=%s | xargs"),
        "b a first\n"
    );
    host.usrun(&["commit", "t", "--", ".git"]).exits(0);
    assert_eq!((host.log("main"), host.status()), ("b a c first".into(), " D b\n".into()));
    host.land("t").exits(0);
    assert_eq!(host.status(), "");
}

fn the_users_lock_is_respected(host: &Host) {
    host.init();
    host.agent("t", "save a");
    host.user("touch .git/refs/heads/main.lock");
    let before = host.project_snapshot().without_times();
    host.land("t").exits(125).says("main.lock").says("git is using the repository");
    host.project_snapshot().without_times().assert_equals(&before);
    host.user("rm .git/refs/heads/main.lock");
    host.land("t").exits(0);
}

fn a_removed_repository_stays_until_it_is_named(host: &Host) {
    host.init();
    host.user("git init -q one; git init -q two");
    host.agent("t", "rm -rf one two; echo a >a");
    host.land("t").exits(1).says("one/.git: the guest removed it");
    host.user("cd two; sleep 0.05; save mine");
    host.usrun(&["commit", "t", "--", "one/.git", "two/.git"])
        .exits(1)
        .says("you have used it since");
    assert_eq!(host.user("ls -A one; git -C two log --format=%s; cat a"), "mine\na\n");
}

fn files_land_on_a_host_without_git(host: &Host) {
    host.init();
    host.agent("t", "save a");
    // One that fails is found first, and a missing one cannot be arranged.
    let broken = host.write_program(host.home.join("bin/git"), "#!/bin/sh\nexit 127\n");
    let mut commit = host.usrun_command(&["commit", "t"]);
    let path = format!("{}:/usr/bin", broken.parent().unwrap().display());
    commit.env("PATH", path).run().exits(1).says("git's part stays in the overlay");
    assert_eq!((host.log("main"), host.status()), ("first".into(), "?? a\n".into()));
    host.land("t").exits(0);
    assert_eq!((host.log("main"), host.status()), ("a first".into(), String::new()));
}

fn commits_made_under_root_cross(host: &Host) {
    host.native("git init -q; echo 1 > file; git add .; git commit -qm one").ok();
    host.sandboxed(&["--root", "--commit"], "echo 2 > file; git commit -qam two").ok();
    assert_eq!(host.native("git status --short; git log --format=%s").ok(), "two\none\n");
}
