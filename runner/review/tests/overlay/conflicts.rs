//! Commit and undo when the user has been editing too.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use usrun_review::{self as review, CommitOptions, ConflictReason, Error};

use crate::fixture::{Guest, Scratch, as_each_user};
use crate::picture::Picture;

const TEXT: &str = "one\ntwo\nthree\nfour\nfive\n";

fn forced() -> CommitOptions {
    CommitOptions { force: true, ..CommitOptions::default() }
}

#[test]
fn edits_to_different_lines_merge_however_the_guest_saved() {
    let saves: [fn(&Guest, &str) -> &'static str; 4] = [
        |guest, text| (guest.write("file", text), "file").1,
        |guest, text| (guest.write("draft", text), guest.rename("draft", "file"), "file").2,
        |guest, text| (guest.remove("file"), guest.write("file", text), "file").2,
        |guest, text| (guest.rename("file", "moved"), guest.write("moved", text), "moved").2,
    ];
    for save in saves {
        let scratch = Scratch::with(&[("file", TEXT)]);
        let name = save(&scratch.guest(), &TEXT.replace("one", "guest"));
        scratch.write("file", &TEXT.replace("five", "the user"));
        assert_eq!(scratch.commit().unwrap().merged, [scratch.project.join(name)]);
        assert_eq!(scratch.read(name).unwrap(), "guest\ntwo\nthree\nfour\nthe user\n");
    }
}

#[test]
fn conflicts_are_named_before_anything_is_written() {
    as_each_user(|| {
        let scratch = Scratch::with(&[("both", TEXT), ("deleted", TEXT), ("gone", TEXT)]);
        let guest = scratch.guest();
        ["both", "gone", "new", "fine"].iter().for_each(|name| guest.write(name, "guest\n"));
        guest.remove("deleted");
        drop(guest);
        ["both", "deleted", "new"].iter().for_each(|name| scratch.write(name, "user\n"));
        fs::remove_file(scratch.project.join("gone")).unwrap();
        let before = Picture::of_host(&scratch.project);

        let Err(Error::Conflicts(conflicts)) = scratch.commit() else { panic!("no conflict") };
        let found: Vec<_> = conflicts.into_iter().map(|each| (each.path, each.reason)).collect();
        let expected = [
            ("both", ConflictReason::Changed),
            ("deleted", ConflictReason::Changed),
            ("gone", ConflictReason::Removed),
            ("new", ConflictReason::Created),
        ];
        assert_eq!(found, expected.map(|(name, reason)| (scratch.project.join(name), reason)));
        Picture::of_host(&scratch.project).assert_is(&before, "the host");

        // A conflict outlasts the commit of another file.
        let part =
            CommitOptions { paths: vec![scratch.project.join("fine")], ..Default::default() };
        assert_eq!(scratch.commit_with("part", &part).unwrap().remaining.len(), 4);
        assert!(matches!(scratch.commit(), Err(Error::Conflicts(all)) if all.len() == 4));
        scratch.commit_with("forced", &forced()).unwrap();
        assert!(
            ["both", "gone", "new"].iter().all(|name| scratch.read(name).unwrap() == "guest\n")
        );
        ["forced", "part"].iter().for_each(|name| drop(scratch.undo(name).unwrap()));
        Picture::of_host(&scratch.project).assert_is(&before, "the host after both undos");
    });
}

#[test]
fn the_users_work_is_kept_where_the_guest_did_not_touch_it() {
    let files = ["same", "moved", "mode", "tree/old", "folder/old"];
    let scratch = Scratch::with(&files.map(|path| (path, TEXT)));
    let guest = scratch.guest();
    guest.write("same", TEXT);
    guest.rename("moved", "there");
    guest.chmod("mode", 0o755);
    guest.remove("tree");
    guest.rename("folder", "renamed");
    drop(guest);
    ["same", "moved", "mode", "tree/new", "folder/new"]
        .iter()
        .for_each(|p| scratch.write(p, "user"));
    scratch.commit().unwrap();
    for path in ["same", "there", "mode", "tree/new", "renamed/new"] {
        assert_eq!(scratch.read(path).as_deref(), Some("user"), "{path}");
    }
    assert!(
        ["tree/old", "moved", "folder"].iter().all(|path| !scratch.project.join(path).exists())
    );
    assert_eq!(scratch.project.join("mode").metadata().unwrap().mode() & 0o777, 0o755);
    assert_eq!(scratch.project.join("there").metadata().unwrap().nlink(), 1);
}

