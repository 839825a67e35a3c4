//! Deciding which differences a commit takes, and settling conflicts. Nothing is written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::CommitOptions;
use crate::compare::{Comparison, Difference, descendants, position};
use crate::git::{objects, refs};
use crate::guard::Inspector;
use crate::guest_file::Data;
use crate::{Change, ChangeKind, Conflict, ConflictReason, Error, Hold, Overlay, Result, moved};
use vfs::bytes_path::{as_bytes, as_path, below, join, names, split};
use vfs::store::record::MAX_MERGE_SIZE;
use vfs::{Kind, Time, view};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It stays in the overlay, and nothing that needs it can be taken.
    Held,
    /// It stays in the overlay unless something that is taken needs it.
    Left,
    Taken,
    /// The host keeps its own file, and the overlay forgets the change.
    Dropped,
}

pub struct Selection {
    fates: Vec<Fate>,
    /// The text to write where both sides' edits were merged.
    pub merged: FxHashMap<usize, Vec<u8>>,
    /// For each git folder, the user's commits that need a ref to outlive a forced commit.
    pub rescued: BTreeMap<Vec<u8>, BTreeSet<Vec<u8>>>,
}

impl Selection {
    pub fn takes(&self, difference: usize) -> bool {
        self.fates[difference] == Fate::Taken
    }

    pub fn leaves(&self, difference: usize) -> bool {
        matches!(self.fates[difference], Fate::Held | Fate::Left)
    }
}

struct Selector<'a> {
    overlay: &'a Overlay,
    differences: &'a [Difference],
    changes: &'a [Change],
    /// For each half of a rename, the other half.
    partners: FxHashMap<usize, usize>,
    selection: Selection,
}

pub fn select(
    overlay: &Overlay,
    comparison: &Comparison,
    changes: &[Change],
    options: &CommitOptions,
) -> Result<Selection> {
    let differences = &comparison.differences;
    let renames = changes.iter().filter_map(|each| Some((each.difference, each.renamed_from?)));
    let mut selector = Selector {
        overlay,
        differences,
        changes,
        partners: renames.flat_map(|(to, from)| [(to, from), (from, to)]).collect(),
        selection: Selection {
            fates: vec![Fate::Held; differences.len()],
            merged: FxHashMap::default(),
            rescued: BTreeMap::new(),
        },
    };
    selector.take_asked(options)?;
    selector.take_needed();
    selector.leave_impossible();
    let carried = moved::carried(differences, |index| selector.selection.takes(index));
    let mut conflicts = selector.settle_conflicts(&carried, options.force);
    conflicts.extend(selector.spare_objects(&carried, options.force));
    // The overlay that remains cannot hold these, so they stop a commit of any part.
    let lost = comparison.lost.iter().filter(|_| !options.force);
    conflicts.extend(
        lost.map(|path| Conflict {
            path: as_path(path).to_owned(),
            reason: ConflictReason::Removed,
        }),
    );
    if !conflicts.is_empty() {
        conflicts.sort_by(|one, other| one.path.cmp(&other.path));
        conflicts.dedup();
        return Err(Error::Conflicts(conflicts));
    }
    selector.leave_impossible();
    Ok(selector.selection)
}

