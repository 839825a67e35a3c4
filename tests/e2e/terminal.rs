//! A run on a terminal: the guest gets one of its own, and the user's comes back as it was.

use std::fs::File;
use std::io::Read;

use nix::sys::signal::{Signal, kill};
use rustix::termios::{LocalModes, tcgetattr};

use crate::harness::{Execute, Host, Pty, child_of, eventually};

scenarios!(
    the_users_terminal_never_reaches_the_guest,
    typing_and_resizing,
    control_c_interrupts,
    control_c_ends_the_script_around_it,
    a_piped_command_can_ask_on_the_terminal,
    control_z_and_fg,
    a_background_job_leaves_the_keyboard_alone,
    the_terminal_is_restored_after_any_exit,
    in_a_pipeline_the_terminal_stays_cooked,
    a_password_prompt_works_with_piped_input,
    the_last_output_is_not_lost,
    a_hang_up_reaches_the_guest,
    a_long_paste_arrives_whole,
    the_clipboard_needs_its_flag,
    an_unfinished_escape_hides_no_warning,
    no_reply_is_left_for_the_shell,
    a_shared_terminal_gets_no_mode_that_signals,
);

fn the_users_terminal_never_reaches_the_guest(host: &Host) {
    let mut pty = Pty::shell(host);
    // Each terminal among 0 to 2 is given another size, which would show on the user's.
    host.write_program(
        "probe",
        "#!/bin/bash\nfor n in 0 1 2; do [ -t $n ] && stty rows 7 <&$n && s=$s$n; done; echo \"on [$s]\" >/dev/tty",
    );
    for (redirection, expected) in [
        ("", "012"),
        ("</dev/null", "12"),
        ("| cat", "02"),
        (">/dev/null 2>&1", "0"),
        ("<probe >/dev/null", "2"),
    ] {
        let shown = pty.run(&format!("usrun -q -- ./probe {redirection}"));
        assert_eq!(shown, format!("on [{expected}]\r\n"));
        assert_eq!(pty.run("stty size"), "30 100\r\n");
    }
}

fn typing_and_resizing(host: &Host) {
    let mut pty = Pty::shell(host);
    host.write(
        "job",
        "stty size; read line; trap 'stty size; exit' WINCH; echo \"got $line\"; sleep 100 & wait",
    );
    pty.enter("usrun -q -- bash job");
    pty.expect("30 100");
    pty.press("typo\x7fed\r");
    pty.expect("got typed");
    pty.resize(40, 120);
    assert_eq!(pty.prompt().trim(), "40 120");
}

fn control_c_interrupts(host: &Host) {
    let mut pty = Pty::shell(host);
    for redirection in ["", "</dev/null"] {
        pty.enter(&format!("usrun -q -- sh -c 'echo ready; exec sleep 100' {redirection}"));
        pty.expect("ready");
        pty.press("\x03");
        pty.prompt();
        assert_eq!(pty.run("echo $?"), "130\r\n");
    }
}

fn control_c_ends_the_script_around_it(host: &Host) {
    let mut pty = Pty::shell(host);
    for redirection in ["", "</dev/null"] {
        let run = format!("usrun -q -- sh -c 'echo ready; exec sleep 100' {redirection}");
        host.write("script", format!("{run}\necho went on"));
        pty.enter("bash script");
        pty.expect("ready");
        pty.press("\x03");
        assert!(!pty.prompt().contains("went on"));
    }
}

fn a_piped_command_can_ask_on_the_terminal(host: &Host) {
    let mut pty = Pty::shell(host);
    pty.enter("echo 'echo ready; read word </dev/tty; echo got $word' | usrun -q -- sh");
    pty.expect("ready");
    pty.press("yes\r");
    assert!(pty.prompt().contains("got yes"));
}

fn control_z_and_fg(host: &Host) {
    let mut pty = Pty::shell(host);
    let before = pty.settings();
    let job = "import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
os.write(1, b'ready\\n')
signal.sigwait([signal.SIGCONT])
os.write(1, b'back\\n')
print('got', input(), len(signal.sigpending()))";
    host.write("job", job);
    for redirection in ["", "| cat"] {
        pty.enter(&format!("usrun -q -- python3 job {redirection}"));
        pty.expect("ready");
        pty.press("\x1a");
        assert!(pty.prompt().contains("Stopped"));
        assert_eq!(pty.settings(), before);
        pty.enter("fg");
        pty.expect("back");
        pty.press("more\r");
        let shown = pty.prompt();
        assert!(shown.contains("got more 0"), "{shown}");
        assert_eq!(pty.settings(), before);
    }
}

fn a_background_job_leaves_the_keyboard_alone(host: &Host) {
    let mut pty = Pty::shell(host);
    host.write("job", "echo ready; read line; echo \"got $line\"");
    pty.enter("usrun -q -- sh job &");
    pty.expect("ready\r\n");
    pty.enter("echo for the $((1 + 1))nd shell");
    pty.expect("for the 2nd shell");
    pty.enter("fg");
    eventually("usrun takes the terminal", || {
        !tcgetattr(&pty.slave).unwrap().local_modes.contains(LocalModes::ICANON)
    });
    pty.press("mine\r");
    pty.expect("got mine");
}

