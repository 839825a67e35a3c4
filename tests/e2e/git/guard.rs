//! Nothing that crosses unasked makes the host's git run, fetch or overwrite anything.

use super::Git;
use crate::harness::Host;

scenarios!(git:
    hooks_and_settings_wait_until_they_are_named,
    a_repository_cannot_be_put_together_over_several_commits,
    what_is_inside_git_passes_the_guard,
    stand_ins_for_objects_stay_behind,
    a_faulty_object_keeps_gits_part_in_the_overlay,
);

fn hooks_and_settings_wait_until_they_are_named(host: &Host) {
    host.init();
    let objects = "find .git/objects -type f | sort";
    let before = host.user(objects);
    host.agent(
        "t",
        "git config user.name Agent; git config core.pager 'touch ran'; echo 'touch ran' >.git/hooks/pre-commit
         git config remote.m.url http://127.0.0.1:9/text; git config remote.m.promisor true
         echo '* filter=x' >.git/info/attributes; save a; rm -rf .git/objects/$(git rev-parse HEAD~ | cut -c1-2)/$(git rev-parse HEAD~ | cut -c3-)",
    );
    host.land("t")
        .exits(1)
        .says("core.pager, remote.m.promisor, remote.m.url")
        .says(".git/hooks/pre-commit");
    let settings = "git config --local --get-regexp 'user|pager|remote'; ls .git/hooks .git/info | grep -x 'pre-commit\\|attributes' || true";
    assert_eq!(
        (host.log("main"), host.user(settings)),
        ("a first".into(), "user.name Agent\n".into())
    );
    assert!(before.lines().all(|object| host.project.join(object).exists()));

    host.usrun(&["commit", "t", "--", ".git"]).exits(1);
    assert_eq!(host.user(settings), "user.name Agent\n");
    host.user("save b");
    host.usrun(&["commit", "t", "--", ".git/config", ".git/hooks", ".git/info/attributes"])
        .exits(0);
    assert_eq!(host.user(settings).lines().count(), 6);
    assert_eq!(host.log("main"), "b a first");
    assert!(!host.has_overlay("t"));
}

fn a_repository_cannot_be_put_together_over_several_commits(host: &Host) {
    host.init();
    let parts = [
        "printf '[core]\\nfsmonitor = touch %s/ran; false\\nrepositoryformatversion = 0\\n' $HOME >$d/config",
        "echo 'ref: refs/heads/main' >$d/HEAD",
        "mkdir $d/objects",
        "mkdir $d/refs",
    ];
    let ways = [
        "mkdir -p .git/modules; ln -s ../../$d .git/modules/$d; echo gitdir: ../.git/modules/$d >$d-top/.git",
        "echo gitdir: ../$d >$d-top/.git",
        "ln -s ../$d $d-top/.git",
        "mkdir $d-top/.git; echo ../../$d >$d-top/.git/commondir; echo 'ref: refs/heads/main' >$d-top/.git/HEAD",
    ];
    for (number, way) in ways.iter().enumerate() {
        let link = format!(
            "mkdir $d-top; {way}; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),$d-top"
        );
        let steps = parts.iter().cycle().skip(number).take(parts.len()).copied().chain([&*link]);
        for step in steps {
            host.sandboxed(&["--commit"], &format!("d=data{number}; mkdir -p $d; {step}"));
        }
        host.user(&format!("for at in . data{number} data{number}-top; do git -C $at --work-tree=. status || true; done 2>&1"));
        assert!(!host.home.join("ran").exists(), "{way}");
    }
}

fn what_is_inside_git_passes_the_guard(host: &Host) {
    host.init();
    host.write(".env", "KEY=dummy\n");
    let tree = |name: &str| {
        format!(
            "$({{ git ls-tree HEAD; printf '100644 blob %s\\t{name}\\n' $(git rev-parse HEAD:file); }} | git mktree)"
        )
    };
    for name in [".env", ".envrc"] {
        let commit = format!("$(git commit-tree -p HEAD -m x {})", tree(name));
        for (work, remark) in [
            (format!("git branch b {commit}"), "branch b waits"),
            // Only an older commit has it.
            (
                format!("git tag -am x v $(git commit-tree -p {commit} -m y HEAD^{{tree}})"),
                "tag v waits",
            ),
            (
                format!(
                    "git stash store -m s $(git commit-tree -p HEAD -p {commit} -m s HEAD^{{tree}})"
                ),
                "stash \"s\" waits",
            ),
            (
                format!(
                    "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:file),{name}"
                ),
                "what is staged waits",
            ),
        ] {
            let before = host.describe();
            host.agent("t", &format!("git update-ref refs/remotes/o/m {commit}; {work}"));
            host.land("t").exits(1).says(remark).says(name);
            assert_eq!(
                (host.describe(), host.user("git branch -r")),
                (before.clone(), String::new())
            );
            host.usrun(&["commit", "t", "--", name]).exits(0);
            assert_ne!(host.describe(), before);
            host.usrun(&["undo"]).exits(0);
            host.usrun(&["discard", "t"]).ok();
        }
    }
    assert_eq!(host.read(".env").unwrap(), "KEY=dummy\n");
}

fn stand_ins_for_objects_stay_behind(host: &Host) {
    host.init();
    host.user("save a");
    host.agent(
        "t",
        "save b; git replace HEAD~2 $(git commit-tree -m forged HEAD^{tree}); git rev-parse HEAD~ >.git/shallow
         echo /tmp >.git/objects/info/alternates; git rev-parse HEAD~ >.git/info/grafts; touch .git/gc.pid .git/x.lock",
    );
    host.land("t").exits(1).says("refs/replace/");
    assert_eq!(host.log("main"), "b a first");
    assert_eq!(
        host.user("find .git -name shallow -o -name alternates -o -name grafts -o -name gc.pid"),
        ""
    );
}

fn a_faulty_object_keeps_gits_part_in_the_overlay(host: &Host) {
    host.init();
    let path = |object| format!(".git/objects/$(git rev-parse {object} | sed 's,..,&/,')");
    let dot_git = "git branch b $(git commit-tree -m x $(printf '40000 tree %s\\t.git\\n' $(git rev-parse HEAD^{tree}) | git mktree))";
    for fault in [
        dot_git.to_owned(),
        format!("cp -f {} {}", path("HEAD:file"), path("HEAD:a")),
        format!("rm -f {}", path("HEAD:a")),
    ] {
        host.agent("t", &format!("save a; {fault}"));
        host.land("t").exits(1).says("git's part stays in the overlay");
        assert_eq!(
            (host.log("--all"), host.status()),
            ("first".into(), "?? a\n".into()),
            "{fault}"
        );
        host.usrun(&["undo"]).exits(0);
        host.usrun(&["discard", "t"]).ok();
    }
}
