//! Reading the guest's repository, in a sandbox that is thrown away afterwards.
//!
//! Git never opens the guest's git folder. It gets a stand-in with settings of our own, and only
//! the guest's objects, refs and indexes. What comes out is a [`State`] and a pack.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use vfs::bytes_path::{as_bytes, as_path, below, join, names, split};
use vfs::store::record::Identity;

use super::found::{Found, Part, Presence};
use super::layout::{OPERATIONS, in_worktree, is_state};
use super::resume::is_later_ref;
use super::sandbox::{Git, Repository};
use super::scratch::{self, LARGEST_LIST, Scratch};
use super::state::{self, Format, Id, Index, Settings, State, Target};
use super::tree::{Folder, Item};
use super::{Failure, Outcome, worktree_dir};
use crate::compare::Difference;
use crate::guest_file::Data;
use crate::{Overlay, files};

/// The first byte of a note: the version of the [`State`] that follows.
const NOTE_VERSION: u8 = 1;

/// Files by their paths in a git folder.
type Files = BTreeMap<Vec<u8>, Data>;

pub struct Export<'a> {
    /// The stand-in for the guest's git folder.
    pub repository: Repository<'a>,
    pub format: Format,
    /// What the guest started from, or had when its work last crossed.
    pub base: State,
    pub guest: State,
    /// Some of the guest's refs cannot be read, so a missing one may not have been deleted.
    pub is_incomplete: bool,
    /// The commits at which the guest's history is cut off.
    pub shallow: BTreeSet<Id>,
    /// It has fetched from a remote that leaves objects out.
    pub has_promisor_pack: bool,
    /// For each worktree with a half-done operation, the operation.
    pub operations: BTreeMap<BString, &'static str>,
    /// The guest has begun such an operation, or made a worktree that cannot cross.
    has_leftovers: bool,
}

pub fn to_note(state: &State) -> Vec<u8> {
    postcard::to_extend(state, vec![NOTE_VERSION]).expect("plain data can be written to memory")
}

fn from_note(note: &[u8]) -> Outcome<State> {
    match note.split_first() {
        Some((&NOTE_VERSION, state)) => postcard::from_bytes(state).ok(),
        _ => None,
    }
    .ok_or_else(|| Failure::Refused("a newer usrun has committed from it; upgrade usrun".into()))
}

/// The operation that is half done in the worktree whose git folder has these files.
pub fn operation(has: impl Fn(&str) -> bool) -> Option<&'static str> {
    OPERATIONS.iter().find(|(file, _)| has(file)).map(|&(_, name)| name)
}

pub fn id_list(text: &[u8]) -> BTreeSet<Id> {
    text.lines().filter_map(|line| state::id(line).ok()).collect()
}

fn is_object_file(path: &[u8]) -> bool {
    let is_hex = |name: &[u8]| name.iter().all(u8::is_ascii_hexdigit);
    match names(path).collect::<Vec<_>>()[..] {
        [b"objects"] | [b"objects", b"pack"] => true,
        [b"objects", b"pack", name] => {
            [".pack", ".idx", ".promisor"].iter().any(|it| name.ends_with_str(it))
        }
        [b"objects", first] => first.len() == 2 && is_hex(first),
        [b"objects", _, rest] => is_hex(rest),
        _ => false,
    }
}

/// What to read.
pub struct Source<'a> {
    overlay: &'a Overlay,
    differences: &'a [Difference],
    found: &'a Found,
    git_dir: &'a [u8],
    folder: &'a Folder,
    is_on_host: bool,
    /// The worktrees whose checkouts are read.
    worktrees: BTreeSet<BString>,
}

impl<'a> Source<'a> {
    pub fn new(
        overlay: &'a Overlay,
        differences: &'a [Difference],
        found: &'a Found,
    ) -> Outcome<Self> {
        let folder = found.folder.as_ref().ok_or(Failure::Refused("it is gone".to_owned()))?;
        let worktrees = found.worktrees.keys().cloned().chain([BString::default()]).collect();
        let (git_dir, is_on_host) = (&found.git_dir, found.presence == Presence::Shared);
        Ok(Source { overlay, differences, found, git_dir, folder, is_on_host, worktrees })
    }

