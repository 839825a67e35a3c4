//! `usrun -- CMD` without a terminal: statuses, streams, signals, environment and overlay names.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};

use crate::harness::{Execute, Host};

scenarios!(
    the_status_is_the_commands_own,
    a_command_that_cannot_start,
    bad_options_run_nothing,
    a_refused_tracer_is_told_what_to_do,
    a_forgotten_separator_is_pointed_out,
    pipes_pass_byte_for_byte,
    sockets_become_pipes,
    other_descriptors_stay_outside,
    signals_reach_the_command,
    umask_and_ignored_signals_are_inherited,
    no_process_outlives_the_command,
    no_process_outlives_usrun_or_the_sentry,
    credentials_are_dropped_unless_named,
    root_is_virtual,
    strace_names_the_calls,
    a_name_resumes_its_overlay,
    a_busy_overlay_is_refused,
    state_is_private_wherever_it_lives,
);

const QUIET: &[&str] = &["--quiet", "--discard"];

fn the_status_is_the_commands_own(host: &Host) {
    assert_eq!(host.usrun(&["--quiet", "--", "true"]).exits(0).stderr, "");
    host.usrun(&["run", "--", "sh", "-c", "exit 7"]).exits(7);
    host.sandboxed(QUIET, "kill -KILL $$").exits(137);
}

fn a_command_that_cannot_start(host: &Host) {
    host.write("notes", "text");
    host.usrun(&["--", "no-such-program"]).exits(127).says("no-such-program: not found");
    host.usrun(&["--", "./notes"]).exits(126).says("Permission denied");
}

fn bad_options_run_nothing(host: &Host) {
    for (options, cause) in [
        (&["--frobnicate"][..], "--frobnicate"),
        (&["--keep", "--discard"], "cannot be used with"),
        (&["--name", "../up"], "cannot name an overlay"),
        (&["--show", "missing"], "cannot show"),
        (&["--hide", "[a"], "not a valid glob"),
        (&["--env", "=x"], "NAME=VALUE"),
    ] {
        assert_eq!(host.sandboxed(options, "echo ran").exits(125).says(cause).stdout, "");
    }
}

fn a_forgotten_separator_is_pointed_out(host: &Host) {
    host.usrun(&["make", "test"]).exits(125).says("goes after `--`");
}

fn pipes_pass_byte_for_byte(host: &Host) {
    let script = format!(
        "head -c 3000000 /dev/urandom > noise; cat noise | '{}' --quiet -- cat | cmp - noise",
        host.usrun_binary().display()
    );
    host.native(&script).ok();
}

fn sockets_become_pipes(host: &Host) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let copy = || OwnedFd::from(theirs.try_clone().unwrap());
    let script = "test -p /dev/stdin -a -p /dev/stdout; cat; echo two >&2; echo three";
    let running =
        host.sandboxed_command(QUIET, script).stdin(copy()).stdout(copy()).stderr(copy()).start();
    drop(theirs);
    ours.write_all(b"one\n").unwrap();
    ours.shutdown(std::net::Shutdown::Write).unwrap();
    running.finish().ok();
    let mut received = String::new();
    ours.read_to_string(&mut received).unwrap();
    assert_eq!(received, "one\ntwo\nthree\n");
}

fn other_descriptors_stay_outside(host: &Host) {
    let usrun = host.usrun_binary().display();
    host.native(&format!("'{usrun}' --quiet -- sh -c '! echo leak >&7' 7> log")).ok();
    assert_eq!(host.read("log").unwrap(), "");
    host.native(&format!("'{usrun}' -- true < .")).exits(125).says("is a folder");
}

fn signals_reach_the_command(host: &Host) {
    for signal in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGUSR1] {
        let script = format!("trap 'exit 9' {signal}; echo ready; sleep 100 & wait");
        let running = host.sandboxed_command(QUIET, &script).start();
        running.wait_for("ready");
        running.signal(signal);
        running.finish().exits(9);
    }
}

fn umask_and_ignored_signals_are_inherited(host: &Host) {
    let inner = "sh -c 'umask; kill -HUP $$; echo alive; kill -PIPE $$'";
    let script =
        format!("umask 027; trap '' HUP; '{}' -q -- {inner}", host.usrun_binary().display());
    assert_eq!(host.native(&script).exits(141).stdout, "0027\nalive\n");
}

