//! `--persist`, with the user at work on the same files.

use std::fs;
use std::time::{Duration, SystemTime};

use nix::fcntl::OFlag;
use usrun_review::Persister;

use crate::fixture::{Guest, Scratch, as_each_user, next_tick};

fn persister(scratch: &Scratch) -> Persister {
    Persister::new(
        &scratch.store,
        scratch.view(),
        &["token", "state", "new/token"].map(|p| scratch.project.join(p)),
    )
}

fn sync(guest: &Guest, persister: &mut Persister) -> usize {
    guest.vfs.flush().unwrap();
    let written = persister.sync().unwrap().len();
    next_tick();
    written
}

#[test]
fn persisted_paths_reach_the_host_while_the_guest_runs() {
    as_each_user(|| {
        let scratch = Scratch::with(&[("token", "old")]);
        let paths = ["token", "state/inner"].map(|path| scratch.project.join(path));
        let mut persister = Persister::new(&scratch.store, scratch.view(), &paths);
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

#[test]
fn a_guest_can_go_back_to_the_first_text() {
    for has_crashed in [false, true] {
        let scratch = Scratch::with(&[("token", "A")]);
        let (guest, mut copier) = (scratch.guest(), persister(&scratch));
        guest.write("token", "B");
        assert_eq!(sync(&guest, &mut copier), 1);
        guest.write("token", "A");
        drop(guest);
        if has_crashed { persister(&scratch) } else { copier }.finish().unwrap();
        assert_eq!(scratch.read("token").unwrap(), "A");
    }
}

#[test]
fn what_the_user_takes_back_stays_so_until_the_guest_writes_again() {
    let scratch = Scratch::with(&[("token", "A")]);
    let (guest, mut copier) = (scratch.guest(), persister(&scratch));
    ["token", "state/inner/file"].iter().for_each(|path| guest.write(path, "B"));
    assert_eq!(sync(&guest, &mut copier), 2);
    let take_back = || {
        scratch.write("token", "A");
        fs::remove_dir_all(scratch.project.join("state")).unwrap();
    };
    take_back();
    assert_eq!(sync(&guest, &mut copier), 0);
    assert!(!scratch.project.join("state").exists());

    ["token", "state/inner/file"].iter().for_each(|path| guest.write(path, "C"));
    assert_eq!(sync(&guest, &mut copier), 2);
    take_back();
    drop(guest);
    assert!(copier.finish().unwrap().is_empty());
    assert_eq!(scratch.read("token").unwrap(), "A");
    assert_eq!(scratch.status(), [""; 0]);
}

#[test]
fn a_file_that_was_only_opened_is_not_copied_over_an_older_one() {
    let scratch = Scratch::with(&[("token", "A")]);
    let guest = scratch.guest();
    guest.open("token", OFlag::O_RDWR).unwrap();
    scratch.write("token", "restored");
    let file = fs::File::open(scratch.project.join("token")).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(sync(&guest, &mut persister(&scratch)), 0);
}

#[test]
fn a_resumed_guest_sees_the_hosts_later_versions() {
    as_each_user(|| {
        let scratch = Scratch::with(&[("token", "A")]);
        let paths = ["token", "state/inner/file", "new/token"];
        let guest = scratch.guest();
        paths.iter().chain(&["new/other"]).for_each(|path| guest.write(path, "B"));
        drop(guest);
        assert_eq!(persister(&scratch).finish().unwrap().len(), 3);
        paths.iter().chain(&["state/added"]).for_each(|path| scratch.write(path, "C"));
        assert_eq!(scratch.status(), ["A new/other"]);

        let guest = scratch.guest();
        for path in paths.iter().chain(&["state/added"]) {
            assert_eq!(guest.read(path).unwrap(), "C", "{path}");
        }
        paths.iter().for_each(|path| guest.write(path, "D"));
        drop(guest);
        assert_eq!(persister(&scratch).finish().unwrap().len(), 3);
        assert_eq!(paths.map(|path| scratch.read(path).unwrap()), ["D"; 3]);
    });
}
