//! The listed parts of the host's `/proc` or `/sys`, which only the kernel can change.
//!
//! The guest gets real read-only descriptors, so reading one again gives fresh figures. Links are
//! read and left to the path walker, so none leads out of the list.

use std::os::unix::ffi::{OsStrExt, OsStringExt};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, readlink};
use nix::sys::stat::lstat;
use vfs::{Caller, Kind, Node};

use crate::fd::{Body, Folder, Synthetic};
use crate::host::{open_host_file, stat_of};

/// In a control group, these list the host's processes.
const NEVER_SHOWN: [&[u8]; 3] = [b"cgroup.procs", b"cgroup.threads", b"tasks"];

pub struct HostTree {
    path: Vec<u8>,
    /// The shown paths below this folder, or `None` if all of it is shown.
    shown: Option<Vec<&'static str>>,
}

impl HostTree {
    pub fn root(path: &str, shown: &[&'static str]) -> Self {
        Self { path: path.into(), shown: Some(shown.into()) }
    }

    fn shown_below(&self, name: &[u8]) -> Result<Option<Vec<&'static str>>> {
        let Some(shown) = &self.shown else { return Ok(None) };
        let split = shown.iter().map(|path| path.split_once('/').unwrap_or((path, "")));
        let below: Vec<_> =
            split.filter(|(first, _)| first.as_bytes() == name).map(|(_, rest)| rest).collect();
        if below.is_empty() {
            Err(Errno::ENOENT)
        } else {
            Ok(Some(below).filter(|rest| !rest.contains(&"")))
        }
    }
}

impl Folder for HostTree {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        if let Some(shown) = &self.shown {
            let mut names: Vec<_> =
                shown.iter().filter_map(|path| path.split('/').next()).map(Vec::from).collect();
            names.sort_unstable();
            names.dedup();
            return Ok(names);
        }
        let entries = std::fs::read_dir(std::ffi::OsStr::from_bytes(&self.path))
            .map_err(|_| Errno::EACCES)?;
        Ok(entries.flatten().map(|entry| entry.file_name().into_vec()).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let (shown, host_path) = (self.shown_below(name)?, path.clone());
        let real = stat_of(&lstat(&*path)?);
        let synthetic = match Kind::of_mode(real.mode) {
            // A sentry that root started could read more than the host's other users.
            _ if real.mode & 0o004 == 0 || NEVER_SHOWN.contains(&name) => {
                return Err(Errno::ENOENT);
            }
            Some(Kind::Directory) => Synthetic::folder(path, Self { path: host_path, shown }),
            Some(Kind::Symlink) => {
                let text = move |_: &Caller| Ok(readlink(&*host_path)?.into_vec());
                Synthetic::generated(path, 0o777, Body::Link(Box::new(text)))
            }
            Some(Kind::File) => {
                Synthetic::read_only(path, move |_| open_host_file(&*host_path, OFlag::O_NOFOLLOW))
            }
            _ => return Err(Errno::ENOENT),
        };
        Ok(synthetic.into_node())
    }
}