    fn state_files(&self, folder: &Folder) -> Files {
        let is_wanted = |path: &[u8]| {
            let (worktree, rest) = in_worktree(path);
            let is_log = below(rest, b"logs").is_some() && !b"logs/refs/stash".starts_with(rest);
            (worktree.is_empty() || self.worktrees.contains(worktree.as_bstr()))
                && (is_state(path) && !is_log || rest.is_empty() || path == b"worktrees")
        };
        let items = self.overlay.items_below(folder, None, is_wanted);
        items.into_iter().filter_map(|(path, item)| Some((path, item.data()?))).collect()
    }

    /// The files that the guest started from. It may take some out of the guest's own.
    fn base_files(&self, guests: &mut Files) -> Files {
        let snapshot = &self.overlay.snapshot;
        if !self.is_on_host || !self.folder.is_at(self.git_dir) {
            return Files::new();
        }
        let mut hosts = self.state_files(&Folder::lower(self.git_dir));
        let is_frozen = snapshot.frozen.covers(self.git_dir, b"HEAD");
        let stat = |path: &[u8]| match (is_frozen, join(self.git_dir, path)) {
            (true, path) => snapshot.frozen.get(split(&path).0, split(&path).1).map(|it| it.stat),
            (false, path) => files::stat(&path).ok().flatten(),
        };
        // An earlier release froze nothing, but each file that its guest changed has a base. Refs
        // that the user has packed since were never the guest's.
        let started = snapshot.bases.get(self.git_dir).map(|base| base.identity.ctime);
        let packed = &b"packed-refs"[..];
        if !is_frozen
            && guests.get(packed) == hosts.get(packed)
            && stat(packed).zip(started).is_some_and(|(now, started)| now.mtime > started)
        {
            guests.remove(packed);
            hosts.remove(packed);
        }
        if let Some(time) = self.overlay.packed_unfrozen_at(self.git_dir) {
            let is_later = |path: &Vec<u8>, data: &mut Data| {
                guests.get(path) == Some(data) && is_later_ref(self.git_dir, path, time)
            };
            let later: Vec<_> = hosts.extract_if(.., is_later).collect();
            later.iter().for_each(|(path, _)| _ = guests.remove(path));
        }
        let paths: BTreeSet<&Vec<u8>> = hosts.keys().chain(guests.keys()).collect();
        let first_version = |path: &Vec<u8>| {
            let base = snapshot.bases.get(&*join(self.git_dir, path));
            let is_as_it_was = guests.get(path) == hosts.get(path)
                || match base.zip(stat(path)) {
                    Some((base, now)) => base.identity == Identity::of(&now),
                    // It went with its folder.
                    None => is_frozen && base.is_none() && !guests.contains_key(path),
                };
            let data =
                if is_as_it_was { hosts.get(path)?.clone() } else { Data::Stored(base?.saved?) };
            Some((path.clone(), data))
        };
        paths.into_iter().filter_map(first_version).collect()
    }

