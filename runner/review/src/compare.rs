//! Finding every path at which the guest's tree differs from the host's through the guest's doing.
//!
//! A folder that is still in its place costs only its entries in the overlay. One that was moved,
//! replaced or removed is listed in full on both sides, so every difference is about one file and
//! a hidden file is never carried along. The walk is a loop: the guest chooses the depth.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::errno::Errno;
use rustc_hash::FxHashSet;

use super::guest_file::{Data, GuestFile, access_differs};
use super::moved::{followed, weigh_times};
use super::{ConflictReason, Hold, Overlay, Result, files};
use vfs::bytes_path::{as_bytes, as_path, below, join, split, tree_order};
use vfs::host::{self, FOLDER_HANDLE, FOLDER_READ, PATH_MAX, if_present};
use vfs::lower::HostFolder;
use vfs::store::Context;
use vfs::store::record::{Identity, Number, Own};
use vfs::store::snapshot::{Base, SavedEntry, SavedNode};
use vfs::view::compiled::{Appearance, Scope};
use vfs::{Kind, Stat, Time};

/// The host's file at a path.
#[derive(Clone, Debug)]
pub struct HostFile {
    pub stat: Stat,
    pub target: Option<Box<[u8]>>,
}

#[derive(Debug, Default)]
pub struct Difference {
    pub path: Box<[u8]>,
    pub old: Option<Box<HostFile>>,
    pub new: Option<GuestFile>,
    pub content_changed: bool,
    pub conflict: Option<ConflictReason>,
    /// The conflict shows only in the host file's times: nothing records what it was before.
    pub lacks_base: bool,
    /// The guest has put something new in the file's place, so the file is at most a backup.
    pub is_superseded: bool,
    /// Why no commit can apply it.
    pub barred: Option<Hold>,
    /// It lies in a private folder, and matters only to the overlay that a commit leaves.
    pub private: bool,
    /// A host folder that the guest only passed through, and that the host has lost since.
    is_lost_anchor: bool,
    /// The host's file is hidden, but came with a package.
    is_shipped: bool,
}

impl Difference {
    pub fn old_kind(&self) -> Option<Kind> {
        self.old.as_ref().map(|old| old.stat.kind())
    }

    pub fn new_kind(&self) -> Option<Kind> {
        self.new.as_ref().map(GuestFile::kind)
    }

    pub fn removes_folder(&self) -> bool {
        self.old_kind() == Some(Kind::Directory) && self.new_kind() != Some(Kind::Directory)
    }

    pub fn adds_folder(&self) -> bool {
        self.new_kind() == Some(Kind::Directory) && self.old_kind() != Some(Kind::Directory)
    }
}

#[derive(Default)]
pub struct Comparison {
    /// In [`tree_order`].
    pub differences: Vec<Difference>,
    /// Host files that the guest replaced by equal ones, and that therefore stay.
    pub kept_equal: FxHashSet<Box<[u8]>>,
    /// Files of the project that the guest moved, and whose content went when the host removed them.
    pub lost: Vec<Box<[u8]>>,
    /// Hidden files in folders that the guest moved or removed. They stay where they are.
    pub stranded: Vec<Vec<u8>>,
}

impl Comparison {
    /// The places of the differences at or below `path`.
    pub fn at_or_below(&self, path: &[u8]) -> std::ops::Range<usize> {
        let start = self.differences.partition_point(|each| tree_order(&each.path, path).is_lt());
        let rest = &self.differences[start..];
        start..start + rest.partition_point(|each| below(&each.path, path).is_some())
    }
}

pub fn position(differences: &[Difference], path: &[u8]) -> Option<usize> {
    differences.binary_search_by(|each| tree_order(&each.path, path)).ok()
}

/// The places of all differences below the one at `index`.
pub fn descendants(differences: &[Difference], index: usize) -> std::ops::Range<usize> {
    let is_below = |each: &Difference| below(&each.path, &differences[index].path).is_some();
    let rest = &differences[index + 1..];
    let count = if rest.first().is_some_and(is_below) { rest.partition_point(is_below) } else { 0 };
    index + 1..index + 1 + count
}

