//! An overlay's journal, which the sentry writes and the runner reads. Whatever can be read must
//! be a tree, must mean the same once compacted, and must load and list.
//!
//! An input is one frame's payload, which gets a valid checksum. After a first byte of 255 it is
//! the file's own bytes instead, to reach the code for damage.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use nix::fcntl::OFlag;
use tempfile::TempDir;
use vfs::store::contents::{self, Contents};
use vfs::store::frames::Frames;
use vfs::store::journal::path_in;
use vfs::store::record::{JOURNAL_FORMAT, ROOT};
use vfs::store::snapshot::Snapshot;
use vfs::{At, Caller, Credentials, Follow, Kind, Node, Resolve, Vfs, View};

const RAW: u8 = 255;
/// A journal may name content files with any number. These exist.
const CONTENT_FILES: std::ops::Range<u64> = 2..8;
/// The guest sees nothing of the host but the empty folders above this path.
const PROJECT: &str = "/nonexistent-usrun-project";

pub fn check(input: &[u8]) -> bool {
    let store = TempDir::new().unwrap();
    let store = store.path();
    fs::create_dir(store.join(contents::FOLDER_NAME)).unwrap();
    let contents = Contents::open(store).unwrap();
    CONTENT_FILES.for_each(|number| _ = contents.create(number, OFlag::O_WRONLY).unwrap());
    let frames = match input {
        [RAW, bytes @ ..] => bytes.to_vec(),
        payload => {
            let mut frames = Frames::default();
            payload.iter().for_each(|byte| frames.push(byte));
            frames.take()
        }
    };
    fs::write(path_in(store), [JOURNAL_FORMAT.header(), frames].concat()).unwrap();

    let Ok(snapshot) = Snapshot::read(store, &contents) else {
        if let Ok(mut salvaged) = Snapshot::salvage(store) {
            salvaged.tidy(&contents).unwrap();
            assert_is_tree(&salvaged);
        }
        return false;
    };
    assert_is_tree(&snapshot);
    fs::write(path_in(store), snapshot.to_journal()).unwrap();
    assert_eq!(meaning(&Snapshot::read(store, &contents).unwrap()), meaning(&snapshot));
    if let Ok(vfs) = Vfs::load(store, View::new(PROJECT)) {
        as_root(|caller| visit(&vfs, caller, &vfs.root()));
    }
    snapshot.nodes.len() > 1
}

fn assert_is_tree(snapshot: &Snapshot) {
    let mut folders = BTreeSet::from([ROOT]);
    for (name, entry) in snapshot.nodes.values().flat_map(|node| &node.entries) {
        let is_special = matches!(&name[..], b"" | b"." | b"..");
        assert!(!is_special && !name.contains(&b'/') && !name.contains(&0), "{name:?}");
        if let Some(number) = entry.node {
            let is_folder = snapshot.nodes[&number].kind() == Kind::Directory;
            assert!(!is_folder || folders.insert(number), "folder {number} has two names");
        }
    }
    assert!(snapshot.content_in_use().all(|number| CONTENT_FILES.contains(&number)));
}

/// The snapshot in a form that does not depend on the order of hash tables.
fn meaning(snapshot: &Snapshot) -> BTreeSet<String> {
    let nodes = snapshot.nodes.iter().map(|node| format!("{node:?}"));
    let bases = snapshot.bases.iter().map(|base| format!("{base:?}"));
    let rest = format!("{:?} {:?}", snapshot.view, snapshot.notes);
    let mut all: BTreeSet<_> = nodes.chain(bases).chain([rest]).collect();
    snapshot.frozen.records(|record| _ = all.insert(format!("{record:?}")));
    all
}

fn as_root(work: impl FnOnce(&Caller)) {
    let credentials = Credentials { uid: 0, gid: 0, groups: [].into() };
    work(&Caller { credentials: &credentials, pid: 1, tid: 1, before_slow_work: &|| {} });
}

fn at<'a>(folder: &Node, path: &'a [u8]) -> At<'a> {
    At { start: folder.clone(), path, resolve: Resolve::empty() }
}

/// Asks about every file, as `ls -lR` would.
fn visit(vfs: &Vfs, caller: &Caller, folder: &Node) {
    for entry in vfs.list(caller, folder).iter().flat_map(|entries| entries.iter()) {
        if matches!(&*entry.name, b"." | b"..") {
            continue;
        }
        let Ok(node) = vfs.lookup(caller, &at(folder, &entry.name), Follow::No) else { continue };
        _ = (vfs.stat(&node), vfs.path_of(&node), vfs.read_link(caller, &node));
        if node.kind() == Kind::Directory {
            visit(vfs, caller, &node);
        }
    }
}

/// Has a guest write a journal in `store`.
fn work_in(store: &Path) {
    let vfs = Vfs::load(store, View::new(PROJECT)).unwrap();
    as_root(|caller| {
        let at = |path: &'static str| at(&vfs.root(), path.as_bytes());
        vfs.mkdir(caller, &at("a"), 0o755).unwrap();
        vfs.mkdir(caller, &at("a/b"), 0o700).unwrap();
        vfs.symlink(caller, b"b/file", &at("a/link")).unwrap();
        for path in ["a/b/file", "gone"] {
            vfs.open(caller, &at(path), OFlag::O_CREAT | OFlag::O_WRONLY, 0o644).unwrap();
        }
        let file = vfs.lookup(caller, &at("a/b/file"), Follow::No).unwrap();
        vfs.link(caller, &file, &at("second")).unwrap();
        vfs.chmod(caller, &file, 0o600).unwrap();
        vfs.unlink(caller, &at("gone")).unwrap();
    });
    vfs.flush().unwrap();
}

pub fn seeds() -> Vec<Vec<u8>> {
    let fresh = TempDir::new().unwrap();
    work_in(fresh.path());
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../runner/review/tests/fixtures");
    let mut seeds = Vec::new();
    for store in [fresh.path(), &fixtures.join("store-1"), &fixtures.join("store-2")] {
        let mut payloads = Vec::new();
        let append = |payload: &[u8]| {
            payloads.extend_from_slice(payload);
            Some(())
        };
        JOURNAL_FORMAT.read(&path_in(store), 0, append).unwrap();
        let file = fs::read(path_in(store)).unwrap();
        seeds.extend([payloads, [&[RAW], &file[JOURNAL_FORMAT.header().len()..]].concat()]);
    }
    seeds
}
