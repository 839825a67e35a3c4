//! `usrun mirror`.

use std::path::PathBuf;

use crate::harness::{Execute, Host, Running, eventually};
use crate::running::Shell;

scenarios!(
    changes_cross_both_ways,
    an_edit_on_both_sides_loses_neither,
    what_an_editor_would_run_stays_out,
    the_folder_must_be_new_and_apart,
);

fn start(host: &Host) -> (Running, PathBuf) {
    let folder = host.home.join("mirror");
    let running = host.usrun_command(&["mirror", folder.to_str().unwrap()]).start();
    eventually("the mirror's first file", || folder.join("file").exists());
    (running, folder)
}

fn changes_cross_both_ways(host: &Host) {
    host.native("mkdir sub; echo 0 | tee file sub/old").ok();
    let mut shell = Shell::start(host, &[]);
    let (mirroring, folder) = start(host);
    shell.run("echo 1 > file; rm -r sub; mkdir new; echo 1 > new/file; ln -s ../file new/link");
    eventually("the guest's changes", || {
        host.native(
            "cd ~/mirror; grep -r '' . --exclude='.*' | sort; readlink new/link; test ! -e sub",
        )
        .stdout
            == "./file:1\n./new/file:1\n../file\n"
            && !folder.join("sub").exists()
    });
    host.native("cd ~/mirror; echo 2 > .draft; mv .draft file; rm -r new; mkdir own; head -c 3M /dev/zero > own/big; chmod +x own/big").ok();
    eventually("the user's changes", || {
        shell.run("ls -A; cat file; find own -perm -u+x -size 3M") == "file\nown\n2\nown/big\n"
    });
    shell.finish().ok();
    host.native("echo 3 > ~/mirror/file").ok();
    eventually("a change to the kept overlay", || {
        host.usrun(&["diff", "--", "file"]).stdout.ends_with("+3\n")
    });
    assert_eq!(host.read("file").unwrap(), "0\n");
    eventually("the overlay's end", || host.usrun(&["discard"]).stderr.contains("discarded"));
    mirroring.finish().says("language server").ok();
}

fn an_edit_on_both_sides_loses_neither(host: &Host) {
    use nix::sys::signal::Signal;
    host.native("echo 0 | tee file gone").ok();
    let mut shell = Shell::start(host, &[]);
    let (mirroring, folder) = start(host);
    eventually("the second file", || folder.join("gone").exists());
    mirroring.signal(Signal::SIGSTOP);
    shell.run("echo guest | tee file gone");
    host.native("cd ~/mirror; echo user > file; rm gone").ok();
    mirroring.signal(Signal::SIGCONT);
    let both = "file:guest\nfile.conflict-1:user\ngone:guest\n";
    eventually("both versions inside", || shell.run("grep '' *") == both);
    assert_eq!(host.native("cd ~/mirror; grep '' *").ok(), both);
}

fn what_an_editor_would_run_stays_out(host: &Host) {
    host.native("git init -q; mkdir .vscode; echo host > .vscode/tasks.json; echo out > .gitignore; touch file").ok();
    let mut shell = Shell::start(host, &[]);
    let (_mirroring, folder) = start(host);
    shell.run("echo guest | tee .vscode/tasks.json build.rs .envrc; mkdir -p sub/out; touch sub/out/a; ln -s /etc abs; ln -s .. up; ln -s . here; ln -s here/.. back; touch zlast");
    eventually("the last file", || folder.join("zlast").exists());
    let listing = ".gitignore\n.usrun-mirror\n.vscode\nfile\nhere\nsub\nzlast\nhost\n";
    assert_eq!(host.native("cd ~/mirror; LC_ALL=C ls -A; ls sub; cat .vscode/*").ok(), listing);

    host.native("cd ~/mirror; echo A=dummy > .env; rmdir sub; echo mine > .vscode/settings.json; touch zmine").ok();
    eventually("the user's files", || shell.run("ls zmine") == "zmine\n");
    assert_eq!(
        shell.run("ls -d abs build.rs sub/out/a; cat .vscode/*; test -e .env && echo shown"),
        "abs\nbuild.rs\nsub/out/a\nmine\nguest\n"
    );
    shell.run("touch sub/new zagain");
    eventually("another look", || {
        folder.join("zagain").exists() && folder.join("sub/new").exists()
    });
    assert_eq!(host.read(folder.join(".vscode/settings.json")).unwrap(), "mine\n");
}

fn the_folder_must_be_new_and_apart(host: &Host) {
    host.native("mkdir ~/shown ~/full; touch ~/full/file").ok();
    host.sandboxed(&["--name", "job", "--show", "~/shown"], "touch file").ok();
    for (folder, problem) in [
        ("sub", "in the project"),
        ("~/shown/new", "visible"),
        ("~/full", "not empty"),
        ("~/tools", "PATH"),
    ] {
        let script =
            format!("PATH=~/tools/bin:$PATH {} mirror job {folder}", host.usrun_binary().display());
        host.native(&script).exits(125).says(problem);
    }
}
