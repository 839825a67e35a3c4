//! Files that the guest moved or linked, and that the user then changed or removed.

use std::fs;
use std::os::unix::fs::MetadataExt;

use usrun_review::{CommitOptions, Committed, Error};

use crate::fixture::{Outcome, Scratch, next_tick};

const TEXT: &str = "one\ntwo\nthree\nfour\nfive\n";

fn only(scratch: &Scratch, path: &str) -> CommitOptions {
    CommitOptions { paths: vec![scratch.project.join(path)], ..CommitOptions::default() }
}

fn conflicts(scratch: &Scratch, outcome: Outcome<Committed>) -> Vec<String> {
    let Err(Error::Conflicts(all)) = outcome else { panic!("no conflict: {outcome:?}") };
    let paths = all.iter().map(|each| each.path.strip_prefix(&scratch.project).unwrap());
    paths.map(|path| path.display().to_string()).collect()
}

#[test]
fn an_edit_does_not_follow_a_file_that_stays_in_the_overlay() {
    for (to, picked) in [("../outside", "."), (".vscode", "."), ("unpicked", "file")] {
        let scratch = Scratch::with(&[("file", TEXT)]);
        let guest = scratch.guest();
        guest.mkdir(to);
        guest.rename("file", &format!("{to}/file"));
        guest.write("file", "guest");
        drop(guest);
        scratch.write("file", "user");
        let outcome = scratch.commit_with("part", &only(&scratch, picked));
        assert_eq!(conflicts(&scratch, outcome), ["file"], "{to}");
    }
}

#[test]
fn a_moved_folder_that_is_not_taken_takes_no_work_of_the_users_with_it() {
    let scratch = Scratch::with(&[("d/x", TEXT), ("d/y", TEXT), ("e/x", "old")]);
    let guest = scratch.guest();
    guest.remove("e");
    guest.rename("d", "e");
    guest.write("other", "");
    drop(guest);
    next_tick();
    scratch.write("d/x", "user");
    for round in ["first", "second"] {
        let outcome = scratch.commit_with(round, &only(&scratch, "d"));
        assert_eq!(conflicts(&scratch, outcome), ["d/x"]);
        if round == "first" {
            scratch.commit_with("other", &only(&scratch, "other")).unwrap();
        }
    }
    scratch.commit().unwrap();
    assert_eq!(scratch.read("e/x").unwrap(), "user");
}

#[test]
fn an_edit_is_merged_into_the_file_that_replaced_a_backup() {
    for is_backup_written_later in [false, true] {
        let scratch = Scratch::with(&[("file", TEXT)]);
        let guest = scratch.guest();
        guest.write("draft", TEXT.replace("one", "guest"));
        guest.rename("file", "file.bak");
        guest.rename("draft", "file");
        scratch.write("file", &TEXT.replace("five", "the user"));
        if is_backup_written_later {
            guest.write("file.bak", "");
        }
        drop(guest);
        scratch.commit().unwrap();
        assert_eq!(scratch.read("file").unwrap(), "guest\ntwo\nthree\nfour\nthe user\n");
    }
}

#[test]
fn edits_are_not_diverted_into_a_folders_backup() {
    for (is_backup_removed, expected) in [(false, &["d/new", "d/x"][..]), (true, &["d/x"])] {
        let scratch = Scratch::with(&[("d/x", TEXT), ("d/y", TEXT)]);
        let guest = scratch.guest();
        guest.rename("d", "d.old");
        ["d/x", "d/y"].iter().for_each(|path| guest.write(path, "guest"));
        drop(guest);
        next_tick();
        scratch.write("d/x", "user");
        if is_backup_removed {
            scratch.guest().remove("d.old");
        }
        scratch.write("d/new", "user");
        assert_eq!(conflicts(&scratch, scratch.commit()), expected);
    }
}

#[test]
fn edits_follow_swapped_files_and_moved_folders() {
    let scratch = Scratch::with(&[("a", "a"), ("b", "b"), ("d/sub/x", "x")]);
    let guest = scratch.guest();
    for (from, to) in [("a", "t"), ("b", "a"), ("t", "b"), ("d", "e")] {
        guest.rename(from, to);
    }
    drop(guest);
    next_tick();
    ["a", "d/sub/x", "d/sub/new"].iter().for_each(|path| scratch.write(path, "user"));
    scratch.commit().unwrap();
    let found = ["a", "b", "e/sub/x", "e/sub/new"].map(|path| scratch.read(path).unwrap());
    assert_eq!(found, ["b", "user", "user", "user"]);
}

#[test]
fn a_folder_made_in_a_moved_ones_place_keeps_its_mode() {
    let scratch = Scratch::with(&[("d/x", TEXT)]);
    let guest = scratch.guest();
    guest.chmod("d", 0o711);
    guest.rename("d", "e");
    guest.mkdir("d");
    guest.chmod("d", 0o711);
    drop(guest);
    scratch.commit().unwrap();
    assert_eq!(scratch.project.join("d").metadata().unwrap().mode() & 0o777, 0o711);
}

#[test]
fn a_folder_that_both_sides_moved_alike_is_no_conflict() {
    let scratch = Scratch::with(&[("d/x", TEXT)]);
    scratch.guest().rename("d", "e");
    scratch.write("e/x", TEXT);
    fs::remove_dir_all(scratch.project.join("d")).unwrap();
    scratch.commit().unwrap();
    assert_eq!(scratch.read("e/x").unwrap(), TEXT);
}

#[test]
fn an_undo_is_no_edit_of_a_linked_file_in_a_moved_folder() {
    let scratch = Scratch::with(&[("d/x", TEXT)]);
    fs::hard_link(scratch.project.join("d/x"), scratch.project.join("other")).unwrap();
    let guest = scratch.guest();
    guest.rename("other", "renamed");
    guest.rename("d", "e");
    drop(guest);
    next_tick();
    scratch.commit().unwrap();
    scratch.undo("last").unwrap();
    scratch.commit().unwrap();
    let inode = |path| scratch.project.join(path).metadata().unwrap().ino();
    assert_eq!(inode("e/x"), inode("renamed"));
}

#[test]
fn a_link_outlives_its_origin() {
    for (text, commits_part_first) in [(TEXT, false), ("\0", false), (TEXT, true)] {
        let scratch = Scratch::with(&[("d/file", text)]);
        let guest = scratch.guest();
        guest.link("d/file", "keep");
        guest.write("other", "");
        drop(guest);
        if commits_part_first {
            scratch.commit_with("part", &only(&scratch, "other")).unwrap();
        }
        fs::remove_dir_all(scratch.project.join("d")).unwrap();
        scratch.commit().unwrap();
        assert_eq!(scratch.read("keep").unwrap(), text);
        assert!(!scratch.project.join("d").exists());
    }
}

#[test]
fn a_move_of_what_the_user_then_removed_is_a_conflict() {
    let scratch = Scratch::with(&[("file", TEXT), ("d/x", TEXT), ("agreed", TEXT)]);
    let guest = scratch.guest();
    for (from, to) in [("file", "moved"), ("d", "e"), ("agreed", "same")] {
        guest.rename(from, to);
    }
    drop(guest);
    fs::remove_file(scratch.project.join("file")).unwrap();
    fs::remove_dir_all(scratch.project.join("d")).unwrap();
    fs::rename(scratch.project.join("agreed"), scratch.project.join("same")).unwrap();
    assert_eq!(conflicts(&scratch, scratch.commit()), ["d", "file"]);
    scratch.commit_with("forced", &CommitOptions { force: true, ..Default::default() }).unwrap();
}
