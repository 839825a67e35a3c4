//! Random sequences of calls give the same results and the same tree as Linux does.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::calls::{Call, call, check, open_folder};
use crate::fixture::{Scratch, User};
use crate::picture::Picture;

/// What the host's tree starts with stays readable, or an ordinary user's overlay could not be.
pub const READABLE_MODES: &[u32] = &[0o755, 0o700, 0o555, 0o777, 0o750];
const ALL_MODES: &[u32] =
    &[0o777, 0o777, 0o1777, 0o2777, 0o6777, 0o2767, 0o755, 0o700, 0o555, 0o666, 0o333, 0o070, 0];

/// Two projects with the same random tree.
pub fn twins(setup: &[Call]) -> [Scratch; 2] {
    [(); 2].map(|()| {
        let scratch = Scratch::new();
        fs::set_permissions(&scratch.project, fs::Permissions::from_mode(0o777)).unwrap();
        let top = open_folder(&scratch.project);
        setup.iter().for_each(|call| drop(call.natively(&top)));
        scratch
    })
}

fn compare(setup: &[Call], steps: &[(Call, u8)], users: &[User]) {
    let [native, sandboxed] = twins(setup);
    let before = Picture::of_host(&sandboxed.project);
    let top = open_folder(&native.project);
    let mut guest = sandboxed.guest();
    for (call, dice) in steps {
        // Whether others may link to a file is a setting of the host.
        let index =
            if matches!(call, Call::Link(..)) { 0 } else { usize::from(*dice) % users.len() };
        let user = users[index];
        let expected = user.act(|| call.natively(&top));
        assert_eq!(call.on_overlay(&guest, user), expected, "{call:?} as {user:?}");
        if *dice < 8 {
            drop(guest);
            guest = sandboxed.guest();
        }
    }
    let expected = Picture::of_host(&native.project);
    Picture::of_guest(&guest).assert_is(&expected, "the overlay");
    drop(guest);
    Picture::of_guest(&sandboxed.guest()).assert_is(&expected, "the resumed overlay");
    Picture::of_host(&sandboxed.project).assert_is(&before, "the host");
}

#[test]
fn random_calls_match_linux() {
    for user in User::all() {
        // Root's guest can be any user; another's is always that user.
        let others = [User { uid: 4001, gid: 4001 }, User { uid: 4002, gid: 4001 }];
        let users = if user.uid == 0 { vec![user, others[0], others[1]] } else { vec![user] };
        let values =
            (vec(call(READABLE_MODES), 0..80), vec((call(ALL_MODES), any::<u8>()), 0..120));
        user.act(|| check(200, values, |(setup, steps)| compare(&setup, &steps, &users)));
    }
}
