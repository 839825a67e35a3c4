//! `usrun undo` of git's part.

use super::Git;
use crate::harness::Host;

scenarios!(git:refs_index_and_settings_come_back, later_work_is_kept_or_stops_it);

fn refs_index_and_settings_come_back(host: &Host) {
    host.init();
    host.user("git branch old; echo mine >>file; git stash -q");
    let work = "git switch -qc new; save a; git tag v1; git branch -qD old; git config user.name Agent
        echo x >>a; git stash -q; echo b >b; git add b; git init -q nested; git worktree add -q tree";
    host.agent("t", work);
    let state = "git config --local --list; git worktree list";
    let before = (host.describe(), host.user(state));
    host.land("t").exits(0);
    let after = (host.describe(), host.user(state));
    host.user("git status; git gc -q; git -C nested status; git -C tree status");
    host.usrun(&["undo"]).exits(0);
    assert_eq!((host.describe(), host.user(state)), before);
    host.land("t").exits(0);
    assert_eq!((host.describe(), host.user(state)), after);
}

fn later_work_is_kept_or_stops_it(host: &Host) {
    host.init();
    host.agent("t", "save a");
    host.land("t").exits(0);
    host.user("git tag kept; echo mine >mine; git add mine");
    host.usrun(&["undo"]).exits(0);
    assert_eq!((host.log("main"), host.log("kept")), ("first".into(), "a first".into()));
    assert_eq!(host.status(), "A  mine\n");

    host.agent("t", "git init -q nested");
    host.land("t").exits(0);
    for (work, path) in [
        ("cd nested; git commit -qm x --allow-empty", "nested/.git"),
        ("save b", ".git/refs/heads/main"),
    ] {
        host.user(work);
        let before = host.describe();
        host.usrun(&["undo"]).exits(1).says(path);
        assert_eq!(host.describe(), before);
    }
}
