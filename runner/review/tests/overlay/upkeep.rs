//! Forking and compaction.

use std::fs;

use nix::fcntl::OFlag;
use usrun_review as review;
use vfs::View;

use crate::fixture::{Guest, Scratch};
use crate::picture::Picture;

#[test]
fn a_fork_goes_its_own_way() {
    let scratch = Scratch::with(&[("host", "old")]);
    ["host", "new"].iter().for_each(|path| scratch.guest().write(path, "first"));
    let other = scratch.top.join("fork");
    review::fork(&scratch.store, &scratch.view(), &other).unwrap();
    let fork = Guest::new(&other, View::new(&scratch.project));
    Picture::of_guest(&fork).assert_is(&Picture::of_guest(&scratch.guest()), "the fork");
    fork.write("new", "second");
    assert_eq!(scratch.guest().read("new").unwrap(), "first");
    assert!(
        review::fork(&scratch.store, &scratch.view(), &other).is_err()
            && other.join("journal").exists()
    );
}

#[test]
fn compaction_keeps_the_tree_and_lets_go_of_what_is_unchanged() {
    let scratch = Scratch::with(&[("opened", "old"), ("visited/file", "")]);
    let guest = scratch.guest();
    for _ in 0..2000 {
        guest.mkdir("visited/scratch");
        guest.remove("visited/scratch");
    }
    guest.write("kept", "text");
    guest.open("opened", OFlag::O_RDWR).unwrap();
    let before = Picture::of_guest(&guest);
    drop(guest);
    let size = review::size(&scratch.store).unwrap();
    review::compact(&scratch.store, &scratch.view(), None).unwrap();
    assert!(review::size(&scratch.store).unwrap() < size / 10);
    Picture::of_guest(&scratch.guest()).assert_is(&before, "the compacted overlay");

    scratch.write("opened", "the user");
    fs::remove_dir_all(scratch.project.join("visited")).unwrap();
    assert_eq!(scratch.guest().read("opened").unwrap(), "the user");
    assert_eq!(scratch.guest().names("."), ["kept", "opened"]);
}
