//! Checkpoints, `history`, `rewind` and `--since`.

use serde_json::Value;

use crate::harness::{Execute, Host, User, eventually};
use crate::running::{Shell, TREE};

scenarios!(
    commands_leave_checkpoints_that_a_live_shell_is_rewound_to,
    a_kept_overlay_is_rewound_in_part_and_back,
    the_users_edits_outlive_a_rewind_and_back,
    a_labelled_checkpoint_keeps_an_overlay_without_changes,
    gits_state_is_rewound,
    watchers_hear_of_a_rewind,
    old_versions_stay_within_their_bound,
    bad_points_and_names_are_refused,
    the_log_is_read_by_command,
);

pub fn history(host: &Host, name: &str) -> Vec<Value> {
    serde_json::from_str(&host.usrun(&["history", name, "--json"]).ok()).unwrap()
}

fn commands_leave_checkpoints_that_a_live_shell_is_rewound_to(host: &Host) {
    host.native("mkdir sub; echo 0 | tee file sub/old").ok();
    let mut shell = Shell::start(host, &[]);
    let mut seen = vec![shell.run(TREE)];
    for command in ["sh -c 'echo 1 >> file'", "sh -c 'echo 2 >> file'", "rm -r sub"] {
        shell.run(command);
        eventually("a checkpoint", || history(host, "job").len() == seen.len());
        let last = history(host, "job").pop().unwrap();
        assert_eq!(last["changes"], 1);
        assert!(
            last["label"]
                .as_str()
                .unwrap()
                .ends_with(command.trim_start_matches("sh -c ").trim_matches('\'')),
            "{last}"
        );
        seen.push(shell.run(TREE));
    }
    assert_eq!(host.usrun(&["status", "--since", "2"]).ok(), "D\tsub/old\n");
    assert!(host.usrun(&["diff", "--since", "1", "--", "file"]).ok().ends_with(" 1\n+2\n"));
    for point in [1, 3, 0, 2] {
        host.usrun(&["rewind", "--to", &point.to_string()]).ok();
        assert_eq!(shell.run(TREE), seen[point], "{point}");
    }
    host.usrun(&["rewind", "--to", "1h"]).says("to start").ok();
    shell.finish().ok();
    assert_eq!(host.usrun(&["status"]).ok(), "");
}

fn a_kept_overlay_is_rewound_in_part_and_back(host: &Host) {
    host.native("mkdir -p a/b; echo 0 | tee a/b/one a/b/two other").ok();
    let run = |script: &str| host.sandboxed(&["--name", "job"], script).ok();
    run("echo 1 | tee a/b/one other; mkdir new; echo 1 > new/file");
    host.usrun(&["checkpoint", "-m", "good"]).ok();
    let before = run(&format!("rm -r a new; echo 2 > other; {TREE}"));
    let said =
        host.usrun(&["rewind", "--to", "good", "--", "a/b/one", "new"]).says("rewound 2 files");
    assert_eq!(run("grep -r '' . | sort"), "./a/b/one:1\n./new/file:1\n./other:2\n");
    let back = said.stderr.rsplit("--to ").next().unwrap().split('`').next().unwrap().to_owned();
    host.usrun(&["rewind", "--to", &back]).ok();
    assert_eq!(run(TREE), before);
    host.usrun(&["rewind", "--to", "good"]).ok();
    host.usrun(&["commit"]).ok();
    assert_eq!(
        host.native("grep -r '' . | sort").ok(),
        "./a/b/one:1\n./a/b/two:0\n./new/file:1\n./other:1\n"
    );
}

