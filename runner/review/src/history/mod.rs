//! An overlay's checkpoints: taking them, comparing with them, and rewinding to them.
//!
//! A checkpoint records the paths of the project that changed since the one before. It holds no
//! data: the store saves a file's [version](vfs::store::versions) when that is about to change.

mod git;
mod log;
mod thinning;
mod tree;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustc_hash::{FxHashMap, FxHashSet};
use vfs::bytes_path::{as_bytes, as_path, below, names, tree_order};
use vfs::lower::Lower;
use vfs::store::contents::Contents;
use vfs::store::journal::{self, JournalEnd};
use vfs::store::record::{Identity, Number, Own};
use vfs::store::snapshot::{Base, SavedNode, Snapshot};
use vfs::store::versions::{self, Epoch, Version};
use vfs::store::{Context, StoreError};
use vfs::{Kind, Restored, Step, Vfs, View, host};

pub(crate) use self::git::RecordedState;
pub use self::log::Checkpoint;
use self::log::Log;
use self::tree::{Delta, Difference, Entry, Sources};
use crate::guard::Inspector;
use crate::guest_file::Data;
use crate::{Change, ChangeKind, ChangeSet, Guard, Overlay, Result, repository};

/// The space that saved versions may take before old checkpoints without a name go.
pub const DEFAULT_BOUND: u64 = 1 << 30;
/// The most commands and paths that a checkpoint names.
const MOST_NAMED: usize = 20;

/// Whatever has the store's live tree.
pub trait Guest {
    /// Has it begin `epoch`, and returns where the journal ended then, if that may have grown since.
    fn begin_epoch(&mut self, epoch: Epoch) -> Result<Option<JournalEnd>>;
    /// Has it make these changes.
    fn take_steps(&mut self, steps: Vec<(Vec<u8>, Step)>) -> Result<()>;
}

/// The guest of a store that no sandbox uses.
pub struct Stopped {
    store: PathBuf,
    view: View,
    /// Loaded at the first step of an epoch.
    tree: Option<Vfs>,
}

impl Stopped {
    /// `view` is that of the store's latest run.
    pub fn new(store: PathBuf, view: View) -> Stopped {
        Stopped { store, view, tree: None }
    }
}

impl Guest for Stopped {
    fn begin_epoch(&mut self, _: Epoch) -> Result<Option<JournalEnd>> {
        self.tree = None;
        Ok(None)
    }

    fn take_steps(&mut self, steps: Vec<(Vec<u8>, Step)>) -> Result<()> {
        let tree = match &mut self.tree {
            Some(tree) => tree,
            empty => empty.insert(
                Vfs::load(&self.store, self.view.clone())?.with_group(crate::frozen_group()),
            ),
        };
        for (path, step) in steps {
            tree.take_step(&path, &step).context("change", as_path(&path))?;
        }
        Ok(tree.flush().context("write the journal in", &self.store)?)
    }
}

/// When a checkpoint is recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// Even if nothing has changed.
    Always,
    /// If anything has.
    Changed,
    /// If more has than git's index, which even `git status` writes.
    Worthwhile,
}

/// The history of one store. Only whoever holds the overlay may change it.
pub struct History {
    store: PathBuf,
    view: View,
    roots: Vec<Vec<u8>>,
    contents: Arc<Contents>,
    log: Log,
    /// The space that saved versions may take.
    pub bound: u64,
    /// The ids of checkpoints that thinning spares for now.
    pub pinned: Vec<u64>,
    epoch: Epoch,
    /// As far as it has been read. The file is kept open so that its number means it.
    snapshot: Snapshot,
    journal: Option<File>,
    /// With this many of the snapshot's frozen groups.
    lower: (Lower, Option<usize>),
    saved: Vec<Version>,
    sizes: FxHashMap<Version, u64>,
    /// Looked for once the guest has changed a file of the host's with several names.
    host_names: Option<FxHashMap<u64, Vec<Vec<u8>>>>,
    linked: Vec<(Vec<u8>, Number)>,
}

/// The folders that checkpoints cover: the project, and its git folder if that lies elsewhere.
pub fn roots(view: &View) -> Vec<Vec<u8>> {
    let outside = repository::outside_repository(view);
    [view.project.clone()].iter().chain(&outside).map(|root| as_bytes(root).to_vec()).collect()
}

