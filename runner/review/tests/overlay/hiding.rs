//! A hidden file is neither seen by the guest nor harmed by a commit.

use std::fs;
use std::os::unix::fs::symlink;

use nix::errno::Errno;
use usrun_review::{CommitOptions, Error};
use vfs::View;

use crate::fixture::{Guest, Scratch, as_each_user};
use crate::picture::Picture;

fn with_key() -> (Scratch, View) {
    let scratch = Scratch::with(&[("a/b/key", "secret"), ("a/b/plain", "text"), ("other/key", "")]);
    let mut view = View::new(&scratch.project);
    view.hide(scratch.project.join("a/b/key"));
    (scratch, view)
}

fn everything() -> CommitOptions {
    CommitOptions { all: true, force: true, ..CommitOptions::default() }
}

#[test]
fn no_rename_or_symlink_uncovers_a_hidden_file() {
    let (scratch, view) = with_key();
    let guest = scratch.guest_with(view);
    guest.symlink(scratch.project.join("a/b/key").to_str().unwrap(), "link");
    assert_eq!(guest.read("link"), Err(Errno::ENOENT));
    guest.rename("a", "moved");
    assert_eq!(guest.names("moved/b"), ["plain"]);
    assert_eq!(guest.read("moved/b/key"), Err(Errno::ENOENT));
    assert_eq!(guest.names(".."), ["project"]);
}

#[test]
fn a_hidden_file_survives_whatever_happens_to_it_or_its_folders() {
    let attempts: [fn(&Guest); 8] = [
        |guest| guest.write("a/b/key", "overwritten"),
        |guest| guest.write("a/b/key/below", "overwritten"),
        |guest| guest.rename("a/b/plain", "a/b/key"),
        |guest| guest.remove("a"),
        |guest| guest.rename("a", "moved"),
        |guest| (guest.remove("a"), guest.write("a", "a file")).1,
        |guest| (guest.remove("a/b"), guest.symlink("../other", "a/b")).1,
        |guest| (guest.remove("a/b"), guest.rename("other", "a/b")).1,
    ];
    as_each_user(|| {
        for attempt in attempts {
            let (scratch, view) = with_key();
            let guest = scratch.guest_with(view.clone());
            attempt(&guest);
            let seen = Picture::of_guest(&guest);
            drop(guest);
            scratch.commit_with("all", &everything()).unwrap();
            let mut host = Picture::of_host(&scratch.project).0;
            host.retain(|_, item| item.data == "secret");
            assert_eq!(
                host.keys().map(|path| path.to_str().unwrap()).collect::<Vec<_>>(),
                ["a/b/key"]
            );
            // What could not be committed is still in the overlay.
            let after = Picture::of_guest(&scratch.guest_with(view)).0;
            assert!(seen.0.iter().all(|(path, item)| after.get(path) == Some(item)), "{after:?}");
        }
    });
}

#[test]
fn a_folder_that_became_a_symlink_redirects_no_write() {
    let scratch = Scratch::with(&[("folder/old", "old")]);
    let guest = scratch.guest();
    guest.write("folder/new", "guest");
    guest.write("folder/old", "guest");
    drop(guest);
    let elsewhere = scratch.top.join("elsewhere");
    fs::rename(scratch.project.join("folder"), &elsewhere).unwrap();
    symlink(&elsewhere, scratch.project.join("folder")).unwrap();
    let before = Picture::of_host(&elsewhere);

    assert!(matches!(scratch.commit(), Err(Error::Conflicts(_))));
    scratch.commit_with("forced", &everything()).unwrap();
    Picture::of_host(&elsewhere).assert_is(&before, "the symlink's target");
    assert_eq!(scratch.read("folder/new").unwrap(), "guest");
}

#[test]
fn the_last_rule_decides() {
    let files = ["x.pem", "keys/a", "keys/public/b", "keys/public/c.pem", "keep.pem"];
    let scratch = Scratch::with(&files.map(|path| (path, "")));
    let mut view = View::new(&scratch.project);
    view.hide(scratch.project.join("keys")).exempt(scratch.project.join("keys/public"));
    view.hide_glob(&scratch.project, "**/*.pem")
        .unwrap()
        .exempt_glob(&scratch.project, "keep.*")
        .unwrap();
    let guest = scratch.guest_with(view);
    assert_eq!(guest.names("."), ["keep.pem", "keys"]);
    assert_eq!(guest.names("keys"), ["public"]);
    assert_eq!(guest.names("keys/public"), ["b"]);
}