fn the_terminal_is_restored_after_any_exit(host: &Host) {
    let mut pty = Pty::shell(host);
    let before = pty.settings();
    host.write("job", r"stty raw -echo; printf '\033[?1049h\033[?25l\033[?1000h'; eval $1");
    for ending in ["exit", "'kill -KILL $$'"] {
        pty.run(&format!("usrun -q -- sh job {ending}"));
        let screen = pty.screen();
        assert!(!screen.alternate_screen() && !screen.hide_cursor());
        assert_eq!(screen.mouse_protocol_mode(), vt100::MouseProtocolMode::None);
        assert_eq!(pty.settings(), before);
    }
    assert!(pty.run("usrun -- no-such-program").contains("not found"));
    assert_eq!(pty.settings(), before);

    pty.enter("sh -c 'echo $$ > ../pid; exec usrun -q -- sh job \"sleep 100\"'");
    pty.expect("[?1000h");
    host.native("kill -TERM $(cat ../pid)").ok();
    pty.prompt();
    assert_eq!(pty.settings(), before);

    pty.enter("usrun -q -- sh job 'sleep 100'");
    pty.expect("[?1000h");
    kill(child_of(child_of(pty.shell.pid())), Signal::SIGKILL).unwrap();
    assert!(pty.prompt().contains("the sentry died"));
    assert_eq!(pty.settings(), before);
}

fn in_a_pipeline_the_terminal_stays_cooked(host: &Host) {
    let mut pty = Pty::shell(host);
    let before = pty.settings();
    pty.enter("usrun -q -- sh -c 'echo ready; cat; echo done' | sed -u 's/^/> /'");
    pty.expect("> ready\r\n");
    assert_eq!(pty.settings(), before);
    pty.press("one\r\x04");
    assert_eq!(pty.prompt(), "one\r\n> one\r\n> done\r\n");
}

fn a_password_prompt_works_with_piped_input(host: &Host) {
    let mut pty = Pty::shell(host);
    let before = pty.settings();
    pty.enter("echo piped | usrun -q -- python3 -c 'import getpass; print(len(getpass.getpass()), input())'");
    pty.expect("Password: ");
    pty.press("dummy\r");
    assert_eq!(pty.prompt().trim(), "5 piped");
    assert_eq!(pty.settings(), before);
}

fn the_last_output_is_not_lost(host: &Host) {
    let mut pty = Pty::shell(host);
    let expected: String = (1..=50_000).map(|number| format!("{number}\r\n")).collect();
    assert!(pty.run("usrun -q -- seq 50000") == expected);
}

fn a_hang_up_reaches_the_guest(host: &Host) {
    let (master, slave) = Pty::pair();
    let script = "trap '' HUP; echo ready; cat || true; echo gone >&2";
    let running = host
        .sandboxed_command(&["-q"], script)
        .stdin(slave.try_clone().unwrap())
        .stdout(slave)
        .start();
    File::from(master).read_exact(&mut [0; "ready\r\n".len()]).unwrap();
    running.finish().says("gone").ok();
}

fn a_long_paste_arrives_whole(host: &Host) {
    let mut pty = Pty::shell(host);
    pty.enter("usrun -q -- sh -c 'stty raw -echo; echo ready; head -c 300000 | tr -cd x | wc -c'");
    pty.expect("ready");
    pty.press(&"x\x03\x1a".repeat(100_000));
    assert_eq!(pty.prompt().trim(), "100000");
}

fn the_clipboard_needs_its_flag(host: &Host) {
    host.write("copy", "a\x1b]52;c;QQ==\x07b");
    let mut pty = Pty::shell(host);
    assert_eq!(pty.run("usrun -q -- cat copy"), "ab");
    assert!(pty.run("usrun -q --allow-clipboard -- cat copy").starts_with("a\x1b]52;c;QQ==\x07b"));
}

fn an_unfinished_escape_hides_no_warning(host: &Host) {
    let mut pty = Pty::shell(host);
    for (number, opening) in ["\x1b]0;", "\x1bP", "\x1b_", "\x1b[", "\x1b]52;"].iter().enumerate() {
        host.write("opening", opening);
        pty.run(&format!("usrun --name n{number} -- cat opening"));
        pty.expect_on_screen(&format!("usrun: overlay n{number}: no changes"));
    }
}

fn no_reply_is_left_for_the_shell(host: &Host) {
    host.write("query", "\x1b[>c");
    let mut pty = Pty::shell(host);
    assert_eq!(pty.run("usrun -q -- cat query </dev/null"), "");

    // The reply comes only once the guest has gone.
    pty.enter("usrun -q -- cat query");
    pty.expect("\x1b[>c\x1b[5n");
    pty.press("\x1b[>1;2;0c\x1b[0n");
    pty.prompt();
    assert_eq!(pty.run("echo clean"), "clean\r\n");
}

fn a_shared_terminal_gets_no_mode_that_signals(host: &Host) {
    let mut pty = Pty::shell(host);
    pty.enter("usrun -q -- sh -c 'stty tostop -echo; read line' >/dev/null");
    let modes = |pty: &Pty| tcgetattr(&pty.slave).unwrap().local_modes;
    eventually("the echo is off", || !modes(&pty).contains(LocalModes::ECHO));
    assert!(!modes(&pty).contains(LocalModes::TOSTOP));
    pty.press("\r");
    pty.prompt();
}
