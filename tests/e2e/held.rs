//! What the host would run under another name is held back, and what lies beside it is not.

use crate::harness::Host;

scenarios!(
    what_gits_settings_name_is_held,
    nested_repositories_have_settings_too,
    the_targets_of_held_symlinks_are_held,
    a_program_that_shadows_another_is_held,
    a_worktree_under_an_agents_folder_is_ordinary,
    a_host_without_git_still_holds_by_name,
    what_cannot_be_judged_is_held,
);

/// The guest writes each file as a program. Only the `plain` ones may reach the host.
#[track_caller]
fn assert_holds(host: &Host, path: &str, held: &[&str], plain: &[&str]) {
    let write = |file| {
        format!("mkdir -p \"$(dirname '{file}')\"; echo '# guest' > '{file}'; chmod +x '{file}'\n")
    };
    let script: String = held.iter().chain(plain).map(write).collect();
    host.sandboxed(&["--name", "work"], &script).ok();
    let usrun = host.usrun_binary().display();
    host.native(&format!("PATH={path} {usrun} commit")).exits(1);
    let has_landed = |file: &&str| host.read(file).is_some_and(|text| text == "# guest\n");
    assert_eq!(held.iter().chain(plain).copied().filter(has_landed).collect::<Vec<_>>(), plain);
    host.native(&format!("PATH={path} {usrun} commit -- '{}'", held.join("' '"))).ok();
    assert!(held.iter().all(has_landed));
}

fn what_gits_settings_name_is_held(host: &Host) {
    host.native(
        r#"git init -q; ln -s "$PWD" ~/link
        git config include.path ../team.conf; git config -f team.conf core.hooksPath team-hooks
        git config includeIf.onbranch:later.path ../later.conf
        git config -f later.conf core.fsmonitor tools/later
        git config --global core.hooksPath global-hooks
        git config --global init.templateDir '~/link/template'
        git config --global alias.check '!python3 -u check.py README'
        git config core.fsmonitor tools/monitor; git config filter.a.clean '"my tools/clean" %f'
        git config merge.a.driver 'sh "$(git rev-parse --show-toplevel)"/tools/merge %A'
        git config commit.template tools/message
        mkdir -p ~/.config/git; touch dotfile; ln -s "$PWD/dotfile" ~/.config/git/config"#,
    )
    .ok();
    let held = [
        "team.conf",
        "team-hooks/pre-commit",
        "team-hooks/lib/common",
        "later.conf",
        "tools/later",
        "global-hooks/post-index-change",
        "future/repository/global-hooks/post-checkout",
        "template/hooks/pre-push",
        "check.py",
        "tools/monitor",
        "my tools/clean",
        "tools/merge",
        "dotfile",
    ];
    let plain =
        ["README", "tools/message", "tools/other", "src/global-hooks/use.ts", "src/check.py"];
    assert_holds(host, "$PATH", &held, &plain);
}

fn nested_repositories_have_settings_too(host: &Host) {
    host.native(
        "git init -q; git init -q ../origin; git -C ../origin commit -qm one --allow-empty
        git -c protocol.file.allow=always submodule -q add \"$PWD/../origin\" lib
        git -C lib config core.hooksPath ../shared
        ln -s ../../../../lib/lint .git/modules/lib/hooks/pre-push
        git init -q deep/nested; git -C deep/nested config core.hooksPath .
        git -C deep/nested config diff.a.textconv ./show",
    )
    .ok();
    let held = ["shared/pre-commit", "lib/lint", "deep/nested/pre-commit", "deep/nested/show"];
    assert_holds(host, "$PATH", &held, &["lib/code", "deep/nested/code", "show", "pre-commit"]);
}

fn the_targets_of_held_symlinks_are_held(host: &Host) {
    host.native(
        "git init -q; mkdir -p conf/claude sub/deep gh; ln -s conf/claude .claude
        ln -s ../../inner.json conf/claude/settings.json; ln -s ../../conf/hop sub/deep/.envrc
        ln -s envrc conf/hop; ln -s missing/mcp.json .mcp.json; ln -s gh .github
        ln -s ../../lint .git/hooks/pre-commit; ln -s \"$PWD/bashrc\" ~/.bashrc
        ln -s conf/notes NOTES; ln -s . .vscode",
    )
    .ok();
    // A symlink in place of a folder on the way would bring its own target.
    let script = "mkdir mine; touch mine/mcp.json; ln -s mine missing; ln -s ../mine sub/.github";
    host.sandboxed(&["--commit", "--name", "links"], script)
        .exits(125)
        .says("missing:")
        .says("sub/.github:");
    host.usrun(&["discard", "links"]).ok();
    let held = [
        "conf/claude/hooks/start",
        "inner.json",
        "conf/envrc",
        "missing/mcp.json",
        "gh/hooks/a.json",
        "lint",
        "bashrc",
    ];
    assert_holds(host, "$PATH", &held, &["conf/notes", "missing/other", "gh/CODEOWNERS"]);
}

fn a_program_that_shadows_another_is_held(host: &Host) {
    host.native("git init -q; git config alias.st status; mkdir real; ln -s real linked").ok();
    // This one is the user's own, and is still not the git that the guard asks.
    host.write_program("first/git", "#!/bin/sh\ntouch ran\n");
    let path = "$PWD/first:$PWD/.venv/bin:$PWD/linked:node_modules/.bin:$PATH:$PWD/last";
    let held = [
        ".venv/bin/git",
        ".venv/bin/usrun",
        ".venv/bin/git-st",
        "real/ls",
        "web/node_modules/.bin/cat",
    ];
    assert_holds(host, path, &held, &[".venv/bin/a-tool-of-its-own", "last/ls", "bin/ls"]);
    assert_eq!(host.read("ran"), None);
}

fn a_worktree_under_an_agents_folder_is_ordinary(host: &Host) {
    let held = [".claude/worktrees/a/.envrc", ".claude/worktrees/a/.claude/x", ".claude/x"];
    assert_holds(host, "$PATH", &held, &[".claude/worktrees/a/src/main.rs"]);
}

fn a_host_without_git_still_holds_by_name(host: &Host) {
    host.native("git init -q; ln -s ../../lint .git/hooks/pre-commit").ok();
    assert_holds(host, "/nowhere", &["lint", ".mise/config.toml", "lefthook.toml"], &["code"]);
}

fn what_cannot_be_judged_is_held(host: &Host) {
    host.native("git init -q; git config include.path ../../large").ok();
    host.sandboxed(&["--name", "work"], "touch file").ok();
    host.write("../large", format!("[a]\n{}", format!("b = {}\n", "c".repeat(1 << 20)).repeat(17)));
    host.usrun(&["commit"]).exits(1).says("more than 16 MiB");
    assert_eq!(host.read("file"), None);
}
