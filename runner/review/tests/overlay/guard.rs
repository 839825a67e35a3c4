//! What a plain commit holds back, and what it marks.

use std::fs;

use usrun_review::{CommitOptions, Error, Guard, Mark, Overlay};
use vfs::View;

use crate::fixture::Scratch;

fn naming(scratch: &Scratch, path: &str) -> CommitOptions {
    CommitOptions { paths: vec![scratch.project.join(path)], ..CommitOptions::default() }
}

#[test]
fn what_the_host_would_run_is_held_or_marked() {
    let scratch = Scratch::with(&[("old/package.json", r#"{"scripts": {"install": "a"}}"#)]);
    let guest = scratch.guest();
    for path in [
        ".claude/settings.json",
        ".github/workflows/ci.yml",
        "crate/build.rs",
        "deep/.envrc",
        "deep/.git/hooks/pre-commit",
        "deep/.git/hooks/pre-push.sample",
        "deep/.vscode/tasks.json",
        "node_modules/a/.vscode/settings.json",
        "src/hooks/config",
        "usrun.toml",
    ] {
        guest.write(path, "");
    }
    guest.write("new/package.json", r#"{"scripts": {"postinstall": "b"}}"#);
    guest.write("old/package.json", r#"{"version": "2", "scripts": {"install": "a"}}"#);
    guest.symlink("../crate", "src/inside");
    guest.symlink("../..", "src/outside");
    drop(guest);
    assert_eq!(
        scratch.status(),
        [
            "A .claude/settings.json (agent-settings)",
            "A .github/workflows/ci.yml (ci-workflow)",
            "A crate/build.rs (build-script)",
            "A deep/.envrc (envrc)",
            "A deep/.git/hooks/pre-commit (git-hook)",
            "A deep/.git/hooks/pre-push.sample",
            "A deep/.vscode/tasks.json (editor-settings)",
            "A new/package.json (install-script)",
            "A node_modules/a/.vscode/settings.json",
            "M old/package.json",
            "A src/hooks/config",
            "A src/inside",
            "A src/outside (symlink-leaves-project)",
            "A usrun.toml (policy)",
        ]
    );
}

#[test]
fn a_held_file_needs_its_own_name_or_all() {
    let scratch = Scratch::with(&[("script", "text")]);
    let guest = scratch.guest();
    ["sub/plain", "sub/.vscode/tasks.json", ".mcp.json"]
        .iter()
        .for_each(|path| guest.write(path, ""));
    guest.rename("script", "sub/.envrc");
    drop(guest);
    scratch.commit_with("1", &naming(&scratch, "sub")).unwrap();
    assert!(scratch.read("sub/plain").is_some() && scratch.read("script").is_some());
    assert_eq!(scratch.status().len(), 3);
    scratch.commit_with("2", &naming(&scratch, "sub/.vscode/tasks.json")).unwrap();
    assert_eq!(scratch.status(), ["A .mcp.json (agent-settings)", "R script sub/.envrc (envrc)"]);
    assert!(matches!(
        scratch.commit_with("3", &naming(&scratch, "typo")),
        Err(Error::NoSuchChange(_))
    ));
    assert!(scratch.commit().unwrap().applied.is_empty() && !scratch.undo_folder("last").exists());
    scratch.commit_with("4", &CommitOptions { all: true, ..CommitOptions::default() }).unwrap();
    assert_eq!(scratch.read("sub/.envrc").unwrap(), "text");
}

#[test]
fn what_lies_outside_the_project_stays_until_it_is_named() {
    let scratch = Scratch::new();
    let bin = scratch.top.join("bin");
    fs::create_dir(&bin).unwrap();
    let mut view = View::new(&scratch.project);
    view.show(&bin);
    let guest = scratch.guest_with(view);
    ["inside", "../bin/tool"].iter().for_each(|path| guest.write(path, ""));
    guest.chmod("../bin/tool", 0o755);
    drop(guest);
    let guard = Guard { path_folders: vec![bin.clone()], ..Guard::default() };
    let changes =
        Overlay::open(&scratch.store, &scratch.view()).unwrap().changes(&guard).unwrap().changes;
    assert_eq!((changes[0].in_project, changes[0].mark), (false, Some(Mark::ProgramOnPath)));
    scratch.commit().unwrap();
    assert!(scratch.read("inside").is_some() && !bin.join("tool").exists());
    scratch.commit_with("named", &naming(&scratch, "../bin")).unwrap();
    assert!(bin.join("tool").exists());
}

#[test]
fn git_is_never_run_on_a_clients_project() {
    let scratch = Scratch::with(&[(".git/config", "")]);
    let (bin, ran) = (scratch.top.join("bin"), scratch.top.join("ran"));
    fs::create_dir(&bin).unwrap();
    // A shell writes it: a descriptor of this process could still be open in another test's child.
    let script = format!("printf '#!/bin/sh\\n: >{}' >git; chmod +x git", ran.display());
    std::process::Command::new("sh").args(["-c", &script]).current_dir(&bin).status().unwrap();
    scratch.guest().write("file", "");
    for is_users_project in [false, true] {
        let guard = Guard { path_folders: vec![bin.clone()], is_users_project, ..Guard::default() };
        Overlay::open(&scratch.store, &scratch.view()).unwrap().changes(&guard).unwrap();
        assert_eq!(ran.exists(), is_users_project);
    }
}

#[test]
fn too_many_symlinks_hold_everything() {
    let scratch = Scratch::with(&[(".claude/settings.json", "")]);
    for number in 0..100 {
        let link = scratch.project.join(format!(".claude/{number}"));
        std::os::unix::fs::symlink("a/../".repeat(800), link).unwrap();
    }
    scratch.guest().write("file", "");
    assert_eq!(scratch.status(), ["A file (git-setting)"]);
}
