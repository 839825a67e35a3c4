//! Git's part of a commit: which repositories cross, and what that means for each difference.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, join, split};

use super::checkouts::note_switch;
pub use super::crossing::Context;
use super::crossing::{Crossing, Plan};
use super::export::{Export, to_note};
use super::found::{Found, Part, Presence, Repositories};
use super::inspect::Reader;
use super::install::{Content, Edit, Installation, Installer};
use super::scratch::Scratch;
use super::undo::Crossed;
use super::writer::{Versions, Writer, watched};
use super::{Failure, Outcome, Remark, RemarkKind, unless_fatal, usage, worktree_dir};
use crate::compare::{Difference, position};
use crate::{Conflict, Result};

/// What a commit does with a difference, whatever the user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It goes as a file.
    Taken,
    /// Its meaning has reached the host, and the overlay forgets it.
    Crossed,
    /// It has reached a new branch, and the overlay keeps it too.
    Copied,
    /// It means nothing, and the overlay forgets it.
    Dropped,
    Stays,
}

#[derive(Default)]
pub struct Landing {
    pub verdicts: FxHashMap<Box<[u8]>, Verdict>,
    pub remarks: Vec<Remark>,
    pub conflicts: Vec<Conflict>,
    /// Named paths that matched something inside a commit or an index.
    pub released: Vec<PathBuf>,
    /// The configs with settings that wait to be named.
    pub held_configs: Vec<PathBuf>,
    /// The git folders that the overlay keeps whole, each with its new note if it has crossed.
    pub kept: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// Differences that bring work trees along with their branches.
    pub followed: Vec<Difference>,
    /// The guest's own differences at those paths, where the overlay must keep them.
    pub covered: Vec<Difference>,
    /// Paths that are no conflict, although the host has changed them.
    pub ahead: BTreeSet<Box<[u8]>>,
    /// The new repositories, which need the folders above them.
    pub created: Vec<Vec<u8>>,
    pub installations: Vec<Installation>,
    pub crossed: Vec<Crossed>,
    /// It holds the new files' data.
    _scratch: Option<Scratch>,
}

/// A repository that is to cross.
struct Candidate<'a> {
    found: &'a Found,
    export: Export<'a>,
    /// It crosses only if a path that the user named turns out to lie in its commits.
    is_tentative: bool,
}

/// Prepares all, and takes git's locks through `installer`. Nothing else is written to the host.
pub fn prepare(
    context: Context,
    repositories: &Repositories,
    mut installer: Option<&mut Installer>,
) -> Result<Landing> {
    let reader = Reader::new(context.overlay, context.differences, repositories);
    let mut landing = Landing::default();
    let is_branch = context.request.options.branch.is_some();
    let (mut candidates, mut others) = (Vec::new(), Vec::new());
    for found in &repositories.all {
        if is_branch && !(found.is_projects && found.presence == Presence::Shared) {
            landing.keep(context, found);
            if found.members.iter().any(|&(index, _)| (context.is_asked)(index)) {
                let text = "--branch takes only the project's own repository";
                others.push(Remark::new(&found.git_dir, RemarkKind::Notice, text));
            }
        } else if !found.can_cross() {
            landing.refuse_unfit(context, found);
        } else {
            candidates.extend(landing.consider(context, found, &reader)?);
        }
    }
    if is_branch && candidates.is_empty() {
        let reason =
            landing.remarks.pop().map_or("it is no git repository".to_owned(), |it| it.text);
        let project = as_bytes(&context.overlay.view.project);
        return Err(Failure::Refused(reason).into_error("make a branch in", project));
    }
    if !candidates.is_empty() {
        let attempt = || cross(context, &candidates, &reader);
        let crossed = match &mut installer {
            Some(installer) => installer.retry(attempt)?,
            None => attempt()?.0,
        };
        for (candidate, outcome) in candidates.iter().zip(crossed) {
            match outcome {
                Err(reason) if is_branch => {
                    return Err(Failure::Refused(reason)
                        .into_error("make a branch in", &candidate.found.git_dir));
                }
                Err(_) if candidate.is_tentative => landing.keep(context, candidate.found),
                Err(reason) => landing.refuse(context, candidate.found, &reason),
                Ok(None) => landing.keep(context, candidate.found),
                Ok(Some(prepared)) => landing.accept(context, candidate.found, prepared),
            }
        }
    }
    landing.remarks.append(&mut others);
    let switch = note_switch(&context.overlay.view, context.request.options);
    landing.remarks.extend(switch.filter(|it| !is_branch && !landing.remarks.contains(it)));
    landing.installations = installer.map(Installer::take_prepared).unwrap_or_default();
    drop(candidates);
    landing._scratch = reader.into_scratch();
    Ok(landing)
}