fn the_users_edits_outlive_a_rewind_and_back(host: &Host) {
    host.native("seq 20 | tee edited removed").ok();
    host.sandboxed(&["--name", "job"], "sed -i 1s/$/guest/ edited; rm removed; echo guest > new")
        .ok();
    host.native("sleep .02; sed -i 20s/$/user/ edited removed; echo user > new").ok();
    for point in ["start", "1"] {
        host.usrun(&["rewind", "--to", point]).ok();
    }
    host.usrun(&["commit"]).exits(1).says("2 conflicts");
    host.usrun(&["commit", "--", "edited"]).ok();
    assert_eq!(host.native("grep -h [a-z] *").ok(), "1guest\n20user\nuser\n20user\n");
}

fn a_labelled_checkpoint_keeps_an_overlay_without_changes(host: &Host) {
    let script = "touch work; echo ready; until test -e /tmp/go; do sleep .05; done; rm work";
    let running = host.sandboxed_command(&[], script).start();
    running.wait_for("ready");
    host.usrun(&["checkpoint", "-m", "good"]).ok();
    host.usrun(&["exec", "--", "touch", "/tmp/go"]);
    running.finish().ok();
    host.usrun(&["gc", "--older-than", "0"]).says("kept overlay").ok();
    host.usrun(&["rewind", "--to", "good"]).ok();
    assert_eq!(host.usrun(&["status"]).ok(), "A\twork\n");
}

fn gits_state_is_rewound(host: &Host) {
    for layout in ["true", "git worktree add -q ../linked; cd ../linked"] {
        let mut host = Host::new(host.user);
        let folder = host
            .native(&format!(
                "git init -qb main; echo 0 > file; git add .; git commit -qm 0; {layout}; pwd"
            ))
            .ok();
        host.project = folder.trim().into();
        let mut shell = Shell::start(&host, &[]);
        let state = "git status --short; git log --format=%s; git branch; git stash list; git fsck --no-dangling";
        let first = shell.run(&format!(
            "echo 1 > file; git commit -qam 1; touch staged; git add staged; {state}"
        ));
        host.usrun(&["checkpoint", "-m", "one"]).ok();
        shell.run("git stash -q; git checkout -qb other HEAD~; echo 2 > file; git commit -qam 2; git gc -q --prune=now");
        host.usrun(&["rewind", "--to", "one"]).ok();
        assert_eq!(shell.run(state), first);
        shell.finish().ok();
        host.usrun(&["commit"]).ok();
        assert_eq!(host.native(state).ok(), first);
    }
}

fn watchers_hear_of_a_rewind(host: &Host) {
    host.native("touch hosts").ok();
    let mut shell = Shell::start(host, &[]);
    shell.run("echo 1 > own");
    host.usrun(&["checkpoint", "-m", "one"]).ok();
    shell.run("echo 2 > own; rm hosts; touch later");
    let watcher = r#"import ctypes, os, re
libc = ctypes.CDLL(None); fd = libc.inotify_init(); libc.inotify_add_watch(fd, b".", 0x302)
print("ready", flush=True); names = set()
while len(names) < 3: names |= set(re.findall(b"hosts|own|later", os.read(fd, 4096)))"#;
    let watching = host.usrun_command(&["exec", "job", "--", "python3", "-c", watcher]).start();
    watching.wait_for("ready");
    host.usrun(&["rewind", "--to", "one"]).ok();
    watching.finish().ok();
}

fn old_versions_stay_within_their_bound(host: &Host) {
    let mut shell = Shell::start(host, &["--disk", "4M"]);
    let write = "head -c 1M /dev/urandom | tee /tmp/scratch > file; cksum file";
    let first = shell.run(write);
    host.usrun(&["checkpoint", "-m", "first"]).ok();
    for _ in 0..12 {
        shell.run(write);
        host.usrun(&["checkpoint"]).ok();
    }
    let listed: Value = serde_json::from_str(&host.usrun(&["list", "--json"]).ok()).unwrap();
    assert!((1 << 20..=4 << 20).contains(&listed[0]["history_size"].as_u64().unwrap()), "{listed}");
    host.usrun(&["rewind", "--to", "first"]).ok();
    assert_eq!(shell.run("cksum file"), first);
}

