//! The listed parts of the host's `/proc` or `/sys`, which only the kernel can change.
//!
//! The guest gets real read-only descriptors, so reading one again gives fresh figures. Links are
//! read and left to the path walker, so none leads out of the list.

use std::os::unix::ffi::{OsStrExt, OsStringExt};

use netstack::Network;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, readlink};
use nix::sys::stat::lstat;
use vfs::bytes_path::{below, join};
use vfs::{Caller, Kind, Node};

use super::net::Settings;
use crate::fd::{Body, Folder, Synthetic};
use crate::host::{open_host_file, read_host_file, stat_of};

/// In a control group, these list the host's processes.
const NEVER_SHOWN: [&[u8]; 3] = [b"cgroup.procs", b"cgroup.threads", b"tasks"];

pub struct HostTree {
    network: &'static Network,
    path: Vec<u8>,
    /// The shown paths below this folder, or `None` if all of it is shown.
    shown: Option<Vec<&'static str>>,
    /// If this is a control group, its path in its hierarchy. The root's is empty.
    cgroup: Option<Vec<u8>>,
}

/// Whether the caller is in the control group at this path of some hierarchy, or below it.
fn is_own_cgroup(caller: &Caller, path: &[u8]) -> bool {
    let membership = read_host_file(&format!("/proc/{}/cgroup", caller.pid)).unwrap_or_default();
    let own = membership.split(|&byte| byte == b'\n');
    own.filter_map(|line| line.splitn(3, |&byte| byte == b':').nth(2))
        .any(|own| below(own, path).is_some())
}

impl HostTree {
    pub fn root(network: &'static Network, path: &str, shown: &[&'static str]) -> Self {
        Self { network, path: path.into(), shown: Some(shown.into()), cgroup: None }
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

    fn child(&self, caller: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let (shown, host_path) = (self.shown_below(name)?, path.clone());
        let network = self.network;
        if Settings::ROOTS.contains(&&*path) {
            return Ok(Synthetic::folder(path.clone(), Settings { network, path }).into_node());
        }
        let real = stat_of(&lstat(&*path)?);
        let synthetic = match Kind::of_mode(real.mode) {
            // A sentry that root started could read more than the host's other users.
            _ if real.mode & 0o004 == 0 || NEVER_SHOWN.contains(&name) => {
                return Err(Errno::ENOENT);
            }
            Some(Kind::Directory) => {
                let cgroup = match &self.cgroup {
                    Some(above) => {
                        let cgroup = Some([above, &b"/"[..], name].concat());
                        Some(
                            cgroup
                                .filter(|path| is_own_cgroup(caller, path))
                                .ok_or(Errno::ENOENT)?,
                        )
                    }
                    None => lstat(&*join(&path, b"cgroup.procs")).ok().map(|_| Vec::new()),
                };
                Synthetic::folder(path, Self { network, path: host_path, shown, cgroup })
            }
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
