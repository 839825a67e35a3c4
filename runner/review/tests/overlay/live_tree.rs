//! What the live tree promises beyond matching Linux call by call.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{At, Follow, Opened, Rename, Resolve, View, XattrMode};

use crate::fixture::{Scratch, as_each_user};

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "{what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn content_files(scratch: &Scratch) -> usize {
    scratch.store.join("content").read_dir().unwrap().count()
}

#[test]
fn the_hosts_edits_show_unless_the_guest_changed_the_file() {
    let scratch =
        Scratch::with(&[("edited", "old"), ("removed", ""), ("mine", "old"), ("d/f", "")]);
    let guest = scratch.guest();
    guest.write("mine", "guest");
    assert_eq!(guest.names("."), ["d", "edited", "mine", "removed"]);
    assert!(guest.node("added").is_err() && guest.node("d/f").is_ok());
    assert_eq!(guest.read("edited").unwrap(), "old");

    scratch.write("draft", "new text");
    fs::rename(scratch.project.join("draft"), scratch.project.join("edited")).unwrap();
    assert_eq!(guest.read("edited").unwrap(), "new text");
    fs::remove_file(scratch.project.join("removed")).unwrap();
    fs::rename(scratch.project.join("d"), scratch.top.join("d")).unwrap();
    ["added", "mine", "d/g"].iter().for_each(|name| scratch.write(name, "host"));
    eventually("the listing is stale", || guest.names(".") == ["added", "d", "edited", "mine"]);
    eventually("a miss is stale", || guest.node("added").is_ok() && guest.node("d/g").is_ok());
    eventually("a hit is stale", || guest.node("removed").is_err() && guest.node("d/f").is_err());
    assert_eq!(guest.read("mine").unwrap(), "guest");
}

#[test]
fn a_copy_gives_up_its_inode_number_when_the_host_does() {
    let scratch = Scratch::with(&[("file", "old")]);
    let guest = scratch.guest();
    guest.write("file", "guest");
    fs::rename(scratch.project.join("file"), scratch.project.join("other")).unwrap();
    let id = |path| guest.vfs.stat(&guest.node(path).unwrap()).unwrap().id();
    eventually("two files share a number", || id("file") != id("other"));
}

#[test]
fn a_file_stays_usable_when_the_host_removes_its_other_name() {
    for (removed, kept) in [("one", "two"), ("two", "one")] {
        let scratch = Scratch::with(&[("one", "old")]);
        fs::hard_link(scratch.project.join("one"), scratch.project.join("two")).unwrap();
        let guest = scratch.guest();
        assert_eq!(guest.node("one"), guest.node("two"));
        fs::remove_file(scratch.project.join(removed)).unwrap();
        eventually("the name is still there", || guest.node(removed).is_err());
        assert_eq!(guest.read(kept).unwrap(), "old");
        guest.write(kept, "new");
        drop(guest);
        assert_eq!(scratch.status(), [format!("M {kept}")]);
    }
}

#[test]
fn a_held_node_outlives_eviction_and_descriptors_stay_bounded() {
    let scratch = Scratch::with(&[("a/b/held", "")]);
    (0..400).for_each(|number| fs::create_dir(scratch.project.join(number.to_string())).unwrap());
    let guest = scratch.guest();
    let held = guest.node("a/b/held").unwrap();
    for number in 0..100_000 {
        assert_eq!(guest.node(&format!("{}/{number}", number / 250)), Err(Errno::ENOENT));
    }
    assert_eq!(guest.node("a/b/held").unwrap(), held);
    let targets =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.ok()?.path().read_link().ok());
    assert!(targets.filter(|target| target.starts_with(&scratch.project)).count() <= 128);
}

#[test]
fn content_goes_with_the_last_holder() {
    let scratch = Scratch::new();
    let guest = scratch.guest();
    guest.write("file", "text");
    let node = guest.node("file").unwrap();
    guest.remove("file");
    guest.vfs.flush().unwrap();
    assert_eq!(guest.vfs.stat(&node).map(|stat| (stat.nlink, stat.size)), Ok((0, 4)));
    assert!(guest.vfs.path_of(&node).deleted);
    assert_eq!(guest.vfs.link(&guest.caller(), &node, &guest.at("again")), Err(Errno::ENOENT));
    drop(node);
    guest.vfs.flush().unwrap();
    assert_eq!(content_files(&scratch), 0);
}