/// The bytes on disk of a store's saved versions.
pub fn size(store: &Path) -> Result<u64> {
    let contents = Contents::open(store)?;
    let stat = |version: &Version| host::stat_at(contents.folder(), &version.name()).ok();
    Ok(contents.saved_versions()?.iter().filter_map(stat).map(|found| found.blocks * 512).sum())
}

impl History {
    /// Reads the checkpoints of the overlay in `store`.
    pub fn open(store: &Path, view: &View) -> Result<History> {
        let (contents, roots) = (Arc::new(Contents::open(store)?), roots(view));
        Ok(History {
            store: store.to_owned(),
            view: view.clone(),
            log: Log::read(store, &roots)?,
            roots,
            lower: (lower_of(view, &contents)?, None),
            contents,
            bound: DEFAULT_BOUND,
            pinned: Vec::new(),
            epoch: versions::read_epoch(store),
            snapshot: Snapshot::default(),
            journal: None,
            saved: Vec::new(),
            sizes: FxHashMap::default(),
            host_names: None,
            linked: Vec::new(),
        })
    }

    /// The oldest first.
    pub fn checkpoints(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.log.steps.iter().map(|step| &step.checkpoint)
    }

    /// The id of the last checkpoint, or 0 for the start.
    pub fn last_id(&self) -> u64 {
        self.checkpoints().next_back().map_or(0, |last| last.id)
    }

