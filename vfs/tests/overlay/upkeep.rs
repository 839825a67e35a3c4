//! Forking, compaction and `--persist`.

use std::fs;
use std::time::{Duration, SystemTime};

use nix::fcntl::OFlag;
use usrun_vfs::View;
use usrun_vfs::review::{self, Persister};

use crate::fixture::{Guest, Scratch, as_each_user};
use crate::picture::Picture;

#[test]
fn a_fork_goes_its_own_way() {
    let scratch = Scratch::with(&[("host", "old")]);
    ["host", "new"].iter().for_each(|path| scratch.guest().write(path, "first"));
    let other = scratch.top.join("fork");
    review::fork(&scratch.store, &other).unwrap();
    let fork = Guest::new(&other, View::new(&scratch.project));
    Picture::of_guest(&fork).assert_is(&Picture::of_guest(&scratch.guest()), "the fork");
    fork.write("new", "second");
    assert_eq!(scratch.guest().read("new").unwrap(), "first");
    assert!(review::fork(&scratch.store, &other).is_err() && other.join("journal").exists());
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
    review::compact(&scratch.store).unwrap();
    assert!(review::size(&scratch.store).unwrap() < size / 10);
    Picture::of_guest(&scratch.guest()).assert_is(&before, "the compacted overlay");

    scratch.write("opened", "the user");
    fs::remove_dir_all(scratch.project.join("visited")).unwrap();
    assert_eq!(scratch.guest().read("opened").unwrap(), "the user");
    assert_eq!(scratch.guest().names("."), ["kept", "opened"]);
}

#[test]
fn persisted_paths_reach_the_host_while_the_guest_runs() {
    as_each_user(|| {
        let scratch = Scratch::with(&[("token", "old")]);
        let paths = ["token", "state/inner"].map(|path| scratch.project.join(path));
        let mut persister = Persister::new(&scratch.store, &paths);
        assert!(persister.sync().unwrap().is_empty());
        let guest = scratch.guest();
        let mut sync = || {
            guest.vfs.flush().unwrap();
            persister.sync().unwrap().len()
        };
        ["token", "state/inner/file", "state/other"].iter().for_each(|path| guest.write(path, "1"));
        assert_eq!([sync(), sync()], [2, 0]);
        assert_eq!(scratch.read("state/inner/file").unwrap(), "1");
        assert_eq!(scratch.read("state/other"), None);

        guest.write("draft", "22");
        guest.rename("draft", "token");
        assert_eq!((sync(), scratch.read("token").unwrap()), (1, "22".into()));

        guest.write("token", "333");
        scratch.write("token", "newer");
        let file = fs::File::open(scratch.project.join("token")).unwrap();
        file.set_modified(SystemTime::now() + Duration::from_secs(5)).unwrap();
        assert_eq!((sync(), scratch.read("token").unwrap()), (0, "newer".into()));
    });
}
