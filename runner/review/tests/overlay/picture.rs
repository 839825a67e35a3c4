//! Everything about a tree that two trees can be expected to share, as a value.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use vfs::{At, Follow, Kind, Node, Opened, Resolve};

use crate::fixture::{Guest, User, caller};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub mode: String,
    pub owner: (u32, u32),
    /// A file's data or a symlink's target.
    pub data: String,
    /// The first path of the same file.
    pub same_as: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Picture(pub BTreeMap<PathBuf, Item>);

#[derive(Default)]
struct Painter {
    picture: Picture,
    first_paths: HashMap<u64, PathBuf>,
}

impl Painter {
    fn add(&mut self, path: &Path, ino: u64, mode: u32, owner: (u32, u32), data: &[u8]) {
        let same_as = self.first_paths.entry(ino).or_insert_with(|| path.to_owned()).clone();
        let (mode, data) = (format!("{mode:o}"), data.escape_ascii().to_string());
        self.picture.0.insert(path.to_owned(), Item { mode, owner, data, same_as });
    }

    fn host(&mut self, real: &Path, path: &Path) {
        let found = real.symlink_metadata().unwrap();
        let set_mode = |mode| fs::set_permissions(real, fs::Permissions::from_mode(mode)).unwrap();
        let needed = if found.is_dir() { 0o500 } else { 0o400 };
        let is_locked = found.mode() & needed != needed && User::current().uid != 0;
        if is_locked {
            set_mode(found.mode() | needed);
        }
        let data = match Kind::of_mode(found.mode()).unwrap() {
            Kind::File => fs::read(real).unwrap(),
            Kind::Symlink => real.read_link().unwrap().as_os_str().as_bytes().to_vec(),
            _ => Vec::new(),
        };
        self.add(path, found.ino(), found.mode(), (found.uid(), found.gid()), &data);
        if found.is_dir() {
            let mut names: Vec<_> =
                real.read_dir().unwrap().map(|e| e.unwrap().file_name()).collect();
            names.sort();
            names.iter().for_each(|name| self.host(&real.join(name), &path.join(name)));
        }
        if is_locked {
            set_mode(found.mode());
        }
    }

    fn guest(&mut self, guest: &Guest, node: &Node, path: &Path) {
        let root = User { uid: 0, gid: 0 }.credentials();
        let (vfs, caller) = (&guest.vfs, caller(&root));
        let stat = vfs.stat(node).unwrap();
        let mut data = vfs.read_link(&caller, node).unwrap_or_default();
        if let Ok(Opened::File { fd, .. }) = vfs.open_content(node, OFlag::O_RDONLY) {
            File::from(fd).read_to_end(&mut data).unwrap();
        }
        self.add(path, stat.ino, stat.mode, (stat.uid, stat.gid), &data);
        if node.kind() == Kind::Directory {
            let mut entries = vfs.list(&caller, node).unwrap()[2..].to_vec();
            entries.sort_by(|one, other| one.name.cmp(&other.name));
            for entry in entries {
                let at = At { start: node.clone(), path: &entry.name, resolve: Resolve::empty() };
                let child = vfs.lookup(&caller, &at, Follow::No).unwrap();
                assert_eq!((entry.ino, entry.kind), (vfs.stat(&child).unwrap().ino, child.kind()));
                self.guest(guest, &child, &path.join(std::ffi::OsStr::from_bytes(&entry.name)));
            }
        }
    }
}

impl Picture {
    pub fn of_host(top: &Path) -> Picture {
        let mut painter = Painter::default();
        painter.host(top, Path::new(""));
        painter.picture
    }

    pub fn of_guest(guest: &Guest) -> Picture {
        let mut painter = Painter::default();
        painter.guest(guest, &guest.cwd, Path::new(""));
        painter.picture
    }

    pub fn without_links(mut self) -> Picture {
        self.0.values_mut().for_each(|item| item.same_as.clear());
        self
    }

    /// Panics with the paths that differ.
    #[track_caller]
    pub fn assert_is(&self, expected: &Picture, what: &str) {
        let paths: std::collections::BTreeSet<_> = self.0.keys().chain(expected.0.keys()).collect();
        let differences: Vec<String> = paths
            .into_iter()
            .map(|path| (path, self.0.get(path), expected.0.get(path)))
            .filter(|(_, found, expected)| found != expected)
            .map(|(path, found, expected)| format!("{path:?}: {found:?}, not {expected:?}"))
            .collect();
        assert!(differences.is_empty(), "{what}:\n{}", differences.join("\n"));
    }
}
