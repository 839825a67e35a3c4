//! `usrun commit --branch`.

use super::Git;
use crate::harness::Host;

scenarios!(git:
    it_takes_all_and_touches_nothing_of_the_users,
    what_is_ignored_or_held_keeps_the_overlay,
    a_version_that_is_only_staged_keeps_it_too,
    an_unfit_name_or_project_loses_nothing,
);

fn it_takes_all_and_touches_nothing_of_the_users(host: &Host) {
    host.init();
    host.user("save gone; save moved");
    host.agent(
        "t",
        "save file guest; echo loose >>file; rm gone; mkdir new; mv moved new; ln -s file link",
    );
    host.user("save file user; echo staged >mine; git add mine");
    host.land("t").exits(1);
    let own = "cksum .git/index .git/HEAD; git rev-parse HEAD; ls; cat file";
    let (before, all) = (host.user(own), host.describe());
    host.usrun(&["commit", "t", "--branch", "agent/work"]).exits(0).says("with 2 new commits");
    assert_eq!(host.user(own), before);
    assert_eq!(host.log("agent/work~"), "guest moved gone first");
    let tree = "git ls-tree -r --name-only agent/work | xargs; git show agent/work:file | xargs";
    assert_eq!(host.user(tree), "file link new/moved\nfirst guest loose\n");
    assert!(!host.has_overlay("t"));

    host.usrun(&["undo"]).exits(0);
    assert_eq!(host.describe(), all);
    assert_eq!(
        host.agent("t", "git log -1 --format=%s; ls | xargs"),
        "guest\nfile link mine new\n"
    );
}

fn what_is_ignored_or_held_keeps_the_overlay(host: &Host) {
    host.init();
    host.user("save .gitignore build");
    host.agent("t", "mkdir build; echo x >build/out; echo x >.envrc; echo x >plain");
    host.usrun(&["commit", "t", "--branch", "one"]).exits(1).says(".envrc");
    assert_eq!(host.user("git diff --name-only main one; git status -s"), "plain\n");
    assert_eq!(host.agent("t", "cat build/out .envrc plain | xargs"), "x x x\n");

    host.agent("t", "save .envrc");
    host.usrun(&["commit", "t", "--branch", "two"])
        .exits(1)
        .says("branch two waits until you name");
    host.usrun(&["commit", "t", "--branch", "two", "--", ".", ".envrc"]).exits(0);
    assert_eq!(
        host.user("git diff --name-only main two | xargs; ls -A | xargs"),
        ".envrc plain\n.git .gitignore file\n"
    );
}

fn an_unfit_name_or_project_loses_nothing(host: &Host) {
    host.agent("t", "echo a >a");
    host.usrun(&["commit", "t", "--branch", "x"]).exits(125).says("no git repository");
    host.init();
    for (name, reason) in
        [("main", "exists"), ("main/x", "exists"), ("a..b", "no valid name"), ("", "no valid name")]
    {
        host.usrun(&["commit", "t", "--branch", name]).exits(125).says(reason);
    }
    host.usrun(&["commit", "t", "--branch", "x"]).exits(0);
    assert_eq!(host.user("git show x:a; ls"), "a\nfile\n");
}

fn a_version_that_is_only_staged_keeps_it_too(host: &Host) {
    host.init();
    host.agent("t", "echo staged >file; git add file; echo later >file");
    host.usrun(&["commit", "t", "--branch", "b"]).exits(0);
    assert_eq!(
        (host.user("git show b:file"), host.agent("t", "git show :file")),
        ("later\n".into(), "staged\n".into())
    );
}