/// A path that is a folder on at least one side.
struct Visit {
    path: Vec<u8>,
    guest: Option<GuestFile>,
    host_has_folder: bool,
    /// The guest has moved the host's folder or kept it, so its files are wherever that is now.
    carried: bool,
    /// The guest has put something other than a folder here or above.
    replaced: bool,
    /// When the guest moved or removed the host's folder, or one above it.
    vacated_at: Option<Time>,
    /// The guest has made a folder of its own in the place of that one.
    refilled: bool,
    barred: Option<Hold>,
}

/// Both sides of the folder being visited.
struct Sides<'a> {
    visit: &'a Visit,
    here: Arc<HostFolder>,
    handle: Option<OwnedFd>,
    lower: Option<Arc<HostFolder>>,
}

struct Walk<'a> {
    overlay: &'a Overlay,
    /// If given, only these paths, what is below them and the way to them are compared.
    focus: Option<&'a [Vec<u8>]>,
    /// The host paths of the files that live on in the guest's tree.
    origins: FxHashSet<&'a [u8]>,
    /// Changed host files with names that the guest never used, which must be searched for.
    linked_inodes: FxHashSet<u64>,
    seen_folders: FxHashSet<u64>,
    /// Host folders that hold something that the guest never saw, and whether that is hidden.
    occupied: Vec<(Vec<u8>, bool)>,
    /// Moved files that the host has under their new names too.
    arrived: Vec<Box<[u8]>>,
    pending: Vec<Visit>,
    result: Comparison,
}

impl Overlay {
    pub(super) fn compare(&self, focus: Option<&[Vec<u8>]>) -> Result<Comparison> {
        let mut walk = Walk {
            overlay: self,
            focus,
            origins: self.snapshot.nodes.values().filter_map(|n| n.origin.as_deref()).collect(),
            linked_inodes: FxHashSet::default(),
            seen_folders: FxHashSet::default(),
            occupied: Vec::new(),
            arrived: Vec::new(),
            pending: Vec::new(),
            result: Comparison::default(),
        };
        for (&(ino, _), &number) in self.linked.iter().filter(|_| focus.is_none()) {
            if self.recorded_file(number)?.is_some_and(|file| !file.pristine) {
                walk.linked_inodes.insert(ino);
            }
        }
        walk.pending.push(Visit {
            path: b"/".to_vec(),
            guest: self.root_file()?,
            host_has_folder: true,
            carried: true,
            replaced: false,
            vacated_at: None,
            refilled: false,
            barred: None,
        });
        while let Some(visit) = walk.pending.pop() {
            walk.folder(&visit)?;
        }
        Ok(walk.finish())
    }

    /// Whether the host's file is no longer the version in `base`.
    fn host_changed(&self, base: &Base, path: &[u8], now: &Stat) -> bool {
        let then = &base.identity;
        match (now.kind(), base.saved.map(Data::Stored)) {
            (kind, _) if Kind::of_mode(then.mode) != Some(kind) => true,
            (Kind::Directory, _) => false,
            _ if *then == Identity::of(now) => false,
            (Kind::Symlink, _) if self.isolates(path) => {
                let target = self.start_at(path).and_then(|start| start.target.as_deref());
                as_path(path).read_link().ok().as_deref() != target.map(as_path)
            }
            (Kind::File, Some(saved)) => !self.same_bytes(&saved, &Data::Host(path.into())),
            // A new link, a new mode or an undone commit moves only the ctime and inode number.
            _ => (then.size, then.mtime) != (now.size, now.mtime),
        }
    }
}

