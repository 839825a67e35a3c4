//! A long mixed load, after which the sentry and the runner must hold no more than early on.

use std::time::Duration;

use nix::unistd::Pid;

use crate::harness::{Execute, FileServer, Host, User};

/// Each round builds, signals, connects inside and through the gateway, and then waits for a line.
const LOAD: &str = r#"
    for n in $(seq 6); do echo "int f$n(void) { return $n; }" > unit$n.c; done
    echo 'int f1(void); int main(void) { return f1() - 1; }' > main.c
    printf 'program: $(patsubst %%.c,%%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n' > Makefile
    python3 -m http.server --bind 127.0.0.1 8000 > /dev/null 2>&1 &
    until curl -s 127.0.0.1:8000 > /dev/null; do sleep 0.1; done
    trap : USR1
    while read round; do
        make -s -j2; ./program; rm program *.o
        for n in $(seq 20); do
            sleep 9 & kill -STOP $!; kill -CONT $!; kill -KILL $!; kill -USR1 $$
            while kill -0 $! 2> /dev/null; do wait $! 2> /dev/null || true; done
        done
        curl -sSf "127.0.0.1:8000/main.c?[1-30]" "localhost:$PORT/page#[1-30]" > /dev/null
        flock Makefile ls -R /usr/include/linux > /dev/null
        echo "round $round."
    done
"#;

/// Anonymous memory in KiB, and descriptors.
fn held_by(pid: Pid) -> [usize; 2] {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    [memory.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap(), descriptors]
}

#[test]
#[ignore = "takes 20 minutes: scripts/soak"]
fn memory_and_descriptors_stay_flat() {
    let minutes: u32 = std::env::var("USRUN_SOAK_MINUTES").map_or(20, |text| text.parse().unwrap());
    let host = Host::new(User::LockedDown);
    let server =
        FileServer::start(host.write(host.home.join("site/page"), "page").parent().unwrap());
    let (rule, port) = (format!("localhost:{}", server.port), format!("PORT={}", server.port));
    let mut command =
        host.sandboxed_command(&["--discard", "--allow-net", &rule, "--env", &port], LOAD);
    let mut usrun = command.stdin(std::process::Stdio::piped()).start();
    let (mut input, mut round, mut samples) = (usrun.take_stdin(), 0, Vec::new());
    for minute in 1..=minutes {
        let started = std::time::Instant::now();
        while started.elapsed() < Duration::from_secs(57) {
            round += 1;
            std::io::Write::write_all(&mut input, format!("{round}\n").as_bytes()).unwrap();
            usrun.wait_for(&format!("round {round}."));
        }
        // Closed descriptors are forgotten within two sweeps.
        std::thread::sleep(Duration::from_secs(3));
        samples.push([held_by(usrun.sentry()), held_by(usrun.pid())].concat());
        println!(
            "minute {minute}, round {round}: sentry and runner KiB, descriptors {:?}",
            samples.last().unwrap()
        );
    }
    drop(input);
    usrun.finish().ok();

    let (early, late) = (&samples[samples.len() / 4], samples.last().unwrap());
    for (early, late, slack) in
        early.iter().zip(late).zip([512, 16, 1024, 16]).map(|((a, b), c)| (a, b, c))
    {
        assert!(*late <= early + early / 10 + slack, "{samples:?}");
    }
}
