//! What of the host a guest sees by default, and `--show` and `--hide`.

use std::path::Path;

use crate::harness::{Execute, Host};

scenarios!(
    home_is_nearly_empty,
    credentials_stay_hidden_when_home_is_the_project,
    showing_a_folder_shows_no_credential_but_naming_it_does,
    toolchains_and_path_are_shown,
    the_command_is_shown_wherever_it_lies,
    env_files_are_hidden_unless_examples_or_tracked,
    tracked_env_files_are_found_in_every_layout,
    hide_takes_paths_and_globs,
    the_project_is_the_work_tree,
    a_linked_worktree_has_its_repository,
    other_worktrees_are_alive_but_unseen,
    files_of_the_project_cannot_widen_the_view,
    temporary_folders_are_private,
);

/// Those of `paths` that exist for a guest; all of them do natively.
#[track_caller]
fn visible(host: &Host, options: &[&str], folder: &Path, paths: &str) -> String {
    let script =
        format!("for p in {paths}; do if [ -e $p ]; then echo -n \"${{p##*/}} \"; fi; done");
    let native = host.native(&format!("cd '{}'; {script}", folder.display())).ok();
    assert_eq!(native.split(' ').count() - 1, paths.split(' ').count(), "only {native}");
    host.sandboxed_command(options, &script).current_dir(folder).run().ok().trim_end().to_owned()
}

fn home_is_nearly_empty(host: &Host) {
    host.write(host.home.join(".ssh/id_ed25519"), "dummy key");
    host.write(host.home.join("Documents/diary"), "");
    assert_eq!(visible(host, &[], &host.project, "~ ~/.ssh ~/.ssh/id_ed25519 ~/Documents"), "home");
    host.sandboxed(&[], "cat ~/.ssh/id_ed25519").exits(1).says("No such file");
    assert_eq!(host.sandboxed(&[], "ls -A ~; test ! -e /etc/shadow -a ! -e $USRUN_HOME").ok(), "");
    assert_eq!(host.sandboxed(&[], "echo new > ~/file; cat ~/file").ok(), "new\n");
}

fn credentials_stay_hidden_when_home_is_the_project(host: &Host) {
    host.native("cd; mkdir -p .ssh dotfiles/aws; touch .ssh/key dotfiles/aws/keys .netrc notes; ln -s dotfiles/aws .aws").ok();
    let paths = ".ssh/key .netrc .aws/keys dotfiles/aws/keys notes";
    assert_eq!(visible(host, &[], &host.home, paths), "notes");
}

fn showing_a_folder_shows_no_credential_but_naming_it_does(host: &Host) {
    host.native("touch .env; cd; mkdir .ssh; touch .ssh/key .ssh/known_hosts notes").ok();
    let paths = "~/.ssh/key ~/.ssh/known_hosts ~/notes .env";
    assert_eq!(visible(host, &["--show", "~"], &host.project, paths), "notes");
    assert_eq!(visible(host, &["--show", "."], &host.project, paths), "");
    let options = ["--show", "~/.ssh/known_hosts", "--show", ".env"];
    assert_eq!(visible(host, &options, &host.project, paths), "known_hosts .env");
}

fn toolchains_and_path_are_shown(host: &Host) {
    for file in [".cargo/registry/crate", ".cargo/credentials.toml", "app/lib/data", "app/private"]
    {
        host.write(host.home.join(file), "data\n");
    }
    host.write_program(host.home.join("app/bin/tool"), "#!/bin/sh\ncat ~/app/lib/data\n");
    host.native("cd; mkdir bin; ln -s ../app/bin/tool bin/linked").ok();
    let script = "linked; cd; ls app .cargo";
    let path = format!("{0}/bin:{0}:/usr/bin:/bin", host.home.display());
    let shown = host.sandboxed_command(&[], script).env("PATH", path).run().ok();
    assert_eq!(shown, "data\n.cargo:\nregistry\n\napp:\nbin\nlib\n");
}

fn the_command_is_shown_wherever_it_lies(host: &Host) {
    host.write(host.root.join("elsewhere/private"), "");
    host.write_program(host.root.join("elsewhere/tool"), "#!/bin/sh\nls ../elsewhere\n");
    assert_eq!(host.usrun(&["--", "../elsewhere/tool"]).ok(), "tool\n");
}

