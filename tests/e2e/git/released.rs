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
    for start in ["", "git gc -q"] {
        for guest in ["", "git gc -q"] {
            for user in ["", "save mine", "save mine; git branch own; git gc -q"] {
                let (host, what) =
                    (&Host::new(host.user), format!("{start:?}, {guest:?}, {user:?}"));
                host.init();
                host.user(&format!("git branch old; {start}"));
                store(
                    host,
                    &format!(
                        "save a; git tag v1; git branch -qD old; echo b >b; git add b; {guest}"
                    ),
                );
                host.user(user);
                host.usrun(&["status", "t"]).exits(0).says("new commit");
                assert_eq!(
                    host.agent("t", "git commit -qm b; git log --format=%s | xargs"),
                    "b a first\n",
                    "{what}"
                );
                let before = host.describe();
                host.land("t").exits(0);
                let expected = if user.is_empty() { "b a first" } else { "b a mine first" };
                assert_eq!(
                    (host.log("main"), host.status()),
                    (expected.into(), String::new()),
                    "{what}"
                );
                assert_eq!(
                    (host.log("v1"), host.user("git branch --list own").is_empty()),
                    ("a first".into(), !user.contains("own")),
                    "{what}"
                );
                host.usrun(&["undo"]).exits(0);
                assert_eq!(host.describe(), before, "{what}");
            }
        }
    }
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