struct Prepared {
    plan: Plan,
    followed: Vec<Difference>,
}

/// For each candidate: why it was refused, or else its plan unless it was not asked for after all.
type Crossings = Vec<std::result::Result<Option<Prepared>, String>>;

/// One attempt, against the host's repositories as they are now.
fn cross(
    context: Context,
    candidates: &[Candidate],
    reader: &Reader,
) -> Result<(Crossings, Vec<Installation>)> {
    let refuse_all =
        |reason: String| Ok((candidates.iter().map(|_| Err(reason.clone())).collect(), Vec::new()));
    let versions_of = |found: &Found| match found.presence {
        Presence::Shared => Versions::of(&found.git_dir),
        _ => Ok(Versions::default()),
    };
    let versions: Vec<Outcome<Versions>> =
        candidates.iter().map(|it| versions_of(it.found)).collect();
    let shared = candidates.iter().filter(|it| it.found.presence == Presence::Shared);
    let shared: Vec<&Path> = shared.map(|it| as_path(&it.found.git_dir)).collect();
    let start = || {
        Ok((
            Writer::start(
                reader.launcher()?,
                reader.scratch()?,
                Some(&context.overlay.contents.path),
                &shared,
            )?,
            reader.scratch()?,
        ))
    };
    let (writer, scratch) = match unless_fatal(start())? {
        Ok(started) => started,
        Err(reason) => return refuse_all(reason),
    };
    let (mut plans, mut gitlinks) = (Vec::new(), BTreeSet::new());
    for (Candidate { found, export, is_tentative }, versions) in candidates.iter().zip(versions) {
        let run = |versions| {
            Ok((
                Crossing::open(context, found, export, scratch, &writer, &gitlinks)?.run()?,
                versions,
            ))
        };
        let outcome = unless_fatal(versions.and_then(run))?;
        gitlinks.extend(outcome.iter().flat_map(|(plan, _)| plan.gitlinks.iter().cloned()));
        plans.push(
            outcome
                .map(|it| Some(it).filter(|(plan, _)| !is_tentative || !plan.released.is_empty())),
        );
    }
    let accepted = || plans.iter().flatten().flatten().map(|(plan, _)| plan);
    let is_written = !context.is_rehearsal && accepted().all(|plan| plan.conflicts.is_empty());
    let places: Vec<Vec<u8>> =
        accepted().flat_map(|plan| plan.followed.iter().chain([&plan.at])).cloned().collect();
    let mut written = match is_written.then(|| unless_fatal(writer.finish(&places))).transpose()? {
        Some(Err(reason)) => return refuse_all(reason),
        written => written.and_then(std::result::Result::ok),
    };

    let (mut crossings, mut installations) = (Vec::new(), Vec::new());
    for (Candidate { found, .. }, outcome) in candidates.iter().zip(plans) {
        let prepare = |(mut plan, versions): (Plan, Versions)| {
            let mut followed = Vec::new();
            if let Some(written) = &mut written {
                let edits = written.edits(&plan.at, &found.git_dir);
                installations.push(installation(context, found, &mut plan, edits, versions));
                let paths: BTreeSet<&[u8]> = plan
                    .followed
                    .iter()
                    .flat_map(|path| as_path(path).ancestors().map(as_bytes))
                    .collect();
                followed.extend(written.differences.extract_if(.., |it| paths.contains(&*it.path)));
            }
            Prepared { plan, followed }
        };
        crossings.push(outcome.map(|accepted| accepted.map(prepare)));
    }
    Ok((crossings, installations))
}