/// `finish` waits for every holder of the output pipe, so a survivor would hang these two.
fn no_process_outlives_the_command(host: &Host) {
    assert_eq!(host.sandboxed(QUIET, "setsid sleep 1000 & echo done").ok(), "done\n");
}

fn no_process_outlives_usrun_or_the_sentry(host: &Host) {
    let script = "setsid sleep 1000 & echo ready; sleep 1000";
    let running = host.sandboxed_command(&[], script).start();
    running.wait_for("ready");
    running.signal(Signal::SIGKILL);
    running.finish().exits(-9);

    let running = host.sandboxed_command(&[], script).start();
    running.wait_for("ready");
    kill(running.sentry(), Signal::SIGKILL).unwrap();
    running.finish().exits(125).says("the sentry died");
}

fn credentials_are_dropped_unless_named(host: &Host) {
    let script = r#"echo "${A_API_KEY-none} ${B_TOKEN-none} $PLAIN $SET"; false"#;
    let output = (host.sandboxed_command(&["--env", "B_TOKEN", "--env", "SET=a=b"], script))
        .envs([("A_API_KEY", "dummy-a"), ("B_TOKEN", "dummy-b"), ("PLAIN", "plain")])
        .run();
    assert_eq!(output.exits(1).says("A_API_KEY").stdout, "none dummy-b plain a=b\n");
}

fn root_is_virtual(host: &Host) {
    host.write("file", "");
    let script = "id -u; stat -c %u file";
    assert_eq!(host.sandboxed(&["--root"], script).ok(), "0\n0\n");
    assert_eq!(host.sandboxed(&[], script).ok(), host.native(script).ok());
}

fn strace_names_the_calls(host: &Host) {
    let served = host.sandboxed(&["--strace"], "mkdir traced; echo").exits(0).says("mkdir(").stderr;
    assert!(!served.contains("write("), "{served}");
    host.sandboxed(&["--strace=all"], "echo").exits(0).says("write(");
}

fn a_name_resumes_its_overlay(host: &Host) {
    host.sandboxed(&["--name", "work"], "echo one > file; echo two > /tmp/file").says("work").ok();
    host.sandboxed(&["--name", "work", "--discard"], "true").exits(125).says("usrun discard work");
    assert_eq!(host.sandboxed(&["--name", "work"], "cat file /tmp/file").ok(), "one\ntwo\n");
    host.sandboxed(&[], "test ! -e file").ok();
    let elsewhere =
        host.sandboxed_command(&["--name", "work"], "true").current_dir(&host.home).run();
    elsewhere.exits(125).says("belongs to the project");
}

fn a_busy_overlay_is_refused(host: &Host) {
    let mut first = host
        .sandboxed_command(&["--name", "work"], "echo ready; cat")
        .stdin(Stdio::piped())
        .start();
    first.wait_for("ready");
    host.sandboxed(&["--name", "work"], "true").exits(125).says("is in use");
    drop(first.take_stdin());
    first.finish().ok();
    host.sandboxed(&["--name", "work"], "true").ok();
}

fn state_is_private_wherever_it_lives(host: &Host) {
    let usual = host.home.join(".local/state/usrun");
    let script = format!("test ! -e '{}'", usual.display());
    host.sandboxed_command(&[], &script)
        .env_remove("USRUN_HOME")
        .current_dir(&host.home)
        .run()
        .ok();
    assert_eq!(usual.metadata().unwrap().mode() & 0o777, 0o700);

    let mut homeless = host.sandboxed_command(&["--name", "work"], "true");
    homeless
        .env_remove("USRUN_HOME")
        .env("HOME", "/dev/null/home")
        .env("TMPDIR", &host.root)
        .run()
        .ok();
    let uid = host.project.metadata().unwrap().uid();
    assert!(host.root.join(format!("usrun-{uid}/overlays/work")).exists());
}

fn a_refused_tracer_is_told_what_to_do(host: &Host) {
    host.write("main.c", "int main(void) { return 0; }");
    host.native("cc -fsanitize=address -o checked main.c").ok();
    let ptrace = "python3 -c 'import ctypes; ctypes.CDLL(None).ptrace(0, 0, 0, 0)'";
    for script in ["./checked", ptrace] {
        host.sandboxed(&["--discard"], script).says("refused: ptrace").says("detect_leaks=0");
    }
    let output =
        host.sandboxed(&["--discard", "--env", "ASAN_OPTIONS=detect_leaks=0"], "./checked");
    assert!(!output.exits(0).stderr.contains("ptrace"));
}