#[test]
fn an_edit_made_while_a_commit_prepares_stops_it() {
    let scratch = Scratch::with(&[("file", "old"), ("tree/file", "old")]);
    for edited in ["file", "tree/later"] {
        review::remove(&scratch.store).unwrap();
        scratch.guest().write("file", "guest");
        scratch.guest().remove("tree");
        let tree = fs::File::open(scratch.project.join("tree")).unwrap();
        tree.set_modified(std::time::UNIX_EPOCH).unwrap();
        let edit = &mut |_| scratch.write(edited, "the user");
        let outcome = review::commit(
            &scratch.store,
            &scratch.view(),
            &scratch.undo_folder("last"),
            &forced(),
            edit,
        );
        assert!(matches!(outcome, Err(Error::Conflicts(_))), "{outcome:?}");
        assert_eq!(scratch.read(edited).unwrap(), "the user");
        assert_eq!(scratch.project.read_dir().unwrap().count(), 2);
    }
}

#[test]
fn a_hard_link_outside_the_project_is_not_written_through() {
    let scratch = Scratch::with(&[("file", "old")]);
    let outside = scratch.top.join("cache");
    fs::hard_link(scratch.project.join("file"), &outside).unwrap();
    let before = Picture::of_host(&outside);
    let guest = scratch.guest();
    guest.write("file", "new");
    guest.chmod("file", 0o6777);
    drop(guest);
    scratch.commit().unwrap();
    Picture::of_host(&outside).assert_is(&before, "the other link");
    let mode = scratch.project.join("file").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o7777, 0o777);
}

#[test]
fn undo_refuses_to_overwrite_later_work() {
    let scratch = Scratch::with(&[("changed", "old"), ("deleted", "old"), ("moved", "old")]);
    let guest = scratch.guest();
    ["changed", "tree/new"].iter().for_each(|path| guest.write(path, "guest"));
    guest.remove("deleted");
    guest.rename("moved", "tree/there");
    drop(guest);
    scratch.commit().unwrap();
    ["changed", "deleted", "tree/later"].iter().for_each(|path| scratch.write(path, "the user"));
    fs::remove_file(scratch.project.join("tree/there")).unwrap();
    let before = Picture::of_host(&scratch.project);

    let Err(Error::EditedSince(paths)) = scratch.undo("last") else { panic!("not refused") };
    let expected = ["changed", "deleted", "tree/later", "tree/there"];
    assert_eq!(paths, expected.map(|path| scratch.project.join(path)));
    Picture::of_host(&scratch.project).assert_is(&before, "the host");
    assert!(matches!(scratch.undo("other"), Err(Error::NothingToUndo)));
}

#[test]
fn undo_spares_an_overlay_that_has_been_used_since() {
    let scratch = Scratch::new();
    let guest = scratch.guest();
    ["taken", "left"].iter().for_each(|path| guest.write(path, "first"));
    drop(guest);
    let part = CommitOptions { paths: vec![scratch.project.join("taken")], ..Default::default() };
    scratch.commit_with("part", &part).unwrap();
    scratch.guest().write("later", "");
    assert!(matches!(scratch.undo("part"), Err(Error::StoreInUse(_))));

    let other = scratch.top.join("other");
    review::undo(&scratch.undo_folder("part"), &other, None, &mut |_| {}).unwrap();
    scratch.guest().write("left", "second");
    let restored = Guest::new(&other, vfs::View::new(&scratch.project));
    assert_eq!(["taken", "left"].map(|path| restored.read(path).unwrap()), ["first", "first"]);
}
