//! Deciding which differences a commit takes, and settling conflicts. Nothing is written.

use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::compare::{Comparison, Difference, descendants, position};
use crate::git::found::Repositories;
use crate::git::land::{Landing, Verdict};
use crate::guest_file::Data;
use crate::request::Request;
use crate::{Change, ChangeKind, Conflict, ConflictReason, Error, Hold, Overlay, Result, moved};
use vfs::bytes_path::{as_bytes, as_path, split};
use vfs::store::record::MAX_MERGE_SIZE;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Disposition {
    /// It stays in the overlay, and nothing that needs it can be taken.
    Held,
    /// It stays in the overlay unless something that is taken needs it.
    Left,
    Taken,
    /// The host keeps its own file, and the overlay forgets the change.
    Dropped,
    /// Likewise, but what the change means has reached the host.
    Crossed,
    /// What it means has reached the host, and it stays in the overlay too.
    Copied,
}

pub struct Selection {
    dispositions: Vec<Disposition>,
    /// The text to write where both sides' edits were merged.
    pub merged: FxHashMap<usize, Vec<u8>>,
    pub conflicts: Vec<Conflict>,
}

impl Selection {
    pub fn takes(&self, difference: usize) -> bool {
        self.dispositions[difference] == Disposition::Taken
    }

    /// Whether the host gets it, as a file or by its meaning.
    pub fn applies(&self, difference: usize) -> bool {
        matches!(
            self.dispositions[difference],
            Disposition::Taken | Disposition::Crossed | Disposition::Copied
        )
    }

    pub fn leaves(&self, difference: usize) -> bool {
        matches!(
            self.dispositions[difference],
            Disposition::Held | Disposition::Left | Disposition::Copied
        )
    }
}

pub struct Selector<'a> {
    overlay: &'a Overlay,
    differences: &'a [Difference],
    changes: &'a [Change],
    /// For each half of a rename, the other half.
    partners: FxHashMap<usize, usize>,
    selection: Selection,
    /// The named paths that lie at or above a change.
    matched: FxHashSet<&'a Path>,
}

impl<'a> Selector<'a> {
    /// Starts from what the user asked for.
    pub fn new(
        overlay: &'a Overlay,
        differences: &'a [Difference],
        changes: &'a [Change],
        request: &Request<'a>,
    ) -> Self {
        let renames = changes.iter().filter_map(|each| Some((each.difference, each.renamed_from?)));
        let partners = renames.flat_map(|(to, from)| [(to, from), (from, to)]).collect();
        let (merged, conflicts, matched) = Default::default();
        let selection = Selection {
            dispositions: vec![Disposition::Held; differences.len()],
            merged,
            conflicts,
        };
        let mut selector = Selector { overlay, differences, changes, partners, selection, matched };
        selector.take_asked(request);
        selector
    }

    pub fn is_asked(&self, difference: usize) -> bool {
        self.selection.takes(difference)
    }

    /// Adds what git's part has decided, and settles the rest.
    pub fn finish(
        mut self,
        comparison: &Comparison,
        repositories: &Repositories,
        landing: &Landing,
        request: &Request,
    ) -> Result<Selection> {
        let force = request.options.force;
        // A named path may lie only in a commit, or be a repository in which only a ref is gone.
        let in_git = landing.released.iter().map(|path| &**path).chain(landing.git_dirs());
        let in_git: Vec<&Path> =
            in_git.flat_map(|path| request.names(path)).map(|(_, given)| given).collect();
        let is_matched = |path: &Path| self.matched.contains(path) || in_git.contains(&path);
        if let Some(unmatched) = request.options.paths.iter().find(|path| !is_matched(path)) {
            return Err(Error::NoSuchChange(unmatched.clone()));
        }
        self.take_verdicts(repositories, landing);
        self.take_needed();
        self.leave_impossible();
        let mut settled = moved::carried(self.differences, |index| self.selection.takes(index));
        settled.extend(landing.ahead.iter().filter_map(|path| position(self.differences, path)));
        let mut conflicts = self.settle_conflicts(&settled, force);
        conflicts.extend_from_slice(&landing.conflicts);
        // The overlay that remains cannot hold these, so they stop a commit of any part.
        let lost = comparison.lost.iter().filter(|path| !force && !repositories.contains(path));
        let removed = |path: &[u8]| Conflict {
            path: as_path(path).to_owned(),
            reason: ConflictReason::Removed,
        };
        conflicts.extend(lost.map(|path| removed(path)));
        conflicts.sort_by(|one, other| one.path.cmp(&other.path));
        conflicts.dedup_by(|one, other| one.path == other.path);
        self.leave_impossible();
        Ok(Selection { conflicts, ..self.selection })
    }

