//! Many agents land one after another while the user commits too, in each format of repository.

use super::Git;
use crate::harness::{Execute, Host, User};

/// `scripts/test-git` asks for ten.
fn agents() -> usize {
    std::env::var("USRUN_TEST_AGENTS").map_or(2, |number| number.parse().unwrap())
}

/// Each script makes the project from `../source`, which has history in the folders `in` and `out`.
macro_rules! formats {
    ($($(#[$attribute:meta])* $name:ident: $script:literal,)*) => {
        $(#[test]
        $(#[$attribute])*
        fn $name() {
            agents_land(&Host::new(User::LockedDown), $script);
        })*
    };
}

formats! {
    plain: "git clone -q ../source .",
    sha256: "git init -qb main --object-format=sha256; save in/a",
    #[cfg_attr(not(git_has_reftable), ignore = "needs git 2.45")]
    reftable: "git clone -q --ref-format=reftable ../source .",
    split_index: "git clone -q ../source .; git config core.splitIndex true; git update-index --split-index",
    shallow: "git clone -q --depth 1 file://$PWD/../source .",
    partial: "git clone -q --filter=blob:none file://$PWD/../source .",
    sparse: "git clone -q ../source .; git sparse-checkout set --sparse-index in",
    linked_worktree: "git -C ../source switch -q --detach; git -C ../source worktree add -q $PWD main",
    submodule: "git clone -q --separate-git-dir ../outer.git ../source .; git config core.worktree $PWD",
    lfs: "git clone -q ../source .; git lfs install --local >/dev/null; save .gitattributes 'in/[0-9u]* filter=lfs -text'",
}

scenarios!(git:
    commits_that_start_together_take_turns,
    lfs_objects_cross_by_their_hash,
    a_deepened_history_crosses
);

fn make(host: &Host, script: &str) {
    host.user(
        "git config --global maintenance.auto false; git init -qb main ../source; cd ../source
         save in/a; save out/b; save in/a again; git config uploadpack.allowFilter true",
    );
    host.user(script);
}

fn agents_land(host: &Host, script: &str) {
    make(host, script);
    for number in 0..agents() {
        let own = ["git branch", "git tag"][number % 2];
        host.agent(
            &format!("a{number}"),
            &format!("save in/{number} a{number}; save in/{number} b{number}; {own} own{number}"),
        );
    }
    let mut expected = host.log("HEAD");
    for number in 0..agents() {
        host.user(&format!(
            "save in/user u{number}; {}",
            if number % 4 == 1 { "git gc -q" } else { "" }
        ));
        host.land(&format!("a{number}")).exits(0);
        expected = format!("b{number} a{number} u{number} {expected}");
    }
    assert_eq!((host.log("HEAD"), host.status()), (expected, String::new()));
    let lost = "{ git rev-list --all; git cat-file --batch-all-objects --batch-check |
        awk '$2 == \"commit\" { print $1 }'; } | sort | uniq -u";
    assert_eq!(host.user(lost), "");
    let own = host.user("git for-each-ref 'refs/*/own*' | wc -l; cat in/1");
    assert_eq!(own, format!("{}\na1\nb1\n", agents()));
}

fn commits_that_start_together_take_turns(host: &Host) {
    host.init();
    let names = ["a", "b", "c"];
    names.iter().for_each(|name| _ = host.agent(name, &format!("save {name}")));
    let commits = names.map(|name| host.usrun_command(&["commit", name]).start());
    // Git gives up at once on a lock, and on a branch that moves under it.
    host.user("for n in 1 2 3 4 5; do echo $n >u$n; for try in $(seq 500); do git add u$n && git commit -qm u$n u$n && break; sleep 0.02; done; done 2>/dev/null");
    commits.into_iter().for_each(|commit| _ = commit.finish().exits(0));
    assert_eq!(
        host.user("git log --format=%s | sort | xargs; git status -s"),
        "a b c first u1 u2 u3 u4 u5\n"
    );
}

fn lfs_objects_cross_by_their_hash(host: &Host) {
    host.init();
    host.user("git lfs install --local; save .gitattributes '*.bin filter=lfs -text'");
    let forged = format!(".git/lfs/objects/aa/aa/{}", "a".repeat(64));
    host.agent("t", &format!("save big.bin; mkdir -p $(dirname {forged}); echo x >{forged}"));
    host.land("t").exits(1).says("1 LFS object with a wrong hash stayed behind");
    assert_eq!(
        host.user(
            "git lfs fsck --objects >/dev/null; rm big.bin; git checkout -q big.bin; cat big.bin"
        ),
        "big.bin\n"
    );
    assert_eq!(host.read(forged), None);
}

fn a_deepened_history_crosses(host: &Host) {
    make(
        host,
        "git clone -q --depth 1 file://$PWD/../source .; cd ../source; git switch -qc other main~; save x; save y",
    );
    let source = host.root.join("source");
    let fetch = "git fetch -q --depth 1 origin other:other; git rev-parse main >>.git/shallow";
    host.sandboxed(&["--name", "t", "--show", source.to_str().unwrap()], fetch).ok();
    host.land("t").exits(0);
    assert_eq!((host.log("main"), host.log("other")), ("again".into(), "y".into()));
}
