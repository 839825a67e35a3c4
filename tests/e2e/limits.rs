//! Each runaway stops at its limit, and the run says which. Every loop here also has an end of its
//! own, so that a limit that fails harms nothing.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::harness::{Execute, Host, Output, eventually};

scenarios!(
    a_fork_loop_stops,
    threads_and_zombies_count_as_tasks,
    an_allocation_loop_stops,
    memory_files_count_and_reserved_space_does_not,
    many_growing_processes_stop_near_the_limit,
    the_sentrys_memory_counts,
    limits_hold_while_the_runner_is_stopped,
    a_timeout_needs_no_reader,
    a_disk_writer_stops,
    a_full_overlay_takes_nothing_more_until_files_are_removed,
    truncating_makes_room_in_a_full_overlay,
    a_short_run_past_the_disk_limit_fails,
    deleted_files_count_only_while_they_are_open,
    processors_cannot_be_widened,
    a_fraction_of_a_processor_is_kept_to,
    a_timeout_ends_even_a_command_that_ignores_it,
    senseless_limits_are_refused,
);

fn python(host: &Host, options: &[&str], program: &str) -> Output {
    host.usrun_command(options)
        .args(["--quiet", "--discard", "--", "python3", "-uc", program])
        .run()
}

/// How many times `attempt` works, of 300.
fn count_tasks(host: &Host, attempt: &str) -> String {
    let program = format!(
        "import os, threading, time\nmade = 0\ntry:\n for _ in range(300): {attempt}; made += 1\n\
         except (BlockingIOError, RuntimeError): pass\nprint(made); os._exit(0)"
    );
    python(host, &["--pids", "20"], &program)
        .exits(0)
        .says("20 processes and threads (--pids)")
        .stdout
}

fn a_fork_loop_stops(host: &Host) {
    assert_eq!(count_tasks(host, "os.fork() or time.sleep(60) or os._exit(0)"), "19\n");
    let output = host.sandboxed(&["--pids", "3"], "for i in $(seq 100); do /bin/true; done");
    assert!(!output.exits(0).stderr.contains("--pids"));
}

fn threads_and_zombies_count_as_tasks(host: &Host) {
    assert_eq!(count_tasks(host, "threading.Thread(target=time.sleep, args=[60]).start()"), "19\n");
    assert_eq!(
        count_tasks(host, "os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)"),
        "19\n"
    );
}

/// Runs `step`, which takes 10 MiB more of something, up to 100 times.
fn grow(host: &Host, options: &[&str], start: &str, step: &str) -> Output {
    let program = format!(
        "import mmap, os, time\n{start}\nfor n in range(100):\n {step}; time.sleep(0.02)\ntime.sleep(1)"
    );
    python(host, options, &program)
}

fn an_allocation_loop_stops(host: &Host) {
    let output = grow(host, &["--memory", "100M"], "held = []", "held.append(b'x' * (10 << 20))");
    output.exits(137).says("memory limit of 100.0 MiB (--memory)");
}

fn memory_files_count_and_reserved_space_does_not(host: &Host) {
    let step = "os.write(fd, bytes(10 << 20))";
    grow(host, &["--memory", "100M"], "fd = os.memfd_create('m')", step)
        .exits(137)
        .says("--memory");
    let shared = "import mmap, os, time\nspace, held = mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, 0), b'x' * (40 << 20)\n\
        for _ in range(5): os.fork() or time.sleep(0.5) or os._exit(0)\nprint([os.wait()[1] for _ in range(5)])";
    assert_eq!(python(host, &["--memory", "100M"], shared).ok(), "[0, 0, 0, 0, 0]\n");
}

/// Each holds its memory until the end, so any two that finish were over the limit together.
fn many_growing_processes_stop_near_the_limit(host: &Host) {
    let program = "import os, time\n\
        for _ in range(900): os.dup(0)\n\
        for _ in range(8):\n \
         if os.fork() == 0: held = [b'x' * (1 << 20) for _ in range(70)]; time.sleep(2); os._exit(0)\n\
        print(sum(os.wait()[1] == 0 for _ in range(8)))";
    assert_eq!(python(host, &["--memory", "120M"], program).says("(--memory)").ok(), "1\n");
}

fn the_sentrys_memory_counts(host: &Host) {
    let step = "[os.symlink('x' * 4000, f'{n}-{m}') for m in range(300)]";
    grow(host, &["--memory", "30M"], "", step).exits(137).says("(--memory)");
}

fn limits_hold_while_the_runner_is_stopped(host: &Host) {
    // The child's notes for the log fill the runner's socket.
    let program = "import os, time\nprint(os.getpid()); input()\n\
        if os.fork() == 0:\n \
         for n in range(20000): os.symlink('x', f'{n:200}'); os.unlink(f'{n:200}')\n\
        time.sleep(1); held = b'x' * (200 << 20); time.sleep(600)";
    for (limit, status) in [("--memory=100M", 137), ("--timeout=5s", 124)] {
        let mut usrun = host.usrun_command(&[limit, "--discard", "--", "python3", "-uc", program]);
        let mut running = usrun.stdin(Stdio::piped()).start();
        let status_file = format!("/proc/{}/status", running.wait_for("\n").trim());
        running.signal(Signal::SIGSTOP);
        running.take_stdin().write_all(b"\n").unwrap();
        let has_memory =
            || std::fs::read_to_string(&status_file).is_ok_and(|it| it.contains("VmRSS"));
        eventually("the guest is dead", || !has_memory());
        running.signal(Signal::SIGCONT);
        running.finish().exits(status);
    }
}

