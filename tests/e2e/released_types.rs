//! The types that `usrun` re-exports from its other crates, used as the last release allowed.
//!
//! cargo-semver-checks does not follow a re-export into another crate. None of these types is
//! `non_exhaustive`, so a new variant or field breaks programs, and this file with them.
//! `scripts/test-compatibility` also runs it against that release.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use usrun::{
    Change, ChangeKind, Committed, Conflict, Hold, Kind, Mark, Progress, ReviewError, Version,
};

/// The variants in a list, which compiles only if they are all that there are.
macro_rules! every {
    ($type:ident: $($variant:ident)*) => {{
        let _ = |value: $type| match value { $($type::$variant)|* => () };
        [$($type::$variant),*]
    }};
}

#[test]
fn reasons_and_kinds_keep_their_variants_and_names() {
    let holds = every!(Hold: OutsideProject GitHook GitCommandSetting Policy AgentSettings
        EditorSettings Envrc HomeSettings HiddenPath Hidden Device TooDeep);
    assert_eq!(
        holds.map(Hold::name).join(" "),
        "outside-project git-hook git-setting policy agent-settings editor-settings envrc \
         home-settings hidden-path hidden device too-deep"
    );
    assert!(BTreeSet::from(holds).into_iter().eq(holds));
    assert_eq!(holds.into_iter().filter(|hold| !hold.can_be_released()).count(), 3);

    let marks =
        every!(Mark: SymlinkLeavesProject CiWorkflow InstallScript BuildScript ProgramOnPath);
    assert_eq!(
        marks.map(Mark::name).join(" "),
        "symlink-leaves-project ci-workflow install-script build-script program-on-path"
    );

    let kinds = every!(Kind: File Directory Symlink Fifo Socket CharDevice BlockDevice);
    assert!(HashSet::from(kinds).iter().all(|&kind| Kind::of_mode(kind.mode_bits()) == Some(kind)));
}

#[allow(dead_code, reason = "it only has to compile")]
fn take_apart(committed: &Committed, progress: Progress, error: ReviewError) {
    let Committed { applied, merged, remaining } = committed.clone();
    let _: (Vec<PathBuf>, Vec<Change>, Committed) = (merged, remaining, Committed::default());
    for change in applied {
        let _: (PathBuf, Option<Arc<Path>>) = (change.path, change.git_dir);
        let _: [bool; 3] = [change.content_changed, change.in_project, change.implied];
        let _ =
            (change.hold.map(|hold| hold.to_string()), change.mark.map(|mark| mark.to_string()));
        for Version { kind, mode, size, target } in change.old.into_iter().chain(change.new) {
            let _: (Kind, u32, u64, Option<PathBuf>) = (kind, mode, size, target);
        }
        match change.kind {
            ChangeKind::Added | ChangeKind::Modified => {}
            ChangeKind::Deleted | ChangeKind::TypeChanged => {}
            ChangeKind::Renamed { from } => drop::<PathBuf>(from),
        }
    }
    let Progress { done, total } = progress;
    let _: [u64; 2] = [done, total];
    let _: &(dyn std::error::Error + Send + Sync) = &error;
    match error {
        ReviewError::Store(_) | ReviewError::NothingToUndo => {}
        ReviewError::Io { action, path, source } => {
            let _: (&'static str, PathBuf, std::io::Error) = (action, path, source);
        }
        ReviewError::Conflicts(conflicts) => {
            for Conflict { path, reason } in conflicts {
                let _: (PathBuf, String) = (path, reason.to_string());
            }
        }
        ReviewError::NoSuchChange(path) | ReviewError::StoreInUse(path) => drop::<PathBuf>(path),
        ReviewError::EditedSince(paths) => drop::<Vec<PathBuf>>(paths),
    }
}
