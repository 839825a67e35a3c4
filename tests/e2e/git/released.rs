//! Overlays and undo logs with git commits in them, as the first release stored them.
//!
//! They name the project by its path and its files by their inodes, so that release makes them anew.

use super::{Git, SAVE};
use crate::harness::{Execute, Host};

scenarios!(
    #[ignore = "run by scripts/test-git"]
    an_overlay_shows_resumes_commits_and_is_undone,
    #[ignore = "run by scripts/test-git"]
    a_commit_is_undone,
);

/// Runs the released binary, which `USRUN_RELEASED` names.
fn released(host: &Host, args: &[&str]) {
    let binary =
        std::fs::read(std::env::var_os("USRUN_RELEASED").expect("USRUN_RELEASED is set")).unwrap();
    let copy = host.root.join("released");
    if !copy.exists() {
        // A shell puts it there: a descriptor of this process could still be open in another test's child.
        host.write_program(host.root.join("draft"), binary);
        host.user("cp ../draft ../released");
    }
    host.command(copy).args(args).run().exits(0);
}

fn store(host: &Host, work: &str) {
    released(host, &["--name", "t", "--", "bash", "-ec", &format!("{SAVE}{work}")]);
}

fn an_overlay_shows_resumes_commits_and_is_undone(host: &Host) {
    for packers in [["", ""], ["git gc -q", ""], ["", "git gc -q"], ["git gc -q", "git gc -q"]] {
        for user in ["", "save mine", "save mine; git branch own; git gc -q"] {
            for is_resumed in [false, true] {
                println!("{packers:?}, {user:?}, resumed: {is_resumed}");
                open_overlay(&Host::new(host.user), packers, user, is_resumed);
            }
        }
    }
}

/// `start` runs on the host before the guest, and `guest` after its work.
fn open_overlay(host: &Host, [start, guest]: [&str; 2], user: &str, is_resumed: bool) {
    host.init();
    host.user(&format!("git branch old; {start}"));
    store(host, &format!("save a; git tag v1; git branch -qD old; echo b >b; git add b; {guest}"));
    host.user(user);
    host.usrun(&["status", "t"]).exits(0).says("new commit");
    if is_resumed {
        assert_eq!(host.agent("t", "git commit -qm b; git log --format=%s | xargs"), "b a first\n");
    }
    host.usrun(&["checkpoint", "t", "-m", "old"]).exits(0);
    let rewound = host.usrun(&["rewind", "t", "--to", "start"]);
    if user.is_empty() {
        rewound.exits(0);
    } else {
        rewound.exits(125).says("your repository has changed");
    }
    host.usrun(&["rewind", "t", "--to", "old"]).exits(0);
    let before = host.describe();
    host.land("t").exits(0);
    let (guests, status) = if is_resumed { ("b a", "") } else { ("a", "A  b\n") };
    let users = if user.is_empty() { "first" } else { "mine first" };
    assert_eq!((host.log("main"), host.status()), (format!("{guests} {users}"), status.into()));
    assert_eq!(host.log("v1"), "a first");
    assert_eq!(host.user("git branch --list own").contains("own"), user.contains("own"));
    host.usrun(&["undo"]).exits(0);
    assert_eq!(host.describe(), before);
}

fn a_commit_is_undone(host: &Host) {
    for user in ["", "touch -d 2001-01-01 file; git status -s", "git tag kept"] {
        let host = &Host::new(host.user);
        host.init();
        store(host, "save a; echo b >b; git add b");
        released(host, &["commit", "t"]);
        host.user(user);
        host.usrun(&["undo"]).exits(0);
        assert_eq!((host.log("main"), host.status()), ("first".into(), String::new()), "{user}");
        host.land("t").exits(0);
        assert_eq!(
            (host.log("main"), host.status()),
            ("a first".into(), "A  b\n".into()),
            "{user}"
        );
    }
}