fn bad_points_and_names_are_refused(host: &Host) {
    host.sandboxed(&["--name", "job"], "touch \"$(printf 'a\\033[2J')\"").ok();
    host.usrun(&["rewind", "--to", "7"]).exits(125).says("usrun history");
    host.usrun(&["status", "--since", "typo"]).exits(125).says("no checkpoint typo");
    host.usrun(&["rewind", "--to", "start", "--", "/etc"]).exits(125).says("only the project");
    for name in ["12", "start", " "] {
        host.usrun(&["checkpoint", "-m", name]).exits(125).says("cannot name");
    }
    let listed = host.usrun(&["history"]).ok();
    assert!(listed.contains("touch") && !listed.contains('\x1b'), "{listed}");
}

fn the_log_is_read_by_command(host: &Host) {
    host.native("git init -q; echo old > file").ok();
    let mut shell = Shell::start(host, &[]);
    shell.run("sh -c 'echo \"<b>\" > file; git add file; cat ~/.none; exit 3'");
    host.usrun(&["checkpoint", "-m", "one"]).ok();
    shell.run("mkdir later");
    shell.finish().ok();
    let log = host.usrun(&["log"]).ok();
    let lines: Vec<&str> = log.lines().skip_while(|line| !line.contains("git add file")).collect();
    assert!(lines[0].ends_with("exit 3  status 3") && lines[0].as_bytes()[2] == b':', "{log}");
    assert!(lines[1].trim() == "write   file" && lines[2].ends_with("changes in .git"), "{log}");
    let log = host.usrun(&["log", "--since", "one"]).ok();
    assert!(log.contains("mkdir later") && !log.contains("git add"), "{log}");
    let page = host.usrun(&["log", "--html"]).ok();
    assert!(page.find("+&lt;b&gt;").unwrap() < page.find("Git's own files").unwrap());
}

/// Obeys a line at a time, and answers with the tree. It keeps descriptors and mappings open.
const WRITER: &str = r#"
import hashlib, mmap, os, random, shutil, stat, sys
random.seed(int(sys.argv[1]))
held = []
def anything(): return "/".join(random.choices("abc", k=random.randint(1, 3)))
def text(): return random.randbytes(random.choice([1, 8, 8, 5000]))
def hold(path):
    file = open(path, "r+b", 0)
    held.append(file)
    if random.random() < .5: held[-1] = mmap.mmap(file.fileno(), 0)
def through_held():
    it = random.choice(held)
    if isinstance(it, mmap.mmap):
        if it.size() > 0: it[0] = random.randrange(256)
    else: it.write(text())
steps = [
    lambda: open(anything(), "wb").write(text()), lambda: open(anything(), "ab").write(text()),
    lambda: hold(anything()), through_held, through_held, through_held,
    lambda: held.pop(random.randrange(len(held))).close(), lambda: os.truncate(anything(), 3),
    lambda: os.makedirs(anything()), lambda: os.unlink(anything()), lambda: shutil.rmtree(anything()),
    lambda: os.rename(anything(), anything()), lambda: os.rename(anything(), anything()),
    lambda: os.symlink("nowhere" + anything(), anything()), lambda: os.link(anything(), anything()),
    lambda: os.chmod(anything(), random.choice([0o700, 0o755])),
    lambda: shutil.move(anything(), "/tmp/away"), lambda: os.rename("/tmp/away", anything()),
]
def tree(path):
    found = os.lstat(path)
    if stat.S_ISDIR(found.st_mode): inside = [tree(f"{path}/{it}") for it in sorted(os.listdir(path))]
    elif stat.S_ISLNK(found.st_mode): inside = os.readlink(path)
    else: inside = hashlib.md5(open(path, "rb").read()).hexdigest()[:6]
    return path, oct(found.st_mode), inside
