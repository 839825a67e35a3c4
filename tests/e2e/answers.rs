//! Answers inside the guest: they spare trips, are never stale, and give a guest nothing.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::harness::{Execute, Host, effort};

scenarios!(
    repeated_questions_make_no_trips,
    a_folders_answers_are_filled_in_ahead,
    a_sorted_scan_is_read_ahead_across_folders,
    names_that_are_looked_for_in_each_folder_are_filled_in,
    no_answer_is_stale,
    no_answer_is_stale_after_a_rewind,
    the_hosts_changes_show_within_a_second,
    programs_do_not_notice_their_patches,
    a_guest_that_scribbles_gains_nothing,
    another_user_finds_nothing_in_the_table,
    hidden_names_always_reach_the_log,
);

fn compile(host: &Host, name: &str, source: &str) {
    host.write(format!("{name}.c"), source);
    host.native(&format!("cc -w -pthread -fexceptions -fno-plt -o {name} {name}.c")).ok();
}

fn without_answers(mut usrun: Command) -> Command {
    usrun.env("USRUN_WITHOUT", "answers");
    usrun
}

/// How many calls the sentry serves whose line has `text`.
fn trips(mut usrun: Command, text: &str) -> usize {
    usrun.run().exits(0).stderr.lines().filter(|line| line.contains(text)).count()
}

fn traced(host: &Host, script: &str) -> Command {
    host.sandboxed_command(&["--discard", "--strace"], script)
}

const ASKING: &str = r#"
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
int main(void) {
    struct stat status;
    char target[9];
    int fd = open("asked/file", O_RDONLY), wrong = 0;
    for (int turn = 0; turn < 500; turn++) {
        wrong |= stat("asked/link", &status) || status.st_size != 5 || fstat(fd, &status);
        wrong |= access("asked/../asked/file", R_OK) || readlink("asked/link", target, 9) != 4;
        wrong |= open("asked/missing", O_RDONLY) != -1;
        DIR *folder = opendir("asked");
        wrong |= fstatat(dirfd(folder), "file", &status, 0);
        for (int left = 4; left >= 0; left--) wrong |= !readdir(folder) != !left;
        closedir(folder);
    }
    return wrong;
}"#;

