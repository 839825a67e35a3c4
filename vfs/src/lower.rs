//! The host's tree as the view shows it: the read-only layer under the overlay.
//!
//! It owns a bounded set of held folder descriptors, and the list of frozen files. Every answer
//! goes by a file's path on the host, which is why no rename in the overlay can uncover a hidden
//! file. Over an image, those paths are the guest's until a host call needs one. Its locks are
//! leaves.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, Weak};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxBuildHasher;

use crate::bytes_path::{below, join, split};
use crate::host::{self, FOLDER_HANDLE, FOLDER_READ, if_present};
use crate::redacted;
use crate::ring::Ring;
use crate::store::contents::Contents;
use crate::store::frozen::{Frozen, FrozenFile};
use crate::store::record::Number;
use crate::view::compiled::{Appearance, CompiledView, Scope};
use crate::view::{Image, Overrides};
use crate::{DirEntry, Kind, Result, Stat, Time, View, ViewError};

/// How long an answer from the host is trusted, in milliseconds. An answer can come through a
/// descriptor that is as old again, so a change on the host shows within twice this.
pub const FRESH_FOR: i64 = 400;
/// The most folder descriptors held at once.
const HELD_FOLDERS: usize = 128;
/// Inode numbers of folders that the view invents start here.
const FIRST_INVENTED_INO: u64 = 1 << 51;

/// Opens a shown host path for reading where this process may not: Landlock grants a file and not
/// its name, so it denies one that the host has replaced or made since.
pub type Broker = Box<dyn Fn(&[u8]) -> Option<OwnedFd> + Send + Sync>;

/// A path on the host whose names can be looked up.
pub struct HostFolder {
    pub path: Box<[u8]>,
    pub scope: Scope,
    /// A held descriptor, and the tick at which it stops being trusted.
    handle: Mutex<(Weak<OwnedFd>, i64)>,
}

impl HostFolder {
    fn new(path: Vec<u8>, scope: Scope) -> Arc<HostFolder> {
        Arc::new(HostFolder { path: path.into(), scope, handle: Mutex::default() })
    }
}

/// Where on the host a file came from. The root's name is empty.
#[derive(Clone)]
pub struct Origin {
    pub folder: Arc<HostFolder>,
    pub name: Arc<[u8]>,
}

impl Origin {
    pub fn path(&self) -> Vec<u8> {
        join(&self.folder.path, &self.name)
    }
}

/// Translates owners where the real user appears as root, or as an image's user.
#[derive(Clone, Copy, Default)]
pub struct Owners {
    real: (u32, u32),
    seen: (u32, u32),
    /// Whether the two trade places. A stored image may have a user with the real one's id, who
    /// must stay apart.
    are_swapped: bool,
    is_as_root: bool,
}

impl Owners {
    fn new(view: &View, overrides: Option<&Overrides>, store: &Stat) -> Owners {
        let are_swapped = overrides.is_some();
        match (view.root_owner, overrides) {
            (Some(real), _) => Owners { real, seen: (0, 0), are_swapped, is_as_root: true },
            (None, Some(&Overrides { user: seen @ (1.., _), .. })) => {
                Owners { real: (store.uid, store.gid), seen, are_swapped, is_as_root: false }
            }
            _ => Owners::default(),
        }
    }

    pub fn to_guest(self, stat: Stat) -> Stat {
        self.replace(stat, self.real, self.seen)
    }

    pub fn to_host(self, stat: Stat) -> Stat {
        self.replace(stat, self.seen, self.real)
    }

    fn replace(self, stat: Stat, from: (u32, u32), to: (u32, u32)) -> Stat {
        let replace = |id, from, to| match id {
            _ if id == from => to,
            _ if id == to && self.are_swapped => from,
            _ => id,
        };
        Stat { uid: replace(stat.uid, from.0, to.0), gid: replace(stat.gid, from.1, to.1), ..stat }
    }
}

