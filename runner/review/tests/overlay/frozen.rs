//! A group of files follows the host until the guest changes one, and then stays as it was.

use std::fs;

use vfs::{Group, Names, Vfs, View};

use crate::fixture::{Guest, Scratch, User};

fn guest(scratch: &Scratch) -> Guest {
    let members = Names::of(&["head", "list*", "tree"]);
    let group = Group { markers: vec!["head".into()], members, locks: Names::of(&["*.lock"]) };
    let vfs = Vfs::load(&scratch.store, View::new(&scratch.project)).unwrap().with_group(group);
    let credentials = User::current().credentials();
    let mut guest = Guest { cwd: vfs.root(), vfs: vfs.into(), credentials };
    guest.cwd = guest.node(scratch.project.to_str().unwrap()).unwrap();
    guest
}

fn database() -> Scratch {
    let files = ["db/head", "db/list1", "db/tree/a", "db/tree/b", "db/tree/b.lock", "db/other"];
    Scratch::with(&files.map(|path| (path, "old")))
}

fn change_the_host(scratch: &Scratch) {
    for path in ["db/head", "db/list2", "db/tree/c", "db/other", "db/head.lock"] {
        scratch.write(path, "host");
    }
    fs::remove_file(scratch.project.join("db/tree/b")).unwrap();
}

#[test]
fn any_change_to_a_member_freezes_the_group() {
    let changes: [fn(&Guest); 5] = [
        |guest| guest.write("db/list1", "guest"),
        |guest| guest.write("db/list3", "guest"),
        |guest| guest.remove("db/list1"),
        |guest| guest.rename("db/list1", "moved"),
        |guest| {
            guest.write("new", "guest");
            guest.rename("new", "db/list1");
        },
    ];
    for change in changes {
        let scratch = database();
        let running = guest(&scratch);
        let inode = |guest: &Guest| guest.vfs.stat(&guest.node("db/head").unwrap()).unwrap().ino;
        let first_inode = inode(&running);
        change(&running);
        change_the_host(&scratch);
        let check = |guest: Guest| {
            assert_eq!(guest.read("db/head").unwrap(), "old");
            assert_eq!(inode(&guest), first_inode);
            assert_eq!(guest.names("db/tree"), ["a", "b"]);
            assert_eq!(guest.read("db/tree/b").unwrap(), "old");
            assert!(
                guest.node("db/list2").is_err() && !guest.names("db").contains(&"list2".into())
            );
            assert_eq!(guest.read("db/other").unwrap(), "host");
            assert!(guest.node("db/head.lock").is_err());
        };
        check(running);
        check(guest(&scratch));
    }
}

#[test]
fn other_changes_freeze_nothing() {
    let scratch = database();
    scratch.write("plain/tree/a", "old");
    let running = guest(&scratch);
    for path in ["db/other", "db/head.lock", "plain/tree/b"] {
        running.write(path, "guest");
    }
    drop(running);
    change_the_host(&scratch);
    scratch.write("plain/tree/a", "host");
    let guest = guest(&scratch);
    assert_eq!([guest.read("db/head").unwrap(), guest.read("plain/tree/a").unwrap()], ["host"; 2]);
}