    pub fn read<'g>(&self, git: &'g Git, scratch: &Scratch) -> Outcome<Export<'g>> {
        let overlay = self.overlay;
        let mut files = self.state_files(self.folder);
        let base_files = self.base_files(&mut files);
        let settings = |files: &Files, name: &str| -> Outcome<Settings> {
            let Some(data) = files.get(name.as_bytes()) else { return Ok(Settings::new()) };
            let copy = scratch.path();
            overlay.copy_data(data, &copy)?;
            // What the guest never saw is no change of its own.
            let config = overlay.lower.origin_at(&join(self.git_dir, b"config"));
            if self.is_on_host
                && overlay.lower.may_redact(&config)
                && let Some(text) = vfs::view::credentials::redact(&fs::read(&copy)?)
            {
                fs::write(&copy, text)?;
            }
            state::read_settings(git, &copy)
        };
        let mut guest = State { settings: settings(&files, "config")?, ..State::default() };
        let format = Format::of(&guest.settings);
        let text = |data: &Data| overlay.read_data(data, LARGEST_LIST);
        let shallow = files.get(&b"shallow"[..]).map(text).transpose()?.flatten();
        let shallow = id_list(&shallow.unwrap_or_default());

        let folder = self.stand_in(scratch, &files, format, &shallow)?;
        let has_promisor_pack = self.link_objects(&folder)?;
        let repository = git.repository(&folder).with("GIT_CONFIG_GLOBAL", "/dev/null");
        let mut indexes = Vec::new();
        let is_incomplete =
            self.read_state(&repository, &files, format, &mut indexes, &mut guest)?;

        let mut base = State::default();
        if let Some(note) = overlay.snapshot.notes.get(self.git_dir).filter(|_| self.is_on_host) {
            base = from_note(note)?;
        } else if base_files.contains_key(&b"HEAD"[..]) {
            base.settings = match base_files.get(&b"config"[..]) == files.get(&b"config"[..]) {
                true => guest.settings.clone(),
                false => settings(&base_files, "config")?,
            };
            let earlier = git.repository(self.stand_in(scratch, &base_files, format, &shallow)?);
            let earlier = earlier.with("GIT_OBJECT_DIRECTORY", folder.join("objects"));
            match self.read_state(&earlier, &base_files, format, &mut indexes, &mut base) {
                // With no base, all that the two sides do not share counts as new on both.
                Err(Failure::Refused(_)) => {
                    base = State { settings: base.settings, ..State::default() }
                }
                other => _ = other?,
            }
        }
        if !self.is_on_host {
            // A sparse clone keeps its switches there.
            let own = overlay.item_below(self.folder, b"config.worktree").and_then(Item::data);
            guest
                .settings
                .extend(settings(&own.map(|it| (Vec::new(), it)).into_iter().collect(), "")?);
        }
        let half_done = |name: &BString| {
            let has = |file: &str| {
                let path = worktree_dir(Path::new(""), name).join(file);
                overlay.item_below(self.folder, as_bytes(&path)).is_some()
            };
            Some((name.clone(), operation(has)?))
        };
        let operations: BTreeMap<_, _> = self.worktrees.iter().filter_map(half_done).collect();
        let is_written = |&(index, part): &(usize, Part)| {
            part == Part::Operation && self.differences[index].new.is_some()
        };
        let has_leftovers = !operations.is_empty() && self.found.members.iter().any(is_written)
            || !self.found.stray_worktrees.is_empty();
        Ok(Export {
            repository,
            format,
            base,
            guest,
            is_incomplete,
            shallow,
            has_promisor_pack,
            operations,
            has_leftovers,
        })
    }

    fn stand_in(
        &self,
        scratch: &Scratch,
        files: &Files,
        format: Format,
        shallow: &BTreeSet<Id>,
    ) -> Outcome<PathBuf> {
        let folder = scratch.folder()?;
        ["refs", "objects"].iter().try_for_each(|name| fs::create_dir(folder.join(name)))?;
        let storage = if format.is_reftable { "refstorage = reftable\n" } else { "" };
        let version = "[core]\nrepositoryformatversion = 1\n[extensions]";
        let settings = format!("{version}\nobjectformat = {}\n{storage}", format.hash());
        scratch::write(&folder.join("config"), settings)?;
        // With the host's boundaries too, since a pack leaves out all that the host's refs reach.
        let hosts = id_list(&scratch::read_list(&as_path(self.git_dir).join("shallow")));
        let boundaries: String = shallow.union(&hosts).map(|id| format!("{id}\n")).collect();
        if !boundaries.is_empty() {
            scratch::write(&folder.join("shallow"), boundaries)?;
        }
        for (path, data) in files {
            let (worktree, rest) = in_worktree(path);
            let copy = folder.join(as_path(path));
            match rest {
                b"config" | b"shallow" => {}
                b"HEAD" if !worktree.is_empty() => {
                    self.overlay.copy_data(data, &copy)?;
                    scratch::write(&copy.with_file_name("commondir"), "../..\n")?;
                }
                b"HEAD" => self.overlay.copy_data(data, &copy)?,
                _ if below(rest, b"refs").is_some() => self.overlay.copy_data(data, &copy)?,
                _ => self.overlay.link_data(data, &copy)?,
            }
        }
        Ok(folder)
    }

    /// Adds the object files that the host lacks, and returns whether one is a promisor's.
    fn link_objects(&self, folder: &Path) -> Outcome<bool> {
        let hosts = self.is_on_host.then_some(self.git_dir);
        let mut has_promisor_pack = false;
        for (path, item) in self.overlay.items_below(self.folder, hosts, is_object_file) {
            let is_shared =
                || hosts.is_some_and(|at| files::exists(&join(at, &path)).is_ok_and(|it| it));
            if let Some(data) = item.data().filter(|_| !is_shared()) {
                has_promisor_pack |= path.ends_with(b".promisor");
                self.overlay.link_data(&data, &folder.join(as_path(&path)))?;
            }
        }
        if let Some(git_dir) = hosts {
            let alternate = super::quote(&join(git_dir, b"objects"));
            scratch::write(&folder.join("objects/info/alternates"), alternate)?;
        }
        Ok(has_promisor_pack)
    }

    /// Returns whether git passed over a ref. `indexes` are those that have been read so far.
    fn read_state(
        &self,
        repository: &Repository,
        files: &Files,
        format: Format,
        indexes: &mut Vec<(Data, Index)>,
        state: &mut State,
    ) -> Outcome<bool> {
        let details = repository.read_refs(state)?;
        for name in &self.worktrees {
            let file = |file| files.get(as_bytes(&worktree_dir(Path::new(""), name).join(file)));
            if file("HEAD").is_none() {
                continue;
            }
            let worktree = repository.worktree(name);
            let mut checkout = worktree.read_head(state, format)?;
            if let Some(data) = file("index") {
                checkout.index = match indexes.iter().find(|(known, _)| known == data) {
                    Some((_, index)) => index.clone(),
                    None => worktree.read_index(&worktree.git_dir.join("index"))?,
                };
                indexes.push((data.clone(), checkout.index.clone()));
            }
            state.checkouts.insert(name.clone(), checkout);
        }
        Ok(details.is_incomplete)
    }
}