/// The folder last asked for by path. Review asks for it once for each file in it, and then for
/// one nearby.
#[derive(Default)]
struct LastFolder {
    folder: Option<Arc<HostFolder>>,
    /// For it and each folder above it but the root, the length of its path and its scope.
    scopes: Vec<(usize, Scope)>,
}

pub struct Lower {
    pub view: CompiledView,
    pub owners: Owners,
    image: Option<Image>,
    /// Those of a stored image, and what makes real owners of theirs.
    overrides: Option<(Overrides, Owners)>,
    held: Ring<Arc<OwnedFd>>,
    last_folder: Mutex<LastFolder>,
    /// What an invented folder's status starts from.
    template: Stat,
    /// Where frozen files are stored. Without it, this is the host as it is now.
    contents: Option<Arc<Contents>>,
    /// Unset while nothing is frozen, so that a lookup takes no lock.
    frozen: OnceLock<RwLock<Frozen>>,
    pub(crate) broker: OnceLock<Broker>,
}

impl Lower {
    /// Invented folders take their device and owner from `store`.
    pub fn new(view: &View, store: &Stat) -> std::result::Result<Lower, ViewError> {
        let born = store.btime.unwrap_or_else(Time::now);
        // A run checks them first. The project's changes can be read without them.
        let overrides = view.image().and_then(|image| Overrides::read(image).ok()?);
        let owners = Owners::new(view, overrides.as_ref(), store);
        Ok(Lower {
            view: CompiledView::new(view)?,
            owners,
            overrides: overrides.map(|overrides| (overrides, owners)),
            image: view.image.clone(),
            held: Ring::new(HELD_FOLDERS),
            last_folder: Mutex::default(),
            template: Stat { atime: born, mtime: born, ctime: born, size: 4096, ..*store },
            contents: None,
            frozen: OnceLock::new(),
            broker: OnceLock::new(),
        })
    }

    /// The same layer, with a store's frozen files in place of the host's.
    pub fn with_frozen(self, frozen: Frozen, contents: Arc<Contents>) -> Lower {
        let lower = Lower { contents: Some(contents), ..self };
        if !frozen.is_empty() {
            lower.freeze(frozen);
        }
        lower
    }

    pub fn freeze(&self, frozen: Frozen) {
        self.frozen.get_or_init(RwLock::default).write().extend(frozen);
    }

    pub fn is_frozen(&self, folder: &[u8], name: &[u8]) -> bool {
        self.frozen.get().is_some_and(|frozen| frozen.read().covers(folder, name))
    }

    /// Whether `path` is at or below a folder that is frozen whole.
    pub fn is_in_frozen_tree(&self, path: &[u8]) -> bool {
        self.frozen.get().is_some_and(|frozen| frozen.read().is_in_tree(path))
    }

    /// The host path of a frozen file whose data is `content`.
    pub fn frozen_path_of(&self, content: Number) -> Option<Vec<u8>> {
        self.frozen.get()?.read().path_of(content)
    }

    /// `None` if the name follows the host.
    pub fn frozen_file(&self, folder: &HostFolder, name: &[u8]) -> Option<Result<FrozenFile>> {
        let frozen = self.frozen.get()?.read();
        let file = || frozen.get(&folder.path, name).cloned().ok_or(Errno::ENOENT);
        frozen.covers(&folder.path, name).then(file)
    }

    /// The same layer, reporting real owners even if the run was under `--root`.
    pub fn with_real_owners(self) -> Lower {
        Lower { owners: Owners::default(), ..self }
    }

    /// Closes the held folder descriptors, for a reader that is idle most of the time.
    pub fn close_folders(&self) {
        self.held.take_all();
    }

