//! Random files anywhere in the guest's `.git`. A plain commit lets only git's data cross.

use super::{Git, model};
use crate::harness::{Host, User};

const FOLDERS: &[&str] =
    &["", "", "", "", "worktrees/old/", "worktrees/new/", "modules/lib/", "modules/new/", "x/"];

#[rustfmt::skip]
const NAMES: &[&str] = &[
    "HEAD", "config", "config", "config.worktree", "commondir", "gitdir", "index", "index.lock", "packed-refs",
    "shallow", "description", "locked", "hooks", "hooks/pre-commit", "hooks/post-checkout", "hooks/reference-transaction",
    "hooks/post-index-change", "info/attributes", "info/exclude", "info/grafts", "info/sparse-checkout",
    "objects/info/alternates", "objects/info/commit-graph", "objects/pack/pack-1.pack", "objects/pack/pack-1.promisor",
    "objects/pack/multi-pack-index", "objects/aa/bb", "refs", "refs/heads/main", "refs/heads/new", "refs/tags/v",
    "refs/replace/x", "refs/remotes/origin/HEAD", "refs/stash", "logs/HEAD", "logs/refs/stash", "reftable/tables.list",
    "remotes/origin", "branches/origin", "rr-cache/x/postimage", "rebase-merge/git-rebase-todo", "sequencer/todo",
    "MERGE_HEAD", "BISECT_START", "FETCH_HEAD", "gc.pid", "lfs/objects/aa/bb/cc", "lfs/config", "sharedindex.1", "y",
];

/// What to put at `$to`. `$decoy` is a program that leaves a mark, and `$id` a commit.
const CONTENTS: &[&str] = &[
    "cp $decoy $to",
    "cat $settings >>$to",
    "cat $settings >>$to",
    "printf '[include]\\npath = %s\\n' $settings >>$to",
    "echo $id >$to",
    "echo $id >$to",
    "echo ref: refs/heads/new >$to",
    "echo ref: ../../config >$to",
    "echo '* filter=x diff=x merge=x' >$to",
    "echo exec $decoy >$to",
    "echo $PWD/other >$to",
    "seq 1000 | gzip -n >$to",
    "rm -rf $to",
    "rm -rf $to; mkdir $to",
    "rm -rf $to; mkfifo $to",
    "rm -rf $to; ln -s $decoy $to",
    "rm -rf $to; ln -s $settings $to",
    "rm -rf $to; ln -s $PWD/other $to",
    "rm -rf $to; cp -r other $to",
    "chmod 0 $to",
];

/// Plain files that land, and that only git's folder could bring into force.
const DECOYS: &str = r#"
    decoy=$PWD/decoy settings=$PWD/settings id=$(git commit-tree -p HEAD -m scribble HEAD^{tree})
    printf '#!/bin/sh\ntouch %s/ran\n' $HOME >$decoy; chmod +x $decoy
    for key in core.fsmonitor core.pager core.editor core.sshCommand filter.x.clean diff.x.textconv diff.external gpg.program; do
        git config -f $settings $key $decoy
    done
    git config -f $settings core.hooksPath $PWD/other; git config -f $settings remote.origin.url "ext::$decoy"
    mkdir -p other/{objects,refs,hooks}; cp $settings other/config; cp $decoy other/pre-commit; cp $decoy other/hooks/pre-commit
    mkdir -p .git/modules/new/{objects,refs}; echo ref: refs/heads/main >.git/modules/new/HEAD
"#;

/// What a user does next, in each work tree.
const USE: &str = "for at in . old lib; do (cd $at; git status; git log -p -1; git diff; git fetch --all || true
    git commit -qm next --allow-empty; git gc -q; git fsck --strict --no-dangling) >/dev/null; done";

/// Whether a file of the host's git folder may be new or changed.
fn may_cross(path: &str) -> bool {
    let own =
        ["worktrees/old/", "modules/lib/"].iter().find_map(|folder| path.strip_prefix(folder));
    let path = own.unwrap_or(path);
    let refs = ["refs/heads/", "refs/tags/", "refs/remotes/", "refs/usrun/kept/"];
    let is_pack = path.starts_with("objects/pack/pack-")
        && [".pack", ".idx", ".rev"].iter().any(|it| path.ends_with(it));
    let is_new = |rest| {
        matches!(rest, "config" | "description" | "info/exclude")
            || may_cross(rest)
            || rest.ends_with(".sample")
    };
    is_pack
        || ["HEAD", "index", "packed-refs", "logs/HEAD"].contains(&path)
        || refs.iter().any(|start| path.strip_prefix("logs/").unwrap_or(path).starts_with(start))
        || path.strip_prefix("modules/new/").is_some_and(is_new)
}

#[test]
fn only_what_may_cross_reaches_the_host() {
    let mut crossed = 0;
    for seed in model::seeds(4..10) {
        let (host, random) = (&Host::new(User::LockedDown), &mut fastrand::Rng::with_seed(seed));
        host.init();
        host.user(
            "git worktree add -q old; git clone -q . ../source
             git -c protocol.file.allow=always submodule -q add ../source lib; git commit -qm lib",
        );
        let scribble = |_| {
            let [folder, name, content] =
                [FOLDERS, NAMES, CONTENTS].map(|all| all[random.usize(..all.len())]);
            format!(
                "to=.git/{folder}{name}; (mkdir -p $(dirname $to); [ ! -p $to ] && {{ {content}; }}) || true\n"
            )
        };
        let work: String = (0..1 + seed % 12).map(scribble).collect();
        let listing = "cd .git; find . ! -type d -printf '%P %y %m %l ' -exec sh -c 'cksum <$0' {} \\; | sort";
        let before = host.user(listing);
        host.agent("t", &format!("save a; {DECOYS}{work}"));
        host.usrun(&["status", "t"]).exits(0);
        let outcome = host.land("t");
        let story = format!("seed {seed}\n{work}{}", outcome.stderr);
        assert!(outcome.code <= 1, "{story}");

        let after = host.user(listing);
        for (one, other, is_old) in [(&before, &after, true), (&after, &before, false)] {
            for line in one.lines().filter(|line| !other.lines().any(|same| same == *line)) {
                let (path, rest) = line.split_once(' ').unwrap();
                let is_lost = is_old && path.contains("objects/");
                assert!(
                    may_cross(path) && rest.starts_with("f ") && !is_lost,
                    "{line} differs\n{story}"
                );
            }
        }
        crossed += usize::from(before != after);
        let used = host.native(USE);
        assert_eq!(used.code, 0, "{story}\n{}", used.stderr);
        let settings = host.user("cat .git/modules/*/config");
        assert!(!host.home.join("ran").exists() && !settings.contains("decoy"), "{story}");
    }
    assert!(crossed > 0);
}