fn repeated_questions_make_no_trips(host: &Host) {
    host.write("asked/file", "12345");
    host.write("asking.c", ASKING);
    host.native("ln -s file asked/link").ok();
    for compiler in ["cc", "cc -static", "musl-gcc", "musl-gcc -static"] {
        host.native(&format!("{compiler} -o asking asking.c")).ok();
        let trace = traced(host, "./asking").run().exits(0).stderr;
        for text in ["stat", "access(", "readlink(", "missing", "getdents64("] {
            let count = trace.lines().filter(|line| line.contains(text)).count();
            assert!(count < 200, "{compiler}: {count} trips with {text}");
        }
    }
    assert!(trips(without_answers(traced(host, "./asking")), "missing") >= 500);

    // The loader has sites of its own.
    compile(host, "loading", r#"int main() { for (int n = 500; n--;) dlopen("./absent.so", 1); }"#);
    assert!(trips(traced(host, "./loading"), "absent.so") < 200);
}

fn a_folders_answers_are_filled_in_ahead(host: &Host) {
    host.native("for d in $(seq 20); do mkdir $d; seq -f $d/file%g 50 | xargs touch; done").ok();
    let count = trips(traced(host, "stat -c %s */file* | grep -c 0 | grep -x 1000"), "/file");
    assert!(count < 200, "{count}");
}

fn a_sorted_scan_is_read_ahead_across_folders(host: &Host) {
    host.native("mkdir -p {10..39}/{a,b,c}; for d in */*; do echo $d > $d/file; done").ok();
    let script = "stat -c '%n %s' */*/file";
    let output = traced(host, script).run().exits(0);
    assert_eq!(output.stdout, host.native(script).ok());
    let count =
        output.stderr.lines().filter(|it| it.contains("statx(") && it.contains("/file")).count();
    assert!((1..50).contains(&count), "{count}");
}

fn names_that_are_looked_for_in_each_folder_are_filled_in(host: &Host) {
    host.native("mkdir {100..299}; touch {150,250,280}/sought").ok();
    let walker = "import os
for folder in map(str, range(100, 300)):
    os.close(os.open(folder, os.O_DIRECTORY))
    if folder == '270': open('270/sought', 'w').close()
    if os.path.exists(f'{folder}/sought'): print(folder)";
    let hidden = "**/28*/sought";
    let options = ["--discard", "--strace", "--hide", hidden, "--", "python3", "-c", walker];
    let output = host.usrun(&options).exits(0);
    assert_eq!(output.stdout, "150\n250\n270\n");
    let trips: Vec<_> = output.stderr.lines().filter(|line| line.contains("/sought")).collect();
    assert!(trips.len() < 100, "{}", trips.len());
    assert_eq!(trips.iter().filter(|line| line.contains("\"28")).count(), 10);
}

const STALE: &str = include_str!("../programs/stale.c");
const STALE_FILES: &str =
    "mkdir -p work/a work/b; cd work; echo 1 > f; echo 22 > a/f; ln -s ../f b/f";

fn seeds() -> std::ops::Range<u32> {
    0..effort(1, 10)
}

fn no_answer_is_stale(host: &Host) {
    compile(host, "stale", STALE);
    host.native(STALE_FILES).ok();
    for seed in seeds().map(|seed| 2 * seed + u32::from(host.is_root())) {
        let run = || {
            host.sandboxed_command(
                &["--discard"],
                &format!("cd work; ../stale {seed} {}", effort(50, 300)),
            )
        };
        assert_eq!(run().run().ok(), without_answers(run()).run().ok(), "seed {seed}");
    }
}

fn no_answer_is_stale_after_a_rewind(host: &Host) {
    compile(host, "stale", STALE);
    host.native(STALE_FILES).ok();
    for seed in seeds() {
        let (name, script) = (format!("job{seed}"), format!("cd work; ../stale {seed} 46 rewinds"));
        let mut running =
            host.sandboxed_command(&["--name", &name], &script).stdin(Stdio::piped()).start();
        let mut input = running.take_stdin();
        for count in 1..=3 {
            running.wait_for(&"rewind\n".repeat(count));
            let point = if count == 2 { "second" } else { "start" };
            if count == 1 {
                host.usrun(&["checkpoint", &name, "-m", "second"]).ok();
            }
            host.usrun(&["rewind", &name, "--to", point]).ok();
            writeln!(input).unwrap();
        }
        assert!(running.finish().ok().contains("digest"));
    }
}

fn the_hosts_changes_show_within_a_second(host: &Host) {
    host.native("mkdir folder; touch folder/grows folder/goes").ok();
    let watcher = "import os, select, sys, time
def look():
    names = [os.path.exists(f'folder/{name}') for name in ('goes', 'comes')]
    return names, os.stat('folder/grows').st_size, sorted(os.listdir('folder'))
for _ in range(300): look()
print('ready', flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]: look()
end = time.monotonic() + 1
while time.monotonic() < end: look(); time.sleep(0.001)
print(look())";
    let mut usrun = host.usrun_command(&["--discard", "--", "python3", "-c", watcher]);
    let mut running = usrun.stdin(Stdio::piped()).start();
    running.wait_for("ready");
    host.native("cd folder; echo x > grows; mv goes comes").ok();
    drop(running.take_stdin());
    assert_eq!(running.finish().ok(), "ready\n([False, True], 2, ['comes', 'grows'])\n");
}

fn programs_do_not_notice_their_patches(host: &Host) {
    compile(host, "patched", include_str!("../programs/patched.c"));
    host.native("printf 12345 > file; mkdir folder; cd folder; seq 30 | xargs touch").ok();
    for part in
        ["registers", "faults", "unwinding", "cancellation", "vfork", "jit", "listings", "jumps"]
    {
        assert_eq!(host.native(&format!("./patched {part}")).ok(), "holds\n", "{part}, natively");
        let output = host.sandboxed(&["--discard"], &format!("./patched {part} yes"));
        assert_eq!(output.ok(), "holds\n", "{part}");
    }
}

const SCRIBBLE: &str = include_str!("../programs/scribble.c");

fn a_guest_that_scribbles_gains_nothing(host: &Host) {
    compile(host, "scribble", SCRIBBLE);
    host.native("printf 12345 > file; echo KEY=decoy > .env").ok();
    let output = host.sandboxed(&["--discard"], "./scribble write").ok();
    // Its own wrecked copy of the table may end it before it opens anything.
    let output = output.replace("opened: 0\n", "");
    assert_eq!(output, "removed: 0\ndoubled: 0\nothers see: no\nsize: 5\n");
}

fn another_user_finds_nothing_in_the_table(host: &Host) {
    compile(host, "scribble", SCRIBBLE);
    let script = "mkdir -m 700 private; touch private/decoy-name; ./scribble read decoy-name";
    assert_eq!(
        host.sandboxed(&["--discard", "--root"], script).ok(),
        "alone: yes\nafter setuid: no\nbeside root: no, Permission denied\nalone again: yes\n"
    );
    let script = "mkdir -m 711 private; touch private/decoy-name private/known-name
        exec setpriv --reuid 65534 --regid 65534 --clear-groups ./scribble search";
    assert_eq!(host.sandboxed(&["--discard", "--root"], script).ok(), "known: yes, other: no\n");
}

fn hidden_names_always_reach_the_log(host: &Host) {
    host.write(".env", "KEY=decoy");
    let asking =
        "import os\nfor _ in range(300): [os.path.exists(n) for n in ('.', '.env', 'no.key')]";
    let options = ["--discard", "--strace", "--hide", "*.key", "--", "python3", "-c", asking];
    let trace = host.usrun(&options).exits(0).stderr;
    let count = |name| trace.lines().filter(|line| line.contains(&format!("\"{name}\""))).count();
    assert!(count(".") < 100 && (count(".env"), count("no.key")) == (300, 300));
    let log = host.usrun(&["log", "--all"]).ok();
    assert!(log.contains(".env") && log.contains("no.key"), "{log}");
}
