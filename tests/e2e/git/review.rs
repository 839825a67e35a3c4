//! What `status` and `diff` learn from git.

use super::Git;
use crate::harness::Host;

scenarios!(git:
    commits_are_listed_from_the_objects,
    status_tells_of_a_changed_branch_and_writes_nothing,
    what_is_ignored_is_what_git_ignores,
    a_binary_patch_applies_under_sha256,
);

fn status(host: &Host) -> serde_json::Value {
    serde_json::from_str(&host.usrun(&["status", "t", "--json"]).ok()).unwrap()
}

fn commits_are_listed_from_the_objects(host: &Host) {
    host.init();
    host.agent(
        "t",
        "save a draft; git commit -q --amend -m one; git update-ref HEAD $(git commit-tree -p HEAD -m two HEAD^{tree})
         printf '%s %s A <a> 1 +0000\\tcommit: forged\\n' $(git rev-parse HEAD HEAD) >.git/logs/HEAD",
    );
    let commits = status(host)["git_commits"].as_array().unwrap().clone();
    assert_eq!(commits.iter().map(|it| &it["subject"]).collect::<Vec<_>>(), ["one", "two"]);
}

fn status_tells_of_a_changed_branch_and_writes_nothing(host: &Host) {
    host.init();
    host.agent("t", "echo guest >>file");
    host.user("git switch -qc other");
    assert_eq!(
        status(host)["git_remarks"][0]["text"],
        "you have changed from branch main to branch other"
    );
    host.agent("t", "git commit -qam guest");
    host.user("save file user; git update-index --split-index");
    let before = host.snapshot();
    let conflicts = status(host)["conflicts"].as_array().unwrap().clone();
    assert_eq!(
        conflicts.iter().map(|it| &it["path"]).collect::<Vec<_>>(),
        [".git/refs/heads/other", "file"]
    );
    host.snapshot().assert_equals(&before);
}

fn what_is_ignored_is_what_git_ignores(host: &Host) {
    host.init();
    host.write(
        ".gitignore",
        "\u{feff}*.{js,map}\r\n/top\nbuilt/\n*.log\n!keep.log\nsp\\ \n[[:digit:]]*\na/**/z\n[x\n",
    );
    host.write("sub/.gitignore", "!*.log\n");
    host.write(".git/info/exclude", "own\n");
    host.write(host.home.join(".config/git/ignore"), "*.swp\nkeep.log\n");
    host.user("save old.log; git update-index --split-index");
    let work = "mkdir -p sub/built a/b; for name in a.js 'a.{js,map}' top sub/top sub/built/x built x.log keep.log \
        sub/y.log 'sp ' 1st a/b/z '[x' own x.swp x.tmp old.log forced.log; do echo x >>\"$name\"; done
        git add -f forced.log; git status --porcelain -z -uall | cut -zc4- | grep -zv gitignore | tr '\\0' '\\n' | sort";
    for setting in [
        "",
        "echo '*.tmp' >~/.gitignore_global; git config --global core.excludesFile '~/.gitignore_global'",
    ] {
        host.user(setting);
        let expected = host.agent("t", work);
        let changes = status(host)["changes"].as_array().unwrap().clone();
        let listed =
            changes.iter().filter(|it| it["fold"].is_null()).map(|it| it["path"].as_str().unwrap());
        let mut listed: Vec<&str> = listed.collect();
        listed.sort_unstable();
        assert_eq!(listed, expected.lines().collect::<Vec<_>>());
        host.usrun(&["discard", "t"]).ok();
    }
}

fn a_binary_patch_applies_under_sha256(host: &Host) {
    host.user("git init -q --object-format=sha256; printf 'a\\0' >old; printf 'g\\0' >gone; git add .; git commit -qm x");
    host.agent("t", "printf 'b\\0' >old; printf 'c\\0' >new; rm gone");
    host.write(host.home.join("patch"), host.usrun(&["diff", "t"]).ok());
    assert_eq!(host.user("git apply ~/patch; cat *"), "c\0b\0");
}
