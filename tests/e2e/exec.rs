//! `usrun exec`: more commands in a sandbox that is running.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use nix::unistd::geteuid;

use crate::harness::{Execute, Host, Pty, Running, eventually};

scenarios!(
    files_loopback_and_policy_are_shared,
    streams_and_exit_codes_are_as_in_a_run,
    signals_pass_and_a_killed_exec_takes_its_command_along,
    a_terminal_works_as_in_a_run,
    the_end_of_the_run_ends_it,
    only_a_running_sandbox_can_be_joined,
    neither_a_guest_nor_another_user_can_join,
);

/// A run named `dev`, which lasts until its input is closed.
fn start(host: &Host, options: &[&str], script: &str) -> Running {
    let options = [&["--name", "dev"], options].concat();
    let mut command = host.sandboxed_command(&options, &format!("{script}\necho ready; cat"));
    let run = command.env("OF_THE_RUN", "run").stdin(Stdio::piped()).start();
    run.wait_for("ready");
    run
}

fn end(mut run: Running) {
    drop(run.take_stdin());
    run.finish().ok();
}

fn exec(host: &Host, script: &str) -> Command {
    host.usrun_command(&["exec", "dev", "--", "sh", "-ec", script])
}

fn files_loopback_and_policy_are_shared(host: &Host) {
    host.write("below/hidden", "");
    host.native("git init -q").ok();
    let server = "echo served > /tmp/page; cd /tmp; python3 -m http.server -b 127.0.0.1 8080 &
        until curl -s localhost:8080 >&2; do sleep 0.1; done";
    let run = start(host, &["--hide", "below/hidden"], server);

    let script = "curl -s localhost:8080/page; echo $OF_THE_RUN $OWN $NAMED; ls; touch made";
    let mut command = host.usrun_command(&["exec", "--env", "NAMED", "--", "sh", "-ec", script]);
    command.current_dir(host.project.join("below")).env("OWN", "own").env("NAMED", "named");
    assert_eq!(command.run().ok(), "served\nrun named\n");
    let from_outside = exec(host, "ls below").current_dir(&host.home).run();
    assert_eq!(from_outside.ok(), "made\n");

    end(run);
    assert_eq!(host.usrun(&["status"]).ok(), "A\tbelow/made\n");
    assert!(host.usrun(&["log", "--json"]).ok().contains(r#""args":["touch","made"]"#));
}

fn streams_and_exit_codes_are_as_in_a_run(host: &Host) {
    host.write("plain", "");
    let run = start(host, &[], "");
    let script = format!("echo in | '{}' exec dev -- tr a-z A-Z", host.usrun_binary().display());
    assert_eq!(host.native(&script).ok(), "IN\n");
    exec(host, "echo complaint >&2; exit 7").run().exits(7).says("complaint");
    exec(host, "kill -9 $$").run().exits(137);
    host.usrun(&["exec", "dev", "--", "no-such-program"]).exits(127);
    host.usrun(&["exec", "dev", "--", "./plain"]).exits(126);

    // What a command leaves behind runs on.
    let left = exec(host, "sleep 1000 >/dev/null 2>&1 & echo $!").run().ok();
    exec(host, &format!("kill {left}")).run().ok();
    end(run);
}

fn signals_pass_and_a_killed_exec_takes_its_command_along(host: &Host) {
    let run = start(host, &[], "");
    let trapping = exec(host, "trap 'exit 3' TERM; echo set; while :; do sleep 0.05; done").start();
    trapping.wait_for("set");
    trapping.signal(Signal::SIGTERM);
    trapping.finish().exits(3);

    let killed = exec(host, "sleep 1000 & echo $! > /tmp/pid; echo set; wait").start();
    killed.wait_for("set");
    killed.signal(Signal::SIGKILL);
    let probe = "kill -0 $(cat /tmp/pid) && echo alive || echo gone";
    eventually("the command's child dies", || exec(host, probe).run().ok() == "gone\n");
    end(run);
}

fn a_terminal_works_as_in_a_run(host: &Host) {
    let run = start(host, &[], "");
    let mut pty = Pty::shell(host);
    let settings = pty.settings();
    pty.enter("usrun exec dev -- sh -c 'stty size; read line; echo got $line; exec cat'");
    pty.expect("30 100");
    pty.enter("keys");
    pty.expect("got keys");
    pty.press("\x1a");
    pty.prompt();
    assert_eq!(pty.settings(), settings);
    pty.enter("fg");
    eventually("usrun has the terminal again", || pty.settings() != settings);
    pty.press("\x03");
    pty.prompt();
    assert_eq!(pty.run("echo $?"), "130\r\n");
    assert_eq!(pty.settings(), settings);
    end(run);
}

fn the_end_of_the_run_ends_it(host: &Host) {
    let join = || {
        let joined = exec(host, "echo joined; exec sleep 1000").start();
        joined.wait_for("joined");
        joined
    };
    let (run, joined) = (start(host, &[], ""), join());
    end(run);
    joined.finish().exits(125).says("the sandbox has ended");

    let (run, joined) = (start(host, &[], ""), join());
    run.signal(Signal::SIGKILL);
    joined.finish().exits(125).says("the sandbox has ended");
    eventually("the overlay is free", || !host.usrun(&["list", "--json"]).ok().contains("true"));

    let (_run, joined) = (start(host, &["--timeout", "5s"], ""), join());
    joined.finish().exits(124);
}

fn only_a_running_sandbox_can_be_joined(host: &Host) {
    exec(host, "").run().exits(125).says("no overlay named dev");
    end(start(host, &[], ""));
    exec(host, "").run().exits(125).says("not running");
    host.usrun(&["exec", "--", "true"]).exits(125).says("nothing is running");
}

fn neither_a_guest_nor_another_user_can_join(host: &Host) {
    const CONNECT: &str = "import os, socket, sys
os.chdir(os.path.dirname(sys.argv[1]))
for kind in socket.SOCK_SEQPACKET, socket.SOCK_STREAM:
    listener = socket.socket(socket.AF_UNIX, kind)
    print(listener.connect_ex('join') == 0 and len(socket.recv_fds(listener, 1, 1)[1]) == 1)";
    let run = start(host, &[], "");
    let folder = host.state.join("overlays/dev");
    let listener = folder.join("join").into_os_string().into_string().unwrap();
    assert_eq!(
        host.command("python3").args(["-c", CONNECT, &listener]).run().ok(),
        "True\nFalse\n"
    );

    let connect = format!("mkdir -p '{}'; python3 -c \"{CONNECT}\" '{listener}'", folder.display());
    assert_eq!(exec(host, &connect).run().ok(), "False\nFalse\n");
    assert_eq!(host.sandboxed(&["--allow-socket", &listener], &connect).ok(), "False\nFalse\n");

    // The folder keeps other users out, and the listener keeps out root, whom no folder does.
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let is_same_user = host.is_root() || !geteuid().is_root();
    let by_tester = Command::new("python3").args(["-c", CONNECT, &listener]).output().unwrap();
    assert_eq!(
        by_tester.stdout,
        [&b"False\nFalse\n"[..], b"True\nFalse\n"][usize::from(is_same_user)]
    );
    end(run);
}
