//! Damage inside a journal is reported, deletes nothing, and costs only its own frames.

use std::fs;

use usrun_review::{self as review, Error, Overlay};
use vfs::{StoreError, Vfs, View};

use crate::fixture::{Guest, Scratch};
use crate::picture::Picture;

const HEADER_LENGTH: usize = 12;

fn with_files(count: usize) -> (Scratch, Vec<u8>) {
    let scratch = Scratch::new();
    let guest = scratch.guest();
    (0..count).for_each(|number| guest.write(&format!("f{number}"), number.to_string()));
    drop(guest);
    let journal = fs::read(scratch.store.join("journal")).unwrap();
    (scratch, journal)
}

fn assert_refused(scratch: &Scratch, journal: &[u8], what: &str) {
    let view = View::new(&scratch.project);
    fs::write(scratch.store.join("journal"), journal).unwrap();
    let before = Picture::of_host(&scratch.store);
    let loaded = Vfs::load(&scratch.store, view.clone()).err();
    assert!(matches!(loaded, Some(StoreError::JournalDamaged { .. })), "{what}: {loaded:?}");
    let outcomes = [
        Overlay::open(&scratch.store, &view).err(),
        review::compact(&scratch.store, &view, None).err(),
        scratch.commit().err(),
    ];
    for error in outcomes {
        assert!(matches!(error, Some(Error::Store(StoreError::JournalDamaged { .. }))), "{what}");
    }
    Picture::of_host(&scratch.store).assert_is(&before, what);
}

#[test]
fn a_wrong_byte_anywhere_is_reported_and_deletes_nothing() {
    let (scratch, journal) = with_files(3);
    for at in HEADER_LENGTH..journal.len() {
        let mut damaged = journal.clone();
        damaged[at] = if journal[at] == 0xa5 { 1 } else { 0xa5 };
        assert_refused(&scratch, &damaged, &format!("byte {at} of {}", journal.len()));
    }
}

#[test]
fn a_lost_or_repeated_block_is_reported() {
    let (scratch, journal) = with_files(100);
    let (start, rest) = journal.split_at(2048);
    assert_refused(&scratch, &[start, &[0; 4096], &rest[4096..]].concat(), "zeros");
    assert_refused(&scratch, &[start, &rest[509..]].concat(), "a gap");
    assert_refused(&scratch, &[start, &start[2048 - 1021..], rest].concat(), "a repeat");
}

#[test]
fn content_outlives_a_missing_journal() {
    let (scratch, _) = with_files(3);
    fs::remove_file(scratch.store.join("journal")).unwrap();
    let loaded = Vfs::load(&scratch.store, View::new(&scratch.project)).err();
    assert!(matches!(loaded, Some(StoreError::Damaged { .. })));
    assert_eq!(scratch.store.join("content").read_dir().unwrap().count(), 3);
}

#[test]
fn salvage_takes_what_lies_on_both_sides_of_the_damage() {
    let (scratch, mut journal) = with_files(100);
    let middle = journal.len() / 2;
    // The first is in the view's frame.
    [40, middle].into_iter().for_each(|at| journal[at] ^= 0xff);
    fs::write(scratch.store.join("journal"), journal).unwrap();
    let (view, copy) = (View::new(&scratch.project), scratch.top.join("copy"));
    let unnamed = review::salvage(&scratch.store, &view, &copy).unwrap();
    Overlay::open(&copy, &view).unwrap();
    let guest = Guest::new(&copy, view);
    let lost: Vec<String> = (0..100)
        .map(|number| number.to_string())
        .filter(|text| guest.read(&format!("f{text}")).as_ref() != Ok(text))
        .collect();
    assert_eq!(lost.len(), 1);
    assert_eq!(unnamed.iter().map(|it| fs::read_to_string(it).unwrap()).collect::<Vec<_>>(), lost);
}