#[test]
fn a_file_hidden_on_resuming_is_gone_under_its_new_name_too() {
    let (scratch, view) = with_key();
    scratch.guest().rename("a/b/key", "moved");
    assert_eq!(scratch.guest_with(view).read("moved"), Err(Errno::ENOENT));
    assert_eq!(scratch.guest().read("moved").unwrap(), "secret");
}

#[test]
fn a_private_folder_starts_empty_and_never_reaches_the_host() {
    let scratch = Scratch::with(&[("source/file", "text")]);
    fs::write(scratch.top.join("neighbour"), "").unwrap();
    let mut view = View::new(&scratch.project);
    view.private(&scratch.top, 0o1777);
    let guest = scratch.guest_with(view.clone());
    assert_eq!(guest.names(".."), ["project"]);
    guest.write("../neighbour", "private");
    guest.rename("source", "../source");
    drop(guest);
    assert_eq!(scratch.status(), ["D source/file"]);

    scratch.commit_with("all", &everything()).unwrap();
    assert!(!scratch.project.join("source").exists() && !scratch.top.join("source").exists());
    assert_eq!(fs::read(scratch.top.join("neighbour")).unwrap(), b"");
    let guest = scratch.guest_with(view);
    assert_eq!(guest.read("../source/file").unwrap(), "text");
    assert_eq!(guest.read("../neighbour").unwrap(), "private");
}

fn hiding_env_files(scratch: &Scratch) -> View {
    let mut view = View::new(&scratch.project);
    view.hide_env_files(&scratch.project);
    view
}

#[test]
fn a_packages_env_file_goes_with_its_package() {
    for package in ["node_modules/a", "node_modules/@b/c", "venv/lib/site-packages/d"] {
        for shipped in [Some("old"), Some("upgraded"), None] {
            let [env, code] = [".env", "code"].map(|name| format!("{package}/{name}"));
            let scratch = Scratch::with(&[(&env, "old"), (&code, "old")]);
            let guest = scratch.guest_with(hiding_env_files(&scratch));
            assert_eq!(guest.read(&env), Err(Errno::ENOENT));
            guest.remove(package);
            guest.write("other", "");
            shipped.inspect(|text| [&env, &code].iter().for_each(|path| guest.write(path, text)));
            drop(guest);
            let paths = vec![scratch.project.join("other")];
            scratch.commit_with("part", &CommitOptions { paths, ..Default::default() }).unwrap();
            let committed = scratch.commit().unwrap();
            assert!(committed.remaining.is_empty(), "{:?}", committed.remaining);
            assert_eq!(scratch.read(&env).as_deref(), shipped);
            assert_eq!(scratch.project.join(package).exists(), shipped.is_some());
            if !committed.applied.is_empty() {
                scratch.undo("last").unwrap();
            }
            assert_eq!(scratch.read(&env).unwrap(), "old");
        }
    }
}

#[test]
fn no_other_env_file_is_replaced() {
    let files = ["app/.env", "node_modules/.env", "node_modules/named/.env", "vendor/mine/.env"];
    let scratch = Scratch::with(&files.map(|path| (path, "KEY=dummy")));
    scratch.write("vendor/same/.env", "guest");
    scratch.write("node_modules/moved/.env", "KEY=dummy");
    let mut view = hiding_env_files(&scratch);
    view.hide(scratch.project.join(files[2]));
    let guest = scratch.guest_with(view);
    files.iter().chain(&["vendor/same/.env"]).for_each(|path| guest.write(path, "guest"));
    guest.rename("node_modules/moved", "public");
    drop(guest);
    let remaining = scratch.commit_with("all", &everything()).unwrap().remaining;
    let paths: Vec<_> = remaining.into_iter().map(|change| change.path).collect();
    assert_eq!(paths, files.map(|path| scratch.project.join(path)));
    for path in files.iter().chain(&["node_modules/moved/.env"]) {
        assert_eq!(scratch.read(path).unwrap(), "KEY=dummy");
    }
    assert_eq!(scratch.read("public/.env"), None);
}

#[test]
fn a_packages_env_file_that_the_user_edits_later_is_a_conflict() {
    let scratch = Scratch::with(&[("node_modules/a/.env", "old")]);
    scratch.guest_with(hiding_env_files(&scratch)).write("node_modules/a/.env", "new");
    crate::fixture::next_tick();
    scratch.write("node_modules/a/.env", "the user's");
    assert!(matches!(scratch.commit(), Err(Error::Conflicts(_))));
}
