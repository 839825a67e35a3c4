//! Turning the differences that a commit takes into renames.
//!
//! A new tree is built whole and renamed in once, and a removed one is renamed out once. No file
//! is changed in place: its other hard links may lie outside the project.

use std::os::fd::AsFd;
use std::path::Path;

use rustc_hash::FxHashSet;

use super::log::{FolderChange, FolderStatus, Move, Plan, Step, TempFile};
use super::select::Selection;
use crate::compare::{Comparison, Difference, position};
use crate::guest_file::{GuestFile, SETID_BITS, changed_xattrs, may_give_away, value_to_land};
use crate::{Overlay, Result, files};
use vfs::bytes_path::{as_bytes, below, split, tree_order};
use vfs::{Kind, Stat, Time, host};

/// Up to this many files are synced one by one.
const SMALL_COMMIT: usize = 64;

/// One file to make before anything is swapped.
pub struct Build<'a> {
    pub path: Vec<u8>,
    /// Its path until the swap.
    pub staged_at: Vec<u8>,
    pub source: Source<'a>,
}

pub struct Source<'a> {
    pub file: &'a GuestFile,
    /// The host file that it replaces.
    pub replaces: Option<&'a Stat>,
    /// Text to write in place of its own.
    pub merged: Option<&'a [u8]>,
    /// Whether it can be its origin under a new name, rather than a copy.
    pub is_moved: bool,
}

pub fn plan<'a>(
    overlay: &Overlay,
    store: &Path,
    comparison: &'a Comparison,
    selection: &'a Selection,
) -> Result<(Plan, Vec<Build<'a>>)> {
    let token = Plan::token_at(Time::now());
    let mut plan = Plan { store: as_bytes(store).to_vec(), token, ..Plan::default() };
    let mut builds = Vec::new();
    let differences = &comparison.differences;

    for (index, difference) in differences.iter().enumerate().filter(|(at, _)| selection.takes(*at))
    {
        let path = &*difference.path;
        if let (Some(old), Some(new)) = (&difference.old, &difference.new)
            && (old.stat.kind(), new.kind()) == (Kind::Directory, Kind::Directory)
        {
            plan.folders.push(folder_change(overlay, path, &old.stat, new));
            continue;
        }
        if plan.steps.last().is_none_or(|step| below(path, &step.path).is_none()) {
            let (has_old, has_new) = (difference.old.is_some(), difference.new.is_some());
            plan.steps.push(Step { path: path.to_vec(), has_old, has_new });
        }
        if let Some(file) = &difference.new {
            let merged = selection.merged.get(&index).map(Vec::as_slice);
            let is_moved = merged.is_none() && can_move(overlay, comparison, selection, file);
            let replaces = difference.old.as_ref().map(|old| &old.stat);
            builds.push(build(&plan, path, Source { file, replaces, merged, is_moved }));
        }
    }
    plan.moves = moves(&plan, differences, &builds);
    add_locked_folders(&mut plan)?;
    plan.is_small = builds.len().max(plan.steps.len()) <= SMALL_COMMIT;
    Ok((plan, builds))
}

/// A file to build at or below the plan's last step.
fn build<'a>(plan: &Plan, path: &[u8], source: Source<'a>) -> Build<'a> {
    let step = plan.steps.len() - 1;
    let suffix = &path[plan.steps[step].path.len()..];
    Build {
        path: path.to_vec(),
        staged_at: [&plan.temp_path(step, TempFile::New), suffix].concat(),
        source,
    }
}

/// A hard link to the origin is right unless the origin stays on as another file.
fn can_move(
    overlay: &Overlay,
    comparison: &Comparison,
    selection: &Selection,
    file: &GuestFile,
) -> bool {
    let Some(origin) = file.origin_path().filter(|_| file.pristine) else { return false };
    file.kind() != Kind::Directory
        && file.stat.mode & SETID_BITS == 0
        && below(origin, as_bytes(&overlay.view.project)).is_some()
        && !comparison.kept_equal.contains(origin)
        && position(&comparison.differences, origin).is_none_or(|index| selection.takes(index))
}

fn moves(plan: &Plan, differences: &[Difference], builds: &[Build]) -> Vec<Move> {
    let mut seen = FxHashSet::default();
    let moved = builds.iter().filter_map(|build| {
        let Source { file, is_moved: true, .. } = build.source else { return None };
        let origin = file.origin_path().filter(|&origin| seen.insert(origin))?;
        position(differences, origin)?;
        let (step, suffix) = plan.step_at(origin)?;
        Some(Move { step, suffix: suffix.to_vec(), to: build.path.clone() })
    });
    moved.collect()
}

fn folder_change(overlay: &Overlay, path: &[u8], old: &Stat, new: &GuestFile) -> FolderChange {
    let mut before = status_of(old);
    let mut after = FolderStatus { mode: new.stat.permissions(), ..before.clone() };
    if may_give_away() {
        after.owner = (new.stat.uid, new.stat.gid);
    }
    for (name, value) in overlay.node(new).into_iter().flat_map(changed_xattrs) {
        let now =
            host::open(path, host::FOLDER_READ).and_then(|at| host::get_xattr(at.as_fd(), name));
        let now = now.ok();
        after.xattrs.push((name.to_vec(), value_to_land(name, value, now.as_deref(), after.mode)));
        before.xattrs.push((name.to_vec(), now));
    }
    FolderChange { path: path.to_vec(), before, after }
}

fn status_of(folder: &Stat) -> FolderStatus {
    FolderStatus { mode: folder.permissions(), owner: (folder.uid, folder.gid), xattrs: Vec::new() }
}

/// Lists the read-only folders that steps happen in, so that their modes can be put back.
fn add_locked_folders(plan: &mut Plan) -> Result<()> {
    let mut seen: FxHashSet<Vec<u8>> = plan.folders.iter().map(|each| each.path.clone()).collect();
    for step in &plan.steps {
        let path = split(&step.path).0;
        if seen.insert(path.to_vec())
            && let Some(found) = files::stat(path)?.filter(files::is_locked)
        {
            let (before, after) = (status_of(&found), status_of(&found));
            plan.folders.push(FolderChange { path: path.to_vec(), before, after });
        }
    }
    plan.folders.sort_by(|one, other| tree_order(&one.path, &other.path));
    Ok(())
}
