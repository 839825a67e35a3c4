//! A file as the guest last saw it: a node of the snapshot, or a host file showing through.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::{Overlay, Result, sparse};
use vfs::acl::{self, Acl};
use vfs::bytes_path::{as_bytes, as_path, join, names};
use vfs::lower::HostFolder;
use vfs::store::Context;
use vfs::store::contents::Contents;
use vfs::store::record::{Identity, Number, Own, ROOT};
use vfs::store::snapshot::{Base, SavedNode};
use vfs::{FileId, Kind, Stat, host};

/// The mode bits that a commit never gives to a file.
pub const SETID_BITS: u32 = libc::S_ISUID | libc::S_ISGID;

/// Where a regular file's bytes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    Stored(Number),
    Host(Arc<[u8]>),
    /// A file that git made for this commit.
    Temporary(Arc<Path>),
}

#[derive(Clone, Debug)]
pub struct GuestFile {
    pub number: Option<Number>,
    pub stat: Stat,
    /// The host file that it came from, if that is still there.
    pub origin: Option<(Arc<[u8]>, FileId)>,
    pub data: Option<Data>,
    pub target: Option<Box<[u8]>>,
    /// Whether it is its origin with nothing changed but its names and times.
    pub pristine: bool,
}

impl GuestFile {
    pub fn kind(&self) -> Kind {
        self.stat.kind()
    }

    pub fn origin_path(&self) -> Option<&[u8]> {
        self.origin.as_ref().map(|(path, _)| &**path)
    }
}

/// Whether a commit would have to change a mode or an owner to turn `old` into `new`.
pub fn access_differs(old: &Stat, new: &Stat) -> bool {
    let gained = if new.kind() == Kind::Directory { 0 } else { SETID_BITS & !old.mode };
    new.mode & !gained != old.mode || ((old.uid, old.gid) != (new.uid, new.gid) && may_give_away())
}

/// Whether this process can set owners. For anyone else, a virtual owner is no change.
pub fn may_give_away() -> bool {
    // An invalid id changes nothing and returns the present one.
    nix::unistd::setfsuid(nix::unistd::Uid::from_raw(u32::MAX)).is_root()
}

/// A node's attribute changes that a commit applies. Other namespaces carry privileges.
pub fn changed_xattrs(node: &SavedNode) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    let all = node.xattrs.iter().map(|(name, value)| (&**name, value.as_deref()));
    all.filter(|(name, _)| vfs::shows_through(name))
}

/// What a commit makes of the guest's `value` for a file with `mode`, where the host has `hosts`.
pub fn value_to_land(
    name: &[u8],
    value: Option<&[u8]>,
    hosts: Option<&[u8]>,
    mode: u32,
) -> Option<Vec<u8>> {
    if name != acl::ACCESS && name != acl::DEFAULT {
        return value.map(Vec::from);
    }
    let decode = |bytes: Option<&[u8]>| Acl::decode(bytes?).ok()?;
    // A review does not show who else a list lets in, so it may only take away.
    let list = decode(value)?.within(decode(hosts).as_ref());
    Some(if name == acl::ACCESS { list.with_mode(mode) } else { list }.encode())
}

impl Overlay {
    pub(super) fn node(&self, file: &GuestFile) -> Option<&SavedNode> {
        self.snapshot.nodes.get(&file.number?)
    }

    /// Returns `None` if what the node stands for has gone from the host or the store.
    pub(super) fn recorded_file(&self, number: Number) -> Result<Option<GuestFile>> {
        let Some(node) = self.snapshot.nodes.get(&number) else { return Ok(None) };
        let mut attributes = node.attributes;
        let mut origin = None;
        if let Some(path) = node.origin.as_deref() {
            let at = self.lower.origin_at(path);
            let found = self.lower_stat(&at.folder, &at.name).context("inspect", as_path(path))?;
            origin = found.filter(|found| found.kind() == node.kind()).map(|found| (path, found));
        }
        origin.inspect(|(_, found)| attributes.follow_origin(found, true));

        let mut file = GuestFile {
            number: Some(number),
            stat: attributes.stat,
            origin: origin.map(|(path, found)| (path.into(), found.id())),
            data: None,
            target: node.target.clone(),
            pristine: false,
        };
        if node.kind() == Kind::File {
            file.data = file.origin_path().map(|path| self.lower_data(path));
            if node.owns(Own::CONTENT) {
                let content = host::if_present(self.contents.stat(number));
                let Some(content) = content.context("inspect", &self.contents.path)? else {
                    return Ok(None);
                };
                if !origin
                    .is_some_and(|(path, now)| self.is_untouched(number, &content, path, &now))
                {
                    file.stat = attributes.with_content(&content);
                    file.data = Some(Data::Stored(number));
                }
            }
            if file.data.is_none() {
                return Ok(None);
            }
        }
        file.pristine = origin.is_some_and(|(path, found)| {
            let is_same_link = || self.lower_target(path).ok() == node.target;
            file.data != Some(Data::Stored(number))
                && (node.kind() != Kind::Symlink || is_same_link())
                && !access_differs(&found, &file.stat)
                && !self.xattrs_differ(node, path)
        });
        Ok(Some(file))
    }

    /// Whether a content file still holds what was copied into it from `path`.
    fn is_untouched(&self, number: Number, content: &Stat, path: &[u8], now: &Stat) -> bool {
        if self.isolates(path) {
            return content.size == now.size
                && self.same_bytes(&Data::Stored(number), &self.lower_data(path));
        }
        let Some(base) = self.snapshot.bases.get(path) else { return false };
        !self.counts_reverts
            && content.size == base.identity.size
            && match self.base_data(base, path, now) {
                Some(original) => self.same_bytes(&Data::Stored(number), &original),
                None => content.mtime == base.identity.mtime,
            }
    }