    fn disposition(&self, index: usize) -> Disposition {
        self.selection.dispositions[index]
    }

    /// Sets the disposition of a difference, and of the other half of its rename.
    fn decide(&mut self, index: usize, disposition: Disposition) {
        self.selection.dispositions[index] = disposition;
        if let Some(&partner) = self.partners.get(&index) {
            self.selection.dispositions[partner] = disposition;
        }
    }

    fn take_asked(&mut self, request: &Request<'a>) {
        let (options, inspector) = (request.options, &request.inspector);
        for change in self.changes {
            let from = match &change.kind {
                ChangeKind::Renamed { from } => Some(from.as_path()),
                _ => None,
            };
            let paths = from.into_iter().chain([&*change.path]);
            let (names, given): (Vec<&Path>, Vec<&Path>) =
                paths.flat_map(|path| request.names(path)).unzip();
            self.matched.extend(given);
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
            let disposition = match (is_held, options.paths.is_empty() || !names.is_empty()) {
                (true, _) => Disposition::Held,
                (false, true) => Disposition::Taken,
                (false, false) => Disposition::Left,
            };
            // `--all` with paths releases only what they name.
            let disposition = if disposition == Disposition::Left && change.hold.is_some() {
                Disposition::Held
            } else {
                disposition
            };
            self.decide(change.difference, disposition);
        }
    }

    fn take_verdicts(&mut self, repositories: &Repositories, landing: &Landing) {
        for (path, verdict) in &landing.verdicts {
            let Some(index) = position(self.differences, path) else { continue };
            self.selection.dispositions[index] = match verdict {
                Verdict::Taken if self.differences[index].barred.is_none() => Disposition::Taken,
                Verdict::Crossed => Disposition::Crossed,
                Verdict::Copied => Disposition::Copied,
                Verdict::Dropped => Disposition::Dropped,
                Verdict::Taken | Verdict::Stays => Disposition::Held,
            };
        }
        for git_dir in &landing.created {
            let above = position(self.differences, split(git_dir).0);
            if let Some(above) =
                above.filter(|&at| self.is_mere_folder(at) && repositories.owner(at).is_none())
            {
                self.decide(above, Disposition::Taken);
            }
        }
    }

    /// An empty folder runs nothing, so it goes with what needs it, even if it is held.
    fn is_mere_folder(&self, index: usize) -> bool {
        let difference = &self.differences[index];
        difference.adds_folder() && difference.barred.is_none() && !difference.private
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
                let is_free = match self.disposition(needed) {
                    Disposition::Left | Disposition::Dropped | Disposition::Crossed => true,
                    Disposition::Held => Some(needed) == above && self.is_mere_folder(needed),
                    Disposition::Taken | Disposition::Copied => false,
                };
                if is_free {
                    self.decide(needed, Disposition::Taken);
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
            let mut refuse = |this: &mut Self, index, disposition| {
                this.decide(index, disposition);
                changed = true;
            };
            for index in (0..count).rev() {
                if !self.selection.takes(index) || !self.differences[index].removes_folder() {
                    continue;
                }
                let below =
                    || descendants(self.differences, index).map(|below| self.disposition(below));
                if below()
                    .any(|disposition| matches!(disposition, Disposition::Held | Disposition::Left))
                {
                    refuse(self, index, Disposition::Held);
                } else if below().any(|disposition| disposition != Disposition::Taken) {
                    refuse(self, index, Disposition::Dropped);
                }
            }
            for index in 0..count {
                if self.selection.takes(index)
                    && self.new_folder_above(index).is_some_and(|at| !self.selection.takes(at))
                {
                    refuse(self, index, Disposition::Held);
                }
            }
            if !changed {
                return;
            }
        }
    }

    fn settle_conflicts(&mut self, settled: &FxHashSet<usize>, force: bool) -> Vec<Conflict> {
        let mut conflicts = Vec::new();
        for change in self.changes {
            for index in change.renamed_from.into_iter().chain([change.difference]) {
                let difference = &self.differences[index];
                let stands = self.selection.takes(index) && !settled.contains(&index);
                let Some(reason) = difference.conflict.filter(|_| stands) else { continue };
                if !self.merge(index, change.difference) && !force {
                    conflicts.push(Conflict { path: as_path(&difference.path).to_owned(), reason });
                }
            }
        }
        conflicts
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
            let hosts = text(&Data::Host(host.path.clone().into()))?;
            let merge = similar::TextMerge::from_lines(&base[..], &hosts[..], &guests[..]);
            let mut merged = Vec::new();
            (!merge.is_conflicted() && merge.to_writer(&mut merged).is_ok()).then_some(merged)
        })();
        merged.map(|text| self.selection.merged.insert(target, text)).is_some()
    }
}
