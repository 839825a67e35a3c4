//! After random changes, a commit leaves what Linux would have, and an undo what was there.

use proptest::collection::vec;
use proptest::prelude::*;
use usrun_review::{self as review, CommitOptions};

use crate::calls::{Call, call, check, open_folder};
use crate::fixture::{Scratch, User};
use crate::like_linux::{READABLE_MODES, twins};
use crate::picture::Picture;

/// Makes the same calls natively and on an overlay. Returns the overlay's project and the result.
fn run(setup: &[Call], calls: &[Call]) -> (Scratch, Picture) {
    let [native, sandboxed] = twins(setup);
    let (top, guest) = (open_folder(&native.project), sandboxed.guest());
    for call in calls {
        assert_eq!(call.on_overlay(&guest, User::current()), call.natively(&top));
    }
    drop(guest);
    (sandboxed, Picture::of_host(&native.project))
}

fn trees_and_changes() -> impl Strategy<Value = (Vec<Call>, Vec<Call>)> {
    (vec(call(READABLE_MODES), 0..100), vec(call(READABLE_MODES), 0..100))
}

#[test]
fn commit_gives_the_native_result_and_undo_the_start() {
    let test = |((setup, calls), compact): ((Vec<Call>, Vec<Call>), bool)| {
        let (scratch, expected) = run(&setup, &calls);
        let start = Picture::of_host(&scratch.project);
        if compact {
            review::compact(&scratch.store, &scratch.view(), None).unwrap();
        }
        let status = scratch.status();
        assert_eq!(scratch.commit().unwrap().remaining.len(), 0);
        Picture::of_host(&scratch.project).assert_is(&expected, "the host after the commit");
        Picture::of_guest(&scratch.guest()).assert_is(&expected, "the overlay after the commit");
        assert_eq!(scratch.changes().len(), 0);
        if scratch.undo_folder("last").exists() {
            scratch.undo("last").unwrap();
            Picture::of_host(&scratch.project).assert_is(&start, "the host after the undo");
            Picture::of_guest(&scratch.guest()).assert_is(&expected, "the overlay after the undo");
            assert_eq!(scratch.status(), status);
            scratch.commit().unwrap();
            Picture::of_host(&scratch.project).assert_is(&expected, "the host after a new commit");
        }
    };
    for user in User::all() {
        user.act(|| check(60, (trees_and_changes(), any::<bool>()), test));
    }
}

#[test]
fn committing_in_parts_loses_nothing() {
    let test = |((setup, calls), picks): ((Vec<Call>, Vec<Call>), Vec<prop::sample::Index>)| {
        let (scratch, expected) = run(&setup, &calls);
        // Names of one file that go in different commits become files of their own.
        let expected = expected.without_links();
        for (round, pick) in picks.iter().enumerate() {
            let changes = scratch.changes();
            if changes.is_empty() {
                break;
            }
            let options = CommitOptions {
                paths: vec![pick.get(&changes).path.clone()],
                ..Default::default()
            };
            assert!(!scratch.commit_with(&round.to_string(), &options).unwrap().applied.is_empty());
            Picture::of_guest(&scratch.guest()).without_links().assert_is(&expected, "the overlay");
        }
        scratch.commit().unwrap();
        Picture::of_host(&scratch.project).without_links().assert_is(&expected, "the host");
    };
    for user in User::all() {
        user.act(|| {
            check(40, (trees_and_changes(), vec(any::<prop::sample::Index>(), 1..4)), test)
        });
    }
}
