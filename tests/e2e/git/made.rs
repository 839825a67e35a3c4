//! Repositories, worktrees and submodules that the guest made.

use super::Git;
use crate::harness::Host;

scenarios!(git:
    a_project_becomes_a_repository,
    clones_of_each_kind_are_built_anew,
    worktrees_and_submodules_work_on_the_host,
    a_moved_repository_keeps_its_history,
);

fn a_project_becomes_a_repository(host: &Host) {
    let seen = host.agent(
        "t",
        &format!("git init -qb trunk; save a; echo b >b; git add b; {}", super::DESCRIBE),
    );
    host.land("t").exits(0).says("a new repository");
    assert_eq!((host.describe(), host.status()), (seen, "A  b\n".into()));
    host.usrun(&["undo"]).exits(0);
    assert_eq!(host.user("ls -A"), "");
}

fn clones_of_each_kind_are_built_anew(host: &Host) {
    host.user("git init -qb main source; cd source; save one/a; save two/b; git config uploadpack.allowFilter true");
    host.agent(
        "t",
        "url=file://$PWD/source; git clone -q source plain; git clone -q --bare source bare.git
         git clone -q --depth 1 $url shallow; git clone -q --sparse $url sparse
         git -C sparse sparse-checkout set one; git init -q --object-format=sha256 long; git init -q empty
         for each in plain shallow sparse long; do (cd $each; save one/new); done",
    );
    host.land("t").exits(0);
    let each = "for each in plain shallow sparse long; do
        cd $each; git fsck --strict --no-dangling; git status -s; git log --format=%s | xargs; cd ..; done";
    assert_eq!(
        host.user(each),
        "one/new two/b one/a\none/new two/b\none/new two/b one/a\none/new\n"
    );
    let rest = "git -C bare.git rev-parse --is-bare-repository; ls sparse; git -C plain fetch -q; git -C empty status -s";
    assert_eq!(host.user(rest), "true\none\n");

    // Its settings make git fetch by itself.
    host.agent("t", "git clone -q --filter=blob:none file://$PWD/source partial");
    host.land("t").exits(1).says("remote.origin.promisor");
    host.usrun(&["commit", "t", "--", "partial/.git/config"]).exits(0);
    assert_eq!(
        host.user(
            "cd partial; git fsck --no-dangling; git status -s; git config remote.origin.promisor"
        ),
        "true\n"
    );
}

fn worktrees_and_submodules_work_on_the_host(host: &Host) {
    host.init();
    host.user(
        "git init -qb main source; cd source; save lib; cd ..; echo source >.git/info/exclude",
    );
    host.agent(
        "t",
        "git worktree add -q .claude/worktrees/a; (cd .claude/worktrees/a; save new; echo x >staged; git add staged)
         git -c protocol.file.allow=always submodule -q add $PWD/source deps/lib; (cd deps/lib; save more)
         git add deps; git commit -qm module",
    );
    host.land("t").exits(0);
    assert_eq!((host.log("main"), host.log("a")), ("module first".into(), "new first".into()));
    let look = "git -C .claude/worktrees/a status -s; git status -s -uno; git -C deps/lib log --format=%s | xargs";
    assert_eq!(host.user(look), "A  staged\nmore lib\n");

    // Now the host has them.
    host.agent("t", "(cd .claude/worktrees/a; git commit -qm staged); cd deps/lib; save guest");
    host.user("(cd .claude/worktrees/a; save user); cd deps/lib; save user");
    host.land("t").exits(0);
    assert_eq!(host.log("a"), "staged user new first");
    assert_eq!(host.user(look), " M deps/lib\nguest user more lib\n");
}

fn a_moved_repository_keeps_its_history(host: &Host) {
    host.user("git init -qb main old; cd old; save a; git config core.hooksPath tools");
    host.agent(
        "t",
        "mv old new; mkdir new/tools; echo 'touch ran' >new/tools/pre-commit; chmod +x new/tools/*",
    );
    host.land("t").exits(1).says("core.hookspath").says("old/.git: the guest removed it");
    assert_eq!(
        host.user("cd new; save b; git log --format=%s | xargs; ls | xargs"),
        "b a\na b tools\n"
    );
}