    fn sources(&self) -> Sources<'_> {
        Sources {
            lower: &self.lower.0,
            contents: &self.contents,
            saved: &self.saved,
            epoch: self.epoch,
            linked: &self.linked,
        }
    }

    /// Returns false if the journal has been rewritten since it had this `end`.
    fn catch_up(&mut self, end: Option<JournalEnd>) -> Result<bool> {
        let path = journal::path_in(&self.store);
        let number = |file: &File| file.metadata().map(|it| it.ino()).ok();
        let open = || {
            host::open(as_bytes(&path), nix::fcntl::OFlag::O_NONBLOCK)
                .map(File::from)
                .context("open", &path)
        };
        let journal = open()?;
        let now = number(&journal);
        if self.journal.replace(journal).and_then(|known| number(&known)) != now {
            (self.snapshot, self.lower.1) = (Snapshot::default(), None);
        }
        let read = self.snapshot.catch_up_to(&self.store, end.map_or(u64::MAX, |end| end.length));
        if number(&open()?) != now || end.is_some_and(|end| Some(end.file) != now) {
            self.journal = None;
            return Ok(false);
        }
        read?;
        let groups = Some(self.snapshot.frozen.groups().count());
        if self.lower.1 != groups {
            let lower = lower_of(&self.view, &self.contents)?;
            self.lower = (
                lower.with_frozen(self.snapshot.frozen.clone(), Arc::clone(&self.contents)),
                groups,
            );
        }
        self.saved = self.contents.saved_versions()?;
        self.linked.clear();
        let is_changed = |node: &SavedNode| {
            node.owns(Own::LINKS) && node.owns(Own::CONTENT | Own::MODE | Own::OWNER)
        };
        for (&number, node) in self.snapshot.nodes.iter().filter(|(_, node)| is_changed(node)) {
            let all = self
                .host_names
                .get_or_insert_with(|| tree::names_by_inode(&self.lower.0, &self.roots));
            let names = all.get(&node.attributes.stat.ino).into_iter().flatten();
            self.linked.extend(names.map(|path| (path.clone(), number)));
        }
        Ok(true)
    }

    /// The entries that differ from the last checkpoint's, at the start of a new epoch.
    fn begin_epoch(&mut self, guest: &mut dyn Guest) -> Result<Delta> {
        loop {
            self.epoch = self.epoch.saturating_add(1);
            versions::write_epoch(&self.store, self.epoch)?;
            let end = guest.begin_epoch(self.epoch)?;
            if self.catch_up(end)? {
                return Ok(self.sources().delta(
                    &self.snapshot,
                    &self.roots,
                    &self.log.latest,
                    self.epoch,
                ));
            }
        }
    }

    /// Takes a checkpoint. `commands` is asked only if one is recorded, which this returns.
    pub fn checkpoint(
        &mut self,
        guest: &mut dyn Guest,
        when: When,
        name: Option<String>,
        commands: impl FnOnce() -> Vec<String>,
    ) -> Result<bool> {
        let time = SystemTime::now();
        let delta = self.begin_epoch(guest)?;
        let differences =
            self.sources().compare(&self.log.tree_with(&Vec::new()), &self.log.tree_with(&delta));
        let is_index =
            |path: &[u8]| is_gits(path, &self.roots) && names(path).next_back() == Some(b"index");
        let is_due = match when {
            When::Always => true,
            When::Changed => !differences.is_empty(),
            When::Worthwhile => differences.iter().any(|it| !is_index(&it.path)),
        };
        if is_due {
            let (id, commands) = (self.last_id().saturating_add(1), commands());
            let mut checkpoint =
                Checkpoint { id, time, name, commands, counts: [0; 3], paths: Vec::new() };
            sum_up(&mut checkpoint, &differences, &self.roots);
            self.log.append(checkpoint, delta)?;
        }
        self.lower.0.close_folders();
        self.thin().map(|()| is_due)
    }

    /// How many steps lead to the checkpoint `id`. 0 is the start.
    fn steps_to(&self, id: u64) -> Option<usize> {
        if id == 0 {
            Some(0)
        } else {
            self.checkpoints().position(|it| it.id == id).map(|at| at + 1)
        }
    }

    /// Makes the files at and below `paths`, or all, as they were at the checkpoint `id`. The guest
    /// must have been paused since the last checkpoint. Returns how many files that changed, or
    /// `None` if there is no such checkpoint.
    pub fn rewind(
        &mut self,
        guest: &mut dyn Guest,
        id: u64,
        paths: &[PathBuf],
    ) -> Result<Option<usize>> {
        let Some(steps) = self.steps_to(id) else { return Ok(None) };
        let time = steps.checked_sub(1).map(|last| self.log.steps[last].checkpoint.time);
        let (sources, unchanged, mut bases) = (self.sources(), Vec::new(), Vec::new());
        let (now, then) = (self.log.tree_with(&unchanged), self.log.tree_after(steps));
        let is_named =
            |path: &[u8]| paths.is_empty() || paths.iter().any(|it| as_path(path).starts_with(it));
        let leads_to_named =
            |path: &[u8]| paths.iter().any(|named| named.starts_with(as_path(path)));
        let (mut steps, mut count) = (Vec::new(), 0);
        let differences = sources.compare(&now, &then);
        self.check_git_base(differences.iter().filter(|it| is_named(&it.path)))?;
        let copied = self.above_linked(&differences);
        for Difference { path, old, new, .. } in differences {
            let is_folder = |file: &Option<Restored>| {
                file.as_ref().and_then(Restored::kind) == Some(Kind::Directory)
            };
            let new = match new {
                Some(folder) if is_named(&path) && copied.contains(&*path) => {
                    Some(Restored { origin: None, ..folder })
                }
                new if is_named(&path) => new,
                // Only as the way there, without what the host has in it.
                Some(_) if leads_to_named(&path) && is_folder(&new) && !is_folder(&old) => {
                    new.map(|folder| Restored { origin: None, ..folder })
                }
                _ => continue,
            };
            count +=
                usize::from(!is_gits(&path, &self.roots) && !is_folder(&old) && !is_folder(&new));
            if let Some(file) = new.as_ref().filter(|file| file.version.is_some()) {
                sources.open(file).context("find the earlier version of", as_path(&path))?;
            }
            let is_hosts = new.as_ref().is_some_and(|new| new.origin.as_deref() == Some(&path));
            if !is_hosts && !is_folder(&old) && !is_folder(&new) {
                bases.extend(self.base_step(&path, time));
            }
            // A build must not take what it made from a later version for current.
            let put =
                |file| Step::Put(Box::new(Restored { is_touched: !paths.is_empty(), ..file }));
            steps.push((path.to_vec(), new.map_or(Step::Remove, put)));
        }
        // A host folder that comes back brings all its files.
        let removed = then
            .over
            .iter()
            .filter(|(path, entry)| **entry == Some(&Entry::Removed) && is_named(path));
        steps.extend(removed.map(|(path, _)| (path.to_vec(), Step::Remove)));
        steps.sort_by(|one, other| tree_order(&one.0, &other.0));
        steps.extend(bases);
        guest.take_steps(steps).map(|()| Some(count))
    }

    /// A version of the guest's from `time` did not start from what the host has written since. It gets
    /// back the base that it had, or else one that conflicts.
    fn base_step(&self, path: &[u8], time: Option<SystemTime>) -> Option<(Vec<u8>, Step)> {
        let time = time?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
        let is_older = |base: &&Base| {
            let ctime = base.identity.ctime;
            (ctime.seconds, ctime.nanos) <= (time.as_secs().cast_signed(), time.subsec_nanos())
        };
        let at = self.lower.0.origin_at(path);
        let is_live = !self.snapshot.frozen.covers(&at.folder.path, &at.name);
        let hosts = self.lower.0.stat(&at.folder, &at.name).ok()?.filter(|_| is_live)?;
        // No file has this size.
        let lost =
            Base { identity: Identity { size: u64::MAX, ..Identity::of(&hosts) }, saved: None };
        let base = self.snapshot.bases.get(path).filter(is_older).unwrap_or(&lost);
        Some((path.to_vec(), Step::Base(base.identity, base.saved)))
    }

    /// When its store was made, which a commit does anew.
    pub fn began(&self) -> Option<SystemTime> {
        self.contents.path.metadata().ok()?.created().ok()
    }

    /// The folders above the host's files with several names that are to come back. They come back
    /// as copies, since the live tree has counted those names as removed.
    fn above_linked(&self, differences: &[Difference]) -> FxHashSet<Vec<u8>> {
        let is_linked = |file: &Restored| {
            let at = file.origin.as_deref().map(|origin| self.lower.0.origin_at(origin));
            let stat = at.and_then(|at| self.lower.0.stat(&at.folder, &at.name).ok()?);
            stat.is_some_and(|stat| stat.kind() != Kind::Directory && stat.nlink > 1)
        };
        let linked = differences.iter().filter(|it| it.new.as_ref().is_some_and(is_linked));
        linked
            .flat_map(|it| as_path(&it.path).ancestors().skip(1))
            .map(|it| as_bytes(it).to_vec())
            .collect()
    }

    /// Readies a paused guest for a commit, which may take away the files that it has moved.
    pub fn detach_moved(&mut self, guest: &mut dyn Guest) -> Result<()> {
        let delta =
            self.sources().delta(&self.snapshot, &self.roots, &FxHashMap::default(), self.epoch);
        let is_moved = |(path, entry): &&(tree::Key, Option<Entry>)| {
            matches!(entry, Some(Entry::Present { origin: Some(origin), .. })
                if **origin != **path && !self.snapshot.frozen.is_in_tree(origin))
        };
        guest.take_steps(
            delta.iter().filter(is_moved).map(|(path, _)| (path.to_vec(), Step::Detach)).collect(),
        )
    }

    /// Follows a commit of these paths. Earlier checkpoints go, unless the project is isolated: they
    /// lean on files of the host's that the commit has replaced.
    pub fn adopt(&mut self, guest: &mut dyn Guest, paths: Vec<Vec<u8>>) -> Result<()> {
        guest.take_steps(paths.into_iter().map(|path| (path, Step::Adopt)).collect())?;
        if self.snapshot.frozen.has_trees() {
            return Ok(());
        }
        let (delta, id) = (self.begin_epoch(guest)?, self.last_id().saturating_add(1));
        let commands = vec!["usrun commit".to_owned()];
        let first = Checkpoint {
            id,
            time: SystemTime::now(),
            name: None,
            commands,
            counts: [0; 3],
            paths: Vec::new(),
        };
        self.log.append(first, delta)?;
        while self.log.steps.len() > 1 {
            self.log.merge(self.log.steps.len() - 2);
        }
        let commands = &mut self.log.steps[0].checkpoint.commands;
        commands.drain(..commands.len() - 1);
        self.log.rewrite()?;
        self.thin()
    }

    /// What has changed in `overlay`, which is this history's, since the checkpoint `id`. It changes
    /// nothing, and so works while a sandbox runs.
    pub fn changes_since(
        &mut self,
        overlay: &Overlay,
        id: u64,
        guard: &Guard,
    ) -> Result<Option<ChangeSet>> {
        let Some(steps) = self.steps_to(id) else { return Ok(None) };
        while !self.catch_up(None)? {}
        let sources = self.sources();
        let delta = sources.delta(&self.snapshot, &self.roots, &self.log.latest, Epoch::MAX);
        let differences = sources.compare(&self.log.tree_after(steps), &self.log.tree_with(&delta));
        let inspector = Inspector::new(overlay, guard);
        let change = |index: usize| {
            let mut change = self.change(&differences[index]);
            let next = differences
                .get(index + 1)
                .and_then(|next| below(&next.path, as_bytes(&change.path)));
            change.implied = next.is_some() && change.old.is_some() != change.new.is_some();
            inspector.judge(&mut change);
            change
        };
        Ok(Some(ChangeSet {
            changes: (0..differences.len()).map(change).collect(),
            ..ChangeSet::default()
        }))
    }

    fn change(&self, difference: &Difference) -> Change {
        let side = |file: &Option<Restored>| {
            let Some((file, kind)) = file.as_ref().and_then(|file| Some((file, file.kind()?)))
            else {
                return (None, None);
            };
            let data = (kind == Kind::File).then(|| self.data_of(file));
            let opened = data.as_ref().and_then(|_| self.sources().open(file).ok());
            let size = opened.and_then(|it| it.metadata().ok()).map(|it| it.len());
            let size = size.or(file.target.as_ref().map(|it| it.len() as u64)).unwrap_or(0);
            let target = file.target.as_deref().map(|target| as_path(target).to_owned());
            (Some(crate::Version { kind, mode: file.mode & !libc::S_IFMT, size, target }), data)
        };
        let ((old, old_data), (new, new_data)) = (side(&difference.old), side(&difference.new));
        Change {
            path: as_path(&difference.path).to_owned(),
            kind: match (&old, &new) {
                (None, _) => ChangeKind::Added,
                (_, None) => ChangeKind::Deleted,
                (Some(old), Some(new)) if old.kind == new.kind => ChangeKind::Modified,
                _ => ChangeKind::TypeChanged,
            },
            content_changed: difference.content_changed,
            old,
            new,
            old_data,
            new_data,
            in_project: true,
            git_dir: None,
            implied: false,
            hold: None,
            mark: None,
            difference: 0,
            renamed_from: None,
        }
    }

    fn data_of(&self, file: &Restored) -> Data {
        match (file.version, file.origin.as_deref().unwrap_or_default()) {
            (Some(version), _) if self.saved.binary_search(&version).is_ok() => {
                Data::Temporary(self.contents.path.join(as_path(&version.name())).into())
            }
            (Some(version), _) => Data::Stored(version.number),
            (None, origin) => {
                let (folder, name) = vfs::bytes_path::split(origin);
                let frozen = self.snapshot.frozen.get(folder, name).and_then(|file| file.content);
                frozen.map_or_else(|| Data::Host(origin.into()), Data::Stored)
            }
        }
    }
}