    /// Where the version that a change started from can still be read.
    pub(super) fn base_data(&self, base: &Base, path: &[u8], now: &Stat) -> Option<Data> {
        if base.identity == Identity::of(now) {
            Some(Data::Host(path.into()))
        } else {
            base.saved.map(Data::Stored)
        }
    }

    pub(super) fn xattrs_differ(&self, node: &SavedNode, host_path: &[u8]) -> bool {
        changed_xattrs(node).any(|(name, value)| {
            let file =
                host::open(&self.lower.locate(host_path), OFlag::O_NONBLOCK | OFlag::O_NOCTTY);
            let hosts = file.and_then(|file| host::get_xattr(file.as_fd(), name)).ok();
            value_to_land(name, value, hosts.as_deref(), node.attributes.stat.mode) != hosts
        })
    }

    /// What the guest sees of `name` in a host folder.
    pub(super) fn showing_through(
        &self,
        folder: &HostFolder,
        name: &[u8],
    ) -> Result<Option<GuestFile>> {
        let path: Arc<[u8]> = join(&folder.path, name).into();
        let Some(stat) = self.lower_stat(folder, name).context("inspect", as_path(&path))? else {
            return Ok(None);
        };
        if let Some(&number) = self.linked.get(&(stat.ino, stat.btime))
            && let Some(file) = self.recorded_file(number)?
        {
            return Ok(Some(file));
        }
        let target = (stat.kind() == Kind::Symlink).then(|| self.lower_target(&path));
        Ok(Some(GuestFile {
            number: None,
            stat,
            data: (stat.kind() == Kind::File).then(|| self.lower_data(&path)),
            target: target.transpose().context("read", as_path(&path))?,
            origin: Some((path, stat.id())),
            pristine: true,
        }))
    }

    pub(super) fn root_file(&self) -> Result<Option<GuestFile>> {
        match self.recorded_file(ROOT)? {
            None => self.showing_through(&self.lower.folder_at(b"/"), b""),
            recorded => Ok(recorded),
        }
    }

    /// Finds most missing files with one look at the host, however deep they would lie.
    fn surely_lacks(&self, path: &[u8]) -> bool {
        let Some(mut folder) = self.snapshot.nodes.get(&ROOT) else { return false };
        let mut rest = names(path);
        while let Some(name) = rest.next() {
            let Some(entry) = folder.entries.get(name) else {
                let Some(origin) = &folder.origin else { return true };
                let mut path = join(origin, name);
                rest.for_each(|name| path.extend(b"/".iter().chain(name)));
                let at = self.lower.origin_at(&path);
                return self.lower_stat(&at.folder, &at.name) == Ok(None);
            };
            let Some(node) = entry.node.and_then(|it| self.snapshot.nodes.get(&it)) else {
                return true;
            };
            folder = node;
        }
        false
    }

    /// What the guest sees at `path`, following no symlink.
    pub(super) fn guest_file_at(&self, path: &[u8]) -> Result<Option<GuestFile>> {
        if self.surely_lacks(path) {
            return Ok(None);
        }
        let mut at = self.root_file()?;
        for name in names(path) {
            let Some(folder) = at.filter(|file| file.kind() == Kind::Directory) else {
                return Ok(None);
            };
            let entry = self.node(&folder).and_then(|node| node.entries.get(name));
            at = match (entry.map(|entry| entry.node), folder.origin_path()) {
                _ if matches!(name, b"." | b"..") => None,
                (Some(Some(number)), _) => self.recorded_file(number)?,
                (None, Some(lower)) => self.showing_through(&self.lower.folder_at(lower), name)?,
                _ => None,
            };
        }
        Ok(at)
    }

    pub(super) fn open_data(&self, data: &Data) -> Result<File> {
        Ok(self.open_with_stat(data)?.0)
    }

    pub(super) fn open_with_stat(&self, data: &Data) -> Result<(File, Stat)> {
        let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let file = match data {
            Data::Stored(number) => self.contents.open_file(*number, flags),
            Data::Host(path) => host::open(&self.lower.locate(path), flags).map(File::from),
            Data::Temporary(path) => host::open(as_bytes(path), flags).map(File::from),
        };
        let opened = file.and_then(|file| match host::stat(&file)? {
            stat if stat.kind() == Kind::File => Ok((file, stat)),
            _ => Err(Errno::EINVAL),
        });
        Ok(opened.or_else(|error| Err(error).context("open", self.path_of(data)))?)
    }

    pub(super) fn path_of(&self, data: &Data) -> PathBuf {
        match data {
            Data::Stored(number) => self.contents.path.join(as_path(&Contents::name(*number))),
            Data::Host(path) => as_path(&self.lower.locate(path)).to_owned(),
            Data::Temporary(path) => path.to_path_buf(),
        }
    }

    /// Returns `None` if there are more than `limit` bytes.
    pub(super) fn read_data(&self, data: &Data, limit: u64) -> Result<Option<Vec<u8>>> {
        let (file, stat) = self.open_with_stat(data)?;
        if stat.size > limit {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes).context("read", &self.contents.path)?;
        Ok(Some(bytes))
    }

    /// A file that cannot be read counts as different.
    pub(super) fn same_bytes(&self, one: &Data, other: &Data) -> bool {
        let compare = || -> Option<bool> {
            let (one, first) = self.open_with_stat(one).ok()?;
            let (other, second) = self.open_with_stat(other).ok()?;
            Some(first.size == second.size && sparse::are_equal(&one, &other, first.size).ok()?)
        };
        one == other || compare() == Some(true)
    }
}