fn env_files_are_hidden_unless_examples_or_tracked(host: &Host) {
    let paths = ".env .env.example sub/.env.local sub/.env.test venv/.env/python .envrc";
    for (format, version) in [("sha1", 2), ("sha1", 4), ("sha256", 3)] {
        host.native(&format!(
            "rm -rf .git; git init -q --object-format={format}; mkdir -p sub venv/.env; touch {paths}
             git add .env.example sub/.env.test; git add -N .envrc
             git update-index --index-version {version}"
        ))
        .ok();
        assert_eq!(
            visible(host, &[], &host.project, paths),
            ".env.example .env.test python .envrc"
        );
    }
}

fn tracked_env_files_are_found_in_every_layout(host: &Host) {
    let start = "echo MODE=test > .env; git add .env; git commit -qm one";
    let layouts = [
        format!("git init -q; {start}; git update-index --split-index"),
        format!("git init -q --object-format=sha256; {start}; git update-index --split-index"),
        format!(
            "git init -q; mkdir out; touch out/a; git add out; {start}; git sparse-checkout set --sparse-index in"
        ),
        format!("git init -q ../main; cd ../main; {start}; git worktree add -q ../project"),
        format!(
            "git init -q; {start}; git worktree add -q deep/er/tree; rm .env; git checkout .env"
        ),
        format!("git init -q clone; cd clone; {start}"),
        format!(
            "git init -q ../lib; (cd ../lib; {start}); git init -q
             git -c protocol.file.allow=always submodule -q add \"$PWD/../lib\" deep/lib"
        ),
    ];
    for layout in layouts {
        let host = Host::new(host.user);
        host.native(&layout).ok();
        let look = "find . -name .env | sort | xargs grep -H MODE";
        let (native, before) = (host.native(look).ok(), host.snapshot());
        assert_eq!(host.sandboxed(&[], look).ok(), native, "{layout}");
        host.snapshot().assert_equals(&before);
    }
}

fn hide_takes_paths_and_globs(host: &Host) {
    let paths = "a.pem sub/b.pem private/c d";
    host.native(&format!("mkdir sub private; touch {paths}")).ok();
    assert_eq!(visible(host, &["--hide", "*.pem", "--hide", "private"], &host.project, paths), "d");
    assert_eq!(visible(host, &["--hide", "sub/*"], &host.project, paths), "a.pem c d");
}

fn the_project_is_the_work_tree(host: &Host) {
    host.native("mkdir sub; touch top").ok();
    assert_eq!(visible(host, &[], &host.project.join("sub"), "../top"), "");
    host.native("git init -q").ok();
    assert_eq!(visible(host, &[], &host.project.join("sub"), "../top"), "top");
}

fn a_linked_worktree_has_its_repository(host: &Host) {
    host.native("git init -q ../main; cd ../main; touch untracked; git commit -q --allow-empty -m first; git worktree add -q ../project").ok();
    let script =
        "test ! -e ../main/untracked; git commit -q --allow-empty -m second; git log --format=%s";
    assert_eq!(host.sandboxed(&[], script).ok(), "second\nfirst\n");
}

fn other_worktrees_are_alive_but_unseen(host: &Host) {
    host.native(
        "git init -q; touch file; git add file; git commit -qm one
         git worktree add -q ../one; git worktree add -q ~/two",
    )
    .ok();
    let script = "test ! -e ~/two/file; git worktree prune -v
                  ls \"$(git rev-parse --git-common-dir)/worktrees\"";
    for folder in [&host.project, &host.root.join("one")] {
        assert_eq!(
            host.sandboxed_command(&[], script).current_dir(folder).run().ok(),
            "one\ntwo\n"
        );
    }
}

fn files_of_the_project_cannot_widen_the_view(host: &Host) {
    host.native(
        "git init -q ../other; mkdir bin ~/private; touch ~/private/diary
         echo 'gitdir: ../other/.git' > .git; ln -s ~/private/diary bin/tool; ln -s ~/private tools",
    )
    .ok();
    let path = format!("PATH={0}/bin:{0}/tools:/usr/bin:/bin", host.project.display());
    assert_eq!(
        visible(host, &["--env", &path], &host.project, "../other/.git ~/private/diary"),
        ""
    );
}

fn temporary_folders_are_private(host: &Host) {
    let host = Host::new_in(host.user, Path::new("/tmp"));
    host.write("file", "");
    let name = host.root.file_name().unwrap().to_str().unwrap();
    let listing =
        host.sandboxed(&[], "find /tmp /var/tmp /dev/shm -mindepth 1 -printf '%P\\n' | sort").ok();
    assert_eq!(listing, format!("{name}\n{name}/home\n{name}/project\n{name}/project/file\n"));
    assert_eq!(
        host.sandboxed(&[], "ls -A /var/run/ | sed '/^lock$/d; /^current-system$/d'").ok(),
        ""
    );
}