#[test]
fn an_unnamed_file_can_be_named_unless_it_is_exclusive() {
    let scratch = Scratch::new();
    let guest = scratch.guest();
    let flags = OFlag::O_TMPFILE | OFlag::O_WRONLY;
    let (node, mut file) = guest.open(".", flags).unwrap();
    file.write_all(b"text").unwrap();
    guest.vfs.link(&guest.caller(), &node, &guest.at("named")).unwrap();
    let (exclusive, _) = guest.open(".", flags | OFlag::O_EXCL).unwrap();
    assert_eq!(guest.vfs.link(&guest.caller(), &exclusive, &guest.at("other")), Err(Errno::ENOENT));
    drop(guest);
    assert_eq!(scratch.guest().read("named").unwrap(), "text");
}

#[test]
fn copy_up_keeps_holes_numbers_and_times_and_is_no_change() {
    let scratch = Scratch::new();
    let sparse = fs::File::create(scratch.project.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 1 << 30).unwrap();
    sparse.set_len(2 << 30).unwrap();
    scratch.write("small", "text");
    let guest = scratch.guest();
    let node = guest.node("sparse").unwrap();
    let before = guest.vfs.stat(&node).unwrap();
    let (_, copy) = guest.open("sparse", OFlag::O_RDWR).unwrap();
    let after = guest.vfs.stat(&node).unwrap();
    assert_eq!((after.id(), after.size, after.mtime), (before.id(), before.size, before.mtime));
    assert!(node.is_stored() && copy.metadata().unwrap().blocks() < 1024);
    let mut middle = [0; 6];
    copy.read_exact_at(&mut middle, 1 << 30).unwrap();
    assert_eq!(&middle, b"middle");
    guest.remove("sparse");
    guest.write("small", "text");
    drop(guest);
    assert_eq!(scratch.status(), ["D sparse"]);
}

#[test]
fn a_running_program_cannot_be_written() {
    let scratch = Scratch::with(&[("program", "")]);
    let guest = scratch.guest();
    let denial = guest.node("program").unwrap().deny_write();
    assert_eq!(guest.open("program", OFlag::O_WRONLY).err(), Some(Errno::ETXTBSY));
    drop(denial);
    guest.write("program", "new");
}

#[test]
fn resolve_flags_confine_a_walk() {
    let scratch = Scratch::with(&[("d/file", "")]);
    let guest = scratch.guest();
    guest.symlink("/file", "d/absolute");
    guest.symlink("loop", "d/loop");
    let find = |path: &str, resolve| {
        let at = At { start: guest.node("d").unwrap(), path: path.as_bytes(), resolve };
        guest.vfs.lookup(&guest.caller(), &at, Follow::Yes)
    };
    assert_eq!(find("../d/file", Resolve::empty()), guest.node("d/file"));
    assert_eq!(find("../d/file", Resolve::BENEATH), Err(Errno::EXDEV));
    assert_eq!(find("absolute", Resolve::BENEATH), Err(Errno::EXDEV));
    assert_eq!(find("../../absolute", Resolve::IN_ROOT), guest.node("d/file"));
    assert_eq!(find("absolute", Resolve::NO_SYMLINKS), Err(Errno::ELOOP));
    assert_eq!(find("loop", Resolve::empty()), Err(Errno::ELOOP));
    assert_eq!(find(&"./".repeat(2048), Resolve::empty()), Err(Errno::ENAMETOOLONG));
}

#[test]
fn extended_attributes_last_and_only_the_users_are_committed() {
    as_each_user(|| {
        let scratch = Scratch::with(&[("file", "")]);
        let guest = scratch.guest();
        let (node, caller) = (guest.node("file").unwrap(), guest.caller());
        let set =
            |name: &str, mode| guest.vfs.set_xattr(&caller, &node, name.as_bytes(), b"v", mode);
        assert_eq!(set("user.a", XattrMode::Replace), Err(Errno::ENODATA));
        assert_eq!(set("user.a", XattrMode::Create), Ok(()));
        assert_eq!(set("user.a", XattrMode::Create), Err(Errno::EEXIST));
        assert_eq!(set("other.a", XattrMode::Any), Err(Errno::EOPNOTSUPP));
        assert_eq!(set("security.a", XattrMode::Any).is_ok(), guest.credentials.is_root());
        drop(guest);
        scratch.commit().unwrap();
        let guest = scratch.guest();
        let node = guest.node("file").unwrap();
        assert_eq!(guest.vfs.list_xattrs(&guest.caller(), &node).unwrap(), b"user.a\0");
        assert_eq!(guest.vfs.get_xattr(&guest.caller(), &node, b"user.a").unwrap(), b"v");
    });
}