/// The folders that the commit makes whole: a new repository, or else its new worktrees' records.
fn new_folders(found: &Found, plan: &Plan) -> Vec<Vec<u8>> {
    let record =
        |name: &bstr::BString| as_bytes(&worktree_dir(as_path(&found.git_dir), name)).to_vec();
    match found.presence {
        Presence::New => vec![found.git_dir.clone()],
        _ => plan.new_worktrees.iter().map(record).collect(),
    }
}

fn installation(
    context: Context,
    found: &Found,
    plan: &mut Plan,
    mut edits: Vec<Edit>,
    versions: Versions,
) -> Installation {
    let trees = new_folders(found, plan);
    edits.append(&mut plan.edits);
    // No file of the commit can be put in a folder that is not there yet.
    for &(index, _) in found
        .members
        .iter()
        .filter(|&&(index, part)| is_file_part(part) && (context.is_asked)(index))
    {
        let Difference { path, new: Some(file), .. } = &context.differences[index] else {
            continue;
        };
        let content = match (&file.data, &file.target) {
            (Some(data), _) => {
                Content::File(context.overlay.path_of(data), file.stat.permissions() & 0o777)
            }
            (_, Some(target)) => Content::Symlink(target.to_vec()),
            _ => continue,
        };
        if trees.iter().any(|tree| below(path, tree).is_some()) {
            edits.push(Edit { path: path.to_vec(), content: Some(content) });
        }
    }
    if found.presence == Presence::New {
        // What is held back lands in these later.
        let folders = [&b"hooks"[..], b"info"].map(|name| join(&found.git_dir, name));
        let is_folder = |path: &Vec<u8>| !edits.iter().any(|edit| edit.path == *path);
        let missing: Vec<Vec<u8>> = folders.into_iter().filter(is_folder).collect();
        edits.extend(missing.into_iter().map(|path| Edit { path, content: Some(Content::Folder) }));
    }
    let mut watched = watched(&found.git_dir, plan.crossed.tops.keys(), &edits);
    watched.retain(|path| !trees.iter().any(|tree| below(path, tree).is_some()));
    let installation = Installation::new(&found.git_dir, edits, trees, watched, versions);
    plan.crossed.created = installation.homes();
    installation
}

/// Whether such a difference crosses as a file, if at all.
fn is_file_part(part: Part) -> bool {
    matches!(part, Part::Hook | Part::Setting | Part::Unknown)
}

impl Landing {
    fn decide(
        &mut self,
        context: Context,
        indexes: impl IntoIterator<Item = usize>,
        verdict: Verdict,
    ) {
        self.verdicts.extend(
            indexes.into_iter().map(|index| (context.differences[index].path.clone(), verdict)),
        );
    }

    fn decide_state(&mut self, context: Context, found: &Found, verdict: Verdict) {
        let state = found.members.iter().filter(|(_, part)| !is_file_part(*part));
        self.decide(context, state.map(|&(index, _)| index), verdict);
    }

    /// Leaves a repository in the overlay as it is.
    fn keep(&mut self, context: Context, found: &Found) {
        self.decide_state(context, found, Verdict::Stays);
        self.decide(context, found.pointers(), Verdict::Stays);
        if found.presence == Presence::Shared {
            self.kept.push((found.git_dir.clone(), None));
        } else {
            self.decide(context, found.members.iter().map(|&(index, _)| index), Verdict::Stays);
        }
    }

    fn refuse(&mut self, context: Context, found: &Found, reason: &str) {
        self.keep(context, found);
        self.remarks.push(Remark::new(
            &found.git_dir,
            RemarkKind::Blocked,
            format!("git's part stays in the overlay: {reason}"),
        ));
    }

    /// A folder that cannot cross as git goes as files, if the user names it exactly.
    fn refuse_unfit(&mut self, context: Context, found: &Found) {
        let bases = &context.overlay.snapshot.bases;
        let since =
            as_path(&found.git_dir).ancestors().find_map(|above| bases.get(as_bytes(above)));
        let is_used = || {
            since.is_some_and(|base| {
                usage::is_used_since(&found.git_dir, base.identity.ctime, |_, _| false)
            })
        };
        let text = match (found.presence, context.request.is_named(&found.git_dir)) {
            (Presence::Removed, true) if is_used() => {
                "the guest removed it, but you have used it since, so it stays"
            }
            (_, true) => return,
            (Presence::Removed, false) => {
                "the guest removed it; it stays until you name this folder"
            }
            _ => {
                "it is no whole repository, or you have files in its place; it stays behind until you name this folder"
            }
        };
        self.keep(context, found);
        if found.members.iter().any(|&(index, _)| (context.is_asked)(index)) {
            self.remarks.push(Remark::new(&found.git_dir, RemarkKind::Blocked, text));
        }
    }