    pub fn folder_at(&self, path: &[u8]) -> Arc<HostFolder> {
        let LastFolder { folder, mut scopes } = std::mem::take(&mut *self.last_folder.lock());
        let last_path = folder.as_ref().map_or(&[][..], |last| &last.path);
        while scopes.last().is_some_and(|&(end, _)| below(path, &last_path[..end]).is_none()) {
            scopes.pop();
        }
        let (mut end, mut scope) = scopes.last().copied().unwrap_or((0, self.view.root()));
        for name in path[end..].split(|&byte| byte == b'/').skip(1) {
            if !name.is_empty() {
                scope = self.view.child(&scope, &path[..end.max(1)], name);
                scopes.push((end + 1 + name.len(), scope));
            }
            end += 1 + name.len();
        }
        let folder = (folder.filter(|last| *last.path == *path))
            .unwrap_or_else(|| HostFolder::new(path.to_vec(), scope));
        *self.last_folder.lock() = LastFolder { folder: Some(Arc::clone(&folder)), scopes };
        folder
    }

    /// Whether a rule hides `path`.
    pub fn hides(&self, path: &[u8]) -> bool {
        let Origin { folder, name } = self.origin_at(path);
        self.scope(&folder, &name).is_hidden()
    }

    pub fn origin_at(&self, path: &[u8]) -> Origin {
        let (folder, name) = split(path);
        Origin { folder: self.folder_at(folder), name: name.into() }
    }

    /// The folder that `origin` names.
    pub fn enter(&self, origin: &Origin) -> Arc<HostFolder> {
        HostFolder::new(origin.path(), self.scope(&origin.folder, &origin.name))
    }

    pub fn appearance(&self, folder: &HostFolder, name: &[u8]) -> Appearance {
        self.view.appearance(&self.scope(folder, name))
    }

    fn scope(&self, folder: &HostFolder, name: &[u8]) -> Scope {
        if name.is_empty() {
            return folder.scope;
        }
        self.view.child(&folder.scope, &folder.path, name)
    }

