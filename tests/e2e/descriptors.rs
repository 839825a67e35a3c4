//! What the sentry keeps for the guest's descriptors goes when the guest closes them.

use std::process::Stdio;

use crate::harness::{Execute, Host, Running, eventually};

scenarios!(
    a_low_descriptor_limit_is_enough_and_running_out_is_not_for_good,
    closed_listings_are_freed,
    a_deleted_file_gives_its_space_back,
    closed_watchers_and_queues_leave_room_for_new_ones,
    a_watcher_never_gets_a_number_whose_reads_would_split_events,
);

fn a_low_descriptor_limit_is_enough_and_running_out_is_not_for_good(host: &Host) {
    host.native("seq -f 'tree/%g/inner' 700 | xargs mkdir -p").ok();
    host.write(
        "exhaust.py",
        "import os, socket\n\
         for make in lambda: os.open('.', 0), lambda: os.open('.', os.O_PATH), lambda: socket.socket().detach():\n \
          held = []\n \
          try:\n  for _ in range(400): held.append(make())\n \
          except OSError: pass\n \
          assert 100 < len(held) < 400\n \
          list(map(os.close, held)); os.listdir('.'); os.close(make())",
    );
    let script = "find tree | wc -l; python3 exhaust.py; find tree | wc -l";
    let usrun = host.usrun_binary().display();
    let output = host.native(&format!("ulimit -n 300; {usrun} --discard -- sh -ec '{script}'"));
    assert_eq!(output.ok(), "1401\n1401\n");
}

/// Runs `program`, and leaves the sandbox running until the result is dropped.
fn idle_after(host: &Host, program: &str) -> Running {
    let program = format!("import os, sys\n{program}\nprint('done'); sys.stdin.read()");
    let mut usrun = host.usrun_command(&["--discard", "--", "python3", "-uc", &program]);
    let running = usrun.stdin(Stdio::piped()).start();
    running.wait_for("done");
    running
}

fn closed_listings_are_freed(host: &Host) {
    host.native("mkdir big; cd big; seq -f %0200g 4000 | xargs touch").ok();
    // Each listing is a new one, of about a megabyte.
    let running = idle_after(
        host,
        "for n in range(150):\n os.mkdir(f'big/{n}')\n with os.scandir('big') as it: next(it)",
    );
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.sentry())).unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(peak.parse::<u32>().unwrap() < 100 << 10, "{peak} KiB");
}

fn a_deleted_file_gives_its_space_back(host: &Host) {
    let stored = || {
        let sizes = host.native("du -sm --exclude=reserve $USRUN_HOME | cut -f1").stdout;
        sizes.trim().parse::<u32>().unwrap()
    };
    let fill = "file = open('f', 'wb', 0); file.write(bytes(8 << 20))";
    let running =
        idle_after(host, &format!("for _ in range(9): {fill}; file.close(); os.unlink('f')"));
    assert!(stored() < 8);
    drop(running);

    // No served call follows this close.
    let late = format!("import time; {fill}; os.unlink('f'); time.sleep(1); file.close()");
    let _running = idle_after(host, &late);
    eventually("the space is back", || stored() < 8);
}

fn closed_watchers_and_queues_leave_room_for_new_ones(host: &Host) {
    let program = "import ctypes; libc = ctypes.CDLL(None)\n\
        for _ in range(600):\n \
         os.close(libc.inotify_init())\n \
         os.close(libc.mq_open(b'/q', os.O_CREAT | os.O_RDWR, 0o600, None)); libc.mq_unlink(b'/q')";
    idle_after(host, program);
}

fn a_watcher_never_gets_a_number_whose_reads_would_split_events(host: &Host) {
    host.write(
        "watch.py",
        "import ctypes, errno, os, socket\n\
         libc, pair = ctypes.CDLL(None, use_errno=True), socket.socketpair()\n\
         before, watcher = os.listdir('/proc/self/fd'), libc.inotify_init()\n\
         if watcher < 0: print(errno.errorcode[ctypes.get_errno()], before == os.listdir('/proc/self/fd')); exit()\n\
         for copy in lambda: os.dup2(watcher, 9), lambda: socket.send_fds(pair[0], [b'x'], [watcher]):\n \
          try: copy()\n \
          except OSError as error: print(errno.errorcode[error.errno])\n\
         print(os.dup2(watcher, 1020))",
    );
    let run = format!("{} --discard -- python3 watch.py", host.usrun_binary().display());
    let output = host.native(&format!("{run}; ulimit -n 300; {run}"));
    assert_eq!(output.ok(), "EBADF\nEINVAL\n1020\nEMFILE True\n");
}
