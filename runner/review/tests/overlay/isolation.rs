//! An isolated guest keeps the project as it was, and its commit is judged against that.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use proptest::collection::vec;
use proptest::prelude::*;
use usrun_review::{self as review, CommitOptions, ConflictReason, Error};
use vfs::View;

use crate::calls::{Call, call, check, open_folder};
use crate::fixture::{Guest, Scratch, User};
use crate::like_linux::{READABLE_MODES, twins};
use crate::picture::Picture;

const TEXT: &str = "one\ntwo\nthree\nfour\nfive\n";

fn isolate(scratch: &Scratch) {
    review::isolate(&scratch.store, &View::new(&scratch.project)).unwrap();
}

fn isolated(files: &[&str]) -> Scratch {
    let scratch = Scratch::with(&files.iter().map(|&path| (path, TEXT)).collect::<Vec<_>>());
    isolate(&scratch);
    scratch
}

fn only(path: impl AsRef<Path>) -> CommitOptions {
    CommitOptions { paths: vec![path.as_ref().into()], ..CommitOptions::default() }
}

fn conflicts(scratch: &Scratch) -> Vec<(String, ConflictReason)> {
    let Err(Error::Conflicts(all)) = scratch.commit() else { panic!("no conflict") };
    let short = |path: &Path| path.strip_prefix(&scratch.project).unwrap().display().to_string();
    all.iter().map(|each| (short(&each.path), each.reason)).collect()
}

fn calls(most: usize) -> impl Strategy<Value = Vec<Call>> {
    // A folder's times are no change, so compaction drops them.
    vec(call(READABLE_MODES).prop_filter("times", |call| !matches!(call, Call::Touch(..))), 0..most)
}

/// Makes the same calls on the overlay and natively, and returns the native result.
fn run(native: &Scratch, sandboxed: &Scratch, calls: &[Call]) -> Picture {
    let (top, guest) = (open_folder(&native.project), sandboxed.guest());
    for call in calls {
        assert_eq!(call.on_overlay(&guest, User::current()), call.natively(&top), "{call:?}");
    }
    Picture::of_host(&native.project)
}

#[test]
fn commits_in_parts_and_in_rounds_give_the_native_result() {
    type Round = (Vec<Call>, Option<prop::sample::Index>);
    let test = |(setup, rounds): (Vec<Call>, Vec<Round>)| {
        let [native, scratch] = twins(&setup);
        isolate(&scratch);
        let mut expected = Picture::of_host(&native.project);
        for (round, (calls, pick)) in rounds.iter().enumerate() {
            expected = run(&native, &scratch, calls);
            review::compact(&scratch.store, &scratch.view(), None).unwrap();
            let changes = scratch.changes();
            let pick = pick.filter(|_| !changes.is_empty());
            let options = pick.map(|pick| only(&pick.get(&changes).path)).unwrap_or_default();
            scratch.commit_with(&round.to_string(), &options).unwrap();
            Picture::of_guest(&scratch.guest()).assert_is(&expected, "the overlay");
            if round == 0 && pick.is_none() {
                Picture::of_host(&scratch.project).assert_is(&expected, "the host at first");
            }
        }
        let before = Picture::of_host(&scratch.project);
        let is_applied = !scratch.commit().unwrap().applied.is_empty();
        let host = Picture::of_host(&scratch.project).without_links();
        host.assert_is(&expected.clone().without_links(), "the host");
        assert_eq!(scratch.status(), [""; 0]);
        if is_applied {
            scratch.undo("last").unwrap();
            Picture::of_host(&scratch.project).assert_is(&before, "the host after the undo");
            Picture::of_guest(&scratch.guest()).assert_is(&expected, "the overlay after the undo");
        }
    };
    for user in User::all() {
        user.act(|| {
            check(
                25,
                (calls(80), vec((calls(50), any::<Option<prop::sample::Index>>()), 1..4)),
                test,
            )
        });
    }
}

#[test]
fn each_side_keeps_what_only_it_changed() {
    let test = |(setup, users, guests): (Vec<Call>, Vec<Call>, Vec<Call>)| {
        let [native, scratch] = twins(&setup);
        let start = Picture::of_host(&scratch.project);
        isolate(&scratch);
        let top = open_folder(&scratch.project);
        users.iter().for_each(|call| drop(call.natively(&top)));
        assert_eq!(scratch.status(), [""; 0]);
        let (host, guest) = (Picture::of_host(&scratch.project), run(&native, &scratch, &guests));
        let outcome = scratch.commit();
        Picture::of_guest(&scratch.guest()).assert_is(&guest, "the overlay");
        let result = Picture::of_host(&scratch.project);
        let merged = match outcome {
            Err(Error::Conflicts(_)) => return result.assert_is(&host, "the host"),
            outcome => outcome.unwrap().merged,
        };
        for path in [&start, &host, &guest, &result].iter().flat_map(|tree| tree.0.keys()) {
            // The type and the data of anything but a folder.
            let [start, host, guest, result] = [&start, &host, &guest, &result].map(|tree| {
                let item = tree.0.get(path).filter(|item| !item.mode.starts_with('4'))?;
                Some((&item.mode[..item.mode.len() - 4], &item.data))
            });
            if merged.contains(&scratch.project.join(path)) {
                continue;
            }
            // A moved file takes the user's edit along.
            let may_be_carried = guest.is_none() && !merged.is_empty();
            assert!(guest == start || host == start || guest == host || may_be_carried, "{path:?}");
            assert_eq!(result, if guest == start { host } else { guest }, "{path:?}");
        }
        assert_eq!(scratch.status(), [""; 0]);
    };
    for user in User::all() {
        user.act(|| check(80, (calls(80), calls(25), calls(25)), test));
    }
}

