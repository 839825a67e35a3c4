//! Random git work on both sides, against the same work exchanged between two plain clones.
//!
//! `USRUN_TEST_SEEDS=FIRST..END` chooses other seeds.

use super::{CHECK, DESCRIBE, Git};
use crate::harness::{Host, User};

pub(crate) fn seeds(usual: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("USRUN_TEST_SEEDS") else { return usual };
    let (first, end) = text.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

pub(super) const START: &str = "git config --global maintenance.auto false; git init -qb main
    seq 40 >shared; touch u0 u1 u2 g0 g1 g2; git add .; git commit -qm first; save second; git branch topic";

/// What the two clones do in place of `usrun commit`, run in the user's. It fails in a conflict.
const EXCHANGE: &str = r#"
    git fetch -q --no-tags ../guest 'refs/heads/*:refs/guest/*' 'refs/tags/*:refs/tags/*' 'refs/base/*:refs/base/*'
    for side in user guest; do
        git -C ../$side diff --cached >../$side.staged; git -C ../$side diff >../$side.unstaged
    done
    git reset -q --hard; git switch -q --detach
    for name in $(git for-each-ref --format='%(refname:lstrip=2)' refs/guest); do
        base=$(git rev-parse -q --verify refs/base/$name || true); theirs=$(git rev-parse refs/guest/$name)
        ours=$(git rev-parse -q --verify refs/heads/$name || true)
        if [ "$theirs" = "$base" ]; then continue; fi
        if [ "$ours" != "$base" ]; then git rebase -q --onto $ours $base $theirs; theirs=HEAD; fi
        git branch -qf $name $theirs
    done
    git switch -q main
    for side in user guest; do git apply --allow-empty --index ../$side.staged; done
    for side in user guest; do git apply --allow-empty ../$side.unstaged; done
    git -C ../guest stash list --format='%H %gs' | tac | while read -r id message; do
        if git stash list --format=%H | grep $id >/dev/null; then continue; fi
        git -C ../guest tag -f stash $id >/dev/null; git fetch -q --no-tags ../guest refs/tags/stash
        git stash store -m "$message" $id
    done
"#;

/// One step of the work of `side`, which is `u` or `g`. Each edits files of its own, and commits to
/// lines of `shared` that are its own but for one.
pub(super) fn step(random: &mut fastrand::Rng, side: char) -> String {
    let word = format!("{side}{:04x}", random.u16(..));
    let file = format!("{side}{}", random.u8(..3));
    let line = match random.u8(..5) {
        0 => 20,
        number => u32::from(number) + if side == 'u' { 0 } else { 30 },
    };
    let on = |switch: &str, work: &str| {
        format!("if git switch -q {switch}; then {work}; git switch -q main; fi")
    };
    let step = match random.u8(..13) {
        0 | 1 => format!("save {file} {word}"),
        2 | 3 => format!("sed -i {line}s/.*/{word}/ shared; git commit -qm {word} shared"),
        4 => format!("echo >{word}; git add {word}; git commit -q --amend -m {word} {word}"),
        5 => on(&format!("-c {word}"), &format!("save {word}")),
        6 => on("topic", &format!("save {word}")),
        7 => {
            on(&format!("-c {word} HEAD~"), &format!("save {word}; git rebase -q --autostash main"))
        }
        8 => format!("echo {word} >>{file}; git stash push -qm {word}"),
        9 => format!("echo {word} >>{file}; git add {file}"),
        10 => format!("echo {word} >>{file}"),
        11 => format!("git tag -m {word} {word}"),
        _ => "git gc -q --prune=now".to_owned(),
    };
    format!("{{ {step}; }} >/dev/null 2>&1\n")
}

#[test]
fn random_work_lands_as_between_two_clones() {
    compare(false);
}

#[test]
fn random_interleaved_work_lands_from_an_isolated_guest() {
    compare(true);
}

fn compare(is_isolated: bool) {
    let mut landed = 0;
    for seed in seeds(0..6) {
        let (host, random) = (
            &Host::new(User::LockedDown),
            &mut fastrand::Rng::with_seed(seed * 2 + u64::from(is_isolated)),
        );
        let mut story = format!("seed {seed}\n");
        host.user(&format!("{START}; cp -a . ../user; cp -a . ../guest"));
        host.user(
            "cd ../guest; for name in main topic; do git update-ref refs/base/$name $name; done",
        );
        // Without --isolate the guest would see the user's edits, which no clone does.
        let turns = if is_isolated { "gugugu" } else { "gu" };
        for side in turns.chars() {
            let count = random.usize(1..=12 / turns.len());
            let work: String = (0..count).map(|_| step(random, side)).collect();
            story += &format!("{side}:\n{work}");
            if side == 'u' {
                host.user(&format!("{work} cd ../user; {work}"));
                continue;
            }
            let options = &["--name", "t", "--isolate"][..2 + usize::from(is_isolated)];
            let seen = host.sandboxed(options, &format!("{}{work}{DESCRIBE}", super::SAVE)).ok();
            assert_eq!(seen, host.user(&format!("cd ../guest; {work}{DESCRIBE}")), "{story}");
        }
        let before = host.describe();
        let expected = host.native(&format!("cd ../user; {{ {EXCHANGE} }} >&2; {CHECK}{DESCRIBE}"));
        let outcome = host.land("t");
        story += &format!("{}\n{}", outcome.stderr, expected.stderr);
        if expected.code == 0 {
            assert_eq!((outcome.code, host.describe()), (0, expected.stdout), "{story}");
            host.usrun(&["undo"]).exits(outcome.stderr.contains("nothing to commit").into());
            landed += 1;
        } else {
            assert!(expected.stderr.contains("CONFLICT") && outcome.code == 1, "{story}");
        }
        assert_eq!(host.describe(), before, "{story}");
    }
    println!("{landed} landed, and the others conflicted in the clones too");
    assert!(landed > 0);
}