    /// Where on the host the file at `path` is.
    pub fn locate<'p>(&self, path: &'p [u8]) -> Cow<'p, [u8]> {
        self.locate_if(path, || self.view.scope_of(path))
    }

    /// Where on the host the file that `origin` names is.
    pub fn locate_origin(&self, origin: &Origin) -> Vec<u8> {
        match &self.image {
            Some(image) if self.scope(&origin.folder, &origin.name).is_in_image() => {
                image.locate(&origin.path())
            }
            _ => origin.path(),
        }
    }

    fn locate_if<'p>(&self, path: &'p [u8], scope: impl FnOnce() -> Scope) -> Cow<'p, [u8]> {
        match &self.image {
            Some(image) if scope().is_in_image() => image.locate(path).into(),
            _ => path.into(),
        }
    }

    /// The path under which the view shows the file at `host_path`.
    pub fn shown_as(&self, host_path: &[u8]) -> Option<Vec<u8>> {
        let inside = self.image.as_ref().and_then(|image| below(host_path, &image.folder));
        let path = inside.map_or_else(|| host_path.to_vec(), |rest| join(b"/", rest));
        let scope = self.view.scope_of(&path);
        (scope.is_shown() && scope.is_in_image() == inside.is_some()).then_some(path)
    }

    /// The status of a file that has `stat` on the host, as a stored image has it.
    pub fn overridden(&self, folder: &HostFolder, name: &[u8], stat: Stat) -> Stat {
        let Some((overrides, owners)) = &self.overrides else { return stat };
        let scope = self.scope(folder, name);
        if !scope.is_in_image() {
            return stat;
        }
        let mut stat = overrides.apply(&join(&folder.path, name), stat);
        // The project may lie below a folder, such as /root, that the image's user cannot enter.
        if self.view.must_exist(&scope) && stat.kind() == Kind::Directory && !owners.is_as_root {
            stat.mode |= 0o111;
        }
        owners.to_host(stat)
    }

    /// The status of `name` as the guest sees it, if it exists for the guest.
    pub fn stat(&self, folder: &HostFolder, name: &[u8]) -> Result<Option<Stat>> {
        let scope = self.scope(folder, name);
        let appearance = self.view.appearance(&scope);
        if appearance == Appearance::Absent {
            return Ok(None);
        }
        let is_mount_point = folder.scope.is_in_image() && !scope.is_in_image();
        let holder = || match is_mount_point {
            true => host::open(&folder.path, FOLDER_HANDLE).map(Arc::new),
            false => self.handle(folder),
        };
        let real = match self.frozen_file(folder, name) {
            Some(file) => file.map(|file| file.stat),
            None => holder().and_then(|holder| host::stat_at(&holder, name)),
        };
        let real = match real {
            // The guest's permissions were checked, so it is a virtual root or has changed the
            // mode. A folder that the real user cannot enter is then empty.
            Err(Errno::EACCES) => None,
            other => if_present(other)?.map(|real| self.overridden(folder, name, real)),
        };
        let real_folder = real.filter(|real| real.kind() == Kind::Directory);
        let invented = |mode| self.invent(&join(&folder.path, name), &scope, real_folder, mode);
        let seen = match appearance {
            Appearance::Private(mode) => Some(invented(mode)),
            _ if real_folder.is_none() && self.view.must_exist(&scope) => Some(invented(0o755)),
            // Some filesystems count no links, and to the tree a count of zero means removed.
            Appearance::Shown => real.map(|real| Stat { nlink: real.nlink.max(1), ..real }),
            // Root may start commands as other users, who must reach what is shown too.
            Appearance::Passage if self.owners.is_as_root => {
                real_folder.map(|real| Stat { mode: real.mode | 0o011, ..real })
            }
            Appearance::Passage | Appearance::Absent => real_folder,
        };
        Ok(seen.map(|stat| self.owners.to_guest(stat)))
    }

    fn invent(&self, path: &[u8], scope: &Scope, real: Option<Stat>, mode: u32) -> Stat {
        let ino = FIRST_INVENTED_INO + FxBuildHasher.hash_one(path) % FIRST_INVENTED_INO;
        let Stat { dev, ino, uid, gid, .. } = real.unwrap_or(Stat { ino, ..self.template });
        // `find` trusts a link count that is too low, but not one that is too high.
        let nlink = 2 + self.view.names_in(scope).count() as u64;
        Stat { dev, ino, uid, gid, nlink, mode: libc::S_IFDIR | mode, ..self.template }
    }

    pub fn read_link(&self, folder: &HostFolder, name: &[u8]) -> Result<Vec<u8>> {
        match self.frozen_file(folder, name) {
            Some(file) => file?.target.map(Vec::from).ok_or(Errno::EINVAL),
            None => host::read_link(self.handle(folder)?, name),
        }
    }

    /// Opens a file for reading, and returns it with its status on the host.
    pub fn open(&self, origin: &Origin, flags: OFlag) -> Result<(OwnedFd, Stat)> {
        if let Some(file) = self.frozen_file(&origin.folder, &origin.name) {
            let FrozenFile { stat, content, .. } = file?;
            let (contents, number) = self.contents.as_ref().zip(content).ok_or(Errno::EACCES)?;
            let copy = contents.open_file(number, flags)?;
            // A power cut soon after the copying may have taken its data.
            let is_whole = host::stat(&copy)?.size == stat.size;
            return if is_whole { Ok((copy.into(), stat)) } else { Err(Errno::EIO) };
        }
        let file = self.open_on_host(&self.locate_origin(origin), flags | OFlag::O_NOCTTY)?;
        let stat = self.overridden(&origin.folder, &origin.name, host::stat(&file)?);
        if stat.kind() == Kind::File && self.may_redact(origin) {
            return Ok((redacted::copy_of(file.into(), &stat, flags)?, stat));
        }
        Ok((file, stat))
    }

    fn open_on_host(&self, path: &[u8], flags: OFlag) -> Result<OwnedFd> {
        match (host::open(path, flags), self.broker.get()) {
            (Err(Errno::EACCES), Some(broker)) if !flags.contains(OFlag::O_PATH) => {
                let file = broker(path).ok_or(Errno::EACCES)?;
                nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_SETFL(flags))?;
                Ok(file)
            }
            (opened, _) => opened,
        }
    }

    /// Whether the guest reads less than the host has at `path`.
    pub fn redacts(&self, path: &[u8]) -> bool {
        self.may_redact(&self.origin_at(path)) && redacted::differs(path)
    }

    pub fn may_redact(&self, origin: &Origin) -> bool {
        self.scope(&origin.folder, &origin.name).is_redacted()
    }

    /// The visible entries of a folder, without `.` and `..`.
    pub fn list(&self, folder: &HostFolder) -> Result<Vec<DirEntry>> {
        let mut entries = Vec::new();
        let mut to_ask: Vec<Box<[u8]>> = self.view.names_in(&folder.scope).map(Box::from).collect();
        let named = to_ask.len();
        if folder.scope.is_shown() {
            let now = host::ticks();
            let is_live = !self.is_in_frozen_tree(&folder.path);
            let opened = match is_live.then(|| self.open_folder(folder, FOLDER_READ)) {
                None | Some(Err(Errno::EACCES)) => None,
                Some(other) => if_present(other)?,
            };
            let mut visit = |name: &[u8], ino, kind| match kind {
                _ if to_ask[..named].binary_search_by(|known| (**known).cmp(name)).is_ok() => {}
                _ if !self.scope(folder, name).is_shown() => {}
                Some(kind) => entries.push(DirEntry { name: name.into(), ino, kind }),
                None => to_ask.push(name.into()),
            };
            if let Some(opened) = opened {
                if_present(host::read_folder(&opened, |name, ino, kind| {
                    if !self.is_frozen(&folder.path, name) {
                        visit(name, ino, kind);
                    }
                }))?;
                // Its entries are often asked about next.
                self.hold(folder, opened, now);
            }
            if let Some(frozen) = self.frozen.get().map(RwLock::read) {
                for (name, FrozenFile { stat, .. }) in frozen.list(&folder.path) {
                    if frozen.covers(&folder.path, name) {
                        visit(name, stat.ino, Some(stat.kind()));
                    }
                }
            }
        }
        for name in to_ask {
            if let Some(stat) = self.stat(folder, &name)? {
                entries.push(DirEntry { name, ino: stat.ino, kind: stat.kind() });
            }
        }
        Ok(entries)
    }

    /// Stops trusting the held descriptor of a folder that may have been replaced.
    pub fn distrust(&self, folder: &HostFolder) {
        *folder.handle.lock() = Default::default();
    }

    pub fn open_folder(&self, folder: &HostFolder, flags: OFlag) -> Result<OwnedFd> {
        self.open_on_host(&self.locate_if(&folder.path, || folder.scope), flags)
    }

    fn handle(&self, folder: &HostFolder) -> Result<Arc<OwnedFd>> {
        let now = host::ticks();
        {
            let (handle, expires) = &*folder.handle.lock();
            if let Some(handle) = handle.upgrade().filter(|_| now < *expires) {
                return Ok(handle);
            }
        }
        Ok(self.hold(folder, self.open_folder(folder, FOLDER_HANDLE)?, now))
    }

    /// `handle` was opened no earlier than `now`.
    fn hold(&self, folder: &HostFolder, handle: OwnedFd, now: i64) -> Arc<OwnedFd> {
        let handle = Arc::new(handle);
        *folder.handle.lock() = (Arc::downgrade(&handle), now + FRESH_FOR);
        self.held.hold(Arc::clone(&handle));
        handle
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_judged_the_same_after_any_other() {
        let mut view = View::new("/n/p");
        view.hide("/n/p/a").exempt("/n/p/a/b").hide_glob("/n/p", "**/k*").unwrap();
        let lower = Lower::new(&view, &Stat::default()).unwrap();
        let paths = ["/", "/n", "/n/p/a", "/n/p/ab", "/n/p/a/b/c", "/n/p/a/bc/d", "/n/p/x/key/y"];
        for [first, second] in paths.iter().flat_map(|one| paths.map(|other| [*one, other])) {
            lower.folder_at(first.as_bytes());
            let (found, expected) =
                (lower.folder_at(second.as_bytes()).scope, lower.view.scope_of(second.as_bytes()));
            assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{second} after {first}");
        }
    }
}