#[test]
fn what_the_user_did_before_the_guest_touched_a_file_is_merged_or_a_conflict() {
    let scratch = isolated(&["merged", "both", "deleted", "gone", "moved", "tree/file"]);
    scratch.write("merged", &TEXT.replace("five", "the user"));
    ["both", "deleted", "new", "tree/file"].iter().for_each(|path| scratch.write(path, "user"));
    ["gone", "moved"].iter().for_each(|path| fs::remove_file(scratch.project.join(path)).unwrap());
    let guest = scratch.guest();
    guest.write("merged", TEXT.replace("one", "guest"));
    ["both", "gone", "new"].iter().for_each(|path| guest.write(path, "guest"));
    ["deleted", "tree"].iter().for_each(|path| guest.remove(path));
    guest.rename("moved", "there");
    drop(guest);
    let expected = [
        ("both", ConflictReason::Changed),
        ("deleted", ConflictReason::Changed),
        ("gone", ConflictReason::Removed),
        ("new", ConflictReason::Created),
        ("there", ConflictReason::Removed),
        ("tree/file", ConflictReason::Changed),
    ];
    let expected = expected.map(|(path, reason)| (path.to_owned(), reason));
    assert_eq!(conflicts(&scratch), expected);
    scratch.commit_with("part", &only(scratch.project.join("merged"))).unwrap();
    assert_eq!(scratch.read("merged").unwrap(), "guest\ntwo\nthree\nfour\nthe user\n");
    assert_eq!(conflicts(&scratch), expected);
    scratch.commit_with("forced", &CommitOptions { force: true, ..Default::default() }).unwrap();
    assert_eq!(scratch.read("there").unwrap(), TEXT);
}

#[test]
fn the_users_work_goes_along_with_a_move_or_stays() {
    let scratch = isolated(&["edited", "mode", "d/same", "d/edited", "lost/old"]);
    let inode = |path| scratch.project.join(path).metadata().unwrap().ino();
    let first_inode = inode("d/same");
    ["edited", "d/edited", "d/new"].iter().for_each(|path| scratch.write(path, "user"));
    fs::set_permissions(scratch.project.join("mode"), fs::Permissions::from_mode(0o711)).unwrap();
    fs::remove_dir_all(scratch.project.join("lost")).unwrap();
    let guest = scratch.guest();
    for (from, to) in [("edited", "moved"), ("mode", "renamed"), ("d", "e")] {
        guest.rename(from, to);
    }
    guest.write("lost/new", "guest");
    drop(guest);
    scratch.commit().unwrap();
    for path in ["moved", "e/edited", "d/new"] {
        assert_eq!(scratch.read(path).as_deref(), Some("user"), "{path}");
    }
    assert_eq!(scratch.project.join("renamed").metadata().unwrap().mode() & 0o777, 0o711);
    assert_eq!(inode("e/same"), first_inode);
    assert_eq!([scratch.read("lost/old"), scratch.read("lost/new")], [None, Some("guest".into())]);
}

#[test]
fn a_symlink_is_judged_by_its_target() {
    let scratch = Scratch::with(&[("d/file", "")]);
    let point = |path: &str, target| {
        _ = fs::remove_file(scratch.project.join(path));
        symlink(target, scratch.project.join(path)).unwrap();
    };
    ["d/same", "d/other"].iter().for_each(|path| point(path, "a"));
    isolate(&scratch);
    point("d/same", "a");
    point("d/other", "b");
    scratch.guest().rename("d", "e");
    assert_eq!(conflicts(&scratch), [("d/other".into(), ConflictReason::Changed)]);
}