fn a_timeout_needs_no_reader(host: &Host) {
    let (_reader, pipe) = std::io::pipe().unwrap();
    let (_peer, socket) = UnixStream::pair().unwrap();
    for sink in [OwnedFd::from(pipe), socket.into()] {
        let mut usrun = host.usrun_command(&["--discard", "--timeout=1s", "--", "yes"]);
        usrun.stdout(sink.try_clone().unwrap()).stderr(sink).run().exits(124);
    }
}

fn a_full_overlay_takes_nothing_more_until_files_are_removed(host: &Host) {
    host.write("hosts", "text");
    let options = ["--name=full", "--disk=2M"];
    host.sandboxed(&options, "head -c 3M /dev/zero >big; sleep 60").exits(137);
    for script in ["echo >new", "echo >>big", "echo >>hosts", "mkdir new", "ln -s a b"] {
        let output = host.sandboxed(&options, script).says("No space left").says("(--disk)");
        assert_ne!(output.code, 0, "{script}");
    }
    host.sandboxed(&options, "cat big hosts >/dev/null; rm big; echo >new").ok();
}

fn truncating_makes_room_in_a_full_overlay(host: &Host) {
    let options = ["--name=full", "--disk=2M"];
    for truncation in [": >big", "truncate -s 1 big"] {
        host.sandboxed(&options, "echo kept >small; head -c 3M /dev/zero >big; sleep 60")
            .exits(137);
        host.sandboxed(&options, ": >small").exits(1).says("No space left");
        host.sandboxed(&options, "head -c 3200K /dev/zero 1<>big; sleep 60").exits(137);
        let script = format!("{truncation}; cat small >new; cat new");
        assert_eq!(host.sandboxed(&options, &script).ok(), "kept\n");
    }
}

fn a_disk_writer_stops(host: &Host) {
    let output = grow(host, &["--disk", "50M"], "", "open(str(n), 'wb').write(bytes(10 << 20))");
    output.exits(137).says("disk limit of 50.0 MiB (--disk)");
}

fn a_short_run_past_the_disk_limit_fails(host: &Host) {
    for script in [
        "head -c 1500K /dev/zero > big",
        "touch big; head -c 5M /dev/zero > cut; rm cut",
        "touch big; fallocate --keep-size --length 200M big",
    ] {
        let output =
            host.sandboxed(&["--commit", "--disk", "1M"], &format!("set +e; {script}; true"));
        assert_ne!(output.says("(--disk)").code, 0, "{script}");
        assert_eq!(host.read("big"), None, "{script}");
    }
    host.native("test $(du -sm --exclude=reserve $USRUN_HOME | cut -f1) -lt 10").ok();
    host.sandboxed(&["--disk", "1M"], "touch small; fallocate --keep-size --length 4K small").ok();
}

fn deleted_files_count_only_while_they_are_open(host: &Host) {
    let write = "file = open('f', 'wb'); os.unlink('f'); file.write(bytes(10 << 20))";
    grow(host, &["--disk", "50M"], "held = []", &format!("{write}; held.append(file)"))
        .exits(137)
        .says("--disk");
    grow(host, &["--disk", "50M"], "", &format!("{write}; file.close()")).ok();
}

fn processors_cannot_be_widened(host: &Host) {
    let program =
        "import os; os.sched_setaffinity(0, range(1024)); print(len(os.sched_getaffinity(0)))";
    let mut usrun = host.usrun_command(&["--cpus", "1", "--", "python3", "-c", program]);
    assert_eq!(usrun.env("USRUN_WITHOUT", "cgroups").run().ok(), "1\n");

    // The sentry's work is done on the same one.
    let mut usrun = host.sandboxed_command(&["--cpus=1", "--discard"], "echo $$; read");
    let running = usrun.env("USRUN_WITHOUT", "cgroups").stdin(Stdio::piped()).start();
    let allowed = |pid: &str| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap().to_owned()
    };
    assert_eq!(allowed(running.wait_for("\n").trim()), allowed(&running.sentry().to_string()));
}

/// A busy host only lowers the share, so this cannot fail by chance.
fn a_fraction_of_a_processor_is_kept_to(host: &Host) {
    let program = "import time\nwall, used = time.monotonic(), time.process_time()\n\
        while time.process_time() < used + 0.6: pass\nprint(0.6 / (time.monotonic() - wall))";
    let share: f64 = python(host, &["--cpus", "0.2"], program).ok().trim().parse().unwrap();
    assert!(share < 0.5, "{share}");
}

fn a_timeout_ends_even_a_command_that_ignores_it(host: &Host) {
    let options = ["--timeout", "1s", "--commit"];
    host.sandboxed(&options, "touch file; trap '' TERM; sleep 600").exits(124).says("(--timeout)");
    host.sandboxed(&options, "touch file; trap 'exit 0' TERM; sleep 600 & wait").exits(124);
    assert_eq!(host.read("file"), None);
    host.sandboxed(&["--timeout", "10m"], "exit 3").exits(3);
}

fn senseless_limits_are_refused(host: &Host) {
    for (flag, value, reason) in [
        ("--memory", "512", "give a unit"),
        ("--disk", "lots", "expected a size"),
        ("--pids", "0", "at least 1"),
        ("--cpus", "NaN", "from 0.01"),
        ("--timeout", "0", "more than 0"),
    ] {
        host.sandboxed(&[flag, value], "true").exits(125).says(reason);
    }
}
