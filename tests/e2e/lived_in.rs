//! Ordinary layouts of a home folder and a project, in which a command must work as it does natively.

use std::path::Path;
use std::process::Stdio;

use crate::harness::{Execute, Host, eventually};

scenarios!(
    gits_settings_bring_the_files_that_they_name,
    hooks_run_wherever_they_lie,
    git_folders_and_objects_may_lie_elsewhere,
    work_lands_in_a_separate_git_folder,
    homes_projects_and_dotfiles_may_be_symlinks,
    version_managers_and_environments_work,
    package_stores_are_followed,
    a_pointer_in_the_project_shows_nothing_else,
    a_shown_file_stays_readable_when_it_is_replaced,
    a_new_path_is_persisted_from_a_home_in_tmp,
    root_can_use_sudo,
    a_user_of_a_directory_service_has_a_name,
    #[ignore = "needs the virtual machine"]
    a_project_may_lie_on_9p,
);

/// `repo DIR` makes a repository with one commit, and `program PATH TEXT` a script.
const TOOLS: &str = r#"
    repo() { git init -qb main "$1"; echo x > "$1/f"; git -C "$1" add f; git -C "$1" commit -qm one; }
    program() { mkdir -p "${1%/*}"; printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
"#;

/// Runs `set_up` in a fresh home, and then `command` in a sandbox and natively. Both must print the
/// same, which must hold `expected`.
#[track_caller]
fn works(host: &Host, set_up: &str, command: &str, expected: &str) {
    let host = Host::new(host.user);
    let script = format!(
        "{TOOLS}\n{set_up}\n\"$USRUN\" -q --discard -- sh -ec \"$COMMAND\" 2>&1 || true
         echo ===; sh -ec \"$COMMAND\" 2>&1 || true"
    );
    let mut both = host.native_command(&script);
    let output = both.env("USRUN", host.usrun_binary()).env("COMMAND", command).run().ok();
    let (sandboxed, native) = output.split_once("===\n").unwrap();
    assert!(native.contains(expected), "{set_up}\n{native}");
    assert_eq!(sandboxed, native, "{set_up}");
}

fn gits_settings_bring_the_files_that_they_name(host: &Host) {
    let name = "git config user.name";
    for set_up in [
        "git config --global include.path '~/first'; git config -f ~/first include.path deep/second
         mkdir ~/deep; git config -f ~/deep/second user.name Ada",
        "git config --global includeIf.gitdir:$PWD/.path ~/work; git config -f ~/work user.name Ada",
        "export GIT_CONFIG_SYSTEM=~/system; git config -f ~/system user.name Ada",
        "git config -f ~/named user.name Ada
         export GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=http.extraHeader GIT_CONFIG_VALUE_0='Authorization: dummy'
         export GIT_CONFIG_KEY_1=include.path GIT_CONFIG_VALUE_1=~/named",
        "git config --global user.name Ada; git config --global core.askPass ssh-askpass
         git config --global url.https://me:dummy@a.test/.insteadOf https://a.test/",
    ] {
        works(host, &format!("repo .; {set_up}"), name, "Ada");
    }
    let set_up = "repo .; echo '*.private' > ~/ignore; echo 'new marked' > ~/attributes; touch a.private new
        git config --global core.excludesFile '~/ignore'; git config --global core.attributesFile ~/attributes";
    works(
        host,
        set_up,
        "git add -n --all; git check-attr marked new",
        "add 'new'\nnew: marked: set",
    );
    let set_up =
        "echo '-----BEGIN CERTIFICATE-----' > ~/ca.pem; echo \"cafile=$HOME/ca.pem\" > ~/.npmrc";
    works(host, set_up, "cat ~/ca.pem", "BEGIN");
}

fn hooks_run_wherever_they_lie(host: &Host) {
    let hook = "'echo refused; exit 1'";
    for set_up in [
        format!("program ~/hooks/pre-commit {hook}; git config --global core.hooksPath '~/hooks'"),
        format!(
            "program ~/dotfiles/check {hook}; mkdir ~/hooks; ln -s ../dotfiles/check ~/hooks/pre-commit
             git config --global core.hooksPath ~/hooks"
        ),
        format!("program ~/shared/check {hook}; ln -s ~/shared/check .git/hooks/pre-commit"),
        format!("program ~/team/pre-commit {hook}; git config core.hooksPath ~/team"),
        format!(
            "program ~/.cache/pre-commit/a/run {hook}; program .git/hooks/pre-commit '~/.cache/pre-commit/a/run'"
        ),
    ] {
        works(host, &format!("repo .; {set_up}"), "git commit -q --allow-empty -m two", "refused");
    }
}

fn git_folders_and_objects_may_lie_elsewhere(host: &Host) {
    for set_up in [
        "repo ~/a; git clone -q --shared ~/a ~/b; git clone -q --shared ~/b .",
        "repo .; mv .git ~/project.git; ln -s ../home/project.git .git",
        "repo .; git init -q --separate-git-dir ~/apart",
        "repo .; mkdir ~/store; mv .git/objects ~/store; ln -s ~/store/objects .git",
    ] {
        works(host, set_up, "git status --short; git log --format=%s", "one");
    }
}

fn work_lands_in_a_separate_git_folder(host: &Host) {
    for layout in ["git init -q --separate-git-dir ~/apart", "mv .git ~/p.git; ln -s ~/p.git .git"]
    {
        let host = Host::new(host.user);
        host.native(&format!("{TOOLS} repo .; {layout}")).ok();
        for message in ["two", "three"] {
            let script = format!("echo {message} > f; git commit -qam {message}");
            host.sandboxed(&["--commit"], &script).ok();
        }
        assert_eq!(
            host.native("git status --short; git log --format=%s").ok(),
            "three\ntwo\none\n"
        );
    }
}

fn homes_projects_and_dotfiles_may_be_symlinks(host: &Host) {
    let set_up = "repo ~/disk/p; ln -s disk ~/code; cd ~/code/p; export HERE=$PWD";
    works(host, set_up, "pwd; cat $HERE/f", "code/p\nx");
    let set_up =
        "ln -s home ../link; export HOME=${HOME%/*}/link; git config --global user.name Ada";
    works(host, set_up, "git config user.name", "Ada");

    host.write(host.home.join("dotfiles/skill/SKILL.md"), "skill\n");
    host.write(host.home.join("dotfiles/command.md"), "command\n");
    host.native(
        "cd; mkdir -p .claude/skills .claude/commands/own; ln -s ../../dotfiles/skill .claude/skills
         ln -s ~/dotfiles/command.md .claude/commands/own",
    )
    .ok();
    let script = "cd ~/.claude; cat skills/skill/SKILL.md commands/own/command.md";
    assert_eq!(host.sandboxed(&["--profile", "claude"], script).ok(), "skill\ncommand\n");
}

fn version_managers_and_environments_work(host: &Host) {
    for (folder, chooser) in [("versions", "~/.xenv/version"), ("installs", "../.node-version")] {
        let set_up = format!(
            "program ~/.xenv/{folder}/20/bin/tool 'echo v20'; echo 20 > {chooser}
             program ~/.xenv/shims/tool '~/.xenv/{folder}/$(cat {chooser})/bin/tool'
             PATH=~/.xenv/shims:$PATH"
        );
        works(host, &set_up, "tool", "v20");
    }
    let set_up = "program ~/jdk/bin/tool 'echo linked'; program ~/.jenv/shims/tool '~/.jenv/versions/17/bin/tool'
        mkdir ~/.jenv/versions; ln -s ~/jdk ~/.jenv/versions/17; PATH=~/.jenv/shims:$PATH";
    works(host, set_up, "tool", "linked");

    host.native(&format!(
        "{TOOLS} program ~/.kit/bin/kit true; mkdir ~/.kit/versions; touch ~/.kit/key"
    ))
    .ok();
    let mut command = host.sandboxed_command(&[], "ls ~/.kit");
    let path = format!("{}/.kit/bin:/usr/bin:/bin", host.home.display());
    assert_eq!(command.env("PATH", path).run().ok(), "bin\nversions\n");

    let python =
        "program ~/py/bin/python3 'cat ~/py/lib/python3.12/os.py'; mkdir -p ~/py/lib/python3.12
        echo library > ~/py/lib/python3.12/os.py; mkdir -p .venv/bin
        echo \"home = $HOME/py/bin\" > .venv/pyvenv.cfg";
    for layout in [
        "ln -s ~/py/bin/python3 .venv/bin/python",
        "cp ~/py/bin/python3 .venv/bin/python",
        "ln -s ~/py/bin/python3 .venv/bin/python; mv .venv ~/kept; ln -s ~/kept .venv",
    ] {
        works(host, &format!("{python}; {layout}"), ".venv/bin/python", "library");
    }
}

fn package_stores_are_followed(host: &Host) {
    for set_up in [
        "mkdir -p ~/shared/node_modules/a; ln -s ~/shared/node_modules .",
        "mkdir -p node_modules ~/store/v10/files ~/store/v10/links/a; ln -s ~/store/v10/links/a node_modules",
    ] {
        works(
            host,
            &format!("{set_up}; echo code > node_modules/a/index"),
            "cat node_modules/a/index",
            "code",
        );
    }
}

fn a_pointer_in_the_project_shows_nothing_else(host: &Host) {
    let private = "mkdir -p ~/private/bin ~/private/lib; echo secret | tee ~/private/diary > ~/private/lib/diary";
    for pointer in [
        "repo .; git config include.path ~/private/diary; git config core.excludesFile ~/private/diary",
        "repo .; git config core.hooksPath ~/private",
        "repo .; ln -s ~/private/diary .git/hooks/pre-commit",
        "repo .; echo ~/private > .git/objects/info/alternates",
        "ln -s ~/private .git; ln -s ~/private node_modules; ln -s ~/private .venv",
        "mkdir node_modules; ln -s ~/private node_modules/a",
        "mkdir ~/private/files ~/private/links; ln -s ~/private node_modules",
        "repo .; program ~/private/diary true; mkdir hooks; ln -s ~/private/diary hooks/post-merge
         git config core.hooksPath hooks",
        "program ~/private/bin/tool true; mkdir -p .venv/bin; ln -s ~/private/bin/tool .venv/bin/python
         echo \"home = $HOME/private/bin\" > .venv/pyvenv.cfg",
    ] {
        let host = Host::new(host.user);
        host.native(&format!("{TOOLS} {private}; {pointer}")).ok();
        let output = host.sandboxed(&[], "cat ~/private/diary ~/private/lib/diary").exits(1);
        assert_eq!(output.says("--show").stdout, "", "{pointer}");
    }

    host.native("git init -q --bare ~/other.git").ok();
    host.sandboxed(&["--name", "link"], "echo \"gitdir: $HOME/other.git\" > .git").ok();
    host.usrun(&["commit", "link", "--all"]).ok();
    assert!(host.read(".git").is_some());
    host.sandboxed(&[], "test ! -e ~/other.git").ok();
}

fn a_shown_file_stays_readable_when_it_is_replaced(host: &Host) {
    host.write(host.home.join(".gitconfig"), "first\n");
    host.write(host.home.join("folder/file"), "");
    let script = "cat ~/.gitconfig; until grep -q second ~/.gitconfig; do sleep .1; done
        until test -e ~/folder/new; do sleep .1; done; cat ~/.gitconfig ~/folder/new; ls ~/folder";
    let running =
        host.sandboxed_command(&["--show", "~/folder"], script).stdin(Stdio::null()).start();
    running.wait_for("first");
    host.native(
        "cd; printf 'second\\ntoken = dummy\\n' > draft; mv draft .gitconfig
         mv folder old; mkdir draft; echo third > draft/new; mv draft folder",
    )
    .ok();
    let output = running.finish();
    assert!(!output.stderr.contains("denied"), "{}", output.stderr);
    assert_eq!(
        Vec::from_iter(output.ok().split_whitespace()),
        ["first", "second", "token", "=", "\"\"", "third", "new"]
    );
}

fn a_new_path_is_persisted_from_a_home_in_tmp(host: &Host) {
    for top in ["/tmp", "/var/tmp"] {
        let host = Host::new_in(host.user, Path::new(top));
        let options = ["--discard", "--persist", "~/new/deep/file", "--persist", "~/other/folder"];
        let script =
            "cd; mkdir -p new/deep other/folder/a; echo line | tee new/deep/file other/folder/a/b";
        host.sandboxed(&options, script).ok();
        host.sandboxed(&["--name", "a"], "touch ~/own /tmp/private").ok();
        host.usrun(&["commit", "--all"]).says("committed 1 change").ok();
        for file in ["new/deep/file", "other/folder/a/b"] {
            eventually(file, || host.read(host.home.join(file)).as_deref() == Some("line\n"));
        }
    }
}

fn root_can_use_sudo(host: &Host) {
    let script = "sudo id -u; sudo -u daemon id -un";
    assert_eq!(host.sandboxed(&["--root", "--discard"], script).ok(), "0\ndaemon\n");
}

/// The library stands in for the service, and only usrun itself can reach it.
fn a_user_of_a_directory_service_has_a_name(host: &Host) {
    host.write(
        "preload.c",
        r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        int open64(const char *path, int flags, int mode) {
            int (*real)(const char *, int, int) = dlsym(RTLD_NEXT, "open64");
            int is_accounts = !strcmp(path, "/etc/passwd") || !strcmp(path, "/etc/group");
            return real(is_accounts ? "/dev/null" : path, flags, mode);
        }"#,
    );
    host.write("user.toml", "run.root = false");
    let name = host.native("cc -shared -fPIC -o ../hide.so preload.c; id -un; id -gn").ok();
    let script = "cut -d: -f1 /etc/passwd /etc/group";
    let mut command =
        host.sandboxed_command(&["--policy", "user.toml", "--env", "LD_PRELOAD="], script);
    assert_eq!(command.env("LD_PRELOAD", host.root.join("hide.so")).run().ok(), name);
}

fn a_project_may_lie_on_9p(host: &Host) {
    let mut shared = Host::new_in(host.user, Path::new("/9p"));
    shared.state.clone_from(&host.state);
    shared.native(&format!("{TOOLS} repo .; mkdir sub; echo old > sub/file")).ok();
    let script =
        "cat sub/file; echo new > sub/file; mv f g; git add -A; git commit -qm two; echo more > h";
    assert_eq!(shared.sandboxed(&["--commit"], script).ok(), "old\n");
    let state = "git status --short; git log --format=%s; cat sub/file";
    assert_eq!(shared.native(state).ok(), "?? h\ntwo\none\nnew\n");
    shared.usrun(&["undo"]).ok();
    assert_eq!(shared.native(state).ok(), "?? sub/\none\nold\n");
}