#[test]
fn after_a_commit_both_sides_start_from_it() {
    let scratch = isolated(&["edited", "reverted", "removed", "d/file"]);
    let guest = scratch.guest();
    let first = TEXT.replace("one", "first");
    ["edited", "reverted", "added"].iter().for_each(|path| guest.write(path, &first));
    guest.remove("removed");
    guest.rename("d", "e");
    drop(guest);
    scratch.commit_with("first", &CommitOptions::default()).unwrap();
    scratch.write("edited", &first.replace("five", "the user"));
    scratch.write("removed", "user");
    fs::remove_file(scratch.project.join("added")).unwrap();
    assert_eq!(scratch.status(), [""; 0]);

    let guest = scratch.guest();
    assert_eq!(guest.names("."), ["added", "e", "edited", "reverted"]);
    guest.write("edited", TEXT.replace("one", "second"));
    guest.write("reverted", TEXT);
    guest.rename("e", "d");
    drop(guest);
    scratch.commit().unwrap();
    assert_eq!(scratch.read("edited").unwrap(), "second\ntwo\nthree\nfour\nthe user\n");
    let found = ["reverted", "d/file", "removed", "added", "e/file"].map(|it| scratch.read(it));
    assert_eq!(
        found.each_ref().map(Option::as_deref),
        [Some(TEXT), Some(TEXT), Some("user"), None, None]
    );
}

#[test]
fn moves_across_the_projects_edge_outlast_a_commit() {
    let scratch = Scratch::with(&[("out", TEXT), ("other", TEXT), ("../shown/in/deep/file", TEXT)]);
    let mut view = View::new(&scratch.project);
    view.show(scratch.top.join("shown"));
    review::isolate(&scratch.store, &view).unwrap();
    let guest = scratch.guest_with(view.clone());
    guest.rename("out", "../shown/out");
    guest.rename("../shown/in", "in");
    guest.write("other", "guest");
    drop(guest);
    let part = only(scratch.project.join("other"));
    for (name, options) in
        [("part", part), ("all", CommitOptions { all: true, ..Default::default() })]
    {
        scratch.commit_with(name, &options).unwrap();
        let guest = scratch.guest_with(view.clone());
        assert_eq!(["../shown/out", "in/deep/file"].map(|it| guest.read(it).unwrap()), [TEXT; 2]);
    }
    assert_eq!(["../shown/out", "in/deep/file"].map(|it| scratch.read(it).unwrap()), [TEXT; 2]);
    assert!(!scratch.project.join("out").exists() && !scratch.top.join("shown/in").exists());
}

#[test]
fn the_copy_has_attributes_but_no_hidden_file_and_no_lock_of_gits() {
    let files = ["file", "Cargo.lock", ".git/refs/a.lock", "key"].map(|path| (path, path));
    let scratch = Scratch::with(&files);
    let file = fs::File::open(scratch.project.join("file")).unwrap();
    let note = |value| vfs::host::set_xattr(file.as_fd(), b"user.note", Some(value)).unwrap();
    note(b"old");
    let mut view = View::new(&scratch.project);
    view.hide(scratch.project.join("key"));
    review::isolate(&scratch.store, &view).unwrap();
    note(b"new");
    let copies = scratch.store.join("content").read_dir().unwrap();
    let mut copies: Vec<_> = copies.map(|it| fs::read(it.unwrap().path()).unwrap()).collect();
    copies.sort();
    assert_eq!(copies, [&b"Cargo.lock"[..], b"file"]);
    let guest = Guest::new(&scratch.store, view);
    let node = guest.node("file").unwrap();
    assert_eq!(guest.vfs.get_xattr(&guest.caller(), &node, b"user.note").unwrap(), b"old");
}

#[test]
fn a_copy_that_lost_its_data_passes_for_no_empty_file() {
    let scratch = isolated(&["read", "emptied"]);
    scratch.guest().write("emptied", "");
    for copy in scratch.store.join("content").read_dir().unwrap() {
        fs::write(copy.unwrap().path(), "").unwrap();
    }
    assert_eq!(scratch.guest().read("read"), Err(nix::errno::Errno::EIO));
    assert_eq!(scratch.status(), ["M emptied"]);
}

/// One pass alone could miss a file that moves from a folder not yet copied to one that has been.
#[test]
fn a_file_that_moves_during_the_copy_is_there_once() {
    let scratch = Scratch::new();
    let filler = |folder| (0..200).map(move |number| format!("{folder}/filler/{number}"));
    filler("a").chain(filler("b")).for_each(|path| scratch.write(&path, ""));
    let places = ["a/moving", "b/moving"].map(|path| scratch.project.join(path));
    for from in [0, 1] {
        fs::write(&places[from], TEXT).unwrap();
        let copies = scratch.store.with_added_extension("new").join("content");
        let is_done = AtomicBool::new(false);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                let is_under_way = || copies.read_dir().is_ok_and(|all| all.count() > 10);
                while !is_under_way() && !is_done.load(Ordering::Relaxed) {
                    std::thread::yield_now();
                }
                fs::rename(&places[from], &places[1 - from]).unwrap();
            });
            isolate(&scratch);
            is_done.store(true, Ordering::Relaxed);
        });
        let guest = scratch.guest();
        assert_eq!(["a/moving", "b/moving"].iter().filter(|it| guest.node(it).is_ok()).count(), 1);
        drop(guest);
        review::remove(&scratch.store).unwrap();
        fs::remove_file(&places[1 - from]).unwrap();
    }
}