for number, line in enumerate(sys.stdin):
    for _ in range(int(line)):
        try: random.choice(steps)()
        except (OSError, ValueError, IndexError): pass
    print(f"<{number}>{tree('.')}</{number}>", flush=True)
"#;

/// `USRUN_TEST_SEEDS=FIRST..END` chooses other seeds.
#[test]
fn every_checkpoint_shows_exactly_what_was_there() {
    use std::io::Write;
    for seed in crate::git::model::seeds(0..6) {
        let (host, mut random) = (Host::new(User::Invoking), fastrand::Rng::with_seed(seed));
        host.native(
            "mkdir -p a/a a/b b; echo 1 | tee a/a/a a/b/c a/c b/b c; ln -s c b/a; ln c b/c",
        )
        .ok();
        let options =
            ["--name", "job", "--isolate", "--", "python3", "-c", WRITER, &seed.to_string()];
        let mut running = host.usrun_command(&options).stdin(std::process::Stdio::piped()).start();
        let (mut input, mut number) = (running.take_stdin(), 0);
        let mut change = |steps: u32| {
            writeln!(input, "{steps}").unwrap();
            let printed = running.wait_for(&format!("</{number}>"));
            let tree = printed
                .split_once(&format!("<{number}>"))
                .unwrap()
                .1
                .split_once("</")
                .unwrap()
                .0
                .to_owned();
            number += 1;
            tree
        };
        let mut trees = vec![("start".to_owned(), change(0))];
        host.native("rm -r a; echo user > c").ok();
        for round in 0..24 {
            let tree = change(random.u32(0..25));
            if round % 4 == 3 {
                let (point, tree) = &trees[random.usize(..trees.len())];
                host.usrun(&["rewind", "--to", point]).ok();
                assert_eq!(&change(0), tree, "seed {seed}, {point}");
            } else {
                trees.push((format!("at{round}"), tree));
                host.usrun(&["checkpoint", "-m", &format!("at{round}")]).ok();
            }
        }
        drop(input);
        running.finish().ok();
        random.shuffle(&mut trees);
        for (point, tree) in &trees[..6] {
            host.usrun(&["rewind", "--to", point]).ok();
            let script = "echo 0 | python3 -c \"$0\" 0";
            let seen = host.usrun(&["--name", "job", "--", "sh", "-c", script, WRITER]).ok();
            assert_eq!(seen, format!("<0>{tree}</0>\n"), "seed {seed}, {point}");
        }
    }
}

/// Strace kills usrun at each call in turn that changes the store.
#[test]
fn a_kill_at_any_step_leaves_an_overlay_that_opens_whole() {
    let host = Host::new(User::Invoking);
    host.native("mkdir sub; echo 0 | tee file sub/old").ok();
    let run = |script: &str| host.sandboxed(&["--name", "job", "--disk", "1M"], script).ok();
    let first = run(&format!("echo 1 | tee -a file new > /dev/null; {TREE}"));
    host.usrun(&["checkpoint", "-m", "first"]).ok();
    let second = run(&format!("echo 2 >> file; rm -r sub new; {TREE}"));
    host.usrun(&["checkpoint", "-m", "second"]).ok();
    let mut kills = 0;
    for call in ["pwrite64", "renameat", "rename", "unlinkat", "copy_file_range"] {
        for step in 1.. {
            let mut strace = host.command("strace");
            strace.args(["-qqo/dev/null", "-e", &format!("inject={call}:signal=KILL:when={step}")]);
            let was_killed = !strace
                .arg(host.usrun_binary())
                .args(["rewind", "--to", "first"])
                .output()
                .unwrap()
                .status
                .success();
            for (point, tree) in [("first", &first), ("second", &second)] {
                host.usrun(&["rewind", "--to", point]).ok();
                assert_eq!(&run(TREE), tree, "{call} {step}");
            }
            kills += usize::from(was_killed);
            if !was_killed {
                break;
            }
        }
    }
    assert!(kills > 5, "{kills}");
}
