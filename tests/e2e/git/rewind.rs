//! Rewinds of git's state, with commits of the user's between two runs.

use std::process::Stdio;

use super::Git;
use crate::harness::{Execute, Host};

scenarios!(
    git: work_that_comes_back_lands_on_the_users_commit,
    an_old_index_does_not_revert_the_users_commit
);

fn work_that_comes_back_lands_on_the_users_commit(host: &Host) {
    host.init();
    host.agent("t", "save a");
    host.usrun(&["checkpoint", "t", "-m", "done"]).exits(0);
    host.usrun(&["rewind", "t", "--to", "start"]).exits(0);
    host.agent("t", "touch file; git status -s");
    host.user("save mine");
    host.agent("t", "git status -s");
    host.usrun(&["rewind", "t", "--to", "done"]).exits(0);
    host.land("t").exits(0);
    assert_eq!((host.log("main"), host.status()), ("a mine first".into(), String::new()));
}

fn an_old_index_does_not_revert_the_users_commit(host: &Host) {
    host.init();
    let script = "echo a >a; touch -d 2001-01-01 file; git status -s; echo ready; cat";
    let mut usrun = host.sandboxed_command(&["--name", "t"], script).stdin(Stdio::piped()).start();
    usrun.wait_for("ready");
    host.usrun(&["checkpoint", "t", "-m", "early"]).exits(0);
    drop(usrun.take_stdin());
    usrun.finish().ok();
    host.user("save mine");
    assert_eq!(host.agent("t", "echo b >b; git log --format=%s | xargs"), "mine first\n");
    host.usrun(&["rewind", "t", "--to", "early"]).exits(0);
    assert_eq!(host.agent("t", "git status -s"), "?? a\n");
    host.land("t").exits(0);
    assert_eq!((host.log("main"), host.status()), ("mine first".into(), "?? a\n".into()));
}
