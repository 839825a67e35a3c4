//! On a terminal: the prompt after a run, `review`, colour and the pager.

use std::fs::File;
use std::io::Read;

use crate::harness::{Execute, Host, Pty};

scenarios!(
    the_prompt_offers_diff_and_commit,
    the_prompt_keeps_and_discards,
    the_guest_cannot_answer_the_prompt,
    there_is_no_prompt_in_a_pipeline,
    review_commits_what_is_picked,
    review_leaves_everything_as_it_was,
    review_ends_when_its_terminal_hangs_up,
    diff_is_coloured_escaped_and_paged,
);

const QUESTION: &str = "[x] discard? ";

fn the_prompt_offers_diff_and_commit(host: &Host) {
    let mut pty = Pty::shell(host);
    pty.enter("usrun -- sh -c 'echo hello > file; exit 3'");
    assert!(pty.expect(QUESTION).contains("1 added"));
    pty.enter("what?");
    pty.expect(QUESTION);
    pty.enter("d");
    assert!(pty.expect(QUESTION).contains("+hello"));
    pty.enter("r");
    pty.expect_on_screen("1 of 1 picked");
    pty.press("q");
    pty.expect(QUESTION);
    assert_eq!(host.read("file"), None);
    pty.enter("c");
    pty.prompt();
    assert_eq!(pty.run("echo $?; cat file"), "3\r\nhello\r\n");
}

fn the_prompt_keeps_and_discards(host: &Host) {
    let mut pty = Pty::shell(host);
    for keys in ["k\r", "\r", "\x04", "\x03", "x\r"] {
        pty.enter("usrun --name work -- touch file");
        pty.expect(QUESTION);
        pty.press(keys);
        pty.prompt();
        assert_eq!(host.usrun(&["status"]).stdout, if keys == "x\r" { "" } else { "A\tfile\n" });
    }
    assert_eq!(host.read("file"), None);
}

fn the_guest_cannot_answer_the_prompt(host: &Host) {
    let mut pty = Pty::shell(host);
    let typist = "import fcntl, termios\nopen('file', 'w')\nfor key in b'c\\n':\n  fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))";
    host.write("typist", typist);
    pty.enter("usrun -- python3 typist");
    pty.expect(QUESTION);
    pty.enter("k");
    assert!(pty.prompt().contains("next:"));
    assert_eq!(host.read("file"), None);
}

fn there_is_no_prompt_in_a_pipeline(host: &Host) {
    let mut pty = Pty::shell(host);
    for line in ["usrun -- touch a | cat", "true | usrun -- touch b", "usrun --keep -- touch c"] {
        assert!(pty.run(line).contains("next:"));
    }
    host.usrun(&["review"]).exits(125).says("needs a terminal");
}

fn review_commits_what_is_picked(host: &Host) {
    let script = r"echo run > .envrc; printf 'first \e[2J\n' > a; seq 500 > b; touch c ~/outside; git init -q";
    host.sandboxed(&["--name", "work"], script).ok();
    let mut pty = Pty::shell(host);
    pty.enter("usrun review");
    pty.expect_on_screen("4 of 6 picked");
    pty.expect_on_screen("[ ] A!.envrc");
    pty.expect_on_screen("held back: run by the shell");
    pty.press(" j");
    pty.expect_on_screen(r"+first \033[2J");
    pty.press("\x1b[B\x1b[6~");
    pty.expect_on_screen("+40");
    pty.press(" cn");
    pty.resize(20, 80);
    pty.press("c");
    pty.expect_on_screen("to the host? y/n");
    pty.press("y");
    pty.prompt();
    assert_eq!(
        host.native("ls -A . ~ | grep -v :; git status -s | wc -l").ok(),
        ".envrc\n.git\na\nc\n\n3\n"
    );
    assert_eq!(host.usrun(&["status"]).ok(), "A\tb\n");
}

fn review_leaves_everything_as_it_was(host: &Host) {
    host.sandboxed(&["--name", "work"], "touch file").ok();
    let mut pty = Pty::shell(host);
    let before = (pty.settings(), host.snapshot());
    for keys in ["q", "\x03", "acyq", ""] {
        pty.enter("sh -c 'echo $$ > ../pid; exec usrun review'");
        pty.expect_on_screen("1 of 1 picked");
        pty.press(keys);
        if keys.is_empty() {
            host.native("kill -TERM $(cat ../pid)").ok();
        }
        pty.prompt();
        assert!(!pty.screen().alternate_screen() && !pty.screen().hide_cursor());
        assert_eq!(pty.settings(), before.0);
    }
    host.snapshot().assert_equals(&before.1);
}

fn review_ends_when_its_terminal_hangs_up(host: &Host) {
    host.sandboxed(&["--name", "work"], "touch file").ok();
    let (master, slave) = Pty::pair();
    let copy = || slave.try_clone().unwrap();
    let mut review = host.command("setsid");
    review.arg("--ctty").arg(host.usrun_binary()).arg("review");
    let running = review.stdin(copy()).stdout(copy()).stderr(copy()).start();
    File::from(master).read_exact(&mut [0]).unwrap();
    assert_ne!(running.finish().code, 0);
    assert_eq!(host.usrun(&["status"]).ok(), "A\tfile\n");
}

fn diff_is_coloured_escaped_and_paged(host: &Host) {
    host.sandboxed(
        &["--name", "work"],
        r"printf '\e[2Jtext\r\n' > file; printf '\0' > blob; mkdir -m 700 empty",
    )
    .ok();
    let mut pty = Pty::shell(host);
    let shown = pty.run("PAGER='sed s/^/paged:/' usrun diff");
    assert!(shown.contains("paged:\x1b[32m+\\033[2Jtext\\r\x1b[0m"), "{shown:?}");
    assert!(shown.contains("Binary file: 0 -> 1 bytes") && shown.contains("# empty: new folder"));
    assert!(!pty.run("PAGER=false NO_COLOR=1 usrun diff --no-pager").contains('\x1b'));

    host.write_program("bin/less", "#!/bin/sh\necho planted\n");
    let shown = pty.run("PATH=$PWD/bin:$PATH usrun status");
    assert!(shown.contains("blob") && !shown.contains("planted"), "{shown:?}");
}
