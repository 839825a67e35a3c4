//! The journal's format: an old one stays readable, a newer one is refused, and none can do harm.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use usrun_review::{self as review, Guard, Overlay};
use vfs::{StoreError, Vfs, View};

use crate::calls::{call, check};
use crate::fixture::{Guest, Scratch, User};
use crate::like_linux::{READABLE_MODES, twins};

fn version_1() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-1")
}

#[test]
fn version_1_is_read() {
    let scratch = Scratch::new();
    // Its project is on no host, so only what the store holds can be read.
    let view = review::claimed_view(&version_1()).unwrap().unwrap();
    review::fork(&version_1(), &view, &scratch.store).unwrap();
    assert_eq!(view.project, Path::new("/tmp/usrun-format-1/project"));
    let guest = Guest::new(&scratch.store, view);
    assert_eq!(guest.names("."), ["changed", "new"]);
    assert_eq!(guest.read("changed").unwrap(), "new\n");
    assert_eq!(guest.read("new/link").unwrap(), "text\n");
    assert_eq!(guest.vfs.stat(&guest.node("new").unwrap()).unwrap().mode, 0o40750);
    let file = guest.node("new/file").unwrap();
    assert_eq!(guest.vfs.get_xattr(&guest.caller(), &file, b"user.note").unwrap(), b"kept");
}

#[test]
fn version_2_is_read_and_keeps_its_image() {
    let scratch = Scratch::new();
    let version_2 = version_1().with_file_name("store-2");
    let view = review::claimed_view(&version_2).unwrap().unwrap();
    review::fork(&version_2, &view, &scratch.store).unwrap();
    let overlay = Overlay::open(&scratch.store, &scratch.view()).unwrap();
    assert_eq!(overlay.view().image(), Some(Path::new("/tmp/usrun-format-2/image")));
    assert_eq!(overlay.read_file(Path::new("/etc/new"), 100).unwrap().unwrap(), b"inside\n");
    let error = Vfs::load(&scratch.store, View::new(&scratch.project)).err().unwrap();
    assert!(matches!(error, StoreError::OtherImage { .. }));
}

#[test]
fn a_newer_or_foreign_journal_is_refused_and_left_alone() {
    let scratch = Scratch::new();
    scratch.guest().write("file", "work");
    let path = scratch.store.join("journal");
    let load_with = |at: usize, byte| {
        let mut journal = fs::read(&path).unwrap();
        journal[at] = byte;
        fs::write(&path, &journal).unwrap();
        let error = Vfs::load(&scratch.store, View::new(&scratch.project)).err().unwrap();
        assert_eq!(fs::read(&path).unwrap(), journal);
        assert_eq!(scratch.store.join("content").read_dir().unwrap().count(), 1);
        error
    };
    assert!(matches!(load_with(8, 4), StoreError::NewerFormat { found: 4, known: 3, .. }));
    assert!(matches!(load_with(0, b'x'), StoreError::Damaged { .. }));
}

/// The payloads of a journal's frames.
fn frames(journal: &[u8]) -> Vec<Vec<u8>> {
    let mut rest = &journal[12..];
    let next = || {
        let length = u32::from_le_bytes(*rest.first_chunk()?);
        let payload;
        (payload, rest) = rest[8..].split_at(length as usize);
        Some(payload.to_vec())
    };
    std::iter::from_fn(next).collect()
}

fn seal(payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).unwrap().to_le_bytes();
    let checksum = crc32fast::hash(&[&length, payload].concat());
    [&length, &checksum.to_le_bytes(), payload].concat()
}

/// Changes bytes and reorders frames, with the checksums made right, as a faulty sentry might.
#[test]
fn a_mangled_journal_gives_an_error_or_a_tree() {
    let byte = prop_oneof![0..12u8, any::<u8>()];
    let faults =
        vec((any::<[prop::sample::Index; 2]>(), proptest::option::weighted(0.8, byte)), 1..4);
    let calls = || vec(call(READABLE_MODES), 20..50);
    check(40, (calls(), calls(), vec(faults, 25)), |(setup, calls, rounds)| {
        let [scratch, _] = twins(&setup);
        let guest = scratch.guest();
        guest.mkdir("first");
        calls.iter().for_each(|call| drop(call.on_overlay(&guest, User::current())));
        drop(guest);
        let (journal, copy) =
            (fs::read(scratch.store.join("journal")).unwrap(), scratch.top.join("copy"));
        for faults in rounds {
            let mut frames = frames(&journal);
            // The view stays, which keeps all that follows inside the scratch folder.
            let changes = &mut frames[1..];
            for ([one, other], byte) in faults {
                match byte {
                    Some(byte) => *other.get_mut(one.get_mut::<Vec<u8>>(changes)) = byte,
                    None => changes.swap(one.index(changes.len()), other.index(changes.len())),
                }
            }
            review::remove(&copy).unwrap();
            review::fork(&scratch.store, &scratch.view(), &copy).unwrap();
            let mangled: Vec<u8> = frames.iter().flat_map(|payload| seal(payload)).collect();
            fs::write(copy.join("journal"), [&journal[..12], &mangled].concat()).unwrap();

            let reviewed = Overlay::open(&copy, &scratch.view())
                .map(|overlay| drop(overlay.changes(&Guard::default())));
            let loaded = Vfs::load(&copy, View::new(&scratch.project));
            assert_eq!(reviewed.is_ok(), loaded.is_ok());
            let Ok(vfs) = loaded else { continue };
            let credentials = User::current().credentials();
            let mut guest = Guest { cwd: vfs.root(), vfs: vfs.into(), credentials };
            if let Ok(project) = guest.node(scratch.project.to_str().unwrap()) {
                guest.cwd = project;
                calls.iter().for_each(|call| drop(call.on_overlay(&guest, User::current())));
            }
        }
    });
}

#[test]
fn version_3_is_read_with_its_frozen_files() {
    let scratch = Scratch::new();
    let version_3 = version_1().with_file_name("store-3");
    let view = review::claimed_view(&version_3).unwrap().unwrap();
    review::fork(&version_3, &view, &scratch.store).unwrap();
    // The host has none of the project, and the one committed file is no change any more.
    let changes = scratch.changes().into_iter().filter(|change| !change.implied);
    assert_eq!(changes.map(|change| change.path).collect::<Vec<_>>(), [view.project.join("left")]);
    let snapshot = vfs::store::snapshot::Snapshot::salvage(&scratch.store).unwrap();
    assert!(snapshot.frozen.covers(b"/tmp/usrun-format-3/db", b"head"));
    assert_eq!(&*snapshot.notes[&b"/tmp/usrun-format-3/db"[..]], b"a note");
    let guest = Guest::new(&scratch.store, view);
    assert_eq!(guest.names("."), ["committed", "frozen", "left", "link"]);
    assert_eq!(["committed", "link"].map(|it| guest.read(it).unwrap()), ["new\n", "old\n"]);
    let file = guest.node("frozen").unwrap();
    assert_eq!(guest.vfs.get_xattr(&guest.caller(), &file, b"user.note").unwrap(), b"kept");
}