impl Walk<'_> {
    fn folder(&mut self, visit: &Visit) -> Result<()> {
        let (overlay, path) = (self.overlay, as_path(&visit.path));
        let handle = visit.host_has_folder.then(|| host::open(&visit.path, FOLDER_HANDLE));
        let origin = visit.guest.as_ref().and_then(GuestFile::origin_path);
        let sides = Sides {
            visit,
            here: overlay.lower.folder_at(&visit.path),
            handle: unless_unreadable(handle.transpose()).context("open", path)?.flatten(),
            lower: origin.map(|origin| overlay.lower.folder_at(origin)),
        };
        let node = visit.guest.as_ref().and_then(|folder| overlay.node(folder));
        let mut names: BTreeSet<Box<[u8]>> = BTreeSet::new();
        let list = |folder: &HostFolder| overlay.lower_list(folder).context("list", path);

        if origin != Some(&visit.path) {
            // In an image, `handle` is only the way to the host's files that are mounted here.
            let in_image = sides.here.scope.is_in_image();
            let has_old_side =
                if in_image { visit.host_has_folder } else { sides.handle.is_some() };
            let guests = sides.lower.as_deref().map(list);
            let hosts = has_old_side.then(|| overlay.lower.list(&sides.here).context("list", path));
            for side in guests.into_iter().chain(hosts) {
                names.extend(side?.into_iter().map(|entry| entry.name));
            }
            if has_old_side && !in_image {
                names.extend(self.unseen_files(visit, &sides.here, &names));
            }
        } else if self.searches(&visit.path) {
            let entries = list(&sides.here)?.into_iter();
            let wanted = entries.filter(|entry| match entry.kind {
                Kind::Directory => self.searches(&join(&visit.path, &entry.name)),
                _ => self.linked_inodes.contains(&entry.ino),
            });
            names.extend(wanted.map(|entry| entry.name));
        }
        names.extend(overlay.committed_names.get(&*visit.path).into_iter().flatten().cloned());
        let entries = node.map(|node| &node.entries);
        let unlisted = entries.into_iter().flat_map(|entries| entries.keys());
        for name in names.iter().chain(unlisted.filter(|name| !names.contains(*name))) {
            let path = join(&visit.path, name);
            if !self.is_in_focus(&path) {
                continue;
            }
            let new = match (node.zip(entries.and_then(|all| all.get(name))), &sides.lower) {
                (Some((_, SavedEntry { node: None, .. })), _) => None,
                (Some((folder, &SavedEntry { node: Some(number), .. })), _) => {
                    match self.recorded(folder, number, &path)? {
                        None => continue,
                        file => file,
                    }
                }
                (None, Some(lower)) => overlay.showing_through(lower, name)?,
                (None, None) => None,
            };
            self.name(&sides, path, new)?;
        }
        Ok(())
    }

    /// Notes what the guest never saw in a host folder that it moved or removed. Returns the names
    /// that go all the same, with their package.
    fn unseen_files(
        &mut self,
        visit: &Visit,
        here: &HostFolder,
        seen: &BTreeSet<Box<[u8]>>,
    ) -> Vec<Box<[u8]>> {
        let overlay = self.overlay;
        // `seen` also has the names of a folder that the guest moved here.
        let is_unseen = |name: &[u8]| {
            !seen.contains(name) || overlay.lower.appearance(here, name) == Appearance::Absent
        };
        let unseen = names_in(&visit.path, is_unseen);
        let mut is_occupied = unseen.is_none();
        let mut shipped = Vec::new();
        for name in unseen.into_iter().flatten() {
            let path = join(&visit.path, &name);
            let found = files::stat(&path).ok().flatten();
            if !visit.carried && found.is_some_and(|found| overlay.is_shipped(&path, &found, None))
            {
                shipped.push(name);
                continue;
            }
            is_occupied = true;
            if visit.guest.is_none() || visit.carried {
                self.result.stranded.push(path);
            }
        }
        if is_occupied && visit.guest.is_none() {
            self.occupied.push((visit.path.clone(), true));
        }
        shipped
    }

    /// Returns `None` if the entry says nothing, because what it stood for is gone.
    fn recorded(
        &mut self,
        folder: &SavedNode,
        number: Number,
        path: &[u8],
    ) -> Result<Option<GuestFile>> {
        let overlay = self.overlay;
        let file = overlay.recorded_file(number)?;
        let has_lost_content = file
            .as_ref()
            .is_none_or(|file| file.kind() == Kind::Directory && file.origin.is_none());
        if has_lost_content && below(path, as_bytes(&overlay.view.project)).is_some() {
            self.result.lost.extend(overlay.lost_origin(folder, number, path));
        }
        Ok(file.filter(|file| {
            file.origin.is_some() || overlay.counts_reverts || !overlay.is_mere_copy(file, path)
        }))
    }

    fn searches(&self, folder: &[u8]) -> bool {
        !self.linked_inodes.is_empty() && is_related(folder, as_bytes(&self.overlay.view.project))
    }

    fn is_in_focus(&self, path: &[u8]) -> bool {
        self.focus.is_none_or(|focus| focus.iter().any(|wanted| is_related(path, wanted)))
    }

    fn name(&mut self, sides: &Sides, path: Vec<u8>, new: Option<GuestFile>) -> Result<()> {
        let (overlay, above) = (self.overlay, sides.visit);
        let scope = overlay.lower.view.child(&sides.here.scope, &above.path, split(&path).1);
        let mut difference = Difference {
            // A socket is only the name of a server that ended with the run.
            new: new.filter(|new| new.kind() != Kind::Socket),
            private: scope.is_private(),
            barred: above.barred,
            path: path.into(),
            ..Difference::default()
        };
        self.read_host_side(sides, &scope, &mut difference)?;
        let path = &*difference.path;
        let (base, is_isolated) = (overlay.base(path), overlay.isolates(path));
        let base = base.as_ref();
        let is_accounted = base.is_some()
            || difference.is_shipped
            || !is_isolated && above.carried && !is_uncovered(overlay, above, path);

        if difference.new.is_none() && difference.old.is_some() && !is_accounted && !above.replaced
        {
            // It came after the guest had removed its folder, and it stays.
            self.occupied.push((above.path.clone(), false));
            return Ok(());
        }
        if matches!(difference.new_kind(), Some(Kind::CharDevice | Kind::BlockDevice)) {
            difference.barred.get_or_insert(Hold::Device);
        }
        if path.len() >= PATH_MAX && difference.new.is_some() {
            difference.barred = Some(Hold::TooDeep);
        }
        self.queue_folder(above, &difference, is_accounted);
        let is_unchanged = is_isolated && self.is_left_to_host(&difference);
        if is_unchanged && !difference.adds_folder() {
            return Ok(());
        }
        let at_origin = overlay.fit_to_host(&mut difference);
        if self.differs(&mut difference, base) {
            if overlay.meets_redaction(&difference) {
                difference.barred = Some(Hold::Hidden);
            }
            difference.conflict = self.conflict(&difference, base, is_accounted).or(at_origin);
            difference.is_superseded = difference.new.is_some();
            if is_isolated {
                difference.is_lost_anchor = is_unchanged;
            } else {
                weigh_times(&mut difference, base, above.vacated_at, above.refilled);
            }
            self.result.differences.push(difference);
        } else if let Some(origin) = difference.new.as_ref().and_then(followed)
            && *origin != *difference.path
            && !difference.private
        {
            self.arrived.push(origin.into());
        }
        Ok(())
    }

    /// Whether the guest has not changed an isolated path, so that the host's version stands.
    fn is_left_to_host(&mut self, Difference { path, new, .. }: &Difference) -> bool {
        let Some(new) = new.as_ref() else { return false };
        let is_unchanged = self.overlay.is_as_at_start(path, new);
        if is_unchanged && new.origin_path() != Some(path) {
            self.result.kept_equal.insert(path.clone());
        }
        is_unchanged
    }

    fn read_host_side(&self, sides: &Sides, scope: &Scope, into: &mut Difference) -> Result<()> {
        let (path, name) = (as_path(&into.path), split(&into.path).1);
        let appearance = self.overlay.lower.view.appearance(scope);
        let stat = match &sides.handle {
            _ if into.private => self.overlay.lower.stat(&sides.here, name),
            Some(handle) => unless_unreadable(host::stat_at(handle, name)),
            None => Ok(None),
        };
        let Some(stat) = stat.context("inspect", path)? else { return Ok(()) };
        let is_folder = stat.kind() == Kind::Directory;
        let is_seen =
            appearance == Appearance::Shown || is_folder && appearance != Appearance::Absent;
        // A new folder may share its place with one that was merely never shown.
        let is_shared = is_folder && into.new_kind() == Some(Kind::Directory) && !scope.is_hidden();
        into.is_shipped = !is_seen && self.overlay.is_shipped(&into.path, &stat, into.new.as_ref());
        let is_seen = is_seen || into.is_shipped;
        if !is_seen && !is_shared {
            into.barred = Some(Hold::Hidden);
            return Ok(());
        }
        if let Some(new) = into.new.as_mut().filter(|_| !is_seen) {
            new.stat = stat;
        }
        let is_link = stat.kind() == Kind::Symlink;
        let target = is_link.then(|| self.overlay.lower.read_link(&sides.here, name)).transpose();
        let target = target.context("read", path)?.map(Box::from);
        into.old = Some(Box::new(HostFile { stat, target }));
        Ok(())
    }

    fn queue_folder(&mut self, above: &Visit, difference: &Difference, is_accounted: bool) {
        let path = &*difference.path;
        let guest = difference.new.as_ref().filter(|new| new.kind() == Kind::Directory);
        let host_has_folder = difference.old_kind() == Some(Kind::Directory);
        // Only a damaged journal leads to a folder twice.
        let is_repeat = guest.and_then(|g| g.number).is_some_and(|n| !self.seen_folders.insert(n));
        if (guest.is_none() && !host_has_folder)
            || is_repeat
            || difference.barred == Some(Hold::TooDeep)
        {
            return;
        }
        let base = self.overlay.base(path);
        let is_vacated = host_has_folder && guest.and_then(GuestFile::origin_path) != Some(path);
        let vacated_at = above.vacated_at.or(base.map(|base| base.identity.ctime));
        let is_moved = is_vacated && self.origins.contains(path);
        self.pending.push(Visit {
            path: path.to_vec(),
            guest: guest.cloned(),
            host_has_folder,
            carried: self.origins.contains(path) || (is_accounted && base.is_none()),
            vacated_at: vacated_at.filter(|_| is_vacated),
            refilled: above.refilled || (is_moved && guest.is_some_and(|new| new.origin.is_none())),
            replaced: above.replaced || (difference.new.is_some() && guest.is_none()),
            barred: difference.barred,
        });
    }

    /// Decides whether there is anything to commit, and fills in `content_changed`.
    fn differs(&mut self, difference: &mut Difference, base: Option<&Base>) -> bool {
        let (overlay, path) = (self.overlay, &*difference.path);
        difference.content_changed = true;
        let (old, new) = match (&difference.old, &mut difference.new) {
            (Some(old), Some(new)) if old.stat.kind() == new.kind() => (old, new),
            (old, None) => return old.is_some(),
            (_, Some(new)) => {
                let node = overlay.node(new).filter(|node| node.origin.as_deref() == Some(path));
                difference.is_lost_anchor = node.is_some_and(|node| {
                    node.kind() == Kind::Directory && !node.owns(Own::MODE | Own::OWNER)
                });
                return true;
            }
        };
        let is_same_file = new.origin.as_ref().is_some_and(|(_, id)| *id == old.stat.id());
        if is_same_file && new.pristine {
            return false;
        }
        if !is_same_file
            && !new.pristine
            && base.is_some_and(|base| base.identity.mode == new.stat.mode)
        {
            // The guest replaced the file and left its mode, so a new mode on the host stands.
            new.stat.mode = old.stat.mode;
        }
        let saved =
            base.and_then(|base| base.saved).filter(|_| !overlay.counts_reverts).map(Data::Stored);
        difference.content_changed = match &new.data {
            None => old.target != new.target,
            Some(data) => {
                let may_be_equal = old.stat.size == new.stat.size;
                let as_on_host = may_be_equal && overlay.same_bytes(data, &Data::Host(path.into()));
                let as_at_first = base.is_some_and(|base| base.identity != Identity::of(&old.stat))
                    && saved.is_some_and(|saved| overlay.same_bytes(data, &saved));
                if as_at_first && !as_on_host {
                    (new.data, new.stat.size) = (Some(Data::Host(path.into())), old.stat.size);
                    new.pristine = false;
                }
                !as_on_host && !as_at_first
            }
        };
        let links_differ = new.kind() != Kind::Directory
            && !is_same_file
            && old.stat.nlink.max(new.stat.nlink) > 1;
        let differs = difference.content_changed
            || links_differ
            || access_differs(&old.stat, &new.stat)
            || overlay.node(new).is_some_and(|node| overlay.xattrs_differ(node, path));
        if !differs && !is_same_file {
            self.result.kept_equal.insert(path.into());
        }
        differs
    }

    fn conflict(
        &self,
        difference: &Difference,
        base: Option<&Base>,
        is_accounted: bool,
    ) -> Option<ConflictReason> {
        let (overlay, path) = (self.overlay, &*difference.path);
        let is_folder = |kind| kind == Some(Kind::Directory);
        let Some(old) = &difference.old else {
            let was_file = base.is_some_and(|base| !is_folder(Kind::of_mode(base.identity.mode)));
            return (was_file && !is_folder(difference.new_kind()))
                .then_some(ConflictReason::Removed);
        };
        if !difference.content_changed {
            return None;
        }
        if !is_accounted {
            return Some(ConflictReason::Created);
        }
        if difference.is_shipped && base.is_none() {
            let is_later =
                difference.new.as_ref().is_some_and(|new| old.stat.ctime > new.stat.ctime);
            return is_later.then_some(ConflictReason::Changed);
        }
        // Another name of a changed file has the base that was recorded for the first.
        let first_name = difference.new.as_ref().filter(|new| new.stat.id() == old.stat.id());
        let base = base.copied().or_else(|| overlay.base(first_name?.origin_path()?))?;
        overlay.host_changed(&base, path, &old.stat).then_some(ConflictReason::Changed)
    }

    fn finish(self) -> Comparison {
        let Walk { mut result, occupied, arrived, .. } = self;
        let differences = &mut result.differences;
        differences.sort_unstable_by(|one, other| tree_order(&one.path, &other.path));

        for origin in arrived {
            if let Some(index) = position(differences, &origin)
                && !differences[index].is_superseded
            {
                (differences[index].conflict, differences[index].lacks_base) = (None, false);
            }
        }

        let mut stays = vec![false; differences.len()];
        for (folder, is_hidden) in &occupied {
            let mut path = folder.as_slice();
            while let Some(index) = position(differences, path) {
                let difference = &mut differences[index];
                if difference.new.is_none() {
                    stays[index] = true;
                } else if difference.removes_folder() && *is_hidden {
                    difference.barred = Some(Hold::Hidden);
                }
                path = split(path).0;
            }
        }
        for index in (0..differences.len()).rev().filter(|&at| differences[at].is_lost_anchor) {
            stays[index] = descendants(differences, index).all(|below| stays[below]);
        }
        let mut stays = stays.into_iter();
        differences.retain(|_| stays.next() == Some(false));
        result
    }
}

/// Whether the guest made this name in the host's own folder when the host had nothing there.
fn is_uncovered(overlay: &Overlay, above: &Visit, path: &[u8]) -> bool {
    let in_place = above.guest.as_ref().filter(|folder| folder.origin_path() == Some(&above.path));
    let entry = in_place.and_then(|folder| overlay.node(folder)?.entries.get(split(path).1));
    entry.is_some_and(|entry| !entry.covers)
}

fn is_related(one: &[u8], other: &[u8]) -> bool {
    below(one, other).or(below(other, one)).is_some()
}

/// The names in the host's folder that are `wanted`, if it can be read.
fn names_in(folder: &[u8], wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<Box<[u8]>>> {
    let mut names = Vec::new();
    let listed = host::open(folder, FOLDER_READ).and_then(|folder| {
        host::read_folder(folder, |name, _, _| names.extend(wanted(name).then(|| name.into())))
    });
    listed.ok().map(|()| names)
}

/// To the guest, a folder that the real user cannot enter was empty.
fn unless_unreadable<T>(result: vfs::Result<T>) -> vfs::Result<Option<T>> {
    if matches!(result, Err(Errno::EACCES)) { Ok(None) } else { if_present(result) }
}