    /// Settles a repository that needs no writer, and returns any other.
    fn consider<'a>(
        &mut self,
        context: Context,
        found: &'a Found,
        reader: &'a Reader,
    ) -> Result<Option<Candidate<'a>>> {
        let Context { overlay, differences, request, is_asked, .. } = context;
        let (is_new, is_branch) =
            (found.presence == Presence::New, request.options.branch.is_some());
        let is_in_project = overlay.is_in_project(found);
        let is_asked = is_branch
            || found
                .members
                .iter()
                .any(|&(index, part)| is_asked(index) && (is_new || !is_file_part(part)))
            || found.pointer.is_some_and(is_asked)
            || !is_new
                && (found.pointers().any(is_asked)
                    || is_in_project && request.covers(&found.git_dir));
        if !is_branch && !found.may_have_news(overlay, differences) {
            self.forget(context, found);
            return Ok(None);
        } else if !is_asked && (is_new || !is_in_project) || is_new && context.is_rehearsal {
            self.keep(context, found);
            return Ok(None);
        }
        let must_look =
            is_branch || found.may_have_reverted(overlay) || found.may_be_linked(differences);
        match unless_fatal(reader.read(found))? {
            Err(reason) if is_asked => self.refuse(context, found, &reason),
            Ok(it) if !must_look && !it.has_news() && it.base.settings == it.guest.settings => {
                self.forget(context, found)
            }
            Ok(export) if is_asked || request.names_held_path() => {
                return Ok(Some(Candidate { found, export, is_tentative: !is_asked }));
            }
            _ => self.keep(context, found),
        }
        Ok(None)
    }

    /// The guest has changed nothing that means anything to git.
    fn forget(&mut self, context: Context, found: &Found) {
        self.decide_state(context, found, Verdict::Dropped);
        if self.must_stay_whole(context, found) {
            self.kept.push((found.git_dir.clone(), None));
        }
    }

    /// Whether the guest must go on seeing its own repository, even when all of it has crossed.
    fn must_stay_whole(&self, context: Context, found: &Found) -> bool {
        let is_inside =
            |path: &[u8]| path != found.git_dir && below(&found.git_dir, path).is_some();
        found.is_isolated(context.overlay)
            || self.kept.iter().any(|(git_dir, _)| is_inside(git_dir))
    }

    fn accept(
        &mut self,
        context: Context,
        found: &Found,
        Prepared { mut plan, followed }: Prepared,
    ) {
        let Context { differences, request, .. } = context;
        let has_rest = plan.is_partial || plan.is_config_held;
        self.remarks.append(&mut plan.remarks);
        self.conflicts.append(&mut plan.conflicts);
        self.released.append(&mut plan.released);
        self.followed.extend(followed);
        if request.options.branch.is_some() {
            self.accept_branch(context, found, &plan, has_rest);
            self.crossed.push(plan.crossed);
            return;
        }

        // What is kept whole needs no verdicts to stay, unless the guest made its folder.
        let is_in_place = found.folder.as_ref().is_some_and(|folder| folder.is_at(&found.git_dir));
        let stays = plan.is_partial || has_rest && !is_in_place;
        self.decide_state(context, found, if stays { Verdict::Stays } else { Verdict::Crossed });
        self.created.extend((found.presence == Presence::New).then(|| found.git_dir.clone()));
        let config = join(&found.git_dir, b"config");
        let verdict = if plan.is_config_held || stays && !is_in_place {
            Verdict::Stays
        } else {
            Verdict::Crossed
        };
        self.decide(context, position(differences, &config), verdict);
        self.held_configs.extend(plan.is_config_held.then(|| as_path(&config).to_owned()));
        let trees = new_folders(found, &plan);
        for &(index, _) in found.members.iter().filter(|(_, part)| is_file_part(*part)) {
            let Difference { path, new, .. } = &differences[index];
            let has_place = |tree: &Vec<u8>| below(path, tree).is_some();
            let is_plain =
                new.as_ref().is_some_and(|it| matches!(it.kind(), Kind::File | Kind::Symlink));
            if trees.iter().any(has_place) {
                let is_placed = (context.is_asked)(index) && is_plain;
                self.decide(
                    context,
                    [index],
                    if is_placed { Verdict::Crossed } else { Verdict::Stays },
                );
            }
        }
        self.decide(context, found.pointer, Verdict::Taken);
        for (name, worktree) in &found.worktrees {
            let verdict =
                if plan.new_worktrees.contains(name) { Verdict::Taken } else { Verdict::Stays };
            self.decide(context, worktree.pointer, verdict);
        }
        self.decide(context, plan.finished.iter().copied(), Verdict::Taken);
        // A guest that is resumed needs the files of the commit that it has checked out.
        let verdict = if has_rest { Verdict::Stays } else { Verdict::Dropped };
        self.decide(context, plan.committed_elsewhere.iter().copied(), verdict);
        self.ahead.extend(plan.ahead.iter().map(|&index| differences[index].path.clone()));
        self.decide(context, plan.superseded.iter().copied(), Verdict::Crossed);
        self.decide(context, plan.withheld.iter().copied(), Verdict::Stays);
        if has_rest || self.must_stay_whole(context, found) {
            if has_rest && !plan.committed_elsewhere.is_empty() {
                plan.note.checkouts = std::mem::take(&mut plan.base_checkouts);
            }
            self.kept.push((found.git_dir.clone(), Some(to_note(&plan.note))));
        }
        self.crossed.push(plan.crossed);
    }

    /// The overlay ends if the new branch has all of it, and else stays whole.
    fn accept_branch(&mut self, context: Context, found: &Found, plan: &Plan, has_rest: bool) {
        let differences = context.differences;
        let mut is_safe = vec![false; differences.len()];
        let state =
            found.members.iter().filter(|(_, part)| !is_file_part(*part)).map(|&(index, _)| index);
        state
            .chain(plan.committed_elsewhere.iter().copied())
            .for_each(|index| is_safe[index] = true);
        let listed = || (0..differences.len()).filter(|&index| !differences[index].private);
        if has_rest || listed().any(|index| !is_safe[index]) {
            self.decide(context, listed(), Verdict::Stays);
            self.decide(context, listed().filter(|&index| is_safe[index]), Verdict::Copied);
            if has_rest {
                self.decide_state(context, found, Verdict::Stays);
            }
            self.kept.push((found.git_dir.clone(), None));
        } else {
            self.decide(context, listed(), Verdict::Crossed);
        }
    }

    /// Puts what git has checked out among the `differences`, in place of the guest's own.
    pub fn merge_followed(&mut self, differences: &mut Vec<Difference>) {
        let is_landing =
            |verdicts: &FxHashMap<_, _>, it: &Difference| !verdicts.contains_key(&it.path);
        let needed: BTreeSet<Box<[u8]>> = (differences
            .iter()
            .filter(|it| it.new.is_some() && is_landing(&self.verdicts, it)))
        .flat_map(|it| as_path(split(&it.path).0).ancestors().map(|above| as_bytes(above).into()))
        .collect();
        let mut followed = std::mem::take(&mut self.followed);
        followed.retain(|it| !(it.removes_folder() && needed.contains(&it.path)));
        let paths: BTreeSet<&[u8]> = followed.iter().map(|it| &*it.path).collect();
        self.covered = differences.extract_if(.., |it| paths.contains(&*it.path)).collect();
        self.covered
            .retain(|it| self.verdicts.get(&it.path) == Some(&Verdict::Stays) && !it.adds_folder());
        self.verdicts.extend(followed.iter().map(|it| (it.path.clone(), Verdict::Taken)));
        differences.extend(followed);
        differences.sort_by(|one, other| vfs::bytes_path::tree_order(&one.path, &other.path));
    }

    /// The repositories that were looked at.
    pub fn git_dirs(&self) -> impl Iterator<Item = &Path> {
        self.crossed.iter().map(|crossed| as_path(&crossed.git_dir))
    }

    /// Whether the host changes.
    pub fn has_edits(&self) -> bool {
        self.installations.iter().any(|installation| !installation.is_empty())
    }
}
