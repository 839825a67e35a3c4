//! The user saves a file at each moment of a commit or an undo, or the undo folder decays.

use std::fs;
use std::io::Write;
use std::path::Path;

use usrun_review::{self as review, CommitOptions, Committed, Error, Progress};
use vfs::StoreError;

use crate::fixture::{Outcome, Scratch, as_each_user};
use crate::picture::Picture;

const EDIT: &str = "the user's edit";

/// An overlay with one of each kind of step.
fn prepared() -> Scratch {
    let files = ["changed", "deleted", "gone/deep/file", "moved", "retyped", "z"];
    let scratch = Scratch::with(&files.map(|path| (path, "old\n")));
    let guest = scratch.guest();
    ["deleted", "gone", "retyped"].iter().for_each(|path| guest.remove(path));
    for path in ["added", "changed", "made/file", "retyped/file", "z"] {
        guest.write(path, "the guest's\n");
    }
    guest.rename("moved", "there");
    scratch
}

fn commit(scratch: &Scratch, progress: &mut dyn FnMut(Progress)) -> Outcome<Committed> {
    let (undo, options) = (scratch.undo_folder("last"), CommitOptions::default());
    review::commit(&scratch.store, &scratch.view(), &undo, &options, progress)
        .map(|report| report.committed)
}

/// Ways to save a file, which fail where its folder is gone.
const SAVES: [fn(&Path) -> std::io::Result<()>; 2] = [
    |path| fs::File::options().create(true).append(true).open(path)?.write_all(EDIT.as_bytes()),
    |path| {
        let draft = path.with_file_name("draft");
        fs::write(&draft, EDIT)?;
        fs::rename(&draft, path).inspect_err(|_| fs::remove_file(&draft).unwrap())
    },
];

/// Saves each file in each way at each step of `work`, which gets a progress function.
fn save_everywhere(
    prepare: impl Fn() -> Scratch,
    work: impl Fn(&Scratch, &mut dyn FnMut(Progress)),
) {
    let paths = ["added", "changed", "deleted", "gone/deep/file", "gone/new", "made/file", "moved"];
    for (path, save) in paths.into_iter().flat_map(|path| SAVES.map(|save| (path, save))) {
        for moment in 1.. {
            let scratch = prepare();
            let mut saved = None;
            work(&scratch, &mut |progress| {
                if progress.done == moment {
                    saved = Some(save(&scratch.project.join(path)).is_ok());
                }
            });
            let Some(is_saved) = saved else { break };
            let text = scratch.read(path).unwrap_or_default();
            assert_eq!(text.contains(EDIT), is_saved, "{path} at step {moment}: {text:?}");
            let names = Picture::of_host(&scratch.project).0.into_keys();
            let litter: Vec<_> =
                names.filter(|it| it.to_string_lossy().contains(".usrun")).collect();
            assert!(litter.is_empty(), "{path} at step {moment}: {litter:?}");
        }
    }
}

#[test]
fn a_file_saved_during_a_commit_keeps_the_edit() {
    save_everywhere(prepared, |scratch, progress| match commit(scratch, progress) {
        Ok(_) => assert_eq!(scratch.read("z").unwrap(), "the guest's\n"),
        Err(Error::Conflicts(_)) => assert_eq!(scratch.read("z").unwrap(), "old\n"),
        Err(error) => panic!("{error}"),
    });
}

#[test]
fn a_file_saved_during_an_undo_keeps_the_edit() {
    let committed = || {
        let scratch = prepared();
        scratch.commit().unwrap();
        scratch
    };
    save_everywhere(committed, |scratch, progress| {
        review::undo(&scratch.undo_folder("last"), &scratch.store, None, progress).unwrap();
        assert_eq!(scratch.read("z").unwrap(), "old\n");
    });
}

#[test]
fn a_write_through_a_descriptor_from_before_the_swap_stops_the_commit() {
    let scratch = prepared();
    let mut file = fs::File::options().append(true).open(scratch.project.join("changed")).unwrap();
    let outcome = commit(&scratch, &mut |progress| {
        if progress.done == progress.total {
            file.write_all(EDIT.as_bytes()).unwrap();
        }
    });
    assert!(matches!(outcome, Err(Error::Conflicts(_))), "{outcome:?}");
    assert_eq!(scratch.read("changed").unwrap(), format!("old\n{EDIT}"));
}

#[test]
fn edits_on_both_sides_of_the_swap_are_all_kept() {
    let scratch = prepared();
    let outcome = commit(&scratch, &mut |progress| {
        if progress.done + 1 == progress.total {
            ["changed", "z"].iter().for_each(|path| scratch.write(path, EDIT));
        }
    });
    assert!(matches!(outcome, Err(Error::Conflicts(_))), "{outcome:?}");
    assert_eq!(["changed", "z"].map(|path| scratch.read(path).unwrap()), [EDIT; 2]);
    let picture = Picture::of_host(&scratch.project).0;
    let earlier = picture.iter().filter(|(path, _)| path.extension() == Some("earlier".as_ref()));
    assert_eq!(earlier.map(|(_, item)| &*item.data).collect::<Vec<_>>(), [r"old\n"]);
}

#[test]
fn an_undo_that_lacks_any_saved_file_changes_nothing() {
    let saved_files = |scratch: &Scratch| {
        let picture = Picture::of_host(&scratch.undo_folder("last")).0;
        let files = picture.into_iter().filter(|(_, item)| item.data.contains(r"\n"));
        let is_saved = |path: &std::path::PathBuf| {
            path.starts_with("old")
                || path.starts_with("before/content")
                || path.ends_with("journal")
        };
        files.map(|(path, _)| path).filter(is_saved).collect::<Vec<_>>()
    };
    as_each_user(|| {
        let scratch = prepared();
        scratch.commit().unwrap();
        let (after, aside) = (Picture::of_host(&scratch.project), scratch.top.join("aside"));
        let files = saved_files(&scratch);
        assert!(files.len() >= 10, "{files:?}");
        for name in files {
            let path = scratch.undo_folder("last").join(&name);
            fs::rename(&path, &aside).unwrap();
            for is_emptied in
                [false, true].into_iter().take(1 + usize::from(name.starts_with("old")))
            {
                if is_emptied {
                    fs::write(&path, "").unwrap();
                }
                let outcome = scratch.undo("last");
                let is_refused =
                    matches!(outcome, Err(Error::Store(StoreError::SavedFileLost { .. })));
                assert!(is_refused, "{name:?}: {outcome:?}");
                Picture::of_host(&scratch.project).assert_is(&after, "the host");
            }
            fs::rename(&aside, &path).unwrap();
        }
        scratch.undo("last").unwrap();
        assert_eq!(scratch.read("gone/deep/file").unwrap(), "old\n");
    });
}
