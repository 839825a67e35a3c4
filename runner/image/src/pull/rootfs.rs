//! Writes a tree out as a folder, with the overrides that give its files their owners.
//!
//! Each name is made once, in a folder that was made here, so no symlink is ever followed.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{Mode, UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use vfs::bytes_path::{as_bytes, as_path, join};
use vfs::view::{Override, Overrides};

use super::layer::{MAX_PATH, Status, host_permissions};
use super::tree::{Content, Node, ROOT, Tree, invalid};
use crate::User;
use crate::error::{Context, Error, Result};

/// The most bytes of paths in the overrides, which every sandbox of the image holds in memory.
const MAX_OVERRIDDEN_BYTES: usize = 64 << 20;

struct Writer<'a> {
    tree: &'a Tree,
    top: &'a Path,
    /// How many names each node has.
    links: Vec<u64>,
    overrides: Overrides,
    overridden_bytes: usize,
}

pub(super) fn write(tree: &Tree, top: &Path, user: &User) -> Result<()> {
    let mut links = vec![0; tree.nodes.len()];
    let mut pending = vec![ROOT];
    while let Some(node) = pending.pop() {
        links[node] += 1;
        pending.extend(tree.children(node).into_iter().flatten().map(|(_, link)| link.node));
    }
    let overrides = Overrides { user: (user.uid, user.gid), ..Overrides::default() };
    let mut writer = Writer { tree, top, links, overrides, overridden_bytes: 0 };
    writer.write(ROOT, b"/", (0, 0))?;
    writer.overrides.write(top).at("write the owners of", top)
}

impl Writer<'_> {
    /// Writes a node and all below it at the image's `path`, in a folder that has `folders_owner`.
    fn write(&mut self, number: usize, path: &[u8], folders_owner: (u32, u32)) -> Result<()> {
        let node = &self.tree.nodes[number];
        let Status { owner, permissions, modified } = node.status;
        let on_host = [as_bytes(self.top), path].concat();
        if on_host.len() >= MAX_PATH {
            return Err(invalid(path, "is too long a path"));
        }
        let on_host = as_path(&on_host);
        let made = match make(node, on_host) {
            Err(error) if error.kind() == io::ErrorKind::TooManyLinks => {
                return Err(invalid(path, "has more names than this filesystem allows a file"));
            }
            made => made.at("create", on_host)?,
        };
        let permissions = if let Content::Symlink(_) = node.content { made } else { permissions };
        let links = self.links[number];
        if (owner, permissions, links) != (folders_owner, made, 1) {
            self.overrides.files.insert(path.into(), Override { owner, permissions, links });
            self.overridden_bytes += path.len();
            if self.overridden_bytes > MAX_OVERRIDDEN_BYTES {
                let problem =
                    "the image has too many hard links and files with an owner of their own";
                return Err(Error::TooLarge(problem.to_owned()));
            }
        }
        for (name, link) in self.tree.children(number).into_iter().flatten() {
            self.write(link.node, &join(path, name), owner)?;
        }
        // A regular file has its time from its layer, and shares it with other images.
        if !matches!(node.content, Content::File(..)) {
            let time = TimeSpec::from_duration(modified);
            let set = utimensat(AT_FDCWD, on_host, &time, &time, UtimensatFlags::NoFollowSymlink);
            set.map_err(io::Error::from).at("write", on_host)?;
        }
        Ok(())
    }
}

/// Makes one file, and returns the permissions that it has on the host.
fn make(node: &Node, path: &Path) -> io::Result<u32> {
    let is_folder = matches!(node.content, Content::Folder(_));
    let permissions = host_permissions(node.status.permissions, is_folder);
    match &node.content {
        Content::Symlink(target) => return symlink(as_path(target), path).map(|()| 0o777),
        Content::File(..) => {
            return fs::hard_link(node.file().unwrap_or_default(), path).map(|()| permissions);
        }
        Content::Folder(_) => fs::create_dir(path)?,
        Content::Fifo => nix::unistd::mkfifo(path, Mode::empty())?,
    }
    fs::set_permissions(path, Permissions::from_mode(permissions)).map(|()| permissions)
}