#[test]
fn under_root_the_users_files_are_roots() {
    as_each_user(|| {
        let scratch = Scratch::with(&[("old", "")]);
        let real = scratch.project.metadata().map(|found| (found.uid(), found.gid())).unwrap();
        let mut view = View::new(&scratch.project);
        view.appear_as_root(real.0, real.1);
        let mut guest = scratch.guest_with(view);
        (guest.credentials.uid, guest.credentials.gid) = (0, 0);
        guest.write("new", "");
        let owners = |guest: &crate::fixture::Guest| {
            ["old", "new"].map(|name| guest.vfs.stat(&guest.node(name).unwrap()).unwrap().uid)
        };
        assert_eq!(owners(&guest), [0, 0]);
        drop(guest);
        assert_eq!(owners(&scratch.guest()), [real.0, real.0]);
    });
}

#[test]
fn depth_costs_no_stack_and_holds_back_only_what_is_too_deep() {
    let scratch = Scratch::new();
    let name = "d".repeat(200);
    let descend = |create: bool| {
        let mut guest = scratch.guest();
        for _ in 0..50_000 {
            create.then(|| guest.mkdir(&name));
            guest.cwd = guest.node(&name).unwrap();
        }
        guest
    };
    descend(true).write("bottom", "text");
    assert_eq!(scratch.commit().unwrap().remaining.len(), 1);
    assert!(scratch.project.join(&name).is_dir());
    assert_eq!(descend(false).read("bottom").unwrap(), "text");
    usrun_review::remove(&scratch.project).unwrap();
}

#[test]
fn threads_that_race_for_names_leave_a_consistent_tree() {
    let scratch = Scratch::with(&[("a/b/file", "old"), ("c/file", "old")]);
    let guest = scratch.guest();
    let work = |seed: usize| {
        let paths = ["a", "c", "a/b", "c/b", "a/c", "a/b/c", "c/file", "a/b/file", "a/file"];
        let (vfs, caller) = (&guest.vfs, guest.caller());
        for turn in 0..4000 {
            let dice = (turn * 2_654_435_761 + seed * 40_503) >> 7;
            let [one, other] = [dice / 8, dice / 128].map(|at| guest.at(paths[at % paths.len()]));
            let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_APPEND;
            let outcome = match dice % 8 {
                0 => vfs.mkdir(&caller, &one, 0o755),
                1 => vfs.rmdir(&caller, &one).map(drop),
                2 => vfs.unlink(&caller, &one).map(drop),
                3 => vfs.rename(&caller, &one, &other, Rename::Exchange).map(drop),
                4 => vfs.rename(&caller, &one, &other, Rename::Replace).map(drop),
                5 => vfs
                    .lookup(&caller, &one, Follow::No)
                    .and_then(|n| vfs.link(&caller, &n, &other)),
                6 => vfs.flush(),
                _ => vfs.open(&caller, &one, flags, 0o644).map(|opened| {
                    let Opened::File { fd, .. } = opened else { panic!("{opened:?}") };
                    let mut file = fs::File::from(fd);
                    file.read_to_end(&mut Vec::new()).and_then(|_| file.write_all(b"+")).unwrap();
                }),
            };
            assert!(!matches!(outcome, Err(Errno::EIO | Errno::ESTALE)));
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
    let live = crate::picture::Picture::of_guest(&guest);
    drop(guest);
    crate::picture::Picture::of_guest(&scratch.guest()).assert_is(&live, "the resumed overlay");
    scratch.commit().unwrap();
    crate::picture::Picture::of_host(&scratch.project).assert_is(&live, "the host");
}

#[test]
fn memory_is_bounded_and_comes_back() {
    let scratch = Scratch::new();
    let guest = scratch.guest();
    guest.vfs.limit_memory(1 << 20);
    let link = |number: usize| {
        guest.vfs.symlink(&guest.caller(), &[b'x'; 4000], &guest.at(&number.to_string()))
    };
    let made = (0..1000).take_while(|&number| link(number).is_ok()).count();
    assert!((150..262).contains(&made), "{made}");
    assert_eq!(link(made), Err(Errno::ENOSPC));
    let set = guest.vfs.set_xattr(&guest.caller(), &guest.cwd, b"user.a", b"", XattrMode::Any);
    assert_eq!(set, Err(Errno::ENOSPC));
    guest.remove("0");
    assert_eq!(link(made), Ok(()));
}

#[test]
fn the_journal_stays_short_during_a_run() {
    let scratch = Scratch::with(&[("moved", "host")]);
    let guest = scratch.guest();
    guest.rename("moved", "there");
    for _ in 0..1200 {
        let value = [0; 60_000];
        guest
            .vfs
            .set_xattr(&guest.caller(), &guest.cwd, b"user.a", &value, XattrMode::Any)
            .unwrap();
    }
    guest.write("late", "text");
    drop(guest);
    assert!(scratch.store.join("journal").metadata().unwrap().len() < 33 << 20);
    assert_eq!(scratch.status(), ["M ", "A late", "R moved there"]);
}