fn lower_of(view: &View, contents: &Contents) -> Result<Lower> {
    let status = host::stat(contents.folder()).context("inspect", &contents.path)?;
    Ok(Lower::new(view, &status).map_err(StoreError::from)?.with_real_owners())
}

fn is_gits(path: &[u8], roots: &[Vec<u8>]) -> bool {
    below(path, &roots[0]).is_none_or(|inside| names(inside).any(|name| name == b".git"))
}

/// Fills in what a listing says of the checkpoint.
fn sum_up(checkpoint: &mut Checkpoint, differences: &[Difference], roots: &[Vec<u8>]) {
    let is_file = |file: &Restored| file.kind() != Some(Kind::Directory);
    let files = differences
        .iter()
        .filter(|it| it.old.iter().chain(&it.new).any(is_file) && !is_gits(&it.path, roots));
    (checkpoint.counts, checkpoint.paths) = Default::default();
    for Difference { path, old, new, .. } in files {
        checkpoint.counts[usize::from(old.is_some()) + usize::from(new.is_none())] += 1;
        if checkpoint.paths.len() < MOST_NAMED {
            checkpoint.paths.push(below(path, &roots[0]).unwrap_or(path).to_vec());
        }
    }
    checkpoint.commands.drain(..checkpoint.commands.len().saturating_sub(MOST_NAMED));
}