impl Export<'_> {
    /// Whether the guest has changed anything but settings.
    pub fn has_news(&self) -> bool {
        let (base, guest) = (&self.base, &self.guest);
        self.has_leftovers
            || (&base.refs, &base.stashes, &base.checkouts)
                != (&guest.refs, &guest.stashes, &guest.checkouts)
    }

    /// Packs what the two states' differences and the `linked` commits need, and the commits `known` to the host do not
    /// reach. Returns the pack and the objects that it starts from.
    pub fn pack(
        &self,
        linked: &BTreeSet<Id>,
        known: &BTreeSet<Id>,
        scratch: &Scratch,
    ) -> Outcome<(File, BTreeSet<Id>)> {
        let mut wanted: BTreeSet<&Id> = linked.iter().collect();
        for side in [&self.base, &self.guest] {
            let changed = state::differing(&self.base.refs, &self.guest.refs);
            wanted.extend(changed.filter_map(|name| side.refs.get(name).and_then(Target::id)));
            for checkout in side.checkouts.values() {
                wanted.extend(&checkout.commit);
                wanted.extend(Some(&checkout.index.tree).filter(|&tree| *tree != checkout.tree));
            }
        }
        let new_stashes = self.guest.stashes.iter().filter(|it| !self.base.stashes.contains(it));
        wanted.extend(new_stashes.map(|stash| &stash.id));
        let found = self.repository.resolve(wanted)?.into_iter().flatten();
        let tips: BTreeSet<Id> = found.map(|(id, _)| id).collect();

        // The host may have commits by now that the sandbox does not see.
        let known = self.repository.resolve(known)?.into_iter().flatten();

        let path = scratch.path();
        let args = ["pack-objects", "-q", "--revs", "--local", "--missing=allow-any", "--stdout"];
        (self.repository.command(&args).arg("--delta-base-offset"))
            .input(tips.iter().cloned().chain(known.map(|(id, _)| format!("^{id}"))), "\n")
            .write_to(File::create(&path)?)
            .run()?;
        Ok((File::open(path)?, tips))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/git-1/note");

    #[test]
    fn a_note_of_version_1_is_read_and_a_newer_one_is_refused() {
        let state = from_note(VERSION_1).unwrap();
        let checkout = &state.checkouts[&b""[..]];
        assert_eq!(checkout.head, Target::Ref("refs/heads/main".into()));
        assert_eq!(state.refs[&b"refs/heads/main"[..]].id(), checkout.commit.as_ref());
        assert_eq!(
            (state.stashes.len(), state::value(&state.settings, "user.name")),
            (1, Some(&b"Agent"[..]))
        );
        assert_eq!(to_note(&state), VERSION_1);
        assert!(from_note(&[&[2], &VERSION_1[1..]].concat()).is_err());
    }
}
