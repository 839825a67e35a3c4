//! What `/proc` and `/sys` say of the sandbox's own network.

use netstack::Network;
use nix::Result;
use nix::errno::Errno;
use vfs::bytes_path::{below, names};
use vfs::{Caller, Node};

use crate::fd::{Folder, Synthetic};

/// `/proc/net`.
pub struct Net(pub &'static Network);

impl Folder for Net {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(netstack::TABLES.map(Vec::from).into())
    }

    fn child(&self, caller: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let name = netstack::TABLES.into_iter().find(|table| table.as_bytes() == name);
        let (name, network, uid) = (name.ok_or(Errno::ENOENT)?, self.0, caller.credentials.uid);
        let text = move || network.lock()?.table(name, uid).map(Vec::from).ok_or(Errno::ENOENT);
        Ok(Synthetic::text(path, move |_| text()).into_node())
    }
}

/// A folder of the files that [`netstack::Stack::settings`] lists.
pub struct Settings {
    pub network: &'static Network,
    pub path: Vec<u8>,
}

impl Settings {
    /// The folders that hold them all.
    pub const ROOTS: [&[u8]; 2] = [b"/proc/sys/net", b"/sys/class"];
}

impl Folder for Settings {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        let settings = self.network.lock()?.settings();
        let inside = settings.keys().filter_map(|path| below(path.as_bytes(), &self.path));
        let mut found: Vec<_> =
            inside.filter_map(|rest| names(rest).next()).map(Vec::from).collect();
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    fn child(&self, _: &Caller, _: &[u8], path: Vec<u8>) -> Result<Node> {
        let network = self.network;
        let mut all = network.lock()?.settings().into_keys();
        let found =
            all.find(|other| below(other.as_bytes(), &path).is_some()).ok_or(Errno::ENOENT)?;
        if found.as_bytes() != path {
            return Ok(Synthetic::folder(path.clone(), Self { network, path }).into_node());
        }
        let value = move || network.lock()?.settings().remove(&found).ok_or(Errno::ENOENT);
        Ok(Synthetic::text(path, move |_| Ok((value()? + "\n").into())).into_node())
    }
}