impl Selector<'_> {
    fn fate(&self, index: usize) -> Fate {
        self.selection.fates[index]
    }

    /// Sets the fate of a difference, and of the other half of its rename.
    fn decide(&mut self, index: usize, fate: Fate) {
        self.selection.fates[index] = fate;
        if let Some(&partner) = self.partners.get(&index) {
            self.selection.fates[partner] = fate;
        }
    }

    fn take_asked(&mut self, options: &CommitOptions) -> Result<()> {
        let inspector = Inspector::new(self.overlay, &options.guard);
        // A path is taken as it stands too: the host may have a symlink where the guest has not.
        let spellings = |path: &Path| {
            let resolved = path.parent().zip(path.file_name());
            let resolved = resolved.map(|(parent, name)| view::resolve(parent).join(name));
            [path.components().collect(), resolved.unwrap_or_else(|| view::resolve(path))]
        };
        let named: FxHashMap<_, _> = (options.paths.iter())
            .flat_map(|path| spellings(path).map(|spelling| (spelling, path)))
            .collect();
        let mut matched = FxHashSet::default();
        let mut git_dirs = FxHashSet::default();

        for change in self.changes {
            let from = match &change.kind {
                ChangeKind::Renamed { from } => Some(from.as_path()),
                _ => None,
            };
            let paths = from.into_iter().chain([&*change.path]).filter(|_| !named.is_empty());
            let names: Vec<&Path> =
                paths.flat_map(Path::ancestors).filter(|at| named.contains_key(*at)).collect();
            matched.extend(names.iter().map(|name| named[*name]));
            // Naming the project, or `.git`, is not naming the hook in it.
            let releases = |name: &&Path| {
                *name == change.path
                    || (change.hold == Some(Hold::OutsideProject) && change.path.starts_with(name))
                    || (change.hold == Some(Hold::OutsideProject) && !change.in_project)
                    || inspector.hold_of_folder(as_bytes(name)).is_some()
                    || (change.git_dir.is_some() && name.ends_with("hooks"))
            };
            let is_held = change.hold.is_some_and(|hold| {
                !hold.can_be_released() || !(options.all || names.iter().any(releases))
            });
            let fate = match (is_held, named.is_empty() || !names.is_empty()) {
                (true, _) => Fate::Held,
                (false, true) => Fate::Taken,
                (false, false) => Fate::Left,
            };
            // `--all` with paths releases only what they name.
            let fate = if fate == Fate::Left && change.hold.is_some() { Fate::Held } else { fate };
            git_dirs.extend(change.git_dir.as_ref().filter(|_| fate == Fate::Taken));
            self.decide(change.difference, fate);
        }
        for change in self.changes {
            if change.git_dir.as_ref().is_some_and(|git_dir| git_dirs.contains(git_dir))
                && (change.hold.is_none() || change.hold == Some(Hold::OutsideProject))
            {
                self.decide(change.difference, Fate::Taken);
            }
        }
        match options.paths.iter().find(|path| !matched.contains(path)) {
            Some(unmatched) => Err(Error::NoSuchChange(unmatched.clone())),
            None => Ok(()),
        }
    }

    /// The difference that makes the folder in which the one at `index` puts a file.
    fn new_folder_above(&self, index: usize) -> Option<usize> {
        let difference = &self.differences[index];
        let above = position(self.differences, split(&difference.path).0)?;
        (difference.new.is_some() && self.differences[above].adds_folder()).then_some(above)
    }

    /// Takes the new folders above what is taken, and the removals below it.
    fn take_needed(&mut self) {
        let mut pending: Vec<usize> =
            (0..self.differences.len()).filter(|&index| self.selection.takes(index)).collect();
        while let Some(index) = pending.pop() {
            let is_replaced =
                self.differences[index].removes_folder() && self.differences[index].new.is_some();
            let below = is_replaced.then(|| descendants(self.differences, index));
            let above = self.new_folder_above(index);
            for needed in below.into_iter().flatten().chain(above) {
                // An empty folder runs nothing, so it goes with a file that was released.
                let difference = &self.differences[needed];
                let is_mere_folder =
                    Some(needed) == above && difference.barred.is_none() && !difference.private;
                if self.fate(needed) == Fate::Left
                    || (self.fate(needed) == Fate::Held && is_mere_folder)
                {
                    self.decide(needed, Fate::Taken);
                    pending.extend([needed].iter().chain(self.partners.get(&needed)));
                }
            }
        }
    }

    /// Leaves what needs something that is not taken.
    fn leave_impossible(&mut self) {
        let count = self.differences.len();
        loop {
            let mut changed = false;
            let mut refuse = |this: &mut Self, index, fate| {
                this.decide(index, fate);
                changed = true;
            };
            for index in (0..count).rev() {
                if !self.selection.takes(index) || !self.differences[index].removes_folder() {
                    continue;
                }
                let below = || descendants(self.differences, index).map(|below| self.fate(below));
                if below().any(|fate| matches!(fate, Fate::Held | Fate::Left)) {
                    refuse(self, index, Fate::Held);
                } else if below().any(|fate| fate == Fate::Dropped) {
                    refuse(self, index, Fate::Dropped);
                }
            }
            for index in 0..count {
                if self.selection.takes(index)
                    && self.new_folder_above(index).is_some_and(|at| !self.selection.takes(at))
                {
                    refuse(self, index, Fate::Held);
                }
            }
            if !changed {
                return;
            }
        }
    }

    fn settle_conflicts(&mut self, carried: &FxHashSet<usize>, force: bool) -> Vec<Conflict> {
        let mut conflicts = Vec::new();
        let mut forced_git_dirs = BTreeSet::new();
        for change in self.changes {
            for index in change.renamed_from.into_iter().chain([change.difference]) {
                let difference = &self.differences[index];
                let stands = self.selection.takes(index) && !carried.contains(&index);
                let Some(reason) = difference.conflict.filter(|_| stands) else { continue };
                let git = change.git_dir.as_deref().map(as_bytes);
                let is_settled = match git
                    .and_then(|git| Some((git, below(&difference.path, git)?)))
                {
                    Some((_, relative)) if refs::is_scratch(relative) => true,
                    Some((_, relative)) if refs::is_object(relative) => {
                        self.selection.fates[index] =
                            if difference.old.is_some() { Fate::Dropped } else { Fate::Taken };
                        true
                    }
                    // Refs in this binary format cannot be rescued, so they are never forced.
                    Some((_, relative)) if names(relative).any(|name| name == b"reftable") => false,
                    Some((_, b"config")) if self.merge(index, change.difference) => true,
                    Some((git, _)) => {
                        forced_git_dirs.extend(force.then_some(git));
                        force
                    }
                    None => self.merge(index, change.difference) || force,
                };
                if !is_settled {
                    conflicts.push(Conflict { path: as_path(&difference.path).to_owned(), reason });
                }
            }
        }
        forced_git_dirs.into_iter().for_each(|git_dir| self.rescue_commits(git_dir));
        conflicts
    }

    /// Deletes no object of a repository that the user has worked in since the guest first did.
    /// The removal of such a repository is a conflict.
    fn spare_objects(&mut self, carried: &FxHashSet<usize>, force: bool) -> Vec<Conflict> {
        let mut deletions: BTreeMap<&[u8], Vec<usize>> = BTreeMap::new();
        for (index, difference) in self.differences.iter().enumerate() {
            if difference.new.is_none()
                && self.selection.takes(index)
                && !carried.contains(&index)
                && let Some(repository) = objects::repository_storing(&difference.path)
            {
                deletions.entry(repository).or_default().push(index);
            }
        }
        let mut conflicts = Vec::new();
        for (repository, deleted) in deletions {
            // One without a base went with a folder above it, and is judged as any moved file.
            let base = self.overlay.snapshot.bases.get(repository);
            let is_used = |time: Time| objects::is_used_since(repository, time, |_, _| false);
            if !base.is_some_and(|base| is_used(base.identity.ctime)) {
                continue;
            }
            if !self.is_removed(repository) {
                deleted.into_iter().for_each(|index| self.selection.fates[index] = Fate::Dropped);
            } else if force {
                self.rescue_commits(repository);
            } else {
                let path = as_path(repository).to_owned();
                conflicts.push(Conflict { path, reason: ConflictReason::Changed });
            }
        }
        conflicts
    }

    fn is_removed(&self, git_dir: &[u8]) -> bool {
        let head = position(self.differences, &join(git_dir, b"HEAD"));
        head.is_some_and(|head| self.differences[head].new.is_none())
    }

    /// Merges the host's edits at `edited` into the new text at `target`, if that is clean.
    fn merge(&mut self, edited: usize, target: usize) -> bool {
        let (overlay, host) = (self.overlay, &self.differences[edited]);
        let text = |data: &Data| {
            overlay.read_data(data, MAX_MERGE_SIZE).ok()?.filter(|text| !text.contains(&0))
        };
        let merged = (|| {
            (host.conflict == Some(ConflictReason::Changed) && !host.lacks_base).then_some(())?;
            let base = text(&Data::Stored(overlay.base(&host.path)?.saved?))?;
            let guests = text(self.differences[target].new.as_ref()?.data.as_ref()?)?;
            diffy::merge_bytes(&base, &text(&Data::Host(host.path.clone().into()))?, &guests).ok()
        })();
        merged.map(|text| self.selection.merged.insert(target, text)).is_some()
    }

    /// Makes sure that forcing a git folder loses no commit of the user's: no object is deleted,
    /// and whatever an overwritten ref or reflog named gets a ref of its own.
    fn rescue_commits(&mut self, git_dir: &[u8]) {
        let is_removed = self.is_removed(git_dir);
        for (index, difference) in self.differences.iter().enumerate() {
            let relative = below(&difference.path, git_dir).filter(|_| self.selection.takes(index));
            let Some(relative) = relative else { continue };
            let holds_objects = names(relative).any(|name| name == b"objects");
            let holds_refs = names(relative).next_back() == Some(b"refs");
            if is_removed || (difference.new.is_none() && (holds_objects || holds_refs)) {
                self.selection.fates[index] = Fate::Dropped;
            } else if difference.conflict.is_some()
                && difference.old_kind() != Some(Kind::Directory)
            {
                let (repository, relative) = refs::repository_of(&difference.path, git_dir);
                let tips = refs::host_tips(self.overlay, repository, relative);
                self.selection.rescued.entry(repository.to_vec()).or_default().extend(tips);
            }
        }
    }
}
