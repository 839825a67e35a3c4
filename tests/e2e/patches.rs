//! A seeded property: whatever a guest does to a tree, its `diff` through `git apply` gives the
//! files that the same script leaves natively; so does `commit`, and `undo` restores the start.

use fastrand::Rng;

use crate::harness::{Execute, Host, User};

/// `USRUN_SEEDS=1000` runs more.
const SEEDS: u64 = 40;

const NAMES: &[&str] = &["a", "b", "c", "'d e'", "$'f\\t\"\\\\'", "$'\\xff\\n'", "é"];

const CONTENTS: &[&str] = &[
    ":",
    "seq 40",
    "seq 3 3 90",
    "printf 'no newline'",
    "printf 'a\\r\\nb\\rc\\n\\n\\n'",
    "printf -- '-- x\\n++ y\\n\\\\ z\\n\\xff \\n'",
    "printf 'bin\\0ary'",
    "seq 2000 | gzip -n",
];

/// P and Q stand for paths, and C for a command that prints content.
const BUILDING: &[&str] =
    &["C > P", "C > P", "C > P", "mkdir -p P", "mkdir -p P", "ln -sT nowhere P"];
const CHANGING: &[&str] = &[
    "C >> P",
    "test -f P && sed -i '2d; 20s/^/x/; 31a3' P",
    "rm -rf P",
    "mv -T P Q",
    "mv -T P Q",
    "mv -T P Q && C >> Q",
    "mv -T P Q && C > P",
    "mv -T P swap && { mv -T Q P; mv -T swap Q; }",
    "rm -rf P; C > P",
    "rm -rf P; mkdir P; C > P/a",
    "rm -rf P; ln -sT elsewhere P",
    "test -f P && chmod +x P",
    "test -f P && cp P Q",
];

fn script(random: &mut Rng, operations: &[&str], length: usize) -> String {
    let mut lines = vec!["set +e; exec 2>/dev/null".to_owned()];
    for _ in 0..length {
        let mut path = || {
            let names = (0..random.usize(1..=2)).map(|_| *random.choice(NAMES).unwrap());
            names.collect::<Vec<_>>().join("/")
        };
        let (first, second) = (path(), path());
        let operation =
            random.choice(operations).unwrap().replace('P', &first).replace('Q', &second);
        lines.push(operation.replace('C', random.choice(CONTENTS).unwrap()));
    }
    lines.join("\n") + "\ntrue"
}

/// What git can express: files with their content and x bit, and symlinks.
fn files_in(host: &Host, folder: &str) -> String {
    let list = "find . -type f -perm -100 -printf 'x %p\\n' -o -type l -printf '%p -> %l\\n' | sort
                find . -type f -exec cksum {} + | sort";
    host.native(&format!("export LC_ALL=C; cd {folder}; {list}")).ok()
}

#[test]
fn diff_commit_and_undo_agree_with_the_native_run() {
    let seeds = std::env::var("USRUN_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let host = Host::new(if seed % 2 == 0 { User::Invoking } else { User::LockedDown });
        let mut random = Rng::with_seed(seed);
        let start = script(&mut random, BUILDING, 40);
        let change = script(&mut random, &[BUILDING, CHANGING].concat(), 30);
        println!("seed {seed}");
        host.native(&start).ok();
        host.native(&format!("cp -a . ../patched; cp -a . ../native; cd ../native\n{change}")).ok();
        let (before, expected) = (host.snapshot().without_times(), files_in(&host, "../native"));

        host.sandboxed(&["--name", "work"], &change).ok();
        let patch = host.root.join("patch");
        host.usrun_command(&["diff"]).stdout(std::fs::File::create(&patch).unwrap()).run().ok();
        let context =
            format!("{change}\n{}", String::from_utf8_lossy(&std::fs::read(patch).unwrap()));
        // Git knows no empty folders, and would not remove one that is in the way.
        let applied =
            host.native("cd ../patched; find . -mindepth 1 -type d -empty -delete; git apply --allow-empty --whitespace=nowarn ../patch");
        assert_eq!(applied.code, 0, "{}\n{context}", applied.stderr);
        assert_eq!(files_in(&host, "../patched"), expected, "{context}");

        host.usrun(&["commit"]).ok();
        assert_eq!(files_in(&host, "."), expected, "{change}");
        host.usrun(&["undo"]);
        host.snapshot().without_times().assert_equals(&before);
    }
}
