//! Git's folder in a commit. Real git runs on a copy, and the guest then writes what it wrote.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use usrun_review::{CommitOptions, Error};
use vfs::View;

use crate::fixture::{Scratch, next_tick};
use crate::picture::Picture;

fn shell(folder: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", folder.join("../home"));
    for role in ["AUTHOR", "COMMITTER"] {
        command
            .env(format!("GIT_{role}_NAME"), "Test")
            .env(format!("GIT_{role}_EMAIL"), "a@b.test");
    }
    let settings = [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", "maintenance.auto")];
    let output = command.envs(settings).env("GIT_CONFIG_VALUE_0", "false").output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn repository() -> Scratch {
    let scratch = Scratch::with(&[("file", "one\n")]);
    shell(&scratch.project, "git init -qb main; git add .; git commit -qm first");
    scratch
}

fn as_guest(scratch: &Scratch, script: &str) {
    let copy = scratch.top.join("copy");
    shell(&scratch.top, "cp -a project copy");
    shell(&copy, script);
    let (before, after) = (Picture::of_host(&scratch.project).0, Picture::of_host(&copy).0);
    let mut view = View::new(&scratch.project);
    view.hide_env_files(&scratch.project);
    let guest = scratch.guest_with(view);
    let is_changed = |path: &&std::path::PathBuf| before.get(*path) != after.get(*path);
    for path in before.keys().rev().filter(is_changed).filter(|path| !copy.join(path).is_dir()) {
        guest.remove(path.to_str().unwrap());
    }
    for path in after.keys().filter(is_changed) {
        let (real, path) = (copy.join(path), path.to_str().unwrap());
        if real.is_dir() {
            guest.mkdir(path);
            continue;
        }
        guest.write(path, fs::read(&real).unwrap());
        guest.chmod(path, real.metadata().unwrap().permissions().mode());
    }
}

fn held(scratch: &Scratch) -> Vec<String> {
    scratch.status().into_iter().filter(|line| line.ends_with(')')).collect()
}

#[test]
fn everyday_git_goes_through() {
    let scratch = repository();
    as_guest(
        &scratch,
        "echo two >file; git commit -qam second; git config user.name Me; git branch mise.toml
         git clone -q . clone; git init -q fresh; git worktree add -q tree
         git -c protocol.file.allow=always submodule -q add ./clone lib; git gc -q",
    );
    assert_eq!(held(&scratch), [""; 0]);
    scratch.commit().unwrap();
    assert_eq!(shell(&scratch.project, "git fsck; git log --format=%s"), "second\nfirst\n");
}

#[test]
fn hooks_and_commands_are_held_in_any_repository() {
    let scratch = repository();
    shell(&scratch.project, "git config core.hooksPath tools/git");
    as_guest(
        &scratch,
        "git config core.pager x; mkdir -p tools/git sub; touch tools/git/pre-push
         git init -q --bare plain; git -C plain config core.fsmonitor x; touch plain/hooks/update
         echo 'gitdir: ../plain' >sub/.git; git init -q nested; echo ../x >nested/.git/commondir",
    );
    let expected = [
        "M .git/config (git-setting)",
        "A nested/.git/commondir (git-setting)",
        "A plain/config (git-setting)",
        "A plain/hooks/update (git-hook)",
        "A sub/.git (git-setting)",
        "A tools/git/pre-push (git-hook)",
    ];
    assert_eq!(held(&scratch), expected);
}

#[test]
fn the_git_folder_commits_as_one_unit() {
    let scratch = repository();
    as_guest(&scratch, "echo two >file; git commit -qam second");
    let paths = vec![scratch.project.join(".git/refs/heads/main")];
    scratch.commit_with("part", &CommitOptions { paths, ..CommitOptions::default() }).unwrap();
    assert_eq!(scratch.status(), ["M file"]);
    assert_eq!(shell(&scratch.project, "git fsck; git show HEAD:file"), "two\n");
}

#[test]
fn a_refreshed_index_is_no_change_no_conflict_and_no_later_edit() {
    const REFRESH: &str =
        "touch -d 2001-01-01 file; git status -s; touch -d 2002-01-01 file; git status -s";
    let scratch = repository();
    as_guest(&scratch, REFRESH);
    assert_eq!(scratch.status(), [""; 0]);

    let scratch = repository();
    as_guest(&scratch, "echo new >new; git add new");
    shell(&scratch.project, REFRESH);
    scratch.commit().unwrap();
    assert_eq!(shell(&scratch.project, "git status -s"), "A  new\n");
    scratch.undo("last").unwrap();
    assert_eq!(shell(&scratch.project, "git status -s"), "");
}

#[test]
fn forcing_loses_no_commit_of_the_users() {
    for (guest, user) in
        [("", ""), ("git gc -q", ""), ("", "git gc -q"), ("git gc -q", "git gc -q")]
    {
        let scratch = repository();
        as_guest(&scratch, &format!("echo guest >file; git commit -qam guest; {guest}"));
        shell(&scratch.project, &format!("touch mine; git add mine; git commit -qm user; {user}"));
        assert!(matches!(scratch.commit(), Err(Error::Conflicts(_))));
        let forced = CommitOptions { force: true, ..CommitOptions::default() };
        scratch.commit_with("forced", &forced).unwrap();
        let log =
            "git fsck --no-dangling; git log -1 --format=%s; git log --all --format=%s | sort";
        assert_eq!(shell(&scratch.project, log), "guest\nfirst\nguest\nuser\n", "{guest}, {user}");
    }
}

#[test]
fn an_index_that_would_track_a_hidden_file_is_never_committed() {
    let scratch = repository();
    scratch.write(".env", "KEY=dummy");
    as_guest(&scratch, "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:file),.env");
    assert_eq!(scratch.status(), ["M .git/index (hidden)"]);
    let all = CommitOptions { all: true, force: true, ..CommitOptions::default() };
    assert!(scratch.commit_with("all", &all).unwrap().applied.is_empty());
}

#[test]
fn undo_leaves_the_objects_that_the_user_has_come_to_need() {
    let push =
        "git init -q --bare ../remote; git remote add origin ../remote; git push -q origin main";
    for user in ["", "git tag kept", "git branch kept", push] {
        let scratch = repository();
        as_guest(&scratch, "echo two >file; git commit -qam second");
        let before = Picture::of_host(&scratch.project);
        next_tick();
        scratch.commit().unwrap();
        shell(&scratch.project, user);
        scratch.undo("last").unwrap();
        if user.is_empty() {
            Picture::of_host(&scratch.project).assert_is(&before, "the host");
        }
        assert_eq!(shell(&scratch.project, "git fsck; git log --format=%s"), "first\n", "{user}");
        scratch.commit().unwrap();
        assert_eq!(shell(&scratch.project, "git fsck; git log --format=%s"), "second\nfirst\n");
    }
}

#[test]
fn objects_are_pruned_only_in_a_repository_that_the_user_left_alone() {
    for is_tagged in [false, true] {
        let scratch = repository();
        let dangling = shell(&scratch.project, "git commit-tree -m old HEAD^{tree}");
        as_guest(&scratch, "git gc -q --prune=now; touch other");
        next_tick();
        if is_tagged {
            shell(&scratch.project, &format!("git tag kept {dangling}"));
        }
        let paths = vec![scratch.project.join("other")];
        scratch.commit_with("part", &CommitOptions { paths, ..Default::default() }).unwrap();
        scratch.commit().unwrap();
        let objects =
            shell(&scratch.project, "git fsck; git cat-file --batch-all-objects --batch-check");
        assert_eq!(objects.contains(dangling.trim()), is_tagged);
    }
}

#[test]
fn removing_a_repository_that_the_user_has_worked_in_is_a_conflict() {
    let scratch = repository();
    scratch.guest().remove(".git");
    next_tick();
    shell(&scratch.project, "git tag kept");
    assert!(matches!(scratch.commit(), Err(Error::Conflicts(_))));
    scratch.commit_with("forced", &CommitOptions { force: true, ..Default::default() }).unwrap();
    assert_eq!(shell(&scratch.project, "git fsck; git log --format=%s kept"), "first\n");
}
